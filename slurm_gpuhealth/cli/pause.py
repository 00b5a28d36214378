from __future__ import annotations

from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.overrides import Nodes, report
from slurm_gpuhealth.config import values
from slurm_gpuhealth.fleet import overrides
from slurm_gpuhealth.fleet.selection import administrator, select

_LONGEST = 90 * 86400


def _send(context: typer.Context, nodes: list[str], seconds: float, config: str | None, as_json: bool) -> None:
    transport = common.connect(context, config)
    by = administrator(transport.slurm)
    report(overrides.pause(transport, select(transport.slurm, nodes), by, seconds), as_json)


def pause(
    context: typer.Context,
    nodes: Nodes,
    length: Annotated[str, typer.Option("--for", metavar="DURATION", help="How long, such as 4h. At most 90d.")],
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    seconds = common.parsed("--for", values.duration(1, _LONGEST, ", which is 90 days"), length)
    _send(context, nodes, seconds, config, as_json)


def unpause(
    context: typer.Context, nodes: Nodes, config: common.ConfigOption = None, as_json: common.JsonOption = False
) -> None:
    _send(context, nodes, 0, config, as_json)
