"""Tell a job what happened to its GPU, and signal, requeue or restart it where the site has chosen that.

Slurm takes no notice for a job that has ended, so a job that the fault killed at once learns of it only from
`gpuhc job`. An allocation from `salloc --no-shell` has no output, and gets only the AdminComment.
"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product

from slurm_gpuhealth.checks import blame
from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.jobs import admin_comment, provoking
from slurm_gpuhealth.node.jobs.records import TOO_LATE
from slurm_gpuhealth.node.runtime import memos, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.node.spares import reserve
from slurm_gpuhealth.policy import causes
from slurm_gpuhealth.policy.ownership import PREFIX
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs, JobState

_MAX_RUNS = 1000
_RUNNING = ("RUNNING", "SUSPENDED", "CONFIGURING")


class _NotYet(Exception):
    """The job must be tried again shortly.

    Either it is COMPLETING, when Slurm hides how it ended and refuses changes, or another node is about to requeue it.
    """


class _Run:
    """One run of a job, and the event to tell it about. Slurm's records of later runs of the job are ignored."""

    def __init__(self, node: Node, job: Job, event: Event) -> None:
        self._node, self._job, self._event = node, job, event
        self._slurm = Slurm.for_node(node)
        self._jobs, self._text = Jobs(self._slurm), blame.sentence(node.name, event, job)
        self._replaces = node.config.jobs.on_fault == "replace"
        self.notice = blame.notice(event, job)

    def _state(self, later: int = 0) -> JobState | None:
        state = self._jobs.find(str(self._job.id))
        if state and "+" in state.address:  # the script and the output of a heterogeneous job are its leader's
            state = self._jobs.find(state.address.partition("+")[0])
        return state if state and state.restarts == self._job.restart + later else None

    def _settled(self, later: int = 0) -> JobState | None:
        if (state := self._state(later)) and state.state == "COMPLETING":
            raise _NotYet
        return state

    def _note(self, text: str) -> None:
        self._node.commit(Event("job", f"job {self._job.id}: {text}", jobs=(self._job,)))

    def _say(self, state: JobState, text: str, *, aloud: bool = True) -> None:
        try:
            self._jobs.update(state, f"AdminComment={admin_comment.with_entry(state.admin_comment, text)}")
            if aloud:
                self._jobs.notify(state, PREFIX + text)
        except SlurmError as error:
            if not re.search("already|Invalid job id", str(error)):  # the job has just ended
                raise

    def _do(self, action: str, work: Callable[[], str | None]) -> str | None:
        if not self._node.config.dry_run:
            return work()
        self._node.commit(Event("dry-run", f"would {action} job {self._job.id}: {self._text}"))
        return None

    def tell(self, had: list[str]) -> None:
        """Tell the job about the event if that is news, and add it to `had`, the list of what the job has been told."""
        if self.notice and blame.is_news(self.notice, had):
            if self._node.config.jobs.tell:
                self._do("tell", self._tell)
            had.append(self.notice.value)

    def name(self, had: list[str]) -> None:
        """Tell the owner of a job that provokes faults. Newer Slurm takes an AdminComment for a job that has ended."""
        if had or not self._node.config.jobs.tell or not (text := self._provokes()):
            return
        if (state := self._settled()) and text not in state.admin_comment:
            self._say(state, text, aloud=state.state in _RUNNING)
        self._note(f"told: {text}")
        had.append("named")

    def _provokes(self) -> str | None:
        can_be = self._event.finding and causes.can_be_provoked(self._event.finding.tag) and self._event.kind == "fault"
        return provoking.notice(self._node, self._job.id, self._job.restart) if can_be else None

    def act(self, had: list[str]) -> None:
        action = self._node.config.jobs.on_fault
        if action == "tell" or not blame.ruins(self._event, self._job):
            return
        if "acted" not in had:
            done = self._do("signal", self._signal) if action == "signal" else self._do("requeue", self._requeue)
            had += filter(None, ["acted", done])
        if admin_comment.requeues(PREFIX + had[-1]):
            self._restart(had[-1])
            had.pop()

    def _tell(self) -> None:
        if (state := self._state()) and state.state in _RUNNING:
            self._say(state, self._text)
            self._note(f"told: {self._text}")

    def _signal(self) -> None:
        if (state := self._state()) and state.state in _RUNNING:
            self._jobs.signal(state, name := self._node.config.jobs.signal)
            self._note(f"sent SIG{name}")

    def _requeue(self) -> str | None:
        """Requeue the job, even if it has already failed.

        Return the message for its next run, or None if not requeued.
        """
        state, limit = self._settled(), self._node.config.jobs.max_requeues
        if not state or state.state not in (*_RUNNING, "FAILED"):
            return None
        done = admin_comment.requeues(state.admin_comment)
        why_not = (
            ("it is not a batch job" if not state.is_batch else "")
            or ("it has --no-requeue" if not state.may_requeue else "")
            or ("it provokes faults" if self._provokes() else "")
            or (f"it has reached the limit of {limit} requeues" if done >= limit else "")
        )
        if why_not:
            if state.state in _RUNNING:
                self._say(state, f"the job is not requeued, as {why_not}")
            self._note(f"not requeued, as {why_not}")
            return None
        if self._node.store.incident() and not self._slurm.node(self._node.name).drained:
            raise SlurmError("the node is not drained yet, and the job would come back to it")
        if self._replaces and not reserve.reserve(self._node, self._job):
            raise _NotYet
        time.sleep(1)  # slurmctld passes on a notice in the background, and a job that is gone loses it
        if not (now := self._settled()) or now.state not in (*_RUNNING, "FAILED"):
            return None  # another of its nodes has requeued it, or it was cancelled, which a requeue would undo
        self._jobs.requeue(state)
        self._note(said := admin_comment.requeue_entry(done + 1, limit))
        return said

    def _restart(self, said: str) -> None:
        if (state := self._settled(later=1)) and state.state in ("PENDING", *_RUNNING):
            self._say(
                state._replace(admin_comment=admin_comment.with_entry(state.admin_comment, self._text)),
                said,
                aloud=False,
            )
            # A job for which nodes are reserved is started by the task that puts it on them.
            if state.state == "PENDING" and not (self._replaces and reserve.is_reserved(self._node, self._job)):
                self._jobs.update(state, "StartTime=now+2")  # Slurm would otherwise wait two minutes


