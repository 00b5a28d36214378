"""What a node keeps and hands over for a vendor: raw diag output, and a bug report."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import files, process
from slurm_gpuhealth.errors import GpuhcError, LockBusy
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources import host

Message = dict[str, Any]

MAX_DIAG_SIZE = 1_000_000  # bytes of one run's output; the next two limits are for all runs together
MAX_DIAG_TOTAL = 10_000_000
MAX_DIAG_FILES = 50
MAX_BUG_REPORT = 50_000_000
BUG_REPORT_TIME = 600

_BUG_REPORT = "nvidia-bug-report.sh"
_BYTES_A_MESSAGE = 1 << 17


def keep_output(node: Node, test: str, status: Status, output: str) -> None:
    """Save a test's raw output, and delete old files beyond the limits.

    Write errors are ignored, so that a full disk does not lose the test's result too.
    """
    if not (folder := node.path("evidence")):
        return
    stamp = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{time.time_ns() % 10**9:09}"
    with suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        text = output.encode()[:MAX_DIAG_SIZE].decode(errors="ignore")
        files.replace(f"{folder}/diag-{stamp}-{test}-{status}.txt", text)
        # An hourly diag that cannot run must not push out the one that failed.
        names = sorted(os.listdir(folder), key=lambda name: (str(Status.FAILURE) in name, name), reverse=True)
        total = 0
        for count, name in enumerate(names, 1):
            total += os.path.getsize(f"{folder}/{name}")
            if total > MAX_DIAG_TOTAL or count > MAX_DIAG_FILES:
                os.unlink(f"{folder}/{name}")


def messages(node: Node, *, bug_report: bool = True) -> Iterator[Message]:
    yield from _diag_outputs(node)
    if not bug_report:
        return
    try:
        yield from _bug_report(node)
    except LockBusy:
        yield {"note": f"there is no bug report: an earlier {_BUG_REPORT} is still running"}
    except (GpuhcError, OSError) as error:
        yield {"note": f"there is no bug report: {error}"}


def _send(path: str, limit: int) -> Iterator[Message]:
    import base64

    with open(path, "rb") as file:
        while data := file.read(min(_BYTES_A_MESSAGE, limit - file.tell())):
            yield {"file": os.path.basename(path), "data": base64.b64encode(data).decode()}


def _diag_outputs(node: Node) -> Iterator[Message]:
    import glob

    for path in sorted(glob.glob(f"{glob.escape(node.config.state_dir)}/evidence/diag-*.txt")):
        with suppress(FileNotFoundError):  # a diag that has just ended may have deleted it
            yield from _send(path, MAX_DIAG_SIZE)


def _size(folder: str) -> int:
    total = 0
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):
            total += os.lstat(f"{folder}/{name}").st_size
    return total


def _bug_report(node: Node) -> Iterator[Message]:
    import shutil

    program = process.find_program(_BUG_REPORT, node.config.paths.bug_report)
    folder = os.path.join(node.config.state_dir, "bug-report")
    with node.lock("bug-report") as lock:
        shutil.rmtree(folder, ignore_errors=True)  # left by an agent that was killed
        os.mkdir(folder, 0o700)
        try:
            argv = [program, "--output-file", f"{folder}/nvidia-bug-report.log"]  # it adds .gz where it has gzip
            child = process.Child(argv, keep_fds=lock.fds, cwd=folder)
            try:
                child.wait(Deadline.after(BUG_REPORT_TIME), lambda: _size(folder) > MAX_BUG_REPORT)
            finally:
                code = child.close().code
            written = [name for name in sorted(os.listdir(folder)) if name.endswith((".log", ".log.gz"))]
            if not written:
                yield {"note": f"there is no bug report: {_BUG_REPORT} wrote none"}
            elif _size(folder) > MAX_BUG_REPORT:
                yield {"note": f"the bug report is cut short at {MAX_BUG_REPORT // 10**6} MB"}
            elif code != 0:
                why = f"did not end in {BUG_REPORT_TIME} s" if code is None else f"exited with {code}"
                yield {"note": f"the bug report may be incomplete: {_BUG_REPORT} {why}"}
            if written and host.inside_a_job():
                yield {"note": f"{_BUG_REPORT} ran in a job step, which may be denied the GPUs"}
            for name in written[:1]:
                yield from _send(f"{folder}/{name}", MAX_BUG_REPORT)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
