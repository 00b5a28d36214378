"""How one fault of an incident changes when it is seen again, repaired, or its GPU is replaced."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from slurm_gpuhealth.model.findings import ClearedBy, Finding, Remedy
from slurm_gpuhealth.model.incidents import Incident, UnderTest
from slurm_gpuhealth.policy import offences, pairs, proof

UNKILLABLE = "unkillable"
# Faults that have no GPU, and that new GPUs do not cure.
_NOT_OF_THE_GPUS = ("mce", "mlx5", "efa", "cxi", "drive", "filesystem", "amdgpu", "adopted", UNKILLABLE)


def is_of_the_gpus(fault: Finding) -> bool:
    is_elsewhere = fault.part or fault.tag in _NOT_OF_THE_GPUS or fault.check in proof.HOST_CHECKS
    return bool(fault.gpu) or not is_elsewhere


def brought_out_by(failure: Finding, tests: UnderTest) -> Finding:
    """A GPU fault that appears under a test, such as an XID, may show only there. So that test must pass again."""
    names_its_test = failure.tests or proof.showed_under_load([failure]) or failure.tag == pairs.CHECK
    if names_its_test or not is_of_the_gpus(failure):
        return failure
    related = tuple(dict.fromkeys([*failure.related, *tests.load_tests]))
    return failure._replace(level=max(failure.level, tests.level), related=related)


def as_symptom(failure: Finding, faults: Iterable[Finding]) -> Finding:
    """NVML hangs on a GPU that waits for a reset, as after an Xid 119. That is no reason to skip the reset."""
    if failure.tag == "hang" and any(fault.remedy is Remedy.RESET for fault in faults):
        return failure._replace(remedy=Remedy.RESET)
    return failure


def merged(known: Finding, failure: Finding, *, is_new_event: bool) -> Finding:
    """Join two sightings of one fault, so that it owes all that either owes.

    A fault that an administrator has accepted stays accepted until it happens again. Reading it again does not count.
    """
    is_of_a_new_gpu = bool(known.gpu and failure.gpu and failure.gpu.uuid and known.gpu.uuid != failure.gpu.uuid)
    is_graver = failure.remedy.rank > known.remedy.rank
    cleared_by = known.cleared_by
    if failure.cleared_by is ClearedBy.PERSON and (is_new_event or is_of_a_new_gpu or is_graver):
        cleared_by = ClearedBy.PERSON
    elif is_graver and cleared_by is ClearedBy.CHECK:
        cleared_by = failure.cleared_by
    return (failure if is_graver or is_of_a_new_gpu else known)._replace(
        seq=None,
        related=tuple(dict.fromkeys([*known.related, *failure.related])),
        level=max(known.level, failure.level),
        tests=tuple(dict.fromkeys([*known.tests, *failure.tests])),
        cleared_by=cleared_by,
        seen_before=known.seen_before and failure.seq is None,
        cause=known.cause,
        culprit=known.culprit,
    )


def owes_more_than_usual(fault: Finding) -> bool:
    return bool(
        fault.level
        or fault.cleared_by is ClearedBy.PERSON
        or proof.load_tests_owed([fault])
        or proof.showed_under_load([fault])
    )


def needing_tests(fault: Finding) -> Finding:
    return fault._replace(cleared_by=ClearedBy.TESTS) if fault.cleared_by is ClearedBy.CHECK else fault


def repaired(fault: Finding, repair: Remedy) -> Finding:
    """A fault that the repair should have cured needs only a test."""
    return fault._replace(remedy=Remedy.RETEST) if fault.remedy.rank <= repair.rank else fault


def escalated(fault: Finding, repair: Remedy | None) -> Finding:
    """A fault that has survived its repair needs the next one up."""
    if repair is None or fault.check == "driver" or not Remedy.RESET.rank <= fault.remedy.rank <= repair.rank:
        return fault
    return fault._replace(remedy=Remedy.REBOOT if repair is Remedy.RESET else Remedy.REPLACE)


def left_with_its_gpu(fault: Finding, incident: Incident, uuids: Collection[str | None]) -> bool:
    """Whether the fault is of a GPU that has been replaced, and the incident has not yet taken that in."""
    if fault.gpu and fault.gpu.uuid:
        needs_more_than_a_test = fault.remedy is not Remedy.RETEST or fault.cleared_by is ClearedBy.PERSON
        return bool(uuids) and fault.gpu.uuid not in uuids and (needs_more_than_a_test or not incident.replaced)
    return is_of_the_gpus(fault) and not incident.replaced and offences.is_replaced(incident, uuids)
