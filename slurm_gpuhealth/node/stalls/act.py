"""Record a stall, tell the job, and requeue or cancel it if it has asked for that."""

from __future__ import annotations

import time

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.jobs import admin_comment
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import stalls
from slurm_gpuhealth.policy.ownership import PREFIX
from slurm_gpuhealth.policy.stalls import Stall
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs, JobState

_TO_END = 60  # seconds that a requeued job is given to leave its nodes


class StalledJob:
    """One run of a job. Slurm's records of later runs are ignored."""

    def __init__(self, node: Node, job: Job) -> None:
        self._node, self._job, self._jobs = node, job, Jobs(Slurm.for_node(node))
        self.nodes = ""  # as `find` last read them

    def find(self, later: int = 0) -> JobState | None:
        found = self._jobs.find(str(self._job.id))
        if not found or found.restarts != self._job.restart + later:
            return None
        self.nodes = found.nodes
        return found

    def wish(self) -> str | None:
        return stalls.wish(self._jobs.comment(self._job.id))

    def _running(self) -> JobState | None:
        return found if (found := self.find()) and found.state == "RUNNING" else None

    def _say(self, found: JobState, text: str) -> None:
        self._jobs.update(found, f"AdminComment={admin_comment.with_entry(found.admin_comment, text)}")
        self._jobs.notify(found, PREFIX + text)

    def _note(self, text: str) -> None:
        self._node.commit(Event("job", f"job {self._job.id}: {text}", jobs=(self._job,)))

    def tell(self, stall: Stall) -> None:
        """Tell the job and record the stall. If Slurm does not answer, neither is done, and it is examined again."""
        node, text = self._node, stalls.in_full(stall.finding)
        if node.config.jobs.tell and (found := self._running()):
            self._say(found, admin_comment.as_plain_entry(text))
        counts = node.recall(memos.STALLS)
        node.commit(
            Event(stalls.STALL, f"job {self._job.id}: {text}", stall.finding, jobs=(self._job,)),
            memos=memos.STALLS.entry({**counts, stall.cause: counts.get(stall.cause, 0) + 1}),
        )
        node.export()

    def grant_wish(self, stall: Stall) -> None:
        if not (found := self._running()) or (wish := self.wish()) is None or wish in ("tell", "off"):
            return
        count, limit = admin_comment.requeues(found.admin_comment) + 1, self._node.config.jobs.max_requeues
        if why_not := stalls.why_not_granted(wish, stall, found.is_batch, found.may_requeue, count > limit):
            self._say(found, text := f"the job is left running, as {why_not}")
            self._note(text)
            return
        done = "cancelled the job" if wish == "cancel" else admin_comment.requeue_entry(count, limit)
        self._say(found, text := f"{done}, as it asked")
        time.sleep(1)  # slurmctld passes on a notice in the background, and a job that is gone loses it
        if found := self._running():
            (self._jobs.cancel if wish == "cancel" else self._jobs.requeue)(found)
            self._note(text)
            if wish == "requeue":
                self._start_soon()

    def _start_soon(self) -> None:
        """Spare the requeued job the two minutes that Slurm would make it wait."""
        deadline = Deadline.after(_TO_END)
        while (found := self.find(later=1)) and found.state == "COMPLETING" and not deadline.expired:
            time.sleep(1)
        if found and found.state == "PENDING":
            self._jobs.update(found, "StartTime=now+2")
