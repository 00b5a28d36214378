"""Decide how a ruined job restarts on its surviving nodes and a spare.

A replacement is a reservation of the job's old nodes and the spares that it needs. Its name and its nodes are the whole
record. The next step follows from what Slurm shows, so any node can take it, at any time and more than once.

1. The faulty node reserves the job's nodes and a spare, and requeues the job. Slurm refuses a second reservation of the
   same name, so only one node does this.
2. Once the old run has ended, the job is moved into the reservation, and Slurm starts it.
3. The running job is moved back into the reservation that it had, or into none.
4. The failed node takes the spare's place in the pool, and the reservation is deleted.

If the faulty node dies between reserving and requeueing, nobody requeues the job, and Slurm purges the reservation.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import NamedTuple

from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.reservations import Placement, Reservation

PATIENCE = 600  # from the reservation until the job runs again, which includes the end of its old run
TIME_TO_START = 60  # for a job that has its nodes and may start

_OURS = "gpuhc_"
_UNUSABLE = frozenset({"DRAIN", "DOWN", "FAIL", "NOT_RESPONDING", "MAINT", "MAINTENANCE", "INVALID_REG"})
_ON_NODES = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED")


class Replacement(NamedTuple):
    job: int
    run: int  # the job's restart count when it was ruined
    size: int  # how many nodes it had
    before: str = ""  # the reservation that it had

    @property
    def name(self) -> str:
        return f"{_OURS}job{self.job}_run{self.run}_nodes{self.size}" + (f"_from_{self.before}" if self.before else "")

    @classmethod
    def named(cls, name: str) -> Replacement | None:
        found = re.fullmatch(rf"{_OURS}job(0|[1-9]\d*)_run(0|[1-9]\d*)_nodes([1-9]\d*)(?:_from_(.+))?", name)
        return cls(int(found[1]), int(found[2]), int(found[3]), found[4] or "") if found else None


class Cluster(NamedTuple):
    """What Slurm shows at one moment."""

    now: float
    nodes: Mapping[str, NodeState]
    reservations: Mapping[str, Reservation]
    pool_name: str
    blocks: Mapping[str, str] = {}  # each node's block
    switches: Mapping[str, str] = {}  # each node's leaf switch

    @property
    def pool(self) -> frozenset[str]:
        pool = self.reservations.get(self.pool_name)
        return pool.nodes if pool else frozenset()


class Plan(NamedTuple):
    replacement: Replacement
    nodes: frozenset[str]  # to reserve
    spares: frozenset[str]


class Action(Enum):
    WAIT = "wait"
    ADD_SPARES = "add spares"  # another of the reserved nodes has failed
    MOVE_IN = "move in"  # put the pending job in the reservation, and let it start
    MOVE_OUT = "move out"  # give the job back the reservation that it had
    REFILL = "refill"  # in the pool, the failed nodes take the place of the spares
    GIVE_UP = "give up"  # move the job out, delete the reservation, and let the job wait in the queue
    DELETE = "delete"


class Step(NamedTuple):
    action: Action
    nodes: frozenset[str] = frozenset()  # the new nodes of the reservation, or for REFILL of the pool
    why: str = ""


def replacements(reservations: Collection[str]) -> list[Replacement]:
    return [found for found in map(Replacement.named, reservations) if found]


def is_usable(state: NodeState | None) -> bool:
    return state is not None and state.flags.isdisjoint(_UNUSABLE) and not state.rebooting


def is_ready(state: NodeState | None) -> bool:
    """Whether a node of the pool could take a job at once."""
    return state is not None and is_usable(state) and not state.busy and not state.powered_down


def _promised(cluster: Cluster, until: float, but: str = "") -> set[str]:
    """Return the nodes that the site has reserved for something else before `until`. Ours would override that."""
    return {
        name
        for other in cluster.reservations.values()
        if other.name not in (cluster.pool_name, but) and not other.name.startswith(_OURS)
        if other.start < until and other.end > cluster.now
        for name in other.nodes
    }


def _claimed(cluster: Cluster, by: Collection[Replacement]) -> set[str]:
    return {name for other in by for name in cluster.reservations[other.name].nodes & cluster.pool}


def _spares_for(
    cluster: Cluster, job: Placement, own: Replacement, reserved: frozenset[str], lost: Collection[str]
) -> frozenset[str] | None:
    """Return the spares that bring the reserved nodes that are not lost up to the job's size, or None."""
    kept = reserved.difference(lost)
    others = [other for other in replacements(cluster.reservations) if other.job != own.job]
    barred = _claimed(cluster, others) | _promised(cluster, cluster.now + job.time_limit) | job.excluded | reserved
    free = {name for name in cluster.pool - barred if is_ready(cluster.nodes.get(name))}
    free = {name for name in free if set(job.partitions) & set(cluster.nodes[name].partitions)}
    # A lost node that already has a spare in its block comes last.
    covered, first, last = [cluster.blocks.get(name) for name in kept & cluster.pool], list[str](), list[str]()
    for name in sorted(lost, key=lambda name: (name in cluster.pool, name)):
        if (block := cluster.blocks.get(name)) in covered:
            covered.remove(block)
            last.append(name)
        else:
            first.append(name)
    chosen: set[str] = set()
    for name in (first + last)[: max(0, own.size - len(kept))]:
        if not (spare := _most_like(cluster, name, free - chosen)):
            return None
        chosen.add(spare)
    return frozenset(chosen)


