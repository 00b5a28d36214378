"""Add up GPU use from job records. Jobs are read one at a time, to save memory.

A job's GPU-seconds are the physical GPUs that it held, times the time from its Prolog to its Epilog. A GPU that jobs
share, as with MIG, counts in full for each. A run counts whole in the period in which it ended.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from slurm_gpuhealth.store.ledger import JobRecord

IDLE_BELOW = 5  # percent of utilisation
IDLE_AFTER = 600  # seconds; a shorter job may only have been starting up
SAMPLED_SHARE = 0.9  # a job's usage counts only if this share of its GPU-seconds was sampled
MAX_IDLE_JOBS = 1000

Row = dict[str, Any]
Payer = tuple[str | None, str | None]  # the account and the user


class _Part(NamedTuple):
    """One run of a job on one node. A field that the record lacks is None."""

    node: str
    user: str | None
    account: str | None
    run: int
    started: float | None
    ended: float
    gpu_seconds: float | None
    utilisation: float | None


class Job(NamedTuple):
    """One job id of one user, summed over all its nodes and runs. Each task of an array is a job."""

    id: int
    user: str | None
    account: str | None  # of its last run
    nodes: int
    runs: int
    ended: float
    seconds: float
    gpu_seconds: float
    utilisation: float | None  # the mean over its GPU-seconds; None unless the watcher sampled it
    by_account: dict[str | None, float]  # a job that waits to run again can be moved to another
    unmeasured: int  # how many of its records have no GPU-seconds

    @property
    def is_idle(self) -> bool:
        return self.utilisation is not None and self.utilisation < IDLE_BELOW and self.seconds >= IDLE_AFTER

    def row(self) -> Row:
        return {name: getattr(self, name) for name in JOB_COLUMNS}


JOB_COLUMNS = ("id", "user", "account", "nodes", "runs", "ended", "seconds", "gpu_seconds", "utilisation")


@dataclass(slots=True)
class Total:
    jobs: int = 0
    gpu_seconds: float = 0
    sampled_gpu_seconds: float = 0
    idle_jobs: int = 0
    idle_gpu_seconds: float = 0

    def add(self, job: Job, gpu_seconds: float) -> None:
        self.jobs += 1
        self.gpu_seconds += gpu_seconds
        if job.utilisation is not None:
            self.sampled_gpu_seconds += gpu_seconds
            if job.is_idle:
                self.idle_jobs += 1
                self.idle_gpu_seconds += gpu_seconds

    def row(self) -> Row:
        return {name: getattr(self, name) for name in TOTAL_COLUMNS}


TOTAL_COLUMNS = tuple(Total.__annotations__)


class Chargeback(NamedTuple):
    """GPU use by user and by account. Rows are sorted by GPU-seconds, largest first."""

    total: Row
    users: list[Row]
    accounts: list[Row]
    account_users: list[Row]
    idle_jobs: list[Row]  # up to MAX_IDLE_JOBS
    unmeasured_records: int


def _part(record: JobRecord) -> _Part:
    get = record.data.get
    started, gpu_seconds = get("started") or None, get("gpu_seconds")
    if gpu_seconds is None and started and get("gpus"):
        gpu_seconds = len(record.data["gpus"]) * max(0, record.ended - started)
    utilisation = ((get("usage") or {}).get("utilisation") or {}).get("mean")
    user, account, run = get("user") or None, get("account") or None, get("restart") or 0
    return _Part(record.node, user, account, run, started, record.ended, gpu_seconds, utilisation)


def _job(number: int, parts: Sequence[_Part]) -> Job:
    # A node that crashes, and an older Slurm, record no account. The job's other records may.
    accounts = {part.run: part.account for part in parts if part.account}
    last_account = accounts[max(accounts)] if accounts else None
    by_account: dict[str | None, float] = {}
    runs: dict[int, float] = {}
    total = sampled = busy = 0.0
    unmeasured = 0
    for _, _, _, run, started, ended, gpu_seconds, utilisation in parts:
        unmeasured += gpu_seconds is None
        held, account = gpu_seconds or 0, accounts.get(run, last_account)
        total += held
        by_account[account] = by_account.get(account, 0) + held
        runs[run] = max(runs.get(run, 0), ended - (started or ended))
        if utilisation is not None:
            sampled += held
            busy += held * utilisation
    mean = busy / sampled if sampled and sampled >= SAMPLED_SHARE * total else None
    size = (len({part.node for part in parts}), len(runs))
    last = parts[-1]
    return Job(
        number, last.user, last_account, *size, last.ended, sum(runs.values()), total, mean, by_account, unmeasured
    )


def jobs(records: Iterable[JobRecord], nodes: Container[str]) -> Iterator[Job]:
    """Group the records into jobs. The records must be sorted by job, and then by end time."""
    for number, own in groupby(records, lambda record: record.job):
        # Slurm gives an id out again after MaxJobId, or when it has lost its state.
        by_user: dict[str | None, dict[object, _Part]] = {}
        for record in own:
            if record.node in nodes:
                part = _part(record)
                # A store that is restored from a backup ends a run a second time, and too late.
                by_user.setdefault(part.user, {}).setdefault((part.node, part.run, part.started or part.ended), part)
        for parts in by_user.values():
            yield _job(number, list(parts.values()))


def _rows(totals: dict[Any, Total], named: Callable[[Any], Row]) -> list[Row]:
    ranked = sorted(totals.items(), key=lambda item: (-item[1].gpu_seconds, str(item[0])))
    return [{**named(key), **total.row()} for key, total in ranked]


def add_up(all_jobs: Iterable[Job]) -> Chargeback:
    total, unmeasured = Total(), 0
    users: dict[str | None, Total] = defaultdict(Total)
    accounts: dict[str | None, Total] = defaultdict(Total)
    payers: dict[Payer, Total] = defaultdict(Total)
    idle: list[tuple[float, int, Job]] = []
    for job in all_jobs:
        unmeasured += job.unmeasured
        total.add(job, job.gpu_seconds)
        users[job.user].add(job, job.gpu_seconds)
        for account, gpu_seconds in job.by_account.items():
            accounts[account].add(job, gpu_seconds)
            payers[account, job.user].add(job, gpu_seconds)
        if job.is_idle:
            keep = heapq.heappush if len(idle) < MAX_IDLE_JOBS else heapq.heappushpop
            keep(idle, (job.gpu_seconds, total.jobs, job))
    return Chargeback(
        total.row(),
        _rows(users, lambda user: {"user": user}),
        _rows(accounts, lambda account: {"account": account}),
        _rows(payers, lambda payer: {"account": payer[0], "user": payer[1]}),
        [job.row() for *_, job in sorted(idle, reverse=True)],
        unmeasured,
    )
