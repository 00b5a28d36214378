"""The report's numbers. Nothing here reads or draws anything.

A failure is an incident with a fault. It counts once, however many faults follow. Sweeps, benchmarks and holds are not
failures until a fault is found in them. A node-day is a UTC day on which a node's health check read its GPUs. The
GPU-hours of an outage are those of all the node's GPUs, including the time in which its last jobs finish.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from slurm_gpuhealth.export.report.outages import CLOSED, FAILURE, HOLD, OPEN, TEST, Outage
from slurm_gpuhealth.export.report.period import DAY, HOUR, Period
from slurm_gpuhealth.policy.causes import scope_of
from slurm_gpuhealth.store.ledger import WithheldGpu

_NOISE = 3  # a node is listed as slow from this many percent below the median
# Hours. A time to recover counts under the first of these that it is below.
RECOVERY_BOUNDS = (0.25, 1, 4, 24, 168, math.inf)

Series = dict[int, float]  # by step of the period; a step without a reading is absent
Row = dict[str, Any]


class History(NamedTuple):
    """One node's history. The readings are as the archive's ledger returns them."""

    name: str
    gpus: Sequence[Row] = ()
    gpu_count: int = 0
    outages: Sequence[Outage] = ()
    days: Sequence[tuple[int, int | None, str]] = ()
    corrected: Sequence[tuple[int, str, int]] = ()
    speeds: Sequence[tuple[float, str, dict[str, float]]] = ()
    withheld: Sequence[WithheldGpu] = ()


class NodeFigures(NamedTuple):
    name: str
    gpus: Sequence[Row]
    gpu_count: int
    outages: list[Outage]  # those that overlap the period
    failures: list[Outage]  # those that began in the period
    days: int  # how many days the node was observed on
    observed_failures: int  # the failures that began on those days
    gpu_hours: dict[str, float]  # by kind of outage
    hottest: tuple[int, str] | None  # the temperature, and the GPU's UUID
    corrected_by_gpu: Counter[str]
    temperature: Series
    corrected: Series
    speeds: dict[tuple[str, str], Series]  # by profile and metric
    withheld: Sequence[WithheldGpu] = ()  # those that overlap the period

    def gpu_hours_of(self, outage: Outage, period: Period) -> float:
        return _gpu_hours(outage, self.gpu_count, self.withheld, period)


class Spread(NamedTuple):
    """The median and the worst value across the nodes, at each step."""

    median: Series
    worst: Series


class Speed(NamedTuple):
    profile: str
    metric: str
    nodes: int
    spread: Spread


class Figures(NamedTuple):
    nodes: int
    gpus: int
    node_days: int
    failures: int
    failures_per_1000_node_days: float | None
    recovery: Row
    gpu_hours: dict[str, float]
    incidents: dict[str, Series]
    causes: list[Row]
    open: list[Row]
    worst_nodes: list[Row]
    worst_gpus: list[Row]
    temperature: Spread
    corrected: Series
    speeds: list[Speed]
    hottest_gpus: list[Row]
    slowest_nodes: list[Row]
    common_causes: list[Row]
    withheld: list[Row]


def _gpu_hours(outage: Outage, gpus: int, withheld: Sequence[WithheldGpu], period: Period) -> float:
    """While one GPU is withheld, the others are in service."""
    overlaps = ((max(outage.start, one.start), min(outage.end, one.end or outage.end)) for one in withheld)
    in_service = sum(period.hours_within(start, end) for start, end in overlaps if start < end)
    return gpus * period.hours_within(outage.start, outage.end) - max(0, gpus - 1) * in_service


def of_node(history: History, period: Period) -> NodeFigures:
    steps = period.steps
    outages = [o for o in history.outages if o.end >= period.start or o.ending == OPEN]
    outages = [o for o in outages if not period.has_ended_by(o.start)]
    failures = [o for o in outages if o.kind == FAILURE and o.is_new and o.start >= period.start]
    days = [row for row in history.days if row[0] in steps]
    observed = {row[0] for row in days}
    gpu_hours = dict.fromkeys((FAILURE, HOLD, TEST), 0.0)
    withheld = [one for one in history.withheld if one.end is None or one.end >= period.start]
    withheld = [one for one in withheld if not period.has_ended_by(one.start)]
    for outage in outages:
        gpu_hours[outage.kind] += _gpu_hours(outage, history.gpu_count, withheld, period)
    temperature: Series = {}
    for day, degrees, _ in days:
        if degrees is not None and degrees > temperature.get(steps[day], -1):
            temperature[steps[day]] = degrees
    corrected: Series = {}
    by_gpu: Counter[str] = Counter()
    for day, uuid, count in history.corrected:
        if day in steps:
            corrected[steps[day]] = corrected.get(steps[day], 0) + count
            by_gpu[uuid] += count
    speeds: dict[tuple[str, str], Series] = defaultdict(dict)
    for when, profile, slowest in history.speeds:
        if (step := steps.get(int(when // DAY))) is not None:
            for metric, value in slowest.items():
                speeds[profile, metric][step] = min(value, speeds[profile, metric].get(step, value))
    return NodeFigures(
        name=history.name,
        gpus=history.gpus,
        gpu_count=history.gpu_count,
        outages=outages,
        failures=failures,
        days=len(observed),
        observed_failures=sum(failure.start // DAY in observed for failure in failures),
        gpu_hours=gpu_hours,
        hottest=max(((degrees, uuid) for _, degrees, uuid in days if degrees is not None), default=None),
        corrected_by_gpu=by_gpu,
        temperature=temperature,
        corrected=corrected,
        speeds=dict(speeds),
        withheld=withheld,
    )


def _recovery(failures: Iterable[Outage]) -> Row:
    """Return the times from the fault to the close of its incident. The 90th percentile is by nearest rank."""
    hours = sorted((failure.end - failure.start) / HOUR for failure in failures if failure.ending == CLOSED)
    classes = Counter(next(bound for bound in RECOVERY_BOUNDS if one < bound) for one in hours)
    return {
        "recovered": len(hours),
        "median_hours": statistics.median(hours) if hours else None,
        "p90_hours": hours[math.ceil(9 * len(hours) / 10) - 1] if hours else None,
        "counts": [classes[bound] for bound in RECOVERY_BOUNDS],
    }


def _causes(nodes: Sequence[NodeFigures], period: Period) -> list[Row]:
    causes: dict[str, Row] = {}
    for node in nodes:
        for outage in node.outages:
            if fault := outage.fault:
                new = {"code": fault["code"], "example": fault["summary"], "failures": 0, "gpu_hours": 0}
                row = causes.setdefault(fault["code"], new)
                row["failures"] += outage.is_new and outage.start >= period.start
                row["gpu_hours"] += node.gpu_hours_of(outage, period)
    return sorted(causes.values(), key=lambda row: (-row["failures"], -row["gpu_hours"], row["code"]))


def _common_causes(nodes: Sequence[NodeFigures], period: Period) -> list[Row]:
    rows: dict[str, Row] = {}
    for node in nodes:
        for outage in node.outages:
            if outage.cause and (fault := outage.fault):
                new = {"cause": scope_of(outage.cause), "since": outage.start, "culprit": None, "gpu_hours": 0}
                row = rows.setdefault(outage.cause, {**new, "nodes": {}, "codes": {}})
                row["nodes"][node.name] = row["codes"][fault["code"]] = None
                row["since"] = min(row["since"], outage.start)
                row["culprit"] = node.name if fault.get("culprit") else row["culprit"]
                row["gpu_hours"] += node.gpu_hours_of(outage, period)
    listed = [{**row, "nodes": list(row["nodes"]), "codes": list(row["codes"])} for row in rows.values()]
    return sorted(listed, key=lambda row: -row["since"])


def _withheld(nodes: Sequence[NodeFigures], period: Period) -> list[Row]:
    rows: list[Row] = [
        {"node": node.name, "since": one.start, "hours": ((one.end or period.end) - one.start) / HOUR}
        | {"gpu_hours_saved": None if one.end is None else one.gpu_seconds / HOUR}
        for node in nodes
        for one in node.withheld
    ]
    return sorted(rows, key=lambda row: -row["since"])


def _own_failures(node: NodeFigures) -> list[Outage]:
    return [failure for failure in node.failures if not failure.is_victim]


def _worst_nodes(nodes: Sequence[NodeFigures]) -> list[Row]:
    nodes = [node for node in nodes if any(one.kind == FAILURE and not one.is_victim for one in node.outages)]
    ranked = sorted(nodes, key=lambda node: (-len(_own_failures(node)), -node.gpu_hours[FAILURE]))
    return [
        {
            "node": node.name,
            "failures": len(_own_failures(node)),
            "gpu_hours": node.gpu_hours[FAILURE],
            "causes": [code for code, _ in Counter(o.fault["code"] for o in node.outages if o.fault).most_common()],
        }
        for node in ranked
        if node.failures or node.gpu_hours[FAILURE]
    ]


def _worst_gpus(nodes: Sequence[NodeFigures]) -> list[Row]:
    """Return the GPUs with the most failures and errors. GPUs are keyed by UUID, so a moved GPU keeps its record."""
    gpus: dict[object, Row] = {}

    def row(node: NodeFigures, gpu: Row) -> Row:
        new = {"node": node.name, **{key: gpu.get(key) for key in ("gpu", "serial", "uuid")}}
        return gpus.setdefault(gpu["uuid"] or (node.name, gpu["gpu"]), {**new, "failures": 0, "corrected": 0})

    failures = [(node, failure) for node in nodes for failure in _own_failures(node)]
    for node, failure in sorted(failures, key=lambda pair: -pair[1].start):
        if failure.fault and (failure.fault["uuid"] or failure.fault["gpu"] is not None):
            row(node, failure.fault)["failures"] += 1
    for node in nodes:
        for uuid, count in node.corrected_by_gpu.items():
            row(node, next((gpu for gpu in node.gpus if gpu["uuid"] == uuid), {"uuid": uuid}))["corrected"] += count
    return sorted(gpus.values(), key=lambda gpu: (-gpu["failures"], -gpu["corrected"]))


def _hottest_gpus(nodes: Sequence[NodeFigures]) -> list[Row]:
    rows: list[Row] = []
    for node in nodes:
        if node.hottest:
            degrees, uuid = node.hottest
            gpu = next((gpu for gpu in node.gpus if gpu["uuid"] == uuid), {})
            named = {"gpu": gpu.get("gpu"), "serial": gpu.get("serial"), "uuid": uuid}
            rows.append({"node": node.name, **named, "temperature": degrees})
    return sorted(rows, key=lambda row: -row["temperature"])


def _slowest_nodes(nodes: Sequence[NodeFigures]) -> list[Row]:
    """Return the nodes whose latest results are furthest below their peers' median, each with its worst metric."""
    latest: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for node in nodes:
        for key, series in node.speeds.items():
            latest[key][node.name] = series[max(series)]
    rows: dict[str, Row] = {}
    for (_, metric), values in latest.items():
        median = statistics.median(values.values())
        for name, value in values.items():
            behind = 100 * (median - value) / median if median > 0 else 0
            if behind >= _NOISE and behind > rows.get(name, {}).get("percent_behind", 0):
                rows[name] = {"node": name, "metric": metric, "value": value, "percent_behind": behind}
    return sorted(rows.values(), key=lambda row: -row["percent_behind"])


