"""Tell the owner of a job whose runs keep ending in the same GPU fault, so that the job is the likely cause."""

from __future__ import annotations

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.runtime import cause_search, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import causes
from slurm_gpuhealth.policy.provoking import RUNS


def run_name(job_id: int, restart: int) -> str:
    return f"{job_id} run {restart + 1}" if restart else str(job_id)


def notice(node: Node, job_id: int, restart: int, deadline: Deadline | None = None) -> str | None:
    """Return the message for the owner, or None unless this run provokes faults. It waits for a running search."""
    cause_search.wait(node, memos.CAUSES_READ, deadline)
    for sighting in cause_search.own_sightings(node):
        if sighting.named and sighting.run == run_name(job_id, restart):
            codes = ", ".join(filter(causes.can_be_provoked, sighting.codes))
            return (
                f"{RUNS} runs of this job have ended in {codes} on different GPUs, so it probably provokes that fault."
                " gpuhc does not requeue it again. Please speak to the administrators before you submit it again."
            )
    return None
