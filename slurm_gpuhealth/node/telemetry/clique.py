"""The node's NVLink clique for its Extra field, where `gpuhc status` compares it with those of its block."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_gpuhealth.checks import links
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import cliques


def keys(node: Node, gpus: Sequence[GpuReading]) -> dict[str, str]:
    """Return the keys to write. While no GPU has joined the fabric, there are none, so Slurm keeps the last clique."""
    if not node.config.rack.check_blocks:
        return {cliques.KEY: ""}
    has_joined = any(map(links.has_joined, gpus))
    return {cliques.KEY: links.clique_of(gpus)} if has_joined and not node.config.dry_run else {}
