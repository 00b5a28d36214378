"""Read the RAS report, flight recorders and stacks of the ranks on this node, once the job shows no progress."""

from __future__ import annotations

from collections.abc import Mapping

from slurm_gpuhealth.hang import dumps, pipes, processes, ras_client, stacks
from slurm_gpuhealth.hang.dumps import Dump
from slurm_gpuhealth.hang.facts import Inquiry, Process
from slurm_gpuhealth.model.deadline import Deadline

SECONDS = 25
_DUMPING, _STACKS = 8, 5


def inquire(job: int, ranks: Mapping[int, int | None], *, with_dumps: bool, with_ras: bool) -> Inquiry:
    """`ranks` has the rank of each process to ask, by pid."""
    deadline, everyone = Deadline.after(SECONDS), processes.of_job(job)
    local = {process.pid: process for process in everyone if process.pid in ranks}
    read: dict[int, Dump] = {}
    calls: dict[int, tuple[str, ...]] = {}
    reports = [Inquiry()]

    def ask_ras() -> None:
        if own := [address for pid, address in ras_client.servers(everyone).items() if with_ras and pid in ranks]:
            reports.append(ras_client.ask(own[0]))

    def read_dumps() -> None:
        numbered, limit = [pid for pid in local if with_dumps and ranks[pid] is not None], deadline.within(_DUMPING)
        paths = processes.each(lambda pid: pipes.fresh_dump(local[pid], ranks[pid] or 0, limit), numbered, limit)
        written = {pid: path for pid, path in paths.items() if path}
        read.update(zip(written, dumps.read("/", list(written.values()), deadline.within(_DUMPING)), strict=True))

    def read_stacks() -> None:
        limit = deadline.within(_STACKS)
        calls.update(processes.each(lambda pid: stacks.read(local[pid], limit), local, deadline.within(_STACKS + 1)))

    processes.each(lambda work: work(), (ask_ras, read_dumps, read_stacks), deadline)
    found = (Process(pid, positions=read.get(pid, Dump()).positions, stack=calls.get(pid, ())) for pid in local)
    notes = [f"the dump of rank {ranks[pid]} was not used: {d.problem}" for pid, d in dict(read).items() if d.problem]
    return reports[-1]._replace(processes=tuple(found), notes=(*reports[-1].notes, *notes))
