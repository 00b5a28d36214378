"""The HealthCheckProgram: find faults on idle nodes, keep drains in place, and start the worker when it is due."""

from __future__ import annotations

import os
import time

from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.gaps import queue as gap_queue
from slurm_gpuhealth.node.health import gpudirect, last_check, periodic, rack, speeds, warnings
from slurm_gpuhealth.node.health.passive import Observation, is_booting
from slurm_gpuhealth.node.hook import routine
from slurm_gpuhealth.node.hook.run import HookRun
from slurm_gpuhealth.node.incident import common_cause, recovery, sweep, withholding
from slurm_gpuhealth.node.incident.drain import record_and_drain
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.isolation import hooks as isolation
from slurm_gpuhealth.node.isolation import shown
from slurm_gpuhealth.node.jobs import present, records, running, suspects
from slurm_gpuhealth.node.put_back import gpu_settings, restore
from slurm_gpuhealth.node.runtime import definition, marks, persist
from slurm_gpuhealth.node.spares.catch_up import look_for_replacements
from slurm_gpuhealth.node.telemetry import clique, extra_field, history
from slurm_gpuhealth.policy.confirmation import is_conclusive
from slurm_gpuhealth.policy.ownership import nobody_else_at_work
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.sources import preflight_flag


def run(hook: HookRun) -> None:
    try:
        lock = hook.node.lock("healthcheck", hook.deadline.within(hook.deadline.remaining / 4))
    except LockBusy:
        return  # Slurm starts a run whether or not the last has ended
    with lock:
        node = hook.node
        if "SLURMD_NODENAME" in os.environ:
            node.marks.set(marks.NAME, node.name)
        if node.config.provisional or not routine.is_backing_off(node):
            definition.refresh(node, hook.deadline)
        if node.config.persist_dir:
            persist.restore(node, hook.deadline.within(hook.deadline.remaining / 5))
        node.pause.tidy()
        hook.start_worker()
        try:
            if node.paused or node.config.dry_run:
                isolation.tend_unchecked(node, hook.deadline)
            if node.paused:
                _show_in_slurm(hook, Observation(()), None)
            else:
                _check(hook)
            if not routine.is_backing_off(node):
                gap_queue.tend(node, hook.deadline)
        finally:
            node.export()
        if node.config.persist_dir:
            persist.snapshot(node, hook.deadline.within(10))


def _observe(hook: HookRun) -> Observation:
    node, seen = hook.node, hook.observe("deep", "activity")
    history.note_versions(node, seen.driver, seen.gpus)
    rack.note(node, seen.gpus)
    gpu_settings.remember(node, seen.gpus)
    # A fault is acted on without delay, and a worker runs these checks itself.
    if is_conclusive(hook.failures(seen)) or node.store.active_run():
        return seen
    if not node.config.dry_run:
        restore.start_again(node, hook.deadline.within(5))
    seen = seen.plus(rack.findings(node, seen.gpus, running.listed(node), hook.deadline, is_booting(node)))
    found = periodic.everything(node, seen, hook.deadline.within(hook.deadline.remaining * 3 / 4), is_booting(node))
    found = isolation.without_echoes(node, found) + gpudirect.findings(node, seen)
    return seen.plus([*found, *suspects.findings(node), *sweep.findings(node), *speeds.findings(node)])


