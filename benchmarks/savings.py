"""The GPU-hours that a real fault trace costs, with and without withholding a GPU, gap tests and spares.

Usage: python -m benchmarks.savings fault_trace.json

It replays the trace of replay_trace.py against two invented job mixes. It is a model (fault_costs.py and backfill.py),
and runs neither Slurm nor gpuhc's hooks. The default run takes about a minute, and its figures do not depend on the
machine.

Figures are GPU-hours for 400 nodes, as the mean and range over the seeds. Each feature is compared with "none" on the
same jobs and faults, and saves or loses if the mean difference exceeds two standard errors.

Lost     Idle GPUs on draining nodes, withheld GPUs, work done again, restarts, idle spares and delays behind a test,
         whether or not a job wanted those GPUs. Repairs are the same in every row, and are left out.
Stalled  The GPUs of ruined jobs until they run again. Other jobs can use those GPUs, so Lost and Stalled do not add up.
Wait     The mean time before a job first starts.

The trace gives only each fault's node, time, kind and length. It has no jobs, GPU indices, XIDs or topology, and does
not say when a fault could first have been found. So all that follows is assumed, and the choice of kinds is
model-labelled.

Mixes. "shared" is a partition of 50 nodes with 1 spare, where 50% of the jobs take 1 GPU, 20% take 2, 20% take 4 and
10% take 8. "large" has 400 nodes and 4 spares, as `gpuhc advise` gives for 64 nodes. There 30% take 1 node, 25% take 4,
25% take 16, 12% take 32 and 8% take 64. Every node has 8 GPUs.

Seeds draw the jobs, the order of the nodes and the bad GPU. In the shared mix each seed replays the next eighth of the
fleet and is multiplied by 8. So 8 seeds replay every fault once, and the range is wider than a whole fleet's would be.

Jobs arrive at random and ask for 85% of the GPU-hours. Run times are log-normal, with a median of 12 hours, a sigma of
1.5 and a limit of 7 days. Every job takes a checkpoint each hour, at no cost, and needs 10 minutes to restart.

The scheduler starts jobs in order, on the fullest nodes that fit. It backfills around the first job that waits, and
knows every run time. A requeued job is ready after 10 s, and keeps its place in the queue but not its nodes.

Faults are seen at once. An incident that has only double-bit errors ruins the job on one GPU, if that has one. Any
other ruins every job on the node. The repair begins when the node is empty, and lasts as long as in the trace.

Withholding applies to the double-bit errors, if another job remains. The node is repaired when it falls idle, and
drains after 7 days or at a second fault. The placeholder job takes no core or memory that another job needs.

Tests take 10 minutes. Every 20 minutes, idle nodes that have had none for 7 days start one, up to 5% of the nodes. With
"none", a test runs only while no job waits, and delays a job by 10 s; sweep.drain_overdue is off. A gap test also runs
while jobs wait, and delays a job by 5 s. Those two delays are the whole difference in the shared mix. Tests of suspect
GPUs are not modelled.

Tests find the incidents that the trace calls stress test failures, up to 7 days early, and the repair then ruins no
job. Nothing in the trace supports that time, and all that gap tests save among large jobs rests on it (see
--warning-days).

Replacing restarts any ruined job within 10 s, on its other nodes and any spare. With no spare the job is requeued. A
repaired node refills the pool. Spares run no jobs and no tests, and fail as other nodes do.
"""

from __future__ import annotations

import argparse
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.backfill import GPUS, Job
from benchmarks.fault_costs import DAY, Cluster, Costs, Fault, Site
from benchmarks.replay_trace import faults, incidents
from benchmarks.timing import print_table

FLEET = 400
LONGEST_JOB = 7 * DAY
# Model-labelled. The trace's "GPU xid Error" has no number, so it cannot be known to stay within one GPU.
MEMORY = "GPU DBE(Double Bit ECC) > Threshold"
FOUND_BY_A_TEST = "Stress Test Failure"


