"""Unattended recovery: what the health check does about a node that is out of service."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Basis, Finding, RankedEnum, Remedy, Status, having
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Request, Stop
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.health import unkillable
from slurm_gpuhealth.node.health.passive import Observation, is_booting, known_gpus, observe_log
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.jobs import present
from slurm_gpuhealth.node.runtime import cause_search
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import holds, incidents, ladder, offences, reasons, reboot_limit, transitions
from slurm_gpuhealth.policy.gate import Grounds
from slurm_gpuhealth.policy.holds import Hold
from slurm_gpuhealth.policy.ladder import Act
from slurm_gpuhealth.policy.ownership import Owner, nobody_else_at_work, owner

_QUIET = 3600  # how long a node with a common cause waits before it sends an alert of its own


class _LongWait(RankedEnum):
    """Calls for a person that are withdrawn once the wait is over."""

    JOBS_REMAIN = "its jobs have not ended"
    STILL_BUSY = "Slurm still shows it busy, or about to reboot"


def allowed_repairs(node: Node) -> set[Remedy]:
    return ladder.allowed_repairs(node.config.recovery, any(gpu.mig_uuids for gpu in node.store.inventory()))


def wants_adopting(node: Node, state: NodeState) -> bool:
    matches = any(fnmatchcase(state.reason, pattern) for pattern in node.config.recovery.adopt_reasons)
    return (
        matches
        and owner(state) is Owner.OTHER
        and nobody_else_at_work(state._replace(flags=state.flags - {"DRAIN", "DOWN"}))
    )


def _adopt(node: Node, manager: IncidentManager, state: NodeState) -> NodeState:
    theirs = Finding("adopted", Status.FAILURE, one_line(state.reason, 80), None, Remedy.RETEST, Basis.AFTER_BOOT)
    manager.record(Observation([theirs]))
    if manager.incident and not manager.incident.reason and "INVALID_REG" in state.flags:
        # The store may have been lost in our own reboot. If that caused INVALID_REG, another reboot would too.
        place_holds(manager, [holds.INVALID_REG])
    return manager.sync_drain(state, take_over=True)


def _alert(manager: IncidentManager, incident: Incident, why: str, detail: str = "") -> None:
    """Call for a person, once for each cause."""
    alert = Event("alert", f"needs a person: {why}: {detail or reasons.compose(incident)}")
    manager.update(transitions.alerted(incident, why), *([] if incident.alerted == why else [alert]))


def alert_if_waited_long(node: Node, manager: IncidentManager, jobs: Sequence[int]) -> None:
    if manager.incident and time.time() - manager.incident.opened > node.config.recovery.job_wait:
        why = _LongWait.JOBS_REMAIN if jobs else _LongWait.STILL_BUSY
        _alert(manager, manager.incident, why.value, ", ".join(map(str, jobs)))


def history(node: Node) -> offences.History:
    past = node.store.closed_incidents(time.time() - node.config.recovery.incident_window)
    return offences.History([gpu.uuid for gpu in node.store.inventory()], [incident for incident, _ in past])


def holds_due(node: Node, incident: Incident, waived: Collection[Hold] = ()) -> list[Hold]:
    return holds.due(incident, history(node), node.config.recovery, waived)


def place_holds(manager: IncidentManager, new: Sequence[Hold]) -> None:
    if new:
        _alert(manager, transitions.held_by_us(manager.open_or_new(), new, time.time()), new[0].text)


def look_for_dead_process(manager: IncidentManager) -> None:
    incident = manager.open_or_new()
    if (after := transitions.process_died(incident)) != incident and not unkillable.findings():
        manager.update(after, Event("notice", "the process that would not die has gone"))


def _end_hold_of_a_setting(node: Node, manager: IncidentManager, state: NodeState) -> None:
    """Release a node without GPUs that release 0.1 held for `expect.gpus`, once that setting has been corrected."""
    if not state.gpus and not node.config.expect.gpus and not known_gpus(node):
        before = manager.open_or_new()
        after = transitions.expectation_withdrawn(before)
        manager.update(
            after, *([Event("release", "expect.gpus no longer asks for a GPU")] if after.hold != before.hold else [])
        )


def resume_after_sweep(node: Node, manager: IncidentManager, *, attended: bool = False) -> None:
    """Return the node if it was drained only for a test that gave way."""
    if not manager.incident or not manager.incident.hand_back:
        return
    manager.record(observe_log(node, Deadline.after(5)))
    state = manager.read_slurm()
    if not manager.open_or_new().has_no_fault_or_hold:
        manager.update(transitions.yield_withdrawn(manager.open_or_new()))
        return
    event = Event("resume", "it was drained only for a test, which found no fault")
    manager.return_to_service(state, Grounds.SWEEP_YIELDED, event, attended=attended)


def has_turn_to_reboot(node: Node, nodes: Collection[NodeState]) -> bool:
    return reboot_limit.has_room(node.config, nodes, time.time())


def _situation(node: Node, seen: Observation) -> ladder.Situation:
    is_unread = any(f.check == "nvml" for f in having(Status.UNKNOWN, seen.findings))
    clean = not having(Status.FAILURE, seen.findings) and not is_unread and not is_booting(node)
    return ladder.Situation(time.time(), node.boot_id, clean, allowed_repairs(node), history(node))


def _take_next_step(node: Node, manager: IncidentManager, state: NodeState, seen: Observation) -> None:
    incident = manager.open_or_new()
    move = ladder.next_move(incident, _situation(node, seen), node.config.recovery)
    if move.act is Act.HOLD:
        place_holds(manager, [holds.EXHAUSTED])
    elif move.act is Act.WAIT:
        waiting = transitions.waiting(incident, move.why)
        # A wrong setting or a lost file system leaves many nodes waiting, and one notification names that cause.
        # One that is still out much later may have a fault of its own.
        is_shared = all(fault.is_victim for fault in incident.faults) and 0 <= time.time() - incident.opened < _QUIET
        is_told = is_shared or cause_search.is_unsettled(node)
        if is_told and reasons.is_circumstantial(incident):
            manager.update(waiting)
        else:
            _alert(manager, waiting, move.why)
    elif move.act is Act.RUN:
        if (jobs := present.jobs_on(node, manager.slurm, state)) or state.busy:
            alert_if_waited_long(node, manager, jobs)
            return
        if incident.alerted in list(_LongWait):
            manager.update(transitions.alerted(incident, ""))
        request = Request("the health check", repair=move.repair, resume=incident.may_resume, unattended=True)
        if request.restarts_unattended and not has_turn_to_reboot(node, manager.slurm.nodes().values()):
            if [event.kind for event in node.store.events(1)] != ["wait"]:
                node.commit(Event("wait", Stop.NO_TURN.value))
            return
        node.request(request, f"unattended recovery: {move.repair or 'retest'}")


def advance(node: Node, manager: IncidentManager, seen: Observation) -> None:
    """Place the holds that are due. With recovery.auto, also take the next step of the ladder."""
    if not node.store.active_run():
        resume_after_sweep(node, manager)
    state = manager.read_slurm()
    if wants_adopting(node, state):
        state = _adopt(node, manager, state)
    incident = manager.incident
    if not incident or incident.phase is not Phase.OPEN or incident.hand_back or node.store.active_run():
        return
    _end_hold_of_a_setting(node, manager, state)
    look_for_dead_process(manager)
    due = holds_due(node, manager.open_or_new())
    if any(hold.kind is holds.Kind.REPEAT for hold in due) and cause_search.is_unsettled(node):
        return  # other nodes may turn out to have failed with it
    place_holds(manager, due)
    if node.config.recovery.auto and manager.open_or_new().hold is None and incidents.is_ours(manager.incident, state):
        if nobody_else_at_work(state):
            _take_next_step(node, manager, state, seen)
        elif state.rebooting:
            alert_if_waited_long(node, manager, ())
    manager.sync_drain(state)
