"""Checks on a GPU's memory."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_gpuhealth.checks.registry import CheckContext, check, failure, warning
from slurm_gpuhealth.model.findings import Finding, Remedy
from slurm_gpuhealth.model.readings import GpuReading

# DCGM's limits on retired pages.
_MAX_RETIRED, _MAX_DOUBLE_BIT = 63, 15
_CORRECTED_PER_MINUTE = 100
UNREPAIRABLE = "it has memory that cannot be repaired"


@check("ecc", needs="uncorrected")
def ecc(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # The lifetime count is left out: a repaired GPU keeps it.
    if gpu.uncorrected:
        yield failure(gpu, "uncorrectable memory error", Remedy.RESET)


@check("ecc_growth", needs="corrected")
def ecc_growth(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    rate = context.past.per_minute(gpu.gpu.uuid, "corrected", gpu.counters)
    if rate >= _CORRECTED_PER_MINUTE:
        yield warning(gpu, f"{rate:.0f} correctable memory errors a minute")


@check("row_remap", needs="remap")
def row_remap(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # Completed remaps are repairs, so their count is no fault.
    if gpu.remap and gpu.remap.failed:
        yield failure(gpu, "row remapping failed", Remedy.REPLACE, code="remap")
    elif gpu.remap and gpu.remap.pending:
        yield failure(gpu, "a row remap waits for a reset", Remedy.RESET, code="remap")


@check("repair", needs="repair_pending")
def repair(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # This only warns: if the repair cannot wait, the driver's recovery action asks for a reset.
    if gpu.repair_pending:
        yield warning(gpu, "a memory channel or TPC repair waits for the next reset", code="spare")


@check("sram", needs="sram_exceeded")
def sram(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if gpu.sram_exceeded:
        yield failure(gpu, "too many uncorrectable SRAM errors", Remedy.REPLACE)


@check("unrepairable", needs="unrepairable")
def unrepairable(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if gpu.unrepairable:
        yield failure(gpu, UNREPAIRABLE, Remedy.REPLACE)


@check("retired_pages", needs="retired")
def retired_pages(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if not (pages := gpu.retired):
        return
    total = pages.single_bit + pages.double_bit
    grew = context.past.growth(gpu.gpu.uuid, "double_bit_pages", {"double_bit_pages": pages.double_bit})
    if total >= _MAX_RETIRED or (pages.double_bit > _MAX_DOUBLE_BIT and grew):
        yield failure(gpu, f"{total} memory pages are retired", Remedy.REPLACE, code="pages")
    elif pages.pending:
        yield failure(gpu, "a bad memory page waits for a reset", Remedy.RESET, code="pages")
