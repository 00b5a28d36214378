"""The Prolog: refuse a job on a node that has a fault.

Slurm holds a batch job after MaxBatchRequeue refused launches, in spite of nohold_on_prolog_fail. Each refusal drains
a node, so that takes several bad nodes in a row.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.model.incidents import Event, Phase
from slurm_gpuhealth.node.gaps import own_job
from slurm_gpuhealth.node.health.passive import Observation, cursor_name, known_gpus, observe_log
from slurm_gpuhealth.node.hook.run import HookRun
from slurm_gpuhealth.node.incident.refusal import refuses_jobs
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.node.runtime import marks, memos
from slurm_gpuhealth.policy.confirmation import is_conclusive

if TYPE_CHECKING:
    from slurm_gpuhealth.node.incident.manager import IncidentManager

# With fewer new log records than this, the Prolog leaves the cursor for the other hooks to store. Reading the records
# again is faster than syncing the cursor to disk.
_READ_AGAIN = 100


def run(hook: HookRun) -> None:
    node, job = hook.node, HookJob.from_environment()
    if job.is_transport:
        hook.start_worker()
        return
    if hook.may_withhold and _admits_beside_a_withheld_gpu(hook, job):
        return
    seen = Observation(())
    if job.has_gpus and not refuses_jobs(node):
        # A job is never refused because the driver is slow.
        seen = hook.with_site_checks("prolog", hook.observe(finds_hangs=False))
    is_brief = seen.cursor and not seen.findings and seen.cursor.seq - node.cursor().seq < _READ_AGAIN
    if not (is_brief and _has_nothing_to_store(hook, seen)):
        _decide(hook, job, seen._replace(cursor=None) if is_brief else seen)
    if job.has_gpus and not hook.refuses and not own_job.is_gap_test(node, job):
        _admit(hook, job, seen)


def _has_nothing_to_store(hook: HookRun, seen: Observation) -> bool:
    """Whether a clean reading changes nothing. The incident manager takes a tenth of a healthy Prolog to import."""
    node = hook.node
    is_plain = not node.config.dry_run and not node.flagged and not node.store.incident() and not refuses_jobs(node)
    return is_plain and not node.recall(memos.STANDING).get(seen.scope or "")


def _admits_beside_a_withheld_gpu(hook: HookRun, job: HookJob) -> bool:
    from slurm_gpuhealth.node.incident.drain import record_and_drain
    from slurm_gpuhealth.node.isolation import hooks as isolation

    node = hook.node
    job = isolation.with_its_gpus(node, job, hook.deadline.within(hook.deadline.remaining / 3))
    if isolation.is_placeholder(node, job):
        isolation.placeholder_starts(node, job, hook.deadline)
        return True
    if not isolation.admits(node, job):
        return False
    if job.has_gpus:
        seen = hook.with_site_checks("prolog", isolation.without_known_faults(node, hook.observe(finds_hangs=False)))
        hook.refuses = is_conclusive(seen.findings)
        record_and_drain(node, seen, hook.deadline, only_news=True)
        if hook.refuses or not isolation.admits(node, job):
            return False
        running.note(node, job, (seen.cursor or node.cursor()).seq)
    return True


def _decide(hook: HookRun, job: HookJob, seen: Observation) -> None:
    node = hook.node
    failed = bool(having(Status.FAILURE, seen.findings))
    # This first answer stands if time runs out below.
    hook.refuses = not node.config.dry_run and (is_conclusive(seen.findings) or refuses_jobs(node))

    stored = False

    def settle(manager: IncidentManager) -> None:
        nonlocal stored
        hook.refuses = refuses_jobs(node)
        if not hook.refuses and manager.incident and manager.incident.phase is Phase.OPEN:
            manager.read_slurm()  # only Slurm can say whether the job was placed before the drain
            hook.refuses = refuses_jobs(node)
        if hook.refuses and hook.is_run_by_slurmd and manager.incident:
            manager.note_refusal(job.id)
            stored = node.store.database.durable

    try:
        from slurm_gpuhealth.node.incident.drain import record_and_drain

        record_and_drain(node, seen, hook.deadline, patient=node.flagged, before_draining=settle)
    finally:
        if hook.refuses and hook.is_run_by_slurmd:
            if not stored:
                node.marks.set(marks.REFUSED)
            from slurm_gpuhealth.node.incident import late_report

            late_report.expect(node, job.id, hook.deadline.within(5))
    if failed and node.config.dry_run:
        node.commit(Event("dry-run", f"would refuse job {job.id}"))


def _admit(hook: HookRun, job: HookJob, seen: Observation) -> None:
    node = hook.node
    level = node.config.prolog.diag_level
    if level and hook.may_diag(seen):
        present = known_gpus(node)
        gpus = job.gpus(node, present)
        if level > 1:
            taken = {uuid for other in running.listed(node) if other.id != job.id for uuid in other.gpus}
            level = level if gpus and taken.isdisjoint(gpu.uuid for gpu in gpus) else 1
        if hook.diag(level, gpus or present) is Status.FAILURE or refuses_jobs(node):
            hook.refuses = True
            _decide(hook, job, Observation(()))
            if hook.refuses:
                return
    read = seen.cursor or (observe_log(node, hook.deadline.within(1)).cursor if node.paused else None)
    running.note(node, job, (read or node.cursor(cursor_name(node))).seq)
