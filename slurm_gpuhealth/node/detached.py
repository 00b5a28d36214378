"""The other end of Node.detach: the start of a process that a hook has left running."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from slurm_gpuhealth.config.load import load
from slurm_gpuhealth.errors import LockBusy, StoreError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.context import Node
from slurm_gpuhealth.process import leave_quickly


def run_detached(role: str, work: Callable[[Node, Lock, list[str]], int], *, strict: bool) -> int:
    leave_quickly()
    file, name, fds, *args = sys.argv[1:]
    # An exception lets a running diag be stopped properly.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    node = Node(load(file or None, name), role, strict=strict)
    lock = Lock(None)
    lock.fds = tuple(int(fd) for fd in fds.split(",") if fd)
    try:
        return work(node, lock, args)
    except StoreError as error:
        node.log.write("error", f"{error}; the next health check tries again")
        return 3
    except Exception:
        node.log.crash()
        return 3


def run_in_turn(role: str, work: Callable[[Node], None], *, lifetime: int) -> int:
    """For Node.nudge. One runs and one may wait, which will find whatever is stored until its turn comes."""

    def take_turn(node: Node, next_in_line: Lock, args: list[str]) -> int:
        with suppress(LockBusy):
            if not next_in_line.fds:  # systemd started it, and passes on no lock
                next_in_line = node.lock(f"{role}-next", Deadline.after(2))
            with node.lock(role, Deadline.after(lifetime + 5)):
                next_in_line.close()
                signal.alarm(lifetime)
                work(node)
                return 0
        return 3

    return run_detached(role, take_turn, strict=False)
