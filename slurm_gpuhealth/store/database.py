"""The connection to a store, and how it handles a damaged file or a failing disk."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from slurm_gpuhealth.errors import StoreError
from slurm_gpuhealth.store.damage import is_damage, set_aside
from slurm_gpuhealth.store.migrations import migrate

T = TypeVar("T")


def _connect(target: str, patience: float, *, uri: bool = False) -> sqlite3.Connection:
    db = sqlite3.connect(target, timeout=patience, isolation_level=None, uri=uri)
    try:
        migrate(db)
    except BaseException:
        db.close()
        raise
    return db


def _has_content(path: str) -> bool:
    """Whether the store has its tables. Its file is empty from its creation until they are committed."""
    return os.path.exists(path) and os.path.getsize(path) > 0


class Database:
    """A store's SQLite database. A damaged file is set aside, and a new one is started.

    After any other failure a `strict` database raises StoreError. One that is not strict goes on in
    memory with what could still be read, so that a hook can drain a node whose disk is full.
    A `read_only` database never changes the disk.
    """

    def __init__(
        self, path: str | None, report: Callable[[str], None], *, strict: bool, read_only: bool = False
    ) -> None:
        self._path, self._report, self._strict, self._read_only = path, report, strict, read_only
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self.durable = path is not None

    def do(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in one transaction. It may be run again, if the first try failed.

        Use it to read, or for a single statement. Anything else that writes needs `write`.
        """
        return self._transaction("BEGIN", work)

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Like `do`, but take the write lock first. SQLite does not wait for it once a transaction has read."""
        return self._transaction("BEGIN IMMEDIATE", work)

    def _transaction(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            try:
                return self._attempt(begin, work)
            except sqlite3.DatabaseError as error:
                if not is_damage(error) or self._read_only:
                    raise
                self._set_aside(error)
                return self._attempt(begin, work)
        except (sqlite3.Error, OSError, StoreError) as error:
            problem = f"the store {self._path} cannot be used: {error}"
            if self._strict or not self.durable:
                raise StoreError(problem) from None
            self._report(f"{problem}; going on without it")
            self._move_to_memory()
            return self._attempt(begin, work)

    def _attempt(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        db = self._connection()
        with db:
            db.execute(begin)
            return work(db)

    def _current_inode(self) -> int | None:
        try:
            return os.stat(self._path or "").st_ino
        except FileNotFoundError:
            return None

    def _connection(self) -> sqlite3.Connection:
        if self._db and self.durable and self._inode != self._current_inode():
            self.close()  # another process has set the file aside
        if self._db is None:
            patience = 30 if self._strict else 2
            if self._path is None or (self._read_only and not _has_content(self._path)):
                self._db, self.durable = _connect(":memory:", 0), False
            elif self._read_only:
                from urllib.parse import quote

                self._inode = self._current_inode()
                self._db = _connect(f"file:{quote(self._path)}?mode=ro", patience, uri=True)
            else:
                if self._current_inode() is None:
                    # A user who could read the file could also hold SQLite's lock on it.
                    os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
                self._inode = self._current_inode()
                self._db = _connect(self._path, patience)
        return self._db

    def _set_aside(self, error: Exception) -> None:
        self.close()
        if self._path and self._inode == self._current_inode():
            self._report(
                f"the store is damaged ({error}); it is kept as {set_aside(self._path)}, and a new one is started"
            )

    def _move_to_memory(self) -> None:
        def stop_if_locked(status: int, remaining: int, total: int) -> None:
            if status in (5, 6):  # SQLITE_BUSY, SQLITE_LOCKED: the copy would wait for ever
                raise sqlite3.OperationalError("locked")

        memory = _connect(":memory:", 0)
        if self._db:
            with suppress(sqlite3.Error):
                self._db.execute("PRAGMA busy_timeout = 0")
                self._db.backup(memory, progress=stop_if_locked)
        self.close()
        self._db, self.durable = memory, False

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None
