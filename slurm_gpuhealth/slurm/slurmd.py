"""The slurmd processes of this machine."""

from __future__ import annotations

import os
import re

from slurm_gpuhealth.files import read_text


def slurmd_pids() -> list[int]:
    """Only root's count, since any user can give a process that name."""
    named = (int(pid) for pid in os.listdir("/proc") if pid.isdecimal() and read_text(f"/proc/{pid}/comm") == "slurmd")
    return [pid for pid in named if "\nUid:\t0\t" in (read_text(f"/proc/{pid}/status") or "")]


def given_name(pid: int) -> str | None:
    """The node name that this slurmd got with -N."""
    found = re.search(r"\0-[bcDsvZ]*N\0?([^\0]+)", read_text(f"/proc/{pid}/cmdline") or "")
    return found[1] if found else None
