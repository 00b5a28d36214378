"""Reach a node's agent with `srun --no-allocate`, which works on a drained node, or with ssh.

The agent only stores a request. Under srun it cannot start the worker: with ConstrainDevices=yes a step is denied the
GPUs, and with proctrack/cgroup its children die with it. So the Prolog of the next srun, which follows the progress,
starts the worker. Over ssh no Prolog runs, and the agent starts the worker itself.
"""

from __future__ import annotations

import json
import resource
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from slurm_gpuhealth import process
from slurm_gpuhealth.config.load import ConfigFile, node_name
from slurm_gpuhealth.errors import GpuhcError, Unreachable
from slurm_gpuhealth.fleet import srun_errors
from slurm_gpuhealth.fleet.srun_steps import SrunSteps
from slurm_gpuhealth.model import protocol
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.slurm.client import Slurm

T = TypeVar("T")
Message = dict[str, Any]

_SILENCE = 4 * protocol.HEARTBEAT


class Transport:
    """Talks to the nodes' agents. Each node gets its own srun or ssh, as one unreachable node fails a whole launch."""

    def __init__(self, slurm: Slurm, config: ConfigFile) -> None:
        self.slurm, self.config = slurm, config
        self._here = config.for_node(node_name())
        self._steps = SrunSteps(self._here.paths)

    def width(self, nodes: Iterable[str]) -> int:
        """Return how many of these nodes may be contacted at once, and raise the limit on open files to fit."""
        width = self._here.transport.max_connections
        if any(self.config.for_node(name).transport.kind == "srun" for name in nodes):
            width = min(width, self._steps.most_at_once() or width)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 12 * width + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        return width

    def on_each(self, nodes: Sequence[NodeState], work: Callable[[NodeState], T]) -> dict[str, T]:
        """Do the work for each node, for as many at once as `width` allows."""
        pool = ThreadPoolExecutor(self.width(state.name for state in nodes))
        try:
            futures = {state.name: pool.submit(work, state) for state in soundest_first(nodes)}
            return {state.name: futures[state.name].result() for state in nodes}
        finally:
            pool.shutdown(cancel_futures=True)

    def _lines(self, node: str, request: Message, give_up: Callable[[], bool]) -> Generator[str, None, None]:
        """Yield what the agent prints. Its output always ends with Unreachable, which says why it ended."""
        config = self.config.for_node(node)
        over_ssh = config.transport.kind == "ssh"
        asked = json.dumps({"protocol": protocol.VERSION, **request, "over_ssh": over_ssh})
        agent = process.own_module("node.agent", self.config.file or "", node, asked, python=config.paths.python)
        if not over_ssh:
            finished = yield from self._steps.lines(node, agent, config.transport.srun_options, _SILENCE, give_up)
            raise Unreachable(srun_errors.complaint(finished.err))
        from slurm_gpuhealth.fleet import ssh  # late, since ClusterShell's workers are slow to import

        session = ssh.Session(node, agent, config.transport.ssh_options)
        try:
            yield from session.lines(_SILENCE, give_up)
        finally:
            finished = session.close()
        raise Unreachable(ssh.complaint(finished))

    def stream(
        self, node: str, request: Message, give_up: Callable[[], bool] = lambda: False
    ) -> Generator[Message, None, None]:
        """Yield the agent's answers as they come. Raises Unreachable if they break off."""
        ended = False
        try:
            with closing(self._lines(node, request, give_up)) as lines:
                for line in lines:
                    message = _decode(line)
                    if "error" in message:
                        raise GpuhcError(one_line(message["error"]))
                    ended = ended or "end" in message
                    if message and not ended:
                        yield message
        except Unreachable:
            if not ended and not give_up():
                raise

    def answers(self, state: NodeState, request: Message) -> Iterator[Message]:
        if state.powered_down:
            raise Unreachable("it is powered down")
        yield from self.stream(state.name, request)

    def ask(self, state: NodeState, request: Message) -> Message:
        answer: Message = {}
        for message in self.answers(state, request):
            answer.update(message)
        return answer


def soundest_first(nodes: Iterable[NodeState]) -> list[NodeState]:
    """Order the nodes so that the one that is tried first tells the most about the site's Prolog."""
    return sorted(nodes, key=lambda state: (not state.flags.isdisjoint({"NOT_RESPONDING", "DOWN"}), state.drained))


def _decode(line: str) -> Message:
    try:
        return dict(json.loads(line.partition(protocol.MARK)[2]))
    except ValueError:
        return {}
