"""Facts of this boot that must hold when the store is full, locked or lost.

Each is the target of a symbolic link, which lives in the inode and so can be written on a full disk.
"""

from __future__ import annotations

import os
from contextlib import suppress

BARRED = "barred"  # an incident is open
CLEARED = "cleared"  # the log cursor when the last incident closed, so that its lines never come back
NVML_MISSED = "nvml-missed"  # when a probe missed its deadline, if none has ended since
XIDS_SEEN = "xids-seen"  # those that have been handled, which DCGM goes on showing
SLOW_DRIVER = "slow-driver"  # persistence mode is off, so NVML starts each GPU anew
UNCONFIRMED = "unconfirmed"  # and a site check's name: it failed, and there was no time to run it again
DIAG_OWED = "diag-owed"  # an Epilog has left its diag to the next health check that finds the GPUs idle
NAME = "name"  # of the node, as slurmd gave it to the last health check
REFUSED = "refused"  # the Prolog refused a job and could not store that


class Marks:
    def __init__(self, directory: str | None, boot_id: str, *, read_only: bool) -> None:
        self._dir, self._prefix, self._read_only = directory, f"{boot_id[:36]} ", read_only

    def get(self, name: str) -> str | None:
        with suppress(OSError):
            if self._dir and (text := os.readlink(f"{self._dir}/{name}")).startswith(self._prefix):
                return text.removeprefix(self._prefix)
        return None

    def set(self, name: str, value: str = "") -> None:
        with suppress(OSError):
            if self._dir and not self._read_only and self.get(name) != value:
                temporary = f"{self._dir}/{name}.{os.getpid()}"
                os.symlink(self._prefix + value, temporary)
                os.replace(temporary, f"{self._dir}/{name}")

    def clear(self, name: str) -> None:
        with suppress(OSError):
            if self._dir and not self._read_only:
                os.unlink(f"{self._dir}/{name}")
