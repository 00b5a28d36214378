"""The step that causes a real application XID. gpuhc must read it and fail nothing, and the GPU must still work."""

from __future__ import annotations

import sys
import time

from slurm_gpuhealth import process
from slurm_gpuhealth.checks import kernel_log, xid
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import KernelRecord
from slurm_gpuhealth.sources.kmsg import KernelLog
from slurm_gpuhealth.sources.probe import driver_env
from tests.gpu import commands
from tests.gpu.idle import idle_gpu
from tests.gpu.outcome import Context, Json, Outcome, Stop, Verdict, headlines, json_lines, why_unfinished

_LOG_SECONDS = 10
_NO_COMPILER = (221, 223)  # CUDA_ERROR_JIT_COMPILER_NOT_FOUND, CUDA_ERROR_JIT_COMPILATION_DISABLED


def _write_word(context: Context, gpu: Gpu, *args: str) -> Json:
    """What the program said. If a legal write does not work, the step ends."""
    env = driver_env(context.config.paths.nvidia_lib)
    env |= {"CUDA_VISIBLE_DEVICES": gpu.uuid or "", "CUDA_CACHE_DISABLE": "1"}  # the cache is in the home folder
    argv = [sys.executable, "-I", "-m", "tests.gpu.programs.write_word", str(context.deadline.remaining), *args]
    finished = process.run(argv, context.deadline, env)
    said = {key: value for line in json_lines(finished.out) for key, value in line.items()}
    when = "before the XID" if args else "after the XID"
    if not said.get("done"):
        raise Stop(Verdict.FAILED, f"the CUDA program {why_unfinished(finished)}", finished.err)
    if said.get("no_library"):
        raise Stop(Verdict.NOT_RUN, "libcuda.so.1 was not found")
    if said.get("error") in _NO_COMPILER:
        raise Stop(Verdict.NOT_RUN, "the driver cannot compile a kernel; it needs libnvidia-ptxjitcompiler.so.1")
    if not said.get("wrote"):
        why = f"{said['call']} gives error {said['error']}" if "error" in said else "a kernel's result is wrong"
        raise Stop(Verdict.FAILED, f"CUDA does not work {when}: {why}")
    return said


def _end_of_log(context: Context) -> int:
    log = KernelLog(context.config.paths.kmsg, -1, context.deadline)
    count = sum(1 for _ in log)
    if log.problem or not count:
        raise Stop(Verdict.NOT_RUN, log.problem or f"{context.config.paths.kmsg} holds no record of the kernel's")
    return log.seq


def _wait_for_xid(context: Context, seq: int) -> list[KernelRecord]:
    """It looks only for the word, so that a line that gpuhc cannot parse fails the step."""
    patience = context.deadline.within(_LOG_SECONDS)
    while True:
        records = list(KernelLog(context.config.paths.kmsg, seq, context.deadline))
        if any("Xid" in record.message for record in records):
            return records
        if patience.expired:
            raise Stop(Verdict.NOT_RUN, "the program faulted, but no XID reached the kernel log that is visible here")
        time.sleep(0.1)


def _judge(logged: list[Finding], before: list[Finding], after: list[Finding], gpu: Gpu) -> tuple[Verdict, str]:
    """`logged` is from the new kernel lines alone. `before` and `after` are from gpuhc check."""
    on_gpu = [finding for finding in logged if finding.check == "xid" and finding.gpu and finding.gpu.pci == gpu.pci]
    codes = sorted(f.code for f in on_gpu if xid.is_application(int(f.code.removeprefix("xid"))))
    known = {finding.key for finding in before}
    news = [f for f in after if f.status in (Status.FAILURE, Status.UNKNOWN) and f.key not in known]
    if troubles := [finding for finding in on_gpu if finding.status is not Status.OK] or news:
        return Verdict.FAILED, f"after the application's fault, gpuhc finds: {headlines(troubles)}"
    if not codes:
        return Verdict.FAILED, f"an XID was logged, but gpuhc read no application's XID on {gpu.pci}"
    if not set(codes) <= {f.code for f in after if f.gpu and f.gpu.uuid == gpu.uuid}:
        return Verdict.FAILED, f"gpuhc check does not list {', '.join(codes)} for {gpu.label}"
    return Verdict.PASSED, f"{', '.join(codes)} read as an application's; no new failure, and the GPU still computes"


def application_xid(context: Context) -> Outcome:
    seq = _end_of_log(context)
    gpu = idle_gpu(context).gpu
    before = commands.findings_of(commands.run_check(context))
    fault = _write_word(context, gpu, "illegal")
    if "error" not in fault:
        return Outcome(Verdict.FAILED, "CUDA gave no error for a write through a null pointer")
    logged = kernel_log.scan(_wait_for_xid(context, seq), context.config)
    _, saved = commands.run_selftest(context)
    try:
        _write_word(context, gpu)
        verdict, detail = _judge(logged, before, commands.findings_of(commands.run_check(context)), gpu)
    except Stop as stop:  # the readings are then worth keeping all the more
        return stop.outcome._replace(readings=saved)
    return Outcome(verdict, detail, saved, {"call": fault["call"], "error": fault["error"]})
