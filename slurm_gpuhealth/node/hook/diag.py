"""Run a diag for a hook. It runs detached under the diag lock and acts on its own result, so the hook can exit."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, unknown, worst
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.node.health import diag, diag_timing
from slurm_gpuhealth.node.health.cuda import start_up
from slurm_gpuhealth.node.health.passive import Observation, is_booting
from slurm_gpuhealth.node.incident.drain import record_and_drain
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.runtime import marks, scope, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.policy import confirmation

_TIME_TO_RESPOND = 120


def run_for_hook(
    node: Node, level: int, gpus: Sequence[Gpu], deadline: Deadline, *, cuda: bool, gives_way: bool
) -> Status:
    """Start the diag and wait for it while the hook has time."""
    uuids = ",".join(gpu.uuid or "" for gpu in gpus)
    options = [name for name, wanted in (("cuda", cuda), ("gives-way", gives_way)) if wanted]
    if not (child := node.start_task(tasks.HOOK_DIAG, str(level), str(deadline.at), uuids, *options)):
        return _say(node, diag.ANOTHER_RUNNING)
    if not child.wait(deadline):
        return _say(node, unknown("diag", f"dcgmi diag -r {level} did not end before the hook's deadline"))
    code = child.close().code
    return next((status for status in Status if status.exit_code == code), Status.UNKNOWN)


def _say(node: Node, finding: Finding) -> Status:
    node.log.write("warning", f"unknown: {finding.headline}")
    return finding.status


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    level, hook_ends, uuids = int(args[0]), Deadline(float(args[1])), args[2].split(",")
    gpus = [gpu for gpu in node.store.inventory() if gpu.uuid in uuids]
    if len(gpus) != len(uuids):
        return _say(node, unknown("diag", "the store does not list the GPUs to test")).exit_code
    # Level 1 puts no load on a GPU. Anything higher must not run on into a job.
    deadline = diag.time_limit(node, level) if level == 1 else hook_ends
    yielded = False

    def give_way() -> bool:
        nonlocal yielded
        yielded = yielded or ("gives-way" in args[3:] and bool(running.listed(node)))
        return yielded

    scope.leave_slurmd(node, "diag")  # without its engine, dcgmi runs the tests itself
    began = time.monotonic()
    findings = diag.run_diag(node, lock, level, gpus, deadline, give_way).findings
    if level == 1:
        diag_timing.learn(node, time.monotonic() - began, finished=not yielded and not deadline.expired)
    if yielded:
        node.marks.set(marks.DIAG_OWED)
        findings = [finding for finding in findings if finding.status is not Status.UNKNOWN]
    elif "cuda" in args[3:]:
        findings += start_up(node, len(gpus))
    if is_booting(node):
        findings = list(map(confirmation.during_boot, findings))
    elif any(map(confirmation.needs_second_reading, findings)):
        findings = confirmation.confirmed(findings, diag.run_diag(node, lock, level, gpus, deadline, give_way).findings)
    record_and_drain(node, Observation(findings, scope="diag"), Deadline.after(_TIME_TO_RESPOND))
    return worst(finding.status for finding in findings).exit_code


if __name__ == "__main__":
    sys.exit(run_task(tasks.HOOK_DIAG, _work))
