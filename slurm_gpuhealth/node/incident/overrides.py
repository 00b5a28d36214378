"""An administrator's commands for one node: hold it, pause it, or resume it without a test."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack

from slurm_gpuhealth.errors import LockBusy, SlurmError, UsageError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.readings import GpuReading, Port
from slurm_gpuhealth.model.runs import Step
from slurm_gpuhealth.node.health import baselines, failed_bench, passive, speeds
from slurm_gpuhealth.node.health.probes import ports_probe
from slurm_gpuhealth.node.incident import recovery, site_commands, withholding
from slurm_gpuhealth.node.incident.manager import AFTER_REPAIR_OWED, IncidentManager
from slurm_gpuhealth.node.put_back import gpu_settings, restore
from slurm_gpuhealth.node.runtime import memos, persist, release_gpus, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import holds, incidents, offences, outcomes, proof, reasons, transitions
from slurm_gpuhealth.policy.gate import Cause, Grounds
from slurm_gpuhealth.policy.holds import Hold
from slurm_gpuhealth.policy.ownership import Owner, owner, resume_blocker

Answer = tuple[Status, str]

_TIME = 45
_STOP_TIME = 100
_LOCKS_OF_GPU_USERS = [str(task.lock) for task in (tasks.WORKER, tasks.HOOK_DIAG, tasks.NVML_WAIT)]


def _listed(some: Sequence[Hold]) -> str:
    return "; ".join(hold.text for hold in some)


def hold(node: Node, by: str, text: str, take_over: bool) -> Answer:
    new = holds.by_admin(text)
    with IncidentManager(node, Deadline.after(_TIME)) as manager:
        state = manager.read_slurm()
        others = [other for other in holds.of(manager.incident) if other != new]
        if not holds.has_room_for(manager.incident, new):
            too_long = f"not added, because its holds would exceed {holds.MAX_TOTAL} characters"
            return Status.UNKNOWN, f"{too_long}; use a shorter reason, or end one of these: {_listed(others)}"
        manager.update(
            transitions.held_by_admin(manager.open_or_new(), new, time.time()), Event("hold", f"{by}: {new.text}")
        )
        holders = {hold.text: node.recall(memos.HOLDERS).get(hold.text, "") for hold in others}
        node.remember(memos.HOLDERS, {**holders, new.text: by})
        state = manager.sync_drain(state, take_over=take_over)
        status = Status.WARNING if holds.ours(manager.incident) else Status.OK
    also = f"; it was held already, and keeps that hold too: {_listed(others)}" if others else ""
    if owner(state) is Owner.OTHER:
        theirs = f"someone else's reason stays ({state.reason})"
        return Status.WARNING, f"{theirs}; the hold is stored, and drains the node again if they resume it{also}"
    return status, f"held{also}"


def holds_to_end(node: Node, manager: IncidentManager, by: str) -> list[Hold]:
    """The holds that this caller's `resume` or `requalify --force` ends."""
    own = [text for text, holder in node.recall(memos.HOLDERS).items() if holder == by]
    return holds.next_to_end(manager.incident, own)


def release_if_still_held(
    node: Node, manager: IncidentManager, by: str, ending: Sequence[Hold], reason: str = ""
) -> bool:
    """If the node would still be held after those holds have ended, end them now, and return True."""
    if not manager.incident:
        return False
    released = transitions.released(manager.incident, ending)
    due = recovery.holds_due(node, released, ending)
    if released.hold is None and not due:
        return False
    why = f" ({reason})" if reason else ""
    manager.update(released, *(Event("release", f"{by} ended the hold: {hold.text}{why}") for hold in ending))
    recovery.place_holds(manager, due)
    manager.sync_drain(manager.read_slurm())
    return True


def pause(node: Node, by: str, seconds: float) -> Answer:
    """Begin a pause, and wait until no worker, diag or watcher uses the GPUs. With 0 seconds, end the pause."""
    until = time.strftime("%F %R %Z", time.localtime(time.time() + seconds))
    summary = f"paused until {until}" if seconds else "not paused"
    node.pause.set(seconds)
    node.commit(Event("pause", f"{by}: {summary}"))
    persist.snapshot(node, Deadline.after(20))
    try:
        for name in (*_LOCKS_OF_GPU_USERS, release_gpus.HELD) if seconds else ():
            node.lock(name, Deadline.after(_STOP_TIME)).close()
    except LockBusy:
        return Status.WARNING, f"{summary}, but a repair or test has not stopped yet"
    if seconds and (incident := node.store.incident()) and incident.owes_after_repair:
        return Status.WARNING, f"{summary}, but {AFTER_REPAIR_OWED}"
    return Status.OK, summary


def _stop_runs(node: Node, held: ExitStack) -> None:
    """Stop the worker and its tests, since no job may start on a node that is still under test."""
    with node.lock("node", Deadline.after(_TIME)):
        if not (runs := node.store.unfinished_runs()):
            return
        for waiting in runs[1:]:
            node.commit(run=waiting._replace(step=Step.DONE, outcome=outcomes.CANCELLED))
        node.remember(memos.CANCELLED, runs[0].id)
    try:
        held.enter_context(node.lock("worker", Deadline.after(_STOP_TIME)))
        held.enter_context(node.lock("diag", Deadline.after(_STOP_TIME)))
    except LockBusy:
        raise UsageError("its requalification has not stopped yet; try again in a minute") from None
    for run in node.store.unfinished_runs():
        node.commit(run=run._replace(step=Step.DONE, outcome=outcomes.CANCELLED))


