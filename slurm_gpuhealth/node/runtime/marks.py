"""Facts of this boot that must hold when the store is full, locked or lost.

Each is the target of a symbolic link, which lives in the inode and so can be written on a full disk.
On ext4 that holds for up to 59 bytes, of which the boot id and a space take 37.
"""

from __future__ import annotations

import os
from contextlib import suppress

BARRED = "barred"  # an incident is open
CLEARED = "cleared"  # the log cursor when the last incident closed, so that its lines never come back
NVML_MISSED = "nvml-missed"  # when a probe missed its deadline, if none has ended since
XIDS_SEEN = "xids-seen"  # the XIDs that have been handled, which DCGM goes on showing
SLOW_DRIVER = "slow-driver"  # persistence mode is off, so NVML starts each GPU anew
UNCONFIRMED = "unconfirmed"  # prefix to a site check's name: it failed, with no time to run it again
DIAG_OWED = "diag-owed"  # an Epilog has left its diag to the next health check that finds the GPUs idle
NAME = "name"  # the node's name, as slurmd gave it to the last health check
REFUSED = "refused"  # the Prolog refused a job and could not store that
OTHERS_REASON = "others-reason"  # the node last had someone else's reason, and not one of Slurm's own
PAUSE = "pause"  # when the pause ends, by the clock and by the uptime
# These four belong to `incident.late_report`.
UNREPORTED = "unreported"  # slurmd may yet report a refusal; the job and the time, if its Epilog can settle that
REFUSED_ON = "refused-on"  # the nodes of the refused jobs that have several and cannot be requeued
ANSWERING = "answering"  # the uptime since which the controller has answered, and when it started
QUIET = "quiet"  # the uptime since which slurmd has had no cause to report again

# These say which XIDs have been dealt with. Their copies in /run last as long as the kernel log, whatever happens
# to state_dir.
_KEPT_TWICE = (CLEARED, XIDS_SEEN)
_RUN = "/run/gpuhc"


class Marks:
    def __init__(self, state_dir: str, boot_id: str, *, usable: bool, read_only: bool) -> None:
        """`usable` says whether state_dir can be trusted."""
        self._dirs = [state_dir] if usable else []
        self._run_dir = f"{_RUN}/{state_dir.strip('/').replace('/', '-')}"
        self._boot_id, self._read_only = boot_id[:36], read_only

    def _paths(self, name: str) -> list[str]:
        folders = [*self._dirs, self._run_dir] if name in _KEPT_TWICE else self._dirs
        return [f"{folder}/{name}" for folder in folders]

    def _read(self, path: str) -> tuple[bool, str | None]:
        """Return whether the mark is from this boot, and its value."""
        try:
            boot_id, _, value = os.readlink(path).partition(" ")
        except OSError:
            return False, None
        return boot_id == self._boot_id, value

    def copies(self, name: str) -> list[str]:
        """Return the value of each copy of the mark. The values differ if a copy could not be written."""
        return [value or "" for is_current, value in map(self._read, self._paths(name)) if is_current]

    def get(self, name: str) -> str | None:
        return next(iter(self.copies(name)), None)

    def of_any_boot(self, name: str) -> str | None:
        return next((value for _, value in map(self._read, self._paths(name))), None)

    def set(self, name: str, value: str = "") -> None:
        for path in () if self._read_only else self._paths(name):
            with suppress(OSError):
                if self._read(path) != (True, value):
                    if path.startswith(self._run_dir):
                        os.makedirs(self._run_dir, 0o700, exist_ok=True)
                    os.symlink(f"{self._boot_id} {value}", temporary := f"{path}.{os.getpid()}")
                    os.replace(temporary, path)

    def clear(self, name: str) -> None:
        for path in () if self._read_only else self._paths(name):
            with suppress(OSError):
                os.unlink(path)
