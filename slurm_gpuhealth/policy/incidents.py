"""How an incident changes, and what Slurm must then be told."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, Word
from slurm_gpuhealth.model.incidents import Incident, Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy import pairs, reasons
from slurm_gpuhealth.policy.ownership import PROLOG_ERROR, Owner, owner

MAX_FAULTS = 64


class Action(Word):
    NOTHING = "nothing"
    DRAIN = "drain"
    CLOSE = "close"


def excuse(finding: Finding, why: str) -> Finding:
    """A failure that is not acted on is still reported."""
    return finding._replace(status=Status.WARNING, summary=f"{finding.summary} ({why})")


def during_boot(finding: Finding) -> Finding:
    waits = finding.status is Status.FAILURE and finding.basis is not Basis.CONCLUSIVE
    return excuse(finding, "within boot_grace") if waits else finding


def needs_second_reading(finding: Finding) -> bool:
    return finding.status is Status.FAILURE and finding.basis is Basis.CIRCUMSTANTIAL


def is_conclusive(findings: Iterable[Finding]) -> bool:
    """Whether one of them drains the node without regard to the fleet limit."""
    return any(finding.status is Status.FAILURE and not needs_second_reading(finding) for finding in findings)


def confirmed(first: Iterable[Finding], second: Iterable[Finding]) -> list[Finding]:
    """The first reading less the circumstantial failures that did not repeat, plus the second's sure ones."""
    again = {finding.key: finding for finding in second}
    kept = [excuse(f, "not seen twice") if needs_second_reading(f) and f.key not in again else f for f in first]
    seen = {finding.key for finding in kept}
    sure = (f for f in again.values() if f.status is Status.FAILURE and not needs_second_reading(f))
    return [*kept, *(finding for finding in sure if finding.key not in seen)]


def _as_symptom(failure: Finding, faults: Iterable[Finding]) -> Finding:
    """NVML hangs on a GPU that waits for a reset, as after an Xid 119. That is no reason to skip the reset."""
    if failure.tag == "hang" and any(fault.remedy is Remedy.RESET for fault in faults):
        return failure._replace(remedy=Remedy.RESET)
    return failure


def with_faults(incident: Incident, failures: Sequence[Finding], boot_id: str) -> Incident:
    """Add what is new. Any failure revokes a pass."""
    faults = {fault.key: fault for fault in incident.faults}
    for failure in (_as_symptom(failure, incident.faults) for failure in failures):
        known = faults.get(failure.key)
        if failure.remedy.rank > known.remedy.rank if known else len(faults) < MAX_FAULTS:
            faults[failure.key] = failure._replace(seq=None)
    earlier = incident.recent if incident.boot_id == boot_id else ()
    return incident._replace(
        phase=Phase.OPEN,
        faults=tuple(faults.values()),
        recent=tuple(dict.fromkeys([*earlier, *(failure.key for failure in failures)]))[:MAX_FAULTS],
        boot_id=boot_id,
        pair_passed=incident.pair_passed and all(failure.tag != pairs.CHECK for failure in failures),
        note="" if incident.phase is Phase.PASSED else incident.note,
    )


def blaming(incident: Incident, failures: Sequence[Finding], uuids: Sequence[str]) -> Incident:
    """Note which GPUs it is about, so that their replacement shows. A fault of no one GPU is of them all."""
    blamed = [
        uuid
        for f in failures
        for uuid in ([f.gpu.uuid] if f.gpu and f.gpu.uuid else [] if incident.hardware else uuids)
    ]
    return incident._replace(hardware=tuple(dict.fromkeys([*incident.hardware, *blamed])))


def shows(state: NodeState, reason: str) -> bool:
    """Slurm appends to a reason, as in " : reboot issued"."""
    return state.reason == reason or state.reason.startswith(f"{reason} : ")


def caused_by_our_refusal(incident: Incident | None, state: NodeState) -> bool:
    return bool(incident and incident.refused and state.drained and shows(state, PROLOG_ERROR))


