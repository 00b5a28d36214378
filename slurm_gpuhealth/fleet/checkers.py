"""Add to a node's status what its Extra field says about its health check. An unprotected node is never ok."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache

from slurm_gpuhealth.fleet.next_step import NODE
from slurm_gpuhealth.fleet.status import NodeStatus
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import checker, extra, notes
from slurm_gpuhealth.policy.checker import Checker
from slurm_gpuhealth.policy.ownership import Owner

_DOCTOR = f"gpuhc doctor {NODE}"
Trouble = tuple[Status, str, str]  # the node's health, what is wrong, and the next step


@cache  # most nodes have the same text
def _read(text: str) -> Checker:
    return checker.read(text)


def _unchecked(node: NodeState, shown: Checker, now: float) -> Trouble | None:
    if shown.mode == checker.BROKEN:
        return Status.UNKNOWN, "its health check fails to run", _DOCTOR
    if not shown.mode and not extra.has_room(node.extra):
        why = f"its health check cannot report, because {notes.NO_ROOM}"
        return Status.UNKNOWN, why, "set warnings.extra = false for this node"
    if shown.mode not in checker.MODES:
        return Status.UNKNOWN, "no health check has reported from it", _DOCTOR
    if checker.is_silent(node.name, shown, now):
        return Status.UNKNOWN, f"no health check has reported since {one_line(shown.day, 10)}", _DOCTOR
    return None


def _trouble(shown: Checker) -> Trouble | None:
    if shown.mode == checker.PAUSED:
        end = int(shown.until) if shown.until.isdecimal() and len(shown.until) < 12 else 0
        until = f" until {time.strftime('%F %R', time.localtime(end))}" if end else ""
        return Status.WARNING, f"paused{until}, so nothing is checked", f"gpuhc unpause {NODE}, when you are ready"
    if shown.would:
        return Status.FAILURE, f"dry run: it would be drained for {one_line(shown.would)}", f"gpuhc history {NODE}"
    dry = "dry run: a fault would not drain it" if shown.mode == checker.DRY_RUN else ""
    if shown.blind:
        said = f"a check cannot run: {one_line(shown.blind)}"
        return Status.UNKNOWN, f"{said}; {dry}" if dry else said, _DOCTOR
    return (Status.WARNING, dry, "gpuhc history --dry-run --summary") if dry else None


def with_checker(status: NodeStatus, node: NodeState, is_expected: Callable[[str], bool], now: float) -> NodeStatus:
    """`is_expected(name)` says whether the node's settings have its checker report."""
    shown = _read(node.extra)
    if unchecked := _unchecked(node, shown, now):
        # A node that is off runs neither health checks nor jobs.
        is_off = node.powered_down or not node.flags.isdisjoint({"DOWN", "FUTURE", "POWERING_UP"})
        if is_off or (not shown.mode and not is_expected(node.name)):
            return status
    mode, trouble = None if unchecked else shown.mode, unchecked or _trouble(shown)
    if not trouble:
        return status._replace(mode=mode)
    health, said, step = trouble
    status = status._replace(mode=mode, checker=said)
    return (
        status._replace(health=worst([health, status.health]), next_step=step)
        if status.owner is Owner.NOBODY
        else status
    )