def _check(hook: HookRun) -> None:
    """Check the node and act on the result. A healthy node calls Slurm only hourly, or when it has a test to start."""
    node, seen, jobs = hook.node, _observe(hook), running.listed(hook.node)
    may_ask = not routine.is_backing_off(node)
    due = may_ask and routine.hourly_is_due(node)
    unsettled = node.flagged or node.marks.get(marks.REFUSED) is not None or node.store.incident() is not None
    unsettled = unsettled or withholding.is_unfinished(node)
    in_order = may_ask and not having(Status.FAILURE, seen.findings) and not is_booting(node) and not unsettled
    suspect = in_order and suspects.test_is_due(node) and not jobs
    sweeping = in_order and sweep.wants_to_try(node)
    adopting = may_ask and routine.adoption_is_due(node)
    diag_owed = in_order and not jobs and node.marks.get(marks.DIAG_OWED) is not None
    ask_slurm = due or unsettled or suspect or sweeping or adopting or diag_owed
    state = record_and_drain(node, seen, hook.deadline, ask_slurm=ask_slurm)
    _tend_withheld_gpu(hook)
    records.catch_up(node)
    last_check.note(node, seen)
    warnings.show_to_jobs(node)
    preflight_flag.offer(node.name)
    if not node.config.dry_run:
        if ask_slurm and state is None:
            routine.note_call(node, answered=False)
        elif state or (may_ask and warnings.are_unpublished(node)):
            routine.note_call(node, answered=warnings.publish(node, state, hook.deadline))
    if state or node.config.dry_run or not ask_slurm:  # or else Slurm has just failed to answer
        _show_in_slurm(hook, seen, state)
    common_cause.catch_up(node, state)
    look_for_replacements(node, asked_slurm=state is not None)
    if state is None:
        return
    routine.note_state(node, state)
    definition.keep(node, state.definition)
    idle = nobody_else_at_work(state) and not state.busy and not state.drained
    try:
        with IncidentManager(node, hook.deadline) as manager:
            if manager.incident or recovery.wants_adopting(node, state):
                recovery.advance(node, manager, seen)
            elif suspect and idle:
                suspects.request_test(node)
            elif (
                sweeping
                and not manager.incident
                and not node.store.active_run()
                and (request := sweep.request_for(node, state))
            ):
                node.request(request, "the sweep")
            manager.expire_refusal()
    except (LockBusy, SlurmError) as error:
        node.log.write("warning", f"{error}; the next health check tries again")
    hook.start_worker()
    if due:
        _hourly(hook)
    if due or diag_owed:
        _diag(hook, seen, state, hourly=due)


def _tend_withheld_gpu(hook: HookRun) -> None:
    if hook.may_withhold:
        isolation.tend(hook.node, hook.deadline)
        isolation.go_on(hook.node)


def _show_in_slurm(hook: HookRun, seen: Observation, state: NodeState | None) -> None:
    node = hook.node
    wanted = extra_field.of_a_health_check(node, seen, hook.deadline) | clique.keys(node, seen.gpus) | shown.keys(node)
    if routine.is_backing_off(node) or not extra_field.is_due(node, wanted, state):
        return
    try:
        extra_field.write(node, wanted, hook.deadline, patience=hook.deadline.within(3))
        routine.note_call(node, answered=True)
    except LockBusy:
        pass  # the next health check tries again
    except SlurmError as error:
        node.log.write("warning", f"{error}; a later health check tries again")
        routine.note_call(node, answered=False)


def _hourly(hook: HookRun) -> None:
    node = hook.node
    routine.note_hourly(node)
    if running.listed(node):
        _forget_vanished_jobs(hook)


def _diag(hook: HookRun, seen: Observation, state: NodeState, *, hourly: bool) -> None:
    """Run the hourly diag of an idle node, or the diag that an Epilog had no time for."""
    node = hook.node
    if running.listed(node):
        return
    owed = node.marks.get(marks.DIAG_OWED) is not None
    node.marks.clear(marks.DIAG_OWED)
    hourly = hourly and not state.busy and bool(node.config.healthcheck.diag_level)
    in_service = nobody_else_at_work(state) and not state.drained and not node.store.active_run()
    if (hourly or owed) and in_service and hook.may_diag(seen):
        hook.diag(1, [gpu.gpu for gpu in seen.gpus], cuda=hourly, gives_way=True)


def _forget_vanished_jobs(hook: HookRun) -> None:
    """Forget the jobs that Slurm no longer lists on this node.

    A job whose Epilog never ran would otherwise keep its GPUs from ever being tested.
    """
    node, now = hook.node, time.time()
    try:
        node.store.forget_jobs(now, but=present.still_here(node, Slurm.for_node(node, hook.deadline)))
    except SlurmError as error:
        node.log.write("warning", str(error))
