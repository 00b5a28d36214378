"""`gpuhc requalify` on the head node: leave a request on each node, and follow it. The nodes do the work."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from slurm_gpuhealth.errors import GpuhcError, Unreachable, UsageError
from slurm_gpuhealth.fleet.srun_errors import Blocked
from slurm_gpuhealth.fleet.transport import Transport, soundest_first
from slurm_gpuhealth.fleet.turns import Turns, Work, pause_between_polls
from slurm_gpuhealth.fleet.unseen import Unseen
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Request, Result, Run
from slurm_gpuhealth.policy.outcomes import other_options, unproven

REATTACHED = "re-attached"  # a progress line that stays on the screen
_RECONNECT_TIME = 30
_TRIES_TO_START = 3
_NO_WORKER = unproven(
    "the request is waiting, but the Prolog did not start the worker",
    advice="check Prolog= in slurm.conf; the next health check also starts it",
)


class Report(NamedTuple):
    outcome: Outcome
    running: bool = False  # the node is still at work, and nobody follows it


class Requalification:
    def __init__(
        self, transport: Transport, request: Request, unseen: Unseen, show: Callable[[str, str], None], detach: bool
    ) -> None:
        self._transport, self._request, self._unseen, self._show, self._detach = (
            transport,
            request,
            unseen,
            show,
            detach,
        )
        self._interrupted = threading.Event()
        self._unfinished: set[str] = set()
        self._width = 1

    def run(self, nodes: Sequence[NodeState]) -> dict[str, Report]:
        """Start the work on each node, follow it, and return the reports.

        Ctrl-C only stops the progress display, once every reachable node has begun. The nodes keep working.
        """
        self._unfinished = {state.name for state in nodes}
        self._width = self._transport.width(self._unfinished)
        with Turns({state.name: self._one(state) for state in soundest_first(nodes)}, self._width) as turns:
            try:
                turns.wait()
            except KeyboardInterrupt:
                self._interrupted.set()
                turns.hurry()
            results = turns.wait()
        reports = {state.name: results[state.name] for state in nodes}
        if not self._detach and not self._interrupted.is_set():
            for name, report in reports.items():
                if report.outcome.result is not Result.UNREACHABLE:
                    self._unseen.forget(name)
        return reports

    def _one(self, state: NodeState) -> Work[Report]:
        name = state.name
        try:
            report = yield from self._follow(name, self._submit(state))
        except Blocked as error:
            report = Report(Outcome(Result.UNREACHABLE, error.cause, error.fix))
        except Unreachable as error:
            advice = "check that it is up and has gpuhc installed, then requalify again"
            report = Report(Outcome(Result.UNREACHABLE, str(error), advice))
        except GpuhcError as error:
            report = Report(unproven(str(error)))
        self._unfinished.remove(name)
        if not report.running:
            self._show(name, ": ".join(filter(None, (report.outcome.result, report.outcome.why))))
        return report

    def _submit(self, state: NodeState) -> Run:
        self._show(state.name, "contacting")
        unseen = {} if self._detach else self._unseen.recall(state.name)
        asked = {"op": "submit", "request": self._request._asdict(), "drained": state.drained, "unseen": None, **unseen}
        answer = self._transport.ask(state, asked)
        run = Run.from_json(answer["run"])
        if answer.get("attached") and not self._request.is_served_by(run.request):
            raise UsageError(other_options(run.request))  # a node of release 0.1 attaches to any run
        self._unseen.note(state.name, run.id, self._detach)
        if answer.get("attached"):
            self._show(state.name, f"{REATTACHED}: it had already finished" if run.outcome else REATTACHED)
        return run

    def _follow(self, name: str, run: Run) -> Work[Report]:
        """Show the run's progress until it ends or we detach.

        Following also restarts a dead worker, because the Prolog of each srun starts the worker if it is not running.
        While there are more nodes than connections, each is only asked now and then.
        """
        working, failed_starts = False, 0
        patience: Deadline | None = None

        def leaving() -> bool:
            return working and (self._detach or self._interrupted.is_set())

        while not run.outcome and not leaving():
            polling = len(self._unfinished) > self._width
            asked = {"op": "follow", "id": run.id, "once": self._detach or polling}
            starts = run.starts
            try:
                with closing(self._transport.stream(name, asked, leaving)) as answers:
                    for answer in answers:
                        run, working, patience = Run.from_json(answer["run"]), answer["working"], None
                        if not run.outcome:
                            self._show(name, run.detail)
            except Blocked:
                raise
            except Unreachable:
                # slurmd is away during a reboot, and may be during any other repair.
                repair_time = self._transport.config.for_node(name).recovery.reboot_timeout
                allowed = repair_time if run.step.is_repair else _RECONNECT_TIME
                patience = patience or Deadline.after(allowed)
                if patience.expired:
                    raise
                yield pause_between_polls(len(self._unfinished)) if polling else 2
                if self._interrupted.is_set():
                    break
                continue
            failed_starts = 0 if working or run.starts > starts else failed_starts + 1
            if failed_starts >= _TRIES_TO_START and not run.outcome:
                return Report(_NO_WORKER)
            if not run.outcome and not leaving():
                yield pause_between_polls(len(self._unfinished)) if polling and working else 0.5 * failed_starts
        if run.outcome:
            return Report(run.outcome)
        return Report(
            unproven(f"still running: {run.detail}", advice="run the same command to follow it"), running=True
        )
