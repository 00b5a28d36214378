"""What a check concludes."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Any

from slurm_gpuhealth.model.gpus import Gpu, Place
from slurm_gpuhealth.model.value import NamedTuple


class RankedEnum(str, Enum):
    """An enum whose members print, and serialise, as their values. They rank in the order written."""

    def __str__(self) -> str:
        return str(self.value)

    @property
    def rank(self) -> int:
        return list(type(self)).index(self)


class Status(RankedEnum):
    OK = "ok"
    WARNING = "warning"
    UNKNOWN = "unknown"
    FAILURE = "failure"

    @property
    def exit_code(self) -> int:
        """The Nagios exit code. Its order differs from the order of severity."""
        return {"ok": 0, "warning": 1, "failure": 2, "unknown": 3}[self.value]


class Remedy(RankedEnum):
    NONE = "none"
    RETEST = "retest"
    RESET = "reset"
    REBOOT = "reboot"
    SITE = "site-repair"  # recovery.repair_command; no check asks for it, but recovery can escalate to it
    REPLACE = "replace"


class Basis(RankedEnum):
    """How far a failure can be trusted, which decides how soon it drains."""

    CIRCUMSTANTIAL = "circumstantial"  # after boot_grace, once a second reading agrees
    AFTER_BOOT = "after-boot"  # after boot_grace
    CONCLUSIVE = "conclusive"  # at once


class ClearedBy(RankedEnum):
    """What it takes to return a node that has this fault."""

    CHECK = "check"  # the check that failed passes again
    TESTS = "tests"  # the GPU tests pass too, with any that the fault names
    PERSON = "person"  # no test of ours can see it, so the node is held


class Finding(NamedTuple):
    check: str
    status: Status
    summary: str
    gpu: Gpu | None = None
    remedy: Remedy = Remedy.NONE
    basis: Basis = Basis.CONCLUSIVE
    code: str = ""  # names the fault more closely than the check does, such as "xid79"
    evidence: str = ""  # the raw text behind it, which users may have chosen: never part of a reason
    seq: int | None = None  # the last kernel record that showed it
    related: tuple[str, ...] = ()  # the locations of the findings that it absorbed, or DCGM's or NVML's id for it
    part: str = ""  # what it is about if that is not a GPU: a PCI address, a port, a path
    level: int = 0  # the level of the diag that found it
    tests: tuple[str, ...] = ()  # the diag's tests that found it
    cleared_by: ClearedBy | None = None  # set when it becomes a fault of an incident
    seen_before: bool = False  # an override left this very error uncleared, so it is no new offence
    setting: str = ""  # the setting without which it would be no failure, such as "expect.gpus"
    cause: str = ""  # the id of the common cause through which other nodes failed with it
    culprit: bool = False  # the evidence says that this fault is that cause
    place: Place | None = None  # in a rack
    gpu_seconds: int = 0  # what withholding a GPU has saved

    @property
    def tag(self) -> str:
        return self.code or self.check

    @property
    def location(self) -> str:
        """The finding's tag and its GPU or part, without the status."""
        return f"{self.tag} {(self.gpu.pci or self.gpu.label) if self.gpu else self.part}".rstrip()

    @property
    def key(self) -> str:
        """A key that is equal for two sightings of the same fault."""
        return f"{self.location} {self.status}"

    @property
    def headline(self) -> str:
        return f"{self.tag} {self.described}".rstrip()

    @property
    def described(self) -> str:
        return f"{self.gpu.label if self.gpu else self.part} {self.summary}".lstrip()

    @property
    def is_victim(self) -> bool:
        """Whether something outside this node is to blame for it."""
        return bool(self.cause) and not self.culprit

    def to_json(self) -> dict[str, Any]:
        gpu = self.gpu or Gpu()
        return {
            "check": self.check,
            "status": self.status,
            "gpu": gpu.number,
            "uuid": gpu.uuid,
            "pci": gpu.pci or (self.part if self.part.count(":") == 2 and "/" not in self.part else None),
            "part": self.part,
            "serial": gpu.serial,
            "summary": self.summary,
            "remedy": self.remedy,
            "basis": self.basis,
            "code": self.tag,
            "evidence": self.evidence,
            "related": self.related,
            **{name: value for name in _OPTIONAL if (value := getattr(self, name))},
            **({"place": self.place._asdict()} if self.place else {}),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Finding:
        gpu = Gpu(data["gpu"], data["uuid"], None if data["part"] else data["pci"], serial=data["serial"])
        return cls(
            data["check"],
            Status(data["status"]),
            data["summary"],
            None if gpu == Gpu() else gpu,
            Remedy(data["remedy"]),
            Basis(data["basis"]),
            "" if data["code"] == data["check"] else data["code"],
            data["evidence"],
            related=tuple(data["related"]),
            part=data["part"],
            level=data.get("level", 0),
            tests=tuple(data.get("tests", ())),
            cleared_by=ClearedBy(data["cleared_by"]) if "cleared_by" in data else None,
            seen_before=data.get("seen_before", False),
            setting=data.get("setting", ""),
            cause=data.get("cause", ""),
            culprit=data.get("culprit", False),
            place=Place.from_json(data["place"]) if data.get("place") else None,
        )


_OPTIONAL = ("level", "tests", "cleared_by", "seen_before", "setting", "cause", "culprit", "gpu_seconds")


def unknown(check: str, summary: str, gpu: Gpu | None = None) -> Finding:
    return Finding(check, Status.UNKNOWN, summary, gpu)


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=lambda status: status.rank, default=Status.OK)


def having(status: Status, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.status is status)
