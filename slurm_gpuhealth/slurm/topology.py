"""Find the block or the leaf switch that Slurm's topology puts a node in.

Of several topologies in topology.yaml, only the default is read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.slurm.client import Slurm


def _leaves(text: str) -> Iterator[tuple[str, str, NodeList]]:
    """Yield the kind, name and nodes of each block and leaf switch. Those that only join others are left out."""
    for line in text.splitlines():
        words = dict(re.findall(r"(\w+)=(\S+)", line))
        with suppress(KeyError, ValueError):
            if "BlockName" in words:
                yield "block", words["BlockName"], NodeList(words["Nodes"])
            elif words["Level"] == "0":
                yield "switch", words["SwitchName"], NodeList(words["Nodes"])


def parse(text: str, node: str) -> list[tuple[str, str]]:
    """Return ("block", NAME) or ("switch", NAME) for each leaf of `scontrol show topology` that has the node."""
    return [(kind, name) for kind, name, nodes in _leaves(text) if node in nodes]


def blocks(text: str) -> dict[str, list[str]]:
    """Return the nodes of each block of `scontrol show topology`."""
    return {name: nodes.names() for kind, name, nodes in _leaves(text) if kind == "block"}


def leaf_switches(text: str) -> dict[str, list[str]]:
    """Return the nodes of each leaf switch of `scontrol show topology`."""
    return {name: nodes.names() for kind, name, nodes in _leaves(text) if kind == "switch"}


def shown(slurm: Slurm) -> str:
    # Without a topology, the question can crash a controller of 23.11. With topology.yaml the plug-in reads "flat".
    if slurm.settings().get("topologyplugin", "") in ("", "topology/none", "topology/default"):
        return ""
    return slurm.call("scontrol", "show", "topology")


def leaves_of(slurm: Slurm, node: str) -> list[tuple[str, str]]:
    return parse(shown(slurm), node)
