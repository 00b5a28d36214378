"""Ask a job's nodes about it, for the node that examines a stall. Usage: stall_peers CONFIG NODES REQUEST first|all.

It prints the answers by node as JSON. With "first" it asks the nodes in turn, and stops at the first that answers.
This is a program of its own, because node code may not import head node code.
"""

from __future__ import annotations

import json
import sys

from slurm_gpuhealth.config.load import ConfigFile, node_name
from slurm_gpuhealth.errors import GpuhcError, Unreachable
from slurm_gpuhealth.fleet.srun_errors import Blocked
from slurm_gpuhealth.fleet.transport import Message, Transport
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.slurm.client import Slurm


def _ask(transport: Transport, state: NodeState, request: Message) -> Message | None:
    """Return None for a node that seems dead. Any other failure is an error, since the job may be working there."""
    if not state.flags.isdisjoint({"NOT_RESPONDING", "DOWN"}):
        return None
    try:
        return transport.ask(state, request)
    except GpuhcError as error:
        is_dead = isinstance(error, Unreachable) and not isinstance(error, Blocked)
        return None if is_dead else {"error": f"{state.name}: {error}"}


def ask(config: ConfigFile, names: list[str], request: Message, how: str) -> dict[str, Message | None]:
    slurm = Slurm(config.for_node(node_name()).paths)
    slurm.with_features = any(block.features for block in config.blocks)
    config.fleet = known = slurm.nodes()
    transport, nodes = Transport(slurm, config), [known[name] for name in names if name in known]
    if how == "all":
        answers = transport.on_each(nodes, lambda state: _ask(transport, state, request))
    else:
        answers = {}
        for state in nodes:
            answers[state.name] = _ask(transport, state, request)
            if answers[state.name] is not None:
                break
    if all(answer is None for answer in answers.values()):
        # If this node cannot reach itself either, the transport is at fault, and the others may be alive.
        transport.ask(known[request["by"]], request)
    return answers


def main(file: str, names: str, request: str, how: str) -> None:
    try:
        print(json.dumps(ask(ConfigFile(file or None, strict=False), names.split(","), json.loads(request), how)))
    except GpuhcError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:5])
