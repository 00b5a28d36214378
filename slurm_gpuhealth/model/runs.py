"""One requalification of one node: what was asked, how far it is, and how it ended."""

from __future__ import annotations

from typing import Any

from slurm_gpuhealth.model.findings import Finding, RankedEnum, Remedy, Status
from slurm_gpuhealth.model.value import NamedTuple, known_fields


class RunKind(RankedEnum):
    MANUAL = "manual"  # gpuhc requalify
    RECOVERY = "recovery"  # the health check's, for an open incident
    SWEEP = "sweep"
    SUSPECT = "suspect"  # a test prompted by application errors
    BENCH = "bench"  # gpuhc bench or gpuhc fabric


class Request(NamedTuple):
    """What the worker is asked to do. Add no field to this or to Run: a head node of release 0.1 reads both."""

    by: str
    level: int | None = None  # None: the node's recovery.diag_level
    repair: Remedy | None = None  # None: what the fault calls for
    resume: bool = True
    take_over: bool = False
    force: bool = False
    unattended: bool = False  # then `repair` is all that is done, and others' nodes are left alone
    sweep: bool = False
    insist: bool = False  # a precaution that waits for jobs instead of giving way to them
    precaution: bool = False  # the node has no known fault, so only a failure keeps it out
    errands: bool = False  # gpuhc bench or fabric: the head node says what to run

    @property
    def kind(self) -> RunKind:
        if self.errands:
            return RunKind.BENCH
        if self.precaution:
            return RunKind.SWEEP if self.sweep else RunKind.SUSPECT
        return RunKind.RECOVERY if self.unattended else RunKind.MANUAL

    @property
    def restarts_unattended(self) -> bool:
        """Whether it counts against fleet.max_reboots. A site's repair is most often a power cycle."""
        return self.unattended and self.repair in (Remedy.REBOOT, Remedy.SITE)

    def is_served_by(self, running: Request) -> bool:
        """Whether a run in progress does all that this request asks."""
        if running.kind is RunKind.RECOVERY:
            return self == Request(self.by, resume=running.resume)
        return self == running._replace(by=self.by)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Request:
        return cls(**{**known_fields(cls, data), "repair": data["repair"] and Remedy(data["repair"])})


class Step(RankedEnum):
    QUEUED = "queued"
    PREPARE = "prepare"  # wait for the jobs to end, and choose the repair
    RESET = "reset"
    REBOOT = "reboot"
    SITE = "site-repair"
    TEST = "test"
    SERVE = "serve"  # run the head node's benchmark commands
    RESUME = "resume"
    DONE = "done"

    @property
    def is_repair(self) -> bool:
        return self in (Step.RESET, Step.REBOOT, Step.SITE)


class Result(RankedEnum):
    RESUMED = "resumed"
    PASSED = "passed"
    FAILED = "failed"
    HELD = "held"
    UNKNOWN = "unknown"
    UNREACHABLE = "unreachable"

    @property
    def status(self) -> Status:
        if self in (Result.RESUMED, Result.PASSED):
            return Status.OK
        return Status.FAILURE if self in (Result.FAILED, Result.HELD) else Status.UNKNOWN


class Stop(RankedEnum):
    """The causes of an early stop that other code reacts to. A cause is sent and stored as its sentence."""

    NOT_IDLE = "it is no longer idle"
    NEW_FAULT = "a new fault calls for a new plan"
    HANDS_OFF = "someone else is at work on it"
    PAUSED = "it is paused"
    JOBS_WAIT = "jobs are waiting for it"
    REPLACED = "a person's request took its place"
    NO_TURN = "fleet.max_reboots nodes are rebooting already"


class Outcome(NamedTuple):
    result: Result
    why: str = ""
    advice: str = ""  # what to do next
    findings: tuple[Finding, ...] = ()
    stop: Stop | None = None

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"result": self.result, "why": self.why, "advice": self.advice, "findings": findings}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Outcome:
        findings = tuple(map(Finding.from_json, data["findings"]))
        stop = next((stop for stop in Stop if stop == data["why"]), None)
        return cls(Result(data["result"]), data["why"], data["advice"], findings, stop)


class Run(NamedTuple):
    id: str
    request: Request
    asked: float = 0
    step: Step = Step.QUEUED
    detail: str = "waiting for the worker to start"
    starts: int = 0  # how often a worker has started, so that one that keeps dying is not started for ever
    boot_id: str = ""  # the boot in which the step began
    repaired: Remedy | None = None
    undo: tuple[str | None, bool] | None = None  # the incident's `tried` and `failed`, until a repair is carried out
    fenced: bool = False  # this run opened the incident
    findings: tuple[Finding, ...] = ()  # gathered so far
    outcome: Outcome | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            "request": self.request._asdict(),
            "findings": [finding.to_json() for finding in self.findings],
            "outcome": self.outcome and self.outcome.to_json(),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Run:
        typed = {
            "request": Request.from_json(data["request"]),
            "undo": data["undo"] and tuple(data["undo"]),
            "step": Step(data["step"]),
            "repaired": data["repaired"] and Remedy(data["repaired"]),
            "findings": tuple(map(Finding.from_json, data["findings"])),
            "outcome": data["outcome"] and Outcome.from_json(data["outcome"]),
        }
        return cls(**{**known_fields(cls, data), **typed})