def _most_like(cluster: Cluster, lost: str, free: Collection[str]) -> str | None:
    """Choose a spare in the lost node's block with enough GPUs. Prefer the same features, and then the same switch."""
    old = cluster.nodes.get(lost) or NodeState(lost, frozenset())

    def distance(name: str) -> tuple[bool, bool, int, str]:
        new, is_far = cluster.nodes[name], cluster.switches.get(name) != cluster.switches.get(lost)
        return not set(old.features) <= set(new.features), is_far, new.gpus, name

    in_block = [name for name in free if cluster.blocks.get(name) == cluster.blocks.get(lost)]
    return min((name for name in in_block if cluster.nodes[name].gpus >= old.gpus), key=distance, default=None)


def plan(cluster: Cluster, job: Placement) -> Plan | str:
    """Return what to reserve for a ruined job, or why it has to wait in the queue."""
    earlier = Replacement.named(job.reservation)  # it was ruined again before it had been moved out
    own = Replacement(job.id, job.restarts, len(job.nodes), earlier.before if earlier else job.reservation)
    lost = {name for name in job.nodes if not is_usable(cluster.nodes.get(name))}
    if job.state not in _ON_NODES:  # it has failed, and other jobs may have taken its nodes
        lost |= {name for name in job.nodes - lost if "ALLOCATED" in cluster.nodes[name].flags}
    if "+" in job.address:
        return "it is a heterogeneous job"
    if "," in own.before:
        return "it names several reservations"
    if not job.nodes:
        return "Slurm no longer shows its nodes"
    if job.required & lost:
        return "it asks for the failed node by name"
    if (job.nodes - lost) & _promised(cluster, cluster.now + job.time_limit, but=own.before):
        return "its nodes are reserved for something else within its time limit"
    spares = _spares_for(cluster, job, own, job.nodes, lost)
    if spares is None:
        return f"the reservation {cluster.pool_name} has no spare for it"
    return Plan(own, job.nodes | spares, spares)


def reservation_to_put_back(cluster: Cluster, own: Replacement) -> str:
    before = cluster.reservations.get(own.before)
    return before.name if before and before.end > cluster.now else ""


def _while_pending(cluster: Cluster, own: Replacement, job: Placement) -> Step:
    if any(other.job == own.job and other > own for other in replacements(cluster.reservations)):
        return Step(Action.MOVE_OUT if job.reservation == own.name else Action.DELETE)  # it was ruined again
    reserved = cluster.reservations[own.name].nodes
    # Two jobs can choose one spare at the same moment. The older job keeps it.
    taken = _claimed(cluster, [other for other in replacements(cluster.reservations) if other.job < own.job])
    lost = {name for name in reserved if name in taken or not is_usable(cluster.nodes.get(name))}
    spares = _spares_for(cluster, job, own, reserved, lost)
    if spares is None or job.required & lost:
        return Step(Action.GIVE_UP, why="another of its nodes has failed, and no spare can replace it")
    if spares:
        return Step(Action.ADD_SPARES, (reserved - taken) | spares)
    if job.reservation != own.name:
        return Step(Action.MOVE_IN)
    if job.eligible is not None and cluster.now > job.eligible + TIME_TO_START:
        return Step(Action.GIVE_UP, why=f"Slurm has not started it on the reserved nodes within {TIME_TO_START} s")
    return Step(Action.WAIT)


def _refilled(cluster: Cluster, own: Replacement, job: Placement) -> frozenset[str]:
    """Return the pool with a failed node in the place of each spare that the job has taken.

    A failed node that another reservation has stays out. Its spare then stays in the pool, until the job ends.
    """
    reserved, pool = cluster.reservations[own.name].nodes, set(cluster.pool)
    left = reserved - job.nodes - cluster.pool - _promised(cluster, cluster.now + 1)
    failed = sorted(name for name in left if not is_usable(cluster.nodes.get(name)))
    for spare in sorted(job.nodes & reserved & cluster.pool):
        if name := next((name for name in failed if cluster.blocks.get(name) == cluster.blocks.get(spare)), None):
            failed.remove(name)
            pool = (pool - {spare}) | {name}
    return frozenset(pool)


def next_step(cluster: Cluster, own: Replacement, job: Placement | None) -> Step:
    """Return the next step of a replacement whose reservation exists."""
    if job is None:
        return Step(Action.DELETE)
    is_new_run = job.restarts > own.run
    if job.state in ("PENDING", "COMPLETING") or (not is_new_run and job.state in (*_ON_NODES, "FAILED")):
        if cluster.now > cluster.reservations[own.name].start + PATIENCE:
            return Step(Action.GIVE_UP, why=f"it has not restarted within {PATIENCE // 60} minutes")
        return _while_pending(cluster, own, job) if job.state == "PENDING" and is_new_run else Step(Action.WAIT)
    if job.reservation == own.name and job.state in _ON_NODES:
        return Step(Action.MOVE_OUT)
    if is_new_run and (pool := _refilled(cluster, own, job)) != cluster.pool:
        return Step(Action.REFILL, pool)
    return Step(Action.DELETE)
