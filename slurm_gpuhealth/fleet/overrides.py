"""`gpuhc drain` and `gpuhc resume` on the head node."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_gpuhealth.errors import GpuhcError, SlurmError, UsageError
from slurm_gpuhealth.fleet.transport import Message, Transport
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import holds, reasons, transitions
from slurm_gpuhealth.policy.ownership import Owner, owner
from slurm_gpuhealth.slurm.drain import DrainManager

Answer = tuple[Status, str]


def short_text(given: str, name: str, if_empty: str, limit: int = holds.MAX_LENGTH) -> str:
    text = one_line(given, 2 * limit)
    if not text:
        raise UsageError(f"{name} is empty; {if_empty}")
    if len(text) > limit:
        raise UsageError(f"{name} is longer than the limit of {limit} characters")
    return text


def hold_text(reason: str) -> str:
    return holds.by_admin(short_text(reason, "--reason", "say why the nodes are held")).text


def drain(transport: Transport, nodes: Sequence[NodeState], by: str, text: str, take_over: bool) -> dict[str, Answer]:
    def one(state: NodeState) -> Answer:
        try:
            answer = transport.ask(state, {"op": "drain", "by": by, "text": text, "take_over": take_over})
        except GpuhcError as error:
            return _drain_from_here(transport, state.name, text, take_over, str(error))
        return Status(answer["status"]), answer["summary"]

    return transport.on_each(nodes, one)


def _drain_from_here(transport: Transport, name: str, text: str, take_over: bool, problem: str) -> Answer:
    """Drain a node that did not answer, from the head node.

    The node reads the hold from its reason when it next asks Slurm, which it does at each boot.
    """
    if transport.config.for_node(name).dry_run:
        return Status.UNKNOWN, f"dry_run is on, so nothing was done; {problem}"
    drains = DrainManager(transport.slurm, name)
    try:
        state = drains.read()
        incident = Incident("", 0, "", hold=text)
        if owner(state) is Owner.US:
            incident = transitions.rebuilt(incident, state)
        if not holds.has_room_for(incident, holds.by_admin(text)):
            return Status.UNKNOWN, f"not added, because its holds would exceed {holds.MAX_TOTAL} characters; {problem}"
        drains.drain(state, reasons.compose(incident), claimed=take_over)
    except SlurmError as error:
        return Status.UNKNOWN, f"not held: {error}; {problem}"
    others = "; ".join(hold.text for hold in holds.of(incident)[1:])
    also = f"; its earlier holds remain: {others}" if others else ""
    return Status.WARNING, f"held in Slurm, but the node could not record it: {problem}{also}"


def _tell(transport: Transport, nodes: Sequence[NodeState], request: Message, otherwise: str) -> dict[str, Answer]:
    def one(state: NodeState) -> Answer:
        try:
            answer = transport.ask(state, request)
        except GpuhcError as error:
            return Status.UNKNOWN, f"{otherwise}: {error}"
        return Status(answer["status"]), answer["summary"]

    return transport.on_each(nodes, one)


def resume(
    transport: Transport, nodes: Sequence[NodeState], by: str, take_over: bool, relearn: bool = False, reason: str = ""
) -> dict[str, Answer]:
    """Ask each node to resume. Only the node can close its incident, so an unreachable node is not resumed."""
    request = {"op": "resume", "by": by, "take_over": take_over, "relearn": relearn, "reason": reason}
    return _tell(transport, nodes, request, "not resumed")


def pause(transport: Transport, nodes: Sequence[NodeState], by: str, seconds: float) -> dict[str, Answer]:
    """Pause gpuhc on the nodes. A pause of 0 seconds ends the current one."""
    return _tell(transport, nodes, {"op": "pause", "by": by, "seconds": seconds}, "nothing was changed")
