"""How healthy GPUs of each model differ from the H100 that the simulator starts with."""

from __future__ import annotations

from slurm_gpuhealth.sim.hardware import Hardware

_NO_FABRIC = {"fabric": None}
_BEFORE_HOPPER = {**_NO_FABRIC, "margins": False}
_BEFORE_AMPERE = {**_BEFORE_HOPPER, "remapped": None, "retired": [3, 1], "sram_exceeded": None, "recovery_action": None}
_CARD: dict[str, object] = {**_NO_FABRIC, "nvlinks": []}

MODELS: dict[str, tuple[str, int, dict[str, object]]] = {
    "v100": ("Tesla V100-SXM2-32GB", 0x1DB5, {**_BEFORE_AMPERE, "nvlinks": [1] * 6}),
    "t4": ("Tesla T4", 0x1EB8, {**_BEFORE_AMPERE, **_CARD, "width": 8}),
    "a100": ("NVIDIA A100-SXM4-80GB", 0x20B2, {**_BEFORE_HOPPER, "nvlinks": [1] * 12}),
    "a100-pcie": ("NVIDIA A100 80GB PCIe", 0x20B5, {**_BEFORE_HOPPER, "nvlinks": [0] * 12}),
    "l4": ("NVIDIA L4", 0x27B8, {**_CARD, "width": 8}),
    "l40s": ("NVIDIA L40S", 0x26B9, _CARD),
    "h100": ("NVIDIA H100 80GB HBM3", 0x2330, {}),
    "h100-nvl": ("NVIDIA H100 NVL", 0x2321, {**_NO_FABRIC, "nvlinks": [1] * 12 + [0] * 6}),
    "b200": ("NVIDIA B200", 0x2901, {"nvlinks": [1] * 9 + [2] * 9}),  # idle links go to sleep
    "gb200": ("NVIDIA GB200", 0x2941, {}),
    "gh200": ("NVIDIA GH200 480GB", 0x2342, {**_NO_FABRIC, "width": 1}),
    "b300": ("NVIDIA B300 SXM6 AC", 0x3182, {}),
    "gb300": ("NVIDIA GB300", 0x31C2, {}),
}


def become(hardware: Hardware, model: str) -> None:
    name, device_id, differences = MODELS[model]
    for gpu in hardware.gpus:
        vars(gpu).update(differences, name=name, device_id=device_id)
