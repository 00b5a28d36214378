"""How far the search for a common cause has come, for the processes that wait for its answer."""

from __future__ import annotations

import time

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import causes

# After this many seconds a fault is treated as the node's own, so that a dead search or controller delays little.
PATIENCE = 30


def news(node: Node, after: int, within: float) -> list[tuple[int, Event]]:
    """Return the failures of the last `within` seconds, after event number `after`, that other nodes may have too."""
    events = [] if node.config.dry_run else node.store.events_since(time.time() - within, ("fault", "alert", "rebuild"))
    return [(number, event) for number, event in events if number > after and causes.is_news(event)]


def is_unsettled(node: Node) -> bool:
    return bool(news(node, node.recall(memos.CAUSES_SETTLED), PATIENCE))


def wait(node: Node, position: memos.Memo[int], deadline: Deadline | None = None) -> None:
    """Wait until the search has dealt with the newest failure. `position` is CAUSES_READ or CAUSES_SETTLED."""
    deadline = deadline.within(PATIENCE) if deadline else Deadline.after(PATIENCE)
    while news(node, node.recall(position), PATIENCE) and not deadline.expired:
        time.sleep(0.1)


def own_sightings(node: Node) -> list[Sighting]:
    from slurm_gpuhealth.policy import sightings  # a healthy hook does not need its imports

    return sightings.decoded(node.name, node.recall(memos.SIGHTINGS) or "")
