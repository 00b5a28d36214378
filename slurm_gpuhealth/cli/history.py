from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, NamedTuple

import typer

from slurm_gpuhealth.cli import common, dry_run_view
from slurm_gpuhealth.cli.common import warn
from slurm_gpuhealth.cli.head import head_archive
from slurm_gpuhealth.config import values
from slurm_gpuhealth.config.load import ConfigFile, find, node_name
from slurm_gpuhealth.errors import StoreError, UsageError
from slurm_gpuhealth.export import spreadsheet
from slurm_gpuhealth.fleet.dry_run import summarise
from slurm_gpuhealth.fleet.history import checked_serial, choose, clock, fallback, fetch, what
from slurm_gpuhealth.fleet.powered_down import is_off
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.definition import settings_of
from slurm_gpuhealth.node.runtime.own_name import ask_slurm
from slurm_gpuhealth.policy.dry_run import Effect
from slurm_gpuhealth.store.archive import Record

_DURATION = values.duration(1, 3650 * 86400)
_CSV_FINDING = ("code", "status", "remedy", "gpu", "serial", "uuid", "pci", "evidence")
_CSV_HEADER = ("time", "node", "kind", "summary", *_CSV_FINDING, "jobs", "users")


class _Found(NamedTuple):
    events: list[Record]
    errors: dict[str, str]
    archived: dict[str, float]  # for each node in `errors` that the archive has, when it last answered
    gpus: list[Record]
    powered_down: Sequence[str] = ()


class _Wanted(NamedTuple):
    limit: int
    kind: str | None
    since: float


def _start(text: str) -> float:
    """Parse --since: a duration back from now, or a date or time, which is local unless it names a zone."""
    text, now = text.strip(), time.time()
    try:
        start = datetime.fromisoformat(text).timestamp() if "-" in text[1:] else now - _DURATION(text)
    except (ValueError, OverflowError):
        raise UsageError(
            f"--since: {one_line(text, 40)!r} is neither a duration of up to 3650d nor a date;"
            " write one such as 7d, 12h, 2026-03-01 or 2026-03-01T14:00"
        ) from None
    if start > now:
        raise UsageError(f"--since: {text} is in the future")
    return start


def _from_nodes(
    transport: Transport, lists: Sequence[str], partition: str | None, serial: str | None, wanted: _Wanted
) -> _Found:
    with head_archive(transport) as archive:
        states, gone = choose(transport, archive, lists, partition)
        # A node that has left the cluster is no error unless it was named.
        errors = fetch(transport, archive, [state for state in states if not is_off(state)], gone if lists else ())
        names = [*(state.name for state in states), *gone]
        gpus = []
        if serial:
            by_node = defaultdict(list)
            for event in archive.events_of_gpu(serial):
                if wanted.kind in (None, event["kind"]):
                    by_node[event["node"]].append(event)
            events = [event for name in names for event in by_node[name][-wanted.limit :]]
            gpus = [gpu for gpu in archive.sightings(serial) if gpu["node"] in names]
        else:
            events = [event for name in names for event in archive.events(name, wanted.limit, wanted.kind)]
        archived = {name: at for name, at in archive.fetched().items() if name in errors}
        return _Found(events, errors, archived, gpus, [state.name for state in states if is_off(state)])


def _from_here(file: ConfigFile, wanted: _Wanted) -> _Found | None:
    """Return this machine's own events, or None on a head node: one that is no Slurm node and has recorded nothing."""
    name = ask_slurm(file)
    try:
        node = Node(settings_of(file, name or node_name()), "history", strict=True, read_only=True)
    except StoreError:
        if name:
            raise
        return None
    if not name and not node.store.events(1):
        return None
    events = node.store.events(wanted.limit, wanted.kind)
    return _Found([{"node": node.name, **event.to_json()} for event in events], {}, {}, [])


def _last_seen(gpu: Record) -> str:
    return f"removed by {clock(gpu['removed'])}" if gpu.get("removed") else clock(gpu["last_seen"])


