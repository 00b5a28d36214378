"""Judge what NCCL, PyTorch and CUDA printed in a job's output, by the signs that a node looks for after a job."""

from __future__ import annotations

import re

from slurm_gpuhealth.explain.file_names import LONGEST_PROCESS_NAME
from slurm_gpuhealth.explain.prefixes import Line, sounds_like_the_kernel
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.sources.output_probe import SIGNS

JOB_OUTPUT = "job-output"
_LONGEST_LINE = 5000
# Every sign has one of these words, and looking for them is much faster.
_WORDS = re.compile(
    r"NCCL|nccl|NET/IB|CUDA|[Cc]uda|atchdog|uncorrectable|GPU is lost|GPU has fallen|peer GPU|illegal memory"
    r"|device-side|network error|NET/OFI|libfabric:"
)
_NETWORK, _OTHER, _WARNING = "nccl-timeout", "job-error", "nccl-warning"
# How PyTorch and NCCL start their messages. Each is too long for a process name.
_SOURCE = re.compile(r"RuntimeError: CUDA |torch\.[\w.]{5,40}Error: |:[0-9]+:[0-9]+ \[[0-9]+\] \S+ (?:\S+ )?NCCL WARN ")


def _rule(
    kind: str, status: Status, remedy: Remedy, summary: str, pattern: str = ""
) -> tuple[re.Pattern[str], Finding]:
    return re.compile(pattern or SIGNS[kind]), Finding(JOB_OUTPUT, status, summary, remedy=remedy, code=kind)


# The first that a line matches decides. The verdicts are model-labelled.
_RULES = (
    _rule(
        "cuda-contained",
        Status.UNKNOWN,
        Remedy.RETEST,
        "a peer GPU, an NVLink or the program failed; the nodes' kernel logs tell which",
        r"cudaErrorContained|CUDA_ERROR_CONTAINED|Invalid access of peer GPU memory over nvlink",
    ),
    _rule("cuda-hardware", Status.FAILURE, Remedy.RESET, "a CUDA hardware error; the nodes' kernel logs name the GPU"),
    _rule(
        "cuda-fabric",
        Status.FAILURE,
        Remedy.RETEST,
        "the NVLink fabric was not ready; check Fabric Manager on the job's nodes",
        r"(?:Error 802|CUDA error|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady): system not yet initialized"
        r"|Cuda failure (?:\S+ )?'system not yet initialized",
    ),
    _rule(
        _NETWORK,
        Status.WARNING,
        Remedy.RETEST,
        "an NCCL time-out or network error; the rank that reports it is often not the cause",
        rf"{SIGNS[_NETWORK]}|:efa:cq:\w{{1,30}}_handle_error\(\):[0-9]+<warn> err: ",
    ),
    _rule("cuda-program", Status.OK, Remedy.NONE, "a CUDA error that programs cause, and hardware seldom does"),
    _rule(
        _OTHER,
        Status.UNKNOWN,
        Remedy.NONE,
        "a CUDA or NCCL error that hardware and software can both cause",
        r"CUDA (?:error|driver error|failure|initialization): |\bCUDA_ERROR_[A-Z_]{5,}|NCCL error in|Cuda failure "
        r"|\bnccl(?:(?:UnhandledCuda|System|Internal)Error|InvalidUsage|InvalidArgument)"
        r"|CUDA (?:unknown error|driver init)|Unexpected error from cudaGetDeviceCount",
    ),
    _rule(_WARNING, Status.UNKNOWN, Remedy.NONE, "a warning from NCCL that gpuhc has no rule for", r"\bNCCL WARN "),
)


def _sign(text: str) -> tuple[Finding, re.Match[str]] | None:
    if not _WORDS.search(text) or "NVRM: " in text:
        return None
    return next(((finding, found) for pattern, finding in _RULES if (found := pattern.search(text))), None)


def shows_a_job(text: str) -> bool:
    return _sign(text[:_LONGEST_LINE]) is not None


class JobOutput:
    """Keeps the first line of each kind."""

    def __init__(self) -> None:
        self._sure: dict[str, Finding] = {}
        # A sign can be anywhere in a line, so these may be a name in a kernel log, or nvidia-smi's own words.
        self._if_alone: dict[str, Finding] = {}

    def line(self, text: str, line: Line) -> bool:
        """Return whether the line is surely a job's."""
        if (line.prefixed and line.kernel) or not (sign := _sign(text[:_LONGEST_LINE])) or sounds_like_the_kernel(text):
            return False
        finding, found = sign
        # A process name is short, and the kernel's audit records encode a file name that has a blank.
        is_no_name = len(found[0]) > LONGEST_PROCESS_NAME and " " in found[0]
        is_sure = not line.prefixed and (is_no_name or bool(_SOURCE.search(text[: found.end()])))
        start = max(0, found.start() - 100)
        kept = self._sure if is_sure else self._if_alone
        kept.setdefault(finding.code, finding._replace(evidence=text[start : start + 400]))
        return is_sure

    def findings(self, *, is_alone: bool, of_load_tools: list[Finding] | None) -> list[Finding]:
        """`is_alone` says that the text has no kernel log and no output of a node's tools.

        `of_load_tools` is what the load tools in the text found, or None if it has none.
        """
        found = {**self._if_alone, **self._sure} if is_alone else self._sure
        dropped: set[str] = set()
        if of_load_tools is not None:
            # NCCL also warns in runs that pass, and a tool that failed has told of its own CUDA errors.
            has_failed = any(finding.status in (Status.UNKNOWN, Status.FAILURE) for finding in of_load_tools)
            dropped = set(found) - {_NETWORK} if has_failed else {_WARNING}
        elif any(found[kind].status is not Status.OK for kind in set(found) - {_OTHER, _WARNING}):
            dropped = {_OTHER, _WARNING}  # one fault makes every rank complain
        return [finding for kind, finding in found.items() if kind not in dropped]
