"""How long `dcgmi diag -r 1` takes on this node, so that an Epilog does not delay the next job with a slow one."""

from __future__ import annotations

from slurm_gpuhealth.node.context import Node

_MEMO = "diag_seconds"


def learn(node: Node, seconds: float, *, finished: bool) -> None:
    """A diag that was stopped shows only that it takes longer than that."""
    if finished or seconds > (node.store.memo(_MEMO) or 0):
        node.save(memos={_MEMO: seconds})


def fits_the_epilog(node: Node) -> bool:
    epilog = node.config.epilog
    return bool((node.store.memo(_MEMO) or 0) < min(epilog.diag_budget, epilog.deadline))
