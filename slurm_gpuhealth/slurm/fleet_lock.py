"""A cluster-wide lock, so that only one node at a time checks the fleet limit and drains.

Counting and then draining lets far too many through, since all health checks fire in the same second.
Slurm has no compare-and-swap, but it does refuse a second reservation of the same name.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.slurm.client import Slurm

_NAME = "gpuhc_lock"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.4, 5
# A node that waits for the lock counts again in between, but no faster than this many nodes a second.
_COUNTED_PER_SECOND = 250


def _take(slurm: Slurm, node: str) -> bool:
    try:
        slurm.reserve(_NAME, node)
    except SlurmError as error:
        if "Duplicate" not in str(error):
            raise
        return False
    return True


@contextmanager
def slot(
    slurm: Slurm, node: str, has_room: Callable[[Collection[NodeState]], bool], patience: Deadline
) -> Iterator[bool]:
    """Yield whether the fleet limit has room.

    If it has, the lock is held until the block ends, so drain inside it. The reservation lasts a minute, so a holder
    that dies blocks the others for no longer than that. After an error it is left to expire, since a DRAIN that timed
    out may yet be applied.

    A change to a reservation ends Slurm's backfill pass, so only a node that has seen room asks for the lock.
    """
    pause, next_count = _FIRST_PAUSE, Deadline.after(0)
    while True:
        if next_count.expired:
            nodes = slurm.nodes().values()
            if not has_room(nodes):
                yield False
                return
            next_count = Deadline.after(len(nodes) / _COUNTED_PER_SECOND)
        if _take(slurm, node):
            yield has_room(slurm.nodes().values())
            with suppress(SlurmError):
                slurm.release(_NAME)
            return
        if patience.expired:
            raise SlurmError(f"another node holds the fleet lock, the reservation {_NAME}")
        time.sleep(min(random.uniform(pause / 2, pause), patience.remaining))
        pause = min(2 * pause, _LONGEST_PAUSE)
