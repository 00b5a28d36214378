"""Check the PCIe paths from the GPUs to the watched network ports."""

from __future__ import annotations

from slurm_gpuhealth.checks import gpudirect, infiniband
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.node.health import baselines
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources import pci_paths


def findings(node: Node, seen: Observation) -> list[Finding]:
    config = node.config
    if not config.expect.gpudirect or not seen.ports:
        return []
    ports = infiniband.watched(seen.ports, config.expect, baselines.load(node, counters=False))
    return list(gpudirect.judge(pci_paths.read(config.paths.sysfs, [gpu.gpu for gpu in seen.gpus], ports)))
