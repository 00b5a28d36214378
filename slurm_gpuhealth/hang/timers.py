"""Ask the step timers of a job's ranks for their flight recorders. `training/server.py` is the other end."""

from __future__ import annotations

import json
import re
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth.hang import processes, recorder, wire
from slurm_gpuhealth.hang.facts import Position
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.sources import procfs
from slurm_gpuhealth.training.server import PREFIX

_MAX_BYTES = 16 << 20
_PATIENCE = 3
_LISTED = re.compile(rf" ([0-9]+) @({PREFIX}([0-9]{{1,9}})-([0-9]*)-\w+)$", re.MULTILINE)


class Timer(NamedTuple):
    rank: int
    gpu: str = ""  # Slurm's index
    steps: int | None = None  # None if it did not answer
    positions: tuple[Position, ...] | None = None


def receive(connection: socket.socket, limit: int, deadline: Deadline) -> bytes:
    """Read until the other end closes. Raises OSError at the deadline, and ValueError past the limit."""
    data = bytearray()
    while len(data) <= limit:
        if deadline.expired:
            raise TimeoutError
        connection.settimeout(deadline.remaining)
        if not (piece := connection.recv(1 << 16)):
            return bytes(data)
        data += piece
    raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")


def _answer(connection: socket.socket, known: Timer, deadline: Deadline) -> Timer:
    with suppress(OSError, *recorder.MALFORMED):
        own, *records = map(json.loads, receive(connection, _MAX_BYTES, deadline).splitlines())
        entries = [entry for record in records for entry in record.get("entries", ())]
        positions = recorder.positions({"entries": entries}, own["groups"])
        timer: Timer = wire.checked(Timer, json.loads(json.dumps([known.rank, known.gpu, own["steps"], positions])))
        return timer
    return known


def ask(pids: Collection[int]) -> dict[int, Timer]:
    """Return the timers of these processes, by pid. A stopped process still accepts a connection, and so has a rank."""
    owned = set().union(*map(procfs.sockets, pids))
    listed = _LISTED.findall(procfs.read("net", "unix"))
    named = {name: Timer(int(rank), gpu) for inode, name, rank, gpu in listed if inode in owned}
    deadline, found = Deadline.after(_PATIENCE), {}

    def one(name: str) -> None:
        with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
            connection.settimeout(deadline.remaining)
            connection.connect(f"\0{name}")
            pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            found[pid] = named[name]
            found[pid] = _answer(connection, named[name], deadline)

    processes.each(one, named, deadline)
    return {pid: timer for pid, timer in dict(found).items() if pid in pids}
