"""Send benchmark commands, called errands, to the workers of many nodes. node/worker/bench.py is the other end.

A node that hears nothing for `load.head_timeout` ends its run by itself, so each must be contacted within that time.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth.errors import GpuhcError, Unreachable
from slurm_gpuhealth.fleet.transport import Message, Transport, soundest_first
from slurm_gpuhealth.fleet.turns import Turns, Work, pause_between_polls
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, unknown
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Request, Stop

_QUICK = 0.5  # how long a poll waits, so that a short errand needs only one
_DONE = ("answer", "outcome")


class Member(NamedTuple):
    hardware: str
    gpus: int
    address: str
    about: Message | None = None  # its serials and versions, only for `accept`


class BenchNodes:
    """A context manager that drains the nodes that have no jobs, and restores their state however the block ends."""

    def __init__(
        self,
        transport: Transport,
        nodes: Sequence[NodeState],
        by: str,
        show: Callable[[str, str], None],
        command: str = "bench",
    ) -> None:
        self._transport, self._states, self._show = transport, {state.name: state for state in nodes}, show
        self._request = Request(by, precaution=True, errands=True)
        self._command = command
        self._runs: dict[str, str] = {}
        self._stopping = threading.Event()
        self._renew_every = (
            min((transport.config.for_node(name).load.head_timeout for name in self._states), default=1) / 3
        )
        self._renewals: dict[str, Deadline] = {}
        self.members: dict[str, Member] = {}
        self.dropped: dict[str, Finding] = {}  # why each node is no longer a member
        self.outcomes: dict[str, Outcome] = {}

    def __enter__(self) -> BenchNodes:
        try:
            errand = {"kind": "ready", "command": self._command}
            ready = self.send({state.name: errand for state in soundest_first(self._states.values())})
        except BaseException:
            self.dismiss({})
            raise
        self.members = {name: Member(**ready[name]) for name in self._states if name in ready}
        return self

    def __exit__(self, *exc: object) -> None:
        self.dismiss({})

    def dismiss(self, last_words: Mapping[str, Message]) -> None:
        """End every node's run. `last_words` has the results that each node is to store or act on."""
        self._stopping = threading.Event()
        self.send({name: {"kind": "end", **last_words.get(name, {})} for name in list(self._runs)})

    def send(self, errands: Mapping[str, Message]) -> dict[str, Message]:
        """Send each node its command, in parallel, and return the answers. A node that does not answer is dropped.

        The nodes get their commands in the order given, so the two of a pair begin together.
        """
        if not errands:
            return {}
        answers: dict[str, Message] = {}
        names, unanswered = list(dict.fromkeys([*errands, *self._runs])), set(errands)
        width = self._transport.width(names)

        def work(name: str) -> Work[None]:
            if name in errands:
                if (answer := (yield from self._one(name, errands[name], len(names), width))) is not None:
                    answers[name] = answer
                unanswered.remove(name)
            if unanswered:
                yield from self._keep_renewing(name)
            else:
                turns.stop()

        turns = Turns({name: work(name) for name in names}, width)
        with turns:
            try:
                turns.wait()
            except KeyboardInterrupt:
                self._stopping.set()
                raise
        return {name: answers[name] for name in errands if name in answers}

    def _keep_renewing(self, name: str) -> Work[None]:
        """Tell a node that waits for the others that we are still here."""
        while name in self._runs:
            yield self._renewals[name].remaining
            self._renewals[name] = Deadline.after(self._renew_every)
            with suppress(GpuhcError):
                self._transport.ask(self._states[name], {"op": "renew", "id": self._runs[name]})

    def _enlist(self, state: NodeState) -> None:
        if state.busy:
            raise GpuhcError("it has jobs, so it was not tested")
        self._show(state.name, "contacting")
        asked = {"op": "submit", "request": self._request._asdict(), "drained": state.drained, "unseen": None}
        self._runs[state.name] = self._transport.ask(state, asked)["run"]["id"]

    def _ask(self, name: str, errand: Message, within: float) -> Message:
        """Leave the errand, which also renews the run, and wait that long for its answer."""
        self._renewals[name] = Deadline.after(self._renew_every)
        asked = {"op": "errand", "id": self._runs[name], "errand": errand, "within": within}
        said: Message = {}
        overdue = Deadline.after(within)

        def give_up() -> bool:
            # An agent of release 0.1 ignores "within", and so does not say that it will keep to it.
            return self._stopping.is_set() or (bool(said) and "within" not in said and overdue.expired)

        for message in self._transport.stream(name, asked, give_up):
            said.update(message)
            if "detail" in message and errand["kind"] != "end":
                self._show(name, message["detail"])
        return said

    def _one(self, name: str, errand: Message, nodes: int, width: int) -> Work[Message | None]:
        ending, polling = errand["kind"] == "end", nodes > width
        errand = {"id": os.urandom(8).hex(), **errand}
        try:
            if errand["kind"] == "ready":
                self._enlist(self._states[name])
            while (said := self._ask(name, errand, _QUICK if polling else self._renew_every)).keys().isdisjoint(_DONE):
                yield min(pause_between_polls(nodes), self._renewals[name].remaining) if polling else 0
        except GpuhcError as error:
            self._drop(name, unknown("unreachable" if isinstance(error, Unreachable) else "node", str(error)))
            return None
        if "outcome" in said:
            self.outcomes[name] = outcome = Outcome.from_json(said["outcome"])
            self._runs.pop(name)
            if not ending or outcome.result.status is Status.FAILURE:
                why = "it has jobs, or is not in service" if outcome.stop is Stop.NOT_IDLE else outcome.why
                failures = [finding for finding in outcome.findings if finding.status is Status.FAILURE]
                self._drop(name, failures[0] if failures else unknown("node", why))
        return said.get("answer")

    def _drop(self, name: str, why: Finding) -> None:
        self.members.pop(name, None)
        self.dropped.setdefault(name, why)
        self._show(name, f"{why.status}: {why.described}")
