"""What clears each fault, and what counts as proof that a node is healthy.

A fault owes the test that found it: the same diag test at that level or above, the same load test, or the same host
check. Only a person can clear a fault that no test of ours covers. A repair or a reboot clears nothing, and a skipped
test is not a pass.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Basis, ClearedBy, Finding, Remedy, Status
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.load import TESTS
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.model.runs import Request
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import offences, pairs

_FIRST_LEVEL = {"software": 1, "memory": 2, "pcie": 2, "memtest": 4, "pulse_test": 4}
USUAL_LEVEL = 3
_NOT_SUPPORTED = 3
HOST_CHECKS = ("mount", "disk", "service", "site", "imex", "cpus", "ram", "ethernet")
UNDER_LOAD = "under-load"

# About twice what DCGM's guide gives for eight GPUs.
DIAG_TIMEOUTS = {1: 120, 2: 30 * 60, 3: 90 * 60, 4: 5 * 3600}


class Proof(NamedTuple):
    """What a run has shown, besides the passive, host and site checks that every run passes."""

    gpus: int = 0  # that were tested
    level: int = 0  # of the diag
    diag_tests: Collection[str] = ()  # owed ones, which passed on every GPU
    load_tests: Collection[str] = ()
    mig: bool = False  # the CUDA memory test ran instead of a diag
    forced: bool = False  # a person chose the level, and gave --force
    has_no_gpus: bool = False  # by its config and by Slurm, it should have none


def is_beyond_our_tests(fault: Finding) -> bool:
    """Whether the fault is of the host's memory, a drive or an AMD GPU, which no test of ours covers."""
    return fault.tag in ("mce", "drive", "amdgpu")


def lasts_until_a_reboot(fault: Finding) -> bool:
    """Whether the kernel has logged, once, that it gave up a file system or a network card. No GPU test shows that.

    A fault that was rebuilt from a reason is not one: a node that lost its store reads this boot's whole log again.
    """
    is_lasting = fault.check == "kernel" and fault.tag in ("filesystem", "efa", "cxi")
    return is_lasting and fault.remedy.rank >= Remedy.REBOOT.rank


def owes_a_reboot(incident: Incident, boot_id: str) -> Finding | None:
    """Return a fault of this boot that only a reboot ends."""
    return next(filter(lasts_until_a_reboot, incident.faults), None) if incident.boot_id == boot_id else None


def with_what_clears_it(failure: Finding, *, gpus_in_doubt: bool = True) -> Finding:
    """Record on a failure what clears it. A failed host check clears itself, unless the GPUs need a test anyway."""
    if failure.cleared_by:
        return failure
    is_damage = failure.remedy is Remedy.REPLACE or failure.tag == "amdgpu"
    is_unseen = is_beyond_our_tests(failure) and is_damage and failure.basis is Basis.CONCLUSIVE
    if is_unseen or offences.meets_rma_criteria(failure):
        return failure._replace(cleared_by=ClearedBy.PERSON)
    blames_hardware = failure.gpu or failure.remedy.rank > Remedy.RETEST.rank  # as a site check's JSON can
    if failure.check in HOST_CHECKS and not gpus_in_doubt and not blames_hardware:
        return failure._replace(cleared_by=ClearedBy.CHECK)
    failure = failure._replace(cleared_by=ClearedBy.TESTS)
    if failure.tag == "cuda" and failure.gpu:
        return failure._replace(level=USUAL_LEVEL)  # the memory test under MIG found it
    if failure.tag == "diag" and not failure.level:
        # A reason, or a store of release 0.1, has only the test's name in the summary.
        tests = tuple(re.findall(r" in the (\w+) test", failure.summary))
        return failure._replace(level=max([USUAL_LEVEL, *(_FIRST_LEVEL.get(test, 0) for test in tests)]), tests=tests)
    return failure


