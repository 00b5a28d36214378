"""Run the command of `gpuhc maintain`, at most once, and store how it ended.

It is a task of its own, so that the command's exit status is not lost when the worker dies.
"""

from __future__ import annotations

import os
import pwd
import signal
import sys

from slurm_gpuhealth import process
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.runtime import changes, release_gpus, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.policy.maintenance import BOOT_DIGITS, Change, Progress
from slurm_gpuhealth.sources.probe import exclude_probes

# The output goes to a file, as a daemon that the command starts would die of a closed pipe.
_SHELL = 'umask 022; exec /bin/sh -c -- "$0" >"$1" 2>&1'
_DIAG_LOCK_WAIT = 10 * 60
_TIME_TO_STOP = 30
_OUTPUT_KEPT = 2000


def _run(change: Change, log: str) -> str:
    """Return what went wrong, or nothing. The command gets none of our locks, which its daemons would keep."""
    env = {**os.environ, "HOME": pwd.getpwuid(os.geteuid()).pw_dir}
    child = process.Child(["/bin/sh", "-c", _SHELL, change.command, log], env, detached=True)
    if not child.wait(Deadline.after(change.timeout)):
        child.signal(signal.SIGTERM)
        child.wait(Deadline.after(_TIME_TO_STOP))
        child.close()
        return f"its command was stopped after {change.timeout:g} s, the limit of --timeout"
    if not (code := child.close().code):
        return ""
    return f"its command exited with {code}" if code > 0 else f"its command was killed by signal {-code}"


def _end_of(log: str) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.path.getsize(log) - _OUTPUT_KEPT))
            return file.read(_OUTPUT_KEPT).decode(errors="replace").strip()
    except OSError:
        return ""


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    # `gpuhc resume` waits for the diag lock, so it cannot return a node on which the command still runs.
    with (
        node.lock("diag", Deadline.after(_DIAG_LOCK_WAIT)),
        release_gpus.for_repair(node),
        exclude_probes(node.path("probe.lock")),
    ):
        run = node.store.active_run()
        record = changes.of_run(node, run.id) if run else None
        if not record or not record.progress.is_waiting:
            return 0
        record = record._replace(progress=Progress.BEGUN, boot=node.boot_id[:BOOT_DIGITS])
        changes.store(node, record, Progress.BEGUN.value)
        log = node.path("maintain.log") or os.devnull
        if problem := _run(record.change, log):
            record = record._replace(progress=Progress.FAILED, problem=problem, output=_end_of(log))
        else:
            record = record._replace(progress=Progress.SUCCEEDED)
        changes.store(node, record, problem or Progress.SUCCEEDED.value)
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.MAINTAIN, _work))
