"""The Epilog: drain a node that a job has left with a fault. No new job starts while it runs."""

from __future__ import annotations

import os
import time

from slurm_gpuhealth.node.gaps import own_job
from slurm_gpuhealth.node.health import diag_timing
from slurm_gpuhealth.node.health.passive import cursor_name, known_gpus
from slurm_gpuhealth.node.hook.run import HookRun
from slurm_gpuhealth.node.incident.drain import record_and_drain
from slurm_gpuhealth.node.jobs import records, running
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.node.runtime import marks

_PASS_IS_FRESH = 600  # after a job that succeeded, GPUs that passed the diag within this time are not tested again


def run(hook: HookRun) -> None:
    node, job = hook.node, HookJob.from_environment()
    if node.marks.get(marks.UNREPORTED):
        from slurm_gpuhealth.node.incident import late_report

        late_report.job_ends(node, job.id, hook.deadline.within(5))
    if hook.may_withhold:
        from slurm_gpuhealth.node.isolation import hooks as isolation

        if isolation.is_placeholder(node, job):
            isolation.placeholder_ends(node, job, hook.deadline)
            return
        isolation.tend(node, hook.deadline.within(hook.deadline.remaining / 2), job.id)
    if not job.has_gpus:
        return
    _check(hook, job)
    if hook.may_withhold:  # this job may have left the fault, or have been the last on its GPU
        from slurm_gpuhealth.node.isolation.hooks import go_on

        go_on(node)


def _check(hook: HookRun, job: HookJob) -> None:
    node = hook.node
    if is_gap_test := own_job.is_gap_test(node, job):
        own_job.clear_away(node, job, hook.deadline.within(hook.deadline.remaining * 2 / 3))
    jobs, looked = running.listed(node), False
    try:
        seen = hook.observe("processes")
        gpus = job.gpus(node, known_gpus(node))
        others = [other for other in running.listed(node) if other.id != job.id]
        if any(gpu.pids for gpu in seen.gpus) and not hook.failures(seen):
            from slurm_gpuhealth.node.jobs import leftovers

            alone = [gpu for gpu in gpus or () if not any(gpu.uuid in other.gpus for other in others)]
            seen = seen.plus(
                leftovers.find(node, job, seen.gpus, alone, hook.deadline.within(hook.deadline.remaining / 2))
            )
        logged = [finding.seq for finding in seen.findings if finding.seq is not None]
        state = record_and_drain(node, hook.with_site_checks("epilog", seen), hook.deadline, patient=bool(logged))
        looked = (
            not node.paused
            and not any(finding.check in ("kernel_log", "nvml") for finding in seen.findings)
            and (not logged or max(logged) <= node.cursor(cursor_name(node)).seq)
        )
    finally:
        # End the job's record last, so that the XIDs found above are attributed to this job.
        own = next((other for other in jobs if other.id == job.id), None)
        if own:
            records.end(node, own, os.environ, looked=looked)
    if own and state and state.drained and not job.succeeded and hook.is_run_by_slurmd:
        from slurm_gpuhealth.node.hook.expedite import restart_if_ruined

        restart_if_ruined(hook, own)
    level = node.config.epilog.diag_level
    if not level or is_gap_test or not hook.may_diag(seen) or running.listed(node):
        return
    if not gpus:
        gpus, level = [gpu.gpu for gpu in seen.gpus], 1
    fresh = node.store.passed_since(time.time() - _PASS_IS_FRESH, level)
    if job.succeeded and fresh.issuperset(gpu.uuid for gpu in gpus):
        return
    if level > 1 or diag_timing.fits_the_epilog(node):  # a site that asks for level 2 has chosen to wait for it
        hook.diag(level, gpus, gives_way=True)
    else:
        node.marks.set(marks.DIAG_OWED)
