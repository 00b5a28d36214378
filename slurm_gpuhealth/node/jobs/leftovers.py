"""Find the processes that a job has left on its GPUs. Any user can leave one, so they never drain the node."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources.nvml import NvmlProbe

# Process names as /proc gives them, cut at 15 characters.
_MPS = "nvidia-cuda-mps"
_SERVICES = {"Xorg", "X", "nv-hostengine", "nvvs", "dcgm-exporter", "nvidia-imex"}
_TEARDOWN = 5
# From 26.05 a job's cgroup is named by the SLUID of its run, such as s8FXJR8V3ZAD00, and not job_ID.
_SLUID = r"/(s[0-9A-HJKMNP-TV-Z]{13})(?=/|$)"


def _name(pid: int) -> str | None:
    """Return the process's name, or None if the process has gone."""
    return read_text(f"/proc/{pid}/comm")


def _owner(pid: int) -> int | None:
    """Return the process's real uid.

    The file is read as bytes, because in text mode a crafted process name could forge a "Uid:" line.
    """
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        return next((int(line.split()[1]) for line in status if line.startswith(b"Uid:")), None)
    return None


def _is_leftover(pid: int, job: HookJob) -> bool:
    """Whether the process still exists, and is neither an MPS server nor a system service.

    A user can give a process any name, so a service's name does not count if the job's user owns the process. Only an
    MPS server legitimately runs as that user.
    """
    name = _name(pid)
    return name not in (None, _MPS) and (name not in _SERVICES or bool(job.uid and _owner(pid) == job.uid))


def _holders(gpus: Sequence[GpuReading], own: Sequence[Gpu], job: HookJob) -> dict[int, Gpu]:
    pids = {pid: gpu.gpu for gpu in gpus if gpu.gpu in own and not gpu.mig_enabled for pid in gpu.pids}
    return {pid: gpu for pid, gpu in pids.items() if _is_leftover(pid, job)}


def _belongs_to(pid: int, job: HookJob) -> bool:
    """Whether the job's user (never root) owns the process, and its cgroup and environment name no other job."""
    if not job.uid or _owner(pid) != job.uid:
        return False
    cgroups = read_text(f"/proc/{pid}/cgroup") or ""
    if not set(re.findall(_SLUID, cgroups, re.MULTILINE)) <= {os.environ.get("SLURM_JOB_SLUID")}:
        return False
    marks = f"{cgroups}\0{read_text(f'/proc/{pid}/environ')}"
    return {int(other) for other in re.findall(r"(?:/job_|\0SLURM_JOB_ID=)([0-9]{1,10})", marks)} <= {job.id}


def _kill(pid: int, job: HookJob) -> bool:
    with suppress(OSError):
        folder = os.open(f"/proc/{pid}", os.O_DIRECTORY)  # the fd refers to this process even if the pid is reused
        try:
            if _belongs_to(pid, job):
                signal.pidfd_send_signal(folder, signal.SIGKILL)
                return True
        finally:
            os.close(folder)
    return False


def find(node: Node, job: HookJob, gpus: Sequence[GpuReading], own: Sequence[Gpu], deadline: Deadline) -> list[Finding]:
    """Return a warning for each process left on `own`, and kill the process if `epilog.kill_leftovers` is set.

    `own` lists the job's GPUs that no other job shares.
    """
    holders, patience = _holders(gpus, own, job), deadline.within(min(_TEARDOWN, deadline.remaining / 4))
    while holders and not patience.expired:  # a process takes seconds to give up its GPU
        time.sleep(min(0.5, patience.remaining))
        again = NvmlProbe(node.config.paths.nvidia_lib, node.path("probe.lock"), deadline, "processes").result()
        holders = _holders(again.gpus, own, job)
    findings = []
    for pid, gpu in holders.items():
        name = _name(pid) or ""
        killed = node.config.epilog.kill_leftovers and not node.config.dry_run and _kill(pid, job)
        summary = (
            f"process {pid} was left by job {job.id}, and gpuhc killed it"
            if killed
            else f"process {pid} still uses it after job {job.id} ended"
        )
        findings.append(Finding("leftover", Status.WARNING, summary, gpu, evidence=name, code=f"leftover{pid}"))
    return findings
