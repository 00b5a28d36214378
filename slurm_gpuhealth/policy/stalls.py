"""Decide from all of a job's nodes whether it has stalled, and what is then done.

A node whose GPUs wait cannot see the rank that saves, evaluates or compiles on another node.

So every node is asked twice, `gap` seconds apart, and any GPU traffic, file I/O or CPU work on any of them clears the
job. A stuck rank that loops on the CPU is therefore not seen. Nothing contacts the job itself before that is settled,
because NCCL's diagnostic port has crashed healthy jobs.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.text import counted, one_line
from slurm_gpuhealth.model.traffic import ProcessWork
from slurm_gpuhealth.model.value import NamedTuple, known_fields

STALL = "stall"  # the kind of the event, and the check of its finding
CAUSES = ("hardware", "network", "program", "unknown")
WISHES = ("off", "tell", "requeue", "cancel")

_CORES = 0.2  # less than any compiler, and more than heartbeats and monitors
_BYTES_A_SECOND = 1 << 20
_MAX_NAMED = 20


class Look(NamedTuple):
    """What one node says of a job."""

    watched: bool = True  # False: the node cannot tell what the job does
    still: float | None = None  # seconds; None if its GPUs do not answer, or the job has none there
    told: bool = False  # the job has been told of this very stall
    time: float = 0  # by the node's monotonic clock
    processes: Sequence[ProcessWork] = ()
    waiting: Sequence[int] = ()  # the processes whose GPUs spin

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Look:
        look = cls(**known_fields(cls, data))
        return look._replace(processes=[ProcessWork(*one) for one in look.processes])


class Doubt(NamedTuple):
    """Why a job is not taken for stalled."""

    why: str
    retry_in: float  # seconds


class Stall(NamedTuple):
    seconds: float
    cause: str = "unknown"
    culprits: Sequence[str] = ()  # nodes
    analysis: str = ""  # from `gpuhc hang`, which can quote the job's own words
    is_certain: bool = True  # False: some nodes were not heard, and the job's own state did not confirm it

    @property
    def duration(self) -> str:
        seconds = round(self.seconds)
        return counted(seconds, "second") if seconds < 120 else counted(seconds // 60, "minute")

    @property
    def headline(self) -> str:
        if self.is_certain:
            return f"the job has stalled: its GPUs have moved no data for {self.duration}"
        return f"the job may have stalled: on the nodes that answer, its GPUs have moved no data for {self.duration}"

    @property
    def finding(self) -> Finding:
        code, named = f"{STALL}-{self.cause}", tuple(self.culprits[:_MAX_NAMED])
        return Finding(STALL, Status.WARNING, self.headline, code=code, evidence=self.analysis, related=named)


def cause_of(code: str) -> str:
    """Return the cause in the code of a stall's finding."""
    return code.removeprefix(f"{STALL}-")


def in_full(finding: Finding) -> str:
    """Return a stall's finding as one sentence, with what `gpuhc hang` made of it."""
    return "; ".join(filter(None, (finding.summary, finding.evidence)))


def wish(comment: str) -> str | None:
    """Return what a job's comment asks for, as in "gpuhc:on_hang=requeue". It may be none of WISHES."""
    found = re.findall(r"(?<![\w-])gpuhc:on_hang=([\w-]*)", comment, re.IGNORECASE)
    return found[-1].lower() if found else None


def why_not_granted(asked: str, stall: Stall, is_batch: bool, may_requeue: bool, is_at_limit: bool) -> str | None:
    """Return why a job that asked for more than to be told is left running, or None."""
    if asked not in WISHES:
        return f"on_hang in its comment must be one of {', '.join(WISHES)}"
    if not stall.is_certain:
        return "the stall is not certain"
    if asked == "cancel":
        return None
    if not is_batch:
        return "it is not a batch job"
    if not may_requeue:
        return "it has --no-requeue"
    return "it has had all the requeues that this cluster allows" if is_at_limit else None


def gap(stall_after: float) -> float:
    """Return the seconds between the two looks at a job's nodes."""
    return min(20, stall_after / 2)


def head_start(position: int, stall_after: float) -> float:
    """Return how long the node at that place in the job's list leaves the examination to those before it."""
    return position.bit_length() * gap(stall_after) / 5


def _host_work(before: Look, now: Look) -> str | None:
    """Say what the job's processes did between two looks, if it was work.

    A rank that waits for its GPU keeps a core busy, so its CPU time does not count.
    """
    earlier, seconds = {one.pid: one for one in before.processes}, now.time - before.time
    cpu = io = 0.0
    for one in now.processes:
        start = earlier.get(one.pid, ProcessWork(one.pid))
        cpu += 0 if one.pid in now.waiting else max(0, one.cpu - start.cpu)
        cpu += max(0, one.children_cpu - start.children_cpu)
        io += max(0, one.io - start.io)
    if io > _BYTES_A_SECOND * seconds:
        return "reads or writes"
    return "uses the CPU" if cpu > _CORES * seconds else None


def doubt(looks: Mapping[str, Look], earlier: Mapping[str, Look], stall_after: float) -> Doubt | None:
    """Return why the job may be healthy, from the nodes that answered and from the look before, if there was one."""
    for name, look in looks.items():
        if not look.watched:
            return Doubt(f"its activity on {name} cannot be measured", stall_after)
        if name in earlier and (work := _host_work(earlier[name], look)):
            return Doubt(f"it {work} on {name}", stall_after)
    still, name = min(((look.still, name) for name, look in looks.items() if look.still is not None), default=(0, ""))
    if still < stall_after - gap(stall_after):
        return Doubt(f"it has moved data on {name}" if name else "its GPUs do not answer", stall_after - still)
    return None


def judged(looks: Mapping[str, Look], nodes: Sequence[str], answer: Mapping[str, Any]) -> Stall | None:
    """Return the stall, or None if `gpuhc hang` found the job running. `answer` is its JSON, and empty if it failed."""
    if answer.get("verdict") == "running":
        return None
    named = {culprit["node"] for culprit in answer.get("culprits", ())}
    known = [look.still for look in looks.values() if look.still is not None]
    return Stall(
        min(known),
        answer["cause"] if answer.get("cause") in CAUSES else "unknown",
        tuple(name for name in nodes if name in named),
        one_line(answer.get("summary") or "", 400),
        answer.get("verdict") == "stalled" or len(known) == len(nodes),
    )
