"""Try DCGM: its command, both ways to its health watches, and a level 1 diag. No watch is ever set."""

from __future__ import annotations

import tempfile

from slurm_gpuhealth.checks import diag as diag_check
from slurm_gpuhealth.checks.diag import FIXES
from slurm_gpuhealth.errors import LockBusy, ProgramError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.model.readings import HealthReport
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.selftest.trial import Result, Trial, Verdict, absent, failed, said, skipped, worked
from slurm_gpuhealth.sources import dcgm_health
from slurm_gpuhealth.sources.dcgmi_recording import Recorder
from slurm_gpuhealth.sources.diag_report import ENGINE_DOWN, parse_discovery, parse_version

_RESTART = "start or restart nv-hostengine (the service nvidia-dcgm)"
_OFF = skipped("dcgm.health is false", needed=False)


def _recorder(trial: Trial, source: str) -> Recorder:
    return Recorder(trial.config.paths, Lock(None), "/", trial.readings.setdefault(source, []))


def dcgmi(trial: Trial, deadline: Deadline) -> Result:
    recorder = _recorder(trial, "dcgmi")
    try:
        told = recorder.run(["-v"], deadline)
        listed = told if told.code is None else recorder.run(["discovery", "-l"], deadline)
    except ProgramError as error:
        return absent(str(error), "install DCGM, or set paths.dcgmi; no node can be requalified without it")
    if listed.code is None:
        return failed("dcgmi did not answer in time", _RESTART)
    if not (version := ".".join(map(str, parse_version(told.out)))):
        return failed(f"dcgmi -v gave no version: {one_line(told.err or told.out)}", "install DCGM 3 or 4 again")
    if listed.code == ENGINE_DOWN:
        return worked(f"version {version}; nv-hostengine is not running, so a diag starts an engine of its own")
    if listed.code:
        return failed(f"dcgmi discovery failed: {one_line(listed.out or listed.err)}", _RESTART)
    ids = parse_discovery(listed.out)
    if missing := [gpu.gpu.label for gpu in trial.gpus if gpu.gpu.uuid not in ids]:
        return failed(f"DCGM does not list {', '.join(missing)}", _RESTART)
    return worked(f"version {version}, {len(ids)} GPUs")


def _health(report: HealthReport | None) -> Result:
    if report is None:
        return worked("the engine answers; it has no report until a health check turns its watches on")
    if report.problem:
        return failed(report.problem.partition("; ")[0], f"{_RESTART}, or set dcgm.health = false")
    return worked(f"{len(report.incidents)} incidents")


def pydcgm(trial: Trial, deadline: Deadline) -> Result:
    if not trial.config.dcgm.health:
        return _OFF
    answers = dcgm_health.ask_bindings(trial.config.paths, trial.node.path("dcgm.lock"), deadline, set())
    if answers is None:
        return absent("DCGM's Python bindings are missing or not root's, so gpuhc uses dcgmi", needed=False)
    trial.readings["pydcgm"] = said(answers)
    if not dcgm_health.bindings_worked(answers):
        return failed(answers.problem, "none is needed if dcgm_health works")._replace(status=Status.WARNING)
    return _health(dcgm_health.from_bindings(answers))


def health(trial: Trial, deadline: Deadline) -> Result:
    if not trial.config.dcgm.health:
        return _OFF
    if trial.has("dcgmi", Verdict.ABSENT):
        return skipped("it needs dcgmi", "fix the dcgmi source first")
    recorder = _recorder(trial, "dcgm_health")
    return _health(dcgm_health.from_dcgmi(lambda args: recorder.run(args, deadline), set()))


def diag(trial: Trial, deadline: Deadline) -> Result:
    """Try a level 1 diag, which reads the driver's state and runs no CUDA work. A job or a pause stops it."""
    node = trial.node

    def give_up() -> bool:
        return node.paused or bool(running.listed(node))

    try:
        # nvvs must be able to write to its working directory.
        with node.lock("diag") as lock, tempfile.TemporaryDirectory(prefix="gpuhc-", ignore_cleanup_errors=True) as cwd:
            recorder = Recorder(trial.config.paths, lock, cwd, trial.readings.setdefault("dcgm_diag", []))
            reports = recorder.diag(1, [gpu.gpu for gpu in trial.gpus], deadline, give_up, trial.config.dcgm.parameters)
    except LockBusy:
        return skipped("another diag is running on this node", "run it again afterwards")
    if any(report.problem for report in reports) and give_up():
        del trial.readings["dcgm_diag"]
        return skipped("it was stopped because a job or a pause began", "run it again when the node is idle")
    xids, ignored = trial.config.xid, trial.config.dcgm.ignore_errors
    for doubt in having(Status.UNKNOWN, (f for report in reports for f in diag_check.judge(report, xids, ignored))):
        fixes = (fix for word, fix in FIXES.items() if word in doubt.summary)
        return failed(doubt.summary, next(fixes, "see what dcgmi diag -r 1 prints"))
    return worked(f"level 1 gave {sum(len(report.results) for report in reports)} results")
