"""Helpers that several head node commands share: opening the archive, and draining nodes for a benchmark."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated

import typer

from slurm_gpuhealth.cli.common import require_nodes, warn
from slurm_gpuhealth.cli.progress import ProgressDisplay
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.bench_nodes import BenchNodes
from slurm_gpuhealth.fleet.selection import administrator, select
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.store.archive import Archive, open_archive

DrainOption = Annotated[bool, typer.Option("--drain", help="Drain the nodes that fail.")]


def head_archive(transport: Transport) -> AbstractContextManager[Archive]:
    administrator(transport.slurm)
    return open_archive(transport.config.for_node(node_name()).state_dir, warn)


def named_nodes(transport: Transport, nodes: list[str] | None, partition: str | None) -> list[NodeState]:
    require_nodes(nodes, partition)
    administrator(transport.slurm)
    return select(transport.slurm, nodes or (), partition)


@contextmanager
def bench_nodes_of(
    transport: Transport, nodes: Sequence[NodeState], as_json: bool, command: str
) -> Iterator[BenchNodes]:
    by = administrator(transport.slurm)
    try:
        with (
            ProgressDisplay(sys.stderr if as_json else sys.stdout) as display,
            BenchNodes(transport, nodes, by, display.show, command) as bench_nodes,
        ):
            yield bench_nodes
    except KeyboardInterrupt:
        raise UsageError("interrupted; the tests are stopped, and the nodes go back to how they were") from None


def drained_now(transport: Transport) -> set[str]:
    return {name for name, state in transport.slurm.nodes().items() if state.drained}
