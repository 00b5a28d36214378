"""The config that the steps use. It keeps gpuhc away from the node's own state, and from Slurm, DCGM and syslog."""

from __future__ import annotations

import json
from pathlib import Path

from slurm_gpuhealth import files
from slurm_gpuhealth.config.settings import FILE_NAME, Config

_NOWHERE = "/nonexistent"


def write(folder: Path, site: Config, torch_python: str) -> str:
    """Each step has its own, with an empty state_dir. Only [paths] and [expect] are taken from the site's config."""
    settings: dict[str, object] = {
        "state_dir": str(folder / "state"),
        "dry_run": True,
        "boot_grace": "0s",
        "log.syslog": False,
        "dcgm.health": False,
        # A container that is given one GPU still sees all of the host's in sysfs.
        "expect.gpus": 1,
        "paths.torch_python": torch_python,
    }
    for section in ("paths", "expect"):
        given = getattr(site, section)._asdict()
        settings |= {f"{section}.{key}": value for key, value in given.items() if value not in (None, ())}
    settings |= {f"paths.{key}": _NOWHERE for key in ("slurm_bin", "dcgmi", "dcgm_bindings")}
    (folder / "state").mkdir(0o700)
    text = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
    files.replace(str(folder / FILE_NAME), text)
    return str(folder / FILE_NAME)
