"""Restart a ruined job that has `--requeue=expedite`. Slurm holds such a job unless one of its Epilogs fails."""

from __future__ import annotations

from slurm_gpuhealth.checks import blame
from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.hook.run import HookRun
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.jobs import provoking
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs


def restart_if_ruined(hook: HookRun, job: Job) -> None:
    """Make the Epilog fail. The caller has just read the node's drain back, so Slurm keeps the reason."""
    node = hook.node
    events = [event for _, event in node.store.events_of_jobs(job.started)]
    if not any(other.id == job.id and blame.ruins(event, other) for event in events for other in event.jobs):
        return
    try:
        if not Jobs(Slurm.for_node(node, hook.deadline)).is_expedited(job.id):
            return
        if provoking.notice(node, job.id, job.restart, hook.deadline.within(hook.deadline.remaining / 2)):
            return
        with IncidentManager(node, hook.deadline) as manager:
            summary = f"job {job.id}: failed its Epilog on purpose, so that Slurm restarts it"
            manager.note_refusal(job.id, Event("job", summary))
            hook.refuses = manager.incident is not None
    except (SlurmError, LockBusy) as error:
        node.log.write("warning", f"job {job.id}: {error}; if it has --requeue=expedite, Slurm will hold it")
