"""The metrics of a withheld GPU."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.node.health.last_check import LastCheck
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.metrics.samples import labels_of, single
from slurm_gpuhealth.policy.isolation import Withholding


def metrics(node: Node, seen: LastCheck) -> Iterator[Metric]:
    stored = node.recall(memos.WITHHOLDING)
    last = Withholding.from_json(stored) if stored else None
    gpus = [gpu for gpu in node.store.inventory() if last and last.is_in_service and gpu.uuid == last.uuid]
    saved = node.recall(memos.SAVED_BEFORE) + (last.saved if last else 0)
    yield Metric(
        "gpuhc_gpu_withheld", "1 for a GPU that is withheld from jobs.", [Sample(labels_of(g), 1) for g in gpus]
    )
    about = "GPU-seconds saved by withholding a GPU: those of jobs that a drain would have kept off the node."
    yield Metric("gpuhc_withholding_saved_gpu_seconds_total", about, single(saved if last else None), "s")
