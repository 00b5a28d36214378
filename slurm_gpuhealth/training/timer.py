"""The step timer.

In synchronous training a step takes every rank equally long, since the fast ones wait in the collective. So the timer
also measures that wait. The rest is the rank's work: the time from leaving one collective to reaching the next.

Waits that are spread through a step, as with FSDP or tensor parallelism, count as work and can hide a straggler.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slurm_gpuhealth.training import location
from slurm_gpuhealth.training.clocks import clock_for
from slurm_gpuhealth.training.records import KEPT_STEPS, MICROSECONDS, Record
from slurm_gpuhealth.training.server import Server
from slurm_gpuhealth.training.writer import Writer, complain

# The file is written after so many seconds, or so many steps: the ranks' files must have steps in common.
_EVERY_SECONDS, _EVERY_STEPS = 10, KEPT_STEPS // 4
_MAX_MARKS, _MAX_PENDING = 4096, 256


class StepTimer:
    """Times training steps. Make one on every rank, once the model is on its device, and call `step()` once a step.

    With a PyTorch `model`, it finds the wait for DDP's all-reduce by itself. Put any other collective inside
    `waiting()`. `folder` replaces the job's own folder in `jobs.steps_dir`. No method raises an error.
    """

    def __init__(self, model: Any = None, *, folder: str | os.PathLike[str] | None = None) -> None:
        self._is_on, self._pid = True, os.getpid()
        self._hooks: list[Any] = []
        self._writer: Writer | None = None
        self._server: Server | None = None
        self._marks: list[Any] = []  # of this step: its start, and the start and end of each wait
        self._depth, self._in_backward = 0, False
        self._pending: deque[list[Any]] = deque()  # the marks of steps that the GPU may not have finished
        self._steps: deque[tuple[int, int]] = deque(maxlen=KEPT_STEPS)
        self._count = self._offered_count = self._last_time = 0
        self._offered_at = time.monotonic()
        self._safely(self._start, model, folder)

    def step(self) -> None:
        """End one step and begin the next."""
        self._safely(self._step)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the time inside the block as waiting, not as this rank's work."""
        self._safely(self._arrive)
        try:
            yield
        finally:
            self._safely(self._leave)

    def close(self) -> None:
        """Write the last steps, waiting a few seconds at most. This is also called at exit."""
        atexit.unregister(self.close)
        self._safely(self._collect)
        self._safely(self._offer)
        self._is_on = False
        while self._hooks:
            self._hooks.pop().remove()
        writer, self._writer = self._writer, None
        if writer and os.getpid() == self._pid:  # a fork has no thread
            writer.close()
        if self._server and os.getpid() == self._pid:
            self._server.close()

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        if self._is_on:
            try:
                action(*args)
            except Exception as error:
                self._is_on = False
                with suppress(Exception):
                    complain(f"stopped by {error!r:.300}; training goes on")

    def _start(self, model: Any, folder: str | os.PathLike[str] | None) -> None:
        self._clock, env = clock_for(model), dict(os.environ)
        self._rank = location.identify(env, self._clock.device, self._clock.uuid)
        if model is not None:
            # The way in which DDP and FSDP themselves run code at the end of a backward pass.
            self._after_backward = sys.modules["torch"].autograd.Variable._execution_engine.queue_callback
            trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
            self._hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in trained]
        self._writer = Writer(None if folder is None else os.fspath(folder), env, self._record())
        with suppress(OSError):  # the steps can be timed without it
            self._server = Server(self._rank, lambda: self._count + len(self._pending))
        atexit.register(self.close)
        self._marks = [self._clock.mark()]

    def _on_gradient(self, parameter: Any) -> None:
        """Queue the callbacks that time DDP's wait for its all-reduces.

        DDP waits in a callback that it queues after the last gradient, and callbacks run in order. So a callback queued
        at the first gradient runs after the computation and before the wait, and one that it queues in turn runs after.
        """
        if self._is_on and not self._in_backward:
            self._in_backward = True
            self._safely(self._after_backward, self._before_wait)

    def _before_wait(self) -> None:
        self._safely(self._arrive)
        self._safely(self._after_backward, self._after_wait)

    def _after_wait(self) -> None:
        self._in_backward = False
        self._safely(self._leave)

    def _arrive(self) -> None:
        self._depth += 1
        if self._depth == 1 and len(self._marks) < _MAX_MARKS:
            self._marks.append(self._clock.mark())

    def _leave(self) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth == 0 and len(self._marks) % 2 == 0:
            self._marks.append(self._clock.mark())

    def _step(self) -> None:
        self._depth, self._in_backward = 0, False  # a backward pass that raised has not run its callbacks
        self._leave()
        now = self._clock.mark()
        self._pending.append([*self._marks, now])
        self._marks, self._last_time = [now], int(time.time())
        if now is not None:  # a graph that is being captured allows no query
            self._collect()
        if self._count - self._offered_count >= _EVERY_STEPS or time.monotonic() - self._offered_at >= _EVERY_SECONDS:
            self._offer()

    def _collect(self) -> None:
        while self._pending:
            marks = self._pending[0]
            if all(mark is not None and self._clock.has_passed(mark) for mark in marks):
                total = max(0, self._clock.between(marks[0], marks[-1]))
                waited = sum(map(self._clock.between, marks[1:-1:2], marks[2:-1:2]))
                work = min(total, max(0, total - waited))
                self._steps.append((round(total * MICROSECONDS), round(work * MICROSECONDS)))
            elif len(self._pending) > _MAX_PENDING or any(mark is None for mark in marks):
                self._steps.clear()  # the file has no way to say that a step is missing
            else:
                return
            self._pending.popleft()
            self._count += 1

    def _record(self) -> Record:
        totals, works = [total for total, _ in self._steps], [work for _, work in self._steps]
        return Record(self._rank, self._last_time, self._count - len(totals), totals, works)

    def _offer(self) -> None:
        self._offered_count, self._offered_at = self._count, time.monotonic()
        if self._writer:
            self._writer.offer(self._record())
