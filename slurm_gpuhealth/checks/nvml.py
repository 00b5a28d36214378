"""Checks on a whole NVML reading: the probe, the driver, and the number of GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from slurm_gpuhealth.checks import links, memory  # noqa: F401 - importing them registers their checks
from slurm_gpuhealth.checks.gpu import is_pinned
from slurm_gpuhealth.checks.registry import CheckContext, run_checks
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import NvmlReading, Probe

_NOT_LOADED = 9
_LIBRARY_NOT_FOUND = 12
_UNUSABLE = {
    _NOT_LOADED: ("is not loaded", Basis.AFTER_BOOT),
    18: ("does not match its library", Basis.AFTER_BOOT),
    15: ("cannot start with a lost GPU", Basis.CONCLUSIVE),
    999: ("cannot start", Basis.CIRCUMSTANTIAL),
}


def found_no_gpu(finding: Finding) -> bool:
    """Whether the finding is one that a node without GPUs gets, unless it has `expect.gpus = 0`."""
    return finding.status is Status.UNKNOWN and finding.check in ("driver", "gpu_count")


def is_not_loaded(finding: Finding) -> bool:
    return f"nvml{_NOT_LOADED}" in finding.related


def identified(reading: NvmlReading, known: Sequence[Gpu]) -> NvmlReading:
    """Fill in the identity of each GPU that no longer reports it, from the node's known GPUs."""
    answering = {gpu.gpu.pci for gpu in reading.gpus}
    silent = {gpu.number: gpu for gpu in known if gpu.pci not in answering}
    gpus = (gpu if gpu.gpu.pci else gpu._replace(gpu=silent.get(gpu.gpu.number, gpu.gpu)) for gpu in reading.gpus)
    return reading._replace(gpus=tuple(gpus))


def judge(reading: NvmlReading, context: CheckContext, known: Sequence[Gpu], hung: bool) -> Iterator[Finding]:
    expected = context.expect.gpus or len(known)  # 0 where nothing says that the node has GPUs
    found = [finding for gpu in reading.gpus for finding in run_checks(gpu, context)]
    lost = any(finding.code == "lost" for finding in found)
    # The other GPUs lose their links to a GPU that has gone, and that is no fault of theirs.
    yield from (finding for finding in found if not lost or finding.check not in ("nvlink", "nvlink_errors"))
    if reading.driver and not is_pinned(reading.driver, context.expect.driver):
        summary = f"is {reading.driver}, not {' or '.join(context.expect.driver)}"
        yield Finding("driver_version", Status.FAILURE, summary, None, Remedy.RETEST, Basis.CIRCUMSTANTIAL, "driver")
    if reading.probe is Probe.MISSED and hung:
        summary = "NVML hung twice in a row"
        yield Finding("nvml", Status.FAILURE, summary, None, Remedy.REBOOT, Basis.CIRCUMSTANTIAL, "hang")
    elif reading.probe is not Probe.DONE:
        yield unknown("nvml", reading.problem)
    elif reading.init_error is not None:
        yield _driver(reading, expected, known)
    elif len(reading.gpus) < expected:
        yield _too_few(reading, expected, known)
    elif not reading.gpus:
        yield unknown("gpu_count", "no GPU was found; on a node without any, set expect.gpus = 0")


def _repair_for(known: Sequence[Gpu]) -> Remedy:
    """Return the repair for missing GPUs. A reboot cannot help a node that has never had one, even on its PCI bus."""
    return Remedy.REBOOT if known else Remedy.RETEST


def _driver(reading: NvmlReading, expected: int, known: Sequence[Gpu]) -> Finding:
    if expected and reading.init_error in _UNUSABLE:
        summary, basis = _UNUSABLE[reading.init_error]
        return Finding(
            "driver", Status.FAILURE, summary, None, _repair_for(known), basis, related=(f"nvml{reading.init_error}",)
        )
    if reading.init_error == _LIBRARY_NOT_FOUND:
        # Jobs may find the library where a hook, which has no environment, does not.
        fix = "set paths.nvidia_lib to its folder" if expected else "on a node without GPUs, set expect.gpus = 0"
        return unknown("driver", f"libnvidia-ml.so.1 was not found; {fix}")
    return unknown("driver", f"NVML did not start: {reading.problem}")


def _too_few(reading: NvmlReading, expected: int, known: Sequence[Gpu]) -> Finding:
    present = {gpu.gpu.pci for gpu in reading.gpus}
    missing = [gpu for gpu in known if gpu.pci not in present]
    summary = f"{len(reading.gpus)} of {expected} GPUs found"
    gpu = missing[0] if len(missing) == 1 else None
    return Finding(
        "gpu_count",
        Status.FAILURE,
        summary,
        gpu,
        _repair_for([*known, *(g.gpu for g in reading.gpus)]),
        Basis.CIRCUMSTANTIAL,
        "missing",
    )
