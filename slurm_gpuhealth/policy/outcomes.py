"""How a requalification can end, and what each end tells the administrator."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Finding, Remedy, Status, having
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Request, Result, Stop
from slurm_gpuhealth.policy import holds, maintenance, reasons
from slurm_gpuhealth.policy.gate import Cause, Objection
from slurm_gpuhealth.policy.holds import Hold


def _stopped(stop: Stop, advice: str = "") -> Outcome:
    return Outcome(Result.UNKNOWN, stop.value, advice, stop=stop)


NOT_IDLE = _stopped(Stop.NOT_IDLE)
NEW_FAULT = _stopped(Stop.NEW_FAULT)
HANDS_OFF = _stopped(Stop.HANDS_OFF)
PAUSED = _stopped(Stop.PAUSED, "run gpuhc unpause on it, then requalify again")
JOBS_WAIT = _stopped(Stop.JOBS_WAIT)
REPLACED = _stopped(Stop.REPLACED)
NO_TURN = _stopped(Stop.NO_TURN)
NO_GPU = Outcome(Result.UNKNOWN, "it has no GPU to test")
NO_PLACE = Outcome(Result.UNKNOWN, "too many nodes are out of service already")
WOULD_TERMINATE = Outcome(
    Result.UNKNOWN,
    "it has no known fault, and this cloud terminates a node that is drained",
    "run gpuhc check in a job; gpuhc doctor says more",
)
CANCELLED = Outcome(Result.UNKNOWN, "stopped by gpuhc resume")
UNINSTALLED = Outcome(Result.UNKNOWN, "stopped by gpuhc uninstall")


def unproven(why: str, findings: Sequence[Finding] = (), advice: str = "fix that, then requalify again") -> Outcome:
    return Outcome(Result.UNKNOWN, why, advice, tuple(findings))


def held(incident: Incident, node: str) -> Outcome:
    advice = f"gpuhc requalify --force {node}, or gpuhc resume {node}"
    changes = [maintenance.read_hold(hold.text) for hold in holds.of(incident)]
    if any(change and change.progress is maintenance.Progress.SUCCEEDED for change in changes):
        first = "end its other holds, then " if len(changes) > 1 else ""
        advice = f"{first}run the same gpuhc maintain again, since it may still have to reboot"
    return Outcome(Result.HELD, incident.hold or "", advice, incident.faults)


def ended_hold(hold: Hold) -> Finding:
    return Finding("request", Status.OK, f"ended the hold: {hold.text}")


def objected(objection: Objection, incident: Incident, node: str) -> Outcome:
    """Return the outcome of a run after which the gate refuses to resume the node."""
    if objection.cause is Cause.SLURM:
        return unproven(f"it passed, but {objection.why}")
    stops = {Cause.HELD: held(incident, node), Cause.PAUSED: PAUSED, Cause.HANDS_OFF: HANDS_OFF}
    return stops.get(objection.cause) or unproven(objection.why)


def failed(incident: Incident, others: Sequence[Finding]) -> Outcome:
    faults = tuple(fault for fault in incident.faults if fault.key in incident.recent) or incident.faults
    worst = max(faults, key=lambda fault: fault.remedy.rank)
    return Outcome(Result.FAILED, worst.headline, "", (*faults, *others))


def found(findings: Sequence[Finding]) -> Outcome:
    failures = having(Status.FAILURE, findings)
    return Outcome(Result.FAILED, failures[0].headline, "", failures)


def other_options(running: Request) -> str:
    """Return the error for a request that another person's run, with other options, cannot serve."""
    options = [f"--level {running.level}"] if running.level else []
    options += [f"--repair {running.repair}"] if running.repair else []
    flags = {"--no-resume": not running.resume, "--take-over": running.take_over, "--force": running.force}
    given = " ".join([*options, *(flag for flag, is_given in flags.items() if is_given)]) or "none"
    return f"{running.by} is requalifying it with other options ({given}); wait for that, or stop it with gpuhc drain"


def no_pair_test(node: str) -> Outcome:
    advice = f"run gpuhc fabric on {node} and a healthy node, then requalify again"
    return unproven("it has not passed a pair test", advice=advice)


def left_to_its_owner(state: NodeState, findings: Sequence[Finding] = ()) -> Outcome:
    why = f"drained by someone else: {state.reason}"
    return Outcome(Result.PASSED, why, "leave it to them, or use --take-over", tuple(findings))


def obstacle(state: NodeState) -> Outcome | None:
    """Return the outcome that stops a node without jobs from being repaired or tested, or None if nothing does."""
    if state.rebooting:
        return unproven("a reboot is pending", advice="requalify it after the reboot")
    if not state.drained:
        why = f"out of service but not drained, for someone else's reason: {state.reason}"
        return unproven(why, advice="leave it to them, or use --take-over")
    return None


def advice(incident: Incident, node: str) -> str:
    fault = reasons.lead_fault(incident)
    what = f"{fault.gpu.label}" if fault and fault.gpu else "the faulty part"
    if fault and fault.gpu and fault.gpu.serial:
        what += f" (serial {fault.gpu.serial})"
    first = {Remedy.RESET: f"reset {what}", Remedy.REBOOT: "reboot it", Remedy.REPLACE: f"replace {what}"}
    return f"{first.get(fault.remedy if fault else Remedy.RETEST, 'find the cause')}, then gpuhc requalify {node}"


def is_attempt(outcome: Outcome) -> bool:
    """Whether the run counts on the repair ladder: it failed or proved nothing, and was not interrupted."""
    stood_aside = outcome.stop in (Stop.HANDS_OFF, Stop.PAUSED, Stop.NEW_FAULT, Stop.REPLACED, Stop.NO_TURN)
    return outcome.result in (Result.FAILED, Result.UNKNOWN) and not stood_aside


def retry_wait(retries: int, settings: Recovery) -> float:
    """The seconds to wait after that many attempts that proved nothing."""
    return float(settings.retry_after * 2 ** min(retries - 1, 8))


def yielded(outcome: Outcome) -> bool:
    """Whether a test ended for a reason that casts no doubt on the node. Going down under test does cast doubt."""
    could_not_run = any(finding.status is Status.UNKNOWN for finding in outcome.findings)
    stood_aside = outcome.stop in (Stop.NOT_IDLE, Stop.JOBS_WAIT, Stop.HANDS_OFF, Stop.PAUSED)
    return outcome.result is Result.UNKNOWN and (could_not_run or stood_aside)
