"""Carry facts from a process of the job's owner to the caller, who may be root and trusts none of it."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from slurm_gpuhealth.model.text import one_line

T = TypeVar("T")

_MARK = "gpuhc-hang"
# srun passes on a task's output in pieces of 1,024 bytes, between which other tasks' lines can come.
_PIECE = 700
_LARGEST = 1 << 63


def lines(sender: str, value: object) -> Iterator[str]:
    packed = base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()
    return (f"{_MARK} {sender} {packed[start : start + _PIECE]}" for start in range(0, len(packed), _PIECE))


@cache
def _field_types(kind: Any) -> list[Any]:
    return list(get_type_hints(kind).values())


def checked(kind: Any, value: Any) -> Any:
    """Return JSON data as a value of that type, with each text made one short line. Raises ValueError."""
    if kind is str and isinstance(value, str):
        return one_line(value, 200)
    if type(value) is kind is bool or (kind in (int, float) and type(value) in (int, kind) and 0 <= value < _LARGEST):
        return value
    if isinstance(kind, UnionType):
        return None if value is None else checked(get_args(kind)[0], value)
    if isinstance(value, list) and get_origin(kind) is tuple:
        item = get_args(kind)[0]
        return tuple(checked(item, one) for one in value)
    if isinstance(value, list) and hasattr(kind, "_fields"):
        return kind(*(checked(field, one) for field, one in zip(_field_types(kind), value, strict=True)))
    raise ValueError("a value is not of the expected type")


def read(output: str, senders: Iterable[str], kind: type[T], limit: int) -> dict[str, T]:
    """Return the valid answers in the output, by sender. Together they may unpack to `limit` bytes."""
    pieces: dict[str, list[str]] = {sender: [] for sender in senders}
    for line in output.splitlines():
        if line.startswith(_MARK) and len(words := line.split(" ", 2)) == 3 and words[1] in pieces:
            pieces[words[1]].append(words[2])
    answers = {}
    for sender, own in sorted(pieces.items(), key=lambda item: sum(map(len, item[1]))):
        try:
            text = zlib.decompressobj().decompress(base64.b64decode("".join(own)), max(1, limit))
            limit -= len(text)
            answers[sender] = checked(kind, json.loads(text))
        except (ValueError, RecursionError, zlib.error):
            continue
    return answers
