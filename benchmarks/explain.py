"""Time `gpuhc explain` on long kernel logs, beside Python reading the same file line by line.

Usage, on a quiet machine: python -m benchmarks.explain

The logs are made up (kernel_logs.py): ordinary messages of a busy node, with three XIDs among them, in each form in
which logs are saved. A run counts only if the verdict names exactly those XIDs. The sides run in turn after a round
that warms the caches, and the figures are medians. The logs are written to $TMPDIR one at a time, and the largest takes
1 GB.

explain only counts a line that has a time stamp and no keyword, and parses the rest. So a form with a longer stamp is
somewhat slower, journal-json is slower because its lines are six times as long, and dmesg-t, which has no stamp, is by
far the slowest. Under clush, each line's host is looked up too.

The target is 3 s for a million lines of dmesg.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import kernel_logs
from benchmarks.timing import cost, in_turn, print_table
from slurm_gpuhealth.process import own_module

READ = "import sys\nfor line in open(sys.argv[1], encoding='utf-8'): pass"
HEADER = ("Form", "Lines", "MB", "Seconds", "CPU seconds", "Peak MB", "Seconds to read", "Times that")


def measure(form: str, count: int, rounds: int, folder: Path) -> Sequence[object]:
    log, config = folder / "log", folder / "gpuhc.toml"
    config.write_text("dry_run = true\n")  # so that the overrides of this machine do not count
    with log.open("w") as file:
        file.writelines(kernel_logs.lines(form, count))
    explain = own_module("cli", "explain", str(log), "--json", "--config", str(config))
    verdict = json.loads(subprocess.run(explain, stdout=subprocess.PIPE, check=False).stdout)
    if sorted(str(finding["code"]) for finding in verdict.get("findings", ())) != sorted(kernel_logs.FAULTS):
        raise SystemExit(f"the verdict on {form} is wrong: {verdict}")
    read = [sys.executable, "-I", "-c", READ, str(log)]
    ours, floor = in_turn({"explain": lambda: cost(explain, codes=[2]), "read": lambda: cost(read)}, rounds).values()
    figures = (f"{ours.wall:.2f}", f"{ours.cpu:.2f}", f"{ours.memory:.0f}", f"{floor.wall:.2f}")
    return form, f"{count:,}", f"{log.stat().st_size / 1e6:.0f}", *figures, f"{ours.wall / floor.wall:.1f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    forms = list(kernel_logs.FORMS)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--forms", nargs="*", choices=forms, default=forms)
    parser.add_argument(
        "--tenfold", nargs="*", choices=forms, default=["dmesg"], help="forms to run with 10 times as many lines"
    )
    options = parser.parse_args(argv)
    runs = [(form, options.lines) for form in options.forms] + [(form, 10 * options.lines) for form in options.tenfold]
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(form, count, options.rounds, Path(folder)) for form, count in runs]
    print(f"Medians of {options.rounds}; log-host and clush interleave {kernel_logs.HOSTS:,} hosts\n")
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
