"""The state of nodes, from Slurm alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.fleet.draining import Waiting
from slurm_gpuhealth.fleet.next_step import NODE, next_step
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.incidents import AT_WORK, Stage
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import causes, extra, isolation, notes, reasons, sightings, warnings
from slurm_gpuhealth.policy.ownership import Owner, owner

_BASE_STATES = ("DOWN", "FAIL", "COMPLETING", "ALLOCATED", "MIXED", "IDLE", "FUTURE")
STATES = (*(state.lower() for state in _BASE_STATES), "unknown", "draining", "drained", "testing", "held")
# Each node counts under one of these.
TOTALS = ("ok", "warning", "failure", "testing", "held", "other")


class Withheld(NamedTuple):
    gpu: int | None
    reason: str  # as the node's would be if it were drained
    since: float | None
    gpu_hours_saved: int


class NodeStatus(NamedTuple):
    node: str
    state: str
    health: Status
    reason: str | None
    owner: Owner
    since: float | None = None
    warnings: Sequence[str] = ()
    next_step: str | None = None  # with NODE for its name
    partitions: Sequence[str] = ()
    cause: str | None = None  # the id of the common cause through which it failed
    culprit: bool = False
    mode: str | None = None  # of its checker, if that is known
    checker: str | None = None  # why the checker does not protect it
    note: str | None = None
    waiting: Waiting | None = None  # if it is draining
    withheld: Withheld | None = None

    @property
    def label(self) -> str:
        if self.withheld:
            return f"{self.state} (one GPU withheld)"
        if self.checker and self.owner is Owner.NOBODY:
            return f"{self.state} ({'not checked' if self.health is Status.UNKNOWN else self.mode})"
        if self.owner is Owner.OTHER:
            return f"{self.state} by someone else" if self.state.startswith("drain") else self.state
        shows_health = self.health in (Status.WARNING, Status.FAILURE) and self.state not in ("held", "testing")
        return f"{self.state} ({self.health})" if shows_health else self.state

    @property
    def total(self) -> str:
        if self.state in ("held", "testing"):
            return self.state
        return "other" if self.health is Status.UNKNOWN else str(self.health)

    @property
    def urgency(self) -> int:
        return ("ok", "other", "warning", "testing", "failure", "held").index(self.total)


def _state(node: NodeState) -> str:
    if node.drained and "DOWN" not in node.flags:
        return "draining" if node.busy else "drained"
    return next((flag.lower() for flag in _BASE_STATES if flag in node.flags), "unknown")


def _own_status(node: NodeState, recovery: Callable[[str], Recovery], stray: str | None) -> NodeStatus:
    whose, state = owner(node), _state(node)
    note = one_line(text, notes.MAX_LENGTH) if (text := extra.read(node.extra, "note")) else None
    warned, warned_since = warnings.parse(node.comment) if node.comment else ((), None)
    shown, warned = warned, [*warned, stray] if stray else warned
    if whose is Owner.NOBODY and state not in ("down", "fail", "unknown"):  # any reason that it shows is stale
        advice = f"gpuhc status {NODE} --gpus" if shown else "compare topology.conf with the rack's NVLink partitions"
        health, step = (Status.WARNING, advice) if warned else (Status.OK, None)
        return NodeStatus(node.name, state, health, None, whose, warned_since, warned, step, node.partitions, note=note)
    health, step = Status.UNKNOWN, None
    if whose is Owner.US:
        parsed = reasons.parse(node.reason)
        if parsed.stage is Stage.PASSED or (parsed.hold is not None and not parsed.fault):
            health = Status.WARNING
        elif parsed.fault:
            health = Status.FAILURE
        if parsed.hold is not None:
            state = "held"
        elif parsed.stage in AT_WORK and state == "drained":
            state = "testing"
        step = next_step(node, parsed, recovery(node.name))
    reason = one_line(node.reason, reasons.MAX_LENGTH) or None
    return NodeStatus(node.name, state, health, reason, whose, node.since, warned, step, node.partitions, note=note)


def _with_withheld_gpu(status: NodeStatus, node: NodeState) -> NodeStatus:
    if status.owner is not Owner.NOBODY or not (reason := extra.read(node.extra, isolation.REASON_KEY)):
        return status
    since, saved = (extra.read(node.extra, key)[:12] for key in (isolation.SINCE_KEY, isolation.SAVED_KEY))
    fault, began = reasons.parse(reason).fault, int(since) if since.isdecimal() else None
    gpu = fault.gpu.number if fault and fault.gpu else None
    withheld = Withheld(gpu, one_line(reason, reasons.MAX_LENGTH), began, int(saved) if saved.isdecimal() else 0)
    step = f"none: it drains once it is idle. To drain it now, run gpuhc requalify {NODE}"
    return status._replace(
        health=worst([status.health, Status.WARNING]), since=began, next_step=step, withheld=withheld
    )


def status_of(
    node: NodeState, recovery: Callable[[str], Recovery] = lambda name: Recovery(), stray: str | None = None
) -> NodeStatus:
    """Return a node's status. `recovery(name)` gives its settings, which decide whether it waits for a person.

    `stray` is the warning that its clique is not its block's.
    """
    status = _with_withheld_gpu(_own_status(node, recovery, stray), node)
    for newest in sightings.of(node)[-1:] if node.extra else ():
        # A sighting outlasts its fault, so it counts only while the reason or a warning shows that fault.
        fault = reasons.parse(node.reason).fault if status.owner is Owner.US else None
        shown = (
            [fault.tag] if fault else [] if newest.incident else [text.split()[0] for text in status.warnings if text]
        )
        if newest.cause and not set(shown).isdisjoint(newest.codes):
            return status._replace(cause=newest.cause, culprit=newest.culprit)
    return status


class CommonCause(NamedTuple):
    id: str
    cause: str
    since: float | None
    nodes: list[str]
    culprit: str | None


def common_causes(nodes: Iterable[NodeStatus]) -> list[CommonCause]:
    members: dict[str, list[NodeStatus]] = {}
    for node in nodes:
        if node.cause:
            members.setdefault(node.cause, []).append(node)
    return [
        CommonCause(
            cause,
            causes.scope_of(cause),
            causes.time_of(cause),
            [node.node for node in own],
            next((node.node for node in own if node.culprit), None),
        )
        for cause, own in members.items()
    ]


def totals(nodes: Iterable[NodeStatus]) -> dict[str, dict[str, int]]:
    """Count the nodes of each partition under each of TOTALS."""
    counts = Counter((partition, node.total) for node in nodes for partition in node.partitions)
    names = sorted({partition for partition, _ in counts})
    return {partition: {word: counts[partition, word] for word in TOTALS} for partition in names}
