"""The steps that run `gpuhc selftest` and `gpuhc check`."""

from __future__ import annotations

import json

from slurm_gpuhealth import process
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.text import counted
from tests.gpu.outcome import Context, Json, Outcome, Stop, Verdict, headlines, why_unfinished


def _gpuhc(context: Context, command: str, *options: str) -> Json:
    argv = process.own_module("cli", command, "--json", "--config", context.config.file or "", *options)
    finished = process.run(argv, context.deadline)
    try:
        report: Json = json.loads(finished.out)
    except ValueError:
        raise Stop(Verdict.FAILED, f"gpuhc {command} {why_unfinished(finished)}", finished.err) from None
    if "error" in report:
        raise Stop(Verdict.FAILED, f"gpuhc {command}: {report['error']}", finished.err)
    return report


def run_selftest(context: Context) -> tuple[Json, Json]:
    """Its report, and the file that it saved."""
    path = context.folder / "selftest.json"
    return _gpuhc(context, "selftest", "--save", str(path)), json.loads(path.read_text())


def findings_of(report: Json) -> list[Finding]:
    return [Finding.from_json(finding) for finding in report["findings"]]


def run_check(context: Context) -> Json:
    return _gpuhc(context, "check")


def selftest(context: Context) -> Outcome:
    report, saved = run_selftest(context)
    sources = {source["source"]: source for source in report["sources"]}
    worked = [name for name, source in sources.items() if source["verdict"] == "worked"]
    # Root in a container is often refused the kernel log. The steps that need it say so.
    failed = [name for name, source in sources.items() if source["verdict"] == "failed" and name != "kernel_log"]
    missing = [name for name in ("nvml", "cuda") if name not in worked]
    if failed or missing:
        verdict = Verdict.FAILED if failed else Verdict.NOT_RUN
        detail = "; ".join(f"{name}: {sources[name]['detail']}" for name in failed or missing)
    elif not report["replays"]:
        verdict, detail = Verdict.FAILED, "the saved file does not replay to the same findings"
    else:
        verdict, detail = Verdict.PASSED, f"{sources['nvml']['detail']}; these worked: {', '.join(worked)}"
    return Outcome(verdict, detail, saved, {"sources": report["sources"], "unanswered": report["unanswered"]})


def check(context: Context) -> Outcome:
    report = run_check(context)
    findings = findings_of(report)
    # The evidence is left out, since a kernel line names a process.
    notes = {"findings": [f"{finding.status}: {finding.headline}" for finding in findings]}
    if failures := having(Status.FAILURE, findings):
        return Outcome(Verdict.FAILED, headlines(failures), notes=notes)
    if unknown := having(Status.UNKNOWN, findings):
        return Outcome(Verdict.NOT_RUN, f"no failure, but not all was checked: {headlines(unknown)}", notes=notes)
    warnings = having(Status.WARNING, findings)
    detail = f"no failure on {counted(report['gpus'], 'GPU')}"
    return Outcome(Verdict.PASSED, f"{detail}; warnings: {headlines(warnings)}" if warnings else detail, notes=notes)
