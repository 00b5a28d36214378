"""Attribute a fatal error of a PCIe port to the GPUs beneath that port."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from slurm_gpuhealth.checks.xid import ADDRESS
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu

ON_A_PORT = "aer_port"


def at_its_source(error: Finding) -> Finding:
    """Attribute the error to the device that had it, and not to the root port that reported it.

    A root port passes on the errors of all devices beneath it, and the kernel resets only the link of their source.
    """
    source = re.search(rf": AER: .* error (?:received:|message received from) ({ADDRESS})", error.evidence)
    if not source or source[1] == error.part:
        return error
    return error._replace(part=source[1], summary="fatal PCIe error")


def laid_to(gpu: Gpu, error: Finding) -> Finding:
    summary = "fatal PCIe error" + ("" if gpu.pci == error.part else f" on the port above it, {error.part}")
    return error._replace(status=Status.FAILURE, summary=summary, gpu=gpu, part="", remedy=Remedy.REBOOT, code="aer")


def placed(findings: Sequence[Finding], beneath: Callable[[str], Sequence[Gpu]]) -> Iterator[Finding]:
    """Replace each port's error with a failure of every GPU that `beneath(port)` gives.

    The log itself names those GPUs only if their driver cannot recover.
    """
    for finding in findings:
        gpus = beneath(finding.part) if finding.tag == ON_A_PORT else ()
        yield from [laid_to(gpu, finding) for gpu in gpus] or [finding]
