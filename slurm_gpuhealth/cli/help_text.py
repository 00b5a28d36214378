"""Read the commands' help texts, and print them for --help. man_page.py prints the same texts as roff.

Each command has a file in help/, such as status.txt or config-show.txt. Its first line is the summary for the list of
commands. What follows a line of four dashes appears only in the man page. Blank lines divide the text into blocks:

    # An optional heading
    A paragraph, on as many lines as it needs.

    # Another heading
      term  An indented block is a list. Two spaces end the term,
        and a line that is indented further continues the row.
      -  A dash as the term is a bullet.
      gpuhc status --problems

A row that is only a term, like the last one, is a command line.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from typer.core import TyperCommand, TyperGroup

FOLDER = Path(__file__).with_name("help")
EXAMPLES = "Examples"

Row = tuple[str, str]


class Block(NamedTuple):
    heading: str = ""
    paragraph: str = ""
    rows: tuple[Row, ...] = ()


class HelpText(NamedTuple):
    brief: list[Block]
    detail: list[Block]

    @property
    def summary(self) -> str:
        return self.brief[0].paragraph


def _block(text: str) -> Block:
    heading = ""
    if text.startswith("# "):
        heading, _, text = text.removeprefix("# ").partition("\n")
    if not text.startswith("  "):
        return Block(heading, " ".join(text.split()))
    rows = (line.strip().partition("  ") for line in re.sub("\n {3,}", " ", text).splitlines())
    return Block(heading, rows=tuple((term, meaning.strip()) for term, _, meaning in rows))


def read(name: str) -> HelpText:
    """Return the help of a command, such as "status" or "config show"."""
    brief, _, detail = (FOLDER / f"{name.replace(' ', '-')}.txt").read_text("utf-8").partition("\n----\n")
    return HelpText(*([_block(one) for one in part.strip("\n").split("\n\n") if one] for part in (brief, detail)))


def usage(context: Any) -> str:
    """Return what follows the command's name. Typer's braces around a required argument would read as a choice."""
    return re.sub("[{}]", "", " ".join(context.command.collect_usage_pieces(context)))


def options(context: Any) -> tuple[Row, ...]:
    """Return the command's arguments and options, with Typer's ranges, such as 1<=x<=4, in words."""
    parameters = sorted(context.command.params, key=lambda parameter: parameter.param_type_name != "argument")
    records = filter(None, (parameter.get_help_record(context) for parameter in parameters))
    return tuple(
        (term, re.sub(r"(\d+)<=x<=", r"\1 to ", meaning).replace("x>=", "at least ").replace("  [", " ["))
        for term, meaning in records
    )


def with_options(blocks: Iterable[Block], rows: tuple[Row, ...]) -> Iterator[Block]:
    """Put the options after the examples."""
    for block in blocks:
        yield block
        if block.heading == EXAMPLES and rows:
            yield Block("Options", rows=rows)


def _write_command_line(formatter: Any, line: str) -> None:
    lines = textwrap.wrap(
        line, formatter.width - 2, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False
    )
    formatter.write(" \\\n".join(lines) + "\n")


class Command(TyperCommand):
    """A command whose --help comes from its file in help/."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        program, _, name = ctx.command_path.partition(" ")
        formatter.write_usage(ctx.command_path, usage(ctx))
        for heading, paragraph, rows in with_options(read(name).brief, options(ctx)):
            formatter.write_paragraph()
            if heading:
                formatter.write_heading(heading)
            with formatter.indentation():
                if paragraph:
                    formatter.write_text(paragraph)
                elif heading == EXAMPLES:
                    for line, _ in rows:
                        _write_command_line(formatter, line.replace("gpuhc", program, 1))
                else:
                    formatter.write_dl(rows, col_max=22)


class Group(TyperGroup):
    """Lists its commands under headings. Their summaries come from help/, so no command is imported for that."""

    headings: ClassVar[Mapping[str, Iterable[str]]] = {}

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        offered, parents = self.list_commands(ctx), ctx.command_path.split()[1:]
        width = max(map(len, offered))
        for heading, names in (self.headings or {"Commands": offered}).items():
            if listed := [name for name in names if name in offered]:
                with formatter.section(heading):
                    formatter.write_dl([(n.ljust(width), read(" ".join([*parents, n])).summary) for n in listed])
        formatter.write_paragraph()
        formatter.write_text(f"See {ctx.command_path} COMMAND --help, or man gpuhc for the full reference.")
