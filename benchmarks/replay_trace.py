"""Replay a real fault trace through gpuhc's fleet limit and its rule for repeat offenders.

Usage: python -m benchmarks.replay_trace fault_trace.json

The InfiniteHBD trace has 584 faults of 400 GPU servers over 349 days. StepFun published it under Apache-2.0 at
github.com/stepfun-ai/InfiniteHBD-Trace (commit 7aacdc8; arXiv 2502.03885). It is not in this repository. The figures do
not depend on the machine.

Incidents. Faults of a node that overlap, or begin within --merge-hours of its return, count as one repair. The results
depend on that choice. A fault that lasts no time is an incident, but keeps no place under the limit.

Basis. The trace has no XIDs, so each figure is given twice: for every fault, and for a model-labelled split. The split
calls an incident conclusive if it has a double-bit error, a lost GPU, an XID error or silent data corruption, and
circumstantial otherwise. gpuhc itself limits only circumstantial incidents, and counts only conclusive ones as
offences.

Halves. Settings are tuned on the first half of the days and reported on the second. A node's history carries over.

The fleet limit. A circumstantial incident is held back if every place is taken when it begins, and then takes the next
that falls free. A node keeps its place for its whole outage. That overstates the need, since gpuhc does not count held
nodes. The trace has no partitions, so only the share of the whole fleet is applied.

Repeat offenders. A rule is asked when an incident begins, and is right if the node has another within 28 days of its
return. An incident is scored only if those 28 days lie within its half, whatever came of it. Tuning picks the best
F0.5, which favours precision, among 2 to 5 incidents in 7, 14, 28 or 56 days. The default rule flags too few cases to
tell its precision from the base rate, and with the split there are too few to judge any rule.

The replay cannot show what gpuhc would have detected, or how a hold would have changed what followed.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import print_table
from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.policy.fleet_limit import slots
from slurm_gpuhealth.policy.offences import is_repeat_offender

DAY = 86400
AHEAD = 28  # days
LIMITS = ("1%", "2%", "5%", "10%")
COUNTS = (2, 3, 4, 5)
WINDOWS = (7, 14, 28, 56)
# Model-labelled, since the trace has no XIDs. Whatever is in doubt is circumstantial, and so subject to the limit.
CONCLUSIVE = {
    ("GPU", "GPU DBE(Double Bit ECC) > Threshold"),
    ("GPU", "GPU Lost"),
    ("GPU", "GPU xid Error"),
    ("GPU", "Silent Data Corruption"),
}


class Outage(NamedTuple):
    """Times are in days, as in the trace."""

    start: float
    end: float
    node: str
    conclusive: bool


class Case(NamedTuple):
    """What a rule knows when an incident begins, and what came of it."""

    outage: Outage
    earlier: tuple[float, ...]
    recurred: bool


class Rule(NamedTuple):
    name: str
    flags: Callable[[Case], bool]


class Score(NamedTuple):
    flagged: int
    right: int
    recurred: int
    nodes: int

    @property
    def f_half(self) -> float:
        """Precision counts for more than recall, since each hold takes a node out and calls a person."""
        return 1.25 * self.right / (self.flagged + 0.25 * self.recurred) if self.right else 0


def faults(events: Sequence[dict[str, Any]]) -> Iterator[Outage]:
    """Pair each start with its end. A fault that has none lasts as long as the trace."""
    begun: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["event_time"], event["event_type"] != "fault_start")):
        key = (event["node_id"], event["fault_type"]["Class"], event["fault_type"]["Desc"])
        if event["event_type"] == "fault_start":
            begun[key].append(event["event_time"])
        elif begun[key]:
            yield Outage(begun[key].pop(0), event["event_time"], key[0], key[1:] in CONCLUSIVE)
    last = max(event["event_time"] for event in events)
    for key, starts in begun.items():
        yield from (Outage(start, last, key[0], key[1:] in CONCLUSIVE) for start in starts)


def incidents(logged: Iterable[Outage], gap: float) -> list[Outage]:
    """Faults of a node that overlap, or lie within `gap` days of each other, are one repair."""
    by_node: dict[str, list[Outage]] = defaultdict(list)
    for fault in sorted(logged):
        own = by_node[fault.node]
        if own and fault.start <= own[-1].end + gap:
            last = own[-1]
            own[-1] = last._replace(end=max(last.end, fault.end), conclusive=last.conclusive or fault.conclusive)
        else:
            own.append(fault)
    return sorted(outage for own in by_node.values() for outage in own)


def held_back(outages: Iterable[Outage], room: int) -> list[Outage]:
    """Those that find no place when they begin. They take the next one that falls free while they last."""
    free_at, refused = [float("-inf")] * room, []
    for outage in sorted(outages):
        soonest = min(free_at)
        if soonest > outage.start:
            refused.append(outage)
        free_at[free_at.index(soonest)] = max(soonest, outage.end)
    return refused


def cases(outages: Sequence[Outage], since: float, until: float, only_conclusive: bool) -> list[Case]:
    """An incident is left out, whatever came of it, unless all 28 days after its return lie before `until`."""
    by_node: dict[str, list[Outage]] = defaultdict(list)
    for outage in outages:
        by_node[outage.node].append(outage)
    found = []
    for own in by_node.values():
        offences = [outage for outage in own if outage.conclusive or not only_conclusive]
        for number, outage in enumerate(offences):
            if since <= outage.start and outage.end + AHEAD <= until:
                recurred = any(outage.end < other.start <= outage.end + AHEAD for other in own)
                found.append(Case(outage, tuple(other.start for other in offences[:number]), recurred))
    return found


def windowed(settings: Recovery) -> Rule:
    return Rule(
        f"{settings.max_incidents} in {settings.incident_window / DAY:g} days",
        lambda case: is_repeat_offender((began * DAY for began in case.earlier), case.outage.start * DAY, settings),
    )


def lifetime(count: int) -> Rule:
    return Rule(f"{count} ever", lambda case: 1 + len(case.earlier) >= count)


def score(rule: Rule, among: Sequence[Case]) -> Score:
    flagged = [case for case in among if rule.flags(case)]
    return Score(
        len(flagged),
        sum(case.recurred for case in flagged),
        sum(case.recurred for case in among),
        len({case.outage.node for case in flagged}),
    )


def _share(part: int, whole: int) -> str:
    return f"{part}/{whole} ({part / whole:.0%})" if whole else "-"


def report_limits(outages: Sequence[Outage], nodes: int, middle: float, labelled: bool) -> None:
    print(f"\nHeld back, {'with the model-labelled split' if labelled else 'if every fault is circumstantial'}:\n")
    limited = [outage for outage in outages if not (labelled and outage.conclusive)]
    halves = [{outage for outage in outages if (outage.start >= middle) == second} for second in (False, True)]
    refused = {limit: set(held_back(limited, slots(limit, nodes))) for limit in LIMITS}
    print_table(
        ("max_drains", "Places", "First half", "Second half"),
        (
            (limit, slots(limit, nodes), *(_share(len(refused[limit] & half), len(half)) for half in halves))
            for limit in LIMITS
        ),
    )
    tuned = next((limit for limit in LIMITS if not refused[limit] & halves[0]), "none")
    peak = max((sum(o.start <= outage.start < o.end for o in limited) for outage in limited), default=0)
    print(f"\nSmallest limit that holds back nothing in the first half: {tuned}. Most out at once: {peak}.")


def report_offenders(outages: Sequence[Outage], middle: float, end: float, labelled: bool) -> None:
    print(f"\nRepeat offenders, {'with the model-labelled split' if labelled else 'if every fault is an offence'}:\n")
    first, second = cases(outages, 0, middle, labelled), cases(outages, middle, end, labelled)
    grid = [Recovery(max_incidents=count, incident_window=days * DAY) for count in COUNTS for days in WINDOWS]

    def best(rules: Iterable[Rule]) -> Rule:
        return max(rules, key=lambda rule: score(rule, first).f_half)

    def row(role: str, rule: Rule) -> Sequence[object]:
        got = score(rule, second)
        shares = _share(got.right, got.flagged), _share(got.right, got.recurred)
        return f"{role}: {rule.name}", f"{score(rule, first).f_half:.2f}", *shares, f"{got.f_half:.2f}", got.nodes

    print_table(
        ("Rule", "F0.5, first half", "Precision", "Recall", "F0.5", "Nodes flagged"),
        (
            row("Default", windowed(Recovery())),
            row("Tuned", best(map(windowed, grid))),
            row("Plain count", lifetime(Recovery().max_incidents)),
            row("Tuned plain count", best(map(lifetime, COUNTS))),
            row("Base rate", lifetime(1)),
        ),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", metavar="TRACE_JSON", type=Path)
    parser.add_argument("--nodes", type=int, default=400, help="the fleet's size; the trace omits faultless nodes")
    parser.add_argument("--merge-hours", type=float, default=1, help="a fault this soon after a return is the same one")
    args = parser.parse_args(argv)
    try:
        logged = list(faults(json.loads(args.trace.read_bytes())))
        end = max(fault.end for fault in logged)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.trace} is not a fault trace: {type(error).__name__}: {error}")
    outages = incidents(logged, args.merge_hours / 24)
    conclusive = sum(outage.conclusive for outage in outages)
    print(f"{len(logged)} faults make {len(outages)} incidents ({conclusive} conclusive) in {end:.0f} days.")
    for labelled in (False, True):
        report_limits(outages, args.nodes, end / 2, labelled)
    for labelled in (False, True):
        report_offenders(outages, end / 2, end, labelled)


if __name__ == "__main__":
    main()
