"""Find what has the GPUs open. The driver refuses a reset while any process or the nvidia_drm module does."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.sources import procfs

DRM = "nvidia_drm"


class Holder(NamedTuple):
    pid: int
    name: str
    uid: int
    unit: str | None  # its systemd service, without ".service"

    @property
    def is_slurm(self) -> bool:
        """Whether this is slurmd or slurmstepd.

        With AutoDetect=nvml, slurmd keeps NVML open, and so can a slurmstepd where GPUs are accounted.
        """
        return self.uid == 0 and self.name in ("slurmd", "slurmstepd")

    def __str__(self) -> str:
        unit = f", {self.unit}.service" if self.unit and self.unit != self.name else ""
        return f"{self.name} (pid {self.pid}{unit})"


class DrmModule(NamedTuple):
    users: int
    parameters: list[str]  # as modprobe takes them


def holds_a_gpu(pid: int, dev: str) -> bool:
    """Whether the process has a GPU's device file open."""
    device = re.compile(rf"{re.escape(os.path.realpath(dev))}/nvidia[0-9]+( \(deleted\))?")
    return any(map(device.fullmatch, procfs.open_files(pid)))


def _plain(name: str) -> str:
    """Replace unusual characters in a name. Users choose their processes' names, which go into the node's reason."""
    return re.sub(r"[^A-Za-z0-9_.@+-]", "?", name)


def describe(pid: int) -> Holder:
    """Describe a process without reading its command line, which could hang on the driver."""
    unit = re.search(r":/system\.slice/(?:[^/\n]+\.slice/)*([^/\n]+)\.service", read_text(f"/proc/{pid}/cgroup") or "")
    owner = re.search(r"^Uid:\s+([0-9]+)", read_text(f"/proc/{pid}/status") or "", re.MULTILINE)
    name = _plain(read_text(f"/proc/{pid}/comm") or "?")
    return Holder(pid, name, int(owner[1]) if owner else -1, _plain(unit[1]) if unit else None)


def gpu_holders(dev: str) -> list[Holder]:
    return [describe(pid) for pid in procfs.pids() if holds_a_gpu(pid, dev)]


def drm_module(sysfs: str) -> DrmModule | None:
    """Return the state of the nvidia_drm module, or None if it is not loaded."""
    folder = f"{sysfs}/module/{DRM}"
    if (users := read_text(f"{folder}/refcnt")) is None:
        return None
    values = {name: read_text(f"{folder}/parameters/{name}") for name in ("modeset", "fbdev")}
    return DrmModule(int(users), [f"{name}={value}" for name, value in values.items() if value])
