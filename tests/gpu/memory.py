"""The step that runs gpuhc's CUDA memory test."""

from __future__ import annotations

from slurm_gpuhealth.checks import cuda
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import CudaReading
from slurm_gpuhealth.sources.cuda import start_cuda
from tests.gpu.idle import idle_gpu
from tests.gpu.outcome import Context, Json, Outcome, Verdict, headlines


def judge(readings: Json) -> list[Finding]:
    return list(cuda.judge(CudaReading(**readings), 1, Gpu(0)))


def memory(context: Context) -> Outcome:
    gpu = idle_gpu(context).gpu
    reading = start_cuda(context.config.paths.nvidia_lib, None, context.deadline, gpu.uuid or "")
    findings = list(cuda.judge(reading, 1, gpu))
    if having(Status.FAILURE, findings) or reading.problem:  # a problem is a crash or a hang
        return Outcome(Verdict.FAILED, headlines(findings), reading._asdict())
    if findings:
        return Outcome(Verdict.NOT_RUN, headlines(findings), reading._asdict())
    return Outcome(Verdict.PASSED, "90% of the free memory kept both patterns", reading._asdict())
