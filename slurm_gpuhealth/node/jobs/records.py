"""Build and store the record of a job's run on this node.

GPU-seconds count physical GPUs, so a shared GPU counts in full for each of its jobs. An event's time is when gpuhc
read of the fault, which without the watcher can be one HealthCheckInterval late.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Any

from slurm_gpuhealth.checks import blame
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.health import last_check
from slurm_gpuhealth.node.jobs import usage
from slurm_gpuhealth.node.runtime import memos, tasks
from slurm_gpuhealth.node.runtime.context import Node

TOO_LATE = 3600  # a job is not told of an event older than this
_MAX_EVENTS = 20
# The record's fields that come from the Epilog's environment. Older Slurm versions lack some of the variables.
_FROM_SLURM = {"account": "SLURM_JOB_ACCOUNT", "partition": "SLURM_JOB_PARTITION", "nodes": "SLURM_NODELIST"}
_FOR_PATHS = {"A": "SLURM_ARRAY_JOB_ID", "a": "SLURM_ARRAY_TASK_ID", "x": "SLURM_JOB_NAME"}


def _without_process(finding: Finding) -> dict[str, Any]:
    """Return the finding as JSON, without the pid and process name. The process can be another user's."""
    return finding._replace(evidence=re.sub(r"pid=[^,]*,(?: name=[^,]*,?)? ?", "", finding.evidence)).to_json()


def _events(node: Node, job: Job) -> list[dict[str, Any]]:
    own = [
        event
        for _, event in node.store.events_of_jobs(job.started)
        if event.finding and any(other.id == job.id for other in event.jobs)
    ]
    own = sorted(own, key=lambda event: -blame.blame_of(event, job).rank)[:_MAX_EVENTS]
    return [
        {"time": event.time, "blame": blame.blame_of(event, job), "finding": _without_process(event.finding)}
        for event in sorted(own, key=lambda event: event.time)
        if event.finding
    ]


def _record(node: Node, job: Job, ended: float) -> dict[str, Any]:
    numbers = {gpu.uuid: gpu.number for gpu in node.store.inventory()}
    return {
        **job._asdict(),
        "indices": [numbers.get(uuid) for uuid in job.gpus],
        "gpu_seconds": len(job.gpus) * max(0, ended - job.started),
        "usage": usage.of(node, job),
        "events": _events(node, job),
    }


def _exit(env: Mapping[str, str]) -> dict[str, int] | None:
    """Return the exit code and signal of the batch script or, if that succeeded, of the worst step."""
    given = [env.get(name, "") for name in ("SLURM_JOB_EXIT_CODE", "SLURM_JOB_DERIVED_EC")]
    statuses = [int(status) for status in given if status.isdecimal()]
    status = next(filter(None, statuses), 0)
    return {"code": status >> 8 & 0xFF, "signal": status & 0x7F} if statuses else None


def _output(node: Node, job: Job, env: Mapping[str, str]) -> dict[str, Any] | None:
    """Return where the job's output files are, or None if they are not to be read. Only a batch job has such files."""
    # Slurm names them only if the user did.
    usual = "slurm-%A_%a.out" if "SLURM_ARRAY_TASK_ID" in env else "slurm-%j.out"
    stdout = env.get("SLURM_JOB_STDOUT") or (usual if env.get("SLURM_JOB_STDIN") else "")
    paths = list(dict.fromkeys(filter(None, (env.get("SLURM_JOB_STDERR"), stdout))))
    values = {"j": str(job.id), "u": job.user, **{key: env[name] for key, name in _FOR_PATHS.items() if name in env}}
    if not paths or job.uid is None or not env.get("SLURM_JOB_GID", "").isdecimal() or not node.config.jobs.scan_output:
        return None
    return {
        "paths": paths,
        "cwd": env.get("SLURM_JOB_WORK_DIR", "/"),
        "gid": int(env["SLURM_JOB_GID"]),
        "values": values,
    }


def end(node: Node, job: Job, env: Mapping[str, str], *, looked: bool) -> None:
    """Store the record of a job that has ended.

    Reading its output and publishing the record can hang on a file system, so a separate task does those.
    """
    ended = _exit(env)
    # A cancelled job can look like a success to the Epilog, and its output is then not read.
    output = _output(node, job, env) if ended and any(ended.values()) else None
    known = {key: env.get(name) for key, name in _FROM_SLURM.items()}
    node.store.end_job(
        job.id, {**_record(node, job, time.time()), **known, "exit": ended, "unread": output, "looked": looked}
    )
    if output or node.config.jobs.record_dir:
        node.start_task(tasks.POSTPROCESS_JOBS)


def catch_up(node: Node) -> None:
    """Close the records of jobs from earlier boots, and restart the tasks that have work left.

    Work is left after a crash of the node, or an outage of the controller or of record_dir.
    """
    store = node.store
    for job in store.jobs_of_other_boots(node.boot_id):  # counted up to the last health check that saw it
        store.end_job(job.id, {**_record(node, job, last_check.read(node).time or job.started), "cut_off": True})
    untold = store.events_of_jobs(time.time() - TOO_LATE, node.recall(memos.TOLD)[0])
    if any(blame.blame(event) is not blame.Blame.NONE for _, event in untold):
        node.start_task(tasks.NOTIFY_JOBS)
    if node.config.jobs.record_dir:
        unpublished = store.job_records_after(node.recall(memos.RECORDS_PUBLISHED), 1)
        kept = store.job_records_after(node.recall(memos.RECORDS_REMOVED), 1)
        if unpublished or any(record["ended"] < time.time() - node.config.jobs.keep for _, record in kept):
            node.start_task(tasks.POSTPROCESS_JOBS)
