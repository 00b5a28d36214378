"""Rules for skipping a source. Each is checked just before its source, since a pause or a job can begin meanwhile."""

from __future__ import annotations

import os

from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.selftest.trial import Result, Trial, Verdict, skipped
from slurm_gpuhealth.sources import host

_WHEN_IDLE = "run it again when the node is idle"


def from_pause(trial: Trial) -> Result | None:
    """Skip during a pause or a repair. Opening a driver or a mount can make someone's reset or unmount fail."""
    if trial.node.paused:
        return skipped("the node is paused", "run it again after gpuhc unpause")
    if (run := trial.node.store.active_run()) and run.step.is_repair:
        return skipped("the node is being repaired", "run it again afterwards")
    return None


def from_gpus(trial: Trial) -> Result | None:
    return skipped("expect.gpus is 0", needed=False) if trial.config.expect.gpus == 0 else from_pause(trial)


def from_cuda(trial: Trial) -> Result | None:
    """Skip a source that does more than query the GPUs, unless it is safe to run and NVML has read them."""
    if why := from_gpus(trial):
        return why
    if not trial.node.path(".") and os.path.lexists(trial.config.state_dir):
        return skipped("state_dir cannot be used, so selftest cannot see a pause or a job", "run it as root")
    if trial.node.store.active_run():
        return skipped("the node is being tested", "run it again afterwards")
    if host.inside_a_job():
        return skipped("a job's cgroup may hide GPUs", "run it outside any job")
    if not trial.gpus or (trial.nvml and trial.nvml.problem):
        return skipped("NVML did not read the GPUs", "fix the nvml source first")
    return None


def from_diag(trial: Trial) -> Result | None:
    if why := from_cuda(trial):
        return why
    if not trial.has("dcgmi", Verdict.WORKED):
        return skipped("it needs dcgmi", "fix the dcgmi source first")
    if any(gpu.mig_enabled for gpu in trial.gpus):
        return skipped("dcgmi diag refuses a node with MIG on", needed=False)
    if jobs := [*trial.slurm_jobs, *(job.id for job in running.listed(trial.node))]:
        return skipped(f"job {jobs[0]} is on the node", _WHEN_IDLE)
    if busy := [gpu.gpu.label for gpu in trial.gpus if gpu.pids]:
        return skipped(f"a process is on {', '.join(busy)}", _WHEN_IDLE)
    if trial.has("slurm", Verdict.FAILED):
        return skipped("Slurm cannot say whether the node is idle", "fix the slurm source first")
    return None
