"""Fetch what nodes have recorded, into the head node's archive."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from slurm_gpuhealth.errors import GpuhcError, UsageError
from slurm_gpuhealth.fleet.powered_down import with_hidden_nodes
from slurm_gpuhealth.fleet.selection import expand, select, select_from
from slurm_gpuhealth.fleet.transport import Transport, soundest_first
from slurm_gpuhealth.model.gpus import Place
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.store.archive import Archive, Record
from slurm_gpuhealth.store.records import TABLES

# A first fetch brings a node's whole history, so not every node's is held in memory at once.
_NODES_AT_ONCE = 256
# More rounds than a full store needs. Anything left comes with the next fetch.
_MAX_ROUNDS = 20
_GONE = "it is no longer in any Slurm partition"


def choose(
    transport: Transport, archive: Archive, lists: Sequence[str], partition: str | None = None
) -> tuple[list[NodeState], list[str]]:
    """Return the named nodes, or all nodes, in two lists: those in Slurm, and those only in the archive."""
    known, archived = with_hidden_nodes(transport.slurm), archive.fetched()
    names = expand(lists) if lists else sorted({*known, *archived})
    if unknown := [name for name in names if name not in known and name not in archived]:
        select(transport.slurm, unknown)  # raises the error for unknown nodes
    if partition is not None:
        members = {state.name for state in select_from(known, None, partition)}
        names = [name for name in names if name in members]
    return [known[name] for name in names if name in known], [name for name in names if name not in known]


def fetch(
    transport: Transport,
    archive: Archive,
    nodes: Sequence[NodeState],
    gone: Sequence[str],
    forecasts: dict[str, Record] | None = None,
) -> dict[str, str]:
    """Bring the archive up to date. Return the error of each node that gave no answer.

    If `forecasts` is given, each node also says what turning dry_run off would do to it, and that is put there.
    """
    positions, marks, errors = archive.positions(), archive.ledger.marks(), dict.fromkeys(gone, _GONE)

    def one(state: NodeState) -> dict[str, Any]:
        answer: dict[str, Any] = {table: [] for table in ("events", *TABLES)}
        request = {"op": "records", "position": positions.get(state.name), "marks": marks.get(state.name)}
        try:
            for message in transport.answers(state, {**request, "forecast": forecasts is not None}):
                for table in ("events", *TABLES):
                    answer[table] += message.pop(table, ())
                answer.update(message)
        except GpuhcError as error:
            return {"error": str(error)}
        return answer

    ordered = soundest_first(nodes)
    for start in range(0, len(nodes), _NODES_AT_ONCE):
        waiting = ordered[start : start + _NODES_AT_ONCE]
        for _ in range(_MAX_ROUNDS):
            answers = transport.on_each(waiting, one)
            for name, answer in answers.items():
                if "error" in answer:
                    errors[name] = answer["error"]
                    continue
                archive.merge(name, answer["events"], answer["gpus"], answer["position"], answer)
                positions[name], marks[name] = answer["position"], answer["marks"]
                if forecasts is not None and "forecast" in answer:
                    forecasts[name] = answer["forecast"]
            if not (waiting := [state for state in waiting if answers[state.name].get("more")]):
                break
    return errors


def checked_serial(text: str) -> str:
    if not ((serial := text.strip()) and serial.isprintable()):
        raise UsageError("--serial needs a GPU's serial number or UUID, as nvidia-smi -q shows them")
    return serial


def clock(when: float, zone: bool = False) -> str:
    return time.strftime("%F %T %z" if zone else "%F %T", time.localtime(when))


def what(event: Record) -> str:
    """Return an event's summary, with its place in the rack if it has one."""
    place = (event["finding"] or {}).get("place")
    return f"{event['summary']} [{Place.from_json(place).label}]" if place else str(event["summary"])


def fallback(problem: str, fetched: float | None) -> str:
    """Return the message for a node that gave no answer, saying what the archive has instead."""
    if fetched is None:
        return f"{problem}; the archive has no records of it"
    return f"{problem}; this is from the archive, as of {clock(fetched)}"
