"""What a hook pays for each kernel record that it has seen before, beside bare reads of the same records.

Usage, as root on a quiet machine: python -m benchmarks.seen_records

/dev/kmsg cannot be opened at a stored position, so without the watcher every hook reads past the old records. This
reads the machine's real kernel log, and writes nothing. The sides run in turn, and the figures are medians.

The target is 2 microseconds a record.
"""

import argparse
import os
import statistics
import time
from contextlib import suppress

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.sources.kmsg import KernelLog


def bare_reads(path):
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while os.read(fd, 8192):
            pass
    os.close(fd)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", default="/dev/kmsg")
    parser.add_argument("--rounds", type=int, default=301)
    args = parser.parse_args()
    log = KernelLog(args.path, -1, Deadline.after(60))
    if not (records := sum(1 for _ in log)):
        parser.error(log.problem or "it has no records")
    sides = {
        "Bare reads": lambda: bare_reads(args.path),
        "gpuhc": lambda: list(KernelLog(args.path, log.seq, Deadline.after(60))),
    }
    times = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name, side in sides.items():
            began = time.perf_counter()
            side()
            times[name].append(time.perf_counter() - began)
    for name, taken in times.items():
        print(f"{name}: {statistics.median(taken) / records * 1e6:.2f} microseconds for each of {records:,} records")


if __name__ == "__main__":
    main()
