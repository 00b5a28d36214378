"""Read dumps of PyTorch's flight recorder.

A dump is a pickle that a user wrote. Even without globals a pickle can exhaust memory or time, so a child with limits
reads it. Usage of that child: dumps FOLDER FILE...
"""

from __future__ import annotations

import io
import json
import os
import pickle
import pwd
import resource
import signal
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from slurm_gpuhealth import process
from slurm_gpuhealth.hang import recorder, wire
from slurm_gpuhealth.hang.facts import Position
from slurm_gpuhealth.model.deadline import Deadline

MAX_BYTES = 64 << 20
_MAX_MEMORY = 2 << 30
_SECONDS_EACH = 5
_NOBODY = 65534


class Dump(NamedTuple):
    positions: tuple[Position, ...] | None = None
    problem: str = ""


_TOO_COSTLY, _MOST_TOO_COSTLY = Dump(problem="reading it takes too much time or memory"), 2


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise PermissionError(0, "it holds code, which no flight recorder writes")


def _load(path: str) -> Any:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY), "rb") as file:
        if not stat.S_ISREG((info := os.fstat(file.fileno())).st_mode):
            raise OSError(0, "it is not a regular file")
        if info.st_size > MAX_BYTES:
            raise OSError(0, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = file.read(MAX_BYTES)
    return _PlainData(io.BytesIO(data)).load() if data.startswith(pickle.PROTO) else json.loads(data)


def _read_one(path: str) -> Dump:
    try:
        positions = recorder.positions(_load(path))
    except OSError as error:
        return Dump(problem=error.strerror or "it cannot be read")
    except (*recorder.MALFORMED, pickle.UnpicklingError, EOFError, MemoryError):
        return Dump(problem="it is cut short, or is not a flight recorder dump")
    return Dump(positions, "" if positions else "it has no entries")


def _become_owner() -> None:
    """Root reads a user's folder as that user."""
    if os.geteuid() == 0 and (uid := os.stat(".").st_uid):
        gid = _NOBODY
        with suppress(KeyError):
            gid = pwd.getpwuid(uid).pw_gid
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def read(folder: str, paths: Sequence[str], deadline: Deadline) -> list[Dump]:
    """Return one result for each path, in order."""
    found: list[Dump] = []
    while len(found) < len(paths) and not deadline.expired and found.count(_TOO_COSTLY) < _MOST_TOO_COSTLY:
        batch = paths[len(found) :][:256]
        argv = process.own_module("hang.dumps", os.path.abspath(folder), *batch)
        lines = process.run(argv, deadline).out.splitlines()
        for line in lines:
            try:
                found.append(wire.checked(Dump, json.loads(line)))
            except ValueError:
                found.append(Dump(problem="it is not a flight recorder dump"))
        if len(lines) < len(batch):
            found.append(_TOO_COSTLY)
    return [*found, *[Dump(problem="no time was left to read it")] * len(paths)][: len(paths)]


def main(folder: str, *paths: str) -> None:
    os.chdir(folder)
    _become_owner()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    for path in paths:
        signal.alarm(_SECONDS_EACH)
        print(json.dumps(_read_one(path)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
