"""Take a place under the fleet limit before draining on circumstantial evidence.

A node that cannot count the others does not drain. The limit can still be passed by nodes that were out of service
for another cause when their circumstantial failure appeared.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import confirmation, fleet_limit, pacing
from slurm_gpuhealth.policy.ownership import Owner, owner
from slurm_gpuhealth.slurm import fleet_lock
from slurm_gpuhealth.slurm.client import Slurm

# Less than the minute that the fleet's lock lasts.
_TIME = 40
_KEPT = 2 * 3600  # twice the longest pause
# A controller that lists one node in time, but not all, is taken for a large and busy one.
_FLEET_IF_UNREAD = 1000
_NOT_COUNTED = "not drained, as fleet.max_drains could not be checked"


def _why_full(config: Config, nodes: Collection[NodeState]) -> str | None:
    return fleet_limit.why_full(config.fleet.max_drains, config.node, nodes, fleet_limit.is_circumstantial_drain)


def has_room(config: Config, nodes: Collection[NodeState]) -> bool:
    return _why_full(config, nodes) is None


class _Refusal(NamedTuple):
    """Why a node got no place. It stands for a while, since each try reads every node of the cluster."""

    limit: int | str
    why: str
    is_full: bool  # or else the lock was taken, or Slurm did not answer
    tries: int = 1
    time: float = 0
    pause: float = 0


def _last_refusal(node: Node) -> _Refusal | None:
    """Return the last refusal, unless it is old or the limit has been changed since."""
    if not (stored := node.recall(memos.NO_PLACE)):
        return None
    last = _Refusal(*stored)
    return last if last.limit == node.config.fleet.max_drains and 0 <= time.time() - last.time < _KEPT else None


def _remember(node: Node, refusal: _Refusal, fleet: int) -> None:
    tries = last.tries + 1 if (last := _last_refusal(node)) else 1
    if pause := pacing.pause_for_a_place(node.name, tries, fleet):
        node.remember(memos.NO_PLACE, refusal._replace(tries=tries, time=time.time(), pause=pause))


def _downgraded(seen: Observation, why: str) -> Observation:
    return seen._replace(
        findings=[confirmation.downgrade(f, why) if f.status is Status.FAILURE else f for f in seen.findings]
    )


def _refused(seen: Observation, refusal: _Refusal) -> Observation:
    if not refusal.is_full:
        return _downgraded(seen, f"{_NOT_COUNTED}: {refusal.why}")
    summary = f"fleet.max_drains ({refusal.limit}) {refusal.why}, so this node is not drained"
    return _downgraded(seen, "over the fleet limit").plus([Finding("fleet_limit", Status.WARNING, summary)])


def _take_a_place(node: Node, slurm: Slurm, held: ExitStack, patience: Deadline) -> _Refusal | None:
    """Take a place, and leave the fleet's lock in `held`. Otherwise return why there is none."""
    limit, fleet, why = node.config.fleet.max_drains, _FLEET_IF_UNREAD, ""

    def count(nodes: Collection[NodeState]) -> bool:
        nonlocal fleet, why
        fleet, why = len(nodes), _why_full(node.config, nodes) or ""
        return not why

    try:
        if fleet_limit.is_unlimited(limit) or held.enter_context(fleet_lock.slot(slurm, node.name, count, patience)):
            return None
        refusal = _Refusal(limit, why, is_full=True)
    except SlurmError as error:
        refusal = _Refusal(limit, str(error), is_full=False)
    _remember(node, refusal, fleet)
    return refusal


@contextmanager
def within_limit(manager: IncidentManager, node: Node, seen: Observation, deadline: Deadline) -> Iterator[Observation]:
    """Yield `seen`, with its failures made warnings if the fleet limit has no room. Drain inside the block."""
    last = _last_refusal(node)
    if last and time.time() < last.time + last.pause and not manager.incident:
        yield _refused(seen, last)
        return
    patience = deadline.within(min(_TIME, deadline.remaining) / 2)
    with ExitStack() as held:
        try:
            whose = owner(manager.read_slurm())
        except SlurmError as error:
            seen = _downgraded(seen, f"{_NOT_COUNTED}: {error}")
        else:
            if whose is Owner.OTHER and not manager.incident:
                seen = _downgraded(seen, "the node is already out of service for someone else's reason")
            elif whose is Owner.NOBODY and (refusal := _take_a_place(node, manager.slurm, held, patience)):
                if refusal.is_full:
                    manager.close(Event("close", "someone resumed it, and fleet.max_drains allows no new drain"))
                seen = _refused(seen, refusal)
        yield seen
