"""Read through a child that can be abandoned, since a call into a driver or a mount can block for ever."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import LockBusy, ProgramError
from slurm_gpuhealth.files import Lock, read_text
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.readings import Probe
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.model.value import NamedTuple

# A killed process needs a moment to go, and is not stuck until it has had it.
_TIME_TO_DIE = 0.5
# A call to a GPU whose firmware does not answer returns, and lets its process die, only after several timeouts.
_TIME_TO_LET_GO = 20
_LONGEST_WAIT = 600


def driver_env(nvidia_lib: str | None) -> dict[str, str]:
    env = process.clean_env()
    if nvidia_lib:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, (nvidia_lib, env.get("LD_LIBRARY_PATH"))))
    return env


def _stuck_for(lock_path: str | None, grace: float = _TIME_TO_DIE) -> float | None:
    """Return how long the lock's holder has run if it is past its deadline, or else None."""
    with suppress(ValueError, IndexError):
        times = [float(word) for word in (read_text(lock_path or "") or "").split()]
        if Deadline(times[0] + grace).expired:
            return time.monotonic() - times[-1]
    return None


def exclude_probes(lock_path: str | None) -> Lock:
    """Wait for the running probe to end, and return a lock that keeps others from starting.

    A stuck probe never releases the lock, so in that case the returned lock holds nothing.
    """
    longest = Deadline.after(_LONGEST_WAIT)
    while True:
        try:
            lock = Lock(lock_path, Deadline.after(1))
        except LockBusy:
            if longest.expired or _stuck_for(lock_path, _TIME_TO_LET_GO):
                return Lock(None)
        else:
            for fd in lock.fds:
                os.ftruncate(fd, 0)  # or a probe that waits would take the caller for one that is stuck
            return lock


class Answers(NamedTuple):
    probe: Probe
    problem: str = ""
    messages: Sequence[dict[str, Any]] = ()
    seconds: float = 0  # how long the probe ran, or how long an earlier one has been stuck

    def all(self, key: str) -> list[Any]:
        return [message[key] for message in self.messages if key in message]

    def one(self, key: str) -> Any:
        return next(iter(self.all(key)), None)


class ChildProbe:
    """One run of a module in `sources`, begun at once so that the caller can do other work meanwhile.

    The child holds the lock, so while one is stuck no other starts. The lock file has the holder's
    deadline, which tells a stuck probe from one that is only ahead in the queue, and the time when it started.
    """

    def __init__(
        self,
        subject: str,
        module: str,
        args: Sequence[str],
        lock_path: str | None,
        deadline: Deadline,
        env: Mapping[str, str] | None = None,
        *,
        forked: bool = False,
    ) -> None:
        self._forked = forked
        self._subject, self._module, self._args, self._env = subject, module, args, env
        self._lock_path, self._deadline = lock_path, deadline
        self._allowed = deadline.remaining
        self._child: process.Child | None = None
        self._fair = False  # whether it had enough of its time for a miss to mean something
        self._problem = ""
        self._started = 0.0
        self._try_to_start()

    def _try_to_start(self, patience: Deadline | None = None) -> None:
        try:
            with Lock(self._lock_path, patience) as lock:
                self._started = time.monotonic()
                for fd in lock.fds:
                    with suppress(OSError):
                        os.pwrite(fd, f"{self._deadline.at:<32}{self._started:<32}".encode(), 0)
                argv = process.own_module(f"sources.{self._module}", str(self._deadline.remaining), *self._args)
                self._child = process.Child(argv, self._env, keep_fds=lock.fds, forked=self._forked)
                self._fair = self._deadline.remaining >= self._allowed / 2
        except LockBusy:
            pass
        except ProgramError as error:
            self._problem = str(error)

    def answers(self, sooner: Deadline | None = None) -> Answers:
        """Wait for the probe's answers. Giving up `sooner` than the deadline does not count as a miss."""
        deadline = min(self._deadline, sooner or self._deadline)
        while not self._child and not self._problem and not deadline.expired:
            stuck = _stuck_for(self._lock_path)
            self._try_to_start(deadline.within(0.1))
            if stuck and not self._child and _stuck_for(self._lock_path):
                return Answers(Probe.MISSED, f"an earlier probe of {self._subject} is still stuck", seconds=stuck)
        if not self._child:
            return Answers(
                Probe.NOT_RUN, self._problem or f"ran out of time waiting for other probes of {self._subject}"
            )
        try:
            self._child.wait(deadline)
        finally:
            finished = self._child.close()
        answers = self._read(finished)
        ended = max(answers.all("at")) if answers.probe is Probe.DONE else time.monotonic()
        return answers._replace(seconds=ended - self._started)

    def _read(self, finished: process.Finished) -> Answers:
        messages = []
        for line in finished.out.splitlines():
            with suppress(ValueError):
                if line.startswith("{"):  # libraries print their own warnings here too
                    messages.append(json.loads(line))
        answers = Answers(Probe.DONE, "", messages)
        if answers.one("done"):
            return answers
        if finished.code is not None and not (finished.code < 0 and self._deadline.expired):
            last = (finished.err.strip() or f"exit {finished.code}").splitlines()[-1]
            return Answers(Probe.NOT_RUN, f"the probe of {self._subject} crashed: {one_line(last)}", messages)
        # A child that was still answering in the last quarter of its time is slow, not hung.
        silent = self._deadline.at - max(answers.all("at"), default=0) > self._allowed / 4
        if answers.one("started") and self._fair and silent and self._deadline.expired:
            return Answers(Probe.MISSED, f"{self._subject} did not answer in time", messages)
        return Answers(Probe.NOT_RUN, f"no time was left to read {self._subject}", messages)
