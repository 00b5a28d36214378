"""Fetch per-GPU details for `gpuhc status --gpus`. Only the node has them, and only root can ask for them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from slurm_gpuhealth.config.load import ConfigFile
from slurm_gpuhealth.errors import GpuhcError, UsageError
from slurm_gpuhealth.fleet.selection import administrator
from slurm_gpuhealth.fleet.status import NodeStatus
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy.ownership import Owner
from slurm_gpuhealth.slurm.client import Slurm

MAX_NODES = 256


def _from_slurm(node: NodeStatus, why: str) -> dict[str, Any]:
    """Return the GPUs that the node's Comment and reason name, for when the node cannot be asked."""
    said = [(text, Status.WARNING) for text in node.warnings]
    said += [(node.reason, node.health)] if node.reason and node.owner is Owner.US else []
    named = {int(number): health for text, health in said for number in re.findall(r" gpu([0-9]{1,3}) ", text)}
    gpus = [{"gpu": number, "health": health} for number, health in sorted(named.items())]
    return {"gpus": gpus, "findings": [], "note": f"only what Slurm shows, because {why}"}


def of_nodes(
    slurm: Slurm, config: ConfigFile, states: Sequence[NodeState], shown: Sequence[NodeStatus]
) -> dict[str, dict[str, Any]]:
    if len(shown) > MAX_NODES:
        raise UsageError(f"--gpus takes at most {MAX_NODES} nodes; name fewer, or add --problems")
    try:
        administrator(slurm)
    except UsageError:
        return {node.node: _from_slurm(node, "the readings need root") for node in shown}
    transport, by_name = Transport(slurm, config), {node.node: node for node in shown}

    def one(state: NodeState) -> dict[str, Any]:
        try:
            return transport.ask(state, {"op": "gpus"})
        except GpuhcError as error:
            return _from_slurm(by_name[state.name], f"it gave no answer: {error}")

    return transport.on_each([state for state in states if state.name in by_name], one)
