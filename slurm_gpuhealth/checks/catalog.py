"""Tables that ship as data. They are read only when there is something to look up."""

from __future__ import annotations

import os
from functools import cache


@cache
def table(name: str) -> dict[int, tuple[str, ...]]:
    """Return the rows of data/NAME.tsv, by the code in their first column."""
    with open(os.path.join(os.path.dirname(__file__), "data", f"{name}.tsv"), encoding="utf-8") as file:
        rows = [line.rstrip("\n").split("\t") for line in file if line[0].isdecimal()]
    return {int(code): tuple(rest) for code, *rest in rows}
