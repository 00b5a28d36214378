"""The worker: it walks one request through drain, repair, tests and RESUME.

Each step is stored before it is taken, and can be taken again, so a new worker goes on where one died.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack

from slurm_gpuhealth.errors import SlurmError, StoreError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Remedy
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Result, Step
from slurm_gpuhealth.node import errands, passive, repairs, restore, scope, sweep, testing
from slurm_gpuhealth.node.context import Node
from slurm_gpuhealth.node.detached import run_detached
from slurm_gpuhealth.node.keeper import Keeper
from slurm_gpuhealth.node.progress import Over, Progress
from slurm_gpuhealth.policy import incidents, ladder, offences, outcomes, reasons
from slurm_gpuhealth.policy import sweep as sweep_policy
from slurm_gpuhealth.policy.ownership import Owner, owner, resume_blocker
from slurm_gpuhealth.slurm import fleet_lock

MAX_STARTS = 6


def _released(progress: Progress, incident: Incident) -> tuple[Incident, list[Event]]:
    """The incident without its hold, if this request ends that."""
    node, request = progress.node, progress.run.request
    if offences.is_replaced(incident, [gpu.uuid for gpu in node.store.inventory()]) and not incident.replaced:
        incident = incidents.repaired(incident, Remedy.REPLACE)._replace(tried=None, failed=False, replaced=True)
        if ladder.is_our_hold(incident):
            return incident._replace(hold=None), [Event("release", "the GPU that was blamed has been replaced")]
    if incident.hold is None:
        return incident, []
    if not request.force or incident.held_since > progress.run.asked:
        raise Over(outcomes.held(incident, node.name))
    return incident._replace(hold=None), [Event("release", f"{request.by} ended the hold")]


def _demand_reason_to_start(progress: Progress, keeper: Keeper, state: NodeState) -> None:
    node, request = progress.node, progress.run.request
    if request.precaution and not keeper.incident:
        if not sweep_policy.is_free(state) or (state.busy and not request.insist):
            raise Over(outcomes.NOT_IDLE)
        if not request.insist and keeper.drains.slurm.jobs_wait_for(state):
            raise Over(outcomes.JOBS_WAIT)
    elif request.unattended:
        progress.demand_leave(keeper.current(), state)
    expected = node.config.expect.gpus
    if not keeper.incident and (expected == 0 or not (expected or state.gpus or passive.known_gpus(node))):
        raise Over(outcomes.NO_GPU)
    if (state.rebooting or (owner(state) is Owner.OTHER and not request.take_over)) and (
        obstacle := outcomes.obstacle(state)
    ):
        raise Over(obstacle)


def _fence(progress: Progress) -> None:
    """For errands. An incident that is open already stays as it is, its hold too."""
    with progress.keeper() as keeper:
        state = keeper.consult()
        if state.busy or state.powered_down:
            raise Over(outcomes.NOT_IDLE)
        if (state.rebooting or owner(state) is Owner.OTHER) and (obstacle := outcomes.obstacle(state)):
            raise Over(obstacle)
        if keeper.incident and keeper.incident.phase is Phase.PROVEN:
            raise Over(outcomes.HANDS_OFF)
        fenced, incident = not keeper.incident, keeper.current()._replace(phase=Phase.OPEN)
        incident = incident._replace(note=reasons.TESTING) if fenced else incident
        progress.begin(Step.PREPARE, "draining", incident=incident, fenced=fenced)


def _prepare(progress: Progress) -> None:
    (errands.serve if progress.run.request.errands else repairs.prepare)(progress)


def _claim(progress: Progress) -> None:
    """Open the incident that keeps jobs off the node, and drain it."""
    node, request = progress.node, progress.run.request

    def has_room(nodes: Collection[NodeState]) -> bool:
        return sweep.has_room(node.config, nodes)

    with ExitStack() as held:
        keeper = held.enter_context(progress.keeper())
        state = keeper.consult()
        incident, events = _released(progress, keeper.current())
        _demand_reason_to_start(progress, keeper, state)
        if request.precaution and not keeper.incident:
            if not held.enter_context(fleet_lock.place(keeper.drains.slurm, node.name, has_room, Deadline.after(20))):
                held.close()
                raise Over(outcomes.NO_PLACE)
            state = keeper.consult()
        if not request.unattended:
            incident = incident._replace(may_resume=request.resume, retries=0, alerted="", hand_back=False)
        keeper.update(incident._replace(phase=Phase.OPEN, note=reasons.REQUALIFYING), *events)
        keeper.enforce(state, take_over=request.take_over)
        progress.begin(Step.PREPARE, "drained")


def _start(progress: Progress) -> None:
    node, incident = progress.node, progress.node.store.incident()
    progress.check_interruption()
    if progress.run.request.errands:
        progress.with_slurm(lambda: _fence(progress))
        return
    if progress.run.request.sweep:
        sweep.wait_our_turn(node)
    if incident and ladder.is_our_hold(incident):
        passive.observe(node, Deadline.after(60))  # which brings the inventory up to date
    progress.with_slurm(lambda: _claim(progress))


def _resume(progress: Progress) -> Outcome:
    node = progress.node
    with progress.keeper() as keeper:
        keeper.record(passive.observe_log(node, Deadline.after(30)))
        state = keeper.consult()
        progress.check_interruption()
        testing.demand_no_fault(keeper, ())
        state = keeper.enforce(state)
        if keeper.incident is None:
            return outcomes.left_to_its_owner(state) if owner(state) is Owner.OTHER else Outcome(Result.RESUMED)
        if keeper.incident.phase is Phase.PASSED:
            return Outcome(Result.PASSED, "--no-resume was given", f"gpuhc resume {node.name}")
        if keeper.incident.phase is not Phase.PROVEN:
            return outcomes.unproven("its pass was revoked")
        if blocker := resume_blocker(state):
            return outcomes.unproven(f"it passed, but {blocker}")
        progress.demand_leave(keeper.incident, state)
        if keeper.incident.refused and state.busy:
            raise SlurmError("it has yet to hear of a refused job, for which it would drain the node again")
        keeper.drains.resume(state, claimed=keeper.incident.refused)
        keeper.close(Event("resume", "it passed"))
    return Outcome(Result.RESUMED)


def _conclude(progress: Progress) -> None:
    raise Over(progress.with_slurm(lambda: _resume(progress)))


_STEPS: dict[Step, Callable[[Progress], None]] = {
    Step.QUEUED: _start,
    Step.PREPARE: _prepare,
    Step.SERVE: errands.serve,
    Step.RESET: repairs.reset,
    Step.REBOOT: repairs.reboot,
    Step.SITE: repairs.site_repair,
    Step.TEST: testing.test,
    Step.RESUME: _conclude,
}


def _walk(progress: Progress) -> Outcome:
    try:
        progress.store(starts=progress.run.starts + 1)
        if progress.run.starts > MAX_STARTS:
            return outcomes.unproven(f"the worker died {MAX_STARTS} times", advice="read the node's gpuhc log")
        if progress.run.step is Step.RESUME and progress.node.store.incident():
            # The proof is as old as the last worker's death.
            testing.demand_same_boot(progress)
            testing.passive_checks(progress, last=True)
        while True:
            _STEPS[progress.run.step](progress)
    except Over as over:
        return over.outcome
    except StoreError:
        raise
    except Exception as error:
        progress.node.log.crash()
        return outcomes.unproven(f"the worker crashed: {error!r}", advice="read the node's gpuhc log")


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    scope.leave_slurmd(node, "worker")
    restore.start_again(node, Deadline.after(restore.TIME))
    while run := node.store.active_run():
        progress = Progress(node, run)
        progress.finish(_walk(progress))
        restore.check_still_running(node)
    return 0


if __name__ == "__main__":
    sys.exit(run_detached("worker", _work, strict=True))
