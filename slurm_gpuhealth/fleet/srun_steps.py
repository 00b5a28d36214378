"""Start our steps on nodes with srun, in a way that is safe at any site."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress

from slurm_gpuhealth import process
from slurm_gpuhealth.config.settings import Paths
from slurm_gpuhealth.errors import SlurmError, Unreachable
from slurm_gpuhealth.fleet import prolog_drain, prolog_guard, srun_errors
from slurm_gpuhealth.fleet.prolog_drain import Before
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.policy.ownership import PROLOG_ERROR
from slurm_gpuhealth.slurm import srun
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.conf import find_slurm_conf

# srun itself needs no controller, so one that does not answer is asked less: only before a node's first srun.
_LEAVE_ALONE = 60
_AT_ONCE_IF_UNKNOWN = 16
# Longer than another gpuhc command needs to undo its drain.
_OTHERS_UNDO = 3


class SrunSteps:
    """The sruns of one command. Its methods may be called from many threads."""

    def __init__(self, paths: Paths) -> None:
        # Always Slurm's commands: pyslurm would start a Python for each read.
        self._slurm, self._paths = Slurm(paths), paths
        self._guard = prolog_guard.PrologGuard()
        self._lock = threading.Lock()
        self._known_settings: srun.Settings | None = None
        self._no_reads_until = Deadline.after(0)
        self._waited_for: set[str] = set()

    def _settings(self) -> srun.Settings:
        with self._lock:
            if self._known_settings is None:
                self._known_settings = {}
                with suppress(SlurmError):
                    self._known_settings = self._slurm.settings()
            return self._known_settings

    def most_at_once(self) -> int | None:
        return srun.most_at_once(settings) if (settings := self._settings()) else _AT_ONCE_IF_UNKNOWN

    def _read_before(self, node: str) -> Before | None:
        if not self._no_reads_until.expired and self._guard.has_passed(node):
            return None
        try:
            before = prolog_drain.read_before(self._slurm, node)
            if before.state.drained and before.state.reason == PROLOG_ERROR and node not in self._waited_for:
                # If another command undid this drain while our Prolog ran, we would not know the next for ours.
                self._waited_for.add(node)
                time.sleep(_OTHERS_UNDO)
                before = prolog_drain.read_before(self._slurm, node)
        except SlurmError:
            self._no_reads_until = Deadline.after(_LEAVE_ALONE)
            return None
        return before

    def lines(
        self, node: str, argv: list[str], options: tuple[str, ...], silence: float, give_up: Callable[[], bool]
    ) -> Generator[str, None, process.Finished]:
        """Yield the command's output as it comes. Raises Unreachable if there is none."""
        if srun.crashes_slurmstepd(settings := self._settings()):
            raise srun_errors.slingshot()
        variables = srun.key_variables(settings, find_slurm_conf(self._paths.slurm_conf))
        first = None
        with self._guard.trying(node):
            before = self._read_before(node)
            child = srun.run_on(self._slurm, node, argv, options, variables)
            # Killing srun does not stop the Prolog, so we do not give up before we know how that ended.
            output = child.lines(silence, lambda: first is not None and give_up())
            try:
                first = next(output, None)
            finally:
                err = child.close().err if first is None else ""
            if first is not None:
                self._guard.passed(node)
            elif srun_errors.prolog_failed(err):
                self._note_failure(node, before)
        if first is None:
            raise self._error(node, before, err)
        try:
            yield first
            yield from output
        finally:
            finished = child.close()
        return finished

    def _note_failure(self, node: str, before: Before | None) -> None:
        self._guard.failed(node, was_drained=bool(before and not prolog_drain.slurm_would_drain(before.state)))

    def _prolog_failed_late(self, before: Before | None) -> bool:
        """Whether the node is drained after srun has stopped waiting for it, as it does for a slow Prolog."""
        if not before or "NOT_RESPONDING" in before.state.flags or not prolog_drain.slurm_would_drain(before.state):
            return False
        try:
            return prolog_drain.is_drained_by_a_prolog_soon(self._slurm, before)
        except SlurmError:
            return False

    def _error(self, node: str, before: Before | None, err: str) -> Unreachable:
        if srun_errors.timed_out(err) and self._prolog_failed_late(before):
            self._note_failure(node, before)
        elif not srun_errors.prolog_failed(err):
            return srun_errors.explain(self._slurm, node, err)
        cause = (
            f"its Prolog failed for gpuhc's srun, which has no allocation ({prolog_drain.undo(self._slurm, before)})"
        )
        # The Prolog of a node under repair may fail only for the moment.
        return Unreachable(cause) if self._guard.has_passed(node) else srun_errors.Blocked(cause, prolog_guard.FIX)
