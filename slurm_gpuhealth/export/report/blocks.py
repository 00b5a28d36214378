"""The blocks that a report section is made of. draw.js draws each kind, and never treats text as HTML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from slurm_gpuhealth.export.report.figures import Series

Block = dict[str, Any]
# "node" links to the node's timeline, "hours" is a duration, and "bar" is a number with a bar beside it.
# "gpu" links to a GPU's failures, and "value" is a figure that is already text.
Column = Literal["text", "code", "node", "gpu", "value", "number", "hours", "time", "bar"]
Colour = Literal["failure", "hold", "main", "quiet"]


class Line(NamedTuple):
    label: str
    colour: Colour
    values: Series


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


def table(
    title: str,
    columns: Mapping[str, Column],
    rows: Sequence[Sequence[object]],
    *,
    empty: str,
    note: str = "",
    wide: bool = False,
    shown: int = 10,
    limit: int | None = None,
) -> Block:
    """Return a table block. A long table shows its first `shown` rows, and a button for the rest.

    Rows beyond `limit` are left out of the file, and the note says so.
    """
    if limit is not None and len(rows) > limit:
        note = f"{note} These are the first {limit:,} of {len(rows):,}."
    shape = {"columns": list(columns.items()), "rows": rows[:limit], "shown": shown}
    return {"kind": "table", "title": title, "note": note, "empty": empty, "wide": wide, **shape}


def chart(
    title: str,
    style: Literal["bars", "lines"],
    lines: Sequence[Line],
    *,
    empty: str,
    unit: str = "",
    note: str = "",
) -> Block:
    """Return a chart block that covers the report's period. Bars are stacked."""
    shape = {"style": style, "unit": unit, "lines": [line._asdict() for line in lines]}
    return {"kind": "chart", "title": title, "note": note, "empty": empty, **shape}


def choice(title: str, blocks: Sequence[Block], *, empty: str, note: str = "") -> Block:
    """Return a block that shows one of `blocks` at a time, chosen by its title."""
    return {"kind": "choice", "title": title, "note": note, "empty": empty, "wide": True, "blocks": blocks}
