"""Keep a node's incident, and keep Slurm in step with it. Everything here is done under the node lock.

An incident is the record of why a node is out of service, and a node has at most one. A node that has lost its store
rebuilds it from its reason in Slurm, so a `scontrol` RESUME before then erases it.

Slurm has no compare-and-swap. The state is read just before each write and again after it, but a reason that someone
writes in the milliseconds between our read and our write is lost.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from slurm_gpuhealth.checks import blame
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Run
from slurm_gpuhealth.node.health import inventory, places, seen_xids, unkillable, warnings
from slurm_gpuhealth.node.health.passive import Observation, cursor_name, known_gpus, put_off
from slurm_gpuhealth.node.incident import dry_run, withholding
from slurm_gpuhealth.node.jobs import running, suspects
from slurm_gpuhealth.node.runtime import marks, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import (
    confirmation,
    extra,
    gate,
    incidents,
    isolation,
    offences,
    proof,
    reasons,
    transitions,
)
from slurm_gpuhealth.policy.gate import Grounds, Objection
from slurm_gpuhealth.policy.holds import Hold
from slurm_gpuhealth.policy.incidents import Action
from slurm_gpuhealth.policy.isolation import End
from slurm_gpuhealth.policy.job_gpus import holders
from slurm_gpuhealth.policy.ownership import EPILOG_ERROR, KILL_FAILED, PROLOG_ERROR, TOO_FEW_GPUS, Owner, owner

if TYPE_CHECKING:
    from slurm_gpuhealth.slurm.client import Slurm
    from slurm_gpuhealth.slurm.drain import DrainManager

AFTER_REPAIR_OWED = "a repair was begun, and recovery.after_repair has yet to run"
_MAX_REFUSED = 500
_SAME_FAULT = 900  # the seconds by which Slurm's own reason may precede the incident that explains it
_KINDS = {Status.OK: "notice", Status.WARNING: "warning", Status.UNKNOWN: "unknown", Status.FAILURE: "fault"}


def _events(node: Node, findings: list[Finding]) -> list[Event]:
    jobs = running.listed(node) if findings else []
    events = []
    for f in findings:
        held = holders(f, jobs)
        events.append(Event("alert" if f.check == "fleet_limit" else _KINDS[f.status], f.headline, f, jobs=held))
        for effect in blame.effects(f, known_gpus(node)) if f.related else ():
            if others := holders(effect, [job for job in jobs if job not in held]):
                events.append(Event("effect", effect.headline, effect, jobs=others))
    return events


class IncidentManager:
    """`with IncidentManager(node, deadline) as manager:` holds the node lock. The deadline bounds the Slurm calls."""

    def __init__(self, node: Node, deadline: Deadline | None, patience: Deadline | None = None) -> None:
        self._node, self._deadline, self._patience = node, deadline, patience or deadline

    def __enter__(self) -> IncidentManager:
        self._lock = self._node.lock("node", self._patience)
        try:
            self.incident = self._node.store.incident()
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *exc: object) -> None:
        self._lock.close()

    @property
    def slurm(self) -> Slurm:
        # Imported late, since a healthy Epilog opens the manager and makes no Slurm call.
        from slurm_gpuhealth.slurm.client import Slurm

        return Slurm.for_node(self._node, self._deadline, self._lock.fds)

    @property
    def _drains(self) -> DrainManager:
        from slurm_gpuhealth.slurm.drain import DrainManager

        return DrainManager(self.slurm, self._node.name)

    def open_or_new(self) -> Incident:
        """The open incident, or a new one that is not stored yet."""
        return self.incident or transitions.opened(os.urandom(8).hex(), time.time(), self._node.boot_id)

    def update(self, incident: Incident, *events: Event, run: Run | None = None) -> None:
        """Store the incident, in one transaction with these events and the run."""
        if incident != self.incident or events or run:
            self._node.commit(*events, incident=incident, run=run)
        self.incident = None if incident.phase is Phase.CLOSED else incident

    def note_refusal(self, job_id: int, event: Event | None = None) -> None:
        """Record that a hook fails on purpose, so that the "Prolog error" or "Epilog error" is known to be ours."""
        if incident := self.incident:
            self.end_withholding(End.REFUSED)
            self.incident = transitions.job_refused(incident)
            refused = memos.REFUSED_JOBS.entry((incident.id, [*self._refused_jobs()[-_MAX_REFUSED:], job_id]))
            self._node.commit(event or Event("refuse", f"job {job_id}"), incident=self.incident, memos=refused)

    def _refused_jobs(self) -> list[int]:
        incident_id, jobs = self._node.recall(memos.REFUSED_JOBS)
        return list(jobs) if self.incident and incident_id == self.incident.id else []

    def record(self, seen: Observation) -> list[Finding]:
        """Store what was seen, and return the faults that are new.

        The log cursor moves in the same transaction, so a fault is neither lost nor read twice.
        """
        node = self._node
        entries: memos.Entries = {}
        findings = list(seen.findings)
        if findings:
            findings = places.added(node, findings, seen.gpus)
        if seen.cursor:
            # Another process may have handled these lines since they were read.
            handled = node.cursor(cursor_name(node))
            findings = [finding for finding in findings if finding.seq is None or finding.seq > handled.seq]
            if seen.cursor > handled:
                entries[cursor_name(node)] = seen.cursor
        news = self._news(findings, seen.scope, entries)
        if (standing := warnings.after(node, findings, seen.scope)) is not None:
            entries |= memos.WARNINGS.entry(standing)
        failures = having(Status.FAILURE, findings)
        entries |= self._put_off(findings)
        if node.config.dry_run:
            self._record_dry_run(seen, findings, news, entries)
            return []
        if strikes := suspects.strikes_after(node, findings):
            entries |= memos.STRIKES.entry(strikes)
        failures = self._recognised(failures, seen, entries)
        before = {fault.key for fault in self.incident.faults} if self.incident else set()
        faults = [failure for failure in failures if failure.key not in before]
        news = [*faults, *(finding for finding in news if finding.status is not Status.FAILURE)]
        incident = self.incident
        if failures:
            uuids = [gpu.uuid for gpu in node.store.inventory() if gpu.uuid]
            incident = transitions.faults_found(self.open_or_new(), failures, node.boot_id, uuids)
        entries |= self._counters_at(faults, seen)
        if not all(isolation.is_known(failure, self.incident) for failure in failures):
            self.end_withholding(End.SECOND_FAULT)
        changed = incident != self.incident
        if changed or news or entries:
            node.commit(*_events(node, news), incident=incident if changed else None, memos=entries)
        seen_xids.remember(node, findings)
        self.incident = incident
        return faults

    def _put_off(self, findings: Sequence[Finding]) -> memos.Entries:
        """Keep a lasting failure that boot_grace holds back until it is acted on, since its line is read only once."""
        if not (lasting := [finding for finding in findings if proof.lasts_until_a_reboot(finding)]):
            return {}
        before = {f.key: f for f in put_off(self._node)}
        after = before | {f.key: f for f in map(confirmation.after_boot, lasting) if f}
        for failure in having(Status.FAILURE, lasting):
            after.pop(failure.key, None)
        stored = (self._node.boot_id, [f.to_json() for f in after.values()])
        return {} if after.keys() == before.keys() else memos.PUT_OFF.entry(stored)

    def _counters_at(self, faults: Sequence[Finding], seen: Observation) -> memos.Entries:
        if not any(fault.gpu for fault in faults):
            return {}
        return inventory.counters_at(self._node, faults, seen.gpus)

    def _record_dry_run(
        self, seen: Observation, findings: list[Finding], news: list[Finding], entries: memos.Entries
    ) -> None:
        node, events = self._node, _events(self._node, news)
        failures, faults = having(Status.FAILURE, findings), having(Status.FAILURE, news)
        if failures or seen.scope == "deep":
            would = transitions.faults_found(self.open_or_new(), failures, node.boot_id)
            spell, memo = dry_run.events(node, would, findings, is_news=bool(faults))
            events, entries = [*events, *spell], entries | memo | self._counters_at(faults, seen)
        if events or entries:
            node.commit(*events, memos=entries)

    def _recognised(
        self, failures: tuple[Finding, ...], seen: Observation, entries: memos.Entries
    ) -> tuple[Finding, ...]:
        """Mark the failures that `gpuhc resume` left uncleared, so that they are no new offence.

        They are forgotten once a health check finds no failure.
        """
        if not (failures or seen.scope == "deep") or not (uncleared := self._node.recall(memos.UNCLEARED)):
            return failures
        if not failures and all(finding.check != "nvml" for finding in seen.findings):
            entries |= memos.UNCLEARED.entry(None)
        return tuple(offences.recognised(failure, uncleared) for failure in failures)

    def _news(self, findings: list[Finding], scope: str | None, entries: memos.Entries) -> list[Finding]:
        """Return the findings to record: every log line, and each lasting condition when it begins."""
        standing = {f.key: f for f in findings if f.seq is None and f.status is not Status.OK}
        scopes = self._node.recall(memos.STANDING) if scope else {}
        before = {key for keys in scopes.values() for key in keys}
        if scope and sorted(standing) != scopes.get(scope, []):
            entries |= memos.STANDING.entry({**scopes, scope: sorted(standing)})
        logged = [finding for finding in findings if finding.seq is not None]
        return [*logged, *(finding for key, finding in standing.items() if key not in before)]

    def read_slurm(self) -> NodeState:
        """Read the node's state from Slurm, and learn from it. Close a passed incident that is no longer ours."""
        node = self._node
        try:
            state = self._drains.read()
        except SlurmError:
            node.marks.clear(marks.ANSWERING)
            raise
        if not node.recall(memos.WITHHOLDING):
            self._take_up_withheld_gpu(state)
        if withholding.keeps_in_service(node, self.incident, state):
            return state
        if incidents.needs_rebuild(self.incident, state):
            rebuilt = transitions.rebuilt(self.open_or_new(), state, node.config.recovery)
            self.update(rebuilt, Event("rebuild", f"rebuilt the incident from the reason: {state.reason}"))
        if node.marks.get(marks.REFUSED) is not None:
            refusal = Event("refuse", "an earlier job, whose id the Prolog could not store")
            self.update(transitions.job_refused(self.open_or_new()), refusal)
            if node.store.database.durable:
                node.marks.clear(marks.REFUSED)
        if self.incident and node.marks.get(marks.UNREPORTED) is not None and incidents.shows(state, PROLOG_ERROR):
            self.update(transitions.job_refused(self.incident))  # a late report, after someone resumed the node
        self._weigh_slurms_own_reason(state)
        if self.incident:
            self.update(transitions.reconciled(self.incident, state))
        if self.incident and incidents.decide(self.incident, state) is Action.CLOSE:
            self.close(Event("close", "the node passed its tests, and someone else has resumed or drained it"))
        return state

    def end_withholding(self, why: End) -> None:
        """The next `sync_drain` drains the node, and then cancels the placeholder."""
        withholding.end(self._node, why)

    def _take_up_withheld_gpu(self, state: NodeState) -> None:
        """A node that was in service when it lost its store has its reason only in its Extra field."""
        node, reason = self._node, extra.read(state.extra, isolation.REASON_KEY)
        if not reason:
            return
        if owner(state) is not Owner.US:
            shown = state._replace(reason=reason)
            rebuilt = transitions.gpu_withheld(transitions.rebuilt(self.open_or_new(), shown, node.config.recovery))
            self.update(rebuilt, Event("rebuild", f"rebuilt the incident from the Extra field: {reason}"))
        withholding.save(node, isolation.lost(self.open_or_new(), time.time()))

    def _cancel_placeholders(self) -> None:
        if (current := withholding.load(self._node)) and current.step is isolation.Step.ENDED:
            from slurm_gpuhealth.slurm import placeholders

            placeholders.cancel_all(self.slurm, self._node.name)
            withholding.save(self._node, isolation.cleaned_up(current))

    def _weigh_slurms_own_reason(self, state: NodeState) -> None:
        """Decide whether a reason that Slurm wrote itself, such as `Kill task failed`, follows from our fault.

        Slurm may write it before gpuhc has seen the fault. It is not ours if it is much older than the incident, or
        has replaced someone else's reason. A healthy node asks Slurm only hourly, so it can miss that other reason.
        """
        node, incident = self._node, self.incident
        if owner(state) is not Owner.OTHER:
            node.marks.clear(marks.OTHERS_REASON)
        elif not state.reason.startswith((KILL_FAILED, TOO_FEW_GPUS, PROLOG_ERROR, EPILOG_ERROR)):
            node.marks.set(marks.OTHERS_REASON)
        if not incident or not incidents.follows_from_our_fault(incident, state):
            return
        hides_another = node.marks.of_any_boot(marks.OTHERS_REASON) is not None
        if not incident.reason and (hides_another or self._drains.reason_time() < incident.opened - _SAME_FAULT):
            self.update(transitions.reason_seen(incident, state))
        elif state.reason.startswith(KILL_FAILED):
            self.record(Observation(unkillable.findings()))

    def sync_drain(self, state: NodeState, *, take_over: bool = False) -> NodeState:
        """Make Slurm show the incident. `state` is what `read_slurm` has just returned."""
        if withholding.keeps_in_service(self._node, self.incident, state):
            return state
        state = self._show(self.incident, state, take_over) if self.incident else state
        self._cancel_placeholders()
        return state

    def _show(self, incident: Incident, state: NodeState, take_over: bool) -> NodeState:
        taking = take_over and owner(state) is Owner.OTHER
        action = Action.DRAIN if taking else incidents.decide(incident, state)
        if action is Action.DRAIN:
            reason = reasons.compose(incident)
            events = [Event("take-over", f"replaced the reason: {state.reason}")] if taking else []
            if incidents.follows_from_our_fault(incident, state) and not taking:
                events.append(Event("take-back", f"Slurm had replaced our reason with: {state.reason}"))
            jobs = {job: None for fault in incident.faults for job in holders(fault, running.listed(self._node))}
            events.append(Event("reason" if owner(state) is Owner.US else "drain", reason, jobs=tuple(jobs)))
            state = self._drains.drain(state, reason, claimed=taking or incidents.is_ours(incident, state))
            self.update(transitions.reason_written(incident, reason, state), *events)
        elif owner(state) is Owner.US:
            self.update(transitions.reason_seen(incident, state))
        return state

    def reboot(self, state: NodeState) -> None:
        self._drains.reboot(state)

    def refusal_is_unheard(self, state: NodeState, grounds: Grounds) -> bool:
        """Whether Slurm may yet hear of a refused job, and drain the node for it."""
        from slurm_gpuhealth.node.incident import late_report

        jobs = self._refused_jobs()
        if self.incident and self.incident.refused and state.busy:
            # Only on these grounds can the node have other jobs, which may run for days.
            has_others = grounds in (Grounds.OVERRIDE, Grounds.WITHHOLDING)
            if not has_others or not set(jobs).isdisjoint(self.slurm.jobs_on(self._node.name)):
                return True
        return late_report.may_come(self._node, self.slurm, jobs)

    def expire_refusal(self) -> None:
        """Forget a refusal that slurmd can no longer report."""
        if self._node.marks.get(marks.UNREPORTED) is not None:
            from slurm_gpuhealth.node.incident import late_report

            late_report.expire(self._node, self.slurm, self._refused_jobs())

    def return_to_service(
        self,
        state: NodeState,
        grounds: Grounds,
        event: Event,
        *,
        attended: bool,
        take_over: bool = False,
        ending: Collection[Hold] = (),
    ) -> Objection | None:
        """Resume the node and close its incident, unless the gate objects. No other code resumes a node.

        `state` is what `read_slurm` has just returned. Someone else's drain stays, unless an override takes it over.
        `ending` are the holds that an override ends. With one GPU withheld, the incident stays open.
        """
        unheard = self.refusal_is_unheard(state, grounds)
        now = gate.Circumstances(attended, self._node.paused, unheard, ending, withholding.load(self._node))
        if objection := gate.why_not_return(self.incident, state, grounds, now):
            return objection
        if owner(state) is not Owner.NOBODY and (take_over or not incidents.is_theirs(self.incident, state)):
            # The incident closes second: if this process dies in between, an unproven node is drained again.
            self._drains.resume(state, claimed=True)
        if self.incident and grounds is Grounds.WITHHOLDING:
            self.update(transitions.gpu_withheld(self.incident), event)
        elif self.incident:
            self.update(transitions.closed(self.incident), event)
            self.end_withholding(End.CLOSED)
            try:
                self._cancel_placeholders()
            except SlurmError as error:
                self._node.log.write("warning", f"{error}; the next health check cancels the placeholder job")
        elif take_over:
            self._node.commit(event)
        return None

    def close(self, event: Event) -> None:
        """Close an incident whose node is not ours to resume, since someone else has resumed or drained it."""
        from slurm_gpuhealth.node.incident import late_report

        if incident := self.incident:
            unpaid = [Event("alert", f"needs a person: {AFTER_REPAIR_OWED}")] if incident.owes_after_repair else []
            self.update(transitions.closed(incident), *unpaid, event)
            late_report.forget(self._node)  # a later `Prolog error` is not ours
