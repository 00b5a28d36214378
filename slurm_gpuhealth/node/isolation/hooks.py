"""What the hooks do differently while a GPU is withheld, or could be."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.runs import Step as RunStep
from slurm_gpuhealth.node.health.passive import Observation, known_gpus
from slurm_gpuhealth.node.incident import withholding
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.isolation.withhold import free_gpu
from slurm_gpuhealth.node.jobs import present, running
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.node.runtime import tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import isolation
from slurm_gpuhealth.policy.isolation import End, Step
from slurm_gpuhealth.slurm import placeholders
from slurm_gpuhealth.slurm.client import ON_A_NODE, Slurm
from slurm_gpuhealth.slurm.jobs import Jobs
from slurm_gpuhealth.slurm.local_jobs import local_jobs


def is_placeholder(node: Node, job: HookJob) -> bool:
    current = withholding.load(node)
    return current is not None and job.id in current.placeholders and job.uid == os.geteuid()


def with_its_gpus(node: Node, job: HookJob, deadline: Deadline) -> HookJob:
    """A controller that has just started names no GPUs to the hooks until some node has registered, so ask it."""
    if job.has_gpus or not (current := withholding.load(node)) or not current.placeholders:
        return job
    indices = None
    with suppress(SlurmError):
        indices = placeholders.gpus_of(Slurm.for_node(node, deadline), job.id, node.name)
    return job._replace(indices=["unknown"] if indices is None else indices)


def _has_the_gpu(node: Node, job: HookJob, uuid: str) -> bool | None:
    """Return None if the job's GPUs cannot be told."""
    gpus = job.gpus(node, known_gpus(node)) if job.has_gpus else []
    return None if gpus is None else any(gpu.uuid == uuid for gpu in gpus)


def placeholder_starts(node: Node, job: HookJob, deadline: Deadline) -> None:
    if (current := withholding.load(node)) and _has_the_gpu(node, job, current.uuid):
        with suppress(LockBusy), IncidentManager(node, deadline):  # or else the time to start runs out
            withholding.save(node, isolation.gpu_taken(withholding.load(node) or current, job.id))


def admits(node: Node, job: HookJob) -> bool:
    """Whether the job may start although an incident is open, since it does not have the withheld GPU."""
    current, run = withholding.load(node), node.store.active_run()
    at_work = bool(run and run.step not in (RunStep.QUEUED, RunStep.PREPARE))
    if not current or not isolation.admits(current, node.store.incident(), node.boot_id, time.time(), at_work=at_work):
        return False
    return _has_the_gpu(node, job, current.uuid) is False


def without_known_faults(node: Node, seen: Observation) -> Observation:
    incident = node.store.incident()
    return seen._replace(findings=[f for f in seen.findings if not isolation.is_known(f, incident)])


def without_echoes(node: Node, findings: list[Finding]) -> list[Finding]:
    """Leave out DCGM's own reports of the withheld GPU's memory, which would count as a second fault."""
    current = withholding.load(node)
    return [f for f in findings if not (current and current.is_in_service and isolation.is_echo(f, current))]


def is_in_service(node: Node) -> bool:
    return (current := withholding.load(node)) is not None and current.is_in_service


def _end(manager: IncidentManager, why: End) -> None:
    manager.end_withholding(why)
    manager.sync_drain(manager.read_slurm())


def placeholder_ends(node: Node, job: HookJob, deadline: Deadline) -> None:
    """Drain the node before this Epilog ends, since Slurm then gives the GPU to the next job."""
    if (current := withholding.load(node)) and job.id == current.keeper:
        try:
            with IncidentManager(node, deadline) as manager:
                _end(manager, End.PLACEHOLDER_ENDED)
        except (LockBusy, SlurmError) as error:
            meanwhile = "until then the Prolog refuses any job that is given the withheld GPU"
            node.log.write("error", f"{error}; the next health check drains the node, and {meanwhile}")


def _tend(node: Node, manager: IncidentManager, ending: int | None) -> None:
    if not (current := withholding.load(node)) or not current.is_in_service:
        return
    jobs = running.listed(node)
    here = set(local_jobs(node.name)) - set(current.placeholders)
    # A stored job without a step may be an idle allocation, or one whose Epilog could not write the store.
    here |= {job.id for job in jobs} if here - {ending} else set(present.still_here(node, manager.slurm))
    withholding.save(node, isolation.counted(current, jobs, here, time.time()))
    if not here - {ending}:
        _end(manager, End.IDLE)
    elif ending is None and current.keeper:
        keeper = Jobs(manager.slurm).find(str(current.keeper))
        if not keeper or keeper.state not in ON_A_NODE:
            _end(manager, End.PLACEHOLDER_ENDED)


def tend(node: Node, deadline: Deadline, ending: int | None = None) -> None:
    """Count the GPU-hours saved, and drain a node that has fallen idle. An Epilog passes its job as `ending`."""
    try:
        if is_in_service(node):
            with IncidentManager(node, deadline) as manager:
                _tend(node, manager, ending)
    except (LockBusy, SlurmError) as error:
        node.log.write("warning", f"{error}; the next health check tries again")


def tend_unchecked(node: Node, deadline: Deadline) -> None:
    """For the health check of a dry run or a pause. No hook guards the GPU in a dry run, so the node drains again."""
    try:
        if withholding.is_unfinished(node):
            with IncidentManager(node, deadline) as manager:
                if node.config.dry_run:
                    manager.end_withholding(End.DRY_RUN)
                manager.sync_drain(manager.read_slurm())
                _tend(node, manager, None)
    except (LockBusy, SlurmError) as error:
        node.log.write("warning", f"{error}; the next health check tries again")


def go_on(node: Node) -> None:
    """Start the task if a GPU can now be withheld, or if the task has died halfway."""
    current = withholding.load(node)
    if (current and current.step in (Step.PLACING, Step.OPENING)) or (free_gpu(node) and local_jobs(node.name)):
        node.start_task(tasks.ISOLATE)
