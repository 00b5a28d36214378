from __future__ import annotations

import sys
from collections.abc import Mapping
from enum import Enum
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.progress import ProgressDisplay
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.requalify import Report, Requalification
from slurm_gpuhealth.fleet.selection import administrator, select
from slurm_gpuhealth.fleet.unseen import Unseen
from slurm_gpuhealth.model.findings import Remedy, Status, worst
from slurm_gpuhealth.model.runs import Outcome, Request
from slurm_gpuhealth.policy.ownership import Owner, owner


class Repair(str, Enum):
    RESET = "reset"
    REBOOT = "reboot"


def requalify(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    drained: Annotated[bool, typer.Option("--drained", help="Only nodes that gpuhc has drained.")] = False,
    level: Annotated[
        int | None,
        typer.Option(min=1, max=4, metavar="N", help="The dcgmi diag level, instead of recovery.diag_level."),
    ] = None,
    repair: Annotated[Repair | None, typer.Option(help="Use this repair, whatever the fault calls for.")] = None,
    no_resume: Annotated[bool, typer.Option("--no-resume", help="Keep the nodes drained even if they pass.")] = False,
    take_over: common.TakeOverOption = False,
    force: Annotated[
        bool, typer.Option("--force", help="End one hold, and allow a lower --level than the fault requires.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Start the work, and do not wait for it.")] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if not (nodes or partition or drained):
        raise UsageError("say which nodes: name them, as in node[01-08], or give --partition or --drained")
    transport = common.connect(context, config)
    by = administrator(transport.slurm)
    chosen = select(transport.slurm, nodes or (), partition)
    if drained:
        chosen = [state for state in chosen if owner(state) is Owner.US or (take_over and state.drained)]
    request = Request(by, level, Remedy(repair.value) if repair else None, not no_resume, take_over, force)
    unseen = Unseen(transport.config.for_node(node_name()).state_dir, request)
    with ProgressDisplay(sys.stderr if as_json else sys.stdout) as display:
        reports = Requalification(transport, request, unseen, display.show, detach).run(chosen)
    overall = worst(Status.OK if detach and r.running else r.outcome.result.status for r in reports.values())
    if as_json:
        listed = [{"node": node, **r.outcome.to_json(), "running": r.running} for node, r in reports.items()]
        common.print_json(status=overall, nodes=listed)
    else:
        _print(reports)
    common.leave(overall)


def _why(outcome: Outcome) -> str:
    """Return the outcome's reason, followed by any skipped repairs, skipped tests and changes to the request."""
    remarks = dict.fromkeys(
        f.summary for f in outcome.findings if f.check in ("repair", "request") or f.code == "skipped"
    )
    return "; ".join(filter(None, (outcome.why, *remarks)))


def _print(reports: Mapping[str, Report]) -> None:
    if not reports:
        print("No node matches, so there is nothing to requalify.")
        return
    ordered = sorted(reports.items(), key=lambda item: item[1].outcome.result.status.rank)
    rows = {
        node: ("running" if r.running else r.outcome.result, _why(r.outcome), r.outcome.advice) for node, r in ordered
    }
    print()
    common.print_by_node(("RESULT", "WHY", "WHAT TO DO"), rows)
