"""Parse the layers of a config: the top of the file, and each [[nodes]] block."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from slurm_gpuhealth.config import values
from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.config.schema import MOUNT, SECTIONS, SITE_CHECK, SUITE, XID_VERDICT
from slurm_gpuhealth.config.settings import Mount, SiteCheck, Suite
from slurm_gpuhealth.model.nodes import Definition
from slurm_gpuhealth.model.value import NamedTuple

KEYS = {**SECTIONS, "checks": SITE_CHECK, "suites": SUITE, "mounts": MOUNT}
# The first field of each item names it.
LISTS: dict[str, type[SiteCheck | Suite | Mount]] = {"checks": SiteCheck, "suites": Suite, "mounts": Mount}
CODE_TABLES = ("xid", "sxid")
# A node needs these to find out which partitions and features it has.
_NEEDED_FIRST = ("state_dir", "paths.slurm_bin", "paths.slurm_conf")
# Only the node itself uses these.
_ONLY_FOR_CHECKS = {"expect", "host", "mounts", "checks", "dcgm", "prolog", "epilog", *CODE_TABLES}

Layer = dict[str, dict[Any, Any]]  # parsed values, by section and key


class Block(NamedTuple):
    """A [[nodes]] block. A node must fit each of `match`, `partitions` and `features` that the block has."""

    name: str  # such as nodes[2]
    layer: Layer  # without the keys that have a mistake
    mistakes: tuple[str, ...] = ()
    match: NodeList | None = None
    partitions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    @property
    def by_group(self) -> bool:
        return bool(self.partitions or self.features)

    @property
    def matters_to_a_head_node(self) -> bool:
        """Whether the block sets a key that a head node may use. Asking sinfo for features is slow on a large fleet."""
        names = {*filter(None, self.layer), *self.layer.get("", ())}
        return not names <= _ONLY_FOR_CHECKS

    @property
    def chosen_by(self) -> str:
        given = {
            "match": str(self.match or ""),
            "partition": " or ".join(self.partitions),
            "feature": " or ".join(self.features),
        }
        return ", ".join(f"{key} {value}" for key, value in given.items() if value)

    def may_be_for(self, node: str) -> bool:
        return self.match is None or node in self.match

    def is_for(self, node: str, definition: Definition | None) -> bool:
        if not self.by_group:
            return self.may_be_for(node)
        return (
            definition is not None
            and (not self.partitions or any(name in definition.partitions for name in self.partitions))
            and (not self.features or any(name in definition.features for name in self.features))
            and self.may_be_for(node)
        )


def parse_blocks(tables: object) -> list[Block]:
    return [_block(table, where) for where, table in _tables(tables, "nodes")]


def _block(table: dict[str, Any], where: str) -> Block:
    try:
        block = _chosen_nodes(table, where)
    except ValueError as error:
        return Block(where[:-1], {}, (str(error),))  # it may have been meant for any node
    mistakes = []
    for key, single in _key_by_key(table):
        try:
            if block.by_group and key in _NEEDED_FIRST:
                raise ValueError(
                    f"{where}{key}: cannot be set by partition or feature, because a node needs this key to learn its"
                    " partitions and features; move it to a block that has only match"
                )
            for section, given in parse_layer(single, where).items():
                block.layer.setdefault(section, {}).update(given)
        except ValueError as error:
            mistakes.append(str(error))
    return block._replace(mistakes=tuple(mistakes))


def _key_by_key(table: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, value in table.items():
        if isinstance(value, dict) and value and name and (name in SECTIONS or name in CODE_TABLES):
            yield from ((f"{name}.{key}", {name: {key: item}}) for key, item in value.items())
        else:
            yield name, {name: value}


def _chosen_nodes(table: dict[str, Any], where: str) -> Block:
    """Take the keys that choose the nodes out of the table, and return a block with no settings yet."""
    partitions, features = (_group_names(table, key, where) for key in ("partition", "feature"))
    match = table.pop("match", None)
    if match is None and (partitions or features):
        return Block(where[:-1], {}, (), None, partitions, features)
    if not isinstance(match, str):
        fix = 'write match = "node[01-08]", partition = "gpu" or feature = "h100"'
        raise ValueError(f"{where}match: must name the nodes; {fix}")
    try:
        return Block(where[:-1], {}, (), NodeList(match), partitions, features)
    except ValueError as error:
        raise ValueError(f'{where}match: {error}; write a node list such as "node[01-08]"') from None


def _group_names(table: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    if key not in table:
        return ()
    names = table.pop(key)
    names = names if isinstance(names, list) else [names]
    if not names or not all(isinstance(name, str) and re.fullmatch(r"[^\s,&|*\[\]]+", name) for name in names):
        raise ValueError(
            f'{where}{key}: must be a name, or a list such as ["a", "b"], which matches a node with any of them'
        )
    return tuple(names)


def _tables(blocks: object, name: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the tables of a [[list]], each with the prefix that names it in an error."""
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise ValueError(f"{name}: must be a list of tables; write [[{name.rpartition('.')[2]}]], with double brackets")
    return [(f"{name}[{number}].", block) for number, block in enumerate(blocks, 1)]


