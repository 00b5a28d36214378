from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.head import DrainOption, bench_nodes_of, drained_now, head_archive, named_nodes
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.config.settings import Config, Suite
from slurm_gpuhealth.errors import GpuhcError
from slurm_gpuhealth.export import sheet_folder
from slurm_gpuhealth.fleet import history
from slurm_gpuhealth.fleet.accept import Acceptance
from slurm_gpuhealth.fleet.accept_record import with_archived_gpus
from slurm_gpuhealth.fleet.peers import PeerBook
from slurm_gpuhealth.fleet.powered_down import is_off
from slurm_gpuhealth.fleet.selection import administrator
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.acceptance import Sheet
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import counted, one_line
from slurm_gpuhealth.node.check import find_suite


def accept(
    context: typer.Context,
    output: Annotated[str, typer.Option(metavar="DIR", help="The directory for the sheets.")],
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    suite: Annotated[str, typer.Option(metavar="NAME", help="The suite of tests to run.")] = "burn-in",
    drain: DrainOption = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    transport, started = common.connect(context, config), time.time()
    own, chosen = transport.config.for_node(node_name()), named_nodes(transport, nodes, partition)
    suites = {state.name: _suite_of(transport.config.for_node(state.name), suite) for state in chosen}
    directory = sheet_folder.prepare(output, suites)
    with bench_nodes_of(transport, chosen, as_json, "accept") as bench_nodes:
        acceptance = Acceptance(bench_nodes, suites, own, PeerBook(own.state_dir, common.warn))
        sheets = acceptance.run(drain, administrator(transport.slurm), started)
    sheets = _archived(transport, chosen, sheets)
    written = {sheet.node: _write(directory, sheet) for sheet in sheets}
    overall = worst([*(sheet.result.status for sheet in sheets), *([] if all(written.values()) else [Status.UNKNOWN])])
    drained = drained_now(transport)
    if as_json:
        listed = [
            {**sheet.to_json(), "drained": sheet.node in drained, "files": written[sheet.node]} for sheet in sheets
        ]
        common.print_json(status=overall, directory=directory, nodes=listed)
    else:
        print()
        rows = {s.node: (s.result, "drained" if s.node in drained else "in service", s.why) for s in sheets}
        common.print_by_node(("RESULT", "STATE", "WHY"), rows)
        print(f"\nWrote {counted(sum(map(bool, written.values())), 'sheet')} to {one_line(directory, 1000)}")
    common.leave(overall)


def _suite_of(config: Config, name: str) -> Suite:
    suite = find_suite(config, name)
    return suite._replace(duration=suite.duration or config.load.duration)


def _archived(transport: Transport, nodes: Sequence[NodeState], sheets: list[Sheet]) -> list[Sheet]:
    """Fetch the nodes' history into the archive. If that fails, the sheets must still be written."""
    try:
        with head_archive(transport) as archive:
            history.fetch(transport, archive, [state for state in nodes if not is_off(state)], ())
            fetched = archive.fetched()
            return [with_archived_gpus(sheet, archive, fetched) for sheet in sheets]
    except GpuhcError as error:
        common.warn(f"the archive is not up to date: {error}")
        return sheets


def _write(directory: str, sheet: Sheet) -> list[str]:
    try:
        return sheet_folder.write(directory, sheet)
    except GpuhcError as error:
        common.warn(str(error))
        return []
