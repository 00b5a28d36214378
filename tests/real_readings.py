"""Readings from public captures of real GPUs. Each names its source in fixtures/real/gpu-readings.json."""

import json
from pathlib import Path

from slurm_gpuhealth.sources.nvml import gpu_reading

_FILE = Path(__file__).parent / "fixtures/real/gpu-readings.json"
MACHINES = {machine["name"]: machine for machine in json.loads(_FILE.read_text())["machines"]}


def readings(name):
    return tuple(map(gpu_reading, MACHINES[name]["readings"]))


def imitate(hardware, name):
    """Make every simulated GPU like the first of that capture."""
    real = readings(name)[0]
    for gpu in hardware.gpus:
        gpu.name, gpu.device_id, gpu.persistence = real.gpu.name, real.device_id or 0, real.persistence
        gpu.ecc, gpu.remapped = real.ecc_enabled, real.remap and real.remap.corrected
        gpu.width, gpu.max_width, gpu.max_generation = real.pcie
        gpu.fabric = real.fabric and list(real.fabric)
        gpu.nvlinks = [1] * 18 if real.fabric else []  # most captures do not list the links
