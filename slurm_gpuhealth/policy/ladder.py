"""What an unattended node does next: test, climb to the next repair, wait for a person, or hold.

Every attempt that ends uses up a rung or a retry, so the ladder always ends.

It starts with the repair that the fault calls for, and tests after each repair. A failed test or repair moves it one
rung up: retest, reset, reboot, the site's repair, and then a hold. A node with only circumstantial faults is never
held. It waits, and keeps its place under the fleet limit.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Finding, RankedEnum, Remedy
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import holds, incidents, offences, outcomes, pairs, proof, reasons, transitions

RUNGS = (Remedy.RESET, Remedy.REBOOT, Remedy.SITE)
# Faults that happen once, or show only under test. A clean health check does not prove that they have gone.
_UNSEEN = (
    *("xid", "sxid", "offbus", "rminit", "bind", "uvm", "gone", "aer", "aer_port", "firmware", "mlx5", "efa", "cxi"),
    *("mce", "drive", "filesystem", "amdgpu", "diag", "cuda", "adopted", "unkillable"),
)


class Act(RankedEnum):
    RUN = "run"
    LATER = "later"
    WAIT = "wait"  # for a person
    HOLD = "hold"  # no repair is left


class Move(NamedTuple):
    act: Act
    why: str = ""
    repair: Remedy | None = None


class Situation(NamedTuple):
    now: float
    boot_id: str
    clean: bool  # the health check that has just run found nothing wrong
    allowed: Collection[Remedy]
    history: offences.History = offences.History()


def allowed_repairs(settings: Recovery, mig: bool) -> set[Remedy]:
    """Return the repairs that the config allows.

    A reset destroys a MIG layout, so with MIG on it is allowed only if `after_repair` is set to rebuild the layout.
    """
    allowed = {*settings.repairs, *([Remedy.SITE] if settings.repair_command else [])}
    return allowed - {Remedy.RESET} if mig and not settings.after_repair else allowed


def _lead_tag(incident: Incident) -> str | None:
    fault = reasons.lead_fault(incident)
    return fault and fault.tag


def _keeps_coming_back(incident: Incident, past: Sequence[Incident], settings: Recovery) -> bool:
    """Whether the same fault has opened too many incidents. This catches the faults that do not count as offences."""
    alike = [other for other in past if _lead_tag(other) == _lead_tag(incident) and not offences.is_offence(other)]
    new = [other for other in alike if not all(fault.seen_before or fault.is_victim for fault in other.faults)]
    return bool(incident.faults) and len(new) + 1 >= 2 * settings.max_incidents


def _is_unseen(fault: Finding) -> bool:
    if fault.check == "site":
        return False  # its tag is a name that the site chose
    kind = fault.tag.rstrip("0123456789") if fault.tag.startswith(("xid", "sxid")) else fault.tag
    return kind in _UNSEEN or fault.tag == pairs.CHECK or proof.showed_under_load([fault])


def _latest_faults(incident: Incident) -> Sequence[Finding]:
    return [fault for fault in incident.faults if fault.key in incident.recent] or incident.faults


def _has_gone(incident: Incident, now: Situation) -> bool:
    return now.clean and not incident.went_down and not all(map(_is_unseen, _latest_faults(incident)))


def _climb(incident: Incident, now: Situation) -> Move:
    called, tried = incidents.repair_called_for(incident), incident.tried or Remedy.RETEST
    doubtful = reasons.is_circumstantial(incident)
    if doubtful and not called and not incident.tried:
        # A mount, a cable or a setting is not cured by a reset.
        unseen = all(map(_is_unseen, incident.faults))
        return Move(Act.RUN) if unseen and not incident.failed else Move(Act.WAIT, "no reset or reboot can fix this")
    if incident.failed and not doubtful and incident.faults and all(f.setting for f in _latest_faults(incident)):
        # Its real fault may well be cured, so it must not climb on to a hold.
        return Move(Act.WAIT, f"it fails only because of the setting {_latest_faults(incident)[0].setting}")
    if not incident.failed and (not called or called.rank <= tried.rank):
        return Move(Act.RUN)
    higher = [rung for rung in RUNGS if rung.rank > tried.rank and rung.rank >= (called or rung).rank]
    if repair := next((rung for rung in higher if rung in now.allowed), None):
        return Move(Act.RUN, repair=repair)
    lead = reasons.lead_fault(incident)
    if higher and higher[0] is not Remedy.SITE and not (lead and lead.remedy is Remedy.REPLACE):
        return Move(Act.WAIT, f"a {higher[0]} is not allowed")
    # A held node frees its slot under the fleet limit, so one wrong setting could then drain every node.
    return Move(Act.WAIT if doubtful or not incident.faults else Act.HOLD, holds.EXHAUSTED.text)


def next_move(incident: Incident, now: Situation, settings: Recovery) -> Move:
    """Return the next move for an open incident that is not held and calls for no hold."""
    has_a_new_gpu = transitions.gpus_replaced(incident, now.history.uuids) != incident
    if not has_a_new_gpu and _keeps_coming_back(incident, now.history.past, settings):
        return Move(Act.WAIT, "the same fault keeps coming back")
    if pairs.owes_a_test(incident):
        return Move(Act.WAIT, "it must pass a pair test")
    if incident.retries > settings.max_retries:
        return Move(Act.WAIT, f"{incident.retries} attempts were inconclusive")
    # A longer wait than was set means that the clock has stepped back.
    if 0 < incident.retry_at - now.now <= outcomes.retry_wait(incident.retries, settings):
        return Move(Act.LATER)
    if has_a_new_gpu or incident.tested_boot != now.boot_id:
        return Move(Act.RUN)  # a reboot may have been the repair
    move = _climb(incident, now)
    if _has_gone(incident, now) and (move.act is Act.WAIT or reasons.is_circumstantial(incident)):
        return Move(Act.RUN)
    return move
