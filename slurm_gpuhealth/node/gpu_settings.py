"""Put back the GPU settings that a repair loses: persistence mode, the power limit and the compute mode."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.readings import GpuReading, GpuSettings
from slurm_gpuhealth.node import nvml_timing
from slurm_gpuhealth.node.context import Node
from slurm_gpuhealth.sources.nvml import NvmlProbe
from slurm_gpuhealth.sources.probe import driver_env

# Both memos are by UUID. A hung or lost GPU does not answer before its repair, so the last reading is kept too.
_LAST_SEEN, _OWED = "gpu_settings", "gpu_settings_owed"
# In the order of GpuSettings. Persistence mode comes first, since without it the driver forgets the others.
_FLAGS = (("persistence mode", "-pm"), ("power limit", "-pl"), ("compute mode", "-c"))

Change = tuple[str, str, float]  # the setting's name, nvidia-smi's flag for it, and the value that it should have


def read(node: Node, seconds: float) -> Sequence[GpuReading]:
    """A slow driver gets more time than that."""
    deadline = Deadline.after(seconds + 2 * nvml_timing.usual(node))
    return NvmlProbe(node.config.paths.nvidia_lib, node.path("probe.lock"), deadline, "deep").result().gpus


def remember(node: Node, gpus: Sequence[GpuReading]) -> None:
    before, present = node.store.memo(_LAST_SEEN) or {}, {gpu.uuid for gpu in node.store.inventory()}
    seen = {uuid: values for uuid, values in before.items() if uuid in present}
    seen |= {gpu.gpu.uuid: list(gpu.settings) for gpu in gpus if gpu.settings and gpu.gpu.uuid}
    if seen != before:
        node.save(memos={_LAST_SEEN: seen})


def note_before_repair(node: Node, gpus: Sequence[GpuReading]) -> None:
    """What is still owed from an earlier repair stays as it is."""
    remember(node, gpus)
    node.save(memos={_OWED: {**(node.store.memo(_LAST_SEEN) or {}), **(node.store.memo(_OWED) or {})}})


def are_owed(node: Node) -> bool:
    return bool(node.store.memo(_OWED))


def give_up(node: Node) -> None:
    node.save(memos={_OWED: None})


def _changes(wanted: Sequence[float | None], now: GpuSettings) -> list[Change]:
    return [
        (name, flag, before)
        for (name, flag), before, after in zip(_FLAGS, wanted, now, strict=True)
        if before is not None and after is not None and before != after
    ]


def _apply(node: Node, uuids: Sequence[str], flag: str, value: float, deadline: Deadline) -> bool:
    paths = node.config.paths
    with suppress(ProgramError):
        argv = [process.find_program("nvidia-smi", paths.nvidia_smi), "-i", ",".join(uuids), flag, f"{value:g}"]
        return process.run(argv, deadline, driver_env(paths.nvidia_lib)).code == 0
    return False


def put_back(node: Node, gpus: Sequence[GpuReading], deadline: Deadline) -> str | None:
    """`gpus` is a deep reading. Return what could not be put back, which stays owed, as does a GPU that is silent."""
    if not (owed := node.store.memo(_OWED)):
        return None
    due: dict[Change, list[GpuReading]] = {}
    for gpu in gpus:
        if gpu.settings and gpu.gpu.uuid in owed:
            for change in _changes(owed[gpu.gpu.uuid], gpu.settings):
                due.setdefault(change, []).append(gpu)
    settled = {gpu.gpu.uuid for gpu in gpus if gpu.settings}
    events, problems = [], []
    for (name, flag, value), changed in sorted(due.items(), key=lambda item: _FLAGS.index(item[0][:2])):
        uuids, labels = [gpu.gpu.uuid or "" for gpu in changed], ", ".join(gpu.gpu.label for gpu in changed)
        if _apply(node, uuids, flag, value, deadline):
            events.append(Event("repair", f"set the {name} of {labels} back to {value:g}"))
        else:
            settled -= set(uuids)
            problems.append(f"the repair changed the {name} of {labels}, which was {value:g}")
    present = {gpu.uuid for gpu in node.store.inventory()}
    left = {uuid: values for uuid, values in owed.items() if uuid in present and uuid not in settled}
    if events or left != owed:
        node.save(*events, memos={_OWED: left})
    return problems[0] if problems else None
