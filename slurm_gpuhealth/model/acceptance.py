"""The record of one node's acceptance test, which its sheet shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from slurm_gpuhealth.model.findings import Finding, RankedEnum, Status, worst
from slurm_gpuhealth.model.value import NamedTuple


class Grade(RankedEnum):
    """How one test ended. A node's result is the last of these that any of its tests has."""

    SKIPPED = "skipped"  # it does not apply to this node, or the suite lets it be missing
    PASSED = "passed"
    WARNING = "warning"
    NOT_RUN = "not run"
    INCOMPLETE = "incomplete"  # it began, and proved nothing
    FAILED = "failed"

    @property
    def status(self) -> Status:
        if self in (Grade.SKIPPED, Grade.PASSED):
            return Status.OK
        return {Grade.WARNING: Status.WARNING, Grade.FAILED: Status.FAILURE}.get(self, Status.UNKNOWN)

    @classmethod
    def of(cls, findings: Sequence[Finding]) -> Grade:
        """Return the grade of a test that ran and had these findings."""
        grades = {Status.WARNING: cls.WARNING, Status.UNKNOWN: cls.INCOMPLETE, Status.FAILURE: cls.FAILED}
        return grades.get(worst(finding.status for finding in findings), cls.PASSED)


class Entry(NamedTuple):
    """One test on a sheet."""

    name: str
    result: Grade
    detail: str = ""
    findings: Sequence[Finding] = ()
    started: float | None = None
    ended: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "findings": [finding.to_json() for finding in self.findings]}

    @classmethod
    def judged(
        cls, name: str, findings: Sequence[Finding], started: float | None = None, ended: float | None = None
    ) -> Entry:
        troubles = [finding for finding in findings if finding.status is not Status.OK]
        return cls(name, Grade.of(troubles), "", troubles, started, ended)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Entry:
        findings = [Finding.from_json(finding) for finding in data["findings"]]
        return cls(data["name"], Grade(data["result"]), data["detail"], findings, data["started"], data["ended"])


class Compared(NamedTuple):
    """One speed, with that of the nodes that have the same hardware."""

    metric: str
    label: str
    unit: str
    gpu: int | None  # None: the whole node
    value: float
    peers: float | None  # the median of the other like nodes, if there are enough
    status: Status = Status.OK


class Sheet(NamedTuple):
    node: str
    suite: Mapping[str, Any]
    by: str
    started: float
    ended: float
    tests: Sequence[Entry]
    speeds: Sequence[Compared] = ()
    under_load: Sequence[Mapping[str, Any]] = ()
    hardware: str | None = None
    system: Mapping[str, str | None] = {}  # the server's vendor, model and serial
    versions: Mapping[str, str | None] = {}
    gpus: Sequence[Mapping[str, Any]] = ()
    gpus_as_of: float | None = None  # set if the GPUs are from the archive, since the node did not list them

    @property
    def result(self) -> Grade:
        grade = max((test.result for test in self.tests), key=lambda grade: grade.rank, default=Grade.NOT_RUN)
        return Grade.INCOMPLETE if grade in (Grade.SKIPPED, Grade.NOT_RUN) else grade

    @property
    def why(self) -> str:
        """The test with the worst result and what it found, or nothing for a node that passed."""
        gravest = max(self.tests, key=lambda test: test.result.rank, default=None)
        if not gravest or gravest.result.status is Status.OK:
            return ""
        lead = max(gravest.findings, key=lambda finding: finding.status.rank, default=None)
        return f"{gravest.name}: {lead.described if lead else gravest.detail}"

    def to_json(self) -> dict[str, Any]:
        return {
            "node": self.node,
            "result": self.result,
            "status": self.result.status,
            "why": self.why,
            **self._asdict(),
            "tests": [test.to_json() for test in self.tests],
            "speeds": [speed._asdict() for speed in self.speeds],
        }
