"""A discrete-event model of what faults cost a cluster. savings.py states its assumptions. Times are in hours."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from benchmarks.backfill import GPUS, Job, Run, Scheduler
from slurm_gpuhealth.config.settings import Sweep
from slurm_gpuhealth.policy.fleet_limit import slots

SECOND, MINUTE, DAY = 1 / 3600, 1 / 60, 24


class Fault(NamedTuple):
    time: float
    node: int
    repair: float
    gpu: int | None = None  # for a fault in one GPU's memory; a node's jobs fill its GPUs from 0, oldest job first
    warning: float = 0  # a test would find it this long before


class Site(NamedTuple):
    withhold: bool = False
    gaps: bool = False
    spares: int = 0
    max_withheld: float = 7 * DAY
    checkpoint: float = 1
    restart: float = 10 * MINUTE
    requeue_delay: float = 10 * SECOND
    requeue_last: bool = False
    replace_delay: float = 10 * SECOND
    sweep_every: float = 7 * DAY
    sweep_retry: float = 20 * MINUTE
    test: float = 10 * MINUTE
    preempt_delay: float = 5 * SECOND
    hand_back_delay: float = 10 * SECOND


@dataclass
class Costs:
    # GPU-hours that the cluster lost:
    repair: float = 0
    draining: float = 0  # idle GPUs of a node that waits for its last job
    withheld: float = 0
    redone: float = 0  # work since the last checkpoint, and restarts
    spares: float = 0
    preemption: float = 0  # jobs that wait for a test to give way
    # What else changes:
    stalled: float = 0  # GPU-hours for which ruined jobs waited to run again
    mean_wait: float = 0  # hours before a job's first start
    tests: int = 0  # those that ran to their end
    found: int = 0  # faults that a test found
    withholdings: int = 0
    timed_out: int = 0  # withholdings that lasted for `max_withheld`

    @property
    def lost(self) -> float:
        """Without the repairs, which are the same whatever the site does."""
        return self.draining + self.withheld + self.redone + self.spares + self.preemption


class State(Enum):
    WITHHELD = auto()
    DRAINING = auto()
    REPAIR = auto()
    SPARE = auto()


class Cluster:
    """Sweeps and spares end at `until`. Jobs and repairs run to their ends, so no cost is put off beyond the count."""

    def __init__(self, size: int, site: Site, until: float) -> None:
        self.site, self.until = site, until
        self.scheduler, self.costs, self.now = Scheduler(size), Costs(), 0.0
        self.events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self.order = itertools.count()
        self.states: dict[int, State] = {}  # of the nodes that are not simply in service
        self.counted = [0.0] * size  # up to when each node's losses have been counted
        self.owed = [0.0] * size  # hours of repair
        self.withheld_until: dict[int, float] = {}
        self.coming: list[deque[Fault]] = [deque() for _ in range(size)]
        self.test_due = [site.sweep_every * (number + 1) / size for number in range(size)]
        self.testing: dict[int, float] = {}  # when each test will end
        self.max_testing = max(1, slots(Sweep().max_nodes, size))

    def replay(self, jobs: Sequence[Job], faults: Iterable[Fault]) -> Costs:
        """The jobs must be in the order of their submission."""
        for fault in sorted(faults, key=lambda fault: fault.time):
            self.coming[fault.node].append(fault)
            self._at(fault.time, self._strike, fault)
        for number in range(self.site.spares):
            self._enter(number, State.SPARE)
        self._at(self.until, self._release_spares, None)
        self._at(0, self._sweep, None)
        for job in jobs:
            self._run_until(job.submitted)
            self.now = job.submitted
            self.scheduler.submit(job, job.submitted)
            self._schedule()
        self._run_until(float("inf"))
        self.costs.mean_wait /= max(1, len(jobs))
        return self.costs

    def _at(self, time: float, action: Callable[[Any], None], argument: Any) -> None:
        heapq.heappush(self.events, (time, next(self.order), action, argument))

    def _run_until(self, time: float) -> None:
        while self.events and self.events[0][0] <= time:
            self.now, _, action, argument = heapq.heappop(self.events)
            action(argument)

    # Jobs

    def _schedule(self) -> None:
        if self.scheduler.queue:
            for run in self.scheduler.schedule(self.now):
                self._started(run)
        if self.scheduler.queue and not self.site.gaps:
            self.testing.clear()  # a node that is drained for a test hands itself back as soon as any job waits

    def _started(self, run: Run) -> None:
        job, site = run.job, self.site
        gpus = job.nodes * job.gpus
        if job.ruined is None:
            self.costs.mean_wait += self.now - job.submitted
        else:
            self.costs.stalled += gpus * (self.now - job.ruined)
        if preempted := self.testing.keys() & run.nodes:
            for number in preempted:
                del self.testing[number]
            self.costs.preemption += gpus * (site.preempt_delay if site.gaps else site.hand_back_delay)
        self._at(run.end, self._finish, run)

    def _finish(self, run: Run) -> None:
        if run in self.scheduler.nodes[run.nodes[0]].runs:
            self._stop(run)
            self._schedule()

    def _stop(self, run: Run) -> None:
        faulty = [number for number in run.nodes if number in self.states]
        for number in faulty:
            self._count(number)
        self.scheduler.stop(run, self.now)
        for number in faulty:
            self._repair_if_empty(number)

    def _ruin(self, run: Run, bad: int) -> None:
        job, site = run.job, self.site
        self._stop(run)
        # Of a restart that is cut short, only the part that took place is counted.
        restarting = 0 if job.ruined is None else site.restart
        progress = job.hours - (run.end - self.now) - restarting
        saved = max(0, progress) // site.checkpoint * site.checkpoint
        self.costs.redone += job.nodes * job.gpus * (progress - saved + site.restart)
        again = Job(job.submitted, job.nodes, job.gpus, job.hours - restarting - saved + site.restart, self.now)
        if spares := self._spares():
            self._enter(spares[0], None)
            self.costs.stalled += job.nodes * job.gpus * site.replace_delay
            self.costs.redone += job.nodes * job.gpus * site.replace_delay  # its nodes are held meanwhile
            nodes = [spares[0] if number == bad else number for number in run.nodes]
            self._started(self.scheduler.start(again, nodes, self.now))
        else:
            self._at(self.now + site.requeue_delay, self._requeue, again)

    def _requeue(self, job: Job) -> None:
        self.scheduler.submit(job, self.now if self.site.requeue_last else job.submitted)
        self._schedule()

    # Nodes

    def _count(self, number: int) -> None:
        hours, state = self.now - self.counted[number], self.states.get(number)
        self.counted[number] = self.now
        if state is State.WITHHELD:
            self.costs.withheld += hours
        elif state is State.DRAINING:
            self.costs.draining += hours * self.scheduler.nodes[number].free
        elif state is State.SPARE:
            self.costs.spares += hours * GPUS

    def _enter(self, number: int, state: State | None) -> None:
        self._count(number)
        self.testing.pop(number, None)
        self.withheld_until.pop(number, None)
        if state:
            self.states[number] = state
        else:
            del self.states[number]
        self.scheduler.limit(number, {None: GPUS, State.WITHHELD: GPUS - 1}.get(state, 0))

    def _strike(self, fault: Fault) -> None:
        number, node = fault.node, self.scheduler.nodes[fault.node]
        if fault not in self.coming[number]:
            return  # a test has found it
        self.coming[number].remove(fault)
        self.costs.repair += GPUS * fault.repair
        self.owed[number] += fault.repair
        before = self.states.get(number)
        if before is State.REPAIR:
            return
        holders = [run for run in node.runs for _ in range(run.job.gpus)]
        ruined = list(node.runs) if fault.gpu is None else holders[fault.gpu : fault.gpu + 1]
        self._enter(number, State.DRAINING)
        for run in ruined:
            self._ruin(run, number)
        self._repair_if_empty(number)
        if self.site.withhold and node.runs and before is None:
            self._enter(number, State.WITHHELD)
            self.costs.withholdings += 1
            self.withheld_until[number] = self.now + self.site.max_withheld
            self._at(self.withheld_until[number], self._stop_withholding, number)
        self._schedule()

    def _stop_withholding(self, number: int) -> None:
        if self.withheld_until.get(number) == self.now:
            self.costs.timed_out += 1
            self._enter(number, State.DRAINING)
            self._schedule()

    def _repair_if_empty(self, number: int) -> None:
        if self.states[number] is not State.REPAIR and not self.scheduler.nodes[number].runs:
            self._enter(number, State.REPAIR)
            self._at(self.now, self._repair, number)

    def _repair(self, number: int) -> None:
        if self.owed[number]:
            self._at(self.now + self.owed[number], self._repair, number)
            self.owed[number] = 0
            return
        self.test_due[number] = self.now + self.site.sweep_every
        refill = len(self._spares()) < self.site.spares and self.now < self.until
        self._enter(number, State.SPARE if refill else None)
        self._schedule()

    def _spares(self) -> list[int]:
        return [number for number, state in self.states.items() if state is State.SPARE]

    def _release_spares(self, _: None) -> None:
        for number in self._spares():
            self._enter(number, None)
        self._schedule()

    # Tests

    def _sweep(self, _: None) -> None:
        if self.now >= self.until:
            return
        self._at(self.now + self.site.sweep_retry, self._sweep, None)
        if self.site.gaps or not self.scheduler.queue:
            due = [number for number in self.scheduler.offering[GPUS] if self.test_due[number] <= self.now]
            due = sorted(set(due) - set(self.testing), key=self.test_due.__getitem__)
            for number in due[: self.max_testing - len(self.testing)]:
                self.testing[number] = self.now + self.site.test
                self._at(self.testing[number], self._tested, number)

    def _tested(self, number: int) -> None:
        if self.testing.get(number) != self.now:
            return  # it gave way, and proves nothing
        del self.testing[number]
        self.costs.tests += 1
        self.test_due[number] = self.now + self.site.sweep_every
        coming = self.coming[number]
        if coming and coming[0].time - coming[0].warning <= self.now:
            self.costs.found += 1
            self._strike(coming[0])
