"""Show this node's failures to the others through Slurm, read theirs, and record a cause that they have in common.

The first node to find a cause announces it for all. It decides that under the fleet's lock, so that only one does.

A node shows each failure as a sighting in its Extra field, and reads all other nodes' with one `sinfo`. It compares
at once, again after a few seconds, at each health check while `is_undecided`, and before it resumes. A node counts as
having failed alone if the controller does not answer, if its Extra field holds other text, or in a dry run.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress

from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.node.health import warnings
from slurm_gpuhealth.node.incident import scopes
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.runtime import cause_search, memos, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.policy import causes, provoking, sightings, transitions
from slurm_gpuhealth.policy.causes import Cause
from slurm_gpuhealth.slurm import fleet_lock
from slurm_gpuhealth.slurm.client import Slurm

# The other nodes' Epilogs and health checks get this many seconds to show their faults before anyone is notified.
_SETTLE = 5
_LOCK_WAIT = 15
# Another node can fail at the very end of TOGETHER, and only the next health check after that sees it.
_KEEP_LOOKING = 2 * causes.TOGETHER


class _Verdict(NamedTuple):
    cause: Cause | None
    provoked: str | None  # the code of the fault that the job provokes
    job_is_named: bool

    @property
    def names_the_job(self) -> bool:
        return bool(self.provoked) and not self.job_is_named

    @property
    def has_news(self) -> bool:
        return self.names_the_job or bool(self.cause and self.cause.is_new)


def _failures(node: Node, event: Event) -> list[Finding]:
    """The failure of a fault, or those that the fleet limit made warnings, which are stored with its alert."""
    if event.kind != "alert":
        return [event.finding] if event.finding else []
    warned = [
        other.finding for _, other in node.store.events_since(event.time, ("warning",)) if other.time == event.time
    ]
    found = [*filter(None, warned), *(standing.finding for standing in warnings.standing(node))]
    return [finding for finding in found if finding.remedy is not Remedy.NONE and finding.basis is Basis.CIRCUMSTANTIAL]


def _stands(node: Node, sighting: Sighting) -> bool:
    if sighting.incident:
        return bool((incident := node.store.incident()) and incident.id.startswith(sighting.incident))
    return any(standing.finding.check == "fleet_limit" for standing in warnings.standing(node))


def _kept(node: Node, own: Sequence[Sighting]) -> list[Sighting]:
    """Return the sightings to go on showing: the recent ones, and the newest while the node still has that fault."""
    now = time.time()
    kept = [one for one in own if causes.still_matters(one, now) or (one is own[-1] and _stands(node, one))]
    return kept[-provoking.RUNS :]


def _with_news(node: Node, slurm: Slurm, own: list[Sighting], events: Sequence[Event]) -> list[Sighting]:
    """Add the events to the newest sighting if they belong to it, or else to a new one."""
    failures = [failure for event in events for failure in _failures(node, event) if causes.can_be_shared(failure)]
    if not failures:
        return own
    incident = node.store.incident()
    new = Sighting(node.name, int(events[0].time), (), incident=incident.id[:8] if incident else "")
    if own and own[-1].incident == new.incident and abs(new.at - own[-1].at) <= causes.TOGETHER:
        *own, new = own
    return [*own, scopes.extended(new, events, failures, node, slurm)]


def _event(kind: str, cause: Cause, node: str) -> Event:
    text, nodes = causes.describe(cause), ",".join(cause.nodes[:100])
    about = Finding("common_cause", Status.WARNING, text, evidence=nodes, related=cause.codes, cause=cause.id)
    return Event(kind, text, about._replace(culprit=cause.culprit == node))


class _Look:
    """One comparison of this node's failures with the fleet's. Hold `cause-look`, since it writes the Extra field."""

    def __init__(self, node: Node, *, may_announce: bool) -> None:
        self._node, self._slurm, self._may_announce = node, Slurm.for_node(node), may_announce
        self._fleet = self._slurm.nodes()
        self._shown = self._fleet.get(node.name)
        # A node that has lost its store in a reboot still has its sightings in Slurm.
        is_lost = node.recall(memos.SIGHTINGS) is None
        self._own = sightings.of(self._shown) if is_lost and self._shown else cause_search.own_sightings(node)

    @property
    def is_alone(self) -> bool:
        return len(self._fleet) < 2

    def run(self) -> None:
        node = self._node
        news = cause_search.news(node, node.recall(memos.CAUSES_READ), causes.TOGETHER)
        rejoined = self._rejoin() if any(event.kind == "rebuild" for _, event in news) else []
        self._own = _kept(node, _with_news(node, self._slurm, self._own, [event for _, event in news]))
        read = memos.CAUSES_READ.entry(news[-1][0]) if news else {}
        verdict = self._judge() if self._own else _Verdict(None, None, False)
        with ExitStack() as held:
            if verdict.has_news:
                verdict = self._elect(held)
            events = self._take_in(verdict) if self._own else []
            node.commit(*rejoined, *events, memos=memos.SIGHTINGS.entry(sightings.encoded(self._own)) | read)
            self._publish()
        if self._own:
            _mark_faults(node, self._own[-1])

    def _rejoin(self) -> list[Event]:
        """Tie the newest sighting to the incident that was rebuilt from the reason, after a loss of the store."""
        incident, own = self._node.store.incident(), self._own[-1] if self._own else None
        if not incident or not own or not own.incident or all(fault.tag not in own.codes for fault in incident.faults):
            return []
        self._own[-1] = own._replace(incident=incident.id[:8])
        cause = Cause(own.cause, False, own.shared, (own.node,), own.node if own.culprit else None)
        return [_event("cause", cause, own.node)] if own.cause else []

    def _judge(self) -> _Verdict:
        *others, newest = self._own
        others += [one for name, state in self._fleet.items() if name != newest.node for one in sightings.of(state)]
        cause = causes.find(newest, others)
        if cause and cause.is_new and not self._may_announce:
            cause = None
        is_named = newest.named or any(one.named and one.work == newest.work for one in others)
        provoked = provoking.provoked_code(newest, others)
        if provoked and not cause and self._may_announce:
            cause = provoking.as_a_cause(newest, others, provoked)
        return _Verdict(cause, provoked, is_named)

    def _elect(self, held: ExitStack) -> _Verdict:
        """Judge again under the fleet's lock. If that cannot be had, a second notification is better than none."""

        def has_news(fleet: Collection[NodeState]) -> bool:
            self._fleet = {state.name: state for state in fleet}
            return self._judge().has_news

        try:
            held.enter_context(fleet_lock.slot(self._slurm, self._node.name, has_news, Deadline.after(_LOCK_WAIT)))
        except SlurmError:
            self._fleet = self._slurm.nodes()  # whoever had the lock may have announced it
        return self._judge()

    def _take_in(self, verdict: _Verdict) -> list[Event]:
        """Note the verdict in the newest sighting, and return the events for what is new to this node."""
        own, cause, events = self._own[-1], verdict.cause, []
        if cause:
            is_culprit = cause.culprit == own.node
            events += [] if (own.cause, own.culprit) == (cause.id, is_culprit) else [_event("cause", cause, own.node)]
            events += [_event("common-cause", cause, own.node)] if cause.is_new else []
            own = own._replace(cause=cause.id, shared=cause.codes, culprit=is_culprit)
        if verdict.provoked:
            events += [self._naming(own, verdict.provoked)] if verdict.names_the_job else []
            own = own._replace(named=True)
        self._own[-1] = own
        return events

    def _naming(self, own: Sighting, code: str) -> Event:
        job_id = int(own.run.split()[0])
        jobs = [job for _, event in self._node.store.events_of_jobs(own.at) for job in event.jobs if job.id == job_id]
        whose = f" of {jobs[0].user}" if jobs else ""
        text = f"job {job_id}{whose} was followed by {code} on different GPUs in {provoking.RUNS} runs"
        return Event("provoking-job", f"{text}, and is not requeued again", jobs=tuple(jobs[:1]))

    def _publish(self) -> None:
        shown = self._shown
        if shown and not self.is_alone and (text := sightings.shown_in(shown, self._own)) != shown.extra:
            self._slurm.update(shown.name, f"Extra={text}")


