"""The task that examines the jobs that look stalled on this node. Of a job's nodes, only one gets past the claim."""

from __future__ import annotations

import sys
import time
from typing import Any

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.errors import GpuhcError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.runtime import tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.node.stalls import state
from slurm_gpuhealth.node.stalls.act import StalledJob
from slurm_gpuhealth.node.stalls.peers import Peers
from slurm_gpuhealth.policy import stalls
from slurm_gpuhealth.policy.progress import looks_stalled
from slurm_gpuhealth.policy.stalls import Doubt, Look


def _two_looks(node: Node, peers: Peers) -> dict[str, Look] | Doubt:
    """Return what the job's nodes say, if two looks at them show no work at all."""
    after, earlier = node.config.jobs.hang_after, dict[str, Look]()
    for pause in (0, stalls.gap(after)):
        time.sleep(pause)
        looks = peers.look()
        if any(look.told for look in looks.values()):
            return Doubt("it has already been told of this stall", after)
        if doubt := stalls.doubt(looks, earlier, after):
            return doubt
        earlier = looks
    return earlier


def _analysis(node: Node, job: Job, peers: Peers) -> dict[str, Any]:
    try:
        return peers.analyse()
    except GpuhcError as error:
        node.log.write("warning", f"job {job.id}: gpuhc hang failed: {error}")
        return {}


def _why_exempt(node: Node, job: Job, stalled: StalledJob) -> str | None:
    if not (found := stalled.find()):
        return "it has ended"
    if found.state != "RUNNING":
        state.change(node, job, lambda last: last._replace(suspended=time.monotonic()))
        return f"it is {found.state}"
    if "+" in found.address:
        return "it is heterogeneous, and may be waiting for another of its components"
    return "its comment has on_hang=off" if stalled.wish() == "off" else None


def _examine(node: Node, job: Job) -> Doubt | None:
    """Examine the job and act on its stall, or return why it is left alone."""
    after, stalled = node.config.jobs.hang_after, StalledJob(node, job)
    if why := _why_exempt(node, job, stalled):
        return Doubt(why, after)
    names = NodeList(stalled.nodes).names()
    if node.name not in names:
        return Doubt("it no longer runs on this node", after)
    time.sleep(stalls.head_start(names.index(node.name), after))
    peers = Peers(node, job, names)
    if not state.examination(node, job).is_open_to(node.name, state.progress_of(node, job), after) or not peers.claim():
        return Doubt("another of its nodes is examining it", after)
    if isinstance(looks := _two_looks(node, peers), Doubt):
        return looks
    if why := _why_exempt(node, job, stalled):
        return Doubt(why, after)
    if node.config.dry_run:
        node.commit(Event("dry-run", f"would run gpuhc hang on job {job.id}, which looks stalled, and tell it"))
        peers.report(())
        return None
    stall, progress = stalls.judged(looks, names, _analysis(node, job, peers)), state.progress_of(node, job)
    if not stall or not progress or not looks_stalled(progress, after):
        return Doubt("it is running", after)
    # Meanwhile a node may have been paused, or the job may have gone on, ended or been suspended.
    if doubt := stalls.doubt(peers.look(), {}, after):
        return doubt
    if why := _why_exempt(node, job, stalled):
        return Doubt(why, after)
    stalled.tell(stall)
    try:
        peers.report(stall.culprits)
    finally:
        stalled.grant_wish(stall)
    return None


def _put_off(node: Node, job: Job, seconds: float) -> None:
    state.change(node, job, lambda last: last._replace(not_before=time.monotonic() + seconds))


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    if node.config.jobs.on_hang == "off":
        return 0
    for job in running.listed(node):
        if node.paused or not state.is_due(node, job, state.progress_of(node, job)):
            continue
        try:
            _put_off(node, job, node.config.jobs.hang_after)
            if doubt := _examine(node, job):
                _put_off(node, job, doubt.retry_in)
                node.log.write("info", f"job {job.id} looks stalled here, but is left alone: {doubt.why}")
        except GpuhcError as error:
            node.log.write("warning", f"job {job.id} looks stalled, but examining or telling it failed: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.EXAMINE_STALLS, _work))
