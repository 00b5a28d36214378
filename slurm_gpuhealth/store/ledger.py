"""The part of the archive that figures are made from: incidents, days, speeds and job records."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from slurm_gpuhealth.store.records import Rows

# For each table, the column that orders its rows, and how many of each node's newest rows are kept.
KEPT = {
    "incidents": ("opened", 5000),
    "days": ("day", 1100),
    "corrected": ("day", 10_000),
    "speeds": ("time", 2000),
    "job_records": ("ended", 100_000),
}


class ArchivedIncident(NamedTuple):
    opened: float
    closed: float | None
    faults: list[dict[str, Any]]  # findings, in the order in which they were seen
    hold: str | None = None
    first_fault: float | None = None
    lost: bool = False  # the node's store was lost while it was open; `closed` is when the archive noticed
    rebuilt: bool = False  # from the node's reason, after such a loss


class WithheldGpu(NamedTuple):
    """A time for which a node was in service without one GPU."""

    start: float
    end: float | None  # None while it lasts
    gpu_seconds: float = 0  # that it saved, once it has ended


class JobRecord(NamedTuple):
    """One job's run on one node."""

    node: str
    job: int
    ended: float
    data: dict[str, Any]  # as the node recorded it


class Ledger:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def marks(self) -> dict[str, Any]:
        return {node: json.loads(data) for node, data in self._db.execute("SELECT node, data FROM marks")}

    def add(self, node: str, tables: Mapping[str, Any], now: float) -> None:
        """Add a node's rows, inside the caller's transaction. Adding the same rows again changes nothing."""
        db = self._db
        db.execute("REPLACE INTO marks VALUES (?, ?)", (node, json.dumps(tables["marks"])))
        self._add_incidents(node, tables["incidents"], now)
        self._add_days(node, tables["days"])
        for when, profile, data in tables["speeds"]:
            slowest = {metric: min(by.values()) for metric, by in json.loads(data)[1].items() if by}
            db.execute("INSERT OR IGNORE INTO speeds VALUES (?, ?, ?, ?)", (node, when, profile, json.dumps(slowest)))
        records = [(node, job, ended, data) for ended, job, data in tables["job_records"]]
        db.executemany("INSERT OR IGNORE INTO job_records VALUES (?, ?, ?, ?)", records)
        for table, (column, kept) in KEPT.items():
            last = f"SELECT {column} FROM {table} WHERE node = ?1 ORDER BY {column} DESC LIMIT 1 OFFSET ?2"
            db.execute(f"DELETE FROM {table} WHERE node = ?1 AND {column} <= ({last})", (node, kept))

    def _add_incidents(self, node: str, rows: Rows, now: float) -> None:
        # Mark open incidents as lost. The rows then restore any that is still open, or has closed since the last fetch.
        self._db.execute("UPDATE incidents SET closed = ?, lost = 1 WHERE node = ? AND closed IS NULL", (now, node))
        self._db.executemany(
            """INSERT INTO incidents VALUES (?, ?, ?, ?, 0, ?)
            ON CONFLICT (node, id) DO UPDATE SET closed = excluded.closed, lost = 0, data = excluded.data WHERE lost""",
            [(node, name, json.loads(data)["opened"], closed, data) for name, closed, data in rows],
        )

    def _add_days(self, node: str, rows: Rows) -> None:
        """Add daily readings, keeping the higher of two values. A store that is lost starts its day again from zero."""
        self._db.executemany(
            """INSERT INTO days VALUES (?, ?, ?, ?) ON CONFLICT (node, day) DO UPDATE
            SET temperature = excluded.temperature, hottest = excluded.hottest
            WHERE excluded.temperature > coalesce(temperature, -1)""",
            [(node, day, temperature, uuid) for day, uuid, temperature, _ in rows],
        )
        self._db.executemany(
            """INSERT INTO corrected VALUES (?, ?, ?, ?)
            ON CONFLICT (node, day, uuid) DO UPDATE SET count = max(count, excluded.count)""",
            [(node, day, uuid, count) for day, uuid, _, count in rows if count],
        )

    def incidents(self, node: str, since: float = 0) -> list[ArchivedIncident]:
        """Return the node's incidents that had not closed before `since`, oldest first."""
        first = "SELECT min(time) FROM events WHERE incident = i.id AND +node = i.node AND kind"
        query = f"""SELECT opened, closed, data, ({first} = 'fault'), lost, ({first} = 'rebuild')
            FROM incidents AS i WHERE node = ? AND (closed IS NULL OR closed >= ?) ORDER BY opened"""
        found = []
        for opened, closed, text, first_fault, lost, rebuilt in self._db.execute(query, (node, since)):
            data = json.loads(text)
            facts = (data["faults"], data["hold"], first_fault, bool(lost), rebuilt is not None)
            found.append(ArchivedIncident(opened, closed, *facts))
        return found

    def withheld(self, node: str) -> list[WithheldGpu]:
        query = (
            "SELECT time, kind, finding FROM events WHERE node = ? AND kind IN ('withhold', 'withhold-end', 'drain')"
        )
        found: list[WithheldGpu] = []
        for when, kind, finding in self._db.execute(f"{query} ORDER BY time", (node,)):
            if kind == "withhold":
                found.append(WithheldGpu(when, None))
            elif found and found[-1].end is None:  # a node that lost its store has only the drain
                found[-1] = WithheldGpu(found[-1].start, when, json.loads(finding or "{}").get("gpu_seconds", 0))
        return found

    def sightings(self) -> list[tuple[str, str, str]]:
        """Return the node, the UUID and the serial of each GPU that a node has had, the latest sighting last."""
        return self._db.execute("SELECT node, uuid, serial FROM sightings ORDER BY last").fetchall()

    def jobs_hit(self, node: str, start: float, end: float) -> set[tuple[int, str]]:
        """Return the id and the user of each job that held a GPU when it failed, or any GPU when the node did."""
        query = """SELECT jobs FROM events
            WHERE node = ? AND time >= ? AND time < ? AND kind IN ('fault', 'effect') AND jobs IS NOT NULL"""
        rows = self._db.execute(query, (node, start, end))
        return {(job["id"], job["user"]) for (jobs,) in rows for job in json.loads(jobs)}

    def days(self, node: str, first: int) -> list[tuple[int, int | None, str]]:
        """Return each day on which the node read its GPUs, with the highest temperature and that GPU's UUID."""
        query = "SELECT day, temperature, hottest FROM days WHERE node = ? AND day >= ?"
        return self._db.execute(query, (node, first)).fetchall()

    def corrected(self, node: str, first: int) -> list[tuple[int, str, int]]:
        """Return the day, the UUID and the count, wherever there were new correctable errors."""
        query = "SELECT day, uuid, count FROM corrected WHERE node = ? AND day >= ?"
        return self._db.execute(query, (node, first)).fetchall()

    def speeds(self, node: str, since: float) -> list[tuple[float, str, dict[str, float]]]:
        """Return the time and the profile of each run, with the speed of its slowest GPU by metric."""
        rows = self._db.execute("SELECT time, profile, slowest FROM speeds WHERE node = ? AND time >= ?", (node, since))
        return [(when, profile, json.loads(slowest)) for when, profile, slowest in rows]

    def job_records_by_job(self, start: float, end: float) -> Iterator[JobRecord]:
        """Yield all nodes' job records that ended at or after `start` and before `end`, by job and then by end time."""
        # The index by job gives this order. Without it, SQLite would sort a gigabyte in temporary files.
        query = "SELECT node, job, ended, data FROM job_records WHERE ended >= ? AND ended < ? ORDER BY job, ended"
        for node, job, ended, data in self._db.execute(query, (start, end)):
            yield JobRecord(node, job, ended, json.loads(data))

    def jobs_on(self, node: str, since: float) -> list[dict[str, Any]]:
        """Return the records of the jobs that ended on the node since that time, each with its `ended`."""
        rows = self._db.execute("SELECT data, ended FROM job_records WHERE node = ? AND ended >= ?", (node, since))
        return [{**json.loads(data), "ended": ended} for data, ended in rows]

    def job_records_dropped(self, node: str, since: float) -> float | None:
        """Return when the node's oldest job record ended, if records later than `since` may have been dropped."""
        (oldest,) = self._db.execute("SELECT min(ended) FROM job_records WHERE node = ?", (node,)).fetchone()
        if oldest is None or oldest <= since:
            return None
        (count,) = self._db.execute("SELECT count(*) FROM job_records WHERE node = ?", (node,)).fetchone()
        return float(oldest) if count >= KEPT["job_records"][1] else None
