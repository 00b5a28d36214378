"""Turn the fields that `nvidia-smi -q` shows for one GPU into the reading that NVML gives on a node."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import Fabric, GpuReading, Pcie, Remap, Retired, Temperature

NOT_SUPPORTED, UNKNOWN_ERROR = 3, 999
# NVML's codes, by the words that nvidia-smi prints for them.
_ERRORS = {
    "gpu is lost": 15,
    "gpu requires reset": 16,
    "insufficient external power": 8,
    "interrupt request issue": 11,
    "driver not loaded": 9,
    "driver/library version mismatch": 18,
    "unknown error": UNKNOWN_ERROR,
    "err!": UNKNOWN_ERROR,
}
_ABSENT = re.compile(r"\[?(?:N/A|Not Supported|Insufficient Permission|Function Not Found|Requested functionality has)")
# Where a text does not show the GPU's own limits, heat is only a warning, from this temperature.
USUAL_MAXIMUM = 88
FABRIC_COMPLETED = 3

Parse = Callable[[str], Any]  # raises ValueError or KeyError


def error_code(text: str) -> int | None:
    text = text.lstrip("[").lower()
    return next((code for words, code in _ERRORS.items() if text.startswith(words)), None)


def is_absent(text: str) -> bool:
    return not text or bool(_ABSENT.match(text))


def snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def _number(text: str) -> int:
    found = re.fullmatch(r"(-?[0-9]{1,20})(?:\.[0-9]+)? ?[CWx]?", text)
    if not found:
        raise ValueError(text)
    return int(found[1])


def _one_of(**values: int) -> Parse:
    return lambda text: values[snake_case(text)]


def _device_id(text: str) -> int:
    return int(text, 16) >> 16


def _fabric_status(text: str) -> int:
    return 0 if text == "Success" else UNKNOWN_ERROR


def _configuration(text: str) -> int:
    """The value that the fabric's health mask has for it. 1 is correct."""
    causes = {"none": 1, "guid": 2, "chassis": 3, "partition": 4, "nvlink": 5, "f(irm)?w": 6, "location": 7, "state": 8}
    return next((code for words, code in causes.items() if re.search(words, text.lower())), 15)


_flag = _one_of(yes=True, no=False, enabled=True, disabled=False, active=True, not_active=False)
_mask_bits = _one_of(true=1, false=2, degraded=1, full=2)
_recovery = _one_of(
    none=0,
    reset=1,
    gpu_reset=1,
    reboot=2,
    node_reboot=2,
    drain_p2p=3,
    drain_and_reset=4,
    recover_imex_domain=5,
    bus_reset=6,
    system_reboot=7,
)


class Field(NamedTuple):
    name: str
    parse: Parse
    spellings: str  # "key" or "section/key" in snake case, of text and XML, and of old and new drivers
    query: str = ""  # NVML's query for it, if a GPU that fails that query is not healthy


def _slowdown(name: str) -> Field:
    return Field(name, _flag, f"{name} clocks_event_reason_{name} clocks_throttle_reason_{name}")


