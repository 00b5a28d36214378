from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.progress import ProgressDisplay
from slurm_gpuhealth.config import values
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.maintain import Maintenance, change_id
from slurm_gpuhealth.fleet.maintain_node import Shared
from slurm_gpuhealth.fleet.maintain_notes import Notes
from slurm_gpuhealth.fleet.selection import administrator, fold, select
from slurm_gpuhealth.model.findings import worst
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy.maintenance import Change
from slurm_gpuhealth.policy.maintenance_reports import Report

_MAX_COMMAND = 4096


def _change(command: str, reboot: bool, name: str, timeout: str, include_held: bool) -> Change:
    command = command.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\r")  # as from --run "$(cat FILE)"
    if not command.strip():
        raise UsageError("--run is empty; give the command that changes a node")
    if len(command) > _MAX_COMMAND:
        raise UsageError(f"--run is longer than the limit of {_MAX_COMMAND} characters; put it in a script")
    seconds = common.parsed("--timeout", values.duration(1, 7 * 86400, ", which is 7 days"), timeout)
    return Change(change_id(command, reboot, name), command, reboot, seconds, include_held)


def maintain(
    context: typer.Context,
    run: Annotated[str, typer.Option(metavar="COMMAND", help="What /bin/sh runs on each node, as root.")],
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="How many nodes are changed at once.")] = 1,
    reboot: Annotated[bool, typer.Option("--reboot", help="Reboot each node after its command.")] = False,
    max_failures: Annotated[
        int, typer.Option(min=0, metavar="N", help="Start no more batches once more nodes than this have failed.")
    ] = 1,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Stop a node's command after this long.")] = "4h",
    include_held: Annotated[
        bool, typer.Option("--include-held", help="Also change held nodes. They stay held.")
    ] = False,
    retry: Annotated[
        bool, typer.Option("--retry", help="Run the command again where it failed or its result is unknown.")
    ] = False,
    name: Annotated[
        str,
        typer.Option(
            metavar="TEXT", show_default=False, help="Name the change. Give a new name to repeat an earlier command."
        ),
    ] = "",
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    common.require_nodes(nodes, partition)
    change = _change(run, reboot, name, timeout, include_held)
    transport = common.connect(context, config)
    by = administrator(transport.slurm)
    chosen = select(transport.slurm, nodes or (), partition)
    if reboot and not transport.slurm.settings().get("rebootprogram"):
        raise UsageError("--reboot needs RebootProgram in slurm.conf")
    notes = Notes(transport.config.for_node(node_name()).state_dir, change.id)
    with ProgressDisplay(sys.stderr if as_json else sys.stdout) as display:
        shared = Shared(transport, by, change, retry, notes, display.show, threading.Event())
        maintenance = Maintenance(shared, batch, max_failures)
        reports = maintenance.run(chosen)
    overall = worst(report.result.status for report in reports.values())
    if as_json:
        listed = [{"node": node, **report._asdict()} for node, report in reports.items()]
        common.print_json(status=overall, id=change.id, stopped=maintenance.stopped, nodes=listed)
    else:
        _print(reports)
    common.leave(overall)


def _why(report: Report) -> str:
    last_line = one_line(report.output.rpartition("\n")[2], 200)
    return ": ".join(filter(None, (report.why, last_line)))


def _print(reports: Mapping[str, Report]) -> None:
    if not reports:
        print("No node matches, so there is nothing to change.")
        return
    ordered = sorted(reports.items(), key=lambda item: item[1].result.rank)
    print()
    common.print_by_node(
        ("RESULT", "COMMAND", "WHY", "WHAT TO DO"),
        {node: (report.result, report.command, _why(report), report.advice) for node, report in ordered},
    )
    if earlier := [node for node, report in reports.items() if report.earlier]:
        print(
            f"\nThe command had run before on {fold(earlier)}, and was not repeated. To repeat it, give a new --name."
        )
