"""Options and output that the commands share. Slow modules that only some commands need are imported late."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeVar

import typer

from slurm_gpuhealth.config.load import ConfigFile, find, node_name
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.config.values import Parser
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import one_line

if TYPE_CHECKING:
    from slurm_gpuhealth.fleet.transport import Transport
    from slurm_gpuhealth.slurm.client import Slurm

SCHEMA = 1

T = TypeVar("T")

ConfigOption = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="FILE", help="The config file, instead of $GPUHC_CONFIG or /etc/gpuhc/gpuhc.toml."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
NodesArgument = Annotated[list[str] | None, typer.Argument(metavar="NODES", help="A node list, such as node[01-08].")]
PartitionOption = Annotated[
    str | None, typer.Option("--partition", "-p", metavar="NAME", help="Only the nodes of this partition.")
]
TakeOverOption = Annotated[bool, typer.Option("--take-over", help="Also act on nodes that someone else has drained.")]

STYLES = {
    **dict.fromkeys(("ok", "resumed", "passed"), "green"),
    **dict.fromkeys(("warning", "unknown", "unreachable"), "yellow"),
    **dict.fromkeys(("failure", "failed", "held"), "red"),
}


def config_file(context: typer.Context, option: str | None) -> ConfigFile:
    """Load the config file. --config may be given before the command or after it."""
    return ConfigFile(find(option or context.obj))


def _despite_mistakes(file: str | None) -> ConfigFile:
    """Load the config for a command that must work while a [[nodes]] block has a mistake."""
    config = ConfigFile(file, strict=False)
    if config.mistakes:
        warn(f"{file}: {config.mistakes[0]}. That block's nodes are not checked until it is corrected")
    return config


def own_config(context: typer.Context, option: str | None) -> Config:
    """Return the settings for a command that does not act as a compute node, and so needs no exact node name."""
    return _despite_mistakes(find(option or context.obj)).for_node(node_name())


def node_config(context: typer.Context, option: str | None, *, strict: bool = True) -> Config:
    """Return the settings that the hooks use on this node. If `strict`, any block's mistake is an error."""
    from slurm_gpuhealth.node.runtime.definition import settings_of
    from slurm_gpuhealth.node.runtime.own_name import ask_slurm

    file = ConfigFile(find(option or context.obj), strict=strict)
    return settings_of(file, ask_slurm(file) or node_name())


def slurm_for(config: ConfigFile) -> Slurm:
    """Return a head node's client. Once it has read the nodes, `config` knows their partitions and features."""
    from slurm_gpuhealth.slurm.client import Slurm

    slurm = Slurm.for_command(config.for_node(node_name()))
    # sinfo takes three times as long for 10,000 nodes if each rack has a feature of its own.
    slurm.with_features = any(block.features and block.matters_to_a_head_node for block in config.blocks)
    config.fleet = slurm.listed
    return slurm


def connect(context: typer.Context, option: str | None) -> Transport:
    from slurm_gpuhealth.fleet.transport import Transport

    config = _despite_mistakes(find(option or context.obj))
    return Transport(slurm_for(config), config)


def parsed(option: str, parser: Parser[T], value: object) -> T:
    """Parse an option with the parser of a config value. Raises UsageError."""
    try:
        return parser(value)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def check_job_id(name: str) -> None:
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", name):
        raise UsageError(f"{one_line(name, 40)!r} is not a job id; write one such as 4711")


def require_nodes(nodes: Sequence[str] | None, partition: str | None) -> None:
    if not (nodes or partition):
        raise UsageError("say which nodes: name them, as in node[01-08], or give --partition")


def print_json(**fields: object) -> None:
    print(json.dumps({"schema": SCHEMA, **fields}, indent=2))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, ragged: bool = False) -> None:
    """Print a table of plain text, never markup. Lines wrap only on a terminal, so that grep works on a pipe.

    With `ragged`, one very long cell does not widen its column.
    """
    cells = [
        [one_line(str(cell), 1_000_000 if ragged else 2000) if cell not in (None, "") else "-" for cell in row]
        for row in rows
    ]
    if sys.stdout.isatty():
        _print_wrapped(header, cells)
        return
    widths = [max(map(_width, column)) for column in zip(header, *cells, strict=True)]
    widths = [min(width, 100) for width in widths] if ragged else widths
    for row in (header, *cells):
        print("  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip())


def _print_wrapped(header: Sequence[str], cells: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for title, *column in zip(header, *cells, strict=True):
        table.add_column(title, overflow="fold", no_wrap=max(map(len, (title, *column))) < 16)
    for row in cells:
        table.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
    Console().print(table)


def print_by_node(header: Sequence[str], rows: Mapping[str, Sequence[object]]) -> None:
    """Print a table in which nodes with the same row share one line."""
    from slurm_gpuhealth.fleet.selection import fold

    alike: dict[tuple[object, ...], list[str]] = {}
    for node, row in rows.items():
        alike.setdefault(tuple(row), []).append(node)
    print_table(("NODES", *header), ((fold(nodes), *row) for row, nodes in alike.items()))


def leave(status: Status) -> NoReturn:
    raise typer.Exit(status.exit_code)


def warn(text: str) -> None:
    print(f"gpuhc: {one_line(text, 1000)}", file=sys.stderr)


def readable_config(context: typer.Context, option: str | None, *, loss: str = "") -> ConfigFile:
    """Load the config for a command that any user may run.

    If the user cannot read the site's config, which may hold secrets, use the defaults and warn about `loss`.
    """
    file = find(option or context.obj)
    if file and not (option or context.obj) and os.path.exists(file) and not os.access(file, os.R_OK):
        if loss:
            warn(f"you cannot read {file}, so {loss}")
        return ConfigFile(None)
    return _despite_mistakes(file)
