"""When a node calls the controller, so that the nodes of a fleet do not all call together."""

from __future__ import annotations

import zlib

_HOUR = 3600
# A read of all nodes or all jobs costs the controller in proportion to their number, and so do the pauses between.
_NODES_PER_SECOND = 50


def position(node: str) -> float:
    """Return a number from 0 to 1 that a hash of the name gives this node."""
    return zlib.crc32(node.encode()) / 2**32


def next_turn(node: str, after: float, period: float) -> float:
    """Return the node's first turn after that time. It has one in each period, at a moment of its own."""
    return after + period - (after - position(node) * period) % period


def backoff(node: str, tries: int, first: float, longest: float) -> float:
    """Return the pause after that many failed tries. It doubles each time, and each node waits 50% to 100% of it."""
    return min(first * 2.0 ** min(tries - 1, 32), longest) * (1 + position(node)) / 2


def pause_for_a_place(node: str, tries: int, fleet: int) -> float:
    """Return how long a node that got no place under the fleet limit waits. In a small fleet it does not."""
    return backoff(node, tries, fleet // _NODES_PER_SECOND, min(fleet, _HOUR))


def pause_for_jobs(fleet: int) -> float:
    """Return how long a node under test waits between two looks for the jobs that want it."""
    return min(fleet / _NODES_PER_SECOND, 120)
