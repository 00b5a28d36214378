"""The part of a store that is worth keeping across a boot, as plain JSON values.

It has the closed incidents, the events, the test results and MEMOS. It leaves out requests and the log cursor, which
belong to one boot, and the open incident, which the node rebuilds from its reason in Slurm.
"""

from __future__ import annotations

import json
import sqlite3
from typing import Any

from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Incident

MEMOS = ("inventory", "learned", "pause", "sweep", "removed_gpus", "fault_counters")
MAX_EVENTS = 5000
MAX_INCIDENTS = 500

Content = dict[str, list[Any]]
_EVENTS = "SELECT time, kind, summary, incident, finding FROM events"


def export(db: sqlite3.Connection) -> Content:
    """Return the rows to keep, by table, oldest first."""
    closed = "SELECT id, closed, data FROM incidents WHERE closed IS NOT NULL ORDER BY closed DESC, id LIMIT ?"
    return {
        "incidents": db.execute(closed, (MAX_INCIDENTS,)).fetchall()[::-1],
        "events": db.execute(f"{_EVENTS} ORDER BY id DESC LIMIT ?", (MAX_EVENTS,)).fetchall()[::-1],
        "tests": db.execute("SELECT uuid, level, time, status FROM tests ORDER BY uuid, level").fetchall(),
        "memos": [row for name in MEMOS for row in db.execute("SELECT name, value FROM memo WHERE name = ?", (name,))],
    }


def is_readable(content: Content) -> bool:
    """Whether this release can read every row. An unreadable row would crash every hook once it was in the store."""
    try:
        for _, closed, data in content["incidents"]:
            float(closed)
            Incident.from_json(json.loads(data))
        for when, _, _, _, finding in content["events"]:
            float(when)
            if finding:
                Finding.from_json(json.loads(finding))
        for _, _, when, _ in content["tests"]:
            float(when)
        memos = {name: json.loads(value) for name, value in content["memos"]}
        for gpu in memos.get("inventory") or ():
            Gpu.from_json(gpu)
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return True


def merge(db: sqlite3.Connection, content: Content) -> None:
    """Add the rows that the store lacks. Rows that it already has are newer, and are kept."""
    db.executemany("INSERT OR IGNORE INTO memo VALUES (?, ?)", [row for row in content["memos"] if row[0] in MEMOS])
    db.executemany("INSERT OR IGNORE INTO incidents (id, closed, data) VALUES (?, ?, ?)", content["incidents"])
    db.executemany("INSERT OR IGNORE INTO tests (uuid, level, time, status) VALUES (?, ?, ?, ?)", content["tests"])
    present = set(db.execute(_EVENTS))
    missing = [row for row in content["events"] if tuple(row) not in present]
    # Events are read in the order of their ids, so the restored ones go below the rest, past zero if need be.
    lowest = db.execute("SELECT min(id) FROM events").fetchone()[0]
    first = 1 if lowest is None else lowest - len(missing)
    db.executemany(
        "INSERT INTO events (id, time, kind, summary, incident, finding) VALUES (?, ?, ?, ?, ?, ?)",
        [(number, *row) for number, row in enumerate(missing, first)],
    )
