"""Describe this node's new failures for the other nodes: their codes, and their scopes.

A scope is something that nodes can share, such as a job, a switch, a setting or a driver version.
"""

from __future__ import annotations

import re
import time
import zlib
from collections.abc import Sequence

from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.jobs.provoking import run_name
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import causes, proof
from slurm_gpuhealth.slurm import topology
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs

# Every node's Extra field is in each `sinfo`, so a sighting is kept small.
_MOST = 8


def _digest(text: str) -> str:
    """Any user can read the Extra field, so it names no user and no job's name."""
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _of_the_fault(failure: Finding) -> list[str]:
    if failure.setting:
        return [f"{causes.SETTING} {failure.setting}"]
    if failure.check in proof.HOST_CHECKS:
        # One check, such as NHC, can fail for many reasons. Its figures differ from node to node.
        return [f"{causes.CHECK} {failure.location}: {re.sub(r'[0-9]+', 'N', failure.summary)}"[:100]]
    return [f"{causes.DRIVER} change"] if failure.tag == "driver" else []


def _of_the_node(node: Node, slurm: Slurm) -> list[str]:
    scopes = [f"{kind} {name}" for kind, name in topology.leaves_of(slurm, node.name)]
    if domain := node.recall(memos.NVLINK_DOMAIN):
        scopes.append(f"{causes.DOMAIN} {domain}")
    if time.time() - node.recall(memos.DRIVER_CHANGED) < causes.DAY:
        scopes.append(f"{causes.DRIVER} {node.recall(memos.VERSIONS).get('driver')}")
    return scopes


def _start_of(node: Node, job: Job) -> float:
    """An event does not keep the time at which its jobs began. A job is stored as running until it has a record."""
    started = [other.started for other in running.listed(node) if (other.id, other.restart) == (job.id, job.restart)]
    return next(iter(started), None) or node.store.job_start(job.id, job.restart) or 0


def _with_its_job(sighting: Sighting, events: Sequence[Event], node: Node, slurm: Slurm) -> Sighting:
    for event in events:
        fault = event.finding
        if fault and fault.gpu and causes.can_be_provoked(fault.tag) and len(event.jobs) == 1 and not sighting.work:
            job = event.jobs[0]
            return sighting._replace(
                run=run_name(job.id, job.restart),
                work=_digest(f"{job.user} {Jobs(slurm).name(job.id) or job.id}"),
                started=int(_start_of(node, job)),
                gpu=_digest(fault.gpu.uuid or f"{sighting.node} {fault.gpu.label}"),
            )
    return sighting


def extended(
    sighting: Sighting, events: Sequence[Event], failures: Sequence[Finding], node: Node, slurm: Slurm
) -> Sighting:
    """Add these failures, and the jobs that the events name, to a sighting."""
    scopes = [*sighting.scopes, *(scope for failure in failures for scope in _of_the_fault(failure))]
    scopes += [] if sighting.codes else _of_the_node(node, slurm)
    scopes += [f"{causes.JOB} {run_name(job.id, job.restart)}" for event in events for job in event.jobs]
    codes = tuple(dict.fromkeys([*sighting.codes, *(failure.tag for failure in failures)]))[:_MOST]
    sighting = sighting._replace(codes=codes, scopes=tuple(dict.fromkeys(scopes))[:_MOST])
    return _with_its_job(sighting, events, node, slurm)
