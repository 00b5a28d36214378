"""What `gpuhc doctor` says of the pool of spares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.spares.steps import Steps, listed
from slurm_gpuhealth.policy import spares
from slurm_gpuhealth.policy.spares import Cluster
from slurm_gpuhealth.slurm.client import Slurm

_CHECK = "jobs.spares"
_MONTH = 30 * 86400
_HARMFUL_FLAGS = frozenset({"MAINT", "MAGNETIC", "REPLACE", "REPLACE_DOWN"})


def judge(cluster: Cluster, settings: Mapping[str, str], node: str) -> Iterator[Finding]:
    name = cluster.pool_name
    if settings.get("jobrequeue") in ("0", "no", "No"):
        summary = "slurm.conf has JobRequeue=0, so only jobs with --requeue get a spare"
        yield advice(_CHECK, summary, "set JobRequeue=1, or have users give --requeue")
    if not (pool := cluster.reservations.get(name)):
        terms = f"ReservationName={name} Nodes=NODES Users=root StartTime=now Duration=infinite Flags=IGNORE_JOBS"
        summary = f"Slurm has no reservation {name}, so a ruined job is only requeued"
        yield advice(_CHECK, summary, f"run scontrol create reservation {terms}; gpuhc advise says how many nodes")
        return
    if flags := pool.flags & _HARMFUL_FLAGS:
        summary = f"the reservation {name} has {listed(flags)}, so Slurm may block, use or swap the spares"
        yield advice(_CHECK, summary, "create it again with only Flags=IGNORE_JOBS")
    if pool.end < cluster.now + _MONTH:
        summary = f"the reservation {name} ends within 30 days"
        yield advice(_CHECK, summary, "create it again with Duration=infinite, which Slurm takes as one year")
    block = cluster.blocks.get(node)
    near = [spare for spare in pool.nodes if cluster.blocks.get(spare) == block]
    if not any(spares.is_ready(cluster.nodes.get(spare)) for spare in near):
        summary = f"the reservation {name} has no idle, healthy node" + (f" in the block {block}" if block else "")
        yield advice(_CHECK, summary, "add one, or repair those that it has; until then a ruined job is only requeued")


def findings(config: Config) -> Iterator[Finding]:
    if config.jobs.on_fault != "replace":
        return
    deadline = Deadline.after(30)
    steps = Steps(Node(config, "doctor", read_only=True), deadline)
    try:
        yield from judge(steps.cluster(steps.reservations.all()), Slurm(config.paths, deadline).settings(), config.node)
    except SlurmError as error:
        yield advice(_CHECK, f"the spares cannot be read: {error}", "check paths.slurm_conf", Status.UNKNOWN)
