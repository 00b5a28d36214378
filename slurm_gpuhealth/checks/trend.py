"""Find a speed that declines over weeks, in steps too small for any one run to show.

A line is fitted to the weekly medians, so one odd run neither makes nor hides a trend. It warns if it falls by more
than `speed.warn`, and its slope is `SIGMAS` standard errors from level. A lasting step down can count as a decline.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from statistics import fmean, median
from typing import NamedTuple

from slurm_gpuhealth.checks.speed import PAGEABLE, usable
from slurm_gpuhealth.config.settings import Speed
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.load import WHOLE_NODE, Speeds, figure, metric_of
from slurm_gpuhealth.model.readings import GpuReading

WEEK = 7 * 86400
WINDOWS = (8, 13, 26)  # weeks: a long window would dilute a slide that began lately
MIN_WEEKS = 6
SIGMAS = 4  # a node has dozens of series, and each is looked at every week

# The week, counted from the latest run and so not above 0, and the logarithm of the speed. Oldest first.
Series = Sequence[tuple[int, float]]


class _Slide(NamedTuple):
    share: float
    metric: str
    weeks: int
    start: float
    end: float

    @property
    def summary(self) -> str:
        label, unit = metric_of(self.metric)
        figures = f"from {figure(self.start)} to {figure(self.end)} {unit}".rstrip()
        return f"{label} has dropped {self.share:.0%} in {self.weeks} weeks ({figures})"


def _weekly(past: Sequence[tuple[float, Speeds]]) -> dict[str, dict[str, Series]]:
    """Reduce the past speeds to one point a week, so that a day of many tests weighs no more than any other."""
    latest = max((time for time, _ in past), default=0)
    values = defaultdict(list)
    for time, speeds in past:
        week = round((time - latest) / WEEK)
        for metric, parts in speeds.items():
            if -week < max(WINDOWS) and metric not in PAGEABLE:
                for part, value in parts.items():
                    if usable([value]):
                        values[metric, part, week].append(math.log(value))
    series: dict[str, dict[str, Series]] = defaultdict(dict)
    for (metric, part, week), logs in sorted(values.items()):
        series[metric][part] = [*series[metric].get(part, ()), (week, median(logs))]
    return series


def _noise(all_series: Sequence[Series]) -> float:
    """Estimate the standard deviation between runs.

    It uses the median change from week to week, which a slow decline or one odd run hardly affects.
    """
    steps = [abs(after - before) for series in all_series for (_, before), (_, after) in pairwise(series)]
    # The median step of normal noise is 0.954 deviations. Few steps may be small by luck, so they count for more.
    return median(steps) / 0.954 * (1 + 8 / len(steps)) if steps else math.inf


def _slides(metric: str, series: Series, noise: float, limits: Speed) -> Iterator[_Slide]:
    for window in WINDOWS:
        points = [(week, value) for week, value in series if -week < window]
        if len(points) < MIN_WEEKS:
            continue
        # Theil and Sen's line: the median of the slopes between all pairs.
        slope = median((v2 - v1) / (w2 - w1) for (w1, v1), (w2, v2) in combinations(points, 2))
        level = median(value - slope * week for week, value in points)
        weeks = [week for week, _ in points]
        middle = fmean(weeks)
        error = noise / math.sqrt(sum((week - middle) ** 2 for week in weeks))
        if -slope > SIGMAS * error:
            start, end = (math.exp(level + slope * week) for week in (weeks[0], weeks[-1]))
            if end < start * (1 - limits.warn):
                yield _Slide(1 - end / start, metric, weeks[-1] - weeks[0], start, end)


def trends(past: Sequence[tuple[float, Speeds]], gpus: Sequence[GpuReading], limits: Speed) -> list[Finding]:
    """Return warnings of declining speed: at most one for each GPU still in the node, and one for the whole node."""
    present = {WHOLE_NODE: None, **{gpu.gpu.uuid: gpu.gpu for gpu in gpus if gpu.gpu.uuid}}
    slides: dict[str, list[_Slide]] = {part: [] for part in present}
    for metric, parts in _weekly(past).items():
        noise = _noise(list(parts.values()))
        for part in parts.keys() & present.keys():
            if steepest := max(_slides(metric, parts[part], noise, limits), default=None):
                slides[part].append(steepest)
    findings = []
    for part, own in slides.items():
        if own:
            own.sort(reverse=True)
            related = tuple(slide.metric for slide in own)
            findings.append(
                Finding("speed", Status.WARNING, own[0].summary, present[part], code="trend", related=related)
            )
    return findings
