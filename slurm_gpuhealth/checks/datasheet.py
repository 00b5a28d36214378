"""Minimum speeds, as shares of the datasheet figures. They catch a node whose GPUs are all equally slow.

The shares are model-labelled estimates, and have not been tried on real GPUs. They do not allow for clocks that a site
has locked low.
"""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

from slurm_gpuhealth.model.readings import GpuReading

_METRICS = ("probe.bf16", "probe.fp32", "probe.memory")
# By form, in the order of _METRICS. A datasheet assumes the boost clock, which a long matrix product cannot hold
# within the power limit, least of all on a small card. Memory keeps its clock, so a copy should reach 70% or more,
# and less where ECC takes bandwidth from GDDR.
_SHARES = {
    # The best BF16 shapes reach 78-87% (stas00/ml-engineering). A long run is held lower, so the floor is half of that.
    "module": (0.40, 0.40, 0.50),
    # A card has about half a module's power. The FP32 peak of an A40 or L40 also counts units shared with integer work.
    "card": (0.30, 0.25, 0.50),
    # At 70 to 150 W, a T4, L4 or A10 may sustain no more than a third of its peak.
    "small": (0.20, 0.20, 0.40),
}


class Sheet(NamedTuple):
    form: str
    watts: float
    peaks: dict[str, float]


class Backstop(NamedTuple):
    peak: float
    floor: float


@cache
def sheets() -> dict[str, Sheet]:
    """Return the datasheets, keyed by NVML's model name without the brand."""
    with open(os.path.join(os.path.dirname(__file__), "data", "datasheet.tsv"), encoding="utf-8") as file:
        rows = [line.rstrip("\n").split("\t") for line in file if line[0] != "#"]
    return {
        name: Sheet(
            form, float(watts), {m: float(peak) for m, peak in zip(_METRICS, peaks, strict=True) if peak != "-"}
        )
        for name, form, watts, *peaks in rows
    }


def _sheet(gpu: GpuReading) -> Sheet | None:
    # The whole name must match: an A10G is no A10, and an L40 has half the BF16 of an L40S.
    return sheets().get((gpu.gpu.name or "").removeprefix("NVIDIA ").removeprefix("Tesla "))


def is_module(gpu: GpuReading) -> bool:
    sheet = _sheet(gpu)
    return sheet is not None and sheet.form == "module"


def backstop(gpu: GpuReading, metric: str) -> Backstop | None:
    """Return the GPU's datasheet speed for the metric, and the lowest speed that is still healthy.

    Return None if that would be a guess: for an unlisted model, with MIG on, or with an unknown power limit.
    """
    sheet = _sheet(gpu)
    if sheet is None or metric not in sheet.peaks or gpu.mig_enabled or not gpu.power_limit:
        return None
    # Squared, since idle power takes a growing part of a low cap, and speed then falls faster than the cap does.
    capped = min(1, gpu.power_limit / sheet.watts) ** 2
    peak = sheet.peaks[metric]
    return Backstop(peak, peak * _SHARES[sheet.form][_METRICS.index(metric)] * capped)
