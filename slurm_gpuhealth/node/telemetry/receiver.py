"""What the store keeps for each receiver: how far it has got, when it may be sent more, and why it is failing."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

from slurm_gpuhealth.errors import ExportError, Throttled
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node

TURN = 20  # for how many seconds, from its first message, one export goes on sending to a receiver
_MIN_WAIT, _MAX_WAIT = 1, 3600  # the limits on a receiver's Retry-After


class TurnOver(Exception):
    """This export has used up its time for the receiver. The next export continues from here."""


class Receiver:
    """One receiver during one export. `pace` is the least number of seconds between two messages."""

    def __init__(self, node: Node, name: str, pace: float = 0) -> None:
        self.node, self.name, self._pace = node, name, pace
        self._turn: Deadline | None = None
        self.position: dict[str, Any] = dict(node.recall(memos.sent_to(name)))
        if not self.position:
            self.move(began=time.time(), number=0, digested=0, out=False)

    def move(self, **changes: object) -> None:
        if any(self.position.get(key) != value for key, value in changes.items()):
            self.position.update(changes)
            self.node.remember(memos.sent_to(self.name), self.position)

    @property
    def problem(self) -> str | None:
        """Why the last message failed. It stays set until the receiver accepts a message."""
        return self.position.get("problem")

    def _wait(self) -> None:
        self._turn = self._turn or Deadline.after(TURN)
        wait = (self.position.get("not_before") or 0) - time.time()
        wait = wait if 0 < wait <= _MAX_WAIT else 0  # a longer wait means that the clock was set back
        if wait >= self._turn.remaining:
            raise TurnOver
        time.sleep(wait)

    def _next_slot(self) -> float | None:
        return time.time() + self._pace if self._pace else None

    def send(self, message: Callable[[], None]) -> None:
        """Call `message` once the receiver may be sent to, and again if it asks for a wait that fits in its turn."""
        while True:
            self._wait()
            try:
                message()
            except Throttled as error:
                # Every node is told the same wait, so they must not all come back at the same moment.
                wait = min(max(error.seconds, _MIN_WAIT) * random.uniform(1, 1.5), _MAX_WAIT)
                self.move(problem=str(error), not_before=time.time() + wait)
            except ExportError as error:
                self.move(problem=str(error), not_before=self._next_slot())
                raise
            else:
                self.move(problem=None, not_before=self._next_slot())
                return
