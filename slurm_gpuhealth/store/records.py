"""Read from a node's store the rows that the head node's archive does not have yet."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

# How far an archive has read a store's events: the store's lowest event id, and the id and the time of its newest.
Position = Sequence[float]
# The same for the other tables, by their names.
Marks = Mapping[str, Any]
Rows = list[Sequence[Any]]

TABLES = ("incidents", "days", "speeds", "job_records")
# The limit for each table in one answer. The head node holds many nodes' answers at once, and asks again for the rest.
MAX_ROWS = 5000


def events_after(db: sqlite3.Connection, position: Position | None) -> tuple[list[dict[str, Any]], Position | None]:
    """Return the events after `position`, and the new position.

    If the store was lost or restored since that position, return all events.
    """
    lowest = db.execute("SELECT min(id) FROM events").fetchone()[0]
    if lowest is None:
        return [], None
    after = lowest - 1
    newest_had = "SELECT 1 FROM events WHERE id = ? AND time = ?"
    if position and lowest >= position[0] and db.execute(newest_had, position[1:]).fetchone():
        after = position[1]
    query = "SELECT kind, summary, finding, time, incident, jobs FROM events WHERE id > ? ORDER BY id"
    events = [
        {"kind": kind, "summary": summary, "finding": json.loads(finding or "null"), "time": when, "incident": incident}
        | {"jobs": json.loads(jobs or "[]")}
        for kind, summary, finding, when, incident, jobs in db.execute(query, (after,))
    ]
    return events, (lowest, *db.execute("SELECT id, time FROM events ORDER BY id DESC LIMIT 1").fetchone())


def _incidents(db: sqlite3.Connection, mark: Position | None) -> tuple[Rows, Position]:
    """Return the incidents that closed after `mark`, and the new mark.

    The open incident is always included, so that the archive can tell when a store has lost it.
    """
    newest, count = mark or (0, 0)
    if db.execute("SELECT count(*) FROM incidents WHERE closed <= ?", (newest,)).fetchone()[0] != count:
        newest = 0  # a snapshot has brought older ones back, or the clock has been set back
    rows = db.execute("SELECT id, closed, data FROM incidents WHERE closed IS NULL OR closed > ?", (newest,))
    return rows.fetchall(), db.execute("SELECT coalesce(max(closed), 0), count(closed) FROM incidents").fetchone()


def _days(db: sqlite3.Connection, mark: int | None) -> tuple[Rows, int]:
    """Return the daily rows from `mark` on, and the new mark.

    The last day fetched is sent again, as it was not over.
    """
    newest = db.execute("SELECT coalesce(max(day), 0) FROM days").fetchone()[0]
    rows = db.execute("SELECT day, uuid, temperature, corrected FROM days WHERE day >= ?", (min(mark or 0, newest),))
    return rows.fetchall(), newest


def _appended(db: sqlite3.Connection, table: str, columns: str, mark: Position | None) -> tuple[Rows, Position | None]:
    """Return up to MAX_ROWS rows after `mark`, and the new mark.

    The first of `columns` must be a time, which tells a row from a later one that has been given the same id.
    """
    if mark and not db.execute(f"SELECT 1 FROM {table} WHERE id = ? AND {columns.split(',')[0]} = ?", mark).fetchone():
        mark = None
    query = f"SELECT id, {columns} FROM {table} WHERE id > ? ORDER BY id LIMIT ?"
    rows = db.execute(query, (mark[0] if mark else 0, MAX_ROWS)).fetchall()
    return [row[1:] for row in rows], rows[-1][:2] if rows else mark


def tables_after(db: sqlite3.Connection, marks: Marks) -> dict[str, Any]:
    """Return the rows of each of TABLES after its mark, the new `marks`, and whether there are `more`."""
    found: dict[str, tuple[Rows, object]] = {
        "incidents": _incidents(db, marks.get("incidents")),
        "days": _days(db, marks.get("days")),
        "speeds": _appended(db, "speeds", "time, profile, data", marks.get("speeds")),
        "job_records": _appended(db, "job_records", "ended, job, data", marks.get("job_records")),
    }
    return {
        **{table: rows for table, (rows, _) in found.items()},
        "marks": {table: mark for table, (_, mark) in found.items()},
        "more": MAX_ROWS in (len(found["speeds"][0]), len(found["job_records"][0])),
    }
