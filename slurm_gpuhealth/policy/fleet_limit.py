"""How many nodes may be out at once on circumstantial evidence, or for a sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection

from slurm_gpuhealth.model.findings import Basis
from slurm_gpuhealth.model.incidents import AT_WORK
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import reasons
from slurm_gpuhealth.policy.ownership import Owner, owner


def slots(limit: int | str, nodes: int, at_least: int = 2) -> int:
    """Return how many nodes may be out. `limit` is a count, or a share such as "10%" that gives `at_least` or more."""
    return limit if isinstance(limit, int) else max(at_least, int(float(limit[:-1]) * nodes / 100))


def _has_gpus(name: str, nodes: Collection[NodeState]) -> bool:
    own = [node for node in nodes if node.name == name]
    # Slurm does not list a node that is in no partition. It is taken for a GPU node if the cluster has any.
    return any(node.gpus for node in own or nodes)


def peers(name: str, nodes: Collection[NodeState]) -> list[NodeState]:
    """Return the nodes of which a share is taken: the powered-up nodes of this node's kind, itself included."""
    has_gpus = _has_gpus(name, nodes)
    return [node for node in nodes if bool(node.gpus) == has_gpus and not node.powered_down]


def _our_reason(node: NodeState) -> reasons.Parsed | None:
    """Return the reason of a node that gpuhc has drained and does not hold."""
    reason = reasons.parse(node.reason) if owner(node) is Owner.US else None
    return reason if reason and reason.hold is None else None


def is_circumstantial_drain(node: NodeState) -> bool:
    reason = _our_reason(node)
    return bool(reason and reason.fault and reason.fault.basis is Basis.CIRCUMSTANTIAL)


def is_under_test(node: NodeState) -> bool:
    """Whether gpuhc has drained the node only to test it, with no fault or hold."""
    reason = _our_reason(node)
    return bool(reason and reason.fault is None and reason.stage in AT_WORK)


def is_unlimited(limit: int | str) -> bool:
    return isinstance(limit, str) and float(limit[:-1]) >= 100


class Standing(NamedTuple):
    """All that the limit needs to know of one node. A fleet has few different ones, so they are counted."""

    partitions: tuple[str, ...]
    has_gpus: bool
    powered_down: bool
    takes_a_place: bool  # a node that was drained and has since been powered down still does
    in_service: bool  # a powered-down node is, since Slurm starts it for a job
    under_test: bool
    out_without_fault: bool


def standing(node: NodeState, *, takes_a_place: bool) -> Standing:
    in_service, reason = node.flags.isdisjoint({"DRAIN", "DOWN", "FAIL"}), _our_reason(node)
    tested = (is_under_test(node), not reason.fault) if reason else (False, False)
    return Standing(node.partitions, bool(node.gpus), node.powered_down, takes_a_place, in_service, *tested)


def _is_last_in_service(own: Standing, partition: Counter[Standing]) -> bool:
    """A bench drains all its nodes at once. To one of those, the others are in service, as they are about to return."""
    others = partition - Counter([own])
    if own.under_test and any(other.out_without_fault for other in others):
        return False
    return bool(others) and not any(other.in_service for other in others)


def why_full_among(limit: int | str, own: Standing, fleet: Counter[Standing], at_least: int = 2) -> str | None:
    """Return why a node may not be taken out, in words that follow the limit's name, or None if it may.

    A share applies separately to the nodes with GPUs and to those without, both in the cluster and in each of the
    node's partitions. A count applies to all nodes together. Any limit but 100% keeps the last node of a partition
    in service.
    """

    def is_full(group: Counter[Standing]) -> bool:
        taken = sum(count for one, count in group.items() if one.takes_a_place)
        return taken >= slots(limit, sum(count for one, count in group.items() if not one.powered_down), at_least)

    if is_unlimited(limit):
        return None
    is_share = isinstance(limit, str)
    kind = Counter({one: count for one, count in fleet.items() if one.has_gpus == own.has_gpus})
    if is_full(kind if is_share else fleet):
        return "is reached"
    for partition in own.partitions:
        members = Counter({one: count for one, count in kind.items() if partition in one.partitions})
        if is_share and is_full(members):
            return f"is reached in partition {partition}"
        if _is_last_in_service(own, members):
            return f"keeps the last node of partition {partition} in service"
    return None


def why_full(
    limit: int | str, name: str, nodes: Collection[NodeState], counts: Callable[[NodeState], bool], at_least: int = 2
) -> str | None:
    """Apply `why_full_among` to Slurm's nodes. `counts` says whether a node takes up a place."""
    standings = {node.name: standing(node, takes_a_place=counts(node)) for node in nodes}
    unlisted = standing(NodeState(name, frozenset(), gpus=int(_has_gpus(name, nodes))), takes_a_place=False)
    return why_full_among(limit, standings.get(name, unlisted), Counter(standings.values()), at_least)
