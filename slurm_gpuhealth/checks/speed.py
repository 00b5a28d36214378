"""Find a GPU that is slow but logs nothing.

A result warns at `speed.warn` and fails at `speed.fail` below any of three references:

- its siblings: the median of the node's other GPUs of the same model;
- its peers: the median of other nodes with the same GPU count, model and power limit;
- its past: the median of the GPU's own first results.

Siblings show nothing if most of a node's GPUs are slow, so `datasheet` adds a floor. A shortfall counts only if it
shows in at least two runs, and in all runs but one. The caller repeats the test while the verdict is open.

benchmarks/slow_gpus.py measures the rule's error rates on made-up speeds. Its known weak case is a node of two GPUs
with no peers and no past: two healthy GPUs can be more than 10% apart, and repeats do not average that away.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median, median_low
from typing import NamedTuple

from slurm_gpuhealth.checks import datasheet
from slurm_gpuhealth.config.settings import Speed
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.load import WHOLE_NODE, References, Speeds, figure, metric_of
from slurm_gpuhealth.model.readings import GpuReading

MAX_RUNS = 5
BASELINE_RUNS = 5
MIN_PEERS = 2
ENOUGH_SIBLINGS = 3
CLEARLY = 0.95  # two runs that are both this far under a failing level need no third
NEVER = -math.inf

# These pass through a buffer that the host's CPU fills, so they say little about the GPU.
PAGEABLE = frozenset({"probe.h2d_pageable", "probe.d2h_pageable"})
# Shared switches, NUMA distance and NVLink bridges make these differ between healthy slots.
BY_SLOT = PAGEABLE | {"probe.h2d_pinned", "probe.d2h_pinned", "nvbandwidth.h2d", "nvbandwidth.d2h", "nvbandwidth.peer"}


class _Bar(NamedTuple):
    """A reference speed, and the speeds below which a result warns or fails."""

    name: str
    value: float
    warn: float
    fail: float
    is_datasheet: bool = False


class _Shortfall(NamedTuple):
    """A result whose median is below the warning level of a reference."""

    metric: str
    gpu: Gpu | None
    values: Sequence[float]
    bar: _Bar

    @property
    def share(self) -> float:
        return 1 - median(self.values) / self.bar.value

    def under(self, level: float) -> int:
        return sum(value < level for value in self.values)

    def confirmed(self, level: float) -> bool:
        # The median alone would fail too many of the healthy GPUs that have always been a little slow.
        return self.under(level) >= max(2, len(self.values) - 1)

    @property
    def status(self) -> Status:
        if self.confirmed(self.bar.fail):
            return Status.FAILURE
        if self.confirmed(self.bar.warn):
            return Status.WARNING
        # A failing figure whose repeat did not run must not pass for a healthy one.
        return Status.UNKNOWN if len(self.values) == self.under(self.bar.fail) == 1 else Status.OK

    @property
    def undecided(self) -> bool:
        """Whether another run is needed. A result near the failing level takes four or five."""
        runs, failing = len(self.values), self.under(self.bar.fail)
        if runs == 1:
            return True
        if failing >= runs - 1:
            return failing < MAX_RUNS - 1 and self.under(self.bar.fail * CLEARLY) < runs
        return runs == 2 and not self.confirmed(self.bar.warn)

    @property
    def summary(self) -> str:
        label, unit = metric_of(self.metric)
        figures = f"{figure(median(self.values))} and {figure(self.bar.value)} {unit}".rstrip()
        return f"{label} is {self.share:.0%} below {self.bar.name} ({figures})"


def usable(values: Iterable[float]) -> list[float]:
    """Return the values that can serve as a reference. Zero is a stalled GPU's result, and cannot."""
    return [value for value in values if 0 < value < math.inf]


def _model(gpu: GpuReading) -> str:
    return gpu.gpu.name or (f"device {gpu.device_id:#06x}" if gpu.device_id else "unknown GPU")


def hardware_type(gpus: Sequence[GpuReading]) -> str:
    """Return a description that is equal for nodes that should be equally fast.

    It includes the usual power limit, because sites cap power on purpose.
    """
    kinds = []
    for model, count in sorted(Counter(map(_model, gpus)).items()):
        limits = Counter(round(gpu.power_limit) for gpu in gpus if gpu.power_limit and _model(gpu) == model)
        usual = max(limits, key=lambda watts: (limits[watts], watts), default=None)
        kinds.append(f"{count} x {model}" + (f", {usual} W" if usual else ""))
    return " + ".join(kinds) or "no GPUs"


def _samples(runs: Iterable[Speeds]) -> dict[str, dict[str, list[float]]]:
    samples: dict[str, dict[str, list[float]]] = {}
    for run in runs:
        for metric, parts in run.items():
            for part, value in parts.items():
                if 0 <= value < math.inf:
                    samples.setdefault(metric, {}).setdefault(part, []).append(value)
    return samples


def settled(runs: Sequence[Speeds]) -> Speeds:
    """Return the median of the runs, ignoring values that are negative or not finite."""
    return {
        metric: {part: median(values) for part, values in parts.items()} for metric, parts in _samples(runs).items()
    }


def peer_medians(nodes: Iterable[Speeds]) -> dict[str, float]:
    """Return each metric's median across nodes, counting each node once.

    With an even count the lower middle value is used, so that one fast node cannot make the others fail.
    """
    votes = defaultdict(list)
    for node in nodes:
        for metric, parts in node.items():
            if values := usable(parts.values()):
                votes[metric].append(median(values))
    return {metric: median_low(values) for metric, values in votes.items() if len(values) >= MIN_PEERS}


