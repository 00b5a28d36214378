"""Bring back the services and the module that were taken away for a reset.

Run as a module, it is the guard that does so if the worker dies. Without slurmd, no health check would run to do it.
"""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from slurm_gpuhealth.errors import LockBusy
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.node.put_back import drm, services
from slurm_gpuhealth.node.runtime import memos, scope, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task

LOCK = "reset"  # the worker and the programs that it runs hold it while something is stopped
TIME = 900
_PAUSES = (2, 5, 10, 30, 60, 60, 120, 300, 600, 1800)  # between tries to start slurmd; about 50 minutes in all


def start_again(node: Node, deadline: Deadline, *, with_slurmd: bool = True) -> str | None:
    """Load the module and start the services again. Return what went wrong, if anything; the next call tries again."""
    left = [*drm.load_again(node, deadline), *services.start_again(node, deadline, with_slurmd=with_slurmd)]
    problem = f"{', '.join(left)} did not start again after the reset" if left else None
    if with_slurmd and left != node.recall(memos.UNSTARTED_SERVICES):
        node.commit(
            *([Event("alert", f"needs a person: {problem}")] if problem else []),
            memos=memos.UNSTARTED_SERVICES.entry(left),
        )
    return problem


def give_up(node: Node) -> None:
    """Forget the services and the module that are still to be restored. Called for an administrator's override.

    A unit that was removed would otherwise fail each later requalification.
    """
    services.forget(node)
    drm.forget(node)
    node.remember(memos.UNSTARTED_SERVICES, None)


def check_still_running(node: Node, *, keep_watching: bool = True) -> str | None:
    """Check that the restarted units have stayed up, and start any that have not.

    Return what went wrong, if anything.
    """
    if not (dead := services.died_since(node, keep_watching=keep_watching)):
        return None
    problem = f"{', '.join(dead)} did not stay up after the reset"
    node.commit(Event("alert", f"needs a person: {problem}"))
    start_guard(node)
    return problem


def start_guard(node: Node) -> None:
    """Start the guard task, which waits until LOCK is free and then restores whatever is still stopped."""
    node.start_task(tasks.RESTORE)


def _start_after_the_reset(node: Node) -> None:
    lock = Lock(None)
    with suppress(LockBusy):  # an nvidia-smi that is stuck in the driver never lets go
        lock = node.lock(LOCK, Deadline.after(node.config.recovery.reboot_timeout + 2 * TIME))
    with lock:
        start_again(node, Deadline.after(TIME))


def _guard(node: Node, unused: Lock, args: list[str]) -> int:
    scope.leave_slurmd(node, "restore")
    _start_after_the_reset(node)
    # The health check keeps trying the other units, but nothing else would try slurmd again.
    for pause in _PAUSES:
        if not any(map(services.is_slurmd, services.stopped(node))):
            break
        time.sleep(pause)
        _start_after_the_reset(node)
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.RESTORE, _guard))
