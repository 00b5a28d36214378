"""Try the kernel log, and keep the records that have to do with our checks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from slurm_gpuhealth.checks import hardware_lines, sxid, xid
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.readings import KernelRecord
from slurm_gpuhealth.node.selftest.trial import Result, Trial, absent, failed, worked
from slurm_gpuhealth.sources.kmsg import KernelLog

# These records are kept even if no rule matches, so that the tests see any form that the rules miss. Each pattern is
# longer than 15 bytes, so that it cannot match a process name, with which some other messages begin.
_OURS = re.compile(
    rf"NVRM: (?:Xid \(|GPU |GPU at |The NVIDIA GPU )(?:PCI:)?{xid.ADDRESS}"
    r"|NVRM: GPU Board Serial Number|NVRM: loading NVIDIA|nvidia-nvswitch[0-9]+: SXid"
)
_FIX = "run it as root, on the host and not in a container"


class _Log(KernelLog):
    def __init__(self, path: str, deadline: Deadline) -> None:
        super().__init__(path, -1, deadline)
        self.kept: list[str] = []

    def parse(self, block: bytes) -> Iterator[KernelRecord]:
        for line in block.split(b"\n"):
            for record in super().parse(line):
                text = record.message
                if _OURS.match(text) or xid.judge(text, {}) or sxid.judge(text, {}) or hardware_lines.judge(text):
                    self.kept.append(line.decode(errors="replace"))
                yield record


def kernel_log(trial: Trial, deadline: Deadline) -> Result:
    """Read the kernel log from its oldest record, including the records that the hooks have handled."""
    path = trial.config.paths.kmsg
    log = _Log(path, deadline)
    count = sum(1 for _ in log)
    trial.readings["kernel_log"] = {"problem": log.problem, "lost": log.lost, "now": log.now, "records": log.kept}
    if log.problem and count:
        return failed(log.problem, "see whether something floods the log")
    if log.problem:
        return failed(log.problem, _FIX) if os.path.exists(path) and os.geteuid() == 0 else absent(log.problem, _FIX)
    if not count:
        return absent(f"{path} has no kernel messages", _FIX)
    return worked(f"{count} records, {len(log.kept)} of them about the hardware")
