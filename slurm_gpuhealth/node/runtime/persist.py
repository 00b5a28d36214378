"""Keep a diskless node's history in persist_dir. Only a child process touches that folder, since a mount can hang."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import files
from slurm_gpuhealth.errors import LockBusy, StoreError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.readings import Probe
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources.probe import ChildProbe
from slurm_gpuhealth.store import snapshot as tables

_TIME_LIMIT = 10


def restore(node: Node, deadline: Deadline) -> None:
    """Merge the snapshot into the store, unless that is already done. After a failure the next call tries again."""
    _guarded(node, deadline, _restore)


def snapshot(node: Node, deadline: Deadline) -> None:
    """Replace the snapshot, if what it holds has changed."""
    _guarded(node, deadline, _snapshot)


def _guarded(node: Node, deadline: Deadline, work: Callable[[Node, Deadline], None]) -> None:
    if not node.config.persist_dir or node.read_only or not node.store.database.durable or deadline.expired:
        return
    deadline = deadline.within(_TIME_LIMIT)
    try:
        with suppress(LockBusy), node.lock("snapshot", deadline):
            work(node, deadline)
    except (OSError, StoreError) as error:
        problem = f"the snapshot {_path(node)} cannot be used: {error}"
        with suppress(StoreError):
            if problem != node.recall(memos.PERSIST_PROBLEM):
                node.commit(Event("persist", problem), memos=memos.PERSIST_PROBLEM.entry(problem))


def _path(node: Node) -> str:
    return os.path.join(node.config.persist_dir or "", f"{node.name}.snapshot")


def _ask(node: Node, deadline: Deadline, action: str, *args: str) -> Any:
    """Run the persist probe. Return the snapshot that it found and did not replace, if any."""
    argv = [action, *os.path.split(_path(node)), *args]
    answers = ChildProbe("persist_dir", "persist_probe", argv, node.path("persist.lock"), deadline).answers()
    if answers.probe is Probe.MISSED or (answers.problem and deadline.expired):
        raise StoreError("persist_dir does not answer in time")  # fixed wording, so that it is reported only once
    if problem := answers.problem or answers.one("problem"):
        raise StoreError(problem)
    return answers.one("found")


def _take_in(node: Node, found: dict[str, Any] | None) -> None:
    if found and not tables.is_readable(found["content"]):
        raise StoreError("this release cannot read it; upgrade gpuhc, or move the file away to start a new history")
    stores = [*(node.recall(memos.PERSIST_STORES) or [os.urandom(8).hex()]), *([found["store"]] if found else [])]

    def write(db: sqlite3.Connection) -> None:
        db.execute("REPLACE INTO memo VALUES (?, ?)", (memos.PERSIST_STORES.name, json.dumps(stores)))
        db.execute("DELETE FROM memo WHERE name = ?", (memos.PERSIST_PROBLEM.name,))
        if found:
            tables.merge(db, found["content"])

    node.store.database.write(write)


def _restore(node: Node, deadline: Deadline) -> None:
    if not node.recall(memos.PERSIST_STORES):
        _take_in(node, _ask(node, deadline, "read"))


def _packed(node: Node, store: str) -> str:
    from slurm_gpuhealth.sources.persist_probe import MAX_SIZE, pack

    content = node.store.database.do(tables.export)
    while len(body := json.dumps(content)) > MAX_SIZE:
        longest = max(content, key=lambda table: len(json.dumps(content[table])))
        del content[longest][: len(content[longest]) // 2 + 1]
    return pack(store, body)


def _snapshot(node: Node, deadline: Deadline) -> None:
    _restore(node, deadline)
    for _ in range(2):
        stores = node.recall(memos.PERSIST_STORES)
        if not stores or not node.store.database.durable:
            return  # the store has just been lost, and its remains must not replace the snapshot
        text = _packed(node, stores[0])
        written = [_path(node), text.partition("\n")[0]]
        if written == node.recall(memos.PERSIST_WRITTEN):
            return
        local = node.path("snapshot.out") or ""
        files.replace(local, text, sync=False)
        try:
            found = _ask(node, deadline, "write", local, *stores)
        finally:
            os.unlink(local)
        if not found:
            node.commit(memos=memos.PERSIST_WRITTEN.entry(written) | memos.PERSIST_PROBLEM.entry(None))
            return
        _take_in(node, found)  # persist_dir was still a bare mount point when this store was restored
