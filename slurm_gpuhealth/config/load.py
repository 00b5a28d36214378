"""Find the config file, and apply one node's [[nodes]] blocks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from slurm_gpuhealth.config import stored_definition
from slurm_gpuhealth.config.layers import CODE_TABLES, LISTS, Block, Layer, parse_blocks, parse_layer, with_node
from slurm_gpuhealth.config.settings import DEFAULT_DIR, FILE_NAME, Config
from slurm_gpuhealth.config.text import parse_toml, read_trusted
from slurm_gpuhealth.errors import ConfigError
from slurm_gpuhealth.model.nodes import Definition, NodeState

__all__ = ["ConfigFile", "find", "load", "load_own", "node_name", "read_trusted"]


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def find(option: str | None = None) -> str | None:
    """Return the config file that was asked for, or else the default one if it exists."""
    if asked := option or os.environ.get("GPUHC_CONFIG"):
        return os.path.abspath(asked)
    default = os.path.join(DEFAULT_DIR, FILE_NAME)
    return default if os.path.lexists(default) else None


def load(file: str | None, node: str | None = None) -> Config:
    """Return the settings of the node that this runs on. A mistake anywhere in the file raises ConfigError."""
    return ConfigFile(file).on_node(node or node_name())


def load_own(file: str | None, node: str | None = None) -> Config:
    """Return the settings of the node that this runs on. A mistake in the block of other nodes does no harm."""
    return ConfigFile(file, strict=False).on_node(node or node_name())


class ConfigFile:
    """A parsed config file. Unless it is `strict`, mistakes in [[nodes]] blocks are only listed in `mistakes`."""

    def __init__(self, file: str | None, *, strict: bool = True) -> None:
        self.file = file
        self.fleet: Mapping[str, NodeState] = {}  # a head node's source of each node's partitions and features
        self._shared: dict[tuple[str, ...], Config] = {}
        try:
            document = parse_toml(read_trusted(file)) if file else {}
            self.blocks = parse_blocks(document.pop("nodes", []))
            self.top = parse_layer(document, "")
        except ValueError as error:
            raise ConfigError(f"{file}: {error}") from None
        self.mistakes = [mistake for block in self.blocks for mistake in block.mistakes]
        self.by_group = any(block.by_group for block in self.blocks)
        if strict:
            self._refuse(self.blocks)

    def _refuse(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.mistakes:
                raise ConfigError(f"{self.file}: {block.mistakes[0]}")

    def blocks_for(self, node: str, definition: Definition | None) -> list[Block]:
        return [block for block in self.blocks if block.is_for(node, definition)]

    def for_node(self, node: str) -> Config:
        """Return any node's settings as a head node sees them. A key with a mistake is left out."""
        state = self.fleet.get(node)
        return self.settings(node, self.blocks_for(node, state.definition if state else None))

    def for_nodes_like(self, node: str) -> Config:
        """Return `for_node`, but with {node} left as it is. It is made once for all nodes with the same blocks."""
        state = self.fleet.get(node) if self.by_group else None
        blocks = self.blocks_for(node, state.definition if state else None)
        if (names := tuple(block.name for block in blocks)) not in self._shared:
            self._shared[names] = self.settings("{node}", blocks)
        return self._shared[names]

    def on_node(self, node: str, definition: Definition | None = None, *, despite_mistakes: bool = False) -> Config:
        """Return the settings of the node that this runs on, by its stored definition unless one is given."""
        if self.by_group and definition is None:
            definition = stored_definition.read(self.for_node(node))
        blocks = self.blocks_for(node, definition)
        if not despite_mistakes:
            self._refuse(blocks)
        config = self.settings(node, blocks)
        if definition is None and (open_blocks := [b for b in self.blocks if b.by_group and b.may_be_for(node)]):
            from slurm_gpuhealth.config.provisional import provisional

            # A block with a mistake stops the checks of its nodes, and this node may turn out to be one of them.
            dry_run = config.dry_run or any(block.mistakes for block in open_blocks)
            return provisional(config._replace(dry_run=dry_run), [block.layer for block in open_blocks])
        return config

    def settings(self, node: str, blocks: Iterable[Block]) -> Config:
        """Apply the top of the file to the defaults, and then these blocks. A later block wins, key by key."""
        config = Config(node, self.file, by_group=self.by_group)
        for layer in (self.top, *(block.layer for block in blocks)):
            config = _applied(config, layer)
        log_file = config.log.file or os.path.join(config.state_dir, "gpuhc.log")
        return config._replace(log=config.log._replace(file=log_file))


def _applied(config: Config, layer: Layer) -> Config:
    for section, given in layer.items():
        filled: dict[Any, Any] = {key: with_node(value, config.node) for key, value in given.items()}
        for key in () if section else filled.keys() & LISTS:  # they add up, and replace one of the same name
            filled[key] = tuple({one[0]: one for one in (*getattr(config, key), *filled[key])}.values())
        if section:
            old = getattr(config, section)
            filled = {section: {**old, **filled} if section in CODE_TABLES else old._replace(**filled)}
        config = config._replace(**filled)
    return config
