"""What counts as proof that a node is healthy."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.load import TESTS
from slurm_gpuhealth.model.readings import GpuReading

_FIRST_LEVEL = {"software": 1, "memory": 2, "pcie": 2, "memtest": 4, "pulse_test": 4}
_NOT_SUPPORTED = 3

# About twice what DCGM's guide gives for eight GPUs.
DIAG_TIMEOUTS = {1: 120, 2: 30 * 60, 3: 90 * 60, 4: 5 * 3600}


def required_tests(gpu: GpuReading, level: int, listed: Sequence[str] | None) -> list[str]:
    """The tests that must have run and passed on this GPU. A skip of any other is only reported."""
    if listed is None:
        # DCGM skips its memory test with ECC off. NVIDIA supports only level 1 on cards that have no ECC at all.
        has_ecc = gpu.errors.get("ecc_mode") != _NOT_SUPPORTED
        listed = [
            *(["memory"] if has_ecc and gpu.ecc_enabled is not False else []),
            *(["diagnostic"] if has_ecc else []),
        ]
    return [test for test in dict.fromkeys(["software", *listed]) if _FIRST_LEVEL.get(test, 3) <= level]


def load_tests_owed(faults: Collection[Finding]) -> list[str]:
    """A fault that showed under load is not shown to be gone by a test that missed it."""
    named = [name.partition(".")[0] for fault in faults for name in (fault.tag, *fault.related)]
    return [test for test in TESTS if test in named]


def showed_under_load(faults: Collection[Finding]) -> bool:
    return any(fault.tag in (*TESTS, "slow", "under-load") for fault in faults)


def beyond_the_gpus(finding: Finding, blamed: Collection[str]) -> Finding:
    """A host, site or DCGM check that cannot run keeps a node out only if that check had failed."""
    names = {finding.tag} if finding.check == "site" else {finding.check}
    if finding.status is Status.UNKNOWN and names.isdisjoint(blamed):
        return finding._replace(status=Status.WARNING)
    return finding


def under_requalification(finding: Finding) -> Finding:
    """A test that a drained GPU fails for heat, power or speed keeps it out, though in a hook it only warns."""
    if finding.status is Status.WARNING and finding.remedy is not Remedy.NONE:
        return finding._replace(status=Status.FAILURE)
    if finding.code == "busy":
        return finding._replace(status=Status.WARNING)  # as good as a skip
    return finding
