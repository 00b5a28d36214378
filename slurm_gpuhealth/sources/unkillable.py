"""Find processes that have been killed, or have begun to exit, and are stuck in the kernel."""

from __future__ import annotations

import re
import signal
import time

from slurm_gpuhealth.sources import procfs

_EXITING = 0x4  # PF_EXITING
_SECOND_LOOK = 1


def _is_dying(pid: int) -> bool:
    """Whether the process is killed or exiting, and blocked. Its `cmdline` and `environ` could block the reader."""
    stat = procfs.read(pid, "stat").rpartition(")")[2].split()
    if len(stat) < 18 or (stat[0] == "Z" and stat[17] == "1"):  # a zombie with no threads left holds nothing
        return False
    if stat[0] not in "DZ":
        return False
    pending = re.findall(r"^S(?:ig|hd)Pnd:\t([0-9a-f]+)$", procfs.read(pid, "status"), re.MULTILINE)
    return bool(int(stat[6]) & _EXITING) or any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending[-2:])


def pids() -> list[int]:
    dying = list(filter(_is_dying, procfs.pids()))
    if dying:
        time.sleep(_SECOND_LOOK)
    return list(filter(_is_dying, dying))
