"""Find the GPU to test, and refuse it if someone else is using it."""

from __future__ import annotations

import time

from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.sources.nvml import NvmlProbe
from tests.gpu.outcome import Context, Stop, Verdict

# NVML counts what the driver reserves as used. That is up to about 1 GiB on an idle GPU.
_IDLE_MEMORY = 2 << 30
_IDLE_UTILISATION = 10  # percent


def read_gpu(context: Context) -> GpuReading:
    reading = NvmlProbe(context.config.paths.nvidia_lib, None, context.deadline, "processes", "activity").result()
    if reading.problem or not reading.gpus:
        raise Stop(Verdict.NOT_RUN, f"NVML shows no GPU: {reading.problem or 'the driver counts none'}")
    if context.gpu is None and len(reading.gpus) > 1:
        raise Stop(Verdict.NOT_RUN, f"there are {len(reading.gpus)} GPUs; choose one with --gpu")
    number = context.gpu or 0
    if not 0 <= number < len(reading.gpus):
        raise Stop(Verdict.NOT_RUN, f"there is no GPU {number}; --gpu takes 0 to {len(reading.gpus) - 1}")
    if not reading.gpus[number].gpu.uuid:
        raise Stop(Verdict.NOT_RUN, f"GPU {number} does not answer NVML")
    return reading.gpus[number]


def sign_of_use(gpu: GpuReading) -> str:
    """In a container NVML may list no process of another container, so memory and utilisation count too."""
    memory, utilisation = (gpu.activity.memory, gpu.activity.utilisation) if gpu.activity else (None, None)
    if gpu.pids:
        return f"pid {gpu.pids[0]} is on it"
    if memory is None and "processes" in gpu.errors:
        return "NVML gives neither its processes nor its memory"
    if (memory or 0) > _IDLE_MEMORY:
        return f"{(memory or 0) >> 20} MiB of its memory are in use"
    # Without persistence mode, each reading starts the GPU, and clearing its memory shows as utilisation.
    if gpu.persistence is not False and (utilisation or 0) > _IDLE_UTILISATION:
        return f"it is {utilisation}% busy"
    return ""


def idle_gpu(context: Context) -> GpuReading:
    """Every step that puts work on the GPU calls this first."""
    patience = context.deadline.within(context.idle_wait)
    while True:
        gpu = read_gpu(context)
        if gpu.mig_enabled:
            raise Stop(Verdict.NOT_RUN, "the GPU has MIG on")
        if not (sign := sign_of_use(gpu)):
            return gpu
        if patience.expired:
            raise Stop(Verdict.NOT_RUN, f"the GPU may be in use: {sign}")
        time.sleep(0.5)
