"""Slurm's node lists, such as node[01-08],gpu[1,3]-[1-2].

Hooks match their node against these without expanding them, and without the cost of importing ClusterShell.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection

MAX_LENGTH = 1_000_000

_Range = tuple[int, int, int]  # first, last, width
_Part = str | list[_Range]

_NAME = r"(?:[A-Za-z0-9_.-]|\[[^\[\]]*\])+"


def _ranges(text: str) -> list[_Range]:
    ranges = []
    for item in text.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item.strip())
        if not found:
            raise ValueError(f"{item!r} is not a number or a range such as 01-08")
        first, last = int(found[1]), int(found[2] or found[1])
        if first > last:
            raise ValueError(f"the range {item} runs backwards")
        ranges.append((first, last, len(found[1])))
    return ranges


def _matches(parts: list[_Part], name: str) -> bool:
    if not parts:
        return not name
    part, rest = parts[0], parts[1:]
    if isinstance(part, str):
        return name.startswith(part) and _matches(rest, name[len(part) :])
    for end in range(1, len(name) - len(name.lstrip("0123456789")) + 1):
        number = int(name[:end])
        fits = any(low <= number <= high and name[:end] == f"{number:0{width}}" for low, high, width in part)
        if fits and _matches(rest, name[end:]):
            return True
    return False


def _size(part: _Part) -> int:
    return 1 if isinstance(part, str) else sum(high - low + 1 for low, high, _ in part)


class NodeList:
    def __init__(self, text: str) -> None:
        """Parse a node list. Raises ValueError, saying what is wrong."""
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
        stray = re.sub(_NAME, "", text).replace(",", "").split()
        if stray:
            unmatched = stray[0][0] in "[]"
            raise ValueError("its brackets do not match" if unmatched else f"it contains {stray[0][0]!r}")
        self._written: list[str] = re.findall(_NAME, text)
        self._patterns: list[list[_Part]] = []
        for name in self._written:
            if name[0] in "-.":
                raise ValueError(f"a name cannot start with {name[0]!r}")
            pieces = re.split(r"\[(.*?)\]", name, flags=re.DOTALL)
            self._patterns.append([_ranges(p) if odd % 2 else p for odd, p in enumerate(pieces)])
        if not self._patterns:
            raise ValueError("it names no node")

    def __contains__(self, name: str) -> bool:
        return any(_matches(parts, name) for parts in self._patterns)

    def __str__(self) -> str:
        return ",".join(self._written)

    def for_slurm(self) -> str:
        """Spell out each item that has text after its last bracket, such as n[1-2]-ib, which Slurm 22.05 refuses."""
        return ",".join(item if item.endswith("]") else ",".join(NodeList(item).names()) for item in self._written)

    def without_any_of(self, names: Collection[str]) -> list[str]:
        """Return the items of the list, as they were written, that match none of these names."""

        def has_one(item: NodeList) -> bool:
            if item.size() < len(names):
                return any(name in names for name in item.names())
            return any(name in item for name in names)

        return [item for item in self._written if not has_one(NodeList(item))]

    def size(self) -> int:
        return sum(math.prod(map(_size, parts)) for parts in self._patterns)

    def names(self) -> list[str]:
        """Return each node name once, in the order written."""
        found: dict[str, None] = {}
        for parts in self._patterns:
            names = [""]
            for part in parts:
                if isinstance(part, str):
                    endings = [part]
                else:
                    endings = [f"{n:0{width}}" for low, high, width in part for n in range(low, high + 1)]
                names = [name + ending for name in names for ending in endings]
            found.update(dict.fromkeys(names))
        return list(found)
