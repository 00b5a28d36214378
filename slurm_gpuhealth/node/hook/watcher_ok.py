"""The file in which the watcher says that the node is healthy, so the Prolog's wrapper can admit a job without Python.

The first line holds the uptime at which the checks began, in hundredths of a second; the watcher's pid; and the boot
id. In a dry run the word "dry-run" follows, so that the wrapper finds no match with the boot id and ignores the file.
The next three lines hold the path of the boot id, the path of the watcher's config, and its name for the node.

The file counts for FRESH seconds. So a fault that only NVML shows can miss a job that starts within that time, and with
a `watch.interval` of that length or more the Prolog cannot rely on the file.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.node.jobs.running import NOTES
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources import host

_FILE = "verdict"
FRESH = 2  # seconds, as in node/install/wrappers/hook.sh


def _boot_and_mode(node: Node) -> str:
    return f"{node.boot_id} dry-run" if node.config.dry_run else node.boot_id


def is_fresh(node: Node) -> bool:
    with suppress(ValueError, OSError):
        first, _, config, name = (read_text(node.path(_FILE) or "") or "").split("\n")
        since, pid, boot_and_mode = first.split(maxsplit=2)
        os.kill(int(pid), 0)
        is_for_us = (name, boot_and_mode) == (node.name, _boot_and_mode(node)) and os.path.samefile(
            config, node.config.file or ""
        )
        return is_for_us and 0 <= host.uptime() - int(since) / 100 < FRESH
    return False


class WatcherOk:
    """Write and remove the file. Only the watcher uses this class."""

    def __init__(self, node: Node) -> None:
        self._node, self._path = node, node.path(_FILE) or ""
        config = node.config
        # A Prolog diag or site check needs Python for each job.
        self._allowed = not config.prolog.diag_level and not any("prolog" in check.hooks for check in config.checks)
        self._posted: float | None = 0
        self._rest = (
            f"{_boot_and_mode(node)}\n{config.paths.boot_id}\n{os.path.abspath(config.file or '')}\n{node.name}\n"
        )

    def __enter__(self) -> WatcherOk:
        self.withdraw()
        return self

    def __exit__(self, *exc: object) -> None:
        self.withdraw()

    def post(self, since: float) -> None:
        """Write the file. `since` is when the checks began, on the monotonic clock."""
        if not self._allowed or since == self._posted:
            return
        line = f"{int(100 * (host.uptime() - time.monotonic() + since)):<14} {os.getpid():<10} "
        with suppress(OSError):
            if not self._posted:
                os.makedirs(self._node.path(NOTES) or "", 0o700, exist_ok=True)
            fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            self._posted = since
            try:
                os.write(fd, os.fsencode(line + self._rest))  # overwrites the previous text, which has the same length
            finally:
                os.close(fd)

    def withdraw(self) -> None:
        if self._posted is not None:
            with suppress(OSError):
                os.unlink(self._path)
            self._posted = None
