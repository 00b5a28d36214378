"""Judge a `dcgmi diag` report by its errors. Its statuses mislead: one bad GPU can make all of them fail."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from slurm_gpuhealth.checks import dcgm_errors, diag_pcie, xid
from slurm_gpuhealth.checks.catalog import table
from slurm_gpuhealth.checks.dcgm_errors import KINDS
from slurm_gpuhealth.checks.registry import CheckContext
from slurm_gpuhealth.model.findings import Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import DiagError, DiagReport
from slurm_gpuhealth.model.text import one_line

CHECK = "diag"
# The fix for a diag that cannot start, keyed by a phrase of its error message.
FIXES = {
    "Cannot load plugins": "install datacenter-gpu-manager-4-cudaN for the driver's CUDA major version",
    "unsupported Cuda": "install a DCGM that is as new as the driver",
    "Invalid Parameter String": "correct dcgm.parameters",
}


def _id_of(error: DiagError) -> int | None:
    if error.error_id is not None:
        return error.error_id
    ids = dcgm_errors.ids_in(error.text)
    return min(ids, key=lambda error_id: list(KINDS).index(table("dcgm")[error_id][0]), default=None)


def judge_error(error: DiagError, gpu: Gpu | None, overrides: Mapping[int, Status]) -> Finding:
    finding = Finding(CHECK, Status.UNKNOWN, "", gpu, evidence=one_line(error.text, 600), tests=(error.test,))
    if logged := re.search(r"Detected XID ([0-9]{1,6})", error.text):
        code = int(logged[1])
        verdict = xid.overridden(code, listed := xid.catalog_verdict(code), overrides)
        # An application's XID blames no hardware, though the test has not passed.
        status = Status.FAILURE if verdict.status is Status.FAILURE else Status.WARNING
        finding = finding._replace(status=status, summary=f"Xid {code} in the {error.test} test", remedy=verdict.remedy)
        return xid.as_overridden(finding, listed)
    if "memory copy util" in error.text:
        # nvbandwidth says this with a hardware id, and in DCGM 4.5.0 the test before it is enough to cause it.
        return finding._replace(summary=f"the {error.test} test found the GPU busy", code="busy")
    if (error_id := _id_of(error)) is None or error_id not in table("dcgm"):
        return finding._replace(summary=f"the {error.test} test could not run: {one_line(error.text, 120)}")
    kind, remedy, meaning, _ = table("dcgm")[error_id]
    status, basis = KINDS[kind]
    summary = meaning if kind in ("setting", "notice") else f"{meaning} in the {error.test} test"
    related = (f"dcgm{error_id}",) if error.error_id else ()
    finding = finding._replace(status=status, summary=summary, remedy=Remedy(remedy), basis=basis, related=related)
    if error_id == dcgm_errors.FAULTY_MEMORY and error.test == "software":
        return dcgm_errors.unrepairable(finding)
    return dcgm_errors.by_its_text(finding, error_id, error.text)


def _judged_errors(
    report: DiagReport, overrides: Mapping[int, Status], ignored: Collection[int], context: CheckContext | None
) -> Iterator[tuple[DiagError, Finding]]:
    gpus = dict(report.gpus)
    for error in report.errors:
        gpu = None if error.dcgm_id is None else gpus.get(error.dcgm_id, Gpu(error.dcgm_id))
        finding, error_id = judge_error(error, gpu, overrides), _id_of(error)
        if error_id is not None and error_id in ignored:
            finding = dcgm_errors.ignored(finding, error_id)
        elif error_id is not None and error_id in (diag_pcie.GENERATION, diag_pcie.WIDTH):
            finding = diag_pcie.link(finding, error_id, error.text, context)
        yield error, finding


def needs_nvml(report: DiagReport) -> bool:
    """Whether the report has a PCIe error that cannot be judged without an NVML reading."""
    return any(_id_of(e) in (diag_pcie.GENERATION, diag_pcie.WIDTH, *diag_pcie.PEER_COPIES) for e in report.errors)


def judge(
    report: DiagReport,
    overrides: Mapping[int, Status],
    ignored: Collection[int] = (),
    context: CheckContext | None = None,
) -> Iterator[Finding]:
    """Yield the findings of a diag report.

    `overrides` are the site's verdicts on XIDs, and `ignored` the DCGM error ids that the site ignores. See `diag_pcie`
    for `context`.
    """
    if report.problem:
        yield unknown(CHECK, report.problem)
        return
    copies = []
    for error, finding in _judged_errors(report, overrides, ignored, context):
        if _id_of(error) in diag_pcie.PEER_COPIES and finding.status is not Status.OK:
            copies.append(finding)
        else:
            yield finding
    if copies:
        yield from diag_pcie.peer_copies(copies, report, context)
    explained = {error.test for error in report.errors}
    for test in dict.fromkeys(r.test for r in report.results if r.status == "fail" and r.test not in explained):
        yield unknown(CHECK, f"the {test} test failed and did not say why")
    reported = {result.dcgm_id for result in report.results if result.status != "skip"}
    for dcgm_id, gpu in report.gpus:
        if not reported & {dcgm_id, None}:
            yield unknown(CHECK, "dcgmi diag ran no test on this GPU", gpu)
    for test in dict.fromkeys(result.test for result in report.results if result.status == "skip"):
        yield Finding(CHECK, Status.OK, f"the {test} test was skipped", code="skipped")


def _voids_a_pass(error: DiagError, finding: Finding) -> bool:
    """Whether the error keeps its test from counting as a pass."""
    error_id = _id_of(error)
    if error_id is None or error_id in diag_pcie.PEER_COPIES:  # DCGM ends the pcie test at a failed copy
        return True
    kind = table("dcgm").get(error_id, ("",))[0]
    if finding.status is not Status.OK:
        return finding.status is not Status.WARNING or kind != "notice"
    # An error that says that the test could not do its work voids it even if the site ignores that error.
    if not kind:
        return error_id < max(table("dcgm"))
    return kind == "setting" and error.test != "software"


def obstacles(
    report: DiagReport, test: str, ignored: Collection[int] = (), context: CheckContext | None = None
) -> list[Finding]:
    """Return the findings that keep `test` from counting as a pass."""
    judged = _judged_errors(report, {}, ignored, context)
    return [finding for error, finding in judged if error.test == test and _voids_a_pass(error, finding)]


def passed(
    report: DiagReport, test: str, dcgm_id: int, ignored: Collection[int] = (), context: CheckContext | None = None
) -> bool:
    """Whether the test really ran on that GPU, and had no error that voids a pass."""
    # Only the software test of 3.x speaks for all GPUs at once.
    ids = (dcgm_id, None) if test == "software" else (dcgm_id,)
    statuses = {result.status for result in report.results if result.test == test and result.dcgm_id in ids}
    if test == "software":
        statuses.discard("skip")  # it is nine checks in 3.x, and some of them do not apply to every card
    errors = [error for error in report.errors if error.test == test]
    if errors and not obstacles(report, test, ignored, context):
        # DCGM says Fail for a harmless error too, and often for all GPUs. A full list may hide a further error.
        complete = report.errors.index(errors[-1]) + 1 < diag_pcie.MAX_ERRORS
        return complete and bool(statuses) and statuses <= {"pass", "fail"}
    return statuses == {"pass"} and not any(error.dcgm_id in (dcgm_id, None) for error in errors)
