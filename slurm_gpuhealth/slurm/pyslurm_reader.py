"""Read through pyslurm in a child, and fall back to Slurm's commands.

A pyslurm that fails or hangs looks the same as a controller that does. So the commands are run while pyslurm is still
trying, and pyslurm is given up only if they get a prompt answer and it gets none.

Each read starts a Python, which makes it about ten times slower than the command. All changes use the commands.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import ProgramError, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.text import one_line

T = TypeVar("T")

_HEAD_START = 2
_PROMPT = 1  # commands that take longer have waited for the controller
_GRACE = 2  # libslurm tries a controller that was down again each second


class _Attempt:
    """One run of `pyslurm_child`, and what it has said."""

    def __init__(self, child: process.Child) -> None:
        self._child = child
        self.ended = False
        self.said: dict[str, Any] = {}

    def wait(self, deadline: Deadline) -> None:
        if self.ended or not self._child.wait(deadline):
            return
        self.ended, finished = True, self._child.close()
        for line in finished.out.split("\n"):
            with suppress(ValueError):
                if line.startswith("{"):  # libraries print here too
                    self.said.update(json.loads(line))
        if not self.said.keys() & {"answer", "refusal", "problem"}:
            last = finished.err.strip().rpartition("\n")[2]
            how = f"exited with status {finished.code}" if (finished.code or 0) >= 0 else "crashed"
            when = "" if "loaded" in self.said else " at import"
            self.said["problem"] = how + when + (f" ({last})" if last else "")

    @property
    def answered(self) -> bool:
        return "answer" in self.said or "refusal" in self.said

    @property
    def cannot_load(self) -> bool:
        """Whether the child ended before it had loaded pyslurm. Loading needs no controller, so no outage caused it."""
        return self.ended and "loaded" not in self.said

    @property
    def problem(self) -> str:
        return str(self.said.get("problem") or f"did not answer in {_HEAD_START + _GRACE} s")

    def answer(self) -> Any:
        if "refusal" in self.said:
            raise SlurmError(one_line(self.said["refusal"]))
        return self.said["answer"]


class PyslurmReader:
    _given_up: ClassVar[set[str | None]] = set()  # by folder, for the life of this process

    def __init__(
        self,
        folder: str | None,
        env: Callable[[], dict[str, str]],
        release: Callable[[], str],
        report: Callable[[str], None],
    ) -> None:
        self._folder, self._env, self._release, self._report = folder, env, release, report

    def read(
        self, question: Sequence[str], convert: Callable[[Any], T], by_command: Callable[[], T], deadline: Deadline
    ) -> T:
        # A hung pyslurm must not use up the time that a drain needs.
        if self._folder in self._given_up or deadline.remaining < _HEAD_START + _PROMPT + _GRACE:
            return by_command()
        args = (str(deadline.remaining), self._folder or "", self._release(), *question)
        try:
            child = process.Child(process.own_module("slurm.pyslurm_child", *args), self._env())
        except ProgramError as error:
            self._give_up(f"cannot be run ({error})")
            return by_command()
        try:
            attempt = _Attempt(child)
            attempt.wait(deadline.within(_HEAD_START))
            if not attempt.answered and not attempt.cannot_load:
                prompt = Deadline.after(_PROMPT)
                value = by_command()
                if prompt.expired:
                    return value
                attempt.wait(deadline.within(_GRACE))
        finally:
            child.close()
        if attempt.answered:
            return convert(attempt.answer())
        self._give_up(attempt.problem)
        return by_command()  # ask again, since a decision must rest on the present state

    def _give_up(self, problem: str) -> None:
        self._given_up.add(self._folder)
        self._report(f"pyslurm {one_line(problem, 300)}; using Slurm's commands instead")
