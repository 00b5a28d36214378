"""Run the passive checks and act on them as a hook would, when the watcher has seen the GPUs or the ports change."""

from __future__ import annotations

import sys

from slurm_gpuhealth.checks import nvml
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.node.health.passive import is_booting
from slurm_gpuhealth.node.hook.run import HookRun
from slurm_gpuhealth.node.incident.drain import record_and_drain
from slurm_gpuhealth.node.runtime import tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task


def _work(node: Node, lock: Lock, args: list[str]) -> int:
    hook = HookRun(node, Deadline.after(node.config.healthcheck.deadline))
    seen = hook.observe()
    # A hook would load a missing driver, but the watcher's systemd unit forbids that, so leave it to the hooks.
    seen = seen._replace(findings=[f for f in seen.findings if not nvml.is_not_loaded(f)])
    state = record_and_drain(node, seen, hook.deadline, only_news=True)
    undrained = state is None and having(Status.FAILURE, seen.findings) and not node.config.dry_run
    may_be_excused = is_booting(node) and having(Status.WARNING, seen.findings)
    return 1 if undrained or may_be_excused else 0  # 1: look again


if __name__ == "__main__":
    sys.exit(run_task(tasks.WATCHER_LOOK, _work))
