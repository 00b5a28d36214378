"""How often the spares that `gpuhc advise` recommends would have been enough in a real fault trace.

Usage: python -m benchmarks.spares fault_trace.json

replay_trace.py says where the trace comes from, and how its faults are merged into incidents. The advice is the 95%
quantile of a Poisson distribution, at the trace's own failure rate and repair time. For each size, 200 jobs are drawn
at random from the 400 nodes, and each runs for the whole trace. The figure is the mean share of that time in which no
more of the job's nodes were out than it had spares. Spares are taken never to fail.

Real failures come in bursts, which a Poisson distribution leaves out, so a large job needs more spares than advised.
The figures do not depend on the machine.
"""

from __future__ import annotations

import argparse
import json
import random
from pathlib import Path

from benchmarks.replay_trace import Outage, faults, incidents
from slurm_gpuhealth.policy import poisson

NODES = 400
DRAWS = 200


def share_covered(outages: list[Outage], spares: int, days: float) -> float:
    changes = sorted([*((outage.start, 1) for outage in outages), *((outage.end, -1) for outage in outages)])
    out, last, short = 0, 0.0, 0.0
    for when, change in changes:
        short += (when - last) * (out > spares)
        out, last = out + change, when
    return 1 - short / days


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", metavar="TRACE_JSON", type=Path)
    trace = parser.parse_args().trace
    try:
        outages = incidents(faults(json.loads(trace.read_bytes())), 1 / 24)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{trace} is not a fault trace: {type(error).__name__}: {error}")
    days, total = max(outage.end for outage in outages), sum(outage.end - outage.start for outage in outages)
    print(f"{len(outages)} incidents in {days:.0f} days, each out for {total / len(outages):.2f} days on average")
    names = sorted({outage.node for outage in outages})
    names += [""] * (NODES - len(names))  # the trace names only the nodes that failed
    chance = random.Random(0)
    for size in (16, 64, NODES):
        spares = poisson.quantile(total / days * size / NODES, 0.95)
        jobs = [set(chance.sample(names, size)) for _ in range(DRAWS)]
        covered = sum(share_covered([one for one in outages if one.node in job], spares, days) for job in jobs) / DRAWS
        print(f"{size} nodes: {spares} spares for 95% were enough {covered:.0%} of the time")


if __name__ == "__main__":
    main()