def _mark_faults(node: Node, own: Sighting) -> None:
    if own.cause and own.incident and _stands(node, own):
        with IncidentManager(node, None, patience=Deadline.after(60)) as manager:
            if before := manager.incident:
                after = transitions.cause_found(before, own.cause, own.shared, culprit=own.culprit)
                if after.hold == before.hold:
                    manager.update(after)
                else:
                    manager.update(after, Event("release", "it is no repeat offender, as other nodes failed with it"))
                    manager.sync_drain(manager.read_slurm())


def look(node: Node, *, may_announce: bool = True) -> bool:
    """Compare once, and return whether the cluster has other nodes."""
    with node.lock("cause-look", Deadline.after(60)):
        try:
            comparison = _Look(node, may_announce=may_announce)
            comparison.run()
        except SlurmError:
            # A cause that is stored already counts, whether or not Slurm answers now.
            for own in cause_search.own_sightings(node)[-1:]:
                _mark_faults(node, own)
            raise
        return not comparison.is_alone


def _is_unmarked(node: Node, own: Sighting) -> bool:
    """Whether the incident still lacks the cause, as when a look was cut short after it had stored the sighting."""
    incident = node.store.incident()
    if not (incident and own.cause and own.incident and incident.id.startswith(own.incident)):
        return False
    return transitions.cause_found(incident, own.cause, own.shared, culprit=own.culprit).faults != incident.faults


