"""Undo the drain that follows when the Prolog of our own srun fails.

This is the only code on a head node that returns a node to service. It needs no proof of health, since it only puts
back what Slurm showed just before the srun. If there is any doubt, the node stays drained.

UNDRAIN is sent only if the node had no DRAIN flag before, has changed only as a failed Prolog changes it, and had no
real job that has ended since. A node under test or repair has our reason, so it never qualifies. If a node finds
a fault while it shows "Prolog error", its incident is open, so it refuses jobs and the next health check drains it.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy.ownership import PROLOG_ERROR
from slurm_gpuhealth.slurm.client import Slurm, output_format, parse_records
from slurm_gpuhealth.slurm.drain import RESUMED, DrainManager, drained_by_a_prolog

# slurmd answers srun first, and then makes two calls to the controller, each of which may take 10 s.
_TIME_TO_REPORT = 20
_POLL = 0.5
# Time for the reports of other Prologs that failed at the same moment.
_SETTLE = 1
_BY_HAND = "if it stays drained, check it and resume it with scontrol"
_JOB_FIELDS = ("JobID", "RestartCnt", "Partition", "SubmitTime", "StartTime", "EndTime")
_ENDED = "BOOT_FAIL,CANCELLED,COMPLETED,COMPLETING,DEADLINE,FAILED,NODE_FAIL,OUT_OF_MEMORY,PREEMPTED,TIMEOUT"


class Before(NamedTuple):
    state: NodeState
    time: int  # in whole seconds, like Slurm's own times


def read_before(slurm: Slurm, node: str) -> Before:
    now = int(time.time())
    return Before(slurm.node(node), now)


def slurm_would_drain(state: NodeState) -> bool:
    return state.flags.isdisjoint({"DRAIN", "FAIL"})


def _jobs(slurm: Slurm, *which: str) -> list[list[str]]:
    listed = slurm.call("squeue", "-a", "-h", *which, "-O", output_format(*_JOB_FIELDS))
    return parse_records(listed, len(_JOB_FIELDS))


def _job_that_may_have_failed(slurm: Slurm, before: Before) -> str | None:
    """Describe a real job whose Prolog or Epilog may have failed on the node since then.

    Slurm keeps no record that one did, and leaves the reason as it is if the node is drained already.
    """

    def is_since(when: str) -> bool:
        return not when.isdecimal() or int(when) >= before.time

    for job, *_, start, end in _jobs(slurm, "-w", before.state.name, "-t", _ENDED):
        if is_since(end) and (before.state.busy or is_since(start)):
            return f"job {job}"
    # A requeued job no longer names its nodes, and counts as submitted when it was requeued.
    for job, restarts, partitions, submitted, *_ in _jobs(slurm, "-t", "PENDING"):
        could_run_here = not set(partitions.split(",")).isdisjoint(before.state.partitions)
        if restarts != "0" and could_run_here and is_since(submitted):
            return f"job {job}"
    return "a job that was completing" if "COMPLETING" in before.state.flags else None


def _wait_for_drain(slurm: Slurm, node: str) -> bool:
    """Say whether the node is drained within the time that slurmd may need to report a failed Prolog."""
    deadline = Deadline.after(_TIME_TO_REPORT)
    while not slurm.node(node).drained:
        if deadline.expired:
            return False
        time.sleep(_POLL)
    return True


def is_drained_by_a_prolog_soon(slurm: Slurm, before: Before) -> bool:
    node = before.state.name
    return _wait_for_drain(slurm, node) and drained_by_a_prolog(before.state, slurm.node(node))


def _undo(slurm: Slurm, before: Before) -> str:
    drains = DrainManager(slurm, before.state.name)
    if not slurm_would_drain(before.state):
        time.sleep(_SETTLE)
    if before.state.drained:
        # If someone resumed the node while our Prolog ran, slurmd's report may still be on its way.
        _wait_for_drain(slurm, before.state.name)
        if before.state.reason == PROLOG_ERROR and drains.reason_time() > before.time:
            # Another command has undone its drain, so this one is ours. Slurm 24.11 keeps that command's reason.
            left = RESUMED if drains.read().reason == RESUMED else ""
            before = before._replace(state=before.state._replace(flags=before.state.flags - {"DRAIN"}, reason=left))
    if not slurm_would_drain(before.state):
        if (state := drains.read()).drained and state.reason == PROLOG_ERROR != before.state.reason:
            # It was resumed while our Prolog ran. It stays drained, for the reason that it had.
            drains.drain(state, before.state.reason, claimed=True)
        return "it was out of service already"
    if not _wait_for_drain(slurm, before.state.name):
        return f"Slurm has not drained it so far; {_BY_HAND}"
    time.sleep(_SETTLE)
    deadline = Deadline.after(_TIME_TO_REPORT)
    while "COMPLETING" in drains.read().flags and not deadline.expired:  # until then, a job's fate is not known
        time.sleep(_POLL)
    job = _job_that_may_have_failed(slurm, before)
    # A failed Prolog leaves an old reason with its old time. A new time means that someone has written it again.
    is_rewritten = before.state.reason not in ("", RESUMED, PROLOG_ERROR) and drains.reason_time() > before.time
    state = drains.read()
    if not state.drained:
        return "it is no longer drained"
    if not drained_by_a_prolog(before.state, state) or (is_rewritten and state.reason == before.state.reason):
        return f"it stays drained for another reason: {state.reason}"
    if state.rebooting and not before.state.rebooting:  # `scontrol reboot ASAP` drains too, and keeps the reason
        return f"it stays drained, since someone has asked for a reboot; {_BY_HAND}"
    if job:
        return f"it stays drained, since the Prolog or Epilog of {job} may have failed too"
    drains.undo_prolog_drain(before.state, state)
    return "Slurm drained the node, and gpuhc has undone that drain"


def undo(slurm: Slurm, before: Before | None) -> str:
    """Put the node back as it was, and return a few words on what became of it."""
    if before is None:
        return f"its earlier state is unknown, so no drain was undone; {_BY_HAND}"
    try:
        return _undo(slurm, before)
    except SlurmError as error:
        return f"Slurm's drain could not be undone ({error}); {_BY_HAND}"
