"""Checks on a GPU's state: whether it answers, what the driver asks for, heat, power and settings."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from slurm_gpuhealth.checks.registry import CheckContext, check, circumstantial, failure, warning
from slurm_gpuhealth.checks.xid import RECOVERY_ACTIONS
from slurm_gpuhealth.model.findings import Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.readings import GpuReading

# NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND and ARGUMENT_VERSION_MISMATCH only skip a check.
_UNSUPPORTED = frozenset({3, 4, 13, 25})
_UNKNOWN = 999
_FAULTS = {
    15: ("fell off the bus", Remedy.REBOOT),
    16: ("the driver asks for a reset", Remedy.RESET),
    8: ("auxiliary power is not connected", Remedy.REPLACE),
    11: ("its interrupts do not work", Remedy.REBOOT),
}
# Without these queries a GPU cannot be called healthy. Any other query that fails skips its check.
_ESSENTIAL = ("handle", "uuid", "pci", "ecc", "row_remap")
_LIMIT_IF_NONE = 88  # degrees C, for a GPU that reports no temperature limit of its own


@check("gpu_lost", needs="gpu")
def answers(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    errors = {query: gpu.errors[query] for query in _ESSENTIAL if query in gpu.errors}
    if faults := [fault for code, fault in _FAULTS.items() if code in gpu.errors.values()]:
        yield failure(gpu, *faults[0], code="lost")
    elif _UNKNOWN in (errors.get("handle"), errors.get("uuid")):
        # A dead GPU often answers UNKNOWN instead of GPU_IS_LOST.
        yield failure(gpu, "does not answer NVML", Remedy.REBOOT, code="lost")
    elif _UNKNOWN in errors.values():
        yield circumstantial(gpu, "fails some NVML queries with an unknown error", Remedy.RESET, code="lost")
    elif failed := [f"{q} (error {c})" for q, c in errors.items() if c not in _UNSUPPORTED or q == "handle"]:
        yield unknown("", f"NVML could not read {', '.join(failed)}", gpu.gpu)


@check("recovery_action", needs="recovery_action")
def recovery_action(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    verdict = RECOVERY_ACTIONS.get(gpu.recovery_action or 0)
    if verdict is None:
        yield failure(gpu, f"the driver asks for recovery action {gpu.recovery_action}", Remedy.RESET, "recovery")
    elif verdict.status is not Status.OK:
        yield failure(gpu, verdict.summary, verdict.remedy, "recovery")._replace(status=verdict.status)


@check("slowdown", needs="clock_events")
def slowdown(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # Idleness, application clocks and the power cap are normal, and unknown bits are ignored.
    events = gpu.clock_events or 0
    if events & 0x80:
        yield circumstantial(gpu, "slowed by the external power brake", Remedy.RETEST)
    elif events & 0x40:
        yield circumstantial(gpu, "hardware thermal slowdown is active", Remedy.RETEST)
    elif events & 0x8:
        yield circumstantial(gpu, "hardware slowdown is active", Remedy.RETEST)
    elif events & 0x20:
        yield warning(gpu, "software thermal slowdown is active")


@check("temperature", needs="temperature")
def temperature(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if not (heat := gpu.temperature):
        return
    maximum, slowing = heat.maximum, heat.slowdown
    if heat.margin is not None:
        maximum = maximum or heat.now + heat.margin
        slowing = slowing or (None if heat.slowdown_margin is None else heat.now + heat.margin - heat.slowdown_margin)
    if not maximum and not slowing:
        slowing = _LIMIT_IF_NONE
    if slowing and heat.now >= slowing:
        yield circumstantial(gpu, f"{heat.now} C, and its limit is {slowing} C", Remedy.RETEST, "hot")
    elif maximum and heat.now >= maximum:
        yield warning(gpu, f"{heat.now} C, and it should stay below {maximum} C", "hot")
    elif heat.memory and heat.memory_maximum and heat.memory >= heat.memory_maximum:
        yield warning(gpu, f"its memory is at {heat.memory} C, and should stay below {heat.memory_maximum} C", "hot")


@check("power_limit", needs="power_limit")
def power_limit(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # Sites cap on purpose, so the card's default is no guide.
    wanted = context.expect.power_limit or max((other.power_limit or 0 for other in context.siblings(gpu)), default=0)
    if gpu.power_limit and gpu.power_limit < wanted - 1:
        yield warning(gpu, f"its power is limited to {gpu.power_limit:g} W, not {wanted:g} W")


@check("persistence", needs="persistence")
def persistence(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if not gpu.persistence:
        yield warning(gpu, "persistence mode is off")


@check("inforom", needs="inforom_ok")
def inforom(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if not gpu.inforom_ok:
        yield warning(gpu, "its InfoROM is corrupt")


def is_pinned(version: str, pins: tuple[str, ...]) -> bool:
    return not pins or any(fnmatchcase(version.lower(), pin.lower()) for pin in pins)


@check("vbios", needs="vbios")
def vbios(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if not is_pinned(gpu.vbios or "", context.expect.vbios):
        yield circumstantial(gpu, f"is {gpu.vbios}, not {' or '.join(context.expect.vbios)}", Remedy.RETEST)
