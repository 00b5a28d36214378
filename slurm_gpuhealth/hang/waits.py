"""Work out who waits for whom, from flight recorders and RAS reports.

RAS does not count sends, receives or collectives in CUDA graphs, and Gloo's recorder has no receives. So a rank that
waits in one of those can be named in place of the rank that it waits for.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import ge
from typing import NamedTuple

from slurm_gpuhealth.hang.facts import MAX_KINDS, MAX_RANKS, Communicator, Culprit, Operation, Position, Rank

_DEFAULT_GROUP = "0"


class Wait(NamedTuple):
    waiting: Sequence[Rank]
    awaited: Sequence[Rank]  # none if every rank has entered the collective
    place: str  # such as "all_reduce 4 of group 0"
    is_silent: bool = False  # the awaited ranks gave no answer
    odd: Sequence[Culprit] = ()  # the ranks that have called something else than the rest

    @property
    def sentence(self) -> str:
        verb = "waits" if len(self.waiting) == 1 and self.waiting[0] != Rank() else "wait"
        whom = f" for {listed(self.awaited)}" if self.awaited else ""
        return f"{listed(self.waiting)} {verb}{whom} in {self.place}"


def listed(ranks: Sequence[Rank]) -> str:
    if not ranks or Rank() in ranks:
        return "other ranks"
    if len(ranks) == 1:
        return ranks[0].name
    if len(ranks) > 8 or any(rank.rank is None for rank in ranks):
        return f"{len(ranks):,} ranks"
    *first, last = (str(rank.rank) for rank in sorted(ranks, key=lambda rank: rank.order))
    return f"ranks {', '.join(first)} and {last}"


def _odd_ones(calls: Mapping[Rank, str], where: str) -> list[Culprit]:
    """Return the ranks that did not make the most common call, or all if no call is the most common."""
    callers: dict[str, list[Rank]] = {}
    for rank, call in calls.items():
        callers.setdefault(call, []).append(rank)
    if len(callers) < 2:
        return []
    # A nameless rank stands for a majority.
    size = {call: MAX_RANKS if Rank() in ranks else len(ranks) for call, ranks in callers.items()}
    usual, second, *_ = sorted(callers, key=lambda call: -size[call])
    others = {call: f"{listed(callers[call])} called {call}" for call in (usual, second)}
    return [
        Culprit(rank, (f"called {call} {where}, while {others[second if call == usual else usual]}",))
        for rank, call in calls.items()
        if call != usual or size[usual] == size[second]
    ]


def _call(operation: Operation) -> str:
    return f"{operation.name} of {operation.shape}" if operation.shape else operation.name


def _in_group(name: str, members: Mapping[Rank, Position], silent: Sequence[Rank], world: int) -> Wait | None:
    pending = {rank: position.pending for rank, position in members.items() if position.pending is not None}
    if not pending:
        return None
    first = min(pending.values())
    calls = {rank: one for rank, position in members.items() for one in position.operations if one.number == first}
    place = f"{next((call.name for call in calls.values()), 'collective')} {first} of group {name}"
    odd = _odd_ones({rank: _call(call) for rank, call in calls.items()}, f"as collective {first} of group {name}")
    if behind := [rank for rank, position in members.items() if position.launched < first]:
        return Wait(list(pending), behind, place, odd=odd)
    size = max(position.size for position in members.values()) or (world if name == _DEFAULT_GROUP else 0)
    absent = size - len(members)
    if absent <= 0 and len(members) > 1:
        return Wait(list(pending), (), place, odd=odd)
    # If most ranks have no record, a missing record is no evidence against a rank.
    is_telling = absent == len(silent) and 0 < absent <= len(members)
    return Wait(list(pending), silent if is_telling else [Rank()], place, is_silent=True, odd=odd)


def from_recorders(records: Mapping[Rank, Sequence[Position] | None]) -> Iterator[Wait]:
    """`records` has every rank that is known, with None for one whose recorder was not read."""
    by_number = {rank.rank: rank for rank in records if rank.rank is not None}
    groups: dict[str, dict[Rank, Position]] = {}
    for rank, positions in records.items():
        for position in positions or ():
            groups.setdefault(position.group, {})[rank] = position
            if peers := [by_number.get(peer, Rank(peer)) for peer in position.peers]:
                yield Wait([rank], peers, f"a send or receive of group {position.group}")
    sizes = (position.size for members in groups.values() for position in members.values())
    world = min(MAX_RANKS, max([*sizes, max(by_number, default=0) + 1]))
    everyone = (by_number.get(number, Rank(number)) for number in range(world))
    silent = [rank for rank in everyone if records.get(rank) is None]
    yield from filter(None, (_in_group(name, members, silent, world) for name, members in groups.items()))


def from_ras(communicators: Iterable[Communicator]) -> Iterator[Wait]:
    """RAS counts the collectives that each rank has launched, so a rank that is ahead waits for those behind."""
    for name, _, kinds, members, *_ in communicators:
        place = f"communicator {name}" if name else "the job"
        counts = [(rank, own) for rank, own in members if own is not None and len(own) == len(kinds) <= MAX_KINDS]
        if missing := [rank for rank, own in members if own is None]:
            yield Wait((), missing, place, is_silent=True)
        levels = {own for _, own in counts}
        if len(levels) < 2:
            continue
        lowest = min(levels, key=sum)
        differing = [index for index, column in enumerate(zip(*levels, strict=True)) if len(set(column)) > 1]
        texts = {own: " and ".join(f"{kinds[index]} {own[index]}" for index in differing) for own in levels}
        if all(all(map(ge, own, lowest)) for own in levels):
            ahead, behind = ([rank for rank, own in counts if (own == lowest) is side] for side in (False, True))
            yield Wait(ahead, behind, f"{place}, after {texts[lowest]}")
        else:
            odd = _odd_ones({rank: f"up to {texts[own]}" for rank, own in counts}, f"in {place}")
            yield Wait([rank for rank, _ in counts], (), place, odd=odd)


def ends(waits: Sequence[Wait]) -> dict[Rank, Wait]:
    """Return the ranks that are waited for and wait for no one, each with the smallest wait for it."""
    waiting = {rank for wait in waits for rank in wait.waiting} - {Rank()}
    found: dict[Rank, Wait] = {}
    for wait in sorted(waits, key=lambda wait: (wait.is_silent, len(wait.awaited))):
        for rank in wait.awaited:
            if rank not in waiting:
                found.setdefault(rank, wait)
    return found


def chain(last: Wait, waits: Sequence[Wait], longest: int = 4) -> list[Wait]:
    """Return the wait, then one for the ranks in it, and so on."""
    found = [last]
    while len(found) < longest:
        held = set(found[-1].waiting) - {Rank()}
        before = next((wait for wait in waits if not held.isdisjoint(wait.awaited) and wait not in found), None)
        if not before:
            break
        found.append(before)
    return found
