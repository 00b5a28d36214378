"""What a node's past incidents mean for its present one."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy
from slurm_gpuhealth.model.incidents import Incident

# NVIDIA's criteria for an RMA: a failed row remap, unrepairable memory, the SRAM threshold, and too many retired pages.
_RMA_CODES = {"remap", "unrepairable", "sram", "pages", "dcgm7", "dcgm8", "dcgm80", "dcgm118"}


def meets_rma_criteria(fault: Finding) -> bool:
    if fault.summary.endswith("waits for a reset"):
        return False  # the same code, and it too needs replacement once it has survived a reboot
    return fault.remedy is Remedy.REPLACE and not _RMA_CODES.isdisjoint((fault.tag, *fault.related))


def is_offence(incident: Incident) -> bool:
    """A hold, a test, a driver that was not loaded or an expectation that was not met is none of the hardware's."""
    return any(fault.basis is Basis.CONCLUSIVE and fault.tag not in ("driver", "adopted") for fault in incident.faults)


def is_replaced(incident: Incident, uuids: Collection[str | None]) -> bool:
    """`uuids` are those of the GPUs that the node has now."""
    return bool(incident.hardware and uuids) and not any(uuid in uuids for uuid in incident.hardware)


def standing(past: Iterable[Incident], uuids: Collection[str | None]) -> list[Incident]:
    """The offences of hardware that is still in the node."""
    return [incident for incident in past if is_offence(incident) and not is_replaced(incident, uuids)]


def is_repeat_offender(earlier: Iterable[float], now: float, settings: Recovery) -> bool:
    """Whether an offence that begins `now` is one too many, after those that began at the `earlier` times."""
    return 1 + sum(now - began <= settings.incident_window for began in earlier) >= settings.max_incidents


def is_on_probation(returns: Iterable[float], now: float, settings: Recovery) -> bool:
    return any(0 <= now - returned <= settings.probation for returned in returns)
