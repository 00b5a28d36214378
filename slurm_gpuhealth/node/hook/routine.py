"""When the health check of a node in service asks Slurm about it."""

from __future__ import annotations

import time

from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import pacing
from slurm_gpuhealth.policy.ownership import Owner, owner

_HOUR = 3600
_SHORTEST_GAP = 600  # between two hourly calls, when the first was out of turn
_FIRST_PAUSE, _LONGEST_PAUSE = 120, 1800  # between calls while Slurm does not answer
# A node looks for a drain to adopt at every health check for its first _EAGER seconds in service, and then less often.
_EAGER, _LONGEST_QUIET = 300, 900


def is_first(node: Node) -> bool:
    """Whether Slurm has yet to answer in this boot. It may hold a drain of ours that the store does not."""
    return node.recall(memos.ASKED_SLURM)[0] != node.boot_id


def hourly_is_due(node: Node) -> bool:
    asked = node.recall(memos.ASKED_SLURM)[1]
    return is_first(node) or not asked <= time.time() < pacing.next_turn(node.name, asked + _SHORTEST_GAP, _HOUR)


def note_hourly(node: Node) -> None:
    node.remember(memos.ASKED_SLURM, (node.boot_id, time.time()))


def adoption_is_due(node: Node) -> bool:
    """Whether to look for a drain to adopt, which only Slurm can tell of.

    Most follow a boot or another drain. So the longer the node has been in service, the less often it looks.
    """
    if not node.config.recovery.adopt_reasons:
        return False
    boot_id, since, asked = node.recall(memos.IN_SERVICE)
    if boot_id != node.boot_id or asked - since < _EAGER:
        return True
    return not asked <= time.time() < asked + pacing.backoff(node.name, 1, asked - since, _LONGEST_QUIET)


def note_state(node: Node, state: NodeState) -> None:
    if not node.config.recovery.adopt_reasons:
        return
    (boot_id, since, _), now = node.recall(memos.IN_SERVICE), time.time()
    is_quiet = boot_id == node.boot_id and owner(state) is Owner.NOBODY
    node.remember(memos.IN_SERVICE, (node.boot_id, since if is_quiet else now, now))


def is_backing_off(node: Node) -> bool:
    """Whether to leave out the calls that can wait, because the last ones got no answer."""
    misses, missed = node.recall(memos.SLURM_MISSED)
    if misses < 2 or is_first(node):
        return False
    return missed <= time.time() < missed + pacing.backoff(node.name, misses - 1, _FIRST_PAUSE, _LONGEST_PAUSE)


def note_call(node: Node, *, answered: bool) -> None:
    misses = node.recall(memos.SLURM_MISSED)[0]
    if misses or not answered:
        node.remember(memos.SLURM_MISSED, None if answered else (misses + 1, time.time()))
