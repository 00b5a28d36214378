"""Print the man page, which is made of the texts in help/: python -m slurm_gpuhealth.cli.man_page >etc/gpuhc.8"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import typer

from slurm_gpuhealth import __version__
from slurm_gpuhealth.cli import help_text
from slurm_gpuhealth.cli.help_text import Block, Row
from slurm_gpuhealth.cli.main import COMMANDS, GROUPS, load_command

_TITLE = f'.TH GPUHC 8 "2026-12-31" "gpuhc {__version__}" "System Manager\'s Manual"'
_ESCAPES = str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "~": r"\(ti", "^": r"\(ha"})
_DESCRIBED_ONCE = ("--config FILE", "--json")


def _roff(text: str) -> str:
    """Escape text. A line that starts with a dot would be a request."""
    return (r"\&" if text.startswith(".") else "") + text.translate(_ESCAPES)


def _rows(rows: Iterable[Row], indent: str = "") -> Iterator[str]:
    for term, meaning in rows:
        if not meaning:
            yield from (".TP", _roff(term))
        elif term == "-":
            yield from (r".IP \(bu 2", _roff(meaning))
        else:
            yield from (f".TP {indent}".strip(), rf"\fB{_roff(term)}\fR", _roff(meaning))


def _sections(blocks: Iterable[Block]) -> Iterator[str]:
    for heading, paragraph, rows in blocks:
        yield f".SH {_roff(heading)}" if heading else ".PP"
        yield from [_roff(paragraph)] if paragraph else _rows(rows)


def _list_of_commands() -> Iterator[str]:
    yield ".SH COMMANDS"
    for heading, names in GROUPS.items():
        yield from (f".SS {_roff(heading)}", ".PD 0")
        yield from _rows(((name, help_text.read(name).summary) for name in names), "12")
        yield ".PD"


def _command(name: str, command: Any) -> Iterator[str]:
    if inner := getattr(command, "commands", None):
        yield from (line for word, one in inner.items() for line in _command(f"{name} {word}", one))
        return
    context, text = typer.Context(command, info_name=name), help_text.read(name)
    options = tuple(row for row in help_text.options(context) if row[0] not in _DESCRIBED_ONCE)
    yield ".SS " + _roff(f"gpuhc {name} {help_text.usage(context)}")
    for heading, paragraph, rows in (*help_text.with_options(text.brief, options), *text.detail):
        yield from (".PP", rf"\fI{_roff(heading)}:\fR") if heading else (".PP",)
        if paragraph:
            yield _roff(paragraph)
        else:
            yield from (".RS 2", ".PD 0", *_rows(rows), ".PD", ".RE")


def commands() -> dict[str, Any]:
    return {name: load_command(name) for name in COMMANDS}


def page() -> str:
    before, after = help_text.read("man page")
    reference = (line for item in commands().items() for line in _command(*item))
    parts = (*_sections(before), *_list_of_commands(), ".SH COMMAND REFERENCE", *reference, *_sections(after))
    return "\n".join((_TITLE, ".nh", ".ad l", *parts))


if __name__ == "__main__":
    print(page())
