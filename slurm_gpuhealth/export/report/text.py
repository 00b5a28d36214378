"""The report's summary as plain text, for mail."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from slurm_gpuhealth.export.report.gather import Report
from slurm_gpuhealth.export.report.summary_section import compared, dates, nobody_out, out_now, sources, unprotected
from slurm_gpuhealth.model.text import counted, one_line

_TOP = 5


def _listed(title: str, lines: Sequence[str], limit: int | None = None) -> list[str]:
    if not lines:
        return []
    shown = lines[:limit]
    size = f"{len(lines):,}" if len(shown) == len(lines) else f"the first {len(shown)} of {len(lines):,}"
    return ["", f"{title} ({size}):", *(f"  {one_line(line, 400)}" for line in shown)]


def _out(name: str, state: str, reason: str, hours: float | None) -> str:
    lasted = "" if hours is None else f" for {hours:,.1f} h" if hours < 48 else f" for {hours / 24:,.1f} days"
    return f"{name}: {state}{lasted}: {reason}"


def render(report: Report) -> str:
    figures = report.figures
    size = f"{counted(figures.nodes, 'node')}, {counted(figures.gpus, 'GPU')}"
    rows = [("", "This period", "Before", "Change"), *compared(report)]
    causes = [f"{row['code']}: {counted(row['failures'], 'failure')}" for row in figures.causes if row["failures"]]
    worst = [
        f"{row['node']}: {counted(row['failures'], 'failure')}, {', '.join(row['causes'])}"
        for row in figures.worst_nodes
        if row["failures"]
    ]
    silent = sum(bool(node.present.error) for node in report.nodes)
    notes = [f"The period before is {dates(report.before)}.", sources(report)]
    if report.offline:
        notes.append("No node was asked, so the figures are from the archive.")
    elif silent:
        notes.append(f"{counted(silent, 'node')} did not answer, so the latest failures may be missing.")
    lines = [
        f"GPU health, {dates(report.summary)} UTC: {', '.join(filter(None, (report.scope, size)))}",
        "",
        *(f"{label:<28}{now:>12}{before:>12}{change:>15}".rstrip() for label, now, before, change in rows),
        "",
        *textwrap.wrap(" ".join(notes), 72),
        *_listed("Causes", causes, _TOP),
        *_listed("Nodes that fail most", worst, _TOP),
        *(_listed("Out now", [_out(*row) for row in out_now(report)]) or ["", nobody_out(report)]),
        *_listed("Not protected", [f"{name}: {why}" for name, why in unprotected(report)]),
    ]
    return "\n".join(lines)
