"""The jobs for which draining nodes wait, and the GPUs that stand idle meanwhile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.fleet.selection import fold_for_slurm
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.slurm.client import ON_A_NODE, Slurm, gpus_in, output_format, parse_records

_LONGEST_LIST = 50_000  # Linux takes 128 KB in one argument


class AwaitedJob(NamedTuple):
    id: str
    user: str
    ends: int | None  # at the latest; None if it has no time limit


class Waiting(NamedTuple):
    jobs: list[AwaitedJob]
    idle_gpus: int


def waiting(slurm: Slurm, nodes: Sequence[NodeState]) -> dict[str, Waiting]:
    """Return the jobs and the idle GPUs of each node. This takes two Slurm calls, or none if `nodes` is empty."""
    if not nodes:
        return {}
    names, jobs = fold_for_slurm(node.name for node in nodes), {node.name: list[AwaitedJob]() for node in nodes}
    fits = len(names) < _LONGEST_LIST
    columns = output_format("JobArrayID", "UserName", "EndTime", "NodeList")
    only = ("-w", names) if fits else ()
    listed = slurm.call("squeue", "--local", "-a", "-h", *only, "-t", ",".join(ON_A_NODE), "-O", columns)
    for job, user, end, on in parse_records(listed, 4):
        for name in jobs.keys() & set(NodeList(on).names() if on else ()):
            jobs[name].append(AwaitedJob(job, user, int(end) if end.isdecimal() else None))
    only = ("-n", names) if fits else ()
    columns = output_format("NodeList", "Gres", "GresUsed")
    listed = slurm.call("sinfo", "--local", "-a", "-h", "-e", *only, "-O", columns)
    idle = {
        name: gpus_in(gres) - gpus_in(used)
        for on, gres, used in parse_records(listed, 3)
        for name in NodeList(on).names()
    }
    return {
        node.name: Waiting(
            sorted(jobs[node.name], key=lambda job: (job.ends is None, job.ends), reverse=True),
            max(0, idle.get(node.name, 0)),
        )
        for node in nodes
    }
