"""The sweep: a node's own part in testing the idle fleet, a few nodes at a time."""

from __future__ import annotations

import time
from collections.abc import Collection

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Request
from slurm_gpuhealth.node.runtime import cloud, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import fleet_limit, sweep
from slurm_gpuhealth.slurm.local_jobs import local_jobs


def _every(node: Node) -> float | None:
    can_run = node.config.sweep.mode == "job" or not cloud.terminates_drained_nodes(node.config)
    is_on = node.config.recovery.auto and can_run
    return node.config.sweep.every if is_on and node.store.inventory() else None


def due_at(node: Node) -> float | None:
    if (every := _every(node)) is None:
        return None
    due = node.recall(memos.SWEEP_DUE)
    if due is None and not node.read_only and not node.config.dry_run:
        due = sweep.first_due(node.name, time.time(), every)
        node.remember(memos.SWEEP_DUE, due)
    return due and sweep.within_one_period(due, time.time(), every)


def is_due(node: Node) -> bool:
    due = due_at(node)
    return due is not None and time.time() >= due


def is_overdue(node: Node) -> bool:
    due = due_at(node)
    return due is not None and sweep.is_overdue(due, time.time(), _every(node) or 0)


def findings(node: Node) -> list[Finding]:
    overdue = Finding("sweep", Status.WARNING, "the periodic GPU test is overdue, as the node is never idle for long")
    return [overdue] if is_overdue(node) else []


def _insists(node: Node) -> bool:
    return node.config.sweep.drain_overdue and is_overdue(node)


def wants_to_try(node: Node) -> bool:
    """Whether to drain for a sweep now. A node that is due tries once in each interval, which all nodes share."""
    if node.config.sweep.mode != "drain" or not is_due(node) or node.config.dry_run:
        return False
    every, now = _every(node) or 0, time.time()
    if now < sweep.within_one_period(node.recall(memos.SWEEP_NOT_BEFORE), now, every):
        return False
    if not _insists(node) and local_jobs(node.name):
        return False
    node.remember(memos.SWEEP_NOT_BEFORE, sweep.next_interval(now, every))
    return True


def request_for(node: Node, state: NodeState) -> Request | None:
    insist = _insists(node)
    if not sweep.is_free(state) or (state.busy and not insist):
        return None
    return Request("the sweep", level=2, precaution=True, unattended=True, sweep=True, insist=insist)


def wait_our_turn(node: Node) -> None:
    """Of the nodes that try in the same health check, let the one that has gone untested longest go first."""
    if (due := due_at(node)) is not None:
        time.sleep(sweep.head_start(due, time.time(), _every(node) or 1))


def has_room(config: Config, nodes: Collection[NodeState]) -> bool:
    """Whether one more node may be swept. It may fail a threshold and stay out, so the fleet limit applies too."""

    def is_out(node: NodeState) -> bool:
        return fleet_limit.is_under_test(node) or fleet_limit.is_circumstantial_drain(node)

    return not (
        fleet_limit.why_full(config.fleet.max_drains, config.node, nodes, is_out)
        or fleet_limit.why_full(config.sweep.max_nodes, config.node, nodes, fleet_limit.is_under_test, at_least=1)
    )


def note_refusal(node: Node) -> None:
    """Put off the next try of a sweep that could not start, since each try reads all jobs and all nodes."""
    if every := node.config.sweep.every:
        refusals = node.recall(memos.SWEEP_REFUSED) + 1
        not_before = time.time() + sweep.pause_after_refusals(node.name, refusals, every)
        node.commit(memos=memos.SWEEP_REFUSED.entry(refusals) | memos.SWEEP_NOT_BEFORE.entry(not_before))


def note_result(node: Node, *, passed: bool) -> None:
    """Set the time of the next sweep. Any pass of the GPU tests counts as a sweep. Without a pass, try again sooner."""
    if not (every := node.config.sweep.every):
        return
    now = time.time()
    later = memos.SWEEP_DUE.entry(now + every) if passed else memos.SWEEP_NOT_BEFORE.entry(now + every / 7)
    node.commit(memos=later | memos.SWEEP_REFUSED.entry(None))
