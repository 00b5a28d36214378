"""The step times of running jobs. A user's file gives only numbers: the labels are of a GPU that the job holds."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.health.last_check import LastCheck
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.metrics.samples import labels_of
from slurm_gpuhealth.sources.probe import ChildProbe

_READ_TIME = 5
_MAX_JOBS = 16


def _gpu_of(node: Node, job: Job, rank: dict[str, Any], present: Sequence[Gpu]) -> Gpu | None:
    held = [gpu for gpu in present if gpu.uuid in job.gpus]
    if len(held) == 1:
        return held[0]
    index = rank["gpu"] if rank["gpu"].isascii() and rank["gpu"].isdecimal() else ""
    named = {"CUDA_VISIBLE_DEVICES": rank["uuid"] or rank["gpu"], "SLURM_JOB_GPUS": index}
    return next((gpu for gpu in HookJob.from_environment(named).gpus(node, present) or () if gpu in held), None)


def _ranks(node: Node, present: Sequence[Gpu]) -> Iterator[tuple[Gpu, dict[str, Any]]]:
    if not (steps_dir := node.config.jobs.steps_dir):
        return
    jobs = [job for job in running.listed(node) if job.uid is not None][:_MAX_JOBS]
    deadline, probes = Deadline.after(_READ_TIME), []
    for slot, job in enumerate(jobs):
        asked = {"steps_dir": steps_dir, "node": node.name, "job": job.id, "uid": job.uid, "restart": job.restart}
        lock = node.path(f"steps{slot}.lock")  # so that probes do not pile up on a hung file system
        probes.append(ChildProbe("step times", "steps_probe", [json.dumps(asked)], lock, deadline))
    for job, answers in zip(jobs, [probe.answers() for probe in probes], strict=True):
        for rank in answers.all("rank"):
            if gpu := _gpu_of(node, job, rank, present):
                yield gpu, rank


def metrics(node: Node, seen: LastCheck) -> Iterator[Metric]:
    # Of the ranks that share a GPU, the one with the most work stands for it.
    ranks = dict(sorted(_ranks(node, [gpu.reading.gpu for gpu in seen.gpus]), key=lambda pair: pair[1]["work"]))
    totals, works = ([Sample(labels_of(gpu), rank[key]) for gpu, rank in ranks.items()] for key in ("total", "work"))
    yield Metric("gpuhc_gpu_step_seconds", "The median time of a training step on this GPU.", totals, "s")
    yield Metric("gpuhc_gpu_step_work_seconds", "The step time without waits for collectives.", works, "s")
