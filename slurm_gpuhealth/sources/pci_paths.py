"""Read the ACS and IOMMU settings between each GPU and the network ports that share a PCIe switch with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache

from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.pci_paths import PciPath
from slurm_gpuhealth.sources import NETWORKS

_HYPERVISOR = "009F"  # the number of that x86 feature
_FIRST_CAPABILITY, _ACS, _ACS_CONTROL = 0x100, 0x000D, 6
_MOST_CAPABILITIES = 100  # a broken list may be a loop


def _is_bare_metal_x86(sysfs: str) -> bool:
    """Whether the settings can be judged. A virtual machine needs ACS and the IOMMU, and Grace needs its SMMU."""
    cpu = (read_text(f"{sysfs}/devices/system/cpu/modalias") or "").split(",")
    return cpu[0] == "cpu:type:x86" and _HYPERVISOR not in cpu


def _acs_control(bridge: str) -> int | None:
    """Return the bridge's ACS control word, 0 if it has no ACS, or None if it is unreadable, as for all but root."""
    try:
        with open(f"{bridge}/config", "rb", buffering=0) as file:
            at = _FIRST_CAPABILITY
            for _ in range(_MOST_CAPABILITIES):
                data = os.pread(file.fileno(), 8, at)
                if len(data) < 8:
                    return None
                header = int.from_bytes(data[:4], "little")
                if header & 0xFFFF == _ACS:
                    return int.from_bytes(data[_ACS_CONTROL:], "little")
                at = header >> 20 & 0xFFC
                if at < _FIRST_CAPABILITY or header == 0xFFFFFFFF:
                    break
    except OSError:
        return None
    return 0


def _bridges_above(device: str) -> list[str]:
    """Return the sysfs folders of the bridges above the device, from the root port down."""
    bridges: list[str] = []
    folder = os.path.dirname(os.path.realpath(device))
    while os.path.basename(folder).count(":") == 2:
        bridges.insert(0, folder)
        folder = os.path.dirname(folder)
    return bridges


def _card(sysfs: str, port: str) -> str:
    cards = (f"{sysfs}/{folder}/{port.partition('/')[0]}/device" for folder in NETWORKS)
    return next(filter(os.path.exists, cards), "/")


def read(sysfs: str, gpus: Sequence[Gpu], ports: Sequence[str]) -> list[PciPath]:
    """Return the paths from each GPU to its nearest ports.

    A GPU that shares no PCIe switch with a port is left out, since its traffic passes the CPU anyway.
    """
    if not ports or not _is_bare_metal_x86(sysfs):
        return []
    cards = {port: _card(sysfs, port) for port in ports}
    above = {port: set(_bridges_above(card)) for port, card in cards.items()}
    control, paths = cache(_acs_control), []
    for gpu in gpus:
        own = set(_bridges_above(f"{sysfs}/bus/pci/devices/{gpu.pci}"))
        nearest = max(len(own & bridges) for bridges in above.values())
        for port, bridges in above.items():
            if len(own & bridges) == nearest >= 2:  # a root port, and a switch's upstream port
                acs = {os.path.basename(bridge): control(bridge) for bridge in sorted(own ^ bridges)}
                paths.append(PciPath(port, acs, read_text(f"{cards[port]}/iommu_group/type") or ""))
    return paths
