"""Judge this node's IMEX daemon by its own row and column of the domain's table.

The state of the domain is left out: one tray under repair makes it DEGRADED for all the others. IMEX channels
are not checked, since Slurm makes one only for a job, in a mount that the hooks do not see.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.readings import ImexReading
from slurm_gpuhealth.model.text import one_line

CHECK = "imex"
_READY, _STOPPED = "READY", "UNAVAILABLE"
_FINE = ("C", "A")  # connected, or about to be
_CAUSES = {
    "!V!": "their versions differ",
    "!M!": "their lists of nodes differ",
    "!A!": "authentication failed",
    "N": "they have never connected",
    "D": "the connection was lost",
    "R": "the connection was lost",
}


def _trouble(summary: str, *, fails: bool) -> Finding:
    if fails:
        return Finding(CHECK, Status.FAILURE, summary, None, Remedy.RETEST, Basis.CIRCUMSTANTIAL)
    return Finding(CHECK, Status.WARNING, summary)


def _connections(reading: ImexReading, *, may_fail: bool) -> Iterator[Finding]:
    cut_off = [cell for cells in reading.peers if (cell := next((c for c in cells if c not in _FINE), None))]
    with_us = len(reading.peers) - len(cut_off) + 1
    # If the domain has split, the smaller side is at fault. Of two equal sides, neither is known to be.
    if len(cut_off) >= with_us:
        cell = Counter(cut_off).most_common(1)[0][0]
        cause = _CAUSES.get(cell, f"the table shows {one_line(cell, 10)}")
        summary = f"is cut off from {len(cut_off)} of {len(reading.peers)} running peers: {cause}"
        yield _trouble(summary, fails=may_fail and len(cut_off) > with_us)


def judge(reading: ImexReading, mode: str) -> Iterator[Finding]:
    """Judge a reading that was taken while IMEX should run. `mode` is `rack.imex`.

    A daemon that runs only during jobs gives only warnings, since nothing could prove it healthy on a drained node.
    """
    may_fail = mode == "always"
    if mode == "auto" and (reading.absent or reading.status == _STOPPED):
        return  # nothing says that this job uses IMEX
    if reading.problem:
        yield unknown(CHECK, reading.problem)
    elif reading.status == _STOPPED:
        yield _trouble("daemon is not running", fails=may_fail)
    elif reading.status != _READY:
        yield _trouble(f"daemon is {one_line(reading.status, 30)}, not READY", fails=False)  # it may wait for a peer
    else:
        yield from _connections(reading, may_fail=may_fail)
