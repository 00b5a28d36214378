"""Read /proc. A process can end at any moment, so one that is gone or unreadable gives an empty answer."""

from __future__ import annotations

import os
from contextlib import suppress

_MAX_SIZE = 16 << 20


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def read(pid: int | str, name: str) -> str:
    with suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read(_MAX_SIZE)
    return ""


def open_files(pid: int) -> list[str]:
    """Return what the process's descriptors point to. The files are not opened, as that could hang on a driver."""
    targets = []
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return targets


def sockets(pid: int) -> set[str]:
    """Return the inodes of the process's sockets."""
    return {target.removeprefix("socket:[")[:-1] for target in open_files(pid) if target.startswith("socket:[")}
