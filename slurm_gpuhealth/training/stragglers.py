"""Which ranks keep the others waiting. Ranks are compared step by step, by durations alone."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median, median_low
from typing import NamedTuple

from slurm_gpuhealth.training.records import MICROSECONDS, Rank, Record

MIN_STEPS = 20
# A straggler must be behind by at least half the margin in this share of the steps, so one slow step names nobody.
_PERSISTENT = 0.75
# Its delay must also be this share of a step. If the network takes nearly all the time, a slow rank costs nothing.
_WORTH_NAMING = 0.01


class Pace(NamedTuple):
    rank: Rank
    steps: int
    work: float  # seconds; this and the next two are medians
    delay: float  # seconds behind the middle rank
    slower: float  # the same, as a share of that rank's work
    last: float  # the share of the steps in which it was last
    is_straggler: bool


class Comparison(NamedTuple):
    world: int
    restart: int
    steps: int
    step_time: float | None
    paces: list[Pace]  # the slowest first
    missing: list[int]  # ranks that have too few of those steps
    has_waits: bool  # if not, the timer has not seen the collective


def latest_run(records: Sequence[Record]) -> list[Record]:
    """Return the records of the job's latest run.

    Every run has the low ranks and replaces their files, so the lowest rank shows which files are left over.
    """
    lead = min((record.rank for record in records), key=lambda rank: (-rank.restart, rank.number))
    run = lead.restart, lead.launch, lead.world
    return [record for record in records if (record.rank.restart, record.rank.launch, record.rank.world) == run]


def _shared(record: Record, window: range) -> range:
    return range(max(record.first, window.start), min(record.end, window.stop))


def _pace(record: Record, middle: dict[int, int], most: dict[int, int], step_time: float, margin: float) -> Pace:
    works = {step: record.works[step - record.first] for step in middle if record.first <= step < record.end}
    shares = [work / max(1, middle[step]) - 1 for step, work in works.items()]
    delay, slower = median(work - middle[step] for step, work in works.items()) / MICROSECONDS, median(shares)
    is_persistent = sum(share >= margin / 2 for share in shares) >= _PERSISTENT * len(works)
    is_straggler = is_persistent and slower >= margin and delay >= _WORTH_NAMING * step_time
    last = sum(work == most[step] for step, work in works.items()) / len(works)
    return Pace(record.rank, len(works), median(works.values()) / MICROSECONDS, delay, slower, last, is_straggler)


def compare(records: Sequence[Record], steps: int = 100, margin: float = 0.05) -> Comparison:
    """Compare the ranks over the last `steps` that most of them have written. `records` must not be empty."""
    run = latest_run(records)
    end = median_low([record.end for record in run if record.totals] or [0])
    window = range(max(0, end - steps), end)
    able = [record for record in run if len(_shared(record, window)) >= MIN_STEPS]
    by_step: dict[int, list[int]] = {}
    for record in able:
        for step in _shared(record, window):
            by_step.setdefault(step, []).append(record.works[step - record.first])
    world, restart = run[0].rank.world, run[0].rank.restart
    missing = sorted(set(range(world)) - {record.rank.number for record in able})
    if not able:
        return Comparison(world, restart, len(window), None, [], missing, False)
    step_time = median(median(r.totals[step - r.first] for step in _shared(r, window)) for r in able) / MICROSECONDS
    # The low median is a healthy rank's even if half are slow, as with one node of two.
    middle = {step: median_low(works) for step, works in by_step.items()}
    most = {step: max(works) for step, works in by_step.items()}
    paces = sorted((_pace(record, middle, most, step_time, margin) for record in able), key=lambda pace: -pace.slower)
    has_waits = any(record.works != record.totals for record in able)
    if not has_waits:
        paces = [pace._replace(is_straggler=False) for pace in paces]
    return Comparison(world, restart, len(by_step), step_time, paces, missing, has_waits)
