"""The task that puts a placeholder on the bad GPU of a drained node, and resumes the node.

Each step is stored before it is taken. If the task dies, the node stays drained or drains again.
"""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from slurm_gpuhealth.checks import blame
from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.health import passive
from slurm_gpuhealth.node.incident import common_cause, withholding
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.isolation import needs, shown
from slurm_gpuhealth.node.jobs import present, running
from slurm_gpuhealth.node.jobs.records import TOO_LATE
from slurm_gpuhealth.node.runtime import memos, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.node.telemetry import extra_field
from slurm_gpuhealth.policy import incidents, isolation
from slurm_gpuhealth.policy.gate import Grounds
from slurm_gpuhealth.policy.isolation import End, Step
from slurm_gpuhealth.policy.ownership import nobody_else_at_work
from slurm_gpuhealth.slurm import placeholders
from slurm_gpuhealth.slurm.client import Slurm

_TIME = 60


def _manager(node: Node) -> IncidentManager:
    return IncidentManager(node, Deadline.after(2 * _TIME))


def free_gpu(node: Node) -> Gpu | None:
    """Return the GPU to withhold, if the node may try that and no job has the GPU any more."""
    incident, before = node.store.incident(), withholding.load(node)
    gpu = isolation.gpu_to_withhold(incident)
    if not (incident and gpu and node.config.isolation.gpus) or node.config.dry_run or node.paused:
        return None
    if (before and not isolation.allows_another(before, incident)) or node.store.active_run():
        return None
    is_taken = any(gpu.uuid in job.gpus for job in running.listed(node))
    return None if is_taken or incident.boot_id != node.boot_id or needs.why_not_on_this_node(node) else gpu


def _settled(node: Node) -> NodeState:
    """Wait for the Epilogs that are running, since Slurm gives out none of their jobs' GPUs until they end."""
    slurm, deadline, pause = Slurm.for_node(node), Deadline.after(_TIME), 0.1
    while "COMPLETING" in (state := slurm.node(node.name)).flags and not deadline.expired:
        time.sleep(pause := min(2 * pause, 5))
    return state


def _unused_gpus(node: Node) -> list[Gpu]:
    in_use = {uuid for job in running.listed(node) for uuid in job.gpus}
    return [gpu for gpu in passive.known_gpus(node) if gpu.uuid not in in_use]


def _owes_a_ruined_job(node: Node) -> bool:
    """Whether a job that the fault ruined is still to be dealt with. Requeues and spares need the node drained."""
    events = node.store.events_of_jobs(time.time() - TOO_LATE, node.recall(memos.TOLD)[0])
    return any(blame.ruins(event, job) for _, event in events for job in event.jobs)


def _is_ready(node: Node) -> bool:
    """Whether the placeholders would start at once. If not, the next Epilog or health check asks again."""
    slurm, deadline = Slurm.for_node(node), Deadline.after(_TIME)
    while _owes_a_ruined_job(node):
        if deadline.expired:
            return False
        time.sleep(0.2)
    state = _settled(node)
    if "COMPLETING" in state.flags or not isolation.can_place(state, node.config.isolation):
        return False
    return placeholders.has_room(slurm.call("scontrol", "show", "node", node.name), len(_unused_gpus(node)))


def _begin(node: Node) -> None:
    """Read all GPUs once more, so that what follows from the fault is not later taken for a second one."""
    if not free_gpu(node) or not _is_ready(node):
        return
    seen = passive.observe(node, Deadline.after(_TIME))
    with _manager(node) as manager:
        manager.record(seen)
        state = manager.sync_drain(manager.read_slurm())
        jobs, gpu = present.jobs_on(node, manager.slurm, state), free_gpu(node)
        is_ours = incidents.is_ours(manager.incident, state) and nobody_else_at_work(state)
        is_unsure = having(Status.UNKNOWN, seen.findings) or manager.refusal_is_unheard(state, Grounds.WITHHOLDING)
        if gpu and jobs and state.busy and is_ours and not is_unsure:
            before = withholding.load(node)
            saved = memos.SAVED_BEFORE.entry(node.recall(memos.SAVED_BEFORE) + (before.saved if before else 0))
            placed = isolation.placed(manager.open_or_new(), gpu, jobs, time.time())
            node.commit(memos=saved | memos.WITHHOLDING.entry(placed._asdict()))


def _open(node: Node) -> None:
    """Note the fault in the Extra field, queue a placeholder for each free GPU, and resume the node."""
    common_cause.decide_now(node)
    deadline = Deadline.after(_TIME)
    is_recorded = extra_field.write(node, shown.keys(node), deadline, patience=deadline)
    with _manager(node) as manager:
        manager.record(passive.observe_log(node, Deadline.after(10)))
        state, current = manager.sync_drain(manager.read_slurm()), withholding.load(node)
        if not current or current.step is not Step.PLACING:
            return
        if not is_recorded:
            raise SlurmError("gpuhc must note the fault in the node's Extra field, which holds other text")
        placeholders.cancel_all(manager.slurm, node.name)  # those of a task that died
        if not isolation.can_place(state, node.config.isolation):
            raise SlurmError("the node is in a reservation, so no placeholder job could start")
        words = placeholders.arguments(manager.slurm, state, node.config.isolation.sbatch_options)
        jobs = [placeholders.submit(manager.slurm, words) for _ in _unused_gpus(node)]
        state = manager.read_slurm()
        if (current := withholding.load(node)) and current.step is Step.PLACING:
            withholding.save(node, isolation.opened(current, jobs))
            event = Event("withhold", f"the node takes jobs again, without {current.gpu}")
            if objection := manager.return_to_service(state, Grounds.WITHHOLDING, event, attended=False):
                raise SlurmError(objection.why)


def _keep_one(node: Node) -> None:
    """Wait until the Prolog has seen which placeholder has the GPU, and give back the other GPUs."""
    deadline = Deadline.after(isolation.TIME_TO_START)
    while (current := withholding.load(node)) and current.step is Step.OPENING and not current.keeper:
        if deadline.expired:
            raise SlurmError(f"no placeholder job has started on it in {isolation.TIME_TO_START} s")
        time.sleep(0.1)
    with _manager(node) as manager:
        if (current := withholding.load(node)) and current.step is Step.OPENING:
            others = [job for job in current.placeholders if job != current.keeper]
            placeholders.keep_only(manager.slurm, current.keeper, others, node.config.isolation.max_time)
            withholding.save(
                node, isolation.held(current), Event("notice", f"job {current.keeper} holds {current.gpu}")
            )


def _is_at(node: Node, step: Step) -> bool:
    return (current := withholding.load(node)) is not None and current.step is step


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    try:
        _begin(node)
        if _is_at(node, Step.PLACING):
            _open(node)
        if _is_at(node, Step.OPENING):
            _keep_one(node)
    except (SlurmError, LockBusy) as error:
        node.commit(Event("notice", f"cannot withhold the GPU: {error}"))
        with suppress(SlurmError, LockBusy), _manager(node) as manager:  # or else the next health check does it
            manager.end_withholding(End.NO_PLACEHOLDER)
            manager.sync_drain(manager.read_slurm())
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.ISOLATE, _work))
