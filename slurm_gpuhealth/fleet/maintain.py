"""`gpuhc maintain` on the head node: start a change on one batch of nodes after another. The nodes do the work."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from slurm_gpuhealth.fleet.maintain_node import NodeChange, Shared
from slurm_gpuhealth.fleet.turns import Turns, pause_between_polls
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy.maintenance_reports import CONTINUE, Command, Report, Verdict

INTERRUPTED = "interrupted"


def change_id(command: str, reboot: bool, name: str) -> str:
    return hashlib.sha256(json.dumps([command, reboot, name]).encode()).hexdigest()[:8]


class Maintenance:
    def __init__(self, shared: Shared, batch: int, max_failures: int) -> None:
        self._shared, self._batch, self._max_failures = shared, batch, max_failures
        self.stopped: str | None = None  # why it did not go on to the end

    def run(self, states: Sequence[NodeState]) -> dict[str, Report]:
        """Ask every node how far it is, follow those that have begun, and then take the others in batches.

        Ctrl-C starts no more nodes. Those that have begun go on by themselves.
        """
        nodes = {state.name: NodeChange(self._shared, state) for state in states}
        try:
            self._shared.transport.on_each(states, lambda state: nodes[state.name].survey())
            self._follow([node for node in nodes.values() if node.has_begun and not node.report])
            while not self.stopped and (waiting := [node for node in nodes.values() if not node.report]):
                failures = sum(node.report.counts for node in nodes.values() if node.report)
                if failures > self._max_failures:
                    self.stopped = f"{failures} failed, and --max-failures is {self._max_failures}"
                else:
                    self._follow(waiting[: self._batch])
        except KeyboardInterrupt:
            self.stopped = INTERRUPTED
        return {name: node.report or self._unfinished(node) for name, node in nodes.items()}

    def _follow(self, nodes: Sequence[NodeChange]) -> None:
        width = self._shared.transport.width(node.name for node in nodes)
        pause = pause_between_polls(len(nodes)) if len(nodes) > width else 0
        with Turns({node.name: node.follow(pause) for node in nodes}, width) as turns:
            try:
                turns.wait()
            except KeyboardInterrupt:
                self.stopped = INTERRUPTED
                self._shared.interrupted.set()
                turns.hurry()
            turns.wait()

    def _unfinished(self, node: NodeChange) -> Report:
        if not node.is_surveyed:
            return Report(Verdict.UNKNOWN, Command.UNKNOWN, "interrupted before the node was contacted", CONTINUE)
        if node.has_begun:
            return Report(Verdict.RUNNING, Command.UNKNOWN, "the node continues in the background", CONTINUE)
        advice = CONTINUE if self.stopped == INTERRUPTED else f"fix the failed nodes, then {CONTINUE}"
        return Report(Verdict.NOT_STARTED, why=self.stopped or "", advice=advice)