def _bar(name: str, metric: str, value: float, limits: Speed, may_fail: bool = True) -> _Bar:
    if metric in PAGEABLE:
        return _Bar(name, value, value * (1 - 2 * limits.fail), NEVER)
    fail = value * (1 - limits.fail)
    return _Bar(name, value, max(fail, value * (1 - limits.warn)), fail if may_fail else NEVER)


def _baseline(metric: str, part: str, references: References) -> list[float]:
    # The earliest runs, since a window of recent ones would follow a slow slide down.
    return usable(speeds.get(metric, {}).get(part, 0) for _, speeds in references.past)[:BASELINE_RUNS]


def _kind(gpu: GpuReading, metric: str) -> tuple[object, ...]:
    """Return a key that is equal for GPUs that should be equally fast.

    It uses the link's maximum width and generation, which do not change when the link trains down.
    """
    link = (gpu.pcie.max_width, gpu.pcie.max_generation) if gpu.pcie and metric in BY_SLOT else None
    return _model(gpu), bool(gpu.mig_enabled), link


def _gpu_bars(
    metric: str, gpu: GpuReading, siblings: Sequence[float], peers: float, past: Sequence[float], limits: Speed
) -> Iterator[_Bar]:
    by_slot = metric in BY_SLOT
    # Once a slot's own speed is known, it replaces the guess that slots are alike.
    if not (by_slot and len(past) == BASELINE_RUNS):
        if siblings:
            # One or two siblings may just be fast, so they only warn if there are peers to compare with.
            decides = not by_slot and (len(siblings) >= ENOUGH_SIBLINGS or not peers)
            yield _bar(
                "the other GPUs" if len(siblings) > 1 else "the other GPU", metric, median(siblings), limits, decides
            )
        if peers:
            yield _bar("similar nodes", metric, peers, limits, not by_slot)
    if past:
        yield _bar("its past results", metric, median(past), limits)
    if backstop := datasheet.backstop(gpu, metric):
        yield _Bar("its datasheet", backstop.peak, backstop.floor, backstop.floor, is_datasheet=True)


def _node_bars(
    metric: str, gpus: Sequence[GpuReading], peers: float, past: Sequence[float], limits: Speed
) -> Iterator[_Bar]:
    # Modules come on a baseboard with fixed wiring. The same cards can sit in servers of any topology.
    fixed = all(map(datasheet.is_module, gpus))
    if peers and (fixed or len(past) < BASELINE_RUNS):
        yield _bar("similar nodes", metric, peers, limits, fixed)
    if past:
        yield _bar("its past results", metric, median(past), limits)


def _shortfalls(
    runs: Sequence[Speeds], gpus: Sequence[GpuReading], references: References, limits: Speed
) -> Iterator[_Shortfall]:
    by_uuid = {gpu.gpu.uuid: gpu for gpu in gpus if gpu.gpu.uuid}
    for metric, parts in _samples(runs).items():
        now = {part: median(values) for part, values in parts.items()}
        kinds = {uuid: _kind(gpu, metric) for uuid, gpu in by_uuid.items()}
        peers = max(usable([references.peers.get(metric, 0)]), default=0)
        # The median of nodes that mix models or slots describes none of them.
        gpu_peers = peers if len(set(kinds.values())) == 1 else 0
        for part, values in parts.items():
            gpu, past = by_uuid.get(part), _baseline(metric, part, references)
            if gpu:
                siblings = usable(now[other] for other in now if other != part and kinds.get(other) == kinds[part])
                bars = _gpu_bars(metric, gpu, siblings, gpu_peers, past, limits)
            elif part == WHOLE_NODE:
                bars = _node_bars(metric, gpus, peers, past, limits)
            else:
                continue
            yield from (
                _Shortfall(metric, gpu.gpu if gpu else None, values, bar) for bar in bars if now[part] < bar.warn
            )


def wanted_again(runs: Sequence[Speeds], gpus: Sequence[GpuReading], references: References, limits: Speed) -> set[str]:
    """Return the metrics that need another run before they can be judged."""
    if len(runs) >= MAX_RUNS:
        return set()
    return {found.metric for found in _shortfalls(runs, gpus, references, limits) if found.undecided}


def judge(runs: Sequence[Speeds], gpus: Sequence[GpuReading], references: References, limits: Speed) -> list[Finding]:
    """Return at most one finding for each GPU and status. A metric is named once, under its worst status."""
    gravest: dict[tuple[Gpu | None, str], _Shortfall] = {}
    # The datasheet is far above any real result, so it would always seem the worst. Other references go before it.
    for found in sorted(
        _shortfalls(runs, gpus, references, limits),
        key=lambda found: (-found.status.rank, found.bar.is_datasheet, -found.share),
    ):
        gravest.setdefault((found.gpu, found.metric), found)
    groups = defaultdict(list)
    for found in gravest.values():
        if found.status is not Status.OK:
            groups[found.gpu, found.status].append(found)
    return [_finding(group) for group in groups.values()]


def _finding(group: Sequence[_Shortfall]) -> Finding:
    lead = group[0]
    finding = Finding(
        "speed",
        lead.status,
        lead.summary + (", but was not measured again" if lead.status is Status.UNKNOWN else ""),
        lead.gpu,
        code="slow",
        evidence="\n".join(f"{found.summary}, from runs of {', '.join(map(figure, found.values))}" for found in group),
        related=tuple(found.metric for found in group),
    )
    if lead.status is Status.FAILURE:
        return finding._replace(remedy=Remedy.RETEST, basis=Basis.CIRCUMSTANTIAL)
    return finding
