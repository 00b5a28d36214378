"""The metrics of the node's latest diags, requalification and load test."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from slurm_gpuhealth.model import load
from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.model.runs import Result
from slurm_gpuhealth.node.health.last_check import LastCheck
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.metrics.samples import RANKS, labels_of, one_of, single
from slurm_gpuhealth.store import results

Labels = Mapping[str, Mapping[str, str]]  # the labels of the node's present GPUs, by UUID

_RESULTS = [result for result in Result if result is not Result.UNREACHABLE]  # only a head node gives that result


def _diags(node: Node, gpus: Labels) -> Iterator[Metric]:
    statuses, times = [], []
    for uuid, level, when, status in node.store.database.do(results.diags):
        if uuid in gpus:
            labels = {**gpus[uuid], "level": str(level)}
            statuses.append(Sample(labels, status.rank))
            times.append(Sample(labels, when))
    yield Metric("gpuhc_gpu_diag_status", f"The last diag at this level: {RANKS}.", statuses)
    yield Metric("gpuhc_gpu_diag_timestamp_seconds", "When the last diag at this level ended.", times, "s")


def _requalification(node: Node) -> Iterator[Metric]:
    when, result = node.store.database.do(results.last_requalification) or (None, None)
    ended = one_of("result", _RESULTS, result) if result else []
    yield Metric("gpuhc_requalification_result", "1 for how the last requalification ended.", ended)
    yield Metric("gpuhc_requalification_timestamp_seconds", "When the last requalification ended.", single(when), "s")


def _in_unit(speeds: load.Speeds, gpus: Labels, unit: str, factor: float) -> list[Sample]:
    parts: Labels = {**gpus, load.WHOLE_NODE: {}}
    return [
        Sample({**parts[part], "test": name}, value * factor)
        for name, metric in load.METRICS.items()
        for part, value in speeds.get(name, {}).items()
        if metric.unit == unit and part in parts
    ]


def _load_test(node: Node, gpus: Labels) -> Iterator[Metric]:
    when, speeds = node.store.database.do(results.last_speeds) or (None, {})
    arithmetic, bandwidth = _in_unit(speeds, gpus, "TFLOP/s", 1e12), _in_unit(speeds, gpus, "GB/s", 1e9)
    yield Metric("gpuhc_load_test_flops", "Arithmetic in the last load test that passed.", arithmetic, "{flop}/s")
    yield Metric("gpuhc_load_test_bytes_per_second", "Bandwidth in the last load test that passed.", bandwidth, "By/s")
    yield Metric("gpuhc_load_test_timestamp_seconds", "When the last load test that passed ended.", single(when), "s")


def metrics(node: Node, seen: LastCheck) -> Iterator[Metric]:
    gpus = {uuid: labels_of(gpu.reading.gpu) for gpu in seen.gpus if (uuid := gpu.reading.gpu.uuid)}
    yield from (*_diags(node, gpus), *_requalification(node), *_load_test(node, gpus))