def _show(found: _Found, nothing: str) -> None:
    if found.gpus:
        rows = [(g["node"], g["gpu"], g["serial"], g["uuid"], _last_seen(g)) for g in found.gpus]
        common.print_table(("NODE", "GPU", "SERIAL", "UUID", "LAST SEEN"), rows)
        print()
    if found.events:
        lines = [(clock(event["time"]), event["node"], event["kind"], what(event)) for event in found.events]
        common.print_table(("TIME", "NODE", "EVENT", "WHAT"), lines)
    else:
        print(nothing)
    if found.powered_down:
        print(f"\nPowered down, and so shown from the archive: {fold(found.powered_down)}")


def _csv_row(event: Record) -> tuple[object, ...]:
    finding = event["finding"] or {}
    return (
        *(clock(event["time"]), event["node"], event["kind"], event["summary"]),
        *(finding.get(key) for key in _CSV_FINDING),
        " ".join(str(job["id"]) for job in event["jobs"]),
        " ".join(job["user"] for job in event["jobs"]),
    )


def _warn_of(errors: Mapping[str, str], archived: Mapping[str, float]) -> None:
    alike = defaultdict(list)
    for name, problem in errors.items():
        alike[fallback(problem, archived.get(name))].append(name)
    for message, names in alike.items():
        warn(f"{one_line(fold(names), 200)}: {message}")


def _summary(
    transport: Transport, lists: Sequence[str], partition: str | None, since: float | None, as_json: bool
) -> Status:
    with head_archive(transport) as archive:
        summary = summarise(transport, archive, lists, partition, since)
    if as_json:
        common.print_json(**dry_run_view.as_json(summary))
    else:
        dry_run_view.show(summary)
        _warn_of(summary.errors, summary.archived)
    is_unknown = any(forecast.effect is Effect.UNKNOWN for forecast in summary.going_live.values())
    return Status.UNKNOWN if summary.errors or is_unknown else Status.OK


def _list(found: _Found, wanted: _Wanted, nothing: str, as_json: bool, as_csv: bool) -> Status:
    events = sorted((event for event in found.events if event["time"] >= wanted.since), key=lambda e: e["time"])
    found = found._replace(events=events)
    if as_json:
        common.print_json(**found._asdict())
    else:
        spreadsheet.write(sys.stdout, _CSV_HEADER, map(_csv_row, events)) if as_csv else _show(found, nothing)
        _warn_of(found.errors, found.archived)
    full = [name for name, count in Counter(event["node"] for event in events).items() if count == wanted.limit]
    if full and wanted.since:
        warn(f"{one_line(fold(full), 200)}: only the newest {wanted.limit} events are shown; raise --limit for more")
    return Status.UNKNOWN if found.errors else Status.OK


def history(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only events since then, such as 7d or 2026-03-01.")
    ] = None,
    serial: Annotated[
        str | None, typer.Option(metavar="SERIAL_OR_UUID", help="Only this GPU, in every node that it has been in.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only what gpuhc would have done without dry_run.")
    ] = False,
    summary: Annotated[
        bool,
        typer.Option(
            "--summary", help="With --dry-run: sum up what would have drained, and what will drain when you go live."
        ),
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Show each node's newest N events.")] = 100,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    if as_json and as_csv:
        raise UsageError("--json and --csv do not go together; choose one")
    if summary and (not dry_run or as_csv or serial is not None):
        raise UsageError("--summary needs --dry-run, and cannot be used with --csv or --serial")
    if serial is not None:
        serial = checked_serial(serial)
    start = None if since is None else _start(since)
    if summary:
        common.leave(_summary(common.connect(context, config), nodes or (), partition, start, as_json))
    wanted = _Wanted(limit, "dry-run" if dry_run else None, start or 0)
    period = f" since {clock(start)}" if start else ""
    is_of_others = nodes or serial or partition is not None
    if found := None if is_of_others else _from_here(ConfigFile(find(config or context.obj), strict=False), wanted):
        nothing = f"This node has recorded no matching event{period}. For other nodes, name them or give --partition."
    else:
        found = _from_nodes(common.connect(context, config), nodes or (), partition, serial, wanted)
        nothing = f"Nothing is recorded{period}." if is_of_others else f"No node has recorded a matching event{period}."
    common.leave(_list(found, wanted, nothing, as_json, as_csv))
