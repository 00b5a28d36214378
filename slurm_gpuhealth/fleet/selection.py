"""Which nodes a command is for, and whether this user may change them."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Iterable, Mapping, Sequence

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.slurm.client import Slurm

MAX_NODES = 100_000
_LAST_NUMBER = re.compile(r"(.*?)([0-9]+)([^0-9]*)")


def fold(names: Iterable[str]) -> str:
    """Return a short list for people and for gpuhc. Slurm needs `fold_for_slurm`."""
    if len(listed := list(names)) == 1:
        return listed[0]  # this spares the import
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    # ClusterShell takes far longer over a name than over a number in brackets.
    numbers: dict[tuple[str, str], list[str]] = {}
    others = []
    for name in listed:
        if found := _LAST_NUMBER.fullmatch(name):
            numbers.setdefault((found[1], found[3]), []).append(found[2])
        else:
            others.append(name)
    lists = [f"{start}[{','.join(between)}]{end}" for (start, end), between in numbers.items()]
    return str(NodeSet.fromlist(lists + others, resolver=RESOLVER_NOGROUP))


def fold_for_slurm(names: Iterable[str]) -> str:
    return NodeList(fold(names)).for_slurm()


def expand(lists: Sequence[str]) -> list[str]:
    text = ",".join(lists)
    try:
        nodes = NodeList(text)
        if nodes.size() > MAX_NODES:
            raise ValueError(f"it names more than {MAX_NODES:,} nodes")
    except ValueError as error:
        raise UsageError(f"bad node list {one_line(text, 80)!r}: {error}; write one such as node[01-08]") from None
    return nodes.names()


def select(slurm: Slurm, lists: Sequence[str], partition: str | None = None) -> list[NodeState]:
    """Return the named nodes, or all if none is named, limited to the partition if one is given."""
    names = expand(lists) if lists else None
    return select_from(slurm.nodes(), names, partition)


def select_from(known: Mapping[str, NodeState], names: Sequence[str] | None, partition: str | None) -> list[NodeState]:
    if unknown := [name for name in names or () if name not in known]:
        raise UsageError(f"no Slurm partition contains {one_line(fold(unknown[:1000]), 120)}; sinfo -N lists the nodes")
    chosen = [known[name] for name in names or sorted(known)]
    if partition is None:
        return chosen
    partitions = {name for state in known.values() for name in state.partitions}
    wanted = set(partition.split(","))
    if missing := wanted - partitions:
        raise UsageError(
            f"Slurm has no partition {one_line(min(missing), 60)!r} with nodes; it has {', '.join(sorted(partitions))}"
        )
    return [state for state in chosen if wanted.intersection(state.partitions)]


def administrator(slurm: Slurm) -> str:
    """Return the caller's name for the history, or raise UsageError if the caller is not an administrator.

    Only the user that slurmd runs as can reach a node's store.
    """
    uid = os.geteuid()
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = f"user {uid}"
    if uid and uid != slurm.slurmd_uid():
        raise UsageError(f"{name} may not do this: it needs root, so run it with sudo or sudo gpuhc-operator")
    behind = os.environ.get("SUDO_USER")
    return one_line(f"{behind} as {name}" if behind else name, 80)