# These say nothing about health, and other programs use the same words.
_IDENTITY = (
    Field("name", str, "product_name"),
    Field("uuid", str, "gpu_uuid uuid", "uuid"),
    Field("serial", str, "serial_number serial"),
    Field("vbios", str, "vbios_version"),
    Field("device_id", _device_id, "pci/device_id pci_device_id", "pci"),
    Field("mig", _flag, "mig_mode/current current_mig"),
)
_SLOWDOWNS = {
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
UNCORRECTED = Field(
    "uncorrected",
    _number,
    "sram_uncorrectable sram_uncorrectable_parity sram_uncorrectable_sec_ded sram_uncorrectable_secded"
    " dram_uncorrectable double_bit/device_memory double_bit/total",
    "ecc",
)
_HEALTH = (
    UNCORRECTED,
    *map(_slowdown, _SLOWDOWNS),
    Field("persistence", _flag, "persistence_mode"),
    Field("needs_reset", _flag, "reset_required"),
    Field("drain_and_reset", _flag, "drain_and_reset_recommended"),
    Field("recovery_action", _recovery, "gpu_recovery_action"),
    Field("width", _number, "link_width/current current_link_width"),
    Field("max_width", _number, "link_width/max max_link_width"),
    Field("sram_exceeded", _flag, "sram_threshold_exceeded"),
    Field("channel_repair", _flag, "channel_repair_pending"),
    Field("tpc_repair", _flag, "tpc_repair_pending"),
    Field("unrepairable", _flag, "unrepairable_memory"),
    Field("single_bit_pages", _number, "single_bit_ecc multiple_single_bit_retirement/retired_count"),
    Field("double_bit_pages", _number, "double_bit_ecc double_bit_retirement/retired_count"),
    Field("page_pending", _flag, "pending_page_blacklist retired_pages/pending pending_retirement"),
    Field("page_blacklist", _flag, "pending_blacklist"),
    Field("remap", _number, "remapped_rows", "row_remap"),  # it has a value only if the query failed
    Field("remap_pending", _flag, "remapped_rows/pending remapped_row_pending", "row_remap"),
    Field("remap_failed", _flag, "remapping_failure_occurred remapped_row_failure", "row_remap"),
    Field("heat", _number, "gpu_current_temp gpu_temp temperature/gpu"),
    Field("max_heat", _number, "gpu_max_operating_temp gpu_temp_max_gpu_threshold"),
    Field("slow_heat", _number, "gpu_slowdown_temp gpu_temp_slow_threshold"),
    Field("margin", _number, "gpu_t_limit_temp gpu_current_t_limit_temp gpu_temp_tlimit"),
    Field("slow_margin", _number, "gpu_slowdown_t_limit_temp gpu_temp_slow_tlimit_threshold"),
    Field("memory_heat", _number, "memory_current_temp memory_temp"),
    Field("max_memory_heat", _number, "memory_max_operating_temp gpu_temp_max_mem_threshold"),
    Field("power_limit", _number, "gpu_power_readings/current_power_limit enforced_power_limit"),
    Field("fabric_state", _one_of(not_started=1, in_progress=2, completed=FABRIC_COMPLETED), "fabric/state"),
    Field("fabric_status", _fabric_status, "fabric/status"),
    Field("fabric_summary", str, "health/summary"),
    Field("bandwidth", _mask_bits, "health/bandwidth"),
    Field("route_recovery", _mask_bits, "route_recovery_in_progress"),
    Field("route_unhealthy", _mask_bits, "route_unhealthy"),
    Field("access_timeout", _mask_bits, "access_timeout_recovery"),
    Field("configuration", _configuration, "incorrect_configuration"),
    Field("partition", _mask_bits, "partition_assigned"),
)
_MASK_SHIFTS = {
    "bandwidth": 0,
    "route_recovery": 2,
    "route_unhealthy": 4,
    "access_timeout": 6,
    "configuration": 8,
    "partition": 12,
}
FIELDS = {spelling: field for field in (*_IDENTITY, *_HEALTH) for spelling in field.spellings.split()}
OF_HEALTH = frozenset(field.name for field in _HEALTH)


def _temperature(values: Mapping[str, Any]) -> Temperature | None:
    if "heat" not in values:
        return None
    names = ("heat", "max_heat", "slow_heat", "margin", "slow_margin", "memory_heat", "max_memory_heat")
    heat = Temperature(values["heat"], *map(values.get, names[1:]))
    has_a_limit = heat.maximum or heat.slowdown or heat.margin is not None
    return heat if has_a_limit else heat._replace(maximum=USUAL_MAXIMUM)


def _fabric(values: Mapping[str, Any]) -> Fabric | None:
    mask = sum(values.get(name, 0) << shift for name, shift in _MASK_SHIFTS.items())
    if not mask and "fabric_state" not in values:
        return None
    return Fabric(values.get("fabric_state", FABRIC_COMPLETED), values.get("fabric_status", 0), mask)


def _recovery_action(values: Mapping[str, Any]) -> int:
    before_r565 = 1 if values.get("needs_reset") else 4 if values.get("drain_and_reset") else 0
    return values.get("recovery_action") or before_r565


def reading(pci: str | None, values: Mapping[str, Any], errors: Mapping[str, int]) -> GpuReading:
    """Build the GPU's reading. A field that the text lacks is taken as healthy, or its check is skipped."""
    get = values.get
    page_pending = bool(get("page_pending") or get("page_blacklist"))
    return GpuReading(
        Gpu(uuid=get("uuid"), pci=pci, name=get("name"), serial=get("serial")),
        {**errors, "nvlink": NOT_SUPPORTED},
        uncorrected=get("uncorrected"),
        remap=Remap(0, 0, get("remap_pending", False), get("remap_failed", False)),
        mig_enabled=get("mig"),
        device_id=get("device_id"),
        vbios=get("vbios"),
        sram_exceeded=get("sram_exceeded"),
        retired=Retired(get("single_bit_pages", 0), get("double_bit_pages", 0), page_pending),
        repair_pending=get("channel_repair") or get("tpc_repair"),
        recovery_action=_recovery_action(values),
        clock_events=sum(bit for name, bit in _SLOWDOWNS.items() if get(name)),
        temperature=_temperature(values),
        persistence=get("persistence"),
        power_limit=get("power_limit"),
        pcie=Pcie(values["width"], get("max_width"), None) if get("width") else None,
        fabric=_fabric(values),
        unrepairable=get("unrepairable"),
    )
