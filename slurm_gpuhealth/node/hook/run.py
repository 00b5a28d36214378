"""What the three hooks share."""

from __future__ import annotations

import os
from collections.abc import Sequence

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.node.health import passive
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.health.probes import Probes
from slurm_gpuhealth.node.hook import watcher_ok
from slurm_gpuhealth.node.runtime import memos, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources import host


class HookRun:
    def __init__(self, node: Node, deadline: Deadline, probes: Probes | None = None) -> None:
        self.node, self.deadline, self._probes = node, deadline, probes
        self.refuses = False  # kept here so that the job is still refused if the hook then crashes or times out

    @property
    def is_run_by_slurmd(self) -> bool:
        """Whether Slurm will see this Prolog or Epilog fail. One that someone runs by hand causes no drain."""
        # With a TaskProlog, every shell inside a job has this variable too, as "prolog_task".
        return os.environ.get("SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd")

    def observe(self, *extras: str, finds_hangs: bool = True) -> Observation:
        """Run the passive checks in at most three quarters of the time left, so that there is still time to drain."""
        deadline = self.deadline.within(self.deadline.remaining * 3 / 4)
        if self.node.paused:
            return Observation(())
        run = self.node.store.active_run()
        if run and run.step.is_repair:
            # An open NVML handle makes a reset fail, and a GPU in mid-repair looks lost.
            return passive.observe_log(self.node, deadline)
        booting, log_is_read = passive.is_booting(self.node), watcher_ok.is_fresh(self.node)
        seen = passive.observe(
            self.node,
            deadline,
            *extras,
            booting=booting,
            log_is_read=log_is_read,
            finds_hangs=finds_hangs,
            probes=self._probes,
        )
        if seen.nvml_cut_short and not having(Status.FAILURE, seen.findings):
            self._wait_for_nvml()
        return seen

    def _wait_for_nvml(self) -> None:
        """Start the NVML_WAIT task, which has the time to tell a slow driver from a hung one."""
        if not self.node.flagged and not host.inside_a_job():
            self.node.start_task(tasks.NVML_WAIT)

    def failures(self, seen: Observation) -> Sequence[Finding]:
        """Return the failures that make further checks needless. Those of a withheld GPU do not: jobs still come."""
        if self.may_withhold:
            from slurm_gpuhealth.node.isolation import hooks as isolation

            if isolation.is_in_service(self.node):
                seen = isolation.without_known_faults(self.node, seen)
        return having(Status.FAILURE, seen.findings)

    def with_site_checks(self, hook: str, seen: Observation) -> Observation:
        checks = [check for check in self.node.config.checks if hook in check.hooks]
        if not checks or self.node.paused or self.failures(seen):
            return seen
        from slurm_gpuhealth.node.health.periodic import site

        deadline = self.deadline.within(self.deadline.remaining * 3 / 4)
        return seen.plus(site(self.node, checks, deadline, passive.is_booting(self.node)))._replace(scope=hook)

    @property
    def may_withhold(self) -> bool:
        """Whether a GPU is or could be withheld. A healthy node's hooks do not import that code."""
        node = self.node
        return (
            node.flagged
            and not node.config.dry_run
            and bool(node.config.isolation.gpus or node.recall(memos.WITHHOLDING))
        )

    def may_diag(self, seen: Observation) -> bool:
        node = self.node
        if node.config.dry_run or node.store.incident() or having(Status.FAILURE, seen.findings):
            return False
        if host.inside_a_job():
            return False
        # With MIG on anywhere in the node, dcgmi refuses to run.
        return bool(seen.gpus) and all(gpu.gpu.uuid and not gpu.mig_enabled for gpu in seen.gpus)

    def diag(self, level: int, gpus: Sequence[Gpu], *, cuda: bool = False, gives_way: bool = False) -> Status:
        """Run a diag and return its status. With `gives_way`, a job that starts meanwhile stops the diag."""
        from slurm_gpuhealth.node.hook.diag import run_for_hook

        return run_for_hook(self.node, level, gpus, self.deadline, cuda=cuda, gives_way=gives_way)

    def start_worker(self) -> None:
        """Start the worker if a run is active, unless this process is in a job step.

        A process started from a step is denied the GPUs, and dies with the step.
        """
        if not self.node.config.dry_run and self.node.store.active_run() and not host.inside_a_job():
            self.node.start_task(tasks.WORKER, patience=self.deadline.within(0.05))
