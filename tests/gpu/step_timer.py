"""The step that checks the step timer's times against the host's clock."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.sources.load_tools.running import run_loaded
from slurm_gpuhealth.training import records
from tests.gpu.idle import idle_gpu
from tests.gpu.outcome import PROGRAMS, Context, Json, Outcome, Verdict, headlines, json_lines, why_unfinished

# The host reads its clock only once it has woken from waiting for the GPU.
_SHARE, _MICROSECONDS = 0.05, 300


def _difference(timed: Sequence[int], host: Sequence[int]) -> float:
    """The median, since the host may be interrupted in any one step."""
    return median(abs(one - other) for one, other in zip(timed, host, strict=True))


def _problems(record: records.Record, host: Json, uuid: str) -> dict[str, str]:
    steps = len(host["totals"])
    if len(record.totals) != steps:
        return {"count": f"the timer recorded {len(record.totals)} of {steps} steps"}
    problems = {}
    for name, timed in (("totals", record.totals), ("works", record.works)):
        if _difference(timed, host[name]) > _SHARE * median(host[name]) + _MICROSECONDS:
            problems[name] = f"the timer has {median(timed) / 1e3:.2f} ms, the host {median(host[name]) / 1e3:.2f} ms"
    if host["device"] == "cuda" and host["ran_ahead"] < steps / 2:
        problems["synchronised"] = f"the GPU was idle after step() in {steps - host['ran_ahead']} of {steps} steps"
    if record.rank.uuid not in ("", uuid):  # older releases of PyTorch give none
        problems["uuid"] = f"the timer names {record.rank.uuid}, and NVML {uuid}"
    return problems


def judge(readings: Json) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, records.file_name(0)).write_text(json.dumps(readings["timer"]))
        record = records.read(folder, 0)
    problems = _problems(record, readings["host"], readings["uuid"])
    return [Finding("step-timer", Status.FAILURE, text, code=code) for code, text in problems.items()]


def step_timer(context: Context) -> Outcome:
    gpu, config = idle_gpu(context).gpu, context.config
    argv = [config.paths.torch_python or "", "-I", str(PROGRAMS / "timed_steps.py"), str(context.folder)]
    finished = run_loaded(argv, config, [gpu], context.deadline.remaining, (), lambda: False)
    host = next(iter(json_lines(finished.out)), None)
    if host is None:
        return Outcome(Verdict.FAILED, f"the training loop {why_unfinished(finished)}", log=finished.err)
    if "unavailable" in host:
        return Outcome(Verdict.NOT_RUN, f"there is no PyTorch with CUDA: {one_line(host['unavailable'])}")
    if not (path := context.folder / records.file_name(0)).exists():
        return Outcome(Verdict.FAILED, "the timer wrote no file", log=finished.err)
    timer = json.loads(path.read_text()) | {"time": 0}  # no saved file has the date
    readings = {"uuid": gpu.uuid, "timer": timer, "host": host}
    if findings := judge(readings):
        return Outcome(Verdict.FAILED, headlines(findings), readings, log=finished.err)
    off = max(_difference(timer[name], host[name]) for name in ("totals", "works"))
    steps = f"{len(host['totals'])} steps of {median(host['totals']) / 1e3:.1f} ms on {host['device']}"
    return Outcome(Verdict.PASSED, f"{steps}, within {off / 1e3:.2f} ms of the host's clock", readings)
