from __future__ import annotations

import os
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.config.load import find
from slurm_gpuhealth.config.settings import DEFAULT_DIR, FILE_NAME
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.install.setup import disarm
from slurm_gpuhealth.node.install.uninstall import Removal, stand_down


def _show(hooks: list[str], removal: Removal) -> None:
    for hook in hooks:
        print(f"{hook} no longer runs gpuhc")
    if removal.stopped:
        print(f"Stopped: {', '.join(removal.stopped)}")
    if removal.comments:
        print(f"Cleared the Comment of {fold(removal.comments)}")
    if removal.drains:
        print("\nThese nodes stay drained. To return one: scontrol update NodeName=NODE State=RESUME\n")
        common.print_by_node(("REASON",), {node: (reason,) for node, reason in removal.drains.items()})
    for node, reason in removal.faults.items():
        fault = one_line(reason, 1000)
        print(f"\n{node} has a fault that Slurm does not show, and gpuhc no longer keeps jobs off it: {fault}")
    if hooks:
        print("\nKeep the hooks until slurm.conf no longer names them. The config and the history are kept.")
    for problem in removal.problems:
        print(f"Not done: {one_line(problem, 1000)}")


def uninstall(
    context: typer.Context,
    directory: Annotated[
        str | None, typer.Option("--dir", metavar="DIR", help="Where the hooks are, if not beside the config.")
    ] = None,
    keep_hooks: Annotated[
        bool, typer.Option("--keep-hooks", help="Leave the hooks active, for other nodes that share them.")
    ] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if directory and not os.path.isdir(directory):
        raise UsageError(f"--dir: {directory} is not a folder; give the one that gpuhc setup wrote to")
    beside = directory and os.path.join(directory, FILE_NAME)
    file = find(config or context.obj or (beside if beside and os.path.exists(beside) else None))
    directory = directory or (os.path.dirname(os.path.abspath(file)) if file else DEFAULT_DIR)
    hooks = [] if keep_hooks else disarm(directory)
    removal = stand_down(file, hooks)
    if not hooks and not keep_hooks:
        removal.problems.append(f"{directory} has no gpuhc hooks; if they are elsewhere, give --dir")
    status = Status.UNKNOWN if removal.problems else Status.OK
    if as_json:
        listed = {
            key: [{"node": node, "reason": reason} for node, reason in getattr(removal, key).items()]
            for key in ("drains", "faults")
        }
        common.print_json(status=status, hooks=hooks, **removal._asdict() | listed)
    else:
        _show(hooks, removal)
    common.leave(status)