def is_ours(incident: Incident | None, state: NodeState) -> bool:
    return owner(state) is Owner.US or caused_by_our_refusal(incident, state)


def is_forgotten(incident: Incident | None, state: NodeState) -> bool:
    """Whether Slurm shows a reason of ours that this store did not write."""
    if owner(state) is not Owner.US:
        return False
    return incident is None or not (incident.reason or shows(state, reasons.compose(incident)))


def rebuilt(incident: Incident, state: NodeState) -> Incident:
    """Take up what our reason says, on a node that has lost its store and may since have seen new faults."""
    parsed = reasons.parse(state.reason)
    seen_again = parsed.fault and any(fault.headline == parsed.fault.headline for fault in incident.faults)
    old = incident._replace(faults=(parsed.fault,) if parsed.fault and not seen_again else ())
    in_repair = parsed.note == reasons.REQUALIFYING and "REBOOT_REQUESTED" not in state.flags
    rebooted = in_repair and parsed.tried in (Remedy.REBOOT, Remedy.SITE)
    if rebooted:
        old = repaired(old, Remedy.REBOOT)  # the store went with that very reboot
    return incident._replace(
        faults=(*old.faults, *incident.faults),
        hold=parsed.hold if incident.hold is None else incident.hold,
        tried=incident.tried or parsed.tried,
        # A node that went down under test has failed it. One that waited for a reboot has most likely had it.
        went_down=parsed.note == reasons.TESTING,
        owes_after_repair=rebooted,
        may_resume=not parsed.note.startswith(reasons.PASSED),
        failed=parsed.note.startswith((reasons.FAILED, reasons.TESTING)),
        tested_boot="" if rebooted or parsed.note.startswith(reasons.WAITING) else incident.tested_boot,
        reason=state.reason,
    )


def in_light_of(incident: Incident, state: NodeState) -> Incident:
    """Learn from Slurm what happened behind the node's back."""
    if owner(state) is Owner.US and not shows(state, incident.reason):
        # `gpuhc drain` writes the hold straight to Slurm when it cannot reach the node.
        hold = reasons.parse(state.reason).hold
        if hold is not None:
            incident = incident._replace(hold=hold, phase=Phase.OPEN, reason=state.reason)
    if owner(state) is Owner.NOBODY and incident.reason and incident.phase is Phase.OPEN:
        incident = incident._replace(bypassed=True)
    # Slurm hears of a refusal only after its Prolog has ended, and shows the job on the node until then.
    if state.drained and not state.busy and not shows(state, PROLOG_ERROR):
        incident = incident._replace(refused=False)
    return incident


def decide(incident: Incident, state: NodeState) -> Action:
    """Resuming is not among the actions: only the worker, or a person, does that."""
    ours = is_ours(incident, state)
    if incident.phase is not Phase.OPEN and not ours:
        return Action.CLOSE
    if incident.phase is Phase.PROVEN or (owner(state) is Owner.OTHER and not ours):
        return Action.NOTHING
    up_to_date = ours and shows(state, reasons.compose(incident)) and not state.resume_timer
    return Action.NOTHING if up_to_date else Action.DRAIN


def repair_called_for(incident: Incident) -> Remedy | None:
    remedies = {fault.remedy for fault in incident.faults}
    return next((repair for repair in (Remedy.REBOOT, Remedy.RESET) if repair in remedies), None)


def repaired(incident: Incident, repair: Remedy) -> Incident:
    """What the repair should have cured now needs only a test."""
    faults = (f._replace(remedy=Remedy.RETEST) if f.remedy.rank <= repair.rank else f for f in incident.faults)
    return incident._replace(faults=tuple(faults))


def escalated(failure: Finding, repair: Remedy | None) -> Finding:
    """A fault that has survived its repair needs the next one up."""
    if repair is None or failure.check == "driver" or not Remedy.RESET.rank <= failure.remedy.rank <= repair.rank:
        return failure
    return failure._replace(remedy=Remedy.REBOOT if repair is Remedy.RESET else Remedy.REPLACE)
