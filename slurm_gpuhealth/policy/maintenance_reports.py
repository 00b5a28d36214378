"""Which nodes `gpuhc maintain` leaves alone, what it says of each node, and which results count as failures."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from slurm_gpuhealth.model.findings import RankedEnum, Status
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Result
from slurm_gpuhealth.model.value import NamedTuple, known_fields
from slurm_gpuhealth.policy import holds, incidents, maintenance, outcomes
from slurm_gpuhealth.policy.holds import Hold
from slurm_gpuhealth.policy.maintenance import Progress, Record

CONTINUE = "run the same command again"
RETRY = "run the same command with --retry"
END_UNKNOWN = "its command began, and how it ended is not known"


class Command(RankedEnum):
    NOT_RUN = "not-run"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Verdict(RankedEnum):
    RESUMED = "resumed"
    PASSED = "passed"  # and stays out for someone else's reason
    HELD = "held"  # it was changed, and stays out for another hold
    SKIPPED = "skipped"
    NOT_STARTED = "not-started"
    RUNNING = "running"
    UNREACHABLE = "unreachable"
    UNKNOWN = "unknown"
    FAILED = "failed"

    @property
    def status(self) -> Status:
        if self in (Verdict.PASSED, Verdict.HELD, Verdict.SKIPPED):
            return Status.WARNING
        return {Verdict.RESUMED: Status.OK, Verdict.FAILED: Status.FAILURE}.get(self, Status.UNKNOWN)


class Report(NamedTuple):
    result: Verdict
    command: Command = Command.NOT_RUN
    why: str = ""
    advice: str = ""
    output: str = ""  # the end of what a failed command printed
    counts: bool = False  # towards --max-failures
    earlier: bool = False  # the node had finished before this command was given

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Report:
        typed = {"result": Verdict(data["result"]), "command": Command(data["command"])}
        return cls(**{**known_fields(cls, data), **typed})


def skipped(why: str, advice: str = f"{CONTINUE} later") -> Outcome:
    return Outcome(Result.HELD, why, advice)


def why_skip(record: Record, incident: Incident | None, state: NodeState) -> Outcome | None:
    """Return why the node must be left alone, or None if the change may begin or go on."""
    if incidents.is_theirs(incident, state):
        return skipped(f"out of service for someone else's reason: {state.reason}")
    if state.rebooting and record.progress.is_waiting:
        return skipped("a reboot is pending")
    others = holds.joined(hold for hold in holds.of(incident) if not is_replaced(hold, record))
    if others and not record.change.include_held:
        option = "--retry" if maintenance.read_hold(others) else "--include-held"
        return skipped(f"it is held: {others}", f"{CONTINUE} once that has ended, or add {option}")
    if incident and incident.hold is None and not incident.may_resume:
        return skipped("it waits for gpuhc resume, after --no-resume")
    return None


def is_replaced(hold: Hold, record: Record) -> bool:
    """Whether the change's hold takes the place of this one. With --retry, that includes an earlier change's."""
    shown = maintenance.read_hold(hold.text)
    return shown is not None and (shown.id == record.change.id or record.progress is Progress.WAITING_AGAIN)


def command_went_wrong(record: Record, node: str) -> Outcome:
    advice = f"read maintain.log in its state_dir; then add --retry, or gpuhc requalify --force {node}"
    if record.progress is Progress.FAILED:
        return Outcome(Result.FAILED, record.problem or Progress.FAILED.value, advice)
    return Outcome(Result.UNKNOWN, END_UNKNOWN, advice)


def _command(record: Record) -> Command:
    if record.progress.is_waiting:
        return Command.NOT_RUN
    return {Progress.BEGUN: Command.UNKNOWN, Progress.FAILED: Command.FAILED}.get(record.progress, Command.SUCCEEDED)


def of_skip(record: Record, outcome: Outcome) -> Report:
    return Report(Verdict.SKIPPED, _command(record), outcome.why, outcome.advice)


def of_run(record: Record, outcome: Outcome, held_before: Collection[str]) -> Report:
    """Report on a run that has ended. `held_before` are the texts of the holds that the node had when it began."""
    stood_aside = outcome.result is Result.HELD or outcome.stop or outcome.why == outcomes.CANCELLED.why
    if record.progress.is_waiting and stood_aside:
        return of_skip(record, outcome._replace(advice=f"{CONTINUE} later"))
    result, advice = Verdict(outcome.result.value), outcome.advice
    if result is Verdict.HELD:
        new = [hold for hold in holds.parse(outcome.why) if hold.text not in held_before]
        if any(hold.kind is not holds.Kind.ADMIN for hold in new):
            result = Verdict.FAILED  # gpuhc has held it for a fault, which the change may have caused
    if record.progress.is_waiting or record.progress is Progress.SUCCEEDED:
        advice = f"fix that, then {CONTINUE}"
    counts = result in (Verdict.FAILED, Verdict.UNKNOWN)
    return Report(result, _command(record), outcome.why, advice, record.output, counts)


def of_the_past(record: Record, report: Report, *, is_out: bool) -> Report:
    """Bring up to date the report of a node that has finished earlier. Someone may have seen to it since."""
    if not is_out and record.progress is Progress.DONE:
        report = Report(Verdict.RESUMED, Command.SUCCEEDED)
    elif not is_out:
        why = f"{report.why}, and it has been returned to service since"
        report = report._replace(result=Verdict.SKIPPED, why=why, advice=RETRY, counts=False)
    return report._replace(earlier=True)