def _item(name: str, block: dict[str, Any], where: str) -> SiteCheck | Suite | Mount:
    kind, given = LISTS[name], {key: _value(name, key, value, where) for key, value in block.items()}
    needed = [key for key in kind._fields if key not in kind._field_defaults]
    for key in needed:
        if key not in given:
            raise ValueError(f"{where}{key}: is missing; every {name[:-1]} needs a {' and a '.join(needed)}")
    return kind(**given)


def parse_layer(table: dict[str, Any], where: str) -> Layer:
    layer: Layer = {"": {}}
    for name, value in table.items():
        if name in LISTS:
            layer[""][name] = tuple(_item(name, block, at) for at, block in _tables(value, f"{where}{name}"))
        elif not name or (name not in SECTIONS and name not in CODE_TABLES):
            layer[""][name] = _value("", name, value, where)
        elif not isinstance(value, dict):
            raise ValueError(f"{where}{name}: must be a table; write [{name}] and put its keys below")
        elif name in CODE_TABLES:
            layer[name] = dict(_xid_override(code, verdict, f"{where}{name}") for code, verdict in value.items())
        else:
            layer[name] = {key: _value(name, key, item, f"{where}{name}.") for key, item in value.items()}
    return layer


def _value(section: str, key: str, value: object, where: str) -> Any:
    if key not in KEYS[section]:
        raise ValueError(f"{where}{key if key.isprintable() else ascii(key)}: unknown key; {_key_hint(section, key)}")
    try:
        return KEYS[section][key](value)
    except ValueError as error:
        raise ValueError(f"{where}{key}: {error}") from None


def _key_hint(section: str, key: str) -> str:
    homes = [name for name, keys in SECTIONS.items() if key in keys]
    if homes == [""]:
        return "move it to the top of the file, above the first [section]"
    if homes:
        return "it belongs under " + " or ".join(f"[{name}]" for name in homes)
    known = [*KEYS[section], *(() if section else (*filter(None, SECTIONS), *CODE_TABLES, *LISTS, "nodes"))]
    near = values.likely(key, known)
    return f"did you mean {near}?" if near else f"the keys here are {', '.join(known)}"


def _xid_override(code: str, verdict: object, where: str) -> tuple[int, object]:
    if not re.fullmatch("[0-9]{1,6}", code):
        hint = _key_hint("", code) if code in SECTIONS[""] else 'write one such as 109 = "warning"'
        raise ValueError(f"{where}.{code}: not an XID number; {hint}")
    try:
        return int(code), XID_VERDICT(verdict)
    except ValueError as error:
        raise ValueError(f"{where}.{code}: {error}") from None


def with_node(value: Any, node: str) -> Any:
    """Put the node's name in place of {node}."""
    if type(value) is tuple:
        return tuple(with_node(item, node) for item in value)
    if type(value) is Mount:
        return Mount(*with_node(tuple(value), node))
    return value.replace("{node}", node) if type(value) is str else value
