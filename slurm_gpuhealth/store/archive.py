"""What a head node has fetched from the nodes. It outlasts a node that is down, and a store that is lost.

It knows only what has been fetched. Fetching the same rows again adds no duplicates.
"""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from slurm_gpuhealth import files
from slurm_gpuhealth.errors import StoreError
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.policy.swaps import changes, swap_event
from slurm_gpuhealth.store.damage import is_damage, set_aside
from slurm_gpuhealth.store.ledger import Ledger
from slurm_gpuhealth.store.migrations import migrate

FILE_NAME = "archive.db"
# The limit for each node. Older events are dropped, unless they belong to an incident.
MAX_EVENTS = 50_000

# A released step is never edited: a change is a new step at the end.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE nodes (name TEXT PRIMARY KEY, fetched REAL NOT NULL, position TEXT NOT NULL, gpus TEXT NOT NULL)",
        # An event is known by its content, since a new store numbers its events anew.
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY, node TEXT NOT NULL, time REAL NOT NULL, kind TEXT NOT NULL, summary TEXT NOT NULL,
            uuid TEXT NOT NULL COLLATE NOCASE, serial TEXT NOT NULL COLLATE NOCASE, incident TEXT, finding TEXT,
            UNIQUE (node, time, kind, summary, uuid))""",
        "CREATE INDEX events_by_uuid ON events (uuid)",
        "CREATE INDEX events_by_serial ON events (serial)",
        "CREATE INDEX events_by_incident ON events (incident)",
        """CREATE TABLE sightings (
            node TEXT NOT NULL, uuid TEXT NOT NULL COLLATE NOCASE, serial TEXT NOT NULL COLLATE NOCASE,
            first REAL NOT NULL, last REAL NOT NULL, data TEXT NOT NULL, PRIMARY KEY (node, uuid))""",
    ),
    (
        "ALTER TABLE events ADD COLUMN jobs TEXT",
        "CREATE TABLE marks (node TEXT PRIMARY KEY, data TEXT NOT NULL)",
        """CREATE TABLE incidents (
            node TEXT NOT NULL, id TEXT NOT NULL, opened REAL NOT NULL, closed REAL, lost INTEGER NOT NULL,
            data TEXT NOT NULL, PRIMARY KEY (node, id))""",
        # A row for each GPU and day would be 7 million a year for 2,500 nodes, so only the hottest is kept.
        """CREATE TABLE days (
            node TEXT NOT NULL, day INTEGER NOT NULL, temperature INTEGER, hottest TEXT NOT NULL,
            PRIMARY KEY (node, day)) WITHOUT ROWID""",
        """CREATE TABLE corrected (
            node TEXT NOT NULL, day INTEGER NOT NULL, uuid TEXT NOT NULL, count INTEGER NOT NULL,
            PRIMARY KEY (node, day, uuid)) WITHOUT ROWID""",
        """CREATE TABLE speeds (
            node TEXT NOT NULL, time REAL NOT NULL, profile TEXT NOT NULL, slowest TEXT NOT NULL,
            PRIMARY KEY (node, time, profile)) WITHOUT ROWID""",
        """CREATE TABLE job_records (
            node TEXT NOT NULL, job INTEGER NOT NULL, ended REAL NOT NULL, data TEXT NOT NULL,
            UNIQUE (node, ended, job))""",
    ),
    ("CREATE INDEX job_records_by_job ON job_records (job, ended)",),
)

Record = dict[str, Any]

_UUIDS = "SELECT :gpu UNION SELECT uuid FROM sightings WHERE serial = :gpu"
_OF_GPU = f"(serial = :gpu OR uuid IN ({_UUIDS}))"
# The drain, the repair and the return name no GPU, and belong to the story of the one that was blamed.
_OF_ITS_INCIDENTS = f"(incident IN (SELECT incident FROM events WHERE {_OF_GPU}) AND +uuid = '')"
# A swap is filed under the GPU that left, and its finding has the UUID of the one that came.
_ITS_ARRIVALS = """id IN (SELECT e.id FROM sightings AS s JOIN events AS e ON e.node = s.node
    WHERE (s.serial = :gpu OR s.uuid = :gpu) AND e.kind = 'swap' AND instr(e.finding, '"' || s.uuid || '"'))"""
_STORY = f"({_OF_GPU} OR {_OF_ITS_INCIDENTS} OR {_ITS_ARRIVALS})"


def while_present(events: Sequence[Record], uuid: str) -> list[Record]:
    """Leave out what happened to a node before the GPU was put in and after it was taken out.

    `events` are oldest first, with the GPU's own swaps and no others. Those that name the GPU are always kept.
    """

    def arrives(swap: Record) -> bool:
        return uuid in swap["finding"]["related"]

    present = {event["node"]: not arrives(event) for event in reversed(events) if event["kind"] == "swap"}
    kept = []
    for event in events:
        if event["kind"] == "swap":
            present[event["node"]] = arrives(event)
        if present.get(event["node"], True) or (event["finding"] or {}).get("uuid") == uuid:
            kept.append(event)
    return kept


def _connect(target: str) -> sqlite3.Connection:
    if target != ":memory:":
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    db = sqlite3.connect(target, timeout=60, isolation_level=None)
    try:
        migrate(db, MIGRATIONS)
    except BaseException:
        db.close()
        raise
    return db


def _connect_in(state_dir: str, report: Callable[[str], None]) -> sqlite3.Connection:
    os.makedirs(state_dir, 0o700, exist_ok=True)
    if problem := files.why_untrusted(os.stat(state_dir)):
        raise StoreError(f"state_dir is not safe: {problem}")
    path = os.path.join(state_dir, FILE_NAME)
    try:
        return _connect(path)
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        report(f"the archive is damaged ({error}); it is kept as {set_aside(path)}")
        return _connect(path)


@contextmanager
def open_archive(state_dir: str, report: Callable[[str], None]) -> Iterator[Archive]:
    """Open the archive. If that fails, report it and use one in memory, so that the nodes can still be asked."""
    unusable = f"the archive {os.path.join(state_dir, FILE_NAME)} cannot be used"
    try:
        db = _connect_in(state_dir, report)
    except (OSError, sqlite3.Error, StoreError) as error:
        report(f"{unusable}: {error}; going on without it")
        db = _connect(":memory:")
    try:
        with closing(db):
            yield Archive(db)
    except sqlite3.Error as error:
        raise StoreError(f"{unusable}: {error}; make room for it, or move it away if it is damaged") from None


class Archive:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.ledger = Ledger(db)

    def fetched(self) -> dict[str, float]:
        """Return when each node last answered."""
        return dict(self._db.execute("SELECT name, fetched FROM nodes"))

    def positions(self) -> dict[str, Any]:
        return {name: json.loads(position) for name, position in self._db.execute("SELECT name, position FROM nodes")}

    def gpus(self, node: str) -> list[Record]:
        """Return the GPUs that the node had when it last reported any."""
        row = self._db.execute("SELECT gpus FROM nodes WHERE name = ?", (node,)).fetchone()
        return list(json.loads(row[0])) if row else []

    def _unrecorded_swaps(
        self, node: str, events: Sequence[Mapping[str, Any]], gpus: Sequence[Record]
    ) -> Iterator[Record]:
        """Yield an event for each GPU that was replaced since the last fetch, unless the node has recorded that.

        A diskless node forgets its old GPUs when it is switched off for the swap. The event is dated to when the old
        GPU was last heard of.
        """

        def listed(records: Sequence[Record]) -> list[Gpu]:
            return [Gpu(gpu.get("gpu"), gpu["uuid"], gpu.get("pci"), serial=gpu["serial"]) for gpu in records]

        for old, new in changes(listed(self.gpus(node)), listed(gpus)):
            own = [event for event in events if old and (event["finding"] or {}).get("uuid") == old.uuid]
            if old and new and all(event["kind"] != "swap" for event in own):
                swap = swap_event(old, new)
                when = max([self.fetched()[node], *(event["time"] for event in own)])
                summary = f"{swap.summary}, at some time after this"
                yield {**swap._replace(time=when, summary=summary).to_json(), "incident": None}

    def merge(
        self,
        node: str,
        events: Sequence[Mapping[str, Any]],
        gpus: Sequence[Record],
        position: object,
        tables: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one node's answer in a single transaction.

        `tables` is what `records.tables_after` returns, and under "removed" the GPUs that have left the node.
        """
        db, now = self._db, time.time()
        with db:
            db.execute("BEGIN IMMEDIATE")
            events = [*events, *self._unrecorded_swaps(node, events, gpus)]
            row = (node, now, json.dumps(position), json.dumps(gpus or self.gpus(node)))
            db.execute("REPLACE INTO nodes VALUES (?, ?, ?, ?)", row)
            for event in events:
                finding = event["finding"] or {}
                identity = (finding.get("uuid") or "", finding.get("serial") or "")
                values = (node, event["time"], event["kind"], event["summary"], *identity, event["incident"])
                stored = (json.dumps(value) if value else None for value in (finding, event.get("jobs")))
                db.execute("INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*values, *stored))
            if tables:
                self.ledger.add(node, tables, now)
            db.executemany(
                """INSERT INTO sightings VALUES (?, ?, ?, ?, ?, ?)
                ON CONFLICT (node, uuid) DO UPDATE SET last = excluded.last, data = excluded.data""",
                [(node, gpu["uuid"], gpu["serial"] or "", now, now, json.dumps(gpu)) for gpu in gpus if gpu["uuid"]],
            )
            db.executemany(
                """INSERT INTO sightings VALUES (?, ?, ?, ?, ?, ?)
                ON CONFLICT (node, uuid) DO UPDATE SET data = excluded.data""",
                [
                    (node, gpu["uuid"], gpu["serial"] or "", gpu["removed"], gpu["removed"], json.dumps(gpu))
                    for gpu in (tables or {}).get("removed", ())
                ],
            )
            db.execute(
                """DELETE FROM events WHERE node = :node AND incident IS NULL AND time <= (
                SELECT time FROM events WHERE node = :node ORDER BY time DESC LIMIT 1 OFFSET :kept)""",
                {"node": node, "kept": MAX_EVENTS},
            )

    def _events(self, where: str, **values: object) -> list[Record]:
        query = f"SELECT node, kind, summary, finding, time, jobs FROM events WHERE {where}"
        rows = self._db.execute(f"{query} ORDER BY time DESC, id DESC LIMIT :limit", {"limit": -1, **values})
        return [
            {"node": node, "kind": kind, "summary": summary, "finding": json.loads(finding or "null"), "time": when}
            | {"jobs": json.loads(jobs or "[]")}
            for node, kind, summary, finding, when, jobs in reversed(rows.fetchall())
        ]

    def events(self, node: str, limit: int = -1, kind: str | None = None) -> list[Record]:
        """Return the node's newest `limit` events, oldest first."""
        return self._events("node = :node AND kind = coalesce(:kind, kind)", node=node, kind=kind, limit=limit)

    def timeline(self, node: str, since: float, limit: int) -> tuple[list[Record], int]:
        """Return up to `limit` events, oldest first, and how many were left out.

        The newest events, notes, and the events of failures and holds are kept in preference to the rest.
        """
        among = "FROM events WHERE node = :node AND time >= :since"
        grave = f"kind = 'note' OR incident IN (SELECT incident {among} AND kind IN ('fault', 'hold', 'rebuild'))"
        newest = f"id IN (SELECT id {among} ORDER BY time DESC LIMIT :most / 4)"
        chosen = f"id IN (SELECT id {among} ORDER BY coalesce({newest} OR {grave}, 0) DESC, time DESC LIMIT :most)"
        events = self._events(chosen, node=node, since=since, most=limit)
        total = self._db.execute(f"SELECT count(*) {among}", {"node": node, "since": since}).fetchone()[0]
        return events, total - len(events)

    def events_of_gpu(self, serial_or_uuid: str) -> list[Record]:
        """Return a GPU's events from every node that it has been in, oldest first."""
        events, sightings = self._events(_STORY, gpu=serial_or_uuid), self.sightings(serial_or_uuid)
        # The two GPUs of some boards share a serial.
        kept = {id(event) for gpu in sightings for event in while_present(events, gpu["uuid"])}
        return [event for event in events if id(event) in kept or not sightings]

    def sightings(self, serial_or_uuid: str) -> list[Record]:
        """Return the nodes that had the GPU, each with the first and the last fetch that showed it there."""
        query = "SELECT node, first, last, data FROM sightings WHERE serial = :gpu OR uuid = :gpu ORDER BY first"
        return [
            {"node": node, "first_seen": first, "last_seen": last, **json.loads(data)}
            for node, first, last, data in self._db.execute(query, {"gpu": serial_or_uuid})
        ]
