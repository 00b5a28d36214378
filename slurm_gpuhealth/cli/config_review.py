"""Find names in a valid config that refer to nothing: checks, programs, nodes, partitions and features."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from slurm_gpuhealth import process
from slurm_gpuhealth.config import values
from slurm_gpuhealth.config.layers import Block, Layer
from slurm_gpuhealth.config.load import ConfigFile, node_name
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.explain.words import words
from slurm_gpuhealth.model.nodes import NodeState

_NUMBERED = re.compile("(xid|sxid|dcgm|leftover)[0-9]+")


def _layers(file: ConfigFile) -> list[tuple[str, Layer]]:
    return [("", file.top), *((f"{block.name}.", block.layer) for block in file.blocks)]


def _hint(word: str, known: set[str]) -> str:
    return f"; did you mean {near}?" if (near := values.likely(word, sorted(known))) else ""


def unknown_checks(file: ConfigFile) -> Iterator[str]:
    site_checks = [(where, check) for where, layer in _layers(file) for check in layer.get("", {}).get("checks", ())]
    known = {"all", *words(), *(check.name for _, check in site_checks)}
    for where, layer in _layers(file):
        for name in layer.get("warnings", {}).get("drain", ()):
            if name not in known and not _NUMBERED.fullmatch(name):
                yield f"{where}warnings.drain: there is no check {name}, so it drains nothing{_hint(name, known)}"
    for where, check in site_checks:
        program = check.command[0]
        try:
            if "{node}" not in program:
                process.find_program(program, program if os.path.isabs(program) else None)
        except ProgramError:
            yield f"{where}checks: {check.name} runs {program}, which is not on this machine"


def _unknown_in(block: Block, fleet: Mapping[str, NodeState]) -> Iterator[str]:
    partitions = {name for state in fleet.values() for name in state.partitions}
    features = {name for state in fleet.values() for name in state.features}
    for key, names, known in (("partition", block.partitions, partitions), ("feature", block.features, features)):
        for name in names:
            if name not in known:
                yield f"{block.name}.{key}: no node has the {key} {name}{_hint(name, known)}"
    # A block may also be for the head node, which is in no partition.
    for part in block.match.without_any_of({*fleet, node_name()}) if block.match else ():
        yield f"{block.name}.match: {part} names no node of any partition"


def unknown_nodes(file: ConfigFile, fleet: Mapping[str, NodeState]) -> Iterator[str]:
    for block in file.blocks:
        problems = list(_unknown_in(block, fleet))
        yield from problems
        if not problems and block.by_group and not any(block.is_for(s.name, s.definition) for s in fleet.values()):
            yield f"{block.name}: no node fits all of its match, partition and feature"
