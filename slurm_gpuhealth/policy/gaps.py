"""The life of a gap test, which is a job that tests a node in service, and the choice of a test that fits its time.

Each stage is stored before its step is taken, so a process can be killed at any point. Only RUNNING can store a pass.

| Stage      | Goes to                                                                                    |
|------------|--------------------------------------------------------------------------------------------|
| NONE       | SUBMITTING, when a test is due                                                             |
| SUBMITTING | QUEUED, once the held job's id is stored; NONE after a crash, when it is cancelled by name |
| QUEUED     | RUNNING, once the job has chosen its test; ENDING if cancelled; NONE if Slurm drops it     |
| RUNNING    | ENDING, with a result or if cancelled; NONE if it is preempted or killed                   |
| ENDING     | NONE, once Slurm no longer has the job                                                     |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.model.findings import Basis, Finding, Status, having
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy import proof, sweep

_OVERHEAD = 120  # for the Prolog, the passive checks and storing the result
_LOAD_START = 60  # for a load test to start and to free the GPUs
_BRIEF_WAIT = 2  # minutes


class Stage(Enum):
    NONE = "none"  # Slurm has no job of ours
    SUBMITTING = "submitting"  # Slurm may have a held job, whose id is not stored
    QUEUED = "queued"
    RUNNING = "running"
    ENDING = "ending"  # it has a result or is being cancelled, and Slurm may still have it


class Seen(Enum):
    """The job as Slurm shows it."""

    GONE = "gone"
    HELD = "held"
    PENDING = "pending"
    RUNNING = "running"
    COMPLETING = "completing"


class Act(Enum):
    WAIT = "wait"
    CANCEL = "cancel"
    FORGET = "forget"


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "failed"
    UNPROVEN = "proved nothing"


class GapJob(NamedTuple):
    stage: Stage = Stage.NONE
    id: int = 0  # kept until the next job has one, since an Epilog can come late
    not_before: float = 0  # when to submit a job, or to ask about a queued one
    interruptions: int = 0  # tests in a row that began and reached no result

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "stage": self.stage.value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> GapJob:
        return cls(Stage(stored["stage"]), stored["id"], stored["not_before"], stored["interruptions"])


def put_off(job: GapJob, now: float, period: float) -> GapJob:
    return job._replace(not_before=max(sweep.next_interval(now, period), _not_before(job, now, period)))


def _not_before(job: GapJob, now: float, period: float) -> float:
    return sweep.within_one_period(job.not_before, now, period)


def submitting(job: GapJob) -> GapJob:
    return job._replace(stage=Stage.SUBMITTING)


def queued(job: GapJob, job_id: int) -> GapJob:
    return job._replace(stage=Stage.QUEUED, id=job_id)


def begun(job: GapJob, job_id: int) -> GapJob | None:
    """Return None if that job may not test. A test counts as interrupted until it has a result."""
    if job.stage is not Stage.QUEUED or job.id != job_id:
        return None
    return job._replace(stage=Stage.RUNNING, interruptions=job.interruptions + 1)


def judged(job: GapJob, job_id: int, verdict: Verdict, now: float, period: float) -> GapJob | None:
    """Return None if that job's test does not count, because it was cancelled meanwhile."""
    if job.stage is not Stage.RUNNING or job.id != job_id:
        return None
    return GapJob(Stage.ENDING, job.id, now if verdict is Verdict.PASSED else now + period / 7)


def cancelling(job: GapJob) -> GapJob:
    """Stored before the job is cancelled, so that it tests nothing if it starts all the same."""
    return job._replace(stage=Stage.ENDING) if job.stage in (Stage.QUEUED, Stage.RUNNING) else job


def gone(job: GapJob, node: str, now: float, period: float) -> GapJob:
    """Slurm no longer has the job. The more tests in a row were interrupted, the later the next one is submitted."""
    if job.stage is Stage.RUNNING:
        job = job._replace(not_before=now + sweep.pause_after_refusals(node, job.interruptions, period))
    return job._replace(stage=Stage.NONE)


def asks_slurm(job: GapJob, now: float, period: float, *, wanted: bool) -> bool:
    """Whether this health check calls Slurm. A job can be queued for hours, so it is not asked about each time."""
    is_time = now >= _not_before(job, now, period)
    if job.stage is Stage.NONE:
        return wanted and is_time
    return is_time or not wanted or job.stage is not Stage.QUEUED


def next_act(job: GapJob, seen: Seen, *, wanted: bool) -> Act:
    """What to do about a job that Slurm may have. A held one is left from a health check that died."""
    if job.stage is Stage.SUBMITTING:
        return Act.CANCEL
    if seen is Seen.GONE:
        return Act.FORGET
    if seen is Seen.COMPLETING:
        return Act.WAIT
    return Act.CANCEL if not wanted or seen is Seen.HELD or job.stage is Stage.ENDING else Act.WAIT


def may_test(state: NodeState) -> bool:
    """Whether nobody else has a claim on the node. One that is planned for a later job has just the gap to be used."""
    return bool(state.gpus) and sweep.is_free(state._replace(flags=state.flags - {"PLANNED"}))


class Choice(NamedTuple):
    level: int  # of the diag, or 0 for none
    load_tests: tuple[str, ...]
    seconds: float  # that the job needs for it

    @property
    def minutes(self) -> int:
        return math.ceil(self.seconds / 60)

    @property
    def described(self) -> str:
        return ", ".join([*([f"dcgmi diag -r {self.level}"] if self.level else []), *self.load_tests])


def choices(config: Config, interruptions: int) -> list[Choice]:
    """Return the tests to choose from, shortest first. After an interruption, only the shortest is tried."""
    usual, load = config.recovery.diag_level, config.load
    tests = load.tests if usual else tuple(dict.fromkeys(("probe", *load.tests)))
    rest = _OVERHEAD + len(tests) * (load.duration + _LOAD_START)
    levels = [0] if not usual else [2, usual] if usual > 2 and not interruptions else [2]
    return [Choice(level, tests, rest + proof.DIAG_TIMEOUTS.get(level, 0) / 2) for level in levels]


class Minutes(NamedTuple):
    least: int
    most: int
    deadline: int | None = None  # Slurm drops a pending job that can no longer end by then


def time_to_ask(options: Sequence[Choice], state: NodeState, *, saves_power: bool) -> Minutes | None:
    """Return the time to ask Slurm for, or None if no job may be submitted now.

    Slurm powers a node up for any pending job, and a node that is powered down cannot cancel its own. So where Slurm
    saves power, a job starts soon or not at all. Backfill does not shorten a job that has a deadline.
    """
    least = options[0].minutes
    if not may_test(state) or (saves_power and state.busy):
        return None
    return Minutes(least, least, least + _BRIEF_WAIT) if saves_power else Minutes(least, options[-1].minutes)


def that_fits(options: Sequence[Choice], granted: float) -> Choice | None:
    return next((choice for choice in reversed(options) if choice.seconds <= granted), None)


def as_in_a_sweep(finding: Finding) -> Finding:
    """Judge a diag's finding as a drained sweep would. A threshold may be wrong on every node, so the limit applies."""
    strict = proof.under_requalification(finding)
    is_promoted = strict.status is Status.FAILURE and finding.status is not Status.FAILURE
    return strict._replace(basis=Basis.CIRCUMSTANTIAL) if is_promoted else strict


def verdict(findings: Sequence[Finding]) -> Verdict:
    if having(Status.FAILURE, findings):
        return Verdict.FAILED
    return Verdict.UNPROVEN if having(Status.UNKNOWN, findings) else Verdict.PASSED
