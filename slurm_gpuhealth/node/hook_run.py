"""What the three hooks share."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from slurm_gpuhealth.errors import LockBusy, ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.node import passive, verdict
from slurm_gpuhealth.node.context import Node
from slurm_gpuhealth.node.passive import Observation
from slurm_gpuhealth.sources import host


class HookRun:
    def __init__(self, node: Node, deadline: Deadline) -> None:
        self.node, self.deadline = node, deadline
        self.refuses = False  # kept here so that a refusal outlives whatever goes wrong after it

    def observe(self, *extras: str, finds_hangs: bool = True) -> Observation:
        """Take three quarters of the time at most, so that a drain still fits in."""
        deadline = self.deadline.within(self.deadline.remaining * 3 / 4)
        if self.node.paused:
            return Observation(())
        run = self.node.store.active_run()
        if run and run.step.is_repair:
            # An open NVML handle makes a reset fail, and a GPU in mid-repair looks lost.
            return passive.observe_log(self.node, deadline)
        booting, log_is_read = passive.is_booting(self.node), verdict.is_fresh(self.node)
        seen = passive.observe(
            self.node, deadline, *extras, booting=booting, log_is_read=log_is_read, finds_hangs=finds_hangs
        )
        if seen.nvml_cut_short and not having(Status.FAILURE, seen.findings):
            self._wait_for_nvml()
        return seen

    def _wait_for_nvml(self) -> None:
        """Leave it to a process with more time to tell a slow driver from a hung one."""
        if not self.node.flagged and not host.inside_a_job():
            with suppress(LockBusy, ProgramError), self.node.lock("nvml-wait") as lock:
                self.node.detach("node.nvml_wait", lock)

    def with_site_checks(self, hook: str, seen: Observation) -> Observation:
        checks = [check for check in self.node.config.checks if hook in check.hooks]
        if not checks or self.node.paused or having(Status.FAILURE, seen.findings):
            return seen
        from slurm_gpuhealth.node.surroundings import site

        deadline = self.deadline.within(self.deadline.remaining * 3 / 4)
        return seen.plus(site(self.node, checks, deadline, passive.is_booting(self.node)))._replace(scope=hook)

    def may_diag(self, seen: Observation) -> bool:
        node = self.node
        if node.config.dry_run or node.store.incident() or having(Status.FAILURE, seen.findings):
            return False
        if host.inside_a_job():
            return False
        # With MIG on anywhere in the node, dcgmi refuses to run.
        return bool(seen.gpus) and all(gpu.gpu.uuid and not gpu.mig_enabled for gpu in seen.gpus)

    def diag(self, level: int, gpus: Sequence[Gpu], *, cuda: bool = False, gives_way: bool = False) -> Status:
        """With `gives_way`, a job that starts meanwhile stops the diag."""
        from slurm_gpuhealth.node.hook_diag import run_for_hook

        return run_for_hook(self.node, level, gpus, self.deadline, cuda=cuda, gives_way=gives_way)

    def start_worker(self) -> None:
        """Not from a job step: a process that one starts is denied the GPUs, and dies with the step."""
        if self.node.config.dry_run or not self.node.store.active_run() or host.inside_a_job():
            return
        try:
            with self.node.lock("worker", self.deadline.within(0.05)) as lock:
                self.node.detach("node.worker", lock)
        except LockBusy:
            pass  # it is running
