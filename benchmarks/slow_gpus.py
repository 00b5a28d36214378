"""Put made-up speeds through the rules for slow GPUs and for trends, with the repeats that those rules ask for.

Usage: python -m benchmarks.slow_gpus [counts|rates|trends]

Speeds have normal noise of 2% between runs and a spread of 2% between GPUs, independent for each metric. The seven
metrics are those that the probe gives for each GPU. A slow GPU loses 15% of its BF16 speed and nothing else. A GPU is
compared with its siblings in the node and, where a row says so, with five peer nodes and its own five past runs. The
settings are the defaults. No real GPU's speeds are used, and the figures do not depend on the machine.

counts  How many of 1,000 slow and of 10,000 healthy GPUs fail. The target is at least 930 and at most 1. Two GPUs with
        neither peers nor a past miss it: two healthy GPUs are more than 10% apart too often, and repeats cannot average
        that away. Warnings are common, since about 1% of healthy GPUs are truly 5% under their siblings in any one
        metric.
rates   The same as rates, to show that the counts are no lucky seed. Each row has 5,000 slow GPUs. Its 5,000 healthy
        ones are drawn from the slow tail and weighted (importance sampling), and their rate has its standard error.
trends  The share of 1,000 nodes that get a trend warning after weekly runs: on any GPU or metric if no speed slides,
        and otherwise on the one GPU whose speed does.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from statistics import fmean, stdev
from typing import NamedTuple

from slurm_gpuhealth.checks.speed import BASELINE_RUNS, judge, peer_medians, wanted_again
from slurm_gpuhealth.checks.trend import WEEK, trends
from slurm_gpuhealth.config.settings import Speed
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.load import References, Speeds
from slurm_gpuhealth.model.readings import GpuReading

NOISE = SPREAD = 0.02
SLOW = 0.15
PEERS = 5
BF16 = "probe.bf16"
ONE = {BF16: 660.0}
ALL = ONE | {"probe.fp32": 50.0, "probe.memory": 3000.0}
ALL |= {
    f"probe.{way}_{kind}": speed for way in ("h2d", "d2h") for kind, speed in (("pinned", 52.0), ("pageable", 14.0))
}
# In standard deviations: about where the healthy GPUs lie that fail, among few siblings and among many.
SHIFTS = (-2.5, -4.0)
GPUS = [
    GpuReading(Gpu(number, f"GPU-{number}", name="NVIDIA H100 80GB HBM3"), {}, power_limit=700) for number in range(8)
]
UUIDS = [str(gpu.gpu.uuid) for gpu in GPUS]
WATCHED = UUIDS[0]

Truth = dict[str, dict[str, float]]


class Setting(NamedTuple):
    metrics: Mapping[str, float]
    gpus: int = 8
    peers: bool = False
    past: bool = False

    def __str__(self) -> str:
        against = ["siblings"] * (self.gpus > 1) + ["peers"] * self.peers + ["past"] * self.past
        return f"{self.gpus} | {len(self.metrics)} | {', '.join(against)}"


SETTINGS = (
    *(Setting(metrics, 8, *known) for metrics in (ONE, ALL) for known in ((False, False), (True, False), (True, True))),
    Setting(ALL, 4),
    Setting(ALL, 2),
    Setting(ALL, 2, peers=True),
    Setting(ALL, 1, peers=True, past=True),
)


class Outcome(NamedTuple):
    statuses: list[Status]  # by GPU
    runs: int


def draw_node(rng: Random, setting: Setting) -> Truth:
    return {
        metric: {uuid: speed * rng.gauss(1, SPREAD) for uuid in UUIDS[: setting.gpus]}
        for metric, speed in setting.metrics.items()
    }


def measure(rng: Random, truth: Speeds) -> Truth:
    return {
        metric: {uuid: true * rng.gauss(1, NOISE) for uuid, true in parts.items()} for metric, parts in truth.items()
    }


def examine(rng: Random, setting: Setting, truth: Truth, slow: float = 0) -> Outcome:
    """The first GPU loses `slow` of its BF16 and nothing else, so that it has only one chance to be caught."""
    references = References(
        peer_medians(measure(rng, draw_node(rng, setting)) for _ in range(PEERS * setting.peers)),
        [(week * WEEK, measure(rng, truth)) for week in range(BASELINE_RUNS * setting.past)],
    )
    truth[BF16][WATCHED] *= 1 - slow
    gpus, runs = GPUS[: setting.gpus], [measure(rng, truth)]
    # The probe gives all its metrics whenever it runs.
    while wanted_again(runs, gpus, references, Speed()):
        runs.append(measure(rng, truth))
    findings = judge(runs, gpus, references, Speed())
    return Outcome([worst(found.status for found in findings if found.gpu == gpu.gpu) for gpu in gpus], len(runs))


def caught(rng: Random, setting: Setting, count: int) -> int:
    """Of `count` slow GPUs, each in a node of its own."""
    return sum(examine(rng, setting, draw_node(rng, setting), SLOW).statuses[0] is Status.FAILURE for _ in range(count))


def healthy(rng: Random, setting: Setting, count: int) -> tuple[list[Status], float]:
    """The statuses of `count` healthy GPUs, and the mean number of runs."""
    outcomes = [examine(rng, setting, draw_node(rng, setting)) for _ in range(math.ceil(count / setting.gpus))]
    return [status for outcome in outcomes for status in outcome.statuses], fmean(outcome.runs for outcome in outcomes)


def false_rate(rng: Random, setting: Setting, count: int) -> tuple[float, float]:
    """The chance that a healthy GPU fails, and its standard error.

    Plain counting would take millions of GPUs. So one metric of the first GPU is drawn from the slow tail, and each
    failure is weighted by how much rarer its GPU is in truth (importance sampling).
    """
    weights = []
    for _ in range(count):
        truth, shifted = draw_node(rng, setting), rng.choice(list(setting.metrics))
        truth[shifted][WATCHED] += setting.metrics[shifted] * SPREAD * rng.choice(SHIFTS)
        deviations = [(truth[metric][WATCHED] / speed - 1) / SPREAD for metric, speed in setting.metrics.items()]
        oversampled = fmean(math.exp(shift * z - shift**2 / 2) for z in deviations for shift in SHIFTS)
        weights.append((examine(rng, setting, truth).statuses[0] is Status.FAILURE) / oversampled)
    return fmean(weights), stdev(weights) / math.sqrt(count)


def trend_share(rng: Random, setting: Setting, weeks: int, slide: float, count: int) -> float:
    """The share of nodes with a trend after weekly runs. With a weekly `slide`, only the sliding GPU counts."""
    warned = 0
    for _ in range(count):
        truth, past = draw_node(rng, setting), []
        for week in range(weeks + 1):
            past.append((float(week * WEEK), measure(rng, truth)))
            truth[BF16][WATCHED] *= 1 - slide
        findings = trends(past, GPUS[: setting.gpus], Speed())
        warned += any(not slide or found.gpu == GPUS[0].gpu for found in findings)
    return warned / count


def _print_table(header: str, rows: Iterable[str]) -> None:
    print(f"\n| {header} |\n|" + " --- |" * (header.count("|") + 1))
    for row in rows:
        print(f"| {row} |", flush=True)


def _counted(rng: Random, setting: Setting, slow: int, well: int) -> str:
    failed, (statuses, runs) = caught(rng, setting, slow), healthy(rng, setting, well)
    warned = statuses.count(Status.WARNING) / len(statuses)
    return f"{setting} | {failed} | {statuses.count(Status.FAILURE)} | {warned:.1%} | {runs:.1f}"


def _estimated(rng: Random, setting: Setting, count: int) -> str:
    rate, error = false_rate(rng, setting, count)
    return f"{setting} | {caught(rng, setting, count) / count:.1%} | {rate * 1e4:.2f} ± {error * 1e4:.2f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", choices=("counts", "rates", "trends"), default="counts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each sample")
    args = parser.parse_args(argv)
    rng, thousand = Random(args.seed), max(2, round(1000 * args.scale))
    if args.table == "counts":
        _print_table(
            f"GPUs | Metrics | Against | Fail, of {thousand:,} slow | Fail, of {10 * thousand:,} healthy | "
            "Healthy that warn | Runs of a healthy node",
            (_counted(rng, setting, thousand, 10 * thousand) for setting in SETTINGS),
        )
    elif args.table == "rates":
        _print_table(
            "GPUs | Metrics | Against | Slow that fail | Healthy that fail, per 10,000",
            (_estimated(rng, setting, 5 * thousand) for setting in SETTINGS),
        )
    else:
        _print_table(
            "GPUs | Weeks | No slide | 0.5% a week | 1% a week",
            (
                f"{gpus} | {weeks} | "
                + " | ".join(
                    f"{trend_share(rng, Setting(ALL, gpus), weeks, s, thousand):.1%}" for s in (0, 0.005, 0.01)
                )
                for gpus in (8, 1)
                for weeks in (7, 12, 25)
            ),
        )


if __name__ == "__main__":
    main()
