"""The one gate back into service: no resume without proof, and the proof covers the fault.

An incident becomes PROVEN only if `why_not_proven` has no objection, and no node is resumed unless `why_not_return`
has none. Any later fault or hold takes the incident back to OPEN, so the proof cannot go stale between the two.
"""

from __future__ import annotations

from collections.abc import Collection

from slurm_gpuhealth.model.findings import RankedEnum
from slurm_gpuhealth.model.incidents import Incident, Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import holds, incidents, isolation, proof
from slurm_gpuhealth.policy.holds import Hold
from slurm_gpuhealth.policy.ownership import nobody_else_at_work, resume_blocker


class Grounds(RankedEnum):
    PROOF = "proof"  # it passed its requalification
    SWEEP_YIELDED = "sweep-yielded"  # it was drained only to be tested, and nothing is known against it
    OVERRIDE = "override"  # gpuhc resume
    WITHHOLDING = "withholding"  # placeholders wait to take its one bad GPU, and the incident stays open


class Cause(RankedEnum):
    HELD = "held"
    UNPROVEN = "unproven"
    PAUSED = "paused"
    HANDS_OFF = "hands-off"
    SLURM = "slurm"  # Slurm would refuse the RESUME, or cancel a reboot for it
    REFUSAL_UNHEARD = "refusal-unheard"  # this passes by itself


class Objection(NamedTuple):
    cause: Cause
    why: str


class Circumstances(NamedTuple):
    attended: bool = False  # a person's command is behind it
    paused: bool = False
    refusal_is_unheard: bool = False  # slurmd may yet report a job that the Prolog refused
    ending: Collection[Hold] = ()  # the holds that an override ends
    withholding: isolation.Withholding | None = None


def _why_not_healthy(incident: Incident) -> Objection | None:
    if incident.hold is not None:
        return Objection(Cause.HELD, incident.hold)
    if incident.owes_after_repair:
        return Objection(Cause.UNPROVEN, "recovery.after_repair has not succeeded since the repair")
    return None


def why_not_proven(incident: Incident, shown: proof.Proof) -> Objection | None:
    """Whether what a run has shown clears every fault of the incident."""
    if objection := _why_not_healthy(incident):
        return objection
    why = "a fault was seen under test" if incident.recent else proof.gap(incident, shown)
    return Objection(Cause.UNPROVEN, why) if why else None


def _why_not_on_these_grounds(incident: Incident | None, grounds: Grounds, now: Circumstances) -> Objection | None:
    if grounds is Grounds.OVERRIDE:
        others = holds.joined(hold for hold in holds.of(incident) if hold not in now.ending)
        return None if others is None else Objection(Cause.HELD, others)
    if incident is None:
        return Objection(Cause.UNPROVEN, "its incident is gone from the store")
    if grounds is Grounds.WITHHOLDING:
        gpu, withholding = isolation.gpu_to_withhold(incident), now.withholding
        is_ready = withholding and withholding.step is isolation.Step.OPENING and withholding.incident == incident.id
        if not (gpu and withholding and is_ready and withholding.placeholders and withholding.uuid == gpu.uuid):
            return Objection(Cause.UNPROVEN, "not all of its faults are on the withheld GPU")
        return None
    if objection := _why_not_healthy(incident):
        return objection
    if grounds is Grounds.PROOF and (incident.phase is not Phase.PROVEN or incident.recent):
        return Objection(Cause.UNPROVEN, "a fault or a hold came after its tests passed")
    if grounds is Grounds.SWEEP_YIELDED and (incident.faults or not incident.hand_back):
        return Objection(Cause.UNPROVEN, "it was not drained only for a test")
    return None


def why_not_return(
    incident: Incident | None, state: NodeState, grounds: Grounds, now: Circumstances
) -> Objection | None:
    """Whether the incident may close, and the node be resumed if its drain is ours. `state` has just been read."""
    if objection := _why_not_on_these_grounds(incident, grounds, now):
        return objection
    if grounds is not Grounds.OVERRIDE:
        if now.paused:
            return Objection(Cause.PAUSED, "it is paused")
        if incidents.is_theirs(incident, state):
            return Objection(Cause.HANDS_OFF, "someone else drained it")
    if incidents.is_ours(incident, state) and (blocker := resume_blocker(state)):
        return Objection(Cause.SLURM, blocker)
    if not now.attended and not nobody_else_at_work(state):
        return Objection(Cause.HANDS_OFF, "someone else is at work on it")
    if now.refusal_is_unheard:
        return Objection(Cause.REFUSAL_UNHEARD, "Slurm has yet to hear of a refused job, and would drain it again")
    return None
