"""The worker's part in `gpuhc bench`, `gpuhc fabric` and `gpuhc accept`.

The node is drained, and runs the commands (errands) that the head node sends, one by one. Unless they find a fault, the
node then returns to the state that it had, even if the head node stops answering.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from slurm_gpuhealth.checks import load as load_checks
from slurm_gpuhealth.checks import speed
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.acceptance import Entry, Grade
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having, worst
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.load import PAIR_METRIC, Plan
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.model.runs import Outcome, Result, Step
from slurm_gpuhealth.node.health import cuda, diag, failed_bench, passive, speeds
from slurm_gpuhealth.node.health.load import ON_MIG, Load
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.incident import fleet_limit
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.worker import accept, qualify
from slurm_gpuhealth.node.worker.mailbox import Errand, Mailbox
from slurm_gpuhealth.node.worker.run import ActiveRun, RunEnded
from slurm_gpuhealth.policy import confirmation, outcomes, pairs, transitions
from slurm_gpuhealth.slurm import fleet_lock
from slurm_gpuhealth.sources.load import Meeting

_POLL = 0.1
_TIME = 90

Answer = dict[str, Any]


def _listed(findings: list[Finding]) -> list[dict[str, Any]]:
    return [finding.to_json() for finding in findings]


class _Service:
    def __init__(self, active: ActiveRun, lock: Lock, state: NodeState) -> None:
        self._active, self._node, self._lock, self._state = active, active.node, lock, state
        self._box = Mailbox(self._node, active.run.id)
        self._errand: Errand = {}
        self._load: Load | None = None
        self._found: list[Finding] = []  # by the last load tests
        self._seen: list[Finding] = []  # by the checks and the diag
        self._known = {fault.key for fault in self._faults()}
        self._gpus: Sequence[GpuReading] = ()
        self._command = "bench"

    def _faults(self) -> Sequence[Finding]:
        incident = self._node.store.incident()
        return incident.faults if incident else ()

    def _all_found(self) -> list[Finding]:
        """All findings so far, with the faults that a hook or the watcher read from the log first."""
        new = [fault for fault in self._faults() if fault.key not in self._known]
        keys = {finding.key for finding in self._found}
        return [*self._found, *{f.key: f for f in (*new, *self._seen) if f.key not in keys}.values()]

    def _record(self, seen: Observation) -> None:
        """Record the findings, except circumstantial failures, which drain only if the head node says so."""
        self._seen += [
            finding for finding in seen.findings if finding.seq is not None and finding.status is Status.FAILURE
        ]
        with self._active.manager() as manager:
            manager.record(seen.without_circumstantial()._replace(scope=None))

    def _keep(self, seen: Observation) -> None:
        self._record(seen)
        self._seen += [finding for finding in seen.findings if finding.status is not Status.OK]

    def _look(self, *extras: str) -> Observation:
        seen = passive.observe(self._node, Deadline.after(_TIME), *extras)
        self._keep(seen)
        if confirmation.is_conclusive(seen.findings):
            raise RunEnded(outcomes.found(seen.findings))
        if not seen.gpus or not all(reading.gpu.uuid for reading in seen.gpus):
            raise RunEnded(outcomes.unproven("its GPUs cannot be read", seen.findings, "run gpuhc check on it"))
        if any(reading.mig_enabled for reading in seen.gpus):
            raise RunEnded(outcomes.unproven(ON_MIG, advice=""))
        return seen

    def _must_stop(self) -> bool:
        superseded = self._box.errand().get("id") != self._errand["id"]
        faulty = any(fault.key not in self._known for fault in self._faults())
        return bool(superseded or faulty or self._active.interruption() or self._box.head_timed_out())

    def _new_load(self, plan: Plan) -> Load:
        active = self._active
        active.wait_until_empty()
        tests = [*plan.tests, *accept.installed(self._node, plan.if_installed)]
        active.start_test(load_tests=tests or ["probe"])  # a pair test is the probe's all-reduce
        return Load(self._node, self._lock, self._gpus, plan, self._must_stop, lambda what: active.store(detail=what))

    def _judged(self, load: Load, peers: dict[str, float]) -> Answer:
        seen = load.conclude(peers)
        self._record(seen)
        self._found = list(seen.findings)
        ran = {"profile": load.profile, "tests": load.tests, "versions": load.versions}
        return {**load.to_json(), **ran, "findings": _listed(self._all_found())}

    def ready(self) -> Answer:
        self._command = self._errand.get("command", "bench")
        seen = self._look()
        self._gpus = seen.gpus
        member = {"hardware": speed.hardware_type(self._gpus), "gpus": len(self._gpus), "address": self._state.address}
        return {**member, "about": accept.about(self._node, seen)} if self._command == "accept" else member

    def checks(self) -> Answer:
        """The checks of an acceptance test, which also shows the faults that the node had before it."""
        self._active.store(detail=self._errand["name"])
        started, seen = time.time(), self._look("deep")
        more = accept.surroundings(self._node, seen) if self._errand["surroundings"] else []
        self._keep(Observation(more))
        old = [
            confirmation.downgrade(f, "a fault that was already open") for f in self._faults() if f.key in self._known
        ]
        entries = [Entry.judged(self._errand["name"], [*seen.findings, *more, *old], started, time.time())]
        entries += [
            Entry(f"{entries[0].name}: {f.check}", Grade.SKIPPED, f.summary) for f in more if f.code == "skipped"
        ]
        return {"tests": [entry.to_json() for entry in entries]}

    def diag(self) -> Answer:
        node, level, started = self._node, self._errand["level"], time.time()
        self._active.wait_until_empty()
        self._active.start_test(level)
        self._active.store(detail=f"dcgmi diag -r {level}")
        findings, gpus = cuda.start_up(node, len(self._gpus)), [reading.gpu for reading in self._gpus]
        run = diag.run_diag(node, self._lock, level, gpus, diag.time_limit(node, level), self._must_stop)
        findings += run.findings
        if worst(finding.status for finding in findings) in (Status.OK, Status.WARNING):
            findings += diag.missing_proof(node, level, self._gpus, run)
        self._keep(Observation(findings))
        whole = Entry.judged(self._errand["name"], findings, started, time.time())._replace(detail=f"Level {level}")
        entries = [entry.to_json() for entry in (whole, *accept.diag_tests(node, run))]
        return {"tests": entries, "versions": {"dcgm": accept.dcgm_version(node)}}

    def measure(self) -> Answer:
        settings = self._node.config.load
        if self._errand.get("afresh"):
            speeds.forget(self._node)
        optional, seconds = tuple(self._errand.get("if_installed", ())), self._errand["seconds"]
        tests = self._errand["tests"] or (() if optional else settings.tests or ["probe"])
        self._load = self._new_load(Plan(tuple(tests), seconds or settings.duration, optional))
        self._load.measure()
        return self._judged(self._load, {})

    def compare(self) -> Answer:
        return self._judged(self._load, self._errand["peers"]) if self._load else {}

    def pair(self) -> Answer:
        load = self._new_load(Plan((), self._errand["seconds"]))
        self._active.store(detail=f"all-reduce with {self._errand['partner']}")
        report, seen = load.pair(Meeting(*self._errand["meeting"]))
        self._record(seen)
        if confirmation.is_conclusive(seen.findings):
            raise RunEnded(outcomes.found(seen.findings))
        if not report.installed and self._command != "accept":  # which has other tests to run
            raise RunEnded(outcomes.unproven(report.problem, advice=""))
        judged = load_checks.judge(report, [reading.gpu for reading in self._gpus])
        troubles = [finding.described for finding in judged if finding.status is not Status.OK]
        figures = [m.value for m in report.measures if m.metric == PAIR_METRIC and m.ordinal is None]
        return {"speed": min(figures) if figures and not troubles else None, "problem": next(iter(troubles), "")}

    def _drain_for(self, faults: list[Finding]) -> None:
        node = self._node
        with ExitStack() as held:
            manager = held.enter_context(self._active.manager())
            if manager.open_or_new().has_no_fault_or_hold:
                room = fleet_lock.slot(
                    manager.slurm,
                    node.name,
                    lambda nodes: fleet_limit.has_room(node.config, nodes),
                    Deadline.after(20),
                )
                if not held.enter_context(room):
                    faults = [confirmation.downgrade(fault, "over the fleet limit") for fault in faults]
            manager.record(Observation(faults))
            manager.sync_drain(manager.read_slurm())

    def _note_pair_pass(self, figure: float) -> None:
        with self._active.manager() as manager:
            incident = manager.open_or_new()
            if not pairs.owes_a_test(incident):
                return
            if standing := pairs.still_standing(incident, figure, self._node.config.speed):
                raise RunEnded(outcomes.found(standing))
            passed = transitions.pair_test_passed(incident)
            manager.update(passed, Event("test", f"passed a pair test at {figure:.4g} GB/s"))

    def end(self) -> Answer:
        errand, node = self._errand, self._node
        self._look()
        found = [*map(Finding.from_json, errand.get("findings", ())), *self._all_found()]
        if any(finding.check == pairs.CHECK for finding in found):
            with self._active.manager() as manager:
                manager.update(transitions.pair_test_failed(manager.open_or_new()))
        if errand.get("drain") and (faults := list(filter(confirmation.needs_second_reading, found))):
            if self._load:
                node.remember(memos.BENCH_PLAN, self._load.plan)
            self._active.with_slurm(lambda: self._drain_for(faults))
        status = worst([*(f.status for f in found), Status.UNKNOWN if errand.get("incomplete") else Status.OK])
        if self._load and "peers" in errand:
            speeds.keep_peers(node, self._load.profile, errand["peers"])
            if status in (Status.OK, Status.WARNING):
                self._load.keep()
        if errand.get("pair_speed"):
            self._note_pair_pass(errand["pair_speed"])
            failed_bench.pair_test_passed(node, errand["pair_speed"])
        if having(Status.FAILURE, found):
            raise RunEnded(outcomes.found(found))
        result = Result.PASSED if status in (Status.OK, Status.WARNING) else Result.UNKNOWN
        if self._command != "accept":
            raise RunEnded(Outcome(result, "in gpuhc bench or fabric"))
        # A head node that was interrupted says nothing of the tests that it had yet to ask for.
        result = result if "incomplete" in errand else Result.UNKNOWN
        raise RunEnded(Outcome(result, "in gpuhc accept", findings=tuple(found)))

    def serve(self) -> None:
        try:
            self._run_errands()
        except RunEnded as ended:
            outcome = ended.outcome
            failed_bench.note(self._node, self._command, [*self._all_found(), *outcome.findings])
            if self._command == "accept":
                self._active.store(accept.event(outcome, self._errand.get("suite", "")))
            raise

    def _run_errands(self) -> None:
        jobs = (self.ready, self.checks, self.diag, self.measure, self.compare, self.pair, self.end)
        work: dict[str, Callable[[], Answer]] = {job.__name__: job for job in jobs}
        while not self._box.head_timed_out():
            self._active.check_interruption()
            if (errand := self._box.errand()) and errand != self._errand:
                self._errand = errand
                self._box.answer(errand, work[errand["kind"]]())
                self._active.store(detail="waiting for the others")
            time.sleep(_POLL)
        raise RunEnded(outcomes.unproven("the head node sent nothing within load.head_timeout"))


def serve(active: ActiveRun) -> None:
    qualify.demand_same_boot(active)
    if active.run.step is Step.SERVE:
        raise RunEnded(outcomes.unproven("its worker died", advice="read the node's gpuhc log"))
    with qualify.wait_for_diag_lock(active) as lock:
        state = active.wait_until_empty()[1]
        active.begin(Step.SERVE, "passive checks")
        _Service(active, lock, state).serve()
