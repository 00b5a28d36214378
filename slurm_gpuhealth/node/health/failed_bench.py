"""A failure of `gpuhc bench`, `fabric` or `accept` that did not drain the node stands as a warning.

These warnings have a scope of their own among the node's warnings, so no health check ends them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.node.health import warnings
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import pairs

CHECK = "bench"
_TIME = 120  # longer than a hook holds the node lock


def findings(node: Node) -> list[Finding]:
    return [Finding.from_json(data) for _, data in node.recall(memos.WARNINGS).get(CHECK, {}).values()]


def _publish(node: Node) -> None:
    warnings.show_to_jobs(node)
    warnings.publish(node, None, Deadline.after(_TIME))


def note(node: Node, command: str, found: Sequence[Finding]) -> None:
    """Store and publish, as warnings, the failures that the open incident does not already have."""
    if not (failures := having(Status.FAILURE, found)):
        return
    with node.lock("node", Deadline.after(_TIME)):
        incident, scopes = node.store.incident(), node.recall(memos.WARNINGS)
        drained_for = {fault.key for fault in incident.faults} if incident else set()
        new = [
            Finding(CHECK, Status.WARNING, f"failed: {f.summary}", f.gpu, code=f"{command}-{f.tag}", part=f.part)
            for f in failures
            if f.key not in drained_for
        ]
        if not new:
            return
        before = scopes.get(CHECK, {})
        entries = {f.key: [before[f.key][0] if f.key in before else time.time(), f.to_json()] for f in new}
        node.remember(memos.WARNINGS, {**scopes, CHECK: {**before, **entries}})
    _publish(node)


def _end(node: Node, is_cleared: Callable[[Finding], bool]) -> None:
    if not (ended := {finding.key for finding in findings(node) if is_cleared(finding)}):
        return
    with node.lock("node", Deadline.after(_TIME)):
        # The health check has copied them into its own scope.
        scopes = {
            scope: {key: entry for key, entry in entries.items() if key not in ended}
            for scope, entries in node.recall(memos.WARNINGS).items()
        }
        node.remember(memos.WARNINGS, {scope: entries for scope, entries in scopes.items() if entries})
    _publish(node)


def _is_of_the_network(warning: Finding) -> bool:
    return warning.code.partition("-")[2] == pairs.CHECK


def tests_passed(node: Node, *, measured: bool) -> None:
    """End the GPUs' warnings if the run measured their speeds. Only a pair test ends a network warning."""
    if measured:
        _end(node, lambda warning: not _is_of_the_network(warning))


def forget(node: Node) -> bool:
    """End all these warnings, when an administrator accepts the node as it is. Return whether there were any."""
    had_any = bool(findings(node))
    _end(node, lambda warning: True)
    return had_any


def pair_test_passed(node: Node, speed: float) -> None:
    """End the network warnings if `speed` matches that of the other pairs when the node failed.

    Passing is not enough, because a lone pair has no other to be compared with, and always passes.
    """
    _end(node, lambda w: _is_of_the_network(w) and not pairs.falls_short([w], speed, node.config.speed))
