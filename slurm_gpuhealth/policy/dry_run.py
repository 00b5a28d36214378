"""What a dry run would have drained, and what going live will drain, with the fleet limit applied to both."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from slurm_gpuhealth.model.findings import RankedEnum
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import fleet_limit
from slurm_gpuhealth.policy.ownership import Owner, owner

# The summaries of the two events that bound a spell. They are a stored format.
WOULD_DRAIN = "would drain: "
FAULT_GONE = "would try to return to service: the fault is no longer seen"

Limits = Callable[[str], int | str]  # each node's fleet.max_drains


class Spell(NamedTuple):
    """A period during which a node in a dry run had a fault."""

    node: str
    reasons: tuple[tuple[float, str], ...]  # each reason that it would have had, and from when
    end: float
    drained: float | None = None  # when it would have drained, or None if the fleet limit never had room
    held_back: str | None = None  # why the fleet limit had no room at first

    @property
    def start(self) -> float:
        return self.reasons[0][0]


class Effect(RankedEnum):
    """What turning dry_run off does to a node."""

    DRAINS = "drains"
    HELD_BACK = "held-back"
    ALREADY_OUT = "already-out"
    UNKNOWN = "unknown"


class Forecast(NamedTuple):
    effect: Effect
    reason: str | None
    detail: str | None = None


def _standing(node: NodeState) -> fleet_limit.Standing:
    return fleet_limit.standing(node, takes_a_place=fleet_limit.is_circumstantial_drain(node))


class _Fleet:
    """Slurm's nodes, on which drains are tried out."""

    def __init__(self, nodes: Iterable[NodeState], limits: Limits) -> None:
        self._nodes, self._limits = {node.name: node for node in nodes}, limits
        self._standings = {name: _standing(node) for name, node in self._nodes.items()}
        self._counts = Counter(self._standings.values())

    def put(self, node: NodeState) -> None:
        self._counts[self._standings[node.name]] -= 1
        self._nodes[node.name], self._standings[node.name] = node, _standing(node)
        self._counts[self._standings[node.name]] += 1

    def kind(self, name: str) -> Hashable:
        """Nodes of one kind get the same answer from the fleet limit."""
        return self._limits(name), self._standings[name]

    def refusal(self, name: str) -> str | None:
        """Return why the fleet limit has no place for the node, or None if it has one."""
        limit = self._limits(name)
        why = fleet_limit.why_full_among(limit, self._standings[name], self._counts)
        return why and f"fleet.max_drains ({limit}) {why}"

    def drain(self, name: str, reason: str) -> str | None:
        """Drain the node, or return why the fleet limit does not allow that."""
        node = self._nodes[name]
        if _is_limited(reason) and (why := self.refusal(name)):
            return why
        self.put(node._replace(flags=node.flags | {"DRAIN"}, reason=reason))
        return None


def _is_limited(reason: str) -> bool:
    return fleet_limit.is_circumstantial_drain(NodeState("", frozenset({"DRAIN"}), reason))


def spells(node: str, events: Iterable[tuple[float, str, str]], open_until: float | None) -> list[Spell]:
    """Return a node's spells, from the time, kind and summary of its events.

    A real drain also ends a spell. One with no recorded end lasts until `open_until`, or else until its last event.
    """
    found: list[Spell] = []
    reasons: list[tuple[float, str]] = []
    last = 0.0
    for last, kind, summary in events:
        if kind == "dry-run" and summary.startswith(WOULD_DRAIN):
            reasons.append((last, summary.removeprefix(WOULD_DRAIN)))
        elif reasons and (kind == "drain" or summary == FAULT_GONE):
            found.append(Spell(node, tuple(reasons), last))
            reasons = []
    return [*found, Spell(node, tuple(reasons), max(last, open_until or 0))] if reasons else found


def _first_waiting(queue: deque[tuple[int, int]], all_spells: Sequence[Spell], when: float) -> tuple[int, int] | None:
    """Return the head of the queue, after dropping the spells that have drained or ended."""
    while queue and ((first := all_spells[queue[0][1]]).drained is not None or first.end <= when):
        queue.popleft()
    return queue[0] if queue else None


def replayed(all_spells: Sequence[Spell], nodes: Iterable[NodeState], limits: Limits) -> list[Spell]:
    """Return the spells with what the fleet limit would have made of each, had all other nodes been in service."""
    in_service = {node.name: node._replace(flags=frozenset({"IDLE"}), reason="") for node in nodes}
    fleet, result = _Fleet(in_service.values(), limits), list(all_spells)
    steps = [(when, n, reason) for n, spell in enumerate(result) for when, reason in (*spell.reasons, (spell.end, ""))]
    held_back: dict[int, str] = {}  # the reason of each spell that the limit has refused
    queues: dict[Hashable, deque[tuple[int, int]]] = {}  # by kind of node: each such spell's turn, and its index

    def try_to_drain(n: int, reason: str, when: float) -> None:
        spell = result[n]
        if spell.drained is not None and _is_limited(reason):
            return
        if why := fleet.drain(spell.node, reason):
            if n not in held_back:
                queues.setdefault(fleet.kind(spell.node), deque()).append((len(held_back), n))
            held_back[n], result[n] = reason, spell._replace(held_back=spell.held_back or why)
        elif spell.drained is None:
            result[n] = spell._replace(drained=when)

    def next_with_room(when: float) -> int | None:
        """Return the spell that has waited longest among those for which the limit now has room."""
        firsts = sorted(filter(None, (_first_waiting(queue, result, when) for queue in queues.values())))
        return next((n for _, n in firsts if not fleet.refusal(result[n].node)), None)

    for when, n, reason in sorted(steps, key=lambda step: step[0]):
        was_out = result[n].drained is not None
        if reason:
            try_to_drain(n, reason, when)
        elif was_out:
            fleet.put(in_service[result[n].node])
        # A node frees its place when it returns, and also when its fault becomes conclusive.
        while was_out and (other := next_with_room(when)) is not None:
            try_to_drain(other, held_back[other], when)
    return result


def going_live(reasons: Mapping[str, str], nodes: Mapping[str, NodeState], limits: Limits) -> dict[str, Forecast]:
    """Return what happens to the nodes that have these reasons to drain, from Slurm's present state.

    Where the fleet limit has room for only some, it goes to the first by name. In fact it goes to the first to check.
    """
    fleet, found = _Fleet(nodes.values(), limits), {}
    for name in sorted(reasons, key=lambda name: (_is_limited(reasons[name]), name)):
        state, reason = nodes[name], reasons[name]
        if owner(state) is not Owner.NOBODY:
            found[name] = Forecast(Effect.ALREADY_OUT, reason, f"Slurm's reason is: {state.reason or 'none'}")
        elif why := fleet.drain(name, reason):
            found[name] = Forecast(Effect.HELD_BACK, reason, why)
        else:
            found[name] = Forecast(Effect.DRAINS, reason)
    return found
