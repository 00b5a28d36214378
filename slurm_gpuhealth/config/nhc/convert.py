"""Turn a whole nhc.conf into the tables of a gpuhc.toml.

In NHC, all the lines that match a node add up. In gpuhc a block's list replaces the one before it, so nodes that have
the same lines share one block, which has the whole lists. A block lists the nodes that its lines match today, so a node
that is added to the cluster later is in no block.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from slurm_gpuhealth.config import values
from slurm_gpuhealth.config.layers import parse_layer
from slurm_gpuhealth.config.nhc import checks, lines
from slurm_gpuhealth.config.nhc.lines import Line, NotConverted
from slurm_gpuhealth.config.writing import toml_value

Table = dict[str, Any]

# How two lines that give one key are joined. Otherwise lists add up, and the later line wins.
_JOINED: dict[str, Callable[[Any, Any], Any]] = {
    "min_cpus": max,
    "min_memory": lambda *sizes: max(sizes, key=values.size),
    "min_free": lambda *sizes: min(sizes, key=values.size),
    "ib_rate": min,
}


class Remark(NamedTuple):
    line: int
    text: str
    why: str


class Conversion(NamedTuple):
    top: Table
    blocks: list[tuple[list[str], Table]]  # the nodes, and their settings
    converted: int  # lines
    different: list[Remark]  # converted lines that gpuhc checks in another way
    left_out: list[Remark]


def _with_mount(mounts: list[Table], new: Table) -> list[Table]:
    old = next((mount for mount in mounts if mount["path"] == new["path"]), None)
    if old is None:
        return [*mounts, new]
    options = list(dict.fromkeys([*old.get("options", ()), *new.get("options", ())]))
    joined = {**old, **new, **({"options": options} if options else {})}
    return [joined if mount is old else mount for mount in mounts]


def _add(table: Table, more: Table) -> None:
    for key, value in more.items():
        if isinstance(value, dict):
            _add(table.setdefault(key, {}), value)
        elif key == "mounts":
            for mount in value:
                table[key] = _with_mount(table.get(key, []), mount)
        elif isinstance(value, list):
            old = table.get(key, [])
            table[key] = old + [item for item in value if item not in old]
        else:
            table[key] = _JOINED[key](table[key], value) if key in table and key in _JOINED else value


def _sum(settings: Iterable[Table]) -> Table:
    table: Table = {}
    for one in settings:
        _add(table, one)
    # NHC also checks the free space of a read-only mount.
    read_only = {mount["path"] for mount in table.get("mounts", ()) if "ro" in mount.get("options", ())}
    if "writable" in (host := table.get("host", {})):
        host["writable"] = [path for path in host["writable"] if path not in read_only]
    return table


def _beyond(table: Table, top: Table) -> Table:
    """Return what a block must say, so that its nodes have `table` and not `top`."""
    block: Table = {}
    for key, value in table.items():
        if isinstance(value, dict):
            rest: Any = _beyond(value, top.get(key, {}))
        elif key in ("mounts", "checks"):
            rest = [item for item in value if item not in top.get(key, ())]
        else:
            block |= {key: value} if value != top.get(key) else {}
            continue
        block |= {key: rest} if rest else {}
    return block


class _Names:
    """Gives each site check a name of its own, since one replaces another of the same name."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._count: Counter[str] = Counter()

    def give(self, check: Table) -> None:
        if (key := toml_value(check)) not in self._given:
            self._count[name := check["name"]] += 1
            self._given[key] = name if self._count[name] == 1 else f"{name}.{self._count[name]}"
        check["name"] = self._given[key]


def _convert(line: Line, names: _Names) -> tuple[str, checks.Converted]:
    target, words = lines.split(line)
    converted = checks.convert(words)
    for check in converted.settings.get("checks", ()):
        names.give(check)
    try:
        parse_layer(converted.settings, "")
    except ValueError as error:
        raise NotConverted(f"gpuhc would refuse it: {error}") from None
    return target, converted


def _blocks(rules: Sequence[tuple[frozenset[str] | None, Table]], top: Table) -> list[tuple[list[str], Table]]:
    common = [number for number, (nodes, _) in enumerate(rules) if nodes is None]
    own: dict[str, list[int]] = {}
    for number, (nodes, _) in enumerate(rules):
        for node in nodes or ():
            own.setdefault(node, []).append(number)
    with_same_lines: dict[tuple[int, ...], list[str]] = {}
    for node in sorted(own):
        with_same_lines.setdefault(tuple(own[node]), []).append(node)
    blocks: dict[str, tuple[list[str], Table]] = {}
    for numbers, members in with_same_lines.items():
        if block := _beyond(_sum(rules[number][1] for number in sorted([*common, *numbers])), top):
            blocks.setdefault(toml_value(block), ([], block))[0].extend(members)
    return list(blocks.values())


def convert(text: str, cluster: Collection[str]) -> Conversion:
    """`cluster` is the set of all nodes' names, which patterns are matched against. It is empty if they are unknown."""
    rules: list[tuple[frozenset[str] | None, Table]] = []
    targets: dict[str, frozenset[str] | None] = {}
    names, different, left_out = _Names(), [], []
    for line in lines.lines(text):
        try:
            target, converted = _convert(line, names)
            if converted.settings and target not in targets:
                targets[target] = lines.nodes_of(target, cluster)
        except NotConverted as error:
            left_out.append(Remark(*line, str(error)))
            continue
        rules.append((targets.get(target), converted.settings))
        if converted.differences:
            different.append(Remark(*line, "; ".join(converted.differences)))
    top = _sum(settings for nodes, settings in rules if nodes is None)
    return Conversion(top, _blocks(rules, top), len(rules), different, left_out)
