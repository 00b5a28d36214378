"""One node of `gpuhc maintain`, as the head node sees it: ask how far it is, start it, and follow it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from slurm_gpuhealth.errors import GpuhcError, Unreachable
from slurm_gpuhealth.fleet.maintain_notes import Notes
from slurm_gpuhealth.fleet.srun_errors import Blocked
from slurm_gpuhealth.fleet.transport import Message, Transport
from slurm_gpuhealth.fleet.turns import Work
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Run, Step
from slurm_gpuhealth.policy import holds, maintenance, reasons
from slurm_gpuhealth.policy.maintenance import Change, Progress
from slurm_gpuhealth.policy.maintenance_reports import CONTINUE, Command, Report, Verdict
from slurm_gpuhealth.policy.ownership import Owner, owner

_RECONNECT_TIME = 30
_TRIES_TO_START = 4  # the first only leaves the request
_NO_WORKER = "the request is waiting, but the Prolog did not start the worker"


class Shared(NamedTuple):
    """What is the same for all nodes."""

    transport: Transport
    by: str
    change: Change
    retry: bool
    notes: Notes
    show: Callable[[str, str], None]
    interrupted: threading.Event


class NodeChange:
    def __init__(self, shared: Shared, state: NodeState) -> None:
        self._shared, self._state, self.name = shared, state, state.name
        self.is_surveyed = self.has_begun = False
        self.report: Report | None = None
        self._run_id = os.urandom(8).hex()
        self._run: Run | None = None
        self._working = False  # its worker is running
        self._patience: Deadline | None = None  # while it does not answer

    def _request(self, *, start: bool, once: bool = True) -> Message:
        shared = self._shared
        return {
            "op": "maintain",
            "by": shared.by,
            "change": shared.change._asdict(),
            "id": self._run_id,
            "start": start,
            "once": once,
            "retry": shared.retry and not self.has_begun,
            "remembered": shared.notes.recall(self.name),
        }

    def _hear(self, answer: Message) -> None:
        self._patience = None
        if "report" in answer:
            self._conclude(report := Report.from_json(answer["report"]))
            if report.command is not Command.NOT_RUN or (self._run and report.result is Verdict.SKIPPED):
                self._shared.notes.note(self.name, report.command)
        elif "run" in answer:
            self._run, self._working = Run.from_json(answer["run"]), answer["working"]
            if not self._run.outcome:
                self._shared.show(self.name, self._run.detail)
        elif "id" in answer:
            self._run_id, self.has_begun = answer["id"], True
            if not self._shared.notes.recall(self.name):
                self._shared.notes.note(self.name, Command.UNKNOWN)

    def _conclude(self, report: Report) -> None:
        self.report = report
        self._shared.show(self.name, ": ".join(filter(None, (report.result, report.why))))

    def _give_up(self, error: GpuhcError, *, counts: bool) -> None:
        command = self._shared.notes.recall(self.name) or (Command.UNKNOWN if self.has_begun else Command.NOT_RUN)
        result = Verdict.UNREACHABLE if isinstance(error, Unreachable) else Verdict.UNKNOWN
        why, advice = (error.cause, error.fix) if isinstance(error, Blocked) else (str(error), "fix that")
        self._conclude(Report(result, command, why, f"{advice}, then {CONTINUE}", counts=counts))

    def _progress_in_reason(self) -> Progress | None:
        held = holds.parse(reasons.parse(self._state.reason).hold) if owner(self._state) is Owner.US else []
        shown = filter(None, (maintenance.read_hold(hold.text) for hold in held))
        return next((one.progress for one in shown if one.id == self._shared.change.id), None)

    def survey(self) -> None:
        """Ask for the node's progress, and change nothing. A node in the middle of the change may not answer."""
        progress = self._progress_in_reason()
        is_under_way = progress not in (None, Progress.FAILED)
        try:
            self._hear(self._shared.transport.ask(self._state, self._request(start=False)))
        except GpuhcError as error:
            if not is_under_way:
                was_started = bool(progress or self._shared.notes.recall(self.name))
                self._give_up(error, counts=was_started and self._state.drained)
        # With --retry, "has begun" may be the hold of a command whose end is not known, which is to run again.
        self.has_begun |= is_under_way and not (self._shared.retry and progress is Progress.BEGUN)
        self.is_surveyed = True
        if not self.report and not self.has_begun:
            self._shared.show(self.name, "waiting for its turn")

    def follow(self, pause: float) -> Work[None]:
        """Start the node, and show its progress until it has a report, or until Ctrl-C.

        With a `pause`, there are more nodes than connections, and each is only asked now and then.
        """
        try:
            yield from self._follow(pause)
        except GpuhcError as error:
            self._give_up(error, counts=True)

    def _is_left_to_itself(self) -> bool:
        return self._shared.interrupted.is_set() and self._working

    def _time_to_answer(self) -> float:
        """The command may stop slurmd for as long as it runs, and a reboot may follow it."""
        if not self.has_begun:
            return _RECONNECT_TIME
        may_be_in_command = self._run is not None and self._run.step in (Step.QUEUED, Step.PREPARE, Step.SITE)
        reboot_time = self._shared.transport.config.for_node(self.name).recovery.reboot_timeout
        return reboot_time + (self._shared.change.timeout if may_be_in_command else 0)

    def _ask(self, *, once: bool) -> bool:
        """Return whether the node answered. Raises Unreachable once it has been away for too long.

        Every request is the same, so one also revives a dead worker, or a run that was lost with the node's store.
        """
        request = self._request(start=True, once=once)
        try:
            with closing(self._shared.transport.stream(self.name, request, self._is_left_to_itself)) as answers:
                for answer in answers:
                    self._hear(answer)
        except Blocked:
            raise
        except Unreachable:
            self._patience = self._patience or Deadline.after(self._time_to_answer())
            if self._patience.expired:
                raise
            return self.report is not None
        return True

    def _follow(self, pause: float) -> Work[None]:
        interrupted, failed_starts = self._shared.interrupted, 0
        while not self._is_left_to_itself() and (self.has_begun or not interrupted.is_set()):
            starts = self._run.starts if self._run else 0
            answered = self._ask(once=bool(pause))
            if self.report or (interrupted.is_set() and not answered):
                return
            if not answered:
                if not self._run:
                    self._shared.show(self.name, "waiting for it to answer")
                yield pause or 2
                continue
            has_started = self._working or (self._run is not None and self._run.starts > starts)
            failed_starts = 0 if has_started else failed_starts + 1
            if failed_starts >= _TRIES_TO_START:
                raise GpuhcError(_NO_WORKER)
            yield pause if has_started else 0.5 * (failed_starts - 1)
