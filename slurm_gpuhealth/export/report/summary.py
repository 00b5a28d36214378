"""The figures for a weekly meeting. They are worked out in the same way for a period and for the one before it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slurm_gpuhealth.export.report import figures
from slurm_gpuhealth.export.report.figures import History
from slurm_gpuhealth.export.report.outages import FAILURE, Outage
from slurm_gpuhealth.export.report.period import DAY, Period
from slurm_gpuhealth.model.downtime import Downtime

Span = tuple[float, float]


class Summary(NamedTuple):
    """A figure is None if nothing is on record from which to calculate it."""

    start: float
    end: float
    availability: float | None  # percent of the GPU-hours
    gpu_hours_out: float | None  # for any reason
    other_outages: int | None  # that gpuhc did not cause
    failures: int | None
    gpu_hours_lost: float | None  # to failures
    jobs_hit: int | None  # jobs that held the failed GPU, or any GPU of a failed node, even if they then finished
    users_hit: int | None
    node_days: int


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


class Tally:
    """Adds up one period, node by node."""

    def __init__(self, period: Period, has_accounting: bool) -> None:
        self.period, self._has_accounting = period, has_accounting
        self._gpu_hours = self._out = self._lost = 0.0
        self._failures = self._others = self._days = 0
        self._jobs: set[tuple[int, str]] = set()
        self._has_record = False

    def add(self, history: History, others: Sequence[Downtime], jobs: Iterable[tuple[int, str]], is_gone: bool) -> None:
        period = self.period
        days = [day for day, _, _ in history.days if period.first_day <= day < period.first_day + period.days]
        node = figures.of_node(history._replace(days=(), corrected=(), speeds=()), period)
        spans = [(one.start, one.end) for one in node.outages] + [(one.start, one.end or period.end) for one in others]
        out = _merged(span for span in spans if period.hours_within(*span))
        known = [*out, *((day * DAY, (day + 1) * DAY) for day in days)]
        # Without accounting, nothing is known of a node before gpuhc first saw it.
        first = period.start if self._has_accounting else min((start for start, _ in known), default=period.end)
        last = max((end for _, end in known), default=period.start) if is_gone else period.end
        self._gpu_hours += node.gpu_count * period.hours_within(first, last)
        self._out += sum(node.gpu_hours_of(Outage(FAILURE, *span), period) for span in out)
        self._lost += node.gpu_hours[FAILURE]
        self._failures += len(node.failures)
        self._others += sum(period.holds(one.start) for one in others)
        self._days += len(days)
        self._jobs.update(jobs)
        self._has_record |= bool(known)

    def summary(self) -> Summary:
        # Outages alone, with no record of the time between them, would give an availability of 0%.
        is_known = self._gpu_hours > 0 and (self._has_record if self._has_accounting else self._days > 0)
        is_checked = bool(self._days or self._lost)
        return Summary(
            start=self.period.start,
            end=self.period.end,
            availability=100 * max(0, 1 - self._out / self._gpu_hours) if is_known else None,
            gpu_hours_out=self._out if is_known else None,
            other_outages=self._others if is_known and self._has_accounting else None,
            failures=self._failures if is_checked else None,
            gpu_hours_lost=self._lost if is_checked else None,
            jobs_hit=len(self._jobs) if is_checked else None,
            users_hit=len({user for _, user in self._jobs}) if is_checked else None,
            node_days=self._days,
        )
