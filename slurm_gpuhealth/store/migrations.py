"""The schema, as the steps that build it. `PRAGMA user_version` counts the steps that a store has taken.

A released step is never edited: a change is a new step at the end. A store with a later schema is left untouched.

Add no field to the stored JSON of an Incident, a Run or a Request, because release 0.1 could not read it after a
rollback or on a head node. Use a memo instead. A Finding can take more fields.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

from slurm_gpuhealth.errors import StoreError

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE memo (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
        "CREATE TABLE incidents (id TEXT PRIMARY KEY, closed REAL, data TEXT NOT NULL)",
        "CREATE INDEX open_incidents ON incidents (closed) WHERE closed IS NULL",
        "CREATE TABLE runs (id TEXT PRIMARY KEY, finished REAL, data TEXT NOT NULL)",
        "CREATE INDEX active_runs ON runs (finished) WHERE finished IS NULL",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, summary TEXT NOT NULL,
            incident TEXT, finding TEXT)""",
        """CREATE TABLE tests (
            uuid TEXT NOT NULL, level INTEGER NOT NULL, time REAL NOT NULL, status TEXT NOT NULL,
            PRIMARY KEY (uuid, level)) WITHOUT ROWID""",
        """CREATE TABLE jobs (
            id INTEGER PRIMARY KEY, boot_id TEXT NOT NULL, started REAL NOT NULL, user TEXT NOT NULL,
            gpus TEXT NOT NULL)""",
    ),
    ("CREATE TABLE speeds (id INTEGER PRIMARY KEY, time REAL NOT NULL, profile TEXT NOT NULL, data TEXT NOT NULL)",),
    (
        """CREATE TABLE job_records (
            id INTEGER PRIMARY KEY, job INTEGER NOT NULL, ended REAL NOT NULL, data TEXT NOT NULL)""",
    ),
    (
        "ALTER TABLE events ADD COLUMN jobs TEXT",
        """CREATE TABLE days (
            day INTEGER NOT NULL, uuid TEXT NOT NULL, temperature INTEGER, corrected INTEGER NOT NULL,
            counter INTEGER, PRIMARY KEY (day, uuid)) WITHOUT ROWID""",
    ),
    (
        "ALTER TABLE jobs ADD COLUMN uid INTEGER",
        "ALTER TABLE jobs ADD COLUMN restart INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE jobs ADD COLUMN seq INTEGER NOT NULL DEFAULT -1",
        "ALTER TABLE jobs ADD COLUMN guessed INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX events_of_jobs ON events (time) WHERE jobs IS NOT NULL",
    ),
)


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection, steps: Sequence[Sequence[str]] = MIGRATIONS) -> None:
    """Apply the missing steps in one transaction, so that a failure leaves the store as it was."""
    if _version(db) == len(steps):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = _version(db)
        if version > len(steps):
            raise StoreError(
                f"a later release wrote it (schema {version}, and this release knows {len(steps)}); upgrade gpuhc"
            )
        for step in steps[version:]:
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(steps)}")
