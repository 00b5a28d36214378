"""How a user's `gpuhc preflight` tells root that it has named this node.

The flag is the modification time of a FIFO that root has made. Write permission on it lets a user set that time to
the present, and nothing more: a FIFO stores no data, and nobody opens this one.
"""

from __future__ import annotations

import os
from contextlib import suppress

_FOLDER = "/run/gpuhc"


def _path(node: str) -> str:
    return f"{_FOLDER}/{node}.preflight"


def offer(node: str) -> None:
    """Create the flag, not raised, if it does not exist."""
    path = _path(node)
    with suppress(OSError):
        if not os.path.lexists(path):
            os.makedirs(_FOLDER, exist_ok=True)
            os.chmod(_FOLDER, 0o755)
            os.mkfifo(new := f"{path}.{os.getpid()}")
            os.utime(new, (0, 0))
            os.chmod(new, 0o622)
            os.replace(new, path)


def withdraw(node: str) -> None:
    with suppress(OSError):
        os.unlink(_path(node))


def raise_flag(node: str) -> bool:
    """Raise the flag, and return whether that worked. It fails on a node where the health check has not run."""
    try:
        os.utime(_path(node))
    except OSError:
        return False
    return True


def raised_at(node: str) -> float:
    """Return when the flag was last raised, or 0."""
    try:
        return os.lstat(_path(node)).st_mtime
    except OSError:
        return 0
