"""The report as one HTML file: its data as JSON, and the script that draws it.

The file opens offline, and its content security policy forbids every request.
"""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path
from string import Template
from typing import Any

from slurm_gpuhealth import __version__
from slurm_gpuhealth.export.report.figures import Row
from slurm_gpuhealth.export.report.gather import Report, ReportedNode
from slurm_gpuhealth.export.report.outages import CLOSED, FAILURE, OPEN, TEST, Outage
from slurm_gpuhealth.export.report.sections import SECTIONS
from slurm_gpuhealth.model.downtime import Downtime
from slurm_gpuhealth.model.load import metric_of
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy.causes import scope_of

# The timelines share this many events, so that a large fleet still gives a file that opens at once.
_EVENTS = 100_000
_MIN_EVENTS, _MAX_EVENTS = 20, 1000  # of one node


class _Numbered(dict[Any, int]):
    """Gives each distinct value a number, so that text that many nodes repeat is stored in the file only once."""

    def __missing__(self, key: object) -> int:
        self[key] = len(self)
        return self[key]


def _outage(outage: Outage, texts: _Numbered) -> list[object]:
    what = f"{outage.fault['code']} {outage.fault['summary']}" if outage.fault else outage.hold or ""
    if outage.cause:
        what += f" (common cause: {scope_of(outage.cause)})"
    return [outage.kind, int(outage.start), int(outage.end), outage.ending, texts[one_line(what)]]


def _downtime(one: Downtime, report: Report, texts: _Numbered) -> list[object]:
    return ["other", int(one.start), int(one.end or report.now), CLOSED if one.end else OPEN, texts[one.reason]]


def _event(event: Row, report: Report, texts: _Numbered) -> list[object]:
    jobs, finding = ", ".join(f"{job['id']} ({job['user']})" for job in event["jobs"]), event["finding"] or {}
    parts = (event["kind"], event["summary"], jobs, finding.get("evidence"), report.gpus.name_of(finding))
    return [int(event["time"]), *(texts[one_line(part, 400) if part else ""] for part in parts)]


def _gpus(report: Report, texts: _Numbered) -> list[Row]:
    """Return the GPUs that have failed, moved or left. The nodes' own lists say all there is to say of the others."""
    return [
        {
            "name": name,
            "nodes": record.nodes,
            "now_in": record.now_in,
            "failures": [
                (int(outage.start), node, texts[one_line(f"{fault['code']} {fault['summary']}")])
                for node, outage, fault in record.failures
            ],
        }
        for name, record in report.gpus.by_name.items()
        if record.failures or record.nodes != [record.now_in]
    ]


def _node(node: ReportedNode, report: Report, texts: _Numbered, speeds: _Numbered) -> Row:
    own, present = node.figures, node.present
    limit = min(_MAX_EVENTS, max(_MIN_EVENTS, _EVENTS // len(report.nodes)))
    since = min([report.period.start, *(outage.start for outage in own.outages)])
    events, omitted = report.archive.timeline(own.name, since, limit)
    degrees, uuid = own.hottest or (None, None)
    return {
        **{key: getattr(present, key) for key in ("name", "group", "label", "partitions", "error", "checker")},
        "reason": present.reason,
        "note": present.note and one_line(present.note, 1000),
        "next": present.next_step,
        "fetched": node.fetched and int(node.fetched),
        "gpus": [
            (gpu["gpu"], texts[gpu["name"] or ""], report.gpus.name_of(gpu), own.corrected_by_gpu[gpu["uuid"]])
            for gpu in own.gpus
        ],
        "days": own.days,
        "failures": len(own.failures),
        "lost": round(own.gpu_hours[FAILURE], 2),
        "peak": degrees,
        "hottest": next((gpu["gpu"] for gpu in own.gpus if gpu["uuid"] == uuid), None),
        "errors": sum(own.corrected.values()),
        "temperature": own.temperature,
        "corrected": own.corrected,
        "speeds": {
            speeds[key]: {step: float(f"{value:.4g}") for step, value in series.items()}
            for key, series in own.speeds.items()
        },
        "outages": [_outage(outage, texts) for outage in own.outages if outage.kind != TEST]
        + [_downtime(one, report, texts) for one in node.downtimes],
        "events": [_event(event, report, texts) for event in events],
        "omitted": omitted,
    }


def _data(report: Report) -> Row:
    texts, speeds, period, figures = _Numbered(), _Numbered(), report.period, report.figures
    nodes = [_node(node, report, texts, speeds) for node in report.nodes]
    first_days = {step: day for day, step in reversed(period.steps.items())}
    headline = ("gpus", "node_days", "failures", "failures_per_1000_node_days", "recovery", "gpu_hours")
    return {
        "version": __version__,
        "scope": report.scope,
        "offline": report.offline,
        "start": period.start,
        "end": period.end,
        "now": report.now,
        "step_days": period.step,
        "steps": sorted(first_days.values()),
        "headline": {
            **{key: getattr(figures, key) for key in headline},
            "open": len(figures.open),
            "availability": report.summary.availability,
        },
        "sections": [section._asdict() for make in SECTIONS if (section := make(report)).blocks],
        "gpus": _gpus(report, texts),
        "nodes": nodes,
        "texts": list(texts),
        "speeds": [{"profile": profile, **metric_of(metric)._asdict()} for profile, metric in speeds],
    }


def _source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(report: Report) -> str:
    style, script = _source("page.css"), "\n".join(map(_source, ("draw.js", "panel.js", "page.js")))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # Without "<", nothing in the data can end its element or begin a comment.
    data = json.dumps(_data(report), separators=(",", ":")).replace("<", "\\u003c")
    return Template(_source("page.html")).substitute(policy=policy, style=style, data=data, script=script)
