"""The host: its boot, and the GPUs on its PCI bus."""

from __future__ import annotations

import os
import re
import time

from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.model.gpus import Gpu, pci_address


def boot_id(path: str) -> str:
    return read_text(path) or ""


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def inside_a_job(pid: int | str = "self") -> bool:
    """Whether the process is in a job's cgroup, which may hide GPUs. Hooks run there with PrologFlags=RunInJob."""
    return bool(re.search(r"slurm[^\n]*/step_", read_text(f"/proc/{pid}/cgroup") or ""))


def is_beneath(sysfs: str, pci: str, port: str) -> bool:
    """Whether the device is the PCIe port or lies beneath it. Its real path in sysfs has each port above it."""
    return port.lower() in os.path.realpath(f"{sysfs}/bus/pci/devices/{pci}").split("/")


def is_display_card(sysfs: str, pci: str) -> bool:
    return (read_text(f"{sysfs}/bus/pci/devices/{pci}/class") or "").startswith("0x0300")


def has_amd_gpus(sysfs: str) -> bool:
    """Whether the amdgpu driver has an accelerator, or a card with RAS counters. A desktop's display has neither."""
    folder = f"{sysfs}/bus/pci/drivers/amdgpu"
    cards = [f"{folder}/{name}" for name in os.listdir(folder) if ":" in name] if os.path.isdir(folder) else []
    return any(
        (read_text(f"{card}/class") or "").startswith(("0x12", "0x0380")) or os.path.isdir(f"{card}/ras")
        for card in cards
    )


def gpus_on_bus(sysfs: str) -> tuple[Gpu, ...]:
    """Return NVIDIA's compute GPUs from sysfs, numbered in PCI order as NVML usually does. No driver is needed.

    Display cards are left out, since they may be on another driver, and so are GPUs passed to a guest.
    """
    devices = os.path.join(sysfs, "bus/pci/devices")
    try:
        names = sorted(os.listdir(devices))
    except OSError:
        return ()
    found = [
        name
        for name in names
        if read_text(f"{devices}/{name}/vendor") == "0x10de"
        and (read_text(f"{devices}/{name}/class") or "").startswith("0x0302")
        and "vfio" not in os.path.basename(os.path.realpath(f"{devices}/{name}/driver"))
        and not os.path.exists(f"{devices}/{name}/physfn")
    ]
    return tuple(Gpu(number, pci=pci_address(name)) for number, name in enumerate(found))
