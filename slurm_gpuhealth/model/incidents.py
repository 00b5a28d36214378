"""The record of why a node is out of service."""

from __future__ import annotations

from typing import Any

from slurm_gpuhealth.model.findings import Finding, RankedEnum, Remedy
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.model.value import NamedTuple, known_fields


class Phase(RankedEnum):
    OPEN = "open"  # jobs are refused
    PROVEN = "proven"  # it passed, and the worker is about to resume it
    PASSED = "passed"  # it passed, and a person is to resume it
    CLOSED = "closed"


class Stage(RankedEnum):
    """Where requalification stands. It is the first word of an incident's note, and so part of the reason."""

    REQUALIFYING = "requalifying"
    TESTING = "testing"
    PASSED = "passed"
    FAILED = "failed"
    UNPROVEN = "unproven"
    WAITING = "waiting"

    @classmethod
    def of(cls, note: str) -> Stage | None:
        return next((stage for stage in cls if note.startswith(stage)), None)


AT_WORK = (Stage.REQUALIFYING, Stage.TESTING)


class UnderTest(NamedTuple):
    """The tests that a run has started."""

    level: int = 0
    load_tests: tuple[str, ...] = ()


class Incident(NamedTuple):
    """Why a node is out of service. It has no faults if it began with a hold or a request to requalify.

    A node has one at a time, and only `policy.transitions` changes it. Add no field to its JSON: release 0.1 cannot
    read one more, so its hooks would crash after a rollback.
    """

    id: str
    opened: float
    boot_id: str  # the boot in which its newest fault appeared
    phase: Phase = Phase.OPEN
    faults: tuple[Finding, ...] = ()
    recent: tuple[str, ...] = ()  # the keys of the faults seen since testing began, by any process
    hold: str | None = None  # the text of all its holds, which `policy.holds` reads
    held_since: float = 0
    tried: Remedy | None = None  # the last repair
    note: str = ""  # a Stage, and any detail
    reason: str = ""  # the reason as Slurm last showed it, which may be someone else's
    refused: bool = False  # the Prolog refused a job, and Slurm may have drained the node for it
    bypassed: bool = False  # something resumed the node while this was open

    hardware: tuple[str, ...] = ()  # the UUIDs of the GPUs that it blames, or of all if it blames none
    mig: tuple[tuple[str, int], ...] = ()  # instances by PCI address, as they were before any repair
    failed: bool = False  # a test has failed since the last repair
    tested_boot: str = ""  # the boot in which it opened, or was last tested
    went_down: bool = False  # the node went down under test, and lost its store
    owes_after_repair: bool = False  # a repair began, and recovery.after_repair has not succeeded since
    replaced: bool = False  # the GPU that it blames has been replaced, and the ladder begun again
    hand_back: bool = False  # the drain was only for a precautionary test, which has been stopped
    pair_passed: bool = False  # a pair test has passed since the last one that failed
    may_resume: bool = True  # False after --no-resume
    retries: int = 0  # recovery attempts that did not advance to another repair
    retry_at: float = 0
    alerted: str = ""  # why a person was last called
    under_test: UnderTest = UnderTest()  # the store keeps this beside the JSON

    @property
    def stage(self) -> Stage | None:
        return Stage.of(self.note)

    @property
    def has_no_fault_or_hold(self) -> bool:
        return not self.faults and self.hold is None

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in self._asdict().items() if name != "under_test"}
        return {**fields, "faults": [fault.to_json() for fault in self.faults]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Incident:
        typed = {
            "phase": Phase(data["phase"]),
            "faults": tuple(map(Finding.from_json, data["faults"])),
            "recent": tuple(data["recent"]),
            "hardware": tuple(data["hardware"]),
            "mig": tuple(map(tuple, data["mig"])),
            "tried": data["tried"] and Remedy(data["tried"]),
        }
        return cls(**{**known_fields(cls, data), **typed})


class Event(NamedTuple):
    """One line of a node's history."""

    kind: str
    summary: str
    finding: Finding | None = None
    time: float = 0.0  # set by the store
    jobs: tuple[Job, ...] = ()  # the jobs that held its GPU, or any GPU if the event names none

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "finding": self.finding and self.finding.to_json(), "jobs": self.jobs_json()}

    def jobs_json(self) -> list[dict[str, Any]]:
        return [{key: getattr(job, key) for key in ("id", "user", "restart", "gpus", "guessed")} for job in self.jobs]
