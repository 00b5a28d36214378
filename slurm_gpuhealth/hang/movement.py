"""Decide whether a job makes progress, from a few seconds of readings.

A GPU "spins" if it is busy but uses no memory, arithmetic unit or NVLink, as it does while it waits in a collective.
The verdict can be wrong. A rank that compiles while the others spin looks like a stall, and before Hopper so does a
kernel that uses no memory. Another job's traffic on a shared node's ports can hide a stall.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from slurm_gpuhealth.hang.facts import Look, Process, Verdict

BUSY = 0.1  # of a core
_TRAFFIC = 1  # MiB a second; heartbeats and logs stay below it
_COLLECTIVE = re.compile(r"(?!new_|init_|_new_)\w+ \((?:.*/)?distributed_c10d\.py:")


def is_stopped(process: Process) -> bool:
    return process.state in ("T", "t")


def waits(process: Process) -> bool:
    """Whether its flight recorder or its stack shows it in a collective."""
    if process.positions is not None:
        return any(position.pending is not None or position.peers for position in process.positions)
    return any(map(_COLLECTIVE.match, process.stack[:3]))


def computes_alone(looks: Mapping[str, Look]) -> bool:
    """Whether a rank uses the CPU while its GPU rests, as one does that compiles or is still starting."""
    resting = {(node, gpu.number) for node, look in looks.items() for gpu in look.gpus if not gpu.spins}
    return any((node, p.gpu) in resting and p.cpu >= BUSY for node, look in looks.items() for p in look.processes)


def _progress(node: str, look: Look) -> str | None:
    if any(process.advanced for process in look.processes):
        return "its steps or collectives are advancing"
    if any(gpu.works for gpu in look.gpus):
        return f"its GPUs on {node} are working"
    if look.io >= _TRAFFIC:
        return f"it reads or writes data on {node}"
    return f"the network of {node} carries data" if look.network >= _TRAFFIC else None


def judge(looks: Mapping[str, Look]) -> tuple[Verdict, str]:
    """Return the verdict and its reason."""
    if progress := next(filter(None, (_progress(node, look) for node, look in looks.items())), None):
        return Verdict.RUNNING, progress
    # A rank that waits for its GPU polls it, so here the use of the CPU says nothing.
    if any(gpu.spins for look in looks.values() for gpu in look.gpus):
        return Verdict.STALLED, "its GPUs are busy but move no data"
    for node, look in looks.items():
        polling = max((process.cpu for process in look.processes if waits(process)), default=0)
        computes = any(process.cpu >= BUSY and not waits(process) for process in look.processes)
        if computes or (look.cpu >= BUSY > polling):
            if look.gpu_problem:
                return Verdict.UNKNOWN, f"it uses the CPU on {node}, where {look.gpu_problem}"
            return Verdict.RUNNING, f"it computes on the CPU of {node}"
    processes = [process for look in looks.values() for process in look.processes]
    if any(map(waits, processes)):
        return Verdict.STALLED, "its ranks wait in a collective, and the job makes no progress"
    if any(map(is_stopped, processes)):
        return Verdict.STALLED, "a rank is stopped, and the job makes no progress"
    return Verdict.UNKNOWN, "it makes no progress, but no rank is seen to wait for another, so it may be idle"
