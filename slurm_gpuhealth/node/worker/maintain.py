"""The worker's steps for `gpuhc maintain`: hold the node, run the command, reboot, and end the hold.

The run then goes on as any requalification does. It uses the usual step names, which release 0.1 can read. The hooks
keep off the GPUs during `site-repair`, in which the command runs, and during `reboot`.

The hold in Slurm says that the command has begun before it does, and ends only after the command has succeeded and any
reboot is over. So a node that is killed at any step, or loses its store, stays out and does not run the command again.
"""

from __future__ import annotations

import time

from slurm_gpuhealth.files import is_locked
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Remedy
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.runs import Step
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.put_back import gpu_settings
from slurm_gpuhealth.node.runtime import changes, tasks
from slurm_gpuhealth.node.worker import repairs
from slurm_gpuhealth.node.worker.run import ActiveRun, RunEnded
from slurm_gpuhealth.policy import holds, maintenance, outcomes, transitions
from slurm_gpuhealth.policy import maintenance_reports as reports
from slurm_gpuhealth.policy.maintenance import Progress, Record

_RUNNING = "running the command"


def _as_repair(record: Record) -> Remedy:
    """Return the repair that the site's commands are told of. Reloading a driver loses what a reset loses."""
    return Remedy.REBOOT if record.change.reboot else Remedy.RESET


def _without_hold(incident: Incident, record: Record) -> Incident:
    return transitions.released(incident, [hold for hold in holds.of(incident) if reports.is_replaced(hold, record)])


def _show(manager: IncidentManager, record: Record) -> None:
    """Make the hold say how far the change is."""
    hold = holds.by_admin(maintenance.hold_text(record))
    if hold not in holds.of(manager.incident):
        manager.update(transitions.change_shown(_without_hold(manager.open_or_new(), record), hold, time.time()))


def _claim(active: ActiveRun, record: Record) -> None:
    with active.manager() as manager:
        state = manager.read_slurm()
        if outcome := reports.why_skip(record, manager.incident, state):
            raise RunEnded(outcome)
        _show(manager, record)
        manager.update(transitions.claimed(manager.open_or_new(), active.run.request))
        manager.sync_drain(state)
        active.begin(Step.PREPARE, "drained")


def _demand_empty_and_ours(active: ActiveRun, record: Record) -> None:
    if outcome := reports.why_skip(record, *active.wait_until_empty()):
        raise RunEnded(outcome)


def _wait_for_command(active: ActiveRun) -> None:
    """Nothing interrupts this wait, since firmware that is half written can ruin a GPU."""
    while is_locked(active.node.path(f"{tasks.MAINTAIN.lock}.lock")):
        time.sleep(0.2)


def _run_command(active: ActiveRun, record: Record) -> None:
    node = active.node
    _demand_empty_and_ours(active, record)
    if active.run.step is not Step.SITE:
        layout = repairs.make_ready(active, _as_repair(record))
        with active.manager() as manager:
            active.begin_with(manager, transitions.change_begun(manager.open_or_new(), layout), Step.SITE, _RUNNING)
    with active.manager() as manager:
        _show(manager, record._replace(progress=Progress.BEGUN))
    _demand_empty_and_ours(active, record)  # this also writes the reason, which a node without its store goes by
    active.store(detail=_RUNNING)
    node.start_task(tasks.MAINTAIN, patience=Deadline.after(5))
    _wait_for_command(active)
    if changes.of_run(node, active.run.id) == record:
        raise RunEnded(outcomes.unproven("its command could not be started; read the node's gpuhc log"))


def _reboot(active: ActiveRun, record: Record) -> None:
    rebooted = not maintenance.owes_reboot(record, active.node.boot_id)
    if not rebooted and not active.look()[1].rebooting:
        _demand_empty_and_ours(active, record)
        active.begin(Step.REBOOT, "rebooting", Event("maintain", f"maintenance {record.change.id}: rebooting"))
        repairs.order_reboot(active)
    repairs.wait_for_reboot(active, rebooted=rebooted)


def _end_hold(active: ActiveRun, record: Record) -> None:
    active.check_interruption()
    gpu_settings.put_back(active.node)  # whatever is left is tried again before the tests
    active.repair_begun = _as_repair(record)  # so recovery.after_repair runs, even if another hold stops the tests
    with active.manager() as manager:
        incident = _without_hold(manager.open_or_new(), record)
        active.begin_with(manager, incident, Step.PREPARE, "starting the tests")
        changes.store(active.node, record._replace(progress=Progress.DONE), "its hold has ended")


def take_step(active: ActiveRun) -> bool:
    """Take the change one step on. Return False if the run has no change, or only its tests are left."""
    if not changes.of_run(active.node, active.run.id):
        return False
    _wait_for_command(active)  # an earlier worker may have started it
    record = changes.of_run(active.node, active.run.id)
    if not record or record.progress is Progress.DONE:
        return False
    if record.progress in (Progress.BEGUN, Progress.FAILED):
        raise RunEnded(reports.command_went_wrong(record, active.node.name))
    if active.run.step is Step.QUEUED:
        active.with_slurm(lambda: _claim(active, record))
    elif record.progress.is_waiting:
        _run_command(active, record)
    else:
        if record.change.reboot:
            with active.manager() as manager:
                _show(manager, record)
            _reboot(active, record)
        _end_hold(active, record)
    return True


def settle_hold(active: ActiveRun) -> None:
    """As a run ends, leave the hold that its change calls for. A node that was never changed needs none."""
    record = changes.of_run(active.node, active.run.id)
    if not record or record.progress is Progress.DONE:
        return
    with active.manager() as manager:
        if not any(maintenance.is_hold_of(hold.text, record.change) for hold in holds.of(manager.incident)):
            return
        if record.progress is Progress.WAITING:
            manager.update(_without_hold(manager.open_or_new(), record))
        else:
            _show(manager, record)
