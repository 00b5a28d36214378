"""The format of a step timer's files. Users can write them, so a reader must expect any bytes.

A job's folder has `rankN.json` for each rank. A new run takes over the files of the one before, so they do not pile
up. `NODE/LOCAL_RANK` holds a rank's number, by which a node finds its own files among thousands. gpuhc never removes
the folders of old jobs.
"""

from __future__ import annotations

import json
import os
import re
import stat
from array import array
from collections.abc import Sequence
from typing import NamedTuple

KEPT_STEPS = 512
MAX_SIZE = 32_000
MAX_RANKS = 1 << 17
MICROSECONDS = 1_000_000
_FORMAT = 1
_LONGEST = 10**13


class Rank(NamedTuple):
    number: int
    world: int
    node: str
    gpu: str = ""  # as Slurm numbers it
    uuid: str = ""
    restart: int = 0  # how often the job had been requeued
    launch: str = ""  # Slurm's job step


class Record(NamedTuple):
    rank: Rank
    time: int  # of the last step, by its own node's clock
    first: int  # the number of the first step that is kept, counted from the timer's start
    totals: Sequence[int]  # the microseconds of each step
    works: Sequence[int]  # and those of them in which the rank did not wait for a collective

    @property
    def end(self) -> int:
        return self.first + len(self.totals)


def job_folder(steps_dir: str, job: int | str, uid: int) -> str:
    """Return a job's folder. Its name has the uid, because job ids are reused and another user's is not writable."""
    return os.path.join(steps_dir, f"{job}.{uid}")


def file_name(rank: int) -> str:
    return f"rank{rank}.json"


def encode(record: Record) -> str:
    fields = {"format": _FORMAT, **record._asdict(), "rank": record.rank._asdict()}
    return json.dumps(fields, separators=(",", ":"))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < _LONGEST


def _decode(data: bytes) -> Record:
    try:
        fields = json.loads(data)
        if fields["format"] != _FORMAT:
            raise ValueError
        rank = Rank(*(fields["rank"][name] for name in Rank._fields))
        record = Record(
            rank, fields["time"], fields["first"], array("q", fields["totals"]), array("q", fields["works"])
        )
        if (
            all(map(_is_count, (rank.number, rank.world, rank.restart, record.time, record.first)))
            and all(type(text) is str and len(text) <= 255 for text in (rank.node, rank.gpu, rank.uuid, rank.launch))
            and rank.number < rank.world <= MAX_RANKS
            and len(record.totals) <= KEPT_STEPS
            and all(0 <= work <= total < _LONGEST for work, total in zip(record.works, record.totals, strict=True))
        ):
            return record
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    raise OSError(0, "it is not a step timer's file")


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(0, "it is not a regular file")
        if len(data := os.read(fd, MAX_SIZE + 1)) > MAX_SIZE:
            raise OSError(0, "it is too large for a step timer's file")
        return data
    finally:
        os.close(fd)


def read(folder: str, rank: int) -> Record:
    """Return one rank's record. Raises OSError if the file is unreadable or damaged."""
    record = _decode(_read(os.path.join(folder, file_name(rank))))
    if record.rank.number != rank:
        raise OSError(0, "it belongs to another rank")
    return record


def read_all(folder: str) -> tuple[list[Record], dict[int, str]]:
    """Return the folder's records, and the problem with each unusable file, by rank."""
    names = (re.fullmatch(r"rank(0|[1-9][0-9]{0,5})\.json", name) for name in os.listdir(folder))
    found, problems = [], {}
    for rank in sorted(int(name[1]) for name in names if name)[:MAX_RANKS]:
        try:
            found.append(read(folder, rank))
        except OSError as error:
            problems[rank] = error.strerror or "it cannot be read"
    return found, problems


def read_local(folder: str, node: str, local_rank: int) -> Record:
    number = _read(os.path.join(folder, node, str(local_rank)))
    if not re.fullmatch(b"[0-9]{1,6}", number) or (record := read(folder, int(number))).rank.node != node:
        raise OSError(0, "its rank is not on this node")
    return record
