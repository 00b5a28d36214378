"""What `gpuhc doctor` says that gap tests need of the site."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.policy import gaps
from slurm_gpuhealth.slurm import gap_jobs
from slurm_gpuhealth.slurm.client import Slurm

Settings = Mapping[str, str]
_CHECK = "sweep.mode"
_WAITS = "so a user's job may have to wait for a gap test"


def _minutes(limit: str) -> float:
    """Read a partition's MaxTime, which is UNLIMITED or [days-]hours:minutes:seconds."""
    if ":" not in limit:
        return float("inf")
    days, _, rest = limit.rpartition("-")
    hours, minutes, _ = rest.split(":")
    return (int(days or 0) * 24 + int(hours)) * 60 + int(minutes)


def _preemption(config: Config, settings: Settings, own: Settings, others: Mapping[str, Settings]) -> Iterator[Finding]:
    name, kind = config.sweep.partition, settings.get("preempttype", "")
    if kind == "preempt/qos":
        if not any(option.startswith("--qos=") for option in config.sweep.sbatch_options):
            fix = 'make a QOS with PreemptMode=cancel that all others preempt; add "--qos=NAME" to sweep.sbatch_options'
            yield advice(_CHECK, f"PreemptType is preempt/qos and the test has no QOS of its own, {_WAITS}", fix)
        return
    if kind != "preempt/partition_prio":
        fix = "set PreemptType=preempt/partition_prio and PreemptMode=CANCEL, and PreemptMode=OFF on other partitions"
        yield advice(_CHECK, f"Slurm preempts no job, {_WAITS}", fix)
        return
    if "CANCEL" not in own["PreemptMode"]:
        summary = f"partition {name} has PreemptMode={own['PreemptMode']}, {_WAITS}"
        yield advice(_CHECK, summary, "give it PreemptMode=CANCEL")
    if low := [other for other, its in others.items() if int(its["PriorityTier"]) <= int(own["PriorityTier"])]:
        summary = f"the PriorityTier of {', '.join(low)} is not above that of partition {name}, {_WAITS}"
        yield advice(_CHECK, summary, f"give {name} PriorityTier=0, and the others at least 1")
    if own["GraceTime"] != "0":
        yield advice(_CHECK, f"partition {name} has GraceTime={own['GraceTime']}, {_WAITS}", "give it GraceTime=0")


def judge(
    config: Config, settings: Settings, partitions: Mapping[str, Settings], of_the_node: Collection[str]
) -> Iterator[Finding]:
    name = config.sweep.partition
    if not config.recovery.auto:
        yield advice(_CHECK, "recovery.auto is false, so no gap test is submitted", "set recovery.auto = true")
    if name not in of_the_node or name not in partitions:
        line = f"PartitionName={name} Nodes=ALL Hidden=YES RootOnly=YES PriorityTier=0 PreemptMode=CANCEL"
        summary = f"this node is not in partition {name}, so no gap test can run on it"
        yield advice(_CHECK, summary, f"add to slurm.conf: {line}", Status.FAILURE)
        return
    own, needed = partitions[name], gaps.choices(config, 0)[-1].minutes
    for is_wrong, setting, right in (
        (own["State"] != "UP", "State", "UP"),
        (own["DisableRootJobs"] == "YES", "DisableRootJobs", "NO"),
        (_minutes(own["MaxTime"]) < needed, "MaxTime", f"{needed} or more"),
    ):
        if is_wrong:
            summary = f"partition {name} has {setting}={own[setting]}, so gap tests may never start"
            yield advice(_CHECK, summary, f"give it {setting}={right}", Status.FAILURE)
    if own["RootOnly"] != "YES":
        yield advice(_CHECK, f"users can submit jobs to partition {name}", "give it RootOnly=YES")
    others = {other: partitions[other] for other in of_the_node if other != name and other in partitions}
    yield from _preemption(config, settings, own, others)
    if settings.get("preemptexempttime", "").strip("0:") not in ("", "NONE", "INFINITE", "UNLIMITED"):
        yield advice(_CHECK, f"PreemptExemptTime is set, {_WAITS}", "set it on the users' QOS, and not in slurm.conf")
    if settings.get("schedulertype") != "sched/backfill":
        summary = "Slurm does not backfill, so no gap test starts while other jobs wait"
        yield advice(_CHECK, summary, "set SchedulerType=sched/backfill")


def findings(config: Config) -> Iterator[Finding]:
    if config.sweep.mode == "job":
        slurm = Slurm(config.paths)
        with suppress(SlurmError):  # doctor has reported that Slurm does not answer
            yield from judge(config, slurm.settings(), gap_jobs.partitions(slurm), slurm.node(config.node).partitions)
