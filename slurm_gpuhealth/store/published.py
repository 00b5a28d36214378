"""Jobs' records in a directory that all nodes share. Root owns the folders, so no user can plant a link in them.

A record is at record_dir/(ID // 10000)/ID/NODE.RESTART.json, and only the job's owner and root can read it.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import files

_PER_FOLDER = 10_000
MAX_SIZE = 1_000_000


def folder_of(top: str, job: int) -> str:
    return os.path.join(top, str(job // _PER_FOLDER), str(job))


def _path(top: str, node: str, record: Mapping[str, Any]) -> str:
    return os.path.join(folder_of(top, record["id"]), f"{node}.{record.get('restart', 0)}.json")


def check(top: str) -> None:
    if why := files.why_untrusted(os.stat(top)):
        raise OSError(0, why)


def write(top: str, node: str, record: Mapping[str, Any]) -> None:
    path = _path(top, node, record)
    for folder in (os.path.dirname(os.path.dirname(path)), os.path.dirname(path)):
        with suppress(FileExistsError):
            os.mkdir(folder)
            os.chmod(folder, 0o755)
        check(folder)
    files.replace(path, json.dumps({"schema": 1, "node": node, **record}), 0o400, owner=record["uid"])


def remove(top: str, node: str, record: Mapping[str, Any]) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path := _path(top, node, record))
        with suppress(OSError):  # this succeeds once the folder is empty
            os.rmdir(os.path.dirname(path))
            os.rmdir(os.path.dirname(os.path.dirname(path)))


def read(top: str, job: int) -> dict[tuple[int, str], Any]:
    """Return a job's records, by restart count and node.

    The job's owner can change a file, so a record may be any JSON value. It is None if it cannot be parsed.
    """
    folder, found = folder_of(top, job), dict[tuple[int, str], Any]()
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if named := re.fullmatch(r"(.+)\.([0-9]{1,9})\.json", name):
            with open(os.path.join(folder, name), "rb") as file:
                try:
                    found[int(named[2]), named[1]] = json.loads(file.read(MAX_SIZE))
                except (ValueError, RecursionError):
                    found[int(named[2]), named[1]] = None
    return found