class Incident(NamedTuple):
    time: float
    node: str
    repair: float
    memory: bool
    testable: bool


class Mix(NamedTuple):
    nodes: int  # of the partition; it divides FLEET
    shapes: dict[tuple[int, int], int]  # the percentage of jobs with so many nodes, and GPUs on each
    median_hours: float
    spares: int


MIXES = {
    "shared": Mix(50, {(1, 1): 50, (1, 2): 20, (1, 4): 20, (1, 8): 10}, 12, 1),
    "large": Mix(FLEET, {(1, 8): 30, (4, 8): 25, (16, 8): 25, (32, 8): 12, (64, 8): 8}, 12, 4),
}


def read_incidents(events: Sequence[dict[str, Any]]) -> list[Incident]:
    """An incident is of a kind only if all of its faults are."""
    starts = [event for event in events if event["event_type"] == "fault_start"]
    found = []
    for outage in incidents(faults(events), 1 / DAY):
        kinds = [
            event["fault_type"]
            for event in starts
            if event["node_id"] == outage.node and outage.start <= event["event_time"] <= outage.end
        ]
        memory = all(kind["Desc"] == MEMORY for kind in kinds)
        testable = all(kind["Class"] == FOUND_BY_A_TEST for kind in kinds)
        found.append(Incident(outage.start * DAY, outage.node, (outage.end - outage.start) * DAY, memory, testable))
    return found


