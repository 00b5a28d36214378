"""The child that reads how much CPU time and I/O a job's processes have had.

Its arguments are the inodes of the sockets on which the job's slurmstepds listen.
"""

from __future__ import annotations

import os
from contextlib import suppress

from slurm_gpuhealth.sources import procfs
from slurm_gpuhealth.sources.child import say, serve


def _work(inodes: list[str]) -> None:
    ticks = os.sysconf("SC_CLK_TCK")
    children: dict[int, list[tuple[int, list[str]]]] = {}
    parents = []
    for pid in procfs.pids():
        name, _, rest = procfs.read(pid, "stat").rpartition(") ")
        with suppress(IndexError):
            children.setdefault(int((fields := rest.split())[1]), []).append((pid, fields))
            if name == f"{pid} (slurmstepd" and procfs.sockets(pid).intersection(inodes):
                parents.append(pid)
    while parents:
        for pid, fields in children.pop(parents.pop(), ()):
            user, system, childrens_user, childrens_system = (int(field) / ticks for field in fields[11:15])
            counts = dict(line.split(": ") for line in procfs.read(pid, "io").splitlines())
            # read_bytes has the pages of mapped files, which the other two leave out.
            io = sum(int(counts.get(kind, 0)) for kind in ("rchar", "wchar", "read_bytes"))
            say(process=[pid, user + system, childrens_user + childrens_system, io])
            parents.append(pid)


if __name__ == "__main__":
    serve(_work)
