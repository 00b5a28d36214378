"""The report's sections on the period as a whole, on the nodes that are out now, and on Slurm's own outages."""

from __future__ import annotations

import time
from collections import Counter

from slurm_gpuhealth.export.report.blocks import Line, Section, chart, table
from slurm_gpuhealth.export.report.gather import UNKNOWN, UNPROTECTED, Report
from slurm_gpuhealth.export.report.period import DAY, HOUR
from slurm_gpuhealth.export.report.summary import Summary
from slurm_gpuhealth.model.text import counted, one_line

# Each figure's label, its decimal places and its unit.
_FIGURES = {
    "availability": ("Availability", 2, "%"),
    "gpu_hours_out": ("GPU-hours out of service", 0, ""),
    "failures": ("Failures", 0, ""),
    "gpu_hours_lost": ("GPU-hours lost to failures", 0, ""),
    "jobs_hit": ("Jobs hit", 0, ""),
    "users_hit": ("Users hit", 0, ""),
    "other_outages": ("Outages not caused by gpuhc", 0, ""),
    "node_days": ("Node-days observed", 0, ""),
}


def dates(summary: Summary) -> str:
    return " to ".join(time.strftime("%F", time.gmtime(when)) for when in (summary.start, summary.end - 1))


def compared(report: Report) -> list[tuple[str, str, str, str]]:
    """Return each figure's label, its value, its value in the period before, and the change."""
    rows = []
    for key, (label, places, unit) in _FIGURES.items():
        now, before = (getattr(summary, key) for summary in (report.summary, report.before))
        shown = ["no data" if value is None else f"{value:,.{places}f}{unit}" for value in (now, before)]
        change = ""
        if now is not None and before is not None:
            difference = round(now, places) - round(before, places)
            change = f"{difference:+,.{places}f}{' points' if unit else ''}" if difference else "none"
        rows.append((label, shown[0], shown[1], change))
    return rows


def sources(report: Report) -> str:
    """Say which outages the availability counts."""
    if report.accounting.downtimes is not None:
        return "Availability counts gpuhc's failures, holds and tests, and the outages in Slurm's accounting."
    error = report.accounting.error
    why = f"Slurm's accounting could not be read ({error})" if error else "There is no Slurm accounting"
    return f"{why}, so an outage that gpuhc did not cause is counted only if the node is still out."


def out_now(report: Report) -> list[tuple[str, str, str, float | None]]:
    """Return the name, state, reason and hours of each node that is out or has an open failure, longest first."""
    failures, rows = {row["node"]: row for row in report.figures.open}, []
    for node in (node.present for node in report.nodes):
        failure = failures.get(node.name)
        if failure or node.is_out:
            reason = node.reason or (f"{failure['code']} {failure['summary']}" if failure else "no reason is given")
            # Slurm's time is that of the latest reason, and gpuhc rewrites its reason at each step.
            since = report.out_since.get(node.name, node.since)
            hours = None if since is None else max(0, report.now - since) / HOUR
            rows.append(
                (node.name, node.label, reason + (f". Note: {one_line(node.note)}" if node.note else ""), hours)
            )
    return sorted(rows, key=lambda row: -(row[3] or 0))


def unprotected(report: Report) -> list[tuple[str, str]]:
    return [
        (node.present.name, node.present.checker or "") for node in report.nodes if node.present.group == UNPROTECTED
    ]


def nobody_out(report: Report) -> str:
    if any(node.present.group == UNKNOWN for node in report.nodes):
        return "Slurm did not answer, so it is not known which nodes are out."
    return "No node is out of service."


def overview(report: Report) -> Section:
    out, exposed = out_now(report), unprotected(report)
    partly = f" {nobody_out(report)}" if any(node.present.group == UNKNOWN for node in report.nodes) else ""
    blocks = [
        table(
            "Compared with the period before",
            {"Figure": "text", "This period": "value", "Before": "value", "Change": "value"},
            compared(report),
            note=f"{dates(report.summary)}, compared with {dates(report.before)}. {sources(report)}",
            empty="",
            wide=True,
        ),
        table(
            "Out now",
            {"Node": "node", "State": "text", "Reason": "text", "Out for": "hours"},
            out,
            note=f"{counted(len(out), 'node')} out of service or with an open failure, longest first.{partly}",
            empty=nobody_out(report),
            shown=100,  # the newest failures come last, and must not be behind a button
            wide=True,
        ),
    ]
    if exposed:
        note = f"{counted(len(exposed), 'node')} in service where a fault may not lead to a drain."
        blocks.append(table("Not protected", {"Node": "node", "Why": "text"}, exposed, note=note, empty="", wide=True))
    return Section("Summary", blocks)


def other_outages(report: Report) -> Section:
    if report.accounting.downtimes is None:
        return Section("", [])
    period, steps = report.period, report.period.steps
    found = [(node.present.name, one) for node in report.nodes for one in node.downtimes]
    found.sort(key=lambda pair: -pair[1].start)
    begun = Counter(step for _, one in found if (step := steps.get(int(one.start // DAY))) is not None)
    rows = [
        (name, one.start, ((one.end or report.now) - one.start) / HOUR, one.user or None, one.reason)
        for name, one in found
    ]
    empty = "Slurm's accounting has no outage in this period other than gpuhc's own drains."
    lines = [Line("Outages", "quiet", dict(begun))]
    return Section(
        "Other outages, from Slurm's accounting",
        [
            chart("Over time", "bars", lines, note=f"Outages that began {period.each_step}.", empty=empty)
            | {"wide": True},
            table(
                "Outages",
                {"Node": "node", "Began": "time", "Out for": "hours", "By": "code", "First reason": "text"},
                rows,
                note="Nodes that a person, another tool or Slurm itself took out, newest first.",
                empty=empty,
                wide=True,
                limit=1000,
            ),
        ],
    )
