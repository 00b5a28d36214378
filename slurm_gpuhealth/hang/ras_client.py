"""Ask a job's RAS server. Queries have crashed NCCL jobs, so only a stalled job is asked, and never another job."""

from __future__ import annotations

import ipaddress
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from slurm_gpuhealth.hang import ras
from slurm_gpuhealth.hang.facts import Communicator, Inquiry
from slurm_gpuhealth.hang.processes import Local
from slurm_gpuhealth.hang.timers import receive
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.sources import procfs

_USUAL_PORT = 28028
_LISTEN = "0A"
_GATHERING = 5  # how long RAS waits for a rank
_PATIENCE = _GATHERING + 4
_BETWEEN = 1

Address = tuple[str, int]


def _listeners() -> Iterator[tuple[str, Address]]:
    """Yield the inode and the address of each listening TCP socket."""
    for table in ("tcp", "tcp6"):
        for fields in map(str.split, procfs.read("net", table).splitlines()[1:]):
            if len(fields) > 9 and fields[3] == _LISTEN:
                host, port = fields[1].split(":")
                words = (struct.pack("=I", int(host[start : start + 8], 16)) for start in range(0, len(host), 8))
                address = ipaddress.ip_address(b"".join(words))
                loopback = "127.0.0.1" if table == "tcp" else "::1"
                yield fields[9], (loopback if address.is_unspecified else str(address), int(port, 16))


def servers(job: Sequence[Local]) -> dict[int, Address]:
    """Return the RAS address of each process that has one. It is always on this machine, whatever the job has set.

    A port that is shared with another job is left out, since the kernel may give the connection to either.
    """
    listening, owned = dict(_listeners()), {process.pid: procfs.sockets(process.pid) for process in job}
    foreign = {listening[inode][1] for inode in listening.keys() - set().union(*owned.values())}
    found = {}
    for pid, env in job:
        port = env.get("NCCL_RAS_ADDR", "").rpartition(":")[2] or str(_USUAL_PORT)
        for inode in owned[pid] & listening.keys():
            if str(listening[inode][1]) == port and listening[inode][1] not in foreign:
                found[pid] = listening[inode]
    return found


def _report(address: Address) -> tuple[Communicator, ...]:
    deadline = Deadline.after(_PATIENCE)
    with socket.create_connection(address, 2) as connection:
        # Before 2.28.7 NCCL refuses the format, and answers in text.
        for command in ("CLIENT PROTOCOL 2", f"TIMEOUT {_GATHERING}", "SET FORMAT json"):
            connection.sendall(f"{command}\n".encode())
            connection.recv(1024)
        connection.sendall(b"VERBOSE STATUS\n")
        return ras.parse(receive(connection, ras.MAX_BYTES, deadline).decode(errors="replace"))


def ask(address: Address) -> Inquiry:
    """Take two reports, since the ranks of a running job differ for a moment too."""
    try:
        first = _report(address)
        time.sleep(_BETWEEN)
        second = _report(address)
    except OSError as error:
        return Inquiry(notes=(f"RAS gave no report: {error.strerror or 'it did not answer in time'}",))
    except ValueError as error:
        return Inquiry(notes=(f"the RAS report was not used: {error}",))
    before = {(one.name, where): counts for one in first for where, counts in one.members if counts}
    now = (((one.name, where), counts) for one in second for where, counts in one.members if counts)
    advanced = any(before.get(key, counts) != counts for key, counts in now)
    return Inquiry(communicators=tuple(filter(ras.differs, second)), advanced=advanced)
