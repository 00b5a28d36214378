"""The health watches of a simulated DCGM engine, for both of its clients."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from slurm_gpuhealth.sim.diag_json import bit_error_text, version_of
from slurm_gpuhealth.sim.hardware import Hardware, SimGpu
from slurm_gpuhealth.sim.machine import Machine

_NAMES = {"PCIe": 0x1, "NVLINK": 0x2, "Memory": 0x10, "SM": 0x20, "InfoROM": 0x40, "Thermal": 0x80, "Power": 0x100}
_NAMES |= {"Driver": 0x200, "NvSwitch NF": 0x400, "NvSwitch F": 0x800}
_LETTERS = {"p": 0x1, "n": 0x2, "m": 0x10, "i": 0x40, "t": 0x180, "d": 0x200, "a": 0xFFFFFFFF}
_FATAL_XIDS = (48, 64, 74, 79, 95, 119, 120, 140)


class Incident(NamedTuple):
    gpu: int | None  # None: it is about the whole node
    system: str
    failed: bool
    code: int
    text: str


def _fabric_incidents(n: int, gpu: SimGpu, hardware: Hardware) -> Iterator[Incident]:
    if hardware.old_driver:
        text = f"GPU {n}: Fabric State is NvmlTooOld (6). NVML version is too old to query Fabric Manager status."
        yield Incident(n, "NVLINK system", True, 123, text)
        return
    state, _, mask = gpu.fabric or (0, 0, 0)
    if state == 2:
        yield Incident(n, "NVLINK system", False, 123, f"GPU {n}: Fabric State is In Progress (2).")
    flags = {"Route Unhealthy": 4, "Bandwidth Degraded": 0, "Route Recovery": 2, "Access Timeout Recovery": 6}
    raised = [name for name, shift in flags.items() if mask >> shift & 3 == 1]
    if mask >> 8 & 15 > 1:
        raised.append("Incorrect Configuration")
    for name in raised:
        yield Incident(n, "NVLINK system", True, 33, f"Detected {mask} Fabric Health: {name} for GPU {n}")


def _nvlink_incidents(n: int, gpu: SimGpu, hardware: Hardware) -> Iterator[Incident]:
    if gpu.nvlink_errors:
        text = f"Detected 1 replay NvLink errors on GPU {n}'s NVLink (should be 0)"
        yield Incident(n, "NVLINK system", True, 71, text)
    if not all(gpu.nvlinks):
        yield Incident(n, "NVLINK system", True, 14, f"GPU {n}'s NvLink link 0 is currently down")
    if gpu.dcgm_sees_link_errors:
        yield Incident(n, "NVLINK system", True, 70, f"900.0 CRC NvLink errors found occuring per second on GPU {n}")
    if rate := bit_error_text(n, gpu, hardware.dcgm):
        yield Incident(n, "NVLINK system", True, 119, rate)
    if version_of(hardware.dcgm) >= (4, 6):
        yield from _fabric_incidents(n, gpu, hardware)


def incidents(hardware: Hardware) -> Iterator[Incident]:
    watched = hardware.dcgm.watches
    if watched & 0x2 and hardware.dcgm.imex_domain in ("DOWN", "DEGRADED"):
        text = f"IMEX domain status is {hardware.dcgm.imex_domain} (unhealthy)"
        yield Incident(None, "NVLINK system", True, 122, text)
    for n, gpu in hardware.by_dcgm_id().items():
        if watched & 0x10 and gpu.unrepairable and version_of(hardware.dcgm) >= (4, 6):
            yield Incident(n, "Memory system", True, 52, f"Found 1 faulty memory elements on GPU {n}")
        for code in dict.fromkeys(code for uuid, code in hardware.dcgm.xids if uuid == gpu.uuid):
            if code in _FATAL_XIDS or code in (31, 43):
                text = f"Detected XID {code} for GPU {n} Please consult the documentation for details of this XID."
                yield Incident(n, "Internal error", code in _FATAL_XIDS, 101, text)
        if (gpu.uuid, 64) in map(tuple, hardware.dcgm.xids):
            yield Incident(
                n, "Memory system", True, 80, f"GPU {n} had uncorrectable memory errors and row remapping failed."
            )
        if watched & 0x2:
            yield from _nvlink_incidents(n, gpu, hardware)
        if watched & 0x10 and gpu.uncorrected:
            yield Incident(n, "Memory system", True, 4, f"Detected 1 volatile double-bit ECC error(s) in GPU {n}.")
        if watched & 0x100 and gpu.clock_events & 0x4:
            yield Incident(n, "Power system", False, 12, f"Detected clocks event due to power violation in GPU {n}.")
        if watched & 0x1 and gpu.dcgm_sees_replays:
            yield Incident(n, "PCIe system", False, 3, f"Detected more than 8 PCIe replays per minute for GPU {n} : 99")


def set_watches(machine: Machine, mask: int) -> None:
    with machine.changing() as hardware:
        hardware.dcgm.watches = mask
        hardware.dcgm.times_set += 1


def _report(hardware: Hardware) -> dict[str, Any]:
    import textwrap

    found = list(incidents(hardware))

    def health(some: list[Incident]) -> str:
        return "Failure" if any(incident.failed for incident in some) else "Warning" if some else "Healthy"

    body: dict[str, Any] = {"Overall Health": {"value": health(found)}}
    for n in {incident.gpu for incident in found}:
        own, systems = [incident for incident in found if incident.gpu == n], {}
        for system in {incident.system for incident in own}:
            some = [incident for incident in own if incident.system == system]
            systems[system] = {"value": health(some), "overflow": textwrap.wrap(", ".join(i.text for i in some), 54)}
        group = body.setdefault("None" if n is None else "GPU", {"children": {}})
        group["children"][str(n or 0)] = {"value": health(own), "children": {"Errors": {"children": systems}}}
    return {"body": body, "header": ["Health Monitor Report"]}


def command(machine: Machine, args: Sequence[str]) -> tuple[str, int]:
    """`dcgmi health`, which exits 0 whatever the health."""
    watches = machine.hardware.dcgm.watches
    if args[0] == "-s":
        if len(set(args[1])) < len(args[1]) or not set(args[1]) <= _LETTERS.keys():
            return "", 254
        set_watches(machine, sum(_LETTERS[letter] for letter in args[1]))
        return "Health monitor systems set successfully.\n", 0
    if args[0] == "-f":
        body = {name: {"value": "On" if watches & bit else "Off"} for name, bit in _NAMES.items()}
        return f"Health monitor systems report\n{json.dumps({'body': body}, indent=1)}\n", 0
    if not watches:
        return "Error: Health watches not enabled. Please enable watches. \n", 253
    return json.dumps(_report(machine.hardware), indent=1) + "\n", 0
