"""What a node's past incidents mean for its present one.

An offence is an incident with a conclusive hardware fault. It belongs to the GPUs that it blames, by UUID, so a
replaced GPU or a cloud node's new machine starts with none.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import causes

# NVIDIA's criteria for an RMA: a failed row remap, unrepairable memory, the SRAM threshold, and too many retired pages.
_RMA_CODES = {"remap", "unrepairable", "sram", "pages", "dcgm7", "dcgm8", "dcgm80", "dcgm118"}


class History(NamedTuple):
    uuids: Collection[str | None] = ()  # the UUIDs of the GPUs that the node has now
    past: Sequence[Incident] = ()  # the incidents that closed within recovery.incident_window


def meets_rma_criteria(failure: Finding) -> bool:
    """Whether the failure meets NVIDIA's criteria for an RMA.

    Pass the failure as the check gave it: a pending remap has the same code, and its remedy may be escalated later.
    """
    return failure.remedy is Remedy.REPLACE and not _RMA_CODES.isdisjoint((failure.tag, *failure.related))


def _counts(fault: Finding) -> bool:
    is_of_the_hardware = fault.basis is Basis.CONCLUSIVE and fault.tag not in ("driver", "adopted")
    return is_of_the_hardware and not fault.seen_before and not fault.is_victim


def is_offence(incident: Incident) -> bool:
    """Whether the incident counts against the hardware.

    A hold, a test, an unloaded driver, an unmet expectation or a cause outside the node does not count.
    """
    return any(map(_counts, incident.faults))


def _is_of_the_same_gpu(one: Finding, other: Finding) -> bool:
    """Faults that name no GPU count together. A fault that was rebuilt from a reason has only its GPU's number."""
    if not one.gpu or not other.gpu:
        return one.gpu == other.gpu
    if one.gpu.uuid and other.gpu.uuid:
        return one.gpu.uuid == other.gpu.uuid
    return one.gpu.label == other.gpu.label


def _blamed(incident: Incident) -> list[Finding]:
    """Return the faults that count. Symptoms, such as other GPUs' requests for a reset, count only if alone."""
    counted = list(filter(_counts, incident.faults))
    return [fault for fault in counted if fault.tag not in causes.SYMPTOMS] or counted


def has_offended_too_often(incident: Incident, history: History, settings: Recovery) -> bool:
    """Whether a GPU that the incident blames has had too many offences."""
    past = standing(history.past, history.uuids)
    for fault in _blamed(incident) if standing([incident], history.uuids) else ():
        earlier = [other.opened for other in past if any(_is_of_the_same_gpu(fault, f) for f in _blamed(other))]
        if is_repeat_offender(earlier, incident.opened, settings):
            return True
    return False


def is_replaced(incident: Incident, uuids: Collection[str | None]) -> bool:
    """Whether all the GPUs that the incident blames have gone. `uuids` are those that the node has now."""
    return bool(incident.hardware and uuids) and not any(uuid in uuids for uuid in incident.hardware)


def has_a_new_gpu(incident: Incident, uuids: Collection[str | None]) -> bool:
    """Whether any GPU that the incident blames has gone."""
    return bool(uuids) and any(uuid not in uuids for uuid in incident.hardware)


def standing(past: Iterable[Incident], uuids: Collection[str | None]) -> list[Incident]:
    """Return the past offences whose hardware is still in the node."""
    return [incident for incident in past if is_offence(incident) and not is_replaced(incident, uuids)]


def is_repeat_offender(earlier: Iterable[float], now: float, settings: Recovery) -> bool:
    """Whether an offence that begins `now` is one too many, after those that began at the `earlier` times."""
    return 1 + sum(now - began <= settings.incident_window for began in earlier) >= settings.max_incidents


def is_on_probation(returns: Iterable[float], now: float, settings: Recovery) -> bool:
    return any(0 <= now - returned <= settings.probation for returned in returns)


def left_uncleared(incident: Incident) -> list[str]:
    """The faults, and the GPUs with a fault, that an override of this incident leaves as they are."""
    return sorted(
        {fault.key for fault in incident.faults} | {f.gpu.pci for f in incident.faults if f.gpu and f.gpu.pci}
    )


def recognised(failure: Finding, uncleared: Collection[str]) -> Finding:
    """Set `seen_before` on a failure that only repeats an overridden fault. A new log line is always a new event."""
    is_old = failure.key in uncleared or (failure.gpu and failure.gpu.pci in uncleared)
    return failure._replace(seen_before=True) if is_old and failure.seq is None else failure
