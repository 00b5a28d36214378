"""Load and store the baselines that a node's readings are compared with."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from slurm_gpuhealth.checks import gpu_kinds, infiniband, links
from slurm_gpuhealth.config.settings import Expect
from slurm_gpuhealth.model.baselines import Baselines
from slurm_gpuhealth.model.readings import GpuReading, Port
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import reasons

# Counters are compared with a reading of up to this age, so that a slow flap adds up.
_WINDOW = 15 * 60
_WORDS = {"nvlinks": "NVLinks", "pcie_width": "PCIe width", "pcie_widest": "PCIe width", "ib_rate": "Gb/s"}


def load(node: Node, *, counters: bool) -> Baselines:
    boot_id, taken, values = node.recall(memos.COUNTERS) if counters else ("", 0, {})
    learned = node.recall(memos.LEARNED)
    if node.flagged and (incident := node.store.incident()):
        named = reasons.expected_of_ports(incident)
        learned = {**learned, **{key: max(value, learned.get(key, 0)) for key, value in named.items()}}
    return Baselines(learned, values, time.monotonic() - taken) if boot_id == node.boot_id else Baselines(learned, {})


def learned_from(
    known: Mapping[str, float], gpus: Sequence[GpuReading], ports: Sequence[Port], expect: Expect | None = None
) -> dict[str, float]:
    found: dict[str, float | None] = {}
    for gpu in gpus:
        found[f"{gpu.gpu.pci} nvlinks"] = links.active_nvlinks(gpu)
        found[links.width_key(gpu)] = links.pcie_width(gpu)
    known = infiniband.learn(ports, expect or Expect(), known)
    learned = {**{key: value for key, value in found.items() if value is not None}, **known}
    for gpu in gpus:
        if gpu.pcie and gpu_kinds.may_idle_at_x8(gpu):  # the first reading may have been of an idle link
            learned[links.width_key(gpu)] = max(learned[links.width_key(gpu)], gpu.pcie.width)
    return learned


def learn(node: Node, past: Baselines, gpus: Sequence[GpuReading], ports: Sequence[Port]) -> None:
    """Add a healthy reading's links and ports to the baselines.

    Known values are kept. A port that is cabled later is not added, so it can be unplugged again without a fault.
    """
    if (learned := learned_from(past.learned, gpus, ports, node.config.expect)) != past.learned:
        node.remember(memos.LEARNED, learned)


def relearn(node: Node, gpus: Sequence[GpuReading], ports: Sequence[Port]) -> list[str]:
    """Forget what was learned, and expect what the node has now. Return what has changed."""
    of_ports = infiniband.learn(ports, node.config.expect, {}, as_meant=True)
    before, after = node.recall(memos.LEARNED), learned_from({}, gpus, ()) | of_ports
    node.remember(memos.LEARNED, after)
    labels = {gpu.pci: gpu.label for gpu in node.store.inventory()}
    unread = [label for pci, label in labels.items() if all(gpu.gpu.pci != pci for gpu in gpus)]
    changes = []
    for key in sorted({*before, *after}):
        part, _, name = key.rpartition(" ")
        if name == "ib_rate" and (key in before) != (key in after):
            changes.append(f"port {part} is {'now' if key in after else 'no longer'} expected")
        elif key in before and key in after and before[key] != after[key]:
            changes.append(f"{labels.get(part, part)} {_WORDS.get(name, name)} {before[key]:g} -> {after[key]:g}")
    if unread:  # a job step may be denied the GPUs
        changes.append(f"the links of {', '.join(unread)} will be learned again at the next health check")
    return changes


def learn_one(node: Node, key: str) -> None:
    """Record in the baselines that a test has shown `key` to work."""
    if key not in (learned := node.recall(memos.LEARNED)):
        node.remember(memos.LEARNED, {**learned, key: 1})


def keep_counters(node: Node, past: Baselines, gpus: Sequence[GpuReading], ports: Sequence[Port]) -> None:
    if past.counters and past.seconds < _WINDOW:
        return
    parts = [(port.name, port.counters or {}) for port in ports]
    for gpu in gpus:
        pages = {"double_bit_pages": gpu.retired.double_bit} if gpu.retired else {}
        parts.append((gpu.gpu.uuid or "", {**(gpu.counters or {}), **pages}))
    if values := {f"{part} {name}": count for part, counters in parts for name, count in counters.items()}:
        node.remember(memos.COUNTERS, (node.boot_id, time.monotonic(), values))
