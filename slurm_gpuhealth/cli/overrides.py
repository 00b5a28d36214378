from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.fleet import overrides
from slurm_gpuhealth.fleet.selection import administrator, select
from slurm_gpuhealth.model.findings import worst

Nodes = Annotated[list[str], typer.Argument(metavar="NODES", help="A node list, such as node[01-08].")]


def report(answers: Mapping[str, overrides.Answer], as_json: bool) -> None:
    overall = worst(status for status, _ in answers.values())
    if as_json:
        nodes = [{"node": node, "status": status, "summary": summary} for node, (status, summary) in answers.items()]
        common.print_json(status=overall, nodes=nodes)
    else:
        common.print_by_node(("STATUS", "RESULT"), answers)
    common.leave(overall)


def drain(
    context: typer.Context,
    nodes: Nodes,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why the nodes are out. sinfo -R shows it.")],
    take_over: common.TakeOverOption = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    text, transport = overrides.hold_text(reason), common.connect(context, config)
    by = administrator(transport.slurm)
    report(overrides.drain(transport, select(transport.slurm, nodes), by, text, take_over), as_json)


def resume(
    context: typer.Context,
    nodes: Nodes,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Why you resume them. The history records it.")
    ] = None,
    take_over: common.TakeOverOption = False,
    relearn: Annotated[
        bool, typer.Option("--relearn", help="Accept the links and ports that the nodes have now as normal.")
    ] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    why = "" if reason is None else overrides.short_text(reason, "--reason", "say why, or leave it out")
    transport = common.connect(context, config)
    by = administrator(transport.slurm)
    report(overrides.resume(transport, select(transport.slurm, nodes), by, take_over, relearn, why), as_json)
