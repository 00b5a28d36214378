from __future__ import annotations

import time
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.overrides import report
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.note import put
from slurm_gpuhealth.fleet.overrides import short_text
from slurm_gpuhealth.fleet.selection import administrator, select
from slurm_gpuhealth.policy import notes


def note(
    context: typer.Context,
    nodes: Annotated[str, typer.Argument(metavar="NODES", help="A node list, such as node[01-08].")],
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="The note, of up to 200 characters.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the note.")] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if clear == (text is not None):
        raise UsageError('give either a text or --clear, as in gpuhc note node01 "ticket 4711"')
    text = "" if text is None else short_text(text, "the note", "use --clear to remove one", notes.MAX_LENGTH)
    transport = common.connect(context, config)
    given = notes.Note(text, administrator(transport.slurm), time.time())
    report(put(transport, select(transport.slurm, [nodes]), given), as_json)
