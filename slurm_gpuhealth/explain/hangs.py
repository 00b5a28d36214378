"""Judge a saved report of NCCL's RAS, or a folder of dumps of PyTorch's flight recorder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.explain.limits import MIB, Unreadable
from slurm_gpuhealth.hang import dumps, ras, ras_ranks, waits
from slurm_gpuhealth.hang.diagnosis import Case, diagnose
from slurm_gpuhealth.hang.facts import MAX_RANKS, Rank
from slurm_gpuhealth.hang.waits import Wait
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Basis, Finding, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.text import one_line

CHECK = "hang"
RAS_REPORT, FLIGHT_RECORDER = "ras-report", "flight-recorder"
ONE_MOMENT = (
    "This shows one moment, and the ranks of a running job can be at different steps too."
    " It is a hang only if a later report shows the same."
)
_DUMP = re.compile(r"(.*?)([0-9]{1,5})(?:\.(?:json|pkl|pickle))?", re.DOTALL)
_READING_TIME = 300
# Never a failure, since the job itself wrote all of this.
_WARNING = Finding(CHECK, Status.WARNING, "", basis=Basis.CIRCUMSTANTIAL)

Found = list[tuple[str | None, Finding]]  # each with its host


def _findings(found: Sequence[Wait]) -> Found:
    if not found:
        return []
    diagnosis = diagnose(Case(found), "")
    finding = _WARNING._replace(code=f"{CHECK}-{diagnosis.cause}")
    named: Found = []
    for who, (first, *more) in diagnosis.culprits:
        gpu, evidence = None if who.gpu is None else Gpu(who.gpu), [*more, f"pid {who.pid}"] if who.pid else more
        named.append((who.node, finding._replace(summary=f"{who.name} {first}", gpu=gpu, evidence="; ".join(evidence))))
    return named or [(None, finding._replace(summary=diagnosis.summary))]


class RasReport:
    """Keeps a text that begins as a RAS report, while the other readers see it too."""

    def __init__(self) -> None:
        self._blocks: list[str] = []

    @property
    def recognised(self) -> bool:
        return bool(self._blocks)

    def passing(self, blocks: Iterable[str]) -> Iterator[str]:
        size = 0
        for block in blocks:
            if self._blocks or (not size and ras.is_report(block)):
                self._blocks.append(block)
            size += len(block)
            if self._blocks and size > ras.MAX_BYTES:
                raise Unreadable(f"a RAS report is larger than the limit of {ras.MAX_BYTES // MIB} MiB")
            # The other readers would refuse the JSON of a large job.
            if not self._blocks or not self._blocks[0].lstrip().startswith("{"):
                yield block

    def findings(self) -> Found:
        try:
            communicators = ras.parse("".join(self._blocks)) if self._blocks else ()
        except ValueError as error:
            return [(None, unknown(CHECK, f"the RAS report cannot be read: {error}"))]
        errors = [(None, _WARNING._replace(summary=summary)) for summary in ras.errors(communicators)]
        return [*_findings(list(waits.from_ras(ras_ranks.of_a_saved_report(communicators)))), *errors]


def _files_by_rank(folder: str) -> dict[int, str]:
    """Return the names of the folder's dumps, by rank.

    PyTorch names a dump by a prefix and the rank. Other files, such as a job's output, can end in a number too.
    """
    by_prefix: dict[str, dict[int, str]] = {}
    for name in sorted(os.listdir(folder)):
        if (found := _DUMP.fullmatch(name)) and not name.startswith("."):
            by_prefix.setdefault(found[1], {})[int(found[2])] = name
    likely = [prefix for prefix in by_prefix if re.search("rank|trace", prefix)] or list(by_prefix)
    if not likely:
        raise UsageError(f"cannot read {folder}: it is a folder with no flight recorder's dumps, such as rank_0")
    if len(likely) > 1:
        names = one_line(", ".join(f"{prefix}N" for prefix in likely), 200)
        raise UsageError(f"{folder} has the dumps of several runs ({names}); copy one run's into a folder of their own")
    return {rank: name for rank, name in by_prefix[likely[0]].items() if rank < MAX_RANKS}


def of_dumps(folder: str) -> Found:
    names = _files_by_rank(folder)
    read = dict(zip(names, dumps.read(folder, list(names.values()), Deadline.after(_READING_TIME)), strict=True))
    unread = [(rank, dump.problem) for rank, dump in read.items() if dump.problem]
    found = _findings(list(waits.from_recorders({Rank(rank): dump.positions for rank, dump in read.items()})))
    return found + [(None, unknown(CHECK, f"{one_line(names[rank], 80)} was not used: {why}")) for rank, why in unread]
