"""One node as a process on it sees it: its settings, its state directory, its store and its log.

Only root can read state_dir, since a reader could hold its locks. Beside the store, gpuhc.db, it has the marks, a file
for each lock, and the files whose names their modules pass to `Node.path`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from slurm_gpuhealth import files, process
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import LockBusy, ProgramError, StoreError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.log import Log
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.model.readings import Cursor
from slurm_gpuhealth.model.runs import Request, Run
from slurm_gpuhealth.node.runtime import cloud, marks, tasks
from slurm_gpuhealth.node.runtime.memos import Entries, Memo
from slurm_gpuhealth.node.runtime.pause import Pause
from slurm_gpuhealth.node.runtime.tasks import Task
from slurm_gpuhealth.sources import host
from slurm_gpuhealth.store.database import Database
from slurm_gpuhealth.store.store import Store

T = TypeVar("T")

# While this file exists the wrappers start Python even for a job without GPUs.
ATTENTION = "attention"

_LEVELS = {Status.OK: "info", Status.WARNING: "warning", Status.UNKNOWN: "warning", Status.FAILURE: "error"}
# Sites forward syslog by its priority, and must hear of these.
_LEVELS_BY_KIND = {
    "drain": "warning",
    "hold": "warning",
    "take-over": "warning",
    "refuse": "warning",
    "alert": "error",
    "common-cause": "error",
    "provoking-job": "error",
}
# Set for the processes that share the watcher's systemd sandbox.
_SANDBOXED = "GPUHC_SANDBOXED"


def _level(event: Event) -> str:
    return _LEVELS_BY_KIND.get(event.kind) or (_LEVELS[event.finding.status] if event.finding else "info")


def _unusable(state_dir: str, create: bool) -> str | None:
    try:
        if create:
            os.makedirs(state_dir, 0o700, exist_ok=True)
        if not os.access(state_dir, os.R_OK | os.X_OK):
            return "it is missing, or only root can read it"
        return files.why_untrusted(os.stat(state_dir))
    except OSError as error:
        return error.strerror


class Node:
    """A process's handle on its node.

    With `strict`, a store that cannot be written is an error; otherwise work goes on without the store.
    """

    def __init__(self, config: Config, role: str, *, strict: bool = False, read_only: bool = False) -> None:
        self.config, self.name = config, config.node
        self.boot_id = host.boot_id(config.paths.boot_id)
        self.read_only = read_only
        self.in_a_hook = role in ("prolog", "epilog", "healthcheck")
        self._sandboxed = role == "watch" or _SANDBOXED in os.environ
        self.exporter: process.Child | None = None  # the last exporter that this process started
        problem = _unusable(config.state_dir, create=not read_only)
        self._dir = None if problem else config.state_dir
        self.marks = marks.Marks(config.state_dir, self.boot_id, usable=not problem, read_only=read_only)
        settings = config.log
        if read_only or (problem and settings.file.startswith(config.state_dir)):
            settings = settings._replace(file="", syslog=settings.syslog and not read_only)
        self.log = Log(settings, f"{self.name} {role}")
        if problem:
            problem = f"state_dir {config.state_dir} cannot be used: {problem}"
            if strict:
                raise StoreError(problem)
            self.log.write("error", problem)
        path = self.path("gpuhc.db")
        self.store = Store(
            Database(path, lambda text: self.log.write("error", text), strict=strict, read_only=read_only)
        )
        self.pause = Pause(self.store, self.marks)

    def path(self, name: str) -> str | None:
        return self._dir and os.path.join(self._dir, name)

    def lock(self, name: str, deadline: Deadline | None = None) -> Lock:
        """Take an flock in state_dir, which the kernel frees when its holder ends. Raise LockBusy at the deadline.

        A process that holds a lock waits only for those further down this list:

        1. `watch`, `healthcheck` and each task's own, for the life of the process.
        2. `reset`, while services are stopped for a reset.
        3. `gap-test`, then `diag`, then `gaps`. Every test, reset and maintenance command holds `diag`.
        4. `hands-off`, then `watch-probe`, which make the watcher let go of the GPUs.
        5. `probe`, `ports`, `dcgm`, `cuda` and the like, by a probe's child, so that stuck ones do not pile up.
        6. `cause-look`, for a write of the Extra field. Then `node`, for one decision and its Slurm write.
        7. The reservation in Slurm that `slurm.fleet_lock` makes.
        8. `jobs`, `examinations` or `inventory`, and last SQLite's own, each for a moment.
        """
        return Lock(self.path(f"{name}.lock"), deadline)

    def cursor(self, name: str = "cursor") -> Cursor:
        """Return how far the kernel log has been handled.

        Dry runs have their own cursor, so that what they saw is still acted on later.
        """
        cursors = [self.store.cursor(stored, self.boot_id) for stored in {"cursor", name}]
        return max([*cursors, *(Cursor(self.boot_id, int(seq)) for seq in self.marks.copies(marks.CLEARED))])

    def commit(
        self,
        *events: Event,
        incident: Incident | None = None,
        run: Run | None = None,
        memos: Entries | None = None,
    ) -> None:
        """Store the events, incident, run and memos, log the events, and start the tasks that send them on.

        Only the incident manager passes an incident. Whoever begins or ends a run holds the node lock.
        """
        for event in events:
            self.log.write(_level(event), f"{event.kind}: {event.summary}")
        if incident and incident.phase is Phase.OPEN:
            self.marks.set(marks.BARRED)
        elif incident:
            self.marks.clear(marks.BARRED)
            self.marks.set(marks.CLEARED, str(self.cursor().seq))
        if incident or run:
            self._set_attention(True)
        self.store.save(incident=incident, run=run, events=events, memos=memos)
        if (incident and incident.phase is Phase.CLOSED) or (run and run.outcome):
            self.update_attention()
        if events:
            self._pass_on(events)

    def _pass_on(self, events: Sequence[Event]) -> None:
        # Imported late, since a Prolog needs this module before it can start its probes.
        from slurm_gpuhealth.checks.blame import Blame, blame
        from slurm_gpuhealth.policy.causes import is_news
        from slurm_gpuhealth.policy.notices import URGENT

        if any(map(is_news, events)) and not self.config.dry_run:
            self.start_task(tasks.FIND_CAUSE)
        if self.config.isolation.gpus and any(event.kind == "drain" for event in events):
            self.start_task(tasks.ISOLATE)
        if any(event.kind in URGENT for event in events):
            self.export()
        if any(blame(event) is not Blame.NONE for event in events):
            self.start_task(tasks.NOTIFY_JOBS)

    def recall(self, memo: Memo[T]) -> T:
        return memo.read(self.store)

    def remember(self, memo: Memo[T], value: T | None) -> None:
        self.commit(memos=memo.entry(value))

    def start_task(self, task: Task, *args: str, patience: Deadline | None = None) -> process.Child | None:
        """Start a task so that it outlives this process, and hand it its lock. Return None if that lock is taken."""
        try:
            name = f"{task.lock}-next" if task.lifetime else task.lock
            with self.lock(name, patience) if name else Lock(None) as lock:
                outside = self._outside_the_sandbox(task.module) if task.lifetime else None
                return outside or self._detach(task.module, lock, args)
        except LockBusy:
            return None
        except ProgramError as error:
            self.log.write("error", str(error))
            return None

    def _outside_the_sandbox(self, module: str) -> process.Child | None:
        """Start a module through systemd-run if this process is in the watcher's sandbox. Otherwise return None.

        The watcher's own children cannot write outside the sandbox or switch to a user.
        """
        configured = self.config.paths.systemd_run
        if not self._sandboxed or not (configured or host.has_systemd()):
            return None
        with suppress(ProgramError):
            argv = [process.find_program("systemd-run", configured), "--quiet", "--collect"]
            argv.append("--property=KillMode=process")  # what the module starts in turn must outlive it
            argv += [f"--setenv={name}={value}" for name, value in self._environment().items()]
            command = process.own_module(module, self.config.file or "", self.name, "")
            return process.Child([*argv, "--", *(word.replace("$", "$$") for word in command)], detached=True)
        return None

    def export(self) -> None:
        config = self.config
        is_wanted = config.prometheus.textfile or config.notify.is_on or config.otel.is_on
        must_save = config.persist_dir and self.flagged and cloud.terminates_drained_nodes(config)
        if not self.read_only and (is_wanted or must_save):
            self.exporter = self.start_task(tasks.EXPORTER) or self.exporter

    def request(self, request: Request, what: str, memos: Entries | None = None) -> None:
        """Queue a request from gpuhc itself for the worker. The caller holds the node lock."""
        self.commit(Event("request", what), run=Run(os.urandom(8).hex(), request, time.time()), memos=memos)

    @property
    def paused(self) -> bool:
        return self.pause.is_on

    @property
    def flagged(self) -> bool:
        return os.path.exists(self.path(ATTENTION) or "")

    def update_attention(self) -> None:
        if self.store.database.durable:
            self._set_attention(bool(self.store.incident() or self.store.active_run()))

    def _set_attention(self, wanted: bool) -> None:
        with suppress(OSError):
            if (path := self.path(ATTENTION)) and wanted != self.flagged:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)) if wanted else os.unlink(path)

    def _detach(self, module: str, lock: Lock, args: Sequence[str]) -> process.Child:
        fds = ",".join(map(str, lock.fds))
        argv = process.own_module(module, self.config.file or "", self.name, fds, *args)
        env = self._environment() | ({_SANDBOXED: "1"} if self._sandboxed else {})
        return process.Child(argv, env, keep_fds=lock.fds, detached=True)

    def _environment(self) -> dict[str, str]:
        from slurm_gpuhealth.slurm.conf import slurm_env

        return process.clean_env(SLURMD_NODENAME=self.name) | slurm_env(self.config.paths.slurm_conf)
