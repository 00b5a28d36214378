"""`gpuhc config check`, `show` and `from-nhc`. None of them touches hardware or changes anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common, config_review, help_text
from slurm_gpuhealth.config import origins, stored_definition
from slurm_gpuhealth.config.load import ConfigFile, find, node_name
from slurm_gpuhealth.config.nhc.convert import Conversion, Remark, convert
from slurm_gpuhealth.config.text import read_small
from slurm_gpuhealth.config.writing import comment, toml_lines, toml_value
from slurm_gpuhealth.errors import ConfigError, SlurmError, UsageError
from slurm_gpuhealth.fleet.selection import expand, fold, select_from
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.nodes import Definition, NodeState
from slurm_gpuhealth.model.text import counted, one_line
from slurm_gpuhealth.node.runtime.own_name import ask_slurm
from slurm_gpuhealth.slurm.conf import slurm_env

_MOST_REMARKS = 200  # every hook reads the comments too
_SUMMARY = help_text.read("config").summary

config = typer.Typer(
    name="config",
    cls=help_text.Group,
    help=_SUMMARY,
    short_help=_SUMMARY,
    add_completion=False,
    rich_markup_mode=None,
)


def _subcommand(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return config.command(name, cls=help_text.Command, short_help=help_text.read(f"config {name}").summary)


def _fleet(file: ConfigFile) -> Mapping[str, NodeState]:
    if not slurm_env(file.for_node(node_name()).paths.slurm_conf):  # sinfo would search DNS for one
        raise SlurmError("no slurm.conf was found; set paths.slurm_conf")
    slurm = common.slurm_for(file)
    slurm.with_features = any(block.features for block in file.blocks)
    return slurm.nodes()


@_subcommand("check")
def check(
    context: typer.Context,
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="The file to check. By default, the config in use.")
    ] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Do not ask Slurm whether the nodes exist.")] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if not (path := find(file or config or context.obj)):
        raise UsageError("there is no config to check; name a file, or run gpuhc setup")
    parsed = ConfigFile(path, strict=False)
    doubts = list(config_review.unknown_checks(parsed))
    if parsed.blocks and not offline:
        try:
            doubts += config_review.unknown_nodes(parsed, _fleet(parsed))
        except SlurmError as error:
            doubts.append(f"the [[nodes]] blocks were not compared with Slurm's nodes: {error}")
    found = [*((Status.UNKNOWN, text) for text in parsed.mistakes), *((Status.WARNING, text) for text in doubts)]
    overall = worst(status for status, _ in found)
    if as_json:
        listed = [{"status": status, "summary": text} for status, text in found]
        common.print_json(status=overall, file=path, findings=listed)
    else:
        for status, text in found:
            print(one_line(f"{path}: {'error' if status is Status.UNKNOWN else status}: {text}", 1000))
        if not found:
            print(f"{one_line(path, 1000)}: ok")
    common.leave(overall)


def _definition(file: ConfigFile, node: str, *, is_here: bool) -> Definition | None:
    """Return what chooses the node's blocks. On the node itself that is its stored copy, which its hooks go by."""
    if is_here and (stored := stored_definition.read(file.for_node(node))):
        return stored
    if is_here and not file.by_group:
        return None
    try:
        fleet = _fleet(file)
    except SlurmError as error:
        if file.by_group:
            raise SlurmError(f"the partitions and features of {node} are unknown: {error}") from None
        return None
    if node == node_name() and node not in fleet:  # a head node
        return None
    return select_from(fleet, [node], None)[0].definition


@_subcommand("show")
def show(
    context: typer.Context,
    node: Annotated[str | None, typer.Argument(metavar="NODE", help="The node. By default, this one.")] = None,
    changed: Annotated[bool, typer.Option("--changed", help="Leave out the settings that have their default.")] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    file = ConfigFile(find(config or context.obj), strict=False)
    name, *others = expand([node]) if node else [ask_slurm(file) or node_name()]
    if others:
        raise UsageError("config show prints the settings of one node; name one node, or none for this one")
    blocks = file.blocks_for(name, _definition(file, name, is_here=not node))
    if mistakes := [mistake for block in blocks for mistake in block.mistakes]:
        raise ConfigError(f"{file.file}: {mistakes[0]}")
    settings = [one for one in origins.settings_of(file, name, blocks) if not changed or one.source != origins.DEFAULT]
    if as_json:
        common.print_json(
            status=Status.OK,
            node=name,
            file=file.file,
            blocks=[block.name for block in blocks],
            settings=[one._asdict() for one in settings],
        )
        return
    print(one_line(f"{name}, from {file.file or 'the defaults'}", 1000))
    for block in blocks:
        print(one_line(f"{block.name}: {block.chosen_by}", 200))
    print()
    rows = ((one.key, one.source, None if one.value is None else toml_value(one.value)) for one in settings)
    common.print_table(("KEY", "FROM", "VALUE"), rows, ragged=True)


def _remarks(title: str, remarks: Sequence[Remark]) -> Iterator[str]:
    if remarks:
        yield from ("#", comment(title))
    for remark in remarks[:_MOST_REMARKS]:
        yield from (comment(f"line {remark.line}: {remark.text}", 2), comment(remark.why, 6))
    if len(remarks) > _MOST_REMARKS:
        yield comment(f"and {len(remarks) - _MOST_REMARKS:,} more; --json lists them all", 2)


def _as_toml(source: str, conversion: Conversion) -> str:
    blocks = [{"match": fold(nodes), **settings} for nodes, settings in conversion.blocks]
    lines = [
        comment(f"Converted from {source} by gpuhc config from-nhc."),
        *_remarks("Not converted:", conversion.left_out),
        *_remarks("Converted, with a difference:", conversion.different),
        *toml_lines({**conversion.top, **({"nodes": blocks} if blocks else {})}),
    ]
    return "\n".join(lines) + "\n"


@_subcommand("from-nhc")
def from_nhc(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The nhc.conf to convert.")],
    nodes: Annotated[
        str | None, typer.Option(metavar="LIST", help="The cluster's nodes. By default, Slurm is asked.")
    ] = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    try:
        text = read_small(file)
    except ValueError as error:
        raise UsageError(f"{file}: {error}") from None
    if "||" not in text or "\0" in text:
        raise UsageError(f'{file} is not an nhc.conf, whose lines are of the form "TARGET || CHECK"')
    try:
        cluster = set(expand([nodes]) if nodes else _fleet(ConfigFile(find(config or context.obj), strict=False)))
    except (ConfigError, SlurmError) as error:  # the shell may have emptied the config, to put our output there
        cluster = set()
        common.warn(f"Slurm's nodes are unknown: {error}")
    conversion = convert(text, cluster)
    overall = Status.WARNING if conversion.left_out else Status.OK
    if as_json:
        common.print_json(
            status=overall,
            config=_as_toml(file, conversion),
            different=[remark._asdict() for remark in conversion.different],
            not_converted=[remark._asdict() for remark in conversion.left_out],
        )
    else:
        print(_as_toml(file, conversion), end="")
        common.warn(
            f"{counted(conversion.converted, 'line')} converted, {len(conversion.different)} of them with a "
            f"difference, and {len(conversion.left_out)} not converted; the comments at the top say why"
        )
    common.leave(overall)
