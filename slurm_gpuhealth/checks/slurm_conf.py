"""Find settings in slurm.conf that would stop gpuhc from working, or undo its drains."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Mapping

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.nodes import FIRST_NO_ALLOCATE_ID

Settings = Mapping[str, str]

_HOOK_KEYS = {"prolog": "Prolog", "epilog": "Epilog", "healthcheck": "HealthCheckProgram"}
_TYPICAL_BOOT = 600
# The wrapper gives Python this long to start.
_START_UP = 8


def advice(check: str, summary: str, fix: str, status: Status = Status.WARNING) -> Finding:
    """Return a finding about a setting, with the fix in its `evidence`."""
    return Finding(check, status, summary, evidence=fix)


def _words(settings: Settings, key: str) -> set[str]:
    return set(settings.get(key.lower(), "").lower().split(","))


def _seconds(settings: Settings, key: str) -> int | None:
    """Return a setting in seconds, or None if it is unset or unlimited."""
    found = re.match(r"[0-9]+", settings.get(key.lower(), ""))
    return int(found[0]) if found and int(found[0]) not in (65534, 65535) else None


def _wiring(settings: Settings, directory: str, runs: Callable[[str, str], bool]) -> Iterator[Finding]:
    for hook, key in _HOOK_KEYS.items():
        values = list(filter(None, settings.get(key.lower(), "").split("\n")))
        if not any(runs(value, hook) for value in values):
            fix = f"set {key}={directory}/{hook}" + (f", and link {values[0]} into {hook}.d" if values else "")
            yield advice(
                key, f"is {' and '.join(values) or 'not set'}, so gpuhc's {hook} never runs", fix, Status.FAILURE
            )


def _health_check(settings: Settings) -> Iterator[Finding]:
    interval = _seconds(settings, "HealthCheckInterval")
    if not interval:
        yield advice("HealthCheckInterval", "is 0, so no health check runs", "set it to 60", Status.FAILURE)
    elif interval > 600:
        yield advice(
            "HealthCheckInterval", f"a fault on an idle node can go unnoticed for {interval} s", "set it to 60"
        )
    states = _words(settings, "HealthCheckNodeState") - {"cycle", ""}
    if states and states.isdisjoint({"any", "idle"}):
        summary = "the health check skips drained nodes, so gpuhc cannot keep them drained or test them after a reboot"
        yield advice("HealthCheckNodeState", summary, "set it to ANY,CYCLE", Status.FAILURE)
    elif states and "any" not in states and not states >= {"alloc", "mixed"}:
        yield advice(
            "HealthCheckNodeState",
            "the health check skips busy nodes, so it finds their faults only after the job",
            "set it to ANY,CYCLE",
        )


def _prolog(settings: Settings) -> Iterator[Finding]:
    flags = _words(settings, "PrologFlags")
    if "alloc" not in flags:
        yield advice("PrologFlags", "without Alloc, the Prolog runs only where a step starts", "add Alloc")
    if "runinjob" in flags:
        summary = "with RunInJob, the Prolog and Epilog see only the job's GPUs and cannot start a repair or a test"
        yield advice("PrologFlags", summary, "remove RunInJob")
    if "nohold_on_prolog_fail" not in _words(settings, "SchedulerParameters"):
        yield advice(
            "SchedulerParameters",
            "a batch job that the Prolog refuses is held, not run elsewhere",
            "add nohold_on_prolog_fail",
        )


def unguarded_prologs(scripts: Mapping[str, str], ours: str) -> Iterator[Finding]:
    """Judge the site's own Prologs in slurm.conf, given as the text of each by its path."""
    for path, text in scripts.items():
        if str(FIRST_NO_ALLOCATE_ID) not in text:
            summary = (
                f"{path} also runs whenever gpuhc reaches a node with srun, for a job that Slurm does not know;"
                " if it fails for that job, gpuhc's command fails on that node"
            )
            # Our own Prolog must still run, since it starts the worker.
            leave = f"exec {shlex.quote(ours)}" if ours in text else "exit 0"
            guard = f'[ "$SLURM_JOB_ID" -lt {FIRST_NO_ALLOCATE_ID} ] || {leave}'
            yield advice("Prolog", summary, f'set transport.kind = "ssh", or begin the script with: {guard}')


def _timeouts(settings: Settings, config: Config) -> Iterator[Finding]:
    for hook, deadline in (("prolog", config.prolog.deadline), ("epilog", config.epilog.deadline)):
        key = next((key for key in (f"{hook.title()}Timeout", "PrologEpilogTimeout") if _seconds(settings, key)), "")
        if (limit := _seconds(settings, key)) and limit <= max(deadline, _START_UP):
            summary = f"Slurm would kill a slow {hook} at {limit} s, before its deadline, and drain the node"
            yield advice(
                key, summary, f"raise it above {max(deadline, _START_UP):g}, or lower {hook}.deadline", Status.FAILURE
            )
    if (limit := _seconds(settings, "HealthCheckTimeout")) and limit <= config.healthcheck.deadline:
        summary = f"Slurm would kill a slow health check at {limit} s, before it can drain the node"
        yield advice("HealthCheckTimeout", summary, "raise it, or lower healthcheck.deadline")


def _reboots(settings: Settings, config: Config) -> Iterator[Finding]:
    if Remedy.REBOOT not in config.recovery.repairs:
        return
    if not settings.get("rebootprogram"):
        summary = "is not set, though recovery.repairs allows a reboot"
        yield advice("RebootProgram", summary, "set it, as in RebootProgram=/sbin/reboot", Status.FAILURE)
    if (limit := _seconds(settings, "ResumeTimeout") or 0) < _TYPICAL_BOOT:
        summary = f"a reboot that takes over {limit} s times out, and Slurm 22.05 then drops the drain"
        yield advice("ResumeTimeout", summary, "set it above the real boot time")


def _power_saving(settings: Settings) -> Iterator[Finding]:
    if not settings.get("suspendprogram"):  # SuspendTime can also be set by partition
        return
    if "drain" not in _words(settings, "SuspendExcStates"):
        fix = "add DRAIN to it (Slurm 23.02 and later), or list the GPU nodes in SuspendExcNodes"
        yield advice("SuspendExcStates", "power saving can suspend a drained node under repair", fix)
    if "idle_on_node_suspend" in _words(settings, "SlurmctldParameters"):
        summary = "idle_on_node_suspend clears the drain of a node that is suspended"
        yield advice("SlurmctldParameters", summary, "remove it, or keep drained nodes from being suspended")


def judge(settings: Settings, config: Config, directory: str, runs: Callable[[str, str], bool]) -> Iterator[Finding]:
    """Yield the problems in slurm.conf. `runs(value, hook)` says whether that value in slurm.conf runs our hook."""
    yield from _wiring(settings, directory, runs)
    yield from _health_check(settings)
    yield from _prolog(settings)
    yield from _timeouts(settings, config)
    yield from _reboots(settings, config)
    yield from _power_saving(settings)
