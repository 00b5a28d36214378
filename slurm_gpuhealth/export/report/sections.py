"""The sections below the map. A new one is a function from the report to a Section, and a name in SECTIONS."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slurm_gpuhealth.export.report.blocks import Block, Line, Section, chart, choice, table
from slurm_gpuhealth.export.report.chargeback_sections import gpu_use, idle_gpus
from slurm_gpuhealth.export.report.figures import Row
from slurm_gpuhealth.export.report.gather import Report
from slurm_gpuhealth.export.report.outages import FAILURE, HOLD
from slurm_gpuhealth.export.report.stall_section import stalled_jobs
from slurm_gpuhealth.export.report.summary_section import other_outages, overview
from slurm_gpuhealth.model.load import metric_of

_RECOVERY_CLASSES = ("under 15 min", "15 min to 1 h", "1 to 4 h", "4 h to 1 day", "1 to 7 days", "7 days or more")
_MAX_ROWS = 200  # of a ranking
_NO_TEMPERATURE = "No health check has read a temperature in this period."
_NO_FAILURE = "No failure is on record for this period."


def _now_in(report: Report, gpu: Row) -> str | None:
    record = report.gpus.by_name.get(report.gpus.name_of(gpu) or "")
    return record.now_in if record else gpu["node"]


def _named(report: Report, gpu: Row) -> list[str | None]:
    """Return a "gpu" cell: the GPU's name, and what to show if it has none."""
    return [report.gpus.name_of(gpu), f"gpu{gpu['gpu']}"]


def _result(row: Row) -> str:
    metric = metric_of(row["metric"])
    return f"{metric.label}: {row['value']:,.1f} {metric.unit}"


def _withheld(rows: Sequence[Row]) -> list[Block]:
    if not rows:
        return []
    saved = sum(row["gpu_hours_saved"] or 0 for row in rows)
    return [
        table(
            "Withheld GPUs",
            {"Node": "node", "Withheld for": "hours", "State": "text", "GPU-hours saved": "number"},
            [
                (
                    row["node"],
                    row["hours"],
                    "still withheld" if row["gpu_hours_saved"] is None else "ended",
                    row["gpu_hours_saved"],
                )
                for row in rows
            ],
            note=f"Nodes that kept running jobs without a bad GPU. The ended cases saved {saved:,.0f} GPU-hours.",
            empty="",
        )
    ]


def incidents(report: Report) -> Section:
    figures = report.figures
    begun = [Line("Failures", "failure", figures.incidents[FAILURE]), Line("Holds", "hold", figures.incidents[HOLD])]
    recovered = list(zip(_RECOVERY_CLASSES, figures.recovery["counts"], strict=True))
    tests = sum(figures.incidents["test"].values())
    not_shown = f" Not shown: {tests:,.0f} sweeps and other tests." if tests > 1 else ""
    return Section(
        "Incidents",
        [
            chart(
                "Over time",
                "bars",
                begun,
                note=f"Failures and holds that began {report.period.each_step}.{not_shown}",
                empty="No failure or hold is on record for this period.",
            ),
            table(
                "By cause",
                {"Cause": "code", "For example": "text", "Failures": "bar", "GPU-hours lost": "number"},
                [(row["code"], row["example"], row["failures"], row["gpu_hours"]) for row in figures.causes],
                note="Each failure counts under its first fault.",
                empty=_NO_FAILURE,
            ),
            table(
                "Common causes",
                {"Cause": "text", "Faults": "code", "Culprit": "text", "Nodes": "bar", "GPU-hours lost": "number"},
                [
                    (
                        row["cause"],
                        ", ".join(row["codes"]),
                        row["culprit"] or "none",
                        len(row["nodes"]),
                        row["gpu_hours"],
                    )
                    for row in figures.common_causes
                ],
                note="Nodes that failed together, newest first. Each cause counts as one failure.",
                empty="No nodes have failed together in this period.",
            ),
            *_withheld(figures.withheld),
            table(
                "Time to recover",
                {"Took": "code", "Failures": "bar"},
                recovered if figures.recovery["recovered"] else [],
                note="From the fault to the return to service. Failures that are still open are left out.",
                empty="No node has come back from a failure in this period.",
            ),
        ],
    )


def worst(report: Report) -> Section:
    nodes, gpus = report.figures.worst_nodes, report.figures.worst_gpus
    return Section(
        "Worst nodes and GPUs",
        [
            table(
                "Nodes that fail most",
                {"Node": "node", "Causes": "text", "Failures": "bar", "GPU-hours lost": "number"},
                [(row["node"], ", ".join(row["causes"]), row["failures"], row["gpu_hours"]) for row in nodes],
                note="Sorted by failures, then by GPU-hours lost.",
                limit=_MAX_ROWS,
                empty=_NO_FAILURE,
            ),
            table(
                "GPUs that fail most",
                {"GPU": "gpu", "Now in": "node", "Failures": "bar", "Correctable": "number"},
                [(_named(report, r), _now_in(report, r), r["failures"], r["corrected"]) for r in gpus],
                note="Sorted by failures, then by correctable memory errors. A GPU without a node has been removed.",
                limit=_MAX_ROWS,
                empty="No GPU was blamed for a failure, or had correctable errors.",
            ),
            table(
                "Slowest nodes",
                {"Node": "node", "Result": "text", "% behind": "bar"},
                [(row["node"], _result(row), round(row["percent_behind"], 1)) for row in report.figures.slowest_nodes],
                note="Each node's latest benchmark result, compared with the median of nodes with the same hardware.",
                limit=_MAX_ROWS,
                empty="No benchmark shows a node behind its peers.",
            ),
            table(
                "Hottest GPUs",
                {"Node": "node", "GPU": "gpu", "°C": "number"},
                [(row["node"], _named(report, row), row["temperature"]) for row in report.figures.hottest_gpus],
                note="The highest reading of the period, one for each node.",
                limit=_MAX_ROWS,
                empty=_NO_TEMPERATURE,
            ),
        ],
    )


def trends(report: Report) -> Section:
    figures = report.figures
    heat = [
        Line("Hottest node", "failure", figures.temperature.worst),
        Line("Median node", "main", figures.temperature.median),
    ]
    speeds = [
        chart(
            f"{metric_of(speed.metric).label}: {speed.profile}",
            "lines",
            [Line("Slowest node", "failure", speed.spread.worst), Line("Median node", "main", speed.spread.median)],
            unit=metric_of(speed.metric).unit,
            empty="",
        )
        for speed in sorted(figures.speeds, key=lambda speed: -speed.nodes)
    ]
    return Section(
        "Trends",
        [
            chart(
                "Temperature",
                "lines",
                heat,
                unit="°C",
                note=f"The highest reading of a node's GPUs, {report.period.each_step}.",
                empty=_NO_TEMPERATURE,
            ),
            chart(
                "Correctable memory errors",
                "bars",
                [Line("Errors", "main", figures.corrected)],
                note=f"New errors on all GPUs, {report.period.each_step}.",
                empty="No correctable error is on record for this period.",
            ),
            choice(
                "Benchmark results",
                speeds,
                note="A node's result is that of its slowest GPU.",
                empty="No load test has passed in this period. To run one, use gpuhc bench.",
            ),
        ],
    )


SECTIONS: tuple[Callable[[Report], Section], ...] = (
    overview,
    incidents,
    other_outages,
    worst,
    trends,
    stalled_jobs,
    gpu_use,
    idle_gpus,
)
