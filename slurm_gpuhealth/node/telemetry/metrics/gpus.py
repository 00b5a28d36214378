"""The metrics of each GPU, as the last health check read it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.health.last_check import LastCheck
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.metrics.samples import RANKS, labels_of

Read = Callable[[GpuReading], float | None]


def _activity(name: str, scale: Callable[[float], float] = float) -> Read:
    return lambda gpu: None if (value := getattr(gpu.activity, name, None)) is None else scale(value)


def _field(part: str, name: str) -> Read:
    return lambda gpu: getattr(getattr(gpu, part), name, None)


def _counter(name: str) -> Read:
    return lambda gpu: (gpu.counters or {}).get(name)


def _temperature_limit(gpu: GpuReading) -> int | None:
    if not (heat := gpu.temperature):
        return None
    return heat.maximum or (None if heat.margin is None else heat.now + heat.margin)


_READINGS: tuple[tuple[str, str, str, Read], ...] = (
    ("utilization_ratio", "1", "Share of time in which a kernel ran.", _activity("utilisation", lambda n: n / 100)),
    ("memory_used_bytes", "By", "Memory in use.", _activity("memory")),
    ("sm_clock_hertz", "Hz", "The clock of the SMs.", _activity("clock", lambda megahertz: megahertz * 1e6)),
    ("power_watts", "W", "Power draw.", _activity("power")),
    ("power_limit_watts", "W", "The power limit.", lambda gpu: gpu.power_limit),
    ("temperature_celsius", "Cel", "The GPU's temperature.", _field("temperature", "now")),
    ("temperature_limit_celsius", "Cel", "The GPU's temperature limit.", _temperature_limit),
    ("memory_temperature_celsius", "Cel", "The GPU memory's temperature.", _field("temperature", "memory")),
    ("ecc_corrected_errors_total", "", "Corrected memory errors since the last reset.", _counter("corrected")),
    ("ecc_uncorrected_errors_total", "", "Uncorrected memory errors since the last reset.", lambda g: g.uncorrected),
    ("remapped_rows", "", "Rows remapped.", lambda g: g.remap.corrected + g.remap.uncorrected if g.remap else None),
    ("nvlinks_up", "", "NVLinks that are up.", lambda gpu: None if gpu.nvlinks is None else sum(gpu.nvlinks)),
    ("nvlink_errors_total", "", "Errors on the GPU's NVLinks.", _counter("nvlink_errors")),
    ("nvlink_recoveries_total", "", "Recoveries of the GPU's NVLinks.", _counter("nvlink_recoveries")),
    ("pcie_lanes", "", "The width of the GPU's PCIe link.", _field("pcie", "width")),
    ("pcie_replays_total", "", "PCIe replays.", _counter("pcie_replays")),
)


def _info(reading: GpuReading, driver: str | None) -> Sample:
    gpu = reading.gpu
    about = {"model": gpu.name, "serial": gpu.serial, "pci": gpu.pci, "vbios": reading.vbios, "driver": driver}
    return Sample({**labels_of(gpu), **{name: text or "" for name, text in about.items()}}, 1)


def metrics(node: Node, seen: LastCheck) -> Iterator[Metric]:
    yield Metric(
        "gpuhc_gpu_info",
        "The GPU's model, serial and versions.",
        [_info(gpu.reading, seen.driver) for gpu in seen.gpus],
    )
    health = [Sample(labels_of(gpu.reading.gpu), gpu.status.rank) for gpu in seen.gpus]
    yield Metric("gpuhc_gpu_health", f"The GPU's health: {RANKS}.", health)
    # Nothing reads a paused node's GPUs, and a flat line would pass for a reading.
    readings = [] if node.paused else [gpu.reading for gpu in seen.gpus]
    for name, unit, about, read in _READINGS:
        samples = [Sample(labels_of(gpu.gpu), value) for gpu in readings if (value := read(gpu)) is not None]
        yield Metric(f"gpuhc_gpu_{name}", about, samples, unit)
