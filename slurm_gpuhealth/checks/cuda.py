"""Judge the result of starting CUDA."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import CudaReading

CHECK = "cuda"
_BUSY = {2, 46}  # out of memory; held by another process
_UNCORRECTABLE = 214
FABRIC_NOT_READY = 802
_CAUSES = {
    FABRIC_NOT_READY: ("the NVLink fabric is not ready", Remedy.RETEST),
    803: ("the driver does not match its library", Remedy.REBOOT),
    804: ("the driver does not match its library", Remedy.REBOOT),
}


def judge(reading: CudaReading, devices: int, gpu: Gpu | None = None) -> Iterator[Finding]:
    """Yield the findings of a CUDA test.

    If `gpu` is given, its memory test was required, so a missing libcuda is unknown and not just a skipped test.
    """

    def failure(summary: str, remedy: Remedy, basis: Basis = Basis.AFTER_BOOT) -> Finding:
        return Finding(CHECK, Status.FAILURE, summary, gpu, remedy, basis)

    if reading.problem:
        yield unknown(CHECK, reading.problem, gpu)
    elif reading.no_library:
        missing = unknown(CHECK, "libcuda.so.1 was not found; set paths.nvidia_lib to its folder", gpu)
        yield (
            missing
            if gpu
            else Finding(CHECK, Status.OK, f"the CUDA test was skipped: {missing.summary}", code="skipped")
        )
    elif reading.error in _BUSY:
        yield unknown(CHECK, "the CUDA test could not run: another process holds the GPU or its memory", gpu)
    elif reading.error == _UNCORRECTABLE:
        yield failure("uncorrectable memory error in the CUDA test", Remedy.RESET, Basis.CONCLUSIVE)
    elif reading.error:
        cause, remedy = _CAUSES.get(reading.error, (f"{reading.call} gives error {reading.error}", Remedy.RESET))
        yield failure(f"CUDA does not work: {cause}", remedy)
    elif reading.wrong:
        yield failure("wrong results from memory in the CUDA test", Remedy.REPLACE, Basis.CONCLUSIVE)
    elif (reading.devices or 0) < devices:
        yield failure(f"CUDA sees {reading.devices} of {devices} GPUs", Remedy.RESET)
