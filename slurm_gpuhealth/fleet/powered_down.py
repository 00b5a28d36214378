"""Nodes that power saving has switched off. They are not contacted, and the archive answers for them.

Jobs that ended between a node's last fetch and its power-down are missing until the node is up again.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.export.report.gaps import DROPPED, Gap
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.srun import release_of

_HIDDEN = frozenset({"IDLE", "CLOUD", "POWERED_DOWN"})


def is_off(state: NodeState) -> bool:
    return state.powered_down or "POWERING_UP" in state.flags


def with_hidden_nodes(slurm: Slurm) -> dict[str, NodeState]:
    """Return every node that is in a partition. Slurm 22.05 lists a powered-down cloud node only in its partitions."""
    nodes = slurm.nodes()
    if release_of(slurm.call("scontrol", "--version")) > (22, 5):
        return nodes
    hidden: dict[str, list[str]] = {}
    listed = slurm.call("scontrol", "-a", "-o", "show", "partition")
    for partition, members in re.findall(r"^PartitionName=(\S+).* Nodes=([^\s(]\S*)", listed, re.MULTILINE):
        for name in NodeList(members).names():
            if name not in nodes:
                hidden.setdefault(name, []).append(partition)
    return nodes | {name: NodeState(name, _HIDDEN, partitions=tuple(found)) for name, found in hidden.items()}


def _slurmd_starts(slurm: Slurm) -> dict[str, int]:
    listed = slurm.call("scontrol", "-a", "-o", "show", "node")
    found = re.findall(r"^NodeName=(\S+).*? SlurmdStartTime=([0-9]+)\b", listed, re.MULTILINE)
    return {name: int(when) for name, when in found}


def real_gaps(slurm: Slurm, gaps: Sequence[Gap], off: Collection[str]) -> list[Gap]:
    """Drop the gaps of nodes that are off, unless Slurm shows that the node has been up since its last fetch."""
    if not any(gap.node in off for gap in gaps):
        return list(gaps)
    try:
        starts = _slurmd_starts(slurm)
    except SlurmError:
        return list(gaps)
    return [
        gap for gap in gaps if gap.node not in off or gap.why == DROPPED or starts.get(gap.node, 0) > (gap.time or 0)
    ]
