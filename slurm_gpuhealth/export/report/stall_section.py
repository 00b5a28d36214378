"""The report's section on stalled jobs."""

from __future__ import annotations

from collections import defaultdict

from slurm_gpuhealth.export.report.blocks import Section, table
from slurm_gpuhealth.export.report.gather import Report
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy.stalls import STALL, cause_of

_MAX_ROWS = 500


def stalled_jobs(report: Report) -> Section:
    names, period = {node.present.name for node in report.nodes}, report.period
    events = [event for name in names for event in report.archive.events(name, kind=STALL)]
    events = sorted((e for e in events if period.holds(e["time"])), key=lambda event: -event["time"])
    rows, users = [], defaultdict[str, list[str]](list)
    for event in events:
        (job,), finding = event["jobs"], event["finding"]
        said = one_line(finding["evidence"] or finding["summary"], 400)
        rows.append((int(event["time"]), f"{job['id']} ({job['user']})", cause_of(finding["code"]), said))
        for name in names.intersection(finding["related"]):
            users[name].append(job["user"])
    named = [(name, len(own), len(set(own))) for name, own in users.items()]
    return Section(
        "Stalled jobs",
        [
            table(
                "Stalls",
                {"When": "time", "Job": "text", "Cause": "code", "Finding": "text"},
                rows,
                note="Newest first.",
                limit=_MAX_ROWS,
                empty="No stall is on record for this period. Stalls are recorded only on nodes that run gpuhc watch.",
                wide=True,
            ),
            table(
                "Nodes named in stalls",
                {"Node": "node", "Stalls": "bar", "Users": "number"},
                sorted(named, key=lambda row: (-row[2], -row[1], row[0])),
                note="If stalled jobs of several users point to one node, suspect the node and not their programs.",
                empty="No stall has named a node.",
            ),
        ],
    )
