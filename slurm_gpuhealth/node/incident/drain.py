"""What every hook does with what it saw: store it, and drain the node if an incident is open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.incidents import Phase
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.incident.refusal import refuses_jobs
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy.confirmation import is_conclusive
from slurm_gpuhealth.policy.reasons import is_circumstantial

_HEALTHY_WAIT = 0.2


def _needs_a_slot(node: Node, manager: IncidentManager, failures: Sequence[Finding]) -> bool:
    """Whether this drain counts against fleet.max_drains.

    It also counts if someone has resumed the node, since another node may have taken its slot since then.
    """
    if node.config.dry_run or is_conclusive(failures):
        return False
    if incident := manager.incident:
        return (
            incident.phase is Phase.OPEN
            and is_circumstantial(incident)
            and incident.hold is None
            and not node.store.active_run()
        )
    return bool(failures)


def record_and_drain(
    node: Node,
    seen: Observation,
    deadline: Deadline,
    *,
    ask_slurm: bool = False,
    only_news: bool = False,
    patient: bool = False,
    before_draining: Callable[[IncidentManager], None] = lambda manager: None,
) -> NodeState | None:
    """Store the findings and drain for them. Return Slurm's state of the node, if that was read.

    Whatever does not get done here, a later hook does. With `only_news`, an incident that is open already is no
    cause to call Slurm.
    """
    failures = having(Status.FAILURE, seen.findings)
    urgent = patient or ask_slurm or failures or refuses_jobs(node)
    calls = bool(failures) or not only_news
    try:
        with ExitStack() as held:
            manager = held.enter_context(
                IncidentManager(node, deadline, deadline if urgent else deadline.within(_HEALTHY_WAIT))
            )
            if failures and manager.incident and (run := node.store.active_run()) and run.request.errands:
                seen = seen.without_circumstantial()  # it is out without a slot under the fleet limit
            if calls and _needs_a_slot(node, manager, failures):
                from slurm_gpuhealth.node.incident.fleet_limit import within_limit

                seen = held.enter_context(within_limit(manager, node, seen, deadline))
            manager.record(seen)
            if node.config.dry_run:
                return None
            before_draining(manager)
            if ask_slurm or (calls and manager.incident and manager.incident.phase is Phase.OPEN):
                state = manager.sync_drain(manager.read_slurm())
                node.update_attention()
                return state
    except LockBusy:
        if urgent:
            node.log.write("warning", "ran out of time waiting for another gpuhc process")
    except SlurmError as error:
        node.log.write("error", f"{error}; the next health check tries again")
    return None
