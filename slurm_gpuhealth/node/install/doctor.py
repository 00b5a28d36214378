"""`gpuhc doctor`: what in this node's set-up would stop gpuhc from working."""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_gpuhealth import files, process
from slurm_gpuhealth.checks import diag, slurm_conf
from slurm_gpuhealth.checks.catalog import table
from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.config.settings import DEFAULT_DIR, Config
from slurm_gpuhealth.errors import ProgramError, SlurmError, UsageError
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.node import check
from slurm_gpuhealth.node.gaps import doctor as doctor_gaps
from slurm_gpuhealth.node.install import doctor_cloud, setup
from slurm_gpuhealth.node.isolation import needs
from slurm_gpuhealth.node.runtime import processes
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.spares import doctor as doctor_spares
from slurm_gpuhealth.node.worker import gpu_reset
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.sources import host
from slurm_gpuhealth.sources.holders import DRM, drm_module

READ_HOOK_ERROR = "read the whole error in the file hook-error, in the node's state_dir"

# The fix for a check that cannot run, or that warns of a setting, keyed by a phrase in the finding's summary.
_FIXES = {
    **diag.FIXES,
    "dcgmi is ": "install DCGM, or set paths.dcgmi; no node can be requalified without it",
    "persistence mode": (
        "run nvidia-persistenced without --no-persistence-mode, which Ubuntu's unit has;"
        " with the mode off, each hook takes seconds and ECC counts are lost"
    ),
    "kmsg": "run as root, on the host and not in a container",
    "in the last hour": READ_HOOK_ERROR,
}


def _is_current(path: str, directory: str) -> bool:
    def unbound(text: str) -> str:
        return re.sub(r"^(python|config)=.*", "", text.strip(), flags=re.MULTILINE)

    return unbound(files.read_text(path) or "") == unbound(setup.scripts(directory)[path])


def _hooks(config: Config, directory: str) -> Iterator[Finding]:
    pythons, outdated = set(), []
    run_setup = f"run gpuhc setup --dir {shlex.quote(directory)}"
    for hook in setup.HOOKS:
        path = os.path.join(directory, hook)
        bound = re.search(r"^python=(.+)$", files.read_text(path) or "", re.MULTILINE)
        if not bound or not os.access(path, os.X_OK):
            summary = f"{path} is missing, is not executable, or was not written by gpuhc setup"
            yield advice("hooks", summary, run_setup, Status.FAILURE)
        else:
            pythons.add(shlex.split(bound[1])[0])
            outdated += [] if _is_current(path, directory) else [hook]
    if outdated:
        summary = (
            f"the hook scripts are out of date ({', '.join(outdated)}),"
            " so the scripts in prolog.d may also run when gpuhc contacts the node with srun"
        )
        yield advice("hooks", summary, run_setup)
    for python in pythons:
        try:
            setup.check_interpreter(python)
        except (UsageError, ProgramError) as error:
            yield advice("hooks", f"the hooks check nothing: {error}", "run gpuhc setup again", Status.FAILURE)
    if config.dry_run:
        fix = "read gpuhc history --dry-run --summary, and set dry_run = false if you agree with it"
        yield advice("dry_run", "is on, so nothing is drained", fix)


def _permissions(config: Config, directory: str) -> Iterator[Finding]:
    chained = glob.glob(f"{glob.escape(directory)}/*.d") + glob.glob(f"{glob.escape(directory)}/*.d/*")
    hooks = [os.path.join(directory, hook) for hook in setup.HOOKS]
    code = [sys.prefix, str(Path(__file__).parents[2]), *(site.command[0] for site in config.checks)]
    if config.slurm.client == "pyslurm" and config.paths.pyslurm:
        code += [config.paths.pyslurm, os.path.join(config.paths.pyslurm, "pyslurm")]
    for path in filter(os.path.exists, (directory, *hooks, *chained, *code, config.state_dir)):
        if why := files.why_untrusted(os.stat(path)):
            problem, _, fix = why.partition("; ")
            yield advice("permissions", f"gpuhc uses {path} as root, but {problem}", fix, Status.FAILURE)


def _other_prologs(values: str, directory: str) -> Iterator[Finding]:
    """Name the Prologs that Slurm runs besides ours, and that would also run for gpuhc's own srun steps."""
    ours = os.path.join(directory, "prolog")
    paths = [path for value in values.split("\n") for path in sorted(glob.glob(value))]
    others = {path: files.read_text(path) or "" for path in paths if os.path.realpath(path) != os.path.realpath(ours)}
    if len(others) < len(paths) or any(ours in text for text in others.values()):  # or else ours never runs
        yield from slurm_conf.unguarded_prologs(others, ours)