def faults_of(incident: Incident | None) -> list[Finding]:
    """The incident's faults, each with what clears it. Release 0.1 did not store that."""
    return [with_what_clears_it(fault) for fault in incident.faults] if incident else []


def needs_gpu_tests(incident: Incident) -> bool:
    return (
        not incident.faults or incident.went_down or any(f.cleared_by is not ClearedBy.CHECK for f in incident.faults)
    )


def level_owed(faults: Collection[Finding]) -> int:
    return max((fault.level for fault in faults), default=0)


def level_to_run(
    incident: Incident | None,
    request: Request,
    settings: Recovery,
    uuids: Collection[str | None],
    *,
    on_probation: bool,
) -> int:
    """The diag level for this request: never less than a fault owes, unless a person forces that."""
    if request.force and request.level:
        return request.level
    owed = level_owed(faults_of(incident))
    if settings.diag_level == 0 and (request.precaution or not request.level):
        return owed  # a site without DCGM
    is_wary = incident and ((incident.faults and on_probation) or offences.has_a_new_gpu(incident, uuids))
    return max(owed, request.level or (4 if is_wary else settings.diag_level))


def diag_tests_owed(faults: Collection[Finding], level: int) -> list[str]:
    """The tests that found these faults at that level or below."""
    return list(dict.fromkeys(test for fault in faults if fault.level <= level for test in fault.tests))


def load_tests_owed(faults: Collection[Finding]) -> list[str]:
    """The load tests that found these faults. A pass of another test does not show that they are gone."""
    named = [name.partition(".")[0] for fault in faults for name in (fault.tag, *fault.related)]
    return [test for test in TESTS if test in named]


def showed_under_load(faults: Collection[Finding]) -> bool:
    return any(fault.tag in (*TESTS, "slow", UNDER_LOAD) for fault in faults)


def _not_covered(fault: Finding, proof: Proof) -> str | None:
    if fault.cleared_by is ClearedBy.PERSON:
        return "an administrator"
    if fault.gpu and not proof.gpus:
        return "a test of its GPU"
    if fault.level > proof.level and not proof.forced and not (proof.mig and fault.tag == "cuda"):
        return f"dcgmi diag -r {fault.level}"
    owed = [test for test in diag_tests_owed([fault], proof.level) if test not in proof.diag_tests]
    owed += [test for test in load_tests_owed([fault]) if test not in proof.load_tests]
    if owed:
        return f"the {owed[0]} test"
    return "a load test" if showed_under_load([fault]) and not proof.load_tests else None


def gap(incident: Incident, proof: Proof) -> str | None:
    """Why the proof does not cover the incident, or None if it covers every fault."""
    for fault in faults_of(incident):
        if missing := _not_covered(fault, proof):
            return f"its {fault.tag} fault is cleared only by {missing}"
    if pairs.owes_a_test(incident):
        return "it has not passed a pair test"
    if not proof.gpus and needs_gpu_tests(incident) and not proof.has_no_gpus:
        return "it has no GPU to test"
    return None


def required_tests(gpu: GpuReading, level: int, listed: Sequence[str] | None) -> list[str]:
    """The tests that must have run and passed on this GPU. A skip of any other is only reported."""
    if listed is None:
        # DCGM skips its memory test with ECC off. NVIDIA supports only level 1 on cards that have no ECC at all.
        has_ecc = gpu.errors.get("ecc_mode") != _NOT_SUPPORTED
        listed = [
            *(["memory"] if has_ecc and gpu.ecc_enabled is not False else []),
            *(["diagnostic"] if has_ecc else []),
        ]
    return [test for test in dict.fromkeys(["software", *listed]) if _FIRST_LEVEL.get(test, USUAL_LEVEL) <= level]


def beyond_the_gpus(finding: Finding, blamed: Collection[str]) -> Finding:
    """A host, site or DCGM check that cannot run keeps a node out only if that check had failed."""
    if finding.check == "config":  # the node does not know which checks it must pass
        return finding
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
