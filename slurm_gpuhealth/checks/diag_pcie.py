"""Judge the errors of DCGM's pcie test: some come from the server's design, and are no fault.

DCGM expects one PCIe generation and width for each model, whatever server it is in. In these rules, `context` has the
NVML readings and the node's learned values. It is None for saved output, which is judged by its text alone.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from slurm_gpuhealth.checks import gpu_kinds, links
from slurm_gpuhealth.checks.registry import CheckContext
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import DiagReport, GpuReading

GENERATION, WIDTH = 45, 46
PEER_COPIES = (86, 87, 113, 114)  # 115 and 116 are over NVLink, which no IOMMU touches
PEER_COPIES_WORKED = "node peer_copies"  # a key of the node's learned values
_PAIR = r"GPU ([0-9]{1,9}) (was unsuccessfully written to by|unsuccessfully wrote data to) GPU ([0-9]{1,9})"
MAX_ERRORS = 32  # the most that DCGM 4 reports for one run
_ADVICE = 'turn off the IOMMU and ACS, or set dcgm.parameters = ["pcie.test_p2p_on=false"]'


def _reading(gpu: Gpu | None, context: CheckContext) -> GpuReading | None:
    return next((reading for reading in context.gpus if gpu and reading.gpu.uuid == gpu.uuid), None)


def link(finding: Finding, error_id: int, text: str, context: CheckContext | None) -> Finding:
    """Judge a PCIe link that is slower or narrower than DCGM expects."""
    measured = re.search(r"running at PCI link (?:generation|width) ([0-9]{1,2})", text)
    if context is None or not measured:
        return finding
    gpu, value = _reading(finding.gpu, context), int(measured[1])
    if gpu is None:
        summary = "DCGM reports a slow or narrow PCIe link, and NVML could not be read to confirm it"
        return finding._replace(status=Status.UNKNOWN, summary=summary, remedy=Remedy.NONE)
    by_design = finding._replace(status=Status.OK, remedy=Remedy.NONE)
    if error_id == WIDTH:
        if narrow := links.width_under_load(gpu, value, context):
            return narrow._replace(
                check=finding.check, evidence=finding.evidence, related=finding.related, tests=finding.tests
            )
        return by_design._replace(summary=f"its PCIe link is x{value}, as expected, though DCGM asks for more")
    # NVML's maximum generation is that of the GPU and its slot together.
    if gpu.pcie and gpu.pcie.max_generation and value >= gpu.pcie.max_generation:
        return by_design._replace(summary=f"its slot has PCIe generation {value}, though DCGM asks for more")
    return finding


def _failed_copies(report: DiagReport) -> set[tuple[int, int]]:
    """Return the failed peer-to-peer copies, as pairs of DCGM ids: (target, writer)."""
    found = (pair for error in report.errors for pair in re.findall(_PAIR, error.text))
    return {(int(a), int(b)) if verb.startswith("was") else (int(b), int(a)) for a, verb, b in found}


def some_copies_worked(report: DiagReport) -> bool:
    """Whether some peer-to-peer copies worked in a run in which others failed.

    DCGM lets every GPU write to one target after the other. A full list of errors ends in the middle of a target.
    """
    failed = _failed_copies(report)
    tested = {result.dcgm_id for result in report.results if result.test == "pcie"} - {None}
    writers = Counter(target for target, _ in failed)
    if len(report.errors) < MAX_ERRORS:
        return 0 < len(failed) < len(tested) * (len(tested) - 1)
    return sum(count < len(tested) - 1 for count in writers.values()) > 1


def _could_be_the_iommu(report: DiagReport, context: CheckContext | None) -> bool:
    if context is None:
        return True
    tested = [_reading(gpu, context) for _, gpu in report.gpus]
    only_cards = all(reading and not gpu_kinds.is_on_a_baseboard(reading) for reading in tested)
    return only_cards and PEER_COPIES_WORKED not in context.past.learned


def peer_copies(findings: Sequence[Finding], report: DiagReport, context: CheckContext | None) -> list[Finding]:
    """Judge all the failed peer-to-peer copies of a run together, because DCGM blames both ends of each.

    An IOMMU or ACS breaks them between all cards, from the node's first day. One bad GPU is in every pair that fails.
    DCGM 3 names no pairs and two GPUs are only one pair, so there the two causes look the same. DCGM also lists only
    16 failed copies, so where copies have never worked, faults in both of the first two cards look like the IOMMU too.
    """
    pairs = [set(pair) for pair in _failed_copies(report)]
    in_all = set.intersection(*pairs) if pairs else set()
    if len(in_all) == 1:
        (culprit,) = in_all
        gpu = dict(report.gpus).get(culprit, Gpu(culprit))
        return [findings[0]._replace(gpu=gpu, summary="peer-to-peer copies fail, and only with this GPU")]
    if pairs and not in_all and not some_copies_worked(report) and _could_be_the_iommu(report, context):
        summary = f"peer-to-peer copies over PCIe fail on all GPUs; {_ADVICE}"
        return [findings[0]._replace(status=Status.WARNING, summary=summary, gpu=None, remedy=Remedy.NONE)]
    summary = "peer-to-peer copies fail; check the IOMMU and ACS"
    return [finding._replace(summary=summary) for finding in {finding.gpu: finding for finding in findings}.values()]