def _slurm(config: Config, directory: str) -> Iterator[Finding]:
    def runs(value: str, hook: str) -> bool:
        ours = os.path.join(directory, hook)
        matches = [value] if hook == "healthcheck" else glob.glob(value)  # only the other two take a pattern
        # A site's own script may call ours.
        return any(os.path.realpath(p) == os.path.realpath(ours) or ours in (files.read_text(p) or "") for p in matches)

    fallbacks: list[str] = []
    slurm = Slurm.for_command(config, report=fallbacks.append)
    try:
        settings = slurm.settings()
        yield from slurm_conf.judge(settings, config, directory, runs)
        if config.transport.kind == "srun":
            yield from _other_prologs(settings.get("prolog", ""), directory)
        slurm.node(config.node)
    except SlurmError as error:
        yield advice("slurm", str(error), "run this on a compute node, and check paths.slurm_conf", Status.UNKNOWN)
    for line in fallbacks:
        yield advice("pyslurm", line, 'build pyslurm against this Slurm, or set slurm.client = "cli"')


def _reset(node: Node) -> Iterator[Finding]:
    try:
        holders = gpu_reset.present_holders(node)
    except ProgramError as error:
        yield advice("reset", str(error), "check that systemctl status works on this node", Status.UNKNOWN)
        return
    released = [str(holder) for holder, is_stopped in holders.items() if is_stopped]
    for holder in (holder for holder, is_stopped in holders.items() if not is_stopped):
        if holder.is_slurm:
            fix = "run slurmd under systemd, or stop and start it in recovery.before_repair and recovery.after_repair"
        else:
            fix = f"stop that process, or add {holder.unit or 'its systemd unit'} to recovery.stop_services"
        yield advice("reset", f"{holder} holds the GPUs open, so a reset would fail", fix)
    if (module := drm_module(node.config.paths.sysfs)) and module.users:
        fix = "add the service that uses it, such as a display manager, to recovery.stop_services, or do not load it"
        yield advice("reset", f"the {DRM} module is in use, so a reset would fail", fix)
    elif module:
        released.append(f"the {DRM} module")
    if released:
        summary = f"the GPUs are held by {', '.join(released)}"
        fix = "none is needed: gpuhc stops them before a reset, and starts them again afterwards"
        yield advice("reset", summary, fix, Status.OK)


def of_the_set_up(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Pick the checks that could not run or that warn of a setting, and give each its fix."""
    for finding in findings:
        fix = next((fix for word, fix in _FIXES.items() if word in finding.summary), "")
        if finding.status is Status.UNKNOWN or (fix and finding.status is Status.WARNING):
            summary, _, own_fix = finding.summary.partition("; ")
            status = Status.FAILURE if finding.status is Status.UNKNOWN else Status.WARNING
            yield advice(finding.check, summary, fix or own_fix or "run gpuhc check on the node for details", status)


def _tools(config: Config) -> Iterator[Finding]:
    """Check that the drivers and tools work. This runs a level 1 diag, the only sure test that DCGM has its plugins."""
    checked = check.check(config, 0 if config.expect.gpus == 0 else 1, ())
    yield from of_the_set_up(checked.findings)
    if config.expect.gpus is None and checked.gpus:
        summary = "is not set, so a GPU that is missing from the start goes unnoticed"
        yield advice("expect.gpus", summary, f"set it to {len(checked.gpus)}, if that is right")
    if Remedy.RESET in config.recovery.repairs and checked.gpus:
        try:
            process.find_program("nvidia-smi", config.paths.nvidia_smi)
        except ProgramError as error:
            yield advice("nvidia-smi", f"{error}, so no GPU can be reset", "set paths.nvidia_smi")
        yield from _reset(Node(config, "doctor", read_only=True))


def _amd(config: Config) -> Iterator[Finding]:
    if host.has_amd_gpus(config.paths.sysfs):
        summary = (
            "AMD GPUs are not checked or tested, except that an uncorrectable error in the kernel log holds the node"
        )
        yield advice("amdgpu", summary, "set expect.gpus = 0, and add AMD's own tools as site checks")


def _ignored_errors(config: Config) -> Iterator[Finding]:
    for error_id in config.dcgm.ignore_errors:
        if (row := table("dcgm").get(error_id)) and row[0] == "fault":
            summary = f"{error_id} means bad hardware ({row[2]}), so a GPU that has it can pass"
            yield advice("dcgm.ignore_errors", summary, "remove it from the list, unless you know that DCGM is wrong")


def _watcher(config: Config) -> Iterator[Finding]:
    watchers = [found.node for found in processes.detached(config.file) if found.name == "watch"]
    if watchers and config.node not in watchers:
        summary = f"the watcher uses the node name {watchers[0]}, not {config.node}, so the hooks ignore it"
        yield advice("watcher", summary, "correct or remove SLURMD_NODENAME in gpuhc-watch.service, and restart it")


def examine(config: Config, *, with_gpus: bool = True) -> list[Finding]:
    directory = os.path.dirname(config.file) if config.file else DEFAULT_DIR
    found = [*_hooks(config, directory), *_permissions(config, directory), *_slurm(config, directory)]
    found += _tools(config) if with_gpus else []
    found += [*_watcher(config), *_ignored_errors(config), *_amd(config), *doctor_cloud.findings(config)]
    found += doctor_spares.findings(config)
    found += needs.findings(Node(config, "doctor", read_only=True))
    found += doctor_gaps.findings(config)
    return list({(finding.summary, finding.evidence): finding for finding in found}.values())