def is_undecided(node: Node) -> bool:
    """Whether another look could change who is blamed for the newest failure."""
    if cause_search.news(node, node.recall(memos.CAUSES_READ), causes.TOGETHER):
        return True
    newest = cause_search.own_sightings(node)[-1:] if node.recall(memos.SIGHTINGS) else []
    recent = [one for one in newest if abs(time.time() - one.at) <= _KEEP_LOOKING and _stands(node, one)]
    return any(not one.cause or one.culprit for one in recent) or any(_is_unmarked(node, one) for one in newest)


def decide_now(node: Node) -> None:
    """Compare once more before the incident closes or a reboot loses it, since it then stays an offence for good."""
    if is_undecided(node):
        with suppress(SlurmError, LockBusy):
            look(node)


def catch_up(node: Node, state: NodeState | None) -> None:
    """Start the task if it has work: a failure to compare again, or a sighting to show or to take out of Slurm."""
    if node.config.dry_run:
        return
    own = cause_search.own_sightings(node) if node.recall(memos.SIGHTINGS) else []
    is_orphaned = state is not None and not own and bool(sightings.of(state))
    has_cause = any(one.cause for one in own)
    is_unshown = state is not None and has_cause and sightings.shown_in(state, own) != state.extra
    if is_undecided(node) or _kept(node, own) != own or is_orphaned or is_unshown:
        node.start_task(tasks.FIND_CAUSE)


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    news = cause_search.news(node, node.recall(memos.CAUSES_SETTLED), causes.TOGETHER)
    try:
        # The process that stored the fault holds the node lock until the node is drained, which comes first.
        node.lock("node", Deadline.after(90)).close()
        has_peers = look(node, may_announce=not news)
        if news and has_peers and is_undecided(node):
            time.sleep(_SETTLE)
            look(node)
    except (SlurmError, LockBusy) as error:
        node.log.write("warning", f"{error}; the next health check looks for a common cause again")
    if news:
        node.remember(memos.CAUSES_SETTLED, news[-1][0])
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.FIND_CAUSE, _work))
