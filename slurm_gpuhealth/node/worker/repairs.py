"""The worker's repairs: choose one, and reset the GPUs, reboot through Slurm, or run the site's own."""

from __future__ import annotations

from contextlib import ExitStack

from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Remedy
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.model.runs import Outcome, Result, Step
from slurm_gpuhealth.node.health import passive, periodic
from slurm_gpuhealth.node.incident import common_cause, recovery, site_commands
from slurm_gpuhealth.node.put_back import gpu_settings, restore
from slurm_gpuhealth.node.runtime import memos, persist, release_gpus
from slurm_gpuhealth.node.worker.gpu_reset import Reset
from slurm_gpuhealth.node.worker.qualify import begin_testing, wait_for_diag_lock
from slurm_gpuhealth.node.worker.run import ActiveRun, RunEnded
from slurm_gpuhealth.policy import holds, incidents, outcomes, transitions
from slurm_gpuhealth.sources.probe import exclude_probes

_SETTINGS_WAIT = 5  # if the driver hangs, those of the last health check will do
_STEPS = {
    Remedy.RESET: (Step.RESET, "resetting the GPUs"),
    Remedy.REBOOT: (Step.REBOOT, "rebooting"),
    Remedy.SITE: (Step.SITE, "running recovery.repair_command"),
}


def _why_not(active: ActiveRun, repair: Remedy, incident: Incident, state: NodeState) -> str | None:
    node = active.node
    if not incidents.is_ours(incident, state):
        return "someone else drained the node"
    if repair in recovery.allowed_repairs(node):
        return None
    if repair in node.config.recovery.repairs:
        return "it would destroy the MIG layout, and no recovery.after_repair is set to restore it"
    return "recovery.repairs does not allow it"


def prepare(active: ActiveRun) -> None:
    node, request = active.node, active.run.request
    incident, state = active.wait_until_empty()
    # What DCGM remembers from before the repair must not fail the tests after it.
    known = passive.Observation((), gpus=[GpuReading(gpu, {}) for gpu in node.store.inventory()])
    remembered = [f for f in periodic.dcgm(node, known, Deadline.after(30)) if f.tag.startswith("xid")]
    with active.manager() as manager:
        if manager.record(passive.observe_log(node, Deadline.after(30)).plus(remembered)) and request.unattended:
            raise RunEnded(outcomes.NEW_FAULT)
        active.demand_no_hold(manager)
        recovery.look_for_dead_process(manager)
        incident = manager.open_or_new()
        if incident.boot_id != node.boot_id and incident.faults:
            incident = transitions.repaired(incident, Remedy.REBOOT)  # someone has rebooted it since the fault
            manager.update(incident)
    if problem := site_commands.after_repair_if_owed(node, active.repair_begun):
        active.ran_after_repair = True
        raise RunEnded(outcomes.unproven(problem))
    repair = request.repair if request.unattended else request.repair or incidents.repair_called_for(incident)
    if repair and (excuse := _why_not(active, repair, incident, state)):
        active.remark(f"the {repair} was skipped: {excuse}")
    elif repair:
        _begin(active, repair)
        return
    begin_testing(active, None)


def make_ready(active: ActiveRun, repair: Remedy) -> tuple[tuple[str, int], ...]:
    """Note the settings that the repair may lose, and run recovery.before_repair. Return the MIG layout."""
    node = active.node
    gpus = gpu_settings.read(node, _SETTINGS_WAIT)
    settings, answered = gpu_settings.remember(node, gpus), {gpu.gpu.pci for gpu in gpus if gpu.settings}
    if node.config.recovery.after_repair:
        # Record in the store and in the reason that after_repair must run, before before_repair stops anything.
        with active.manager() as manager:
            manager.update(transitions.after_repair_owed(manager.open_or_new(), owed=True))
        active.repair_begun = repair
        active.look()
    if problem := site_commands.run(node, "before_repair", repair):
        raise RunEnded(outcomes.unproven(problem))
    gpu_settings.owe(node, settings)
    if unread := [
        gpu.label for gpu in passive.known_gpus(node) if gpu.uuid not in settings and gpu.pci not in answered
    ]:
        active.remark(
            f"the settings of {', '.join(unread)} could not be read, so a power limit or the like may be lost"
        )
    return tuple((gpu.pci or "", len(gpu.mig_uuids)) for gpu in node.store.inventory() if gpu.mig_uuids)


def _begin(active: ActiveRun, repair: Remedy) -> None:
    if repair is not Remedy.RESET:
        common_cause.decide_now(active.node)
    layout = make_ready(active, repair)
    step, detail = _STEPS[repair]
    with active.manager() as manager:
        incident = manager.open_or_new()
        begun, undo = transitions.repair_begun(incident, repair, layout), (incident.tried, incident.failed)
        active.begin_with(manager, begun, step, detail, Event("repair", detail), undo=undo)


