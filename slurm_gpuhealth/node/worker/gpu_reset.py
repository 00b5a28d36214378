"""Release the GPUs from what holds them open, and reset them.

The driver refuses a reset while anything has a GPU open. So the units of `recovery.stop_services` are stopped, then
nvidia_drm is unloaded, and slurmd is stopped if only Slurm still holds the GPUs. With AutoDetect=nvml, slurmd holds
them on Slurm 23.02 to 25.05. slurmd is stopped only through systemd. Slurm may mark the node DOWN meanwhile; the drain
stays, and the RESUME clears both.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import LockBusy
from slurm_gpuhealth.files import Lock, read_text
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.put_back import drm, restore, services
from slurm_gpuhealth.node.runtime import processes
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.slurm.slurmd import slurmd_pids
from slurm_gpuhealth.sources import holders, host
from slurm_gpuhealth.sources.holders import Holder
from slurm_gpuhealth.sources.host_checks import run_trusted
from slurm_gpuhealth.sources.probe import driver_env

_RESET_TIME = 300
_LET_GO_TIME = 10  # for a process that is ending, or a monitor's single query
_MOST_NAMED = 5


def slurmd_units(node: Node) -> list[str]:
    """The units that run slurmd, if systemd runs it."""
    units = [holders.describe(pid).unit for pid in slurmd_pids()]
    return services.affected(node, [unit for unit in units if unit and services.is_slurmd(unit)] or ["slurmd"])


def present_holders(node: Node) -> dict[Holder, bool]:
    """For `doctor`: the processes that would still hold the GPUs on an empty node, and whether a reset stops each."""
    found = [holder for holder in holders.gpu_holders(node.config.paths.dev) if not _ends_by_itself(holder)]
    if not found:
        return {}
    slurmd = slurmd_units(node)
    units = [*services.affected(node, node.config.recovery.stop_services), *slurmd]
    pids = services.main_pids(node, units)
    return {h: h.unit in units or h.pid in pids or (h.is_slurm and bool(slurmd)) for h in found}


def _ends_by_itself(holder: Holder) -> bool:
    """Whether the holder is gone by the time of a reset, as a job's process or one of gpuhc's own is."""
    environment = read_text(f"/proc/{holder.pid}/environ") or ""
    return host.inside_a_job(holder.pid) or "\0SLURM_JOB_ID=" in f"\0{environment}" or processes.is_ours(holder.pid)


class Reset:
    """Inside `with Reset(node) as reset:`, services may be stopped. They are started again when the block ends."""

    def __init__(self, node: Node) -> None:
        self._node, self._lock, self._guarded = node, Lock(None), False

    def __enter__(self) -> Reset:
        with suppress(LockBusy):
            self._lock = self._node.lock(restore.LOCK, Deadline.after(_RESET_TIME))
        return self

    def __exit__(self, *exc: object) -> None:
        with self._lock:
            restore.start_again(self._node, Deadline.after(restore.TIME))

    def _guard(self) -> None:
        if not self._guarded:
            restore.start_guard(self._node)
            self._guarded = True

    def _stop(self, units: Sequence[str]) -> None:
        if units:
            self._guard()
            services.stop(self._node, units, self._lock.fds)

    def _wait_for_holders(self, *, but_slurm: bool) -> list[Holder]:
        deadline = Deadline.after(_LET_GO_TIME)
        while True:
            found = holders.gpu_holders(self._node.config.paths.dev)
            if all(but_slurm and holder.is_slurm for holder in found) or deadline.expired:
                return found
            time.sleep(0.25)

    def _release(self) -> None:
        node = self._node
        self._stop(services.affected(node, node.config.recovery.stop_services))
        if drm.can_unload(node):
            self._guard()
            drm.unload(node, self._lock.fds)
        found = self._wait_for_holders(but_slurm=True)
        # slurmd goes last, and only if that can help. Over a GPU that stays hung it may not start again.
        if found and all(holder.is_slurm for holder in found) and not holders.drm_module(node.config.paths.sysfs):
            self._stop(slurmd_units(node))
            self._wait_for_holders(but_slurm=False)

    def _who_holds_them(self) -> str:
        paths = self._node.config.paths
        found = sorted(holders.gpu_holders(paths.dev), key=lambda holder: holder.is_slurm)
        names = [str(holder) for holder in found[:_MOST_NAMED]]
        if len(found) > _MOST_NAMED:
            names.append(f"{len(found) - _MOST_NAMED} more processes")
        if holders.drm_module(paths.sysfs):
            names.append(f"the {holders.DRM} module")
        return ", ".join(names)

    def run(self, lock_fds: Sequence[int]) -> str | None:
        """Reset all GPUs, since before Ampere NVLink peers go together. Return what went wrong, if anything did."""
        paths = self._node.config.paths
        argv = [process.find_program("nvidia-smi", paths.nvidia_smi), "--gpu-reset"]
        self._release()
        problem = run_trusted(argv, driver_env(paths.nvidia_lib), _RESET_TIME, (*lock_fds, *self._lock.fds))
        if problem and (names := self._who_holds_them()):
            return f"the GPUs are held by {names}: {problem}"
        return problem