def draw_faults(trace: Sequence[Incident], size: int, seed: int, warning: float) -> list[Fault]:
    """Seeds take the fleet's partitions in turn, so that each round of them replays every fault once."""
    shuffle, partition = divmod(seed, FLEET // size)
    names = sorted({incident.node for incident in trace})
    places = dict(zip(names, random.Random(f"nodes {shuffle}").sample(range(FLEET), len(names)), strict=True))
    chance = random.Random(f"GPUs {seed}")
    return [
        Fault(
            one.time,
            places[one.node] % size,
            one.repair,
            chance.randrange(GPUS) if one.memory else None,
            warning if one.testable else 0,
        )
        for one in trace
        if places[one.node] // size == partition
    ]


def draw_jobs(mix: Mix, load: float, until: float, seed: int) -> list[Job]:
    """Jobs that ask for exactly this share of the GPU-hours, and arrive at random times."""
    chance = random.Random(f"jobs {seed}")
    shapes = [shape for shape, share in mix.shapes.items() for _ in range(share)]
    jobs, wanted = [], load * mix.nodes * GPUS * until
    while wanted > 0:
        nodes, gpus = chance.choice(shapes)
        hours = min(chance.lognormvariate(math.log(mix.median_hours), 1.5), LONGEST_JOB)
        jobs.append(Job(chance.uniform(0, until), nodes, gpus, hours))
        wanted -= nodes * gpus * hours
    return sorted(jobs, key=lambda job: job.submitted)


def sites(plain: Site, spares: int) -> dict[str, Site]:
    return {
        "none": plain,
        "withhold": plain._replace(withhold=True),
        "gaps": plain._replace(gaps=True),
        "replace": plain._replace(spares=spares),
        "all": plain._replace(withhold=True, gaps=True, spares=spares),
    }


def verdict(savings: Sequence[float]) -> str:
    """Whether the mean lies more than two standard errors from zero."""
    if not any(savings):
        return "no effect"
    mean = fmean(savings)
    error = math.sqrt(fmean((saving - mean) ** 2 for saving in savings) / (len(savings) - 1))
    if abs(mean) <= 2 * error:
        return "within noise"
    return "saves" if mean > 0 else "loses"


def report(results: dict[str, list[Costs]], scale: float) -> None:
    def mean(runs: Sequence[Costs], name: str) -> str:
        return f"{round(scale * fmean(getattr(costs, name) for costs in runs)):,}"

    def saved(runs: Sequence[Costs], cost: Callable[[Costs], float]) -> str:
        if runs is results["none"]:
            return ""
        savings = [scale * (cost(plain) - cost(costs)) for plain, costs in zip(results["none"], runs, strict=True)]
        mean, low, high = (round(measure(savings)) for measure in (fmean, min, max))
        return f"{verdict(savings)}: {mean:+,} ({low:+,} to {high:+,})" if any(savings) else verdict(savings)

    def means(*names: str) -> Iterator[Sequence[str]]:
        return ((feature, *(mean(runs, name) for name in names)) for feature, runs in results.items())

    print(f"Repairs take {mean(results['none'], 'repair')} GPU-hours in every row, which are left out below.\n")
    print_table(
        ("Features", "Lost", "Saved (range)", "Stalled", "Stall saved (range)", "Wait, hours"),
        [
            (
                feature,
                mean(runs, "lost"),
                saved(runs, lambda costs: costs.lost),
                mean(runs, "stalled"),
                saved(runs, lambda costs: costs.stalled),
                f"{fmean(costs.mean_wait for costs in runs):.2f}",
            )
            for feature, runs in results.items()
        ],
    )
    print()
    print_table(
        ("Features", "Draining", "Withheld", "Redone", "Spares", "Preemption"),
        list(means("draining", "withheld", "redone", "spares", "preemption")),
    )
    print()
    print_table(
        ("Features", "Tests", "Faults found by a test", "GPUs withheld", "Withheld to the time limit"),
        list(means("tests", "found", "withholdings", "timed_out")),
    )


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    option = parser.add_argument
    option("trace", metavar="TRACE_JSON", type=Path)
    option("--mix", choices=MIXES, help="run only this job mix")
    option("--only", choices=list(sites(Site(), 1))[1:], help="compare only this row with the first")
    option("--seeds", type=_number(int, 2, 1000), default=8)
    option("--load", type=_number(float, 0.01, 0.95), default=0.85, help="the share of the GPU-hours that jobs ask for")
    option("--spares", type=_number(int, 1, 20), help="in each partition, instead of the mix's own number")
    option("--withhold-days", type=_number(float, 0, 60), default=7, help="isolation.max_time")
    option("--warning-days", type=_number(float, 0, 60), default=7, help="how early a test can find a testable fault")
    option("--requeue-last", action="store_true", help="a requeued job loses its place in the queue")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        trace = read_incidents(json.loads(args.trace.read_bytes()))
        end = max(incident.time + incident.repair for incident in trace)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.trace} is not a fault trace: {type(error).__name__}: {error}")
    if len({incident.node for incident in trace}) > FLEET:
        parser.error(f"{args.trace} names more than {FLEET} nodes")
    memory, testable = sum(one.memory for one in trace), sum(one.testable for one in trace)
    print(f"{len(trace)} incidents in {end / DAY:.0f} days: {memory} in one GPU's memory, {testable} testable.")
    plain = Site(max_withheld=args.withhold_days * DAY, requeue_last=args.requeue_last)
    for name in [args.mix] if args.mix else MIXES:
        mix = MIXES[name]
        results: dict[str, list[Costs]] = {}
        for seed in range(args.seeds):
            # Jobs keep coming until a GPU that is withheld on the last day has been given up.
            jobs = draw_jobs(mix, args.load, end + max(plain.max_withheld, Site().max_withheld), seed)
            drawn = draw_faults(trace, mix.nodes, seed, args.warning_days * DAY)
            for feature, site in sites(plain, args.spares or mix.spares).items():
                if not args.only or feature in ("none", args.only):
                    results.setdefault(feature, []).append(Cluster(mix.nodes, site, end).replay(jobs, drawn))
        print(f"\nThe {name} mix, in GPU-hours for {FLEET} nodes, over {args.seeds} seeds.")
        report(results, FLEET / mix.nodes)


if __name__ == "__main__":
    main()