def _across(series: Iterable[Series], combine: Callable[[list[float]], float]) -> Series:
    values = defaultdict(list)
    for one in series:
        for step, value in one.items():
            values[step].append(value)
    return {step: combine(values[step]) for step in sorted(values)}


def _spread(series: Sequence[Series], worst: Callable[[list[float]], float]) -> Spread:
    return Spread(_across(series, statistics.median), _across(series, worst))


def of_fleet(nodes: Sequence[NodeFigures], period: Period) -> Figures:
    steps, node_days = period.steps, sum(node.days for node in nodes)
    failures = [failure for node in nodes for failure in node.failures]
    incidents: dict[str, Series] = {FAILURE: {}, HOLD: {}, TEST: {}}
    speeds = defaultdict(list)
    for node in nodes:
        for outage in node.outages:
            # A node's clock may be ahead of this one.
            if outage.is_new and (step := steps.get(int(min(outage.start, period.end) // DAY))) is not None:
                incidents[outage.kind][step] = incidents[outage.kind].get(step, 0) + 1
        for key, series in node.speeds.items():
            speeds[key].append(series)
    still_open = [
        {"node": node.name, "since": o.start, "hours": (o.end - o.start) / HOUR}
        | {key: o.fault[key] for key in ("code", "gpu", "summary")}
        for node in nodes
        for o in node.outages
        if o.fault and o.ending == OPEN
    ]
    return Figures(
        nodes=len(nodes),
        gpus=sum(node.gpu_count for node in nodes),
        node_days=node_days,
        failures=len(failures),
        failures_per_1000_node_days=1000 * sum(n.observed_failures for n in nodes) / node_days if node_days else None,
        recovery=_recovery(failures),
        gpu_hours={kind: sum(node.gpu_hours[kind] for node in nodes) for kind in incidents},
        incidents=incidents,
        causes=_causes(nodes, period),
        open=sorted(still_open, key=lambda row: row["since"]),
        worst_nodes=_worst_nodes(nodes),
        worst_gpus=_worst_gpus(nodes),
        temperature=_spread([node.temperature for node in nodes], max),
        corrected=_across((node.corrected for node in nodes), sum),
        speeds=[Speed(*key, len(series), _spread(series, min)) for key, series in sorted(speeds.items())],
        hottest_gpus=_hottest_gpus(nodes),
        slowest_nodes=_slowest_nodes(nodes),
        common_causes=_common_causes(nodes, period),
        withheld=_withheld(nodes, period),
    )