class Resume:
    """One `gpuhc resume` of this node."""

    def __init__(self, node: Node, by: str, *, take_over: bool, relearn: bool, reason: str = "") -> None:
        self._node, self._by, self._take_over, self._relearn = node, by, take_over, relearn
        self._reason = reason
        self._ending: list[Hold] = []
        self._hardware: tuple[Sequence[GpuReading], Sequence[Port]] = ((), ())
        self._problems: list[str] = []

    def run(self) -> Answer:
        node = self._node
        with IncidentManager(node, Deadline.after(_TIME)) as manager:
            state = manager.read_slurm()
            self._ending = holds_to_end(node, manager, self._by)
        with ExitStack() as held:
            _stop_runs(node, held)
            problems = [restore.start_again(node, Deadline.after(_TIME)), gpu_settings.put_back(node)]
            problems.append(None if resume_blocker(state) else site_commands.after_repair_if_owed(node))
            self._problems = list(filter(None, problems))
            if self._relearn:
                ports = ports_probe(node, Deadline.after(_TIME))
                self._hardware = (gpu_settings.read(node), ports.result().ports)
            patience = Deadline.after(_TIME)
            while (answer := self._try()) is None:
                if patience.expired:
                    return (
                        Status.UNKNOWN,
                        "not resumed, since Slurm has yet to hear of a job that it refused, and would then drain the"
                        " node again; try again in a few minutes",
                    )
                time.sleep(0.5)  # without the node lock, which that job's hooks need
            if self._relearn and answer[0] is not Status.FAILURE and failed_bench.forget(node):
                return answer[0], f"{answer[1]}; the warnings from its failed benchmarks are cleared"
            return answer

    def _try(self) -> Answer | None:
        """Return None if Slurm has yet to hear of a refused job, for which it would drain the node again."""
        node = self._node
        with IncidentManager(node, Deadline.after(_TIME)) as manager:
            new = manager.record(passive.observe_log(node, Deadline.after(10)))
            state, incident = manager.read_slurm(), manager.incident
            if new:
                manager.sync_drain(state)
                found = f"a new fault was just found: {new[0].headline}"
                return Status.FAILURE, f"not resumed, since {found}; run gpuhc resume again to override it"
            if owner(state) is Owner.NOBODY and not incident:
                return Status.OK, f"already in service{self._learn(None)}"
            # Without a hold to end, the caller is overriding the fault that the reason shows.
            is_held = incident and incident.hold is not None
            if is_held and release_if_still_held(node, manager, self._by, self._ending, self._reason):
                ended = f"ended the hold: {_listed(self._ending)}; " if self._ending else ""
                return (
                    Status.FAILURE,
                    f"{ended}not resumed, since it is still held: {_listed(holds.of(manager.incident))}",
                )
            theirs = incidents.is_theirs(incident, state) and not self._take_over
            why = f" ({self._reason})" if self._reason else ""
            said = f"{self._by} resumed it without a test{why}; its reason was: {state.reason or 'none'}"
            event = Event("override", said)
            objection = manager.return_to_service(
                state, Grounds.OVERRIDE, event, attended=True, take_over=self._take_over, ending=self._ending
            )
            if objection is None:
                return self._resumed(incident, state.reason if theirs else None)
            if objection.cause is Cause.REFUSAL_UNHEARD:
                return None
            raise SlurmError(f"{node.name} cannot be resumed: {objection.why}")

    def _resumed(self, incident: Incident | None, their_reason: str | None) -> Answer:
        node = self._node
        node.remember(memos.COUNTERS, None)  # what the counters have reached is accepted
        if incident and incident.faults:
            node.remember(memos.UNCLEARED, offences.left_uncleared(incident))
        restore.give_up(node)
        gpu_settings.give_up(node)
        if withholding.is_unfinished(node):
            self._problems.append("the placeholder job could not be cancelled; the next health check tries again")
        fault = reasons.lead_fault(incident) if incident and incident.hold is not None else None
        also = (f"; this also overrides its fault: {fault.headline}" if fault else "") + self._learn(incident)
        if their_reason is not None:
            return (
                Status.WARNING,
                f"still out of service for someone else's reason ({their_reason}); --take-over resumes it{also}",
            )
        if self._problems:
            return Status.WARNING, f"resumed, but {', and '.join(self._problems)}{also}"
        return Status.OK, f"resumed{also}"

    def _learn(self, incident: Incident | None) -> str:
        if not self._relearn:
            return ""
        changes = baselines.relearn(self._node, *self._hardware)
        if incident and proof.showed_under_load(incident.faults):
            speeds.forget(self._node)
            changes.append("its stored speeds, and those of similar nodes, are forgotten")
        return f"; relearned: {', '.join(changes) or 'nothing has changed'}"
