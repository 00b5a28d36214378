"""Put back the GPU settings that a repair loses: persistence mode, the power limit and the compute mode.

NVML cannot read locked clocks, so a site must set those again in `recovery.after_repair`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.readings import GpuReading, GpuSettings
from slurm_gpuhealth.node.health import nvml_timing
from slurm_gpuhealth.node.put_back import undo_notes
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources.nvml import NvmlProbe
from slurm_gpuhealth.sources.probe import driver_env

Saved = Mapping[str, Mapping[str, float]]  # by UUID, and then by the field of GpuSettings

# Each setting's name in messages, and its nvidia-smi flag. Persistence mode comes first, because without it the driver
# forgets the others.
_SETTINGS = {
    "persistence": ("persistence mode", "-pm"),
    "power_limit": ("power limit", "-pl"),
    "compute_mode": ("compute mode", "-c"),
}
_READ_TIME, _SET_TIME = 20, 60


class _Loss(NamedTuple):
    setting: str
    value: float  # the value before the repair
    gpus: list[Gpu]

    def __str__(self) -> str:
        return f"the {_SETTINGS[self.setting][0]} of {', '.join(gpu.label for gpu in self.gpus)}"


def read(node: Node, seconds: float = _READ_TIME) -> Sequence[GpuReading]:
    """Take a deep NVML reading. The deadline is `seconds`, plus extra time on a node with a slow driver."""
    deadline = Deadline.after(seconds + 2 * nvml_timing.usual(node))
    return NvmlProbe(node.config.paths.nvidia_lib, node.path("probe.lock"), deadline, "deep").result().gpus


def remember(node: Node, gpus: Sequence[GpuReading]) -> Saved:
    """Store the settings in this reading, and return the last known settings of every GPU.

    A hung or lost GPU does not answer before its repair, so a setting that is not reported keeps its earlier value.
    """
    before, present = node.recall(memos.GPU_SETTINGS), {gpu.uuid for gpu in node.store.inventory()}
    known = {uuid: values for uuid, values in before.items() if uuid in present}
    for gpu in gpus:
        if gpu.settings and (uuid := gpu.gpu.uuid):
            given = {name: value for name in _SETTINGS if (value := getattr(gpu.settings, name)) is not None}
            known[uuid] = {**known.get(uuid, {}), **given}
    if known != before:
        node.remember(memos.GPU_SETTINGS, known)
    return known


def _owed(node: Node) -> Saved:
    return undo_notes.read(node, memos.GPU_SETTINGS_OWED)


def owe(node: Node, settings: Saved) -> None:
    """Record the settings to restore, as a repair begins. Those still unrestored from an earlier repair are kept."""
    undo_notes.write(node, memos.GPU_SETTINGS_OWED, {**settings, **_owed(node)})


def give_up(node: Node) -> None:
    undo_notes.write(node, memos.GPU_SETTINGS_OWED, None)


def _has_fallen_back(setting: str, now: GpuSettings) -> bool:
    """Whether the setting is at its default.

    Any other value was chosen by someone since the repair, such as a boot script, and is left alone.
    """
    if setting == "power_limit":
        return now.power_limit is not None and now.default_power_limit in (None, now.power_limit)
    return bool(getattr(now, setting) == 0)


def _losses(owed: Saved, gpus: Sequence[GpuReading]) -> list[_Loss]:
    lost: dict[tuple[str, float], list[Gpu]] = {}
    for setting in _SETTINGS:
        for gpu in gpus:
            before, now = owed.get(gpu.gpu.uuid or "", {}).get(setting), gpu.settings
            if now and before is not None and before != getattr(now, setting) and _has_fallen_back(setting, now):
                lost.setdefault((setting, before), []).append(gpu.gpu)
    return [_Loss(setting, value, gpus) for (setting, value), gpus in lost.items()]


def _set(node: Node, loss: _Loss) -> None:
    paths, uuids = node.config.paths, ",".join(gpu.uuid or "" for gpu in loss.gpus)
    node.commit(Event("repair", f"setting {loss} back to {loss.value:g}"))
    with suppress(ProgramError):
        argv = [process.find_program("nvidia-smi", paths.nvidia_smi), "-i", uuids, _SETTINGS[loss.setting][1]]
        process.run([*argv, f"{loss.value:g}"], Deadline.after(_SET_TIME), driver_env(paths.nvidia_lib))


def put_back(node: Node, gpus: Sequence[GpuReading] | None = None) -> str | None:
    """Restore the settings that a repair lost. Return what went wrong, if anything; the next call tries again.

    `gpus` is a deep reading, if the caller has a fresh one.
    """
    if not (owed := _owed(node)):
        return None
    gpus = read(node) if gpus is None else gpus
    if losses := _losses(owed, gpus):
        for loss in losses:
            _set(node, loss)
        gpus = read(node)  # nvidia-smi exits 0 for a setting that it does not support
        losses = _losses(owed, gpus)
    answered = {gpu.gpu.uuid for gpu in gpus if gpu.settings}
    silent = [gpu for gpu in node.store.inventory() if gpu.uuid in owed and gpu.uuid not in answered]
    left = {gpu.uuid for gpu in (*silent, *(gpu for loss in losses for gpu in loss.gpus))}
    if gpus:
        undo_notes.write(node, memos.GPU_SETTINGS_OWED, {uuid: values for uuid, values in owed.items() if uuid in left})
    if losses:
        return f"the repair changed {losses[0]}, which was {losses[0].value:g}"
    return "the GPUs' settings could not be read after the repair" if silent or not gpus else None
