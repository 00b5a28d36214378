"""An administrator's word on a node: hold it, or resume it without a test."""

from __future__ import annotations

import time
from contextlib import ExitStack

from slurm_gpuhealth.errors import LockBusy, UsageError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.incidents import Event, Phase
from slurm_gpuhealth.model.runs import Step
from slurm_gpuhealth.node import baselines, gpu_settings, hands_off, passive, persist, restore, speeds
from slurm_gpuhealth.node.context import Node
from slurm_gpuhealth.node.keeper import Keeper
from slurm_gpuhealth.policy import incidents, ladder, outcomes, proof
from slurm_gpuhealth.policy.ownership import Owner, owner

_TIME = 45
_STOP_TIME = 100


def hold(node: Node, by: str, text: str, take_over: bool) -> tuple[Status, str]:
    with Keeper(node, Deadline.after(_TIME)) as keeper:
        state = keeper.consult()
        if keeper.incident and ladder.is_our_hold(keeper.incident):  # whoever ends the new hold would not know of it
            keeper.enforce(state, take_over=take_over)
            return Status.WARNING, f"it is held already, and that stays: {keeper.incident.hold}"
        before = keeper.current().hold
        held = keeper.current()._replace(phase=Phase.OPEN, hold=text, held_since=time.time(), note="", bypassed=False)
        keeper.update(held, Event("hold", f"{by}: {text}"))
        state = keeper.enforce(state, take_over=take_over)
    if owner(state) is Owner.OTHER:
        return (Status.WARNING, f"someone else's reason stays ({state.reason}); the hold shows once it is lifted")
    return Status.OK, "held" if before in (None, text) else f"held; this replaces the earlier hold: {before}"


def _stop_run(node: Node, held: ExitStack) -> None:
    """No job may start on a node that is still under test."""
    if not (run := node.store.active_run()):
        return
    node.save(memos={"cancelled": run.id})
    try:
        held.enter_context(node.lock("worker", Deadline.after(_STOP_TIME)))
        held.enter_context(node.lock("diag", Deadline.after(_STOP_TIME)))
    except LockBusy:
        raise UsageError("its requalification has not stopped yet; try again in a minute") from None
    if run := node.store.active_run():
        node.save(run=run._replace(step=Step.DONE, outcome=outcomes.CANCELLED))


def pause(node: Node, by: str, seconds: float) -> tuple[Status, str]:
    """It returns once no worker, diag or watcher of ours has the GPUs."""
    until = time.time() + seconds
    summary = f"paused until {time.strftime('%F %R %Z', time.localtime(until))}" if seconds else "not paused"
    node.save(Event("pause", f"{by}: {summary}"), memos={"pause": until})
    persist.snapshot(node, Deadline.after(20))
    try:
        for name in ("worker", "diag", "nvml-wait", hands_off.HELD) if seconds else ():
            node.lock(name, Deadline.after(_STOP_TIME)).close()
    except LockBusy:
        return Status.WARNING, f"{summary}, but a repair or test has not stopped yet"
    return Status.OK, summary


def override(node: Node, by: str, take_over: bool) -> tuple[Status, str]:
    with ExitStack() as held:
        _stop_run(node, held)
        problems = [restore.start_again(node, Deadline.after(_TIME)), gpu_settings.put_back(node)]
        keeper = held.enter_context(Keeper(node, Deadline.after(_TIME)))
        new = keeper.record(passive.observe_log(node, Deadline.after(10)))
        state = keeper.consult()
        if new:
            keeper.enforce(state)
            return (
                Status.FAILURE,
                f"not resumed, since a new fault was just found: {new[0].headline}; run again to override it",
            )
        theirs = owner(state) is Owner.OTHER and not incidents.is_ours(keeper.incident, state)
        if owner(state) is Owner.NOBODY and not keeper.incident:
            return Status.OK, "already in service"
        if owner(state) is not Owner.NOBODY and (take_over or not theirs):
            # The incident closes second: if this process dies in between, the node is drained again.
            keeper.drains.resume(state, claimed=True)
        event = Event("override", f"{by} resumed it without a test; its reason was: {state.reason or 'none'}")
        node.save(memos={baselines.LEARNED: None, baselines.COUNTERS: None})  # as it is now, it is meant to be
        restore.give_up(node)
        gpu_settings.give_up(node)
        if keeper.incident and proof.showed_under_load(keeper.incident.faults):
            speeds.forget(node)
        keeper.close(event) if keeper.incident else node.save(*([event] if take_over else []))
    if theirs and not take_over:
        return Status.WARNING, f"still out for someone else's reason ({state.reason}); --take-over resumes it"
    if any(problems):
        return Status.WARNING, f"resumed, but {', and '.join(filter(None, problems))}"
    return Status.OK, "resumed"
