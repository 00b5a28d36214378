"""Each node shows its NVLink clique in its Extra field, so that a head node can compare it with its block's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import extra

KEY = "clique"


def of(state: NodeState) -> str:
    return extra.read(state.extra, KEY)


def _is_up(state: NodeState) -> bool:
    return not state.powered_down and state.flags.isdisjoint({"DOWN", "NOT_RESPONDING", "FUTURE"})


def strays(block: str, nodes: Iterable[NodeState]) -> dict[str, str]:
    """Return a warning for each node of a block that is not in the block's clique.

    A node that is not up is left out, since what it shows may be old.
    """
    cliques = {state.name: one_line(of(state), 40) for state in nodes if of(state) and _is_up(state)}
    ranked = Counter(cliques.values()).most_common()
    if len(ranked) in (1, len(cliques)):
        return {}  # if no two nodes share a clique, their NVLinks do not join them at all
    (usual, size), (_, second) = ranked[:2]
    if size == second:
        return dict.fromkeys(cliques, f"clique differs within block {block}, which has {len(ranked)} NVLink cliques")
    return {
        name: f"clique is {clique}, but {size} nodes of block {block} are in {usual}"
        for name, clique in cliques.items()
        if clique != usual
    }
