"""The child that touches persist_dir. Arguments: "read" DIR NAME, or "write" DIR NAME SOURCE and the known stores.

A snapshot is one line of JSON that names its format, its store and the SHA-256 of the rest, and then the rest.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import files
from slurm_gpuhealth.errors import StoreError
from slurm_gpuhealth.sources.child import say, serve

FORMAT = 1
MAX_SIZE = 8_000_000
_DAMAGED = "it is damaged; move it away, and gpuhc will write a new one"


def pack(store: str, body: str) -> str:
    header = {"format": FORMAT, "store": store, "sha256": hashlib.sha256(body.encode()).hexdigest()}
    return f"{json.dumps(header)}\n{body}"


def _load(folder: int, name: str) -> dict[str, Any] | None:
    try:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except FileNotFoundError:
        return None
    info = os.fstat(fd)
    if problem := files.why_untrusted(info) if stat.S_ISREG(info.st_mode) else "it is not a plain file; move it away":
        raise StoreError(problem)
    with open(fd, "rb") as file:
        first, _, body = file.read(MAX_SIZE + 1000).partition(b"\n")
    try:
        header = json.loads(first)
        if header["format"] != FORMAT:
            raise StoreError("another release wrote it; upgrade gpuhc")
        if header["sha256"] != hashlib.sha256(body).hexdigest():
            raise StoreError(_DAMAGED)
        return {"store": str(header["store"]), "content": json.loads(body)}
    except (KeyError, TypeError, ValueError):
        raise StoreError(_DAMAGED) from None


def _replace(folder: int, name: str, source: str) -> None:
    temporary = f".{name}.new"  # one name, so that abandoned children leave one file at most
    with suppress(FileNotFoundError):
        os.unlink(temporary, dir_fd=folder)
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with open(fd, "wb") as file, open(source, "rb") as local:
        if problem := files.why_untrusted(os.fstat(fd)):
            raise StoreError(f"a new file there could not be trusted, as with root_squash: {problem}")
        file.write(local.read())
        file.flush()
        os.fsync(fd)
    os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    with suppress(OSError):  # not every file system can sync a directory
        os.fsync(folder)


def _work(args: list[str]) -> None:
    action, directory, name, *rest = args
    try:
        folder = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        if problem := files.why_untrusted(os.fstat(folder)):
            raise StoreError(f"its directory is not safe: {problem}")
        found = _load(folder, name)
        if action == "read" or (found and found["store"] not in rest[1:]):
            say(found=found)
        else:
            _replace(folder, name, rest[0])
    except OSError as error:
        say(problem=error.strerror)
    except StoreError as error:
        say(problem=str(error))


if __name__ == "__main__":
    serve(_work)
