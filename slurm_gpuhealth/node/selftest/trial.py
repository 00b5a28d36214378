"""What the trials of the sources share: their verdicts, and what they have read so far."""

from __future__ import annotations

from typing import Any, NamedTuple

from slurm_gpuhealth.model.findings import RankedEnum, Status
from slurm_gpuhealth.model.readings import GpuReading, NvmlReading
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources.probe import Answers

Json = dict[str, Any]


class Verdict(RankedEnum):
    """A source answered and was understood; is not installed or out of reach; was left alone; or hung or broke."""

    WORKED = "worked"
    ABSENT = "absent"
    SKIPPED = "skipped"
    FAILED = "failed"


class Result(NamedTuple):
    verdict: Verdict
    status: Status
    detail: str
    fix: str = ""


def worked(detail: str) -> Result:
    return Result(Verdict.WORKED, Status.OK, detail)


def absent(detail: str, fix: str = "", *, needed: bool = True) -> Result:
    return Result(Verdict.ABSENT, Status.WARNING if needed else Status.OK, detail, fix)


def skipped(detail: str, fix: str = "", *, needed: bool = True) -> Result:
    return Result(Verdict.SKIPPED, Status.WARNING if needed else Status.OK, detail, fix)


def failed(detail: str, fix: str) -> Result:
    return Result(Verdict.FAILED, Status.FAILURE, detail, fix)


class Trial:
    def __init__(self, node: Node) -> None:
        self.node, self.config = node, node.config
        self.readings: Json = {}  # raw, by source
        self.results: dict[str, Result] = {}
        self.nvml: NvmlReading | None = None  # the live reading, not the replayed one
        self.slurm_jobs: list[int] = []

    @property
    def gpus(self) -> list[GpuReading]:
        """The GPUs that answered NVML."""
        return [gpu for gpu in (self.nvml.gpus if self.nvml else ()) if "handle" not in gpu.errors and gpu.gpu.uuid]

    def has(self, source: str, verdict: Verdict) -> bool:
        return self.results[source].verdict is verdict


def said(answers: Answers) -> Json:
    """Return a probe's answers as JSON, without timestamps and without its "started" and "done" messages."""
    messages = [message for message in answers.messages if not message.keys() & {"started", "done"}]
    timeless = [{key: value for key, value in message.items() if key != "at"} for message in messages]
    return {"probe": answers.probe.value, "problem": answers.problem, "messages": timeless}
