"""The worker: it walks one request through drain, repair, tests and RESUME.

Each step is stored before it is taken, and can be taken again, so a new worker goes on where one died.

| Step                       | Does                                                                         |
|----------------------------|------------------------------------------------------------------------------|
| queued                     | Ends the holds that the request may end, opens the incident, and drains      |
| prepare                    | Waits for the jobs to end, and chooses the repair                            |
| reset, reboot, site-repair | Repairs, and puts back what the repair changed                               |
| test                       | Runs the tests, and asks `gate.why_not_proven` whether they clear each fault |
| resume                     | Reads the kernel log and Slurm once more, and calls `return_to_service`      |
| serve                      | Replaces the last three for bench, fabric and accept                         |
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial

from slurm_gpuhealth.errors import SlurmError, StoreError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event, Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Result, RunKind, Step
from slurm_gpuhealth.node.health import passive
from slurm_gpuhealth.node.incident import common_cause, recovery, site_commands, sweep
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.isolation import shown
from slurm_gpuhealth.node.put_back import restore
from slurm_gpuhealth.node.runtime import cloud, scope
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.worker import bench, maintain, qualify, repairs
from slurm_gpuhealth.node.worker.run import ActiveRun, RunEnded
from slurm_gpuhealth.policy import holds, outcomes, transitions
from slurm_gpuhealth.policy import sweep as sweep_policy
from slurm_gpuhealth.policy.gate import Cause, Grounds
from slurm_gpuhealth.policy.ownership import Owner, owner
from slurm_gpuhealth.slurm import fleet_lock
from slurm_gpuhealth.slurm.client import Slurm

MAX_STARTS = 6


def _end_holds(active: ActiveRun, manager: IncidentManager, state: NodeState) -> None:
    """Take in any replaced GPU, and end the holds that the request may end. Stop the run if others remain."""
    node, request, before = active.node, active.run.request, manager.open_or_new()
    replaced = transitions.gpus_replaced(before, [gpu.uuid for gpu in node.store.inventory()])
    ended = [hold for hold in holds.of(replaced) if hold in active.holds_shown]
    incident = transitions.released(replaced, ended)
    if incident.hold is None:
        _demand_reason_to_start(active, manager, state)
    if manager.incident:
        events = [Event("release", f"{request.by} ended the hold: {hold.text}") for hold in ended]
        if replaced.hold != before.hold:
            events.append(Event("release", "the GPU that was blamed has been replaced"))
        run = active.run._replace(findings=(*active.run.findings, *map(outcomes.ended_hold, ended)))
        manager.update(incident, *events, run=run)
        active.run = run
        active.demand_no_hold(manager)


def _demand_safe_to_drain(node: Node, manager: IncidentManager, state: NodeState) -> None:
    if not manager.incident and not state.drained and cloud.terminates_drained_nodes(node.config):
        raise RunEnded(outcomes.WOULD_TERMINATE)


def _demand_reason_to_start(active: ActiveRun, manager: IncidentManager, state: NodeState) -> None:
    node, request = active.node, active.run.request
    _demand_safe_to_drain(node, manager, state)
    if request.precaution and not manager.incident:
        if not sweep_policy.is_free(state) or (state.busy and not request.insist):
            raise RunEnded(outcomes.NOT_IDLE)
        if not request.insist and manager.slurm.jobs_wait_for(state):
            raise RunEnded(outcomes.JOBS_WAIT)
    elif request.unattended:
        active.require_no_maintenance(manager.open_or_new(), state)
    if not manager.incident and (node.config.expect.gpus == 0 or passive.has_no_gpus(node, state)):
        raise RunEnded(outcomes.NO_GPU)
    if (state.rebooting or (owner(state) is Owner.OTHER and not request.take_over)) and (
        obstacle := outcomes.obstacle(state)
    ):
        raise RunEnded(obstacle)


def _fence(active: ActiveRun) -> None:
    """Open the incident for a bench. One that is open already stays as it is, with its holds."""
    with active.manager() as manager:
        state = manager.read_slurm()
        _demand_safe_to_drain(active.node, manager, state)
        if state.busy or state.powered_down:
            raise RunEnded(outcomes.NOT_IDLE)
        if (state.rebooting or owner(state) is Owner.OTHER) and (obstacle := outcomes.obstacle(state)):
            raise RunEnded(obstacle)
        if manager.incident and manager.incident.phase is Phase.PROVEN:
            raise RunEnded(outcomes.HANDS_OFF)
        is_new = not manager.incident
        incident = transitions.fenced(manager.open_or_new(), is_new=is_new)
        active.begin_with(manager, incident, Step.PREPARE, "draining", fenced=is_new)


def _prepare(active: ActiveRun) -> None:
    if active.run.request.kind is RunKind.BENCH:
        bench.serve(active)
    else:
        repairs.prepare(active)


def _claim(active: ActiveRun) -> None:
    """Open the incident that keeps jobs off the node, and drain it."""
    node, request = active.node, active.run.request

    def has_room(nodes: Collection[NodeState]) -> bool:
        return sweep.has_room(node.config, nodes)

    with ExitStack() as held:
        manager = held.enter_context(active.manager())
        state = manager.read_slurm()
        _end_holds(active, manager, state)
        if request.precaution and not manager.incident:
            if not held.enter_context(fleet_lock.slot(manager.slurm, node.name, has_room, Deadline.after(20))):
                held.close()
                raise RunEnded(outcomes.NO_PLACE)
            state = manager.read_slurm()
            active.demand_no_hold(manager)
        elif request.restarts_unattended:
            # The reason that is written below shows the other nodes that this one has a place.
            has_turn = partial(recovery.has_turn_to_reboot, node)
            if not held.enter_context(fleet_lock.slot(manager.slurm, node.name, has_turn, Deadline.after(20))):
                held.close()
                raise RunEnded(outcomes.NO_TURN)
            state = manager.read_slurm()
            active.demand_no_hold(manager)
        manager.update(transitions.claimed(manager.open_or_new(), request))
        manager.sync_drain(state, take_over=request.take_over)
        active.begin(Step.PREPARE, "drained")


def _start(active: ActiveRun) -> None:
    node, incident = active.node, active.node.store.incident()
    active.check_interruption()
    if active.run.request.kind is RunKind.BENCH:
        active.with_slurm(lambda: _fence(active))
        return
    if active.run.request.kind is RunKind.SWEEP:
        sweep.wait_our_turn(node)
    if incident and (holds.ours(incident) or recovery.holds_due(node, incident)):
        passive.observe(node, Deadline.after(60))  # which brings the inventory up to date
    active.with_slurm(lambda: _claim(active))


def _resume(active: ActiveRun) -> Outcome:
    node = active.node
    if node.store.incident() and (problem := restore.check_still_running(node)):
        return outcomes.unproven(problem)
    common_cause.decide_now(node)
    with active.manager() as manager:
        manager.record(passive.observe_log(node, Deadline.after(30)))
        state = manager.read_slurm()
        active.check_interruption()
        qualify.demand_no_fault(manager, ())
        state = manager.sync_drain(state)
        if manager.incident is None:
            return outcomes.left_to_its_owner(state) if owner(state) is Owner.OTHER else Outcome(Result.RESUMED)
        if manager.incident.phase is Phase.PASSED:
            return Outcome(Result.PASSED, "--no-resume was given", f"gpuhc resume {node.name}")
        attended = not active.run.request.unattended
        objection = manager.return_to_service(state, Grounds.PROOF, Event("resume", "it passed"), attended=attended)
        if objection and objection.cause is Cause.REFUSAL_UNHEARD:
            raise SlurmError(objection.why)  # so that it is tried again
        return outcomes.objected(objection, manager.open_or_new(), node.name) if objection else Outcome(Result.RESUMED)


def _conclude(active: ActiveRun) -> None:
    outcome = active.with_slurm(lambda: _resume(active))
    shown.clear_if_over(active.node)
    raise RunEnded(outcome)


def _put_back_after_a_stop(active: ActiveRun) -> None:
    """Run recovery.after_repair for a repair that the run began and did not finish.

    It stays owed on a paused node, and on one that is still to reboot, which would undo it.
    """
    node, incident = active.node, active.node.store.incident()
    began = active.repair_begun or active.run.step.is_repair
    if not began or active.ran_after_repair or not incident or not incident.owes_after_repair or node.paused:
        return
    with suppress(SlurmError):
        if active.run.step is Step.REBOOT and Slurm.for_node(node).node(node.name).rebooting:
            return
        if problem := site_commands.after_repair_if_owed(node, active.repair_begun):
            active.remark(problem)


_STEPS: dict[Step, Callable[[ActiveRun], None]] = {
    Step.QUEUED: _start,
    Step.PREPARE: _prepare,
    Step.SERVE: bench.serve,
    Step.RESET: repairs.reset,
    Step.REBOOT: repairs.reboot,
    Step.SITE: repairs.site_repair,
    Step.TEST: qualify.test,
    Step.RESUME: _conclude,
}


def _walk(active: ActiveRun) -> Outcome:
    try:
        active.store(starts=active.run.starts + 1)
        if active.run.starts > MAX_STARTS:
            return outcomes.unproven(f"the worker died {MAX_STARTS} times", advice="read the node's gpuhc log")
        if active.run.step is Step.RESUME and active.node.store.incident():
            # The proof is as old as the last worker's death.
            qualify.demand_same_boot(active)
            qualify.passive_checks(active, last=True, without_gpus=not passive.known_gpus(active.node))
        while True:
            if not maintain.take_step(active):
                _STEPS[active.run.step](active)
    except RunEnded as ended:
        return ended.outcome
    except StoreError:
        raise
    except Exception as error:
        active.node.log.crash()
        return outcomes.unproven(f"the worker crashed: {error!r}", advice="read the node's gpuhc log")


def work(node: Node, lock: Lock, args: list[str]) -> int:
    scope.leave_slurmd(node, "worker")
    restore.start_again(node, Deadline.after(restore.TIME))
    while run := node.store.active_run():
        active = ActiveRun(node, run)
        outcome = _walk(active)
        maintain.settle_hold(active)
        _put_back_after_a_stop(active)
        active.finish(outcome)
        restore.check_still_running(node, keep_watching=False)
    return 0
