"""What the benchmarks share: commands run in turn, so that a busy moment hits all sides alike, and medians."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

# The least that a Prolog in Python can do. Some cards have no ECC, and older ones do not remap rows.
FLOOR = """
import pynvml
pynvml.nvmlInit()
for number in range(pynvml.nvmlDeviceGetCount()):
    gpu = pynvml.nvmlDeviceGetHandleByIndex(number)
    try:
        pynvml.nvmlDeviceGetTotalEccErrors(gpu, 1, 0), pynvml.nvmlDeviceGetRemappedRows(gpu)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        pass
"""


class Cost(NamedTuple):
    wall: float  # seconds
    cpu: float  # with the children that it waited for
    memory: float  # MB resident, at the peak of its largest process


def cost(argv: Sequence[str], env: Mapping[str, str] | None = None, codes: Sequence[int] = (0,)) -> Cost:
    """Run a command without its output. Any other exit code than those given is an error."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    began = time.perf_counter()
    pid = os.posix_spawnp(argv[0], list(argv), os.environ if env is None else env, file_actions=quiet)
    _, status, usage = os.wait4(pid, 0)
    wall = time.perf_counter() - began
    if (code := os.waitstatus_to_exitcode(status)) not in codes:
        raise RuntimeError(f"{' '.join(argv)} exited with {code}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def in_turn(sides: Mapping[str, Callable[[], Cost]], rounds: int) -> dict[str, Cost]:
    """The medians of each side, after a round to warm the caches."""
    costs = [{name: side() for name, side in sides.items()} for _ in range(rounds + 1)][1:]
    return {name: Cost(*map(statistics.median, zip(*(one[name] for one in costs), strict=True))) for name in sides}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    for row in chain((header, ["---"] * len(header)), rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