def _one_pass(node: Node) -> bool:
    """Handle each pending event once, without waiting for any job. Return whether a job must be tried again."""
    number, stored = node.recall(memos.TOLD)
    told = dict(stored)
    events = node.store.events_of_jobs(time.time() - TOO_LATE, number)
    # Wait for the node lock. The process that stored a fault holds it until the node is drained.
    node.lock("node", Deadline.after(90)).close()
    runs = [(n, job, _Run(node, job, event)) for n, event in events for job in event.jobs if blame.blame(event).rank]
    runs.sort(key=lambda item: -item[2].notice.rank if item[2].notice else 0)  # the gravest notice silences the others
    left, waiting = list[int](), False
    for step, (reached, job, run) in product((_Run.tell, _Run.name, _Run.act), runs):
        had = told.setdefault(f"{step.__name__} {job.id} {job.restart}" + (" dry" if node.config.dry_run else ""), [])
        before = list(had)
        try:
            step(run, had)
        except _NotYet:
            left, waiting = [*left, reached], True
        except SlurmError as error:
            left.append(reached)
            node.log.write("warning", f"job {job.id}: {error}; the next health check tries again")
        if had != before:
            node.remember(memos.TOLD, (number, told))
    if (reached := min(left) - 1 if left else max((n for n, _ in events), default=number)) != number:
        node.remember(memos.TOLD, (reached, dict(list(told.items())[-_MAX_RUNS:])))
    return waiting


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    deadline, pause = Deadline.after((tasks.NOTIFY_JOBS.lifetime or 0) / 2), 0.2
    with suppress(LockBusy):
        while _one_pass(node) and not deadline.expired:
            time.sleep(pause := min(1.3 * pause, 3))
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.NOTIFY_JOBS, _work))
