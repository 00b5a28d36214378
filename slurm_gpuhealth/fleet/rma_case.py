"""Find the GPUs that an RMA is about, and their events."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from slurm_gpuhealth.errors import GpuhcError, UsageError
from slurm_gpuhealth.fleet import history
from slurm_gpuhealth.fleet.powered_down import is_off
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.store.archive import Archive, Record, while_present


class Case(NamedTuple):
    node: str
    state: NodeState | None  # None if the node has left the cluster
    error: str | None  # why the node gave no answer
    gpus: list[Record]
    events: list[Record]
    notes: list[str]
    removed: float | None = None  # the time by which the GPU had left the node


def _one_node(transport: Transport, archive: Archive, node: str) -> tuple[list[NodeState], list[str]]:
    states, gone = history.choose(transport, archive, [node])
    if len(states) + len(gone) != 1:
        raise UsageError(f"{one_line(node, 80)!r} is not one node; run gpuhc rma for each")
    return states, gone


def _in_order(events: Sequence[Record]) -> list[Record]:
    return sorted({json.dumps(event): event for event in events}.values(), key=lambda event: event["time"])


def _timeline(archive: Archive, node: str, gpus: Sequence[Record], whole_node: bool) -> list[Record]:
    """Return the events of these GPUs, or of the whole node, including the GPUs' events in other nodes."""

    def in_slot(event: Record, gpu: Record) -> bool:
        finding = event["finding"]  # one from before the node had listed its GPUs has only an address
        return bool(finding) and not finding["uuid"] and finding["pci"] == gpu["pci"]

    of_the_node = archive.events(node)
    events = list(of_the_node) if whole_node else []
    for gpu in gpus:
        own = archive.events_of_gpu(gpu["uuid"]) if gpu["uuid"] else []
        nearby = [event for event in of_the_node if event["kind"] == "note" or in_slot(event, gpu)]
        events += while_present(_in_order([*nearby, *own]), gpu["uuid"])
    return _in_order(events)


def of_node(transport: Transport, archive: Archive, node: str, number: int | None) -> Case:
    """Return the case of the GPUs that the node has now, or of the one with that number."""
    states, gone = _one_node(transport, archive, node)
    node = states[0].name if states else gone[0]
    error = history.fetch(transport, archive, states, gone).get(node)
    if node not in archive.fetched():
        raise GpuhcError(f"{node}: {history.fallback(error or '', None)}")
    known = archive.gpus(node)
    gpus = [gpu for gpu in known if number in (None, gpu["gpu"])]
    if number is not None and not gpus:
        numbers = ", ".join(str(gpu["gpu"]) for gpu in known) or "none"
        raise UsageError(f"{node} has no GPU {number} on record (it has {numbers}); leave out --gpu for the whole node")
    events = _timeline(archive, node, gpus, whole_node=number is None)
    notes = [] if gpus else ["the node has no GPUs on record: no check has been able to read all of them yet"]
    present = {gpu["uuid"] for gpu in known}
    swaps = [event["finding"] for event in events if event["kind"] == "swap" and event["node"] == node]
    for slot, old in {swap["gpu"]: swap for swap in swaps if swap["uuid"] not in present}.items():
        serial = old["serial"] or old["uuid"]
        notes.append(f"gpu{slot} has been replaced; for the old GPU, run gpuhc rma --serial {serial}")
    return Case(node, states[0] if states else None, error, gpus, events, notes)


def _with_earlier_counters(gpu: Record, sightings: Sequence[Record]) -> Record:
    """A GPU that was moved to see whether its fault follows it may have had that fault only in the earlier node."""
    kept = [
        other["counters_at_fault"]
        for other in sightings
        if other["uuid"] == gpu["uuid"] and "counters_at_fault" in other
    ]
    return {**gpu, "counters_at_fault": max(kept, key=lambda counters: counters["time"])} if kept else gpu


def of_serial(transport: Transport, archive: Archive, serial: str, node: str | None) -> Case:
    """Return the case of one GPU, in the node that had it last, or in the node that is named."""
    states, gone = history.choose(transport, archive, ()) if node is None else _one_node(transport, archive, node)
    errors = history.fetch(transport, archive, [state for state in states if not is_off(state)], gone)
    silent = [name for name in errors if name not in gone]
    errors |= {state.name: "it is powered down" for state in states if is_off(state)}
    sightings, names = archive.sightings(serial), {*(state.name for state in states), *gone}
    if not (candidates := [gpu for gpu in sightings if gpu["node"] in names]):
        where = f"on record in {one_line(node, 80)}" if node else "on record"
        why = f"no answer came from {one_line(fold(silent), 200)}" if silent else "compare it with the card's label"
        why = f"it was in {sightings[-1]['node']}" if sightings else why
        raise UsageError(f"no GPU with the serial or UUID {one_line(serial, 80)!r} is {where}; {why}")
    name = max(candidates, key=lambda gpu: (not gpu.get("removed"), gpu["last_seen"]))["node"]
    gpus = [_with_earlier_counters(gpu, sightings) for gpu in candidates if gpu["node"] == name]
    removed = None
    if gpus[0]["uuid"] not in {gpu["uuid"] for gpu in archive.gpus(name)}:
        # A node that lost its store in between has recorded no swap.
        removed = gpus[0].get("removed") or gpus[0]["last_seen"]
    notes = [f"the GPU is no longer in {name}, so there is no bug report"] if removed else []
    if others := [other for other in silent if other != name]:
        notes.append(f"no answer came from {one_line(fold(others), 200)}, so any recent events there are missing")
    state = next((state for state in states if state.name == name), None)
    return Case(name, state, errors.get(name), gpus, _timeline(archive, name, gpus, whole_node=False), notes, removed)