def _put_back(active: ActiveRun, repair: Remedy, problem: str | None) -> None:
    """Restore the GPUs' settings, and then run the site's command, so that the site has the last word."""
    active.store(undo=None, repaired=None if problem else repair)
    if not problem:
        gpu_settings.put_back(active.node)  # whatever is left is tried again before the tests
    active.ran_after_repair = True
    if complaint := site_commands.after_repair(active.node, repair):
        raise RunEnded(outcomes.unproven(complaint))


def _go_on(active: ActiveRun, repair: Remedy, problem: str | None) -> None:
    if problem and active.run.request.unattended:
        # Only a person can say that the tests alone shall decide.
        raise RunEnded(Outcome(Result.FAILED, f"the {repair} failed: {problem}"))
    if problem:
        active.remark(f"the {repair} failed: {problem}")
    begin_testing(active, None if problem else repair)


def _conclude(active: ActiveRun, repair: Remedy, problem: str | None = None) -> None:
    _put_back(active, repair, problem)
    _go_on(active, repair, problem)


def _reset_gpus(active: ActiveRun, gpu_reset: Reset) -> str | None:
    node = active.node
    with ExitStack() as held:
        lock = held.enter_context(wait_for_diag_lock(active))
        if excuse := _why_not(active, Remedy.RESET, *active.wait_until_empty()):
            return excuse
        held.enter_context(release_gpus.for_repair(node))
        held.enter_context(exclude_probes(node.path("probe.lock")))
        active.store(detail="resetting the GPUs")
        try:
            return gpu_reset.run(lock.fds)
        except ProgramError as error:
            return str(error)
        finally:
            restore.start_again(node, Deadline.after(restore.TIME), with_slurmd=False)


def reset(active: ActiveRun) -> None:
    """Reset the GPUs. slurmd starts last, since it looks for the MIG instances that recovery.after_repair makes."""
    if active.run.undo is None:  # the last worker died after the reset, and the site's services may be back
        _conclude(active, Remedy.RESET, None if active.run.repaired else "the worker died just after it")
        return
    with Reset(active.node) as gpu_reset:
        problem = _reset_gpus(active, gpu_reset)
        _put_back(active, Remedy.RESET, problem)
    _go_on(active, Remedy.RESET, problem)


def site_repair(active: ActiveRun) -> None:
    """Run recovery.repair_command, at most once, since it may take the node down and this worker with it."""
    node, problem = active.node, None
    if node.recall(memos.SITE_REPAIR) != active.run.id:
        active.wait_until_empty()
        node.remember(memos.SITE_REPAIR, active.run.id)
        persist.snapshot(node, Deadline.after(30))
        problem = site_commands.run(node, "repair_command", Remedy.SITE)
    _conclude(active, Remedy.SITE, problem)


def reboot(active: ActiveRun) -> None:
    """Reboot through Slurm. That ends this worker, and the first health check starts another at this step."""
    rebooted = active.run.boot_id != active.node.boot_id
    if not rebooted and not active.look()[1].rebooting:
        if excuse := _why_not(active, Remedy.REBOOT, *active.wait_until_empty()):
            _conclude(active, Remedy.REBOOT, excuse)
            return
        order_reboot(active)
    wait_for_reboot(active, rebooted=rebooted)
    _conclude(active, Remedy.REBOOT)


def order_reboot(active: ActiveRun) -> None:
    persist.snapshot(active.node, Deadline.after(30))
    active.with_slurm(lambda: _request_reboot(active))


def wait_for_reboot(active: ActiveRun, *, rebooted: bool) -> None:
    """Return once the node has rebooted and Slurm knows that. Before the reboot, this waits to be killed by it."""
    node = active.node
    for _ in active.waiting(Deadline.after(node.config.recovery.reboot_timeout)):
        state = active.look()[1]
        if rebooted and "INVALID_REG" in state.flags:
            with active.manager() as manager:
                recovery.place_holds(manager, [holds.INVALID_REG])
                raise RunEnded(outcomes.held(manager.open_or_new(), node.name))
        if not state.rebooting:
            if not rebooted:
                raise RunEnded(outcomes.unproven("the reboot was cancelled, or RebootProgram did not reboot the node"))
            return
    raise RunEnded(outcomes.unproven("the reboot did not finish within recovery.reboot_timeout"))


def _request_reboot(active: ActiveRun) -> None:
    with active.manager() as manager:
        state = manager.sync_drain(manager.read_slurm())
        if not state.rebooting:
            active.check_interruption()
            active.require_no_maintenance(manager.open_or_new(), state)
            manager.reboot(state)
