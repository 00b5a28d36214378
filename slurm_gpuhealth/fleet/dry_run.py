"""Sum up a dry run for the fleet: what it would have drained, and what drains when it is turned off.

A dry run repairs nothing, so a node counts as out until a health check no longer saw its fault, or for a fault in the
kernel log until it rebooted. Recovery usually returns a node sooner. A dry run also starts no `dcgmi diag` and sets no
DCGM watches, so the summary cannot predict what those will find.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from slurm_gpuhealth.fleet import history
from slurm_gpuhealth.fleet.powered_down import is_off, with_hidden_nodes
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.policy import dry_run
from slurm_gpuhealth.policy.dry_run import Effect, Forecast, Spell
from slurm_gpuhealth.store.archive import Archive, Record

_HOUR = 3600
_OLD_RELEASE = "it runs an older release of gpuhc, which cannot predict this"


class WouldDrain(NamedTuple):
    """What would have happened to one node in the period."""

    node: str
    first: float
    times: int
    reasons: list[str]
    gpu_hours_out: float
    jobs_hit: list[int]  # they held the faulty GPU when the fault appeared
    jobs_kept_off: list[int]  # they started while the node would have been out
    job_gpu_hours: float  # what the jobs kept off used of this node


class HeldBack(NamedTuple):
    node: str
    first: float
    reason: str
    why: str
    hours: float


class Summary(NamedTuple):
    since: float | None
    dry_run_nodes: list[str]
    live_nodes: list[str]
    would_drain: list[WouldDrain]
    held_back: list[HeldBack]
    going_live: dict[str, Forecast]
    errors: dict[str, str]
    archived: dict[str, float]
    powered_down: list[str]

    @property
    def totals(self) -> dict[str, float]:
        rows = self.would_drain
        return {
            "nodes": len(rows),
            "gpu_hours_out": sum(row.gpu_hours_out for row in rows),
            "jobs_hit": len({job for row in rows for job in row.jobs_hit}),
            "jobs_kept_off": len({job for row in rows for job in row.jobs_kept_off}),
            "job_gpu_hours": sum(row.job_gpu_hours for row in rows),
        }


def would_drain(
    spells: Sequence[Spell], since: float, gpus: int, faults: Iterable[Record], jobs: Iterable[Record]
) -> WouldDrain:
    """Add up one node's spells. `faults` are its events of that kind, and each job has the time at which it `ended`."""
    out = [(max(spell.drained or 0, since), spell.end) for spell in spells]
    hit = [event for event in faults if any(max(s.start, since) <= event["time"] <= s.reasons[-1][0] for s in spells)]
    kept_off = [job for job in jobs if any(start <= job["started"] < end for start, end in out)]
    return WouldDrain(
        node=spells[0].node,
        first=spells[0].drained or 0,
        times=len(spells),
        reasons=list(dict.fromkeys(reason for spell in spells for _, reason in spell.reasons)),
        gpu_hours_out=gpus * sum(end - start for start, end in out) / _HOUR,
        jobs_hit=sorted({job["id"] for event in hit for job in event["jobs"]}),
        jobs_kept_off=sorted({job["id"] for job in kept_off}),
        job_gpu_hours=sum(len(job["gpus"]) * max(0, job["ended"] - job["started"]) for job in kept_off) / _HOUR,
    )


def _held_back(spells: Sequence[Spell], since: float) -> HeldBack | None:
    waits = [(spell, (spell.drained or spell.end) - max(spell.start, since)) for spell in spells if spell.held_back]
    if not (waits := [(spell, seconds) for spell, seconds in waits if seconds >= 0]):
        return None
    first = waits[0][0]
    hours = sum(seconds for _, seconds in waits) / _HOUR
    return HeldBack(first.node, first.start, first.reasons[0][1], first.held_back or "", hours)


def _spells(transport: Transport, archive: Archive, name: str, answer: Record | None, now: float) -> list[Spell]:
    kinds = ("dry-run", "drain")
    events = sorted((e["time"], kind, e["summary"]) for kind in kinds for e in archive.events(name, -1, kind))
    # Without a forecast, a fault that was not seen to go is taken to last, unless the node is live by now.
    lasts = answer.get("reason") if answer else events and transport.config.for_nodes_like(name).dry_run
    return dry_run.spells(name, events, now if lasts else None)


def _unknown(name: str, answer: Record | None, errors: Mapping[str, str]) -> Forecast | None:
    if answer is None:
        return Forecast(Effect.UNKNOWN, None, "it gave no answer" if name in errors else _OLD_RELEASE)
    if answer["dry_run"] and answer["doubt"] and (answer["paused"] or not answer["reason"]):
        return Forecast(Effect.UNKNOWN, answer["reason"], answer["doubt"])
    return None


def summarise(
    transport: Transport, archive: Archive, lists: Sequence[str], partition: str | None, since: float | None
) -> Summary:
    states, gone = history.choose(transport, archive, lists, partition)
    asked, answers = [state for state in states if not is_off(state)], dict[str, Record]()
    errors = history.fetch(transport, archive, asked, gone if lists else (), forecasts=answers)
    fleet, now, start = with_hidden_nodes(transport.slurm), time.time(), since or 0

    @cache
    def limit(name: str) -> int | str:
        return transport.config.for_nodes_like(name).fleet.max_drains

    # The limit counts the whole fleet, so the nodes that were not asked take part with what the archive has of them.
    spells = [spell for name in fleet for spell in _spells(transport, archive, name, answers.get(name), now)]
    by_node: dict[str, list[Spell]] = {}
    for spell in dry_run.replayed(spells, fleet.values(), limit):
        by_node.setdefault(spell.node, []).append(spell)
    drains, held = [], []
    for name, gres in ((state.name, state.gpus) for state in states if state.name in by_node):
        if out := [spell for spell in by_node[name] if spell.drained is not None and spell.end >= start]:
            running = [{**job, "ended": now} for job in answers.get(name, {}).get("jobs", ())]
            jobs = [*archive.ledger.jobs_on(name, out[0].start), *running]
            gpus = len(archive.gpus(name)) or gres
            drains.append(would_drain(out, start, gpus, archive.events(name, -1, "fault"), jobs))
        if wait := _held_back(by_node[name], start):
            held.append(wait)

    found = {state.name: doubt for state in asked if (doubt := _unknown(state.name, answers.get(state.name), errors))}
    reasons = {name: a["reason"] for name, a in answers.items() if a.get("reason") and name not in found}
    for name, forecast in dry_run.going_live(reasons, fleet, limit).items():
        found[name] = forecast._replace(detail=forecast.detail or answers[name]["doubt"])
    return Summary(
        since=since,
        dry_run_nodes=sorted(name for name, answer in answers.items() if answer["dry_run"]),
        live_nodes=sorted(name for name, answer in answers.items() if not answer["dry_run"]),
        would_drain=drains,
        held_back=held,
        going_live=dict(sorted(found.items(), key=lambda item: (item[1].effect.rank, item[0]))),
        errors=errors,
        archived={name: when for name, when in archive.fetched().items() if name in errors},
        powered_down=[state.name for state in states if is_off(state)],
    )
