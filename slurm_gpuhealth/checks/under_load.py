"""Checks on a GPU under load: heat, slowdown, low clocks, and a PCIe link that does not come up to speed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from slurm_gpuhealth.checks import links
from slurm_gpuhealth.checks.gpu import slowdown, temperature
from slurm_gpuhealth.checks.registry import CheckContext, circumstantial, warning
from slurm_gpuhealth.model.findings import Finding, Remedy
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import GpuReading

CHECK = "under-load"
_BUSY = 50  # percent. An idle GPU lowers its clocks and its PCIe generation on purpose.
_LOW_CLOCK = 0.85


class Strain(NamedTuple):
    """A summary of one GPU's samples. The clock and the generation need two samples in which it was busy."""

    gpu: Gpu
    samples: int
    clock: float | None  # MHz, the median
    temperature: int | None  # the peak
    pcie_generation: int | None  # the best


def strain(samples: Sequence[GpuReading]) -> Strain:
    busy = [s.activity for s in samples if s.activity and (s.activity.utilisation or 0) >= _BUSY]
    clocks = [activity.clock for activity in busy if activity.clock]
    generations = [activity.pcie_generation for activity in busy if activity.pcie_generation]
    return Strain(
        samples[0].gpu,
        len(samples),
        median(clocks) if len(clocks) > 1 else None,
        max((sample.temperature.now for sample in samples if sample.temperature), default=None),
        max(generations) if len(generations) > 1 else None,
    )


def _seen_twice(samples: Sequence[GpuReading], context: CheckContext) -> Iterator[Finding]:
    for rule in (slowdown, temperature):
        found = [finding for sample in samples for finding in rule(sample, context)]
        times = Counter(finding.status for finding in found)
        yield from {finding.status: finding for finding in found if times[finding.status] > 1}.values()


def _beside_its_siblings(
    gpu: GpuReading, own: Strain, siblings: Sequence[tuple[GpuReading, Strain]]
) -> Iterator[Finding]:
    clocks = [other.clock for _, other in siblings if other.clock]
    if own.clock and clocks and own.clock < _LOW_CLOCK * median(clocks):
        yield warning(gpu, f"its clock was {own.clock:.0f} MHz, and the other GPUs ran at {median(clocks):.0f} MHz")
    best = gpu.pcie and gpu.pcie.max_generation
    if own.pcie_generation and best and own.pcie_generation < best:
        summary = f"its PCIe link stayed at generation {own.pcie_generation} of {best}"
        # A hypervisor or a BIOS setting can hold all links down, so fail only if a sibling does better.
        beaten = any(other.pcie_generation == best for _, other in siblings)
        yield circumstantial(gpu, summary, Remedy.RESET) if beaten else warning(gpu, summary)


def _width(samples: Sequence[GpuReading], context: CheckContext) -> Iterator[Finding]:
    widths = [s.pcie.width for s in samples if s.pcie and s.activity and (s.activity.utilisation or 0) >= _BUSY]
    if len(widths) > 1 and (finding := links.width_under_load(samples[0], max(widths), context)):
        yield finding


def judge(by_gpu: Sequence[Sequence[GpuReading]], context: CheckContext) -> Iterator[Finding]:
    """Yield the findings from samples taken under load. Each item of `by_gpu` has the samples of one GPU."""
    strains = [(samples[0], strain(samples)) for samples in by_gpu]
    for samples, (gpu, own) in zip(by_gpu, strains, strict=True):
        siblings = [pair for pair in strains if pair[0] is not gpu and pair[0].device_id == gpu.device_id]
        found = (*_seen_twice(samples, context), *_beside_its_siblings(gpu, own, siblings), *_width(samples, context))
        for finding in found:
            yield finding._replace(check=CHECK, code="")
