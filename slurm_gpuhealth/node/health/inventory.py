"""Which GPUs the node has and has had, and the counters that a vendor asks for once a GPU is gone."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from slurm_gpuhealth.errors import LockBusy
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.health import last_check, places
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy.swaps import changes, swap_event

Json = dict[str, Any]

MAX_REMOVED = 64  # GPUs that the node remembers after they have left it; the head node's archive keeps all


def _counts(reading: GpuReading) -> dict[str, int]:
    found = {
        **(reading.counters or {}),
        "uncorrected": reading.uncorrected,
        "sram_threshold_exceeded": reading.sram_exceeded,
        **({f"remap_{name}": value for name, value in reading.remap._asdict().items()} if reading.remap else {}),
        **({f"retired_{name}": value for name, value in reading.retired._asdict().items()} if reading.retired else {}),
    }
    return {name: int(value) for name, value in found.items() if value is not None}


def _last_counters(node: Node) -> Json:
    """Return the counters of each GPU that answered the last health check, by UUID."""
    last = last_check.read(node)
    counts = {gpu.reading.gpu.uuid: _counts(gpu.reading) for gpu in last.gpus}
    return {uuid: {"time": last.time, "counts": found} for uuid, found in counts.items() if uuid and found}


def counters_at(node: Node, faults: Sequence[Finding], readings: Sequence[GpuReading]) -> memos.Entries:
    """Return the memo that keeps the counters of these faults' GPUs. A reset sets some counters to 0.

    What `readings` lack, as for a GPU that is off the bus, comes from the last health check.
    """
    last, fresh = _last_counters(node), {reading.gpu.uuid: _counts(reading) for reading in readings}
    kept = dict(node.recall(memos.FAULT_COUNTERS))
    for uuid in {fault.gpu.uuid for fault in faults if fault.gpu and fault.gpu.uuid}:
        if fresh.get(uuid):
            kept[uuid] = {"time": time.time(), "counts": last.get(uuid, {}).get("counts", {}) | fresh[uuid]}
        elif uuid in last:
            kept[uuid] = last[uuid]
    return memos.FAULT_COUNTERS.entry(kept)


def described(node: Node) -> list[Json]:
    """Return what is known of each GPU in the inventory, as the archive keeps it."""
    versions, placed = node.recall(memos.VERSIONS), places.known(node)
    counters = {"counters": _last_counters(node), "counters_at_fault": node.recall(memos.FAULT_COUNTERS)}
    return [
        {
            "gpu": gpu.number,
            "name": gpu.name,
            "serial": gpu.serial,
            "uuid": gpu.uuid,
            "pci": gpu.pci,
            "vbios": versions.get("vbios", {}).get(gpu.uuid),
            "driver": versions.get("driver"),
            **({"place": placed[gpu.pci]._asdict()} if gpu.pci in placed else {}),
            **{key: by_uuid[gpu.uuid] for key, by_uuid in counters.items() if gpu.uuid and gpu.uuid in by_uuid},
        }
        for gpu in node.store.inventory()
    ]


def update(node: Node, gpus: Sequence[Gpu]) -> None:
    """Store a complete list of the GPUs, with an event for each that has come or gone."""
    # Without the lock, two hooks could both record one swap.
    with suppress(LockBusy), node.lock("inventory", Deadline.after(2)):
        swaps = list(changes(node.store.inventory(), gpus))
        entries = memos.INVENTORY.entry([gpu._asdict() for gpu in gpus])
        if swaps:
            present, successors = {gpu.uuid for gpu in gpus}, {old.uuid: new for old, new in swaps if old and new}
            removed = [gpu for gpu in node.recall(memos.REMOVED_GPUS) if gpu["uuid"] not in present]
            for gpu in (gpu for gpu in described(node) if gpu["uuid"] not in present):
                new = successors.get(gpu["uuid"])
                removed.append({**gpu, "removed": time.time(), "replaced_by": new and (new.serial or new.uuid)})
            entries |= memos.REMOVED_GPUS.entry(removed[-MAX_REMOVED:])
            counters = {uuid: kept for uuid, kept in node.recall(memos.FAULT_COUNTERS).items() if uuid in present}
            entries |= memos.FAULT_COUNTERS.entry(counters)
        node.commit(*(swap_event(old, new) for old, new in swaps), memos=entries)
