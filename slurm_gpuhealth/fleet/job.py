"""The verdict on a job, from the records that its nodes have published."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from slurm_gpuhealth.checks.blame import Blame, where
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.selection import expand
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy.stalls import STALL, cause_of, in_full

_SIGNS = {"nccl-timeout": "an NCCL time-out", "cuda-hardware": "a CUDA hardware error", "cuda-program": "a CUDA error"}


class OnNode(NamedTuple):
    node: str
    verdict: Blame
    summary: str
    evidence: tuple[str, ...] = ()
    gpus: tuple[int | None, ...] = ()
    gpu_seconds: float | None = None
    usage: Mapping[str, Mapping[str, float]] = {}
    exit: Mapping[str, int] | None = None
    ended: float | None = None
    since: float = float("inf")  # the time of the event behind the verdict


class JobRun(NamedTuple):
    restart: int
    nodes: list[OnNode]

    @property
    def lead(self) -> OnNode:
        """The node whose verdict stands for the whole run: the most severe, and then the earliest.

        A hardware fault thus outranks the errors that it causes on other nodes.
        """
        return min(self.nodes, key=lambda node: (-node.verdict.rank, node.since))


def _evidence(record: Mapping[str, Any]) -> list[str]:
    lines = []
    for event in record["events"]:
        finding, clock = Finding.from_json(event["finding"]), time.strftime("%F %T", time.localtime(event["time"]))
        raw = f": {finding.evidence}" if finding.evidence else ""
        lines.append(f"{clock} {finding.headline}{raw}")
    output = record.get("output") or {"signs": {}, "problem": None}
    lines += [f"its output has {_SIGNS[kind]}: {line}" for kind, line in output["signs"].items()]
    return [one_line(line, 500) for line in (*lines, *filter(None, [output["problem"], record.get("provokes")]))]


def _judged(node: str, record: Mapping[str, Any]) -> OnNode:
    verdict, summary, since = Blame.NONE, str(Blame.NONE), float("inf")
    lead = max(record["events"], key=lambda event: Blame(event["blame"]).rank, default=None)
    if lead and lead["blame"] != Blame.NONE:
        verdict, since = Blame(lead["blame"]), float(lead["time"])
        place = where(node, Finding.from_json(lead["finding"]), since)
        summary = (
            f"unknown whether it had the GPU that failed {place}" if verdict is Blame.UNKNOWN else f"{verdict} {place}"
        )
    elif stalls := [event for event in record["events"] if event["finding"]["check"] == STALL]:
        finding, since = Finding.from_json(stalls[-1]["finding"]), float(stalls[-1]["time"])
        verdict = Blame.APPLICATION if cause_of(finding.tag) == "program" else Blame.UNKNOWN
        summary = f"{verdict}: {in_full(finding)}"
    elif record.get("cut_off"):
        verdict, summary = Blame.UNKNOWN, f"unknown: {node} went down while the job was running"
    elif not record.get("looked", True):
        verdict, summary = Blame.UNKNOWN, f"unknown: the checks of {node} were paused, or could not run"
    elif set((record.get("output") or {}).get("signs", ())) == {"cuda-program"}:
        verdict, summary = Blame.APPLICATION, f"{Blame.APPLICATION}, judging by the job's output"
    usage = {
        str(name): {key: float(figures[key]) for key in ("mean", "peak")} for name, figures in record["usage"].items()
    }
    ended = record.get("exit") and {key: int(record["exit"][key]) for key in ("code", "signal")}
    figures = (tuple(record["indices"]), float(record["gpu_seconds"]), usage, ended, float(record["ended"]), since)
    return OnNode(node, verdict, one_line(summary), tuple(_evidence(record)), *figures)


def _on_node(node: str, records: Mapping[str, Any]) -> OnNode:
    if node not in records:
        return OnNode(node, Blame.UNKNOWN, "unknown: a node has left no record")
    try:
        return _judged(node, records[node])
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError):
        return OnNode(node, Blame.UNKNOWN, "unknown: a node's record is damaged")


def runs(found: Mapping[tuple[int, str], Any], in_slurm: Mapping[int, str]) -> list[JobRun]:
    """Return each run of the job, with a verdict for each node.

    `in_slurm` has the node list of the run that Slurm shows, keyed by its restart count.
    """
    made = []
    for restart in sorted({restart for restart, _ in found} | set(in_slurm)):
        records = {node: record for (number, node), record in found.items() if number == restart}
        lists = {
            str(record.get("nodes")) for record in records.values() if isinstance(record, dict) and record.get("nodes")
        }
        names = set(records)
        for listed in lists | ({in_slurm[restart]} if restart in in_slurm else set()):
            with suppress(UsageError):
                names.update(expand([listed]))
        made.append(JobRun(restart, [_on_node(name, records) for name in sorted(names)]))
    return made
