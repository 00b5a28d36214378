"""Speeds as tables and as JSON."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import Any

from slurm_gpuhealth.cli.common import print_table
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.load import METRICS, figure
from slurm_gpuhealth.policy.pairs import Trial

Speed = Mapping[str, Any]  # its metric, gpu and value
MARKS = {Status.WARNING: "*", Status.FAILURE: "!"}


def cells(speeds: Sequence[Speed], findings: Sequence[Finding] = (), *, typical: bool = False) -> dict[str, str]:
    """Return a table cell for each metric: the slowest speed, or the median with `typical`.

    A cell is marked if one of the findings is about its metric.
    """
    found = {}
    for metric in {speed["metric"] for speed in speeds}:
        values = [speed["value"] for speed in speeds if speed["metric"] == metric]
        marks = [MARKS.get(f.status, "") for f in sorted(findings, key=lambda f: -f.status.rank) if metric in f.related]
        found[metric] = figure(median(values) if typical else min(values)) + "".join(marks[:1])
    return found


def rounds_as_json(rounds: Sequence[Sequence[Trial]]) -> list[list[dict[str, object]]]:
    return [[{"nodes": t.pair, "speed": t.speed, "problem": t.problem} for t in trials] for trials in rounds]


def _heading(metric: str) -> str:
    return metric.partition(".")[2].replace("_pinned", "").replace("_pageable", "-page").replace("_", "").upper()


def print_speeds(title: str, rows: Collection[tuple[str, Mapping[str, str]]]) -> None:
    """Print one table for each test, so that each table fits a terminal."""
    measured = [metric for metric in METRICS if any(metric in row for _, row in rows)]
    for test in dict.fromkeys(metric.partition(".")[0] for metric in measured):
        metrics = [metric for metric in measured if metric.startswith(f"{test}.")]
        print()
        body = [(name, *(row.get(metric) for metric in metrics)) for name, row in rows if row.keys() & set(metrics)]
        units = (f"({test})", *(METRICS[metric].unit for metric in metrics))
        print_table((title, *map(_heading, metrics)), [units, *body])
