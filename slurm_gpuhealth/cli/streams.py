"""The standard streams. A command goes on when their reader leaves, and they follow NO_COLOR and COLUMNS."""

from __future__ import annotations

import io
import os
import re
import sys
from typing import Any, TextIO

from slurm_gpuhealth.errors import GpuhcError

_STYLE = re.compile(r"\033\[[0-9;]*m")
_NARROWEST, _WIDEST = 20, 10_000


class _Output(io.FileIO):
    """Discards what it is given once a write has failed."""

    has_failed = False

    def write(self, data: Any) -> int:
        if not self.has_failed:
            try:
                return super().write(data)
            except OSError as error:
                self.has_failed = True
                # A reader that leaves has seen enough. A full disk loses output that someone wanted.
                if self is _raw_stdout() and not isinstance(error, BrokenPipeError):
                    raise GpuhcError(f"cannot write the output: {error.strerror}") from None
        return len(data)


def _raw_stdout() -> object:
    return getattr(getattr(sys.stdout, "buffer", None), "raw", None)


class _Colourless(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(_STYLE.sub("", text))
        return len(text)


def _guarded(stream: TextIO | None) -> TextIO:
    """Python gives None for a stream that was closed at its start, as with `>&-`."""
    raw = _Output(stream.fileno() if stream else _placeholder(), "w", closefd=False)
    raw.has_failed = stream is None
    wrapper = _Colourless if os.environ.get("NO_COLOR") else io.TextIOWrapper
    return wrapper(io.BufferedWriter(raw), stream.encoding if stream else "utf-8", "replace", line_buffering=True)


def _placeholder() -> int:
    """Take the lowest free descriptor, so that no store or lock becomes a standard stream. Reading it fails."""
    descriptor = os.open(os.devnull, os.O_WRONLY)
    os.set_inheritable(descriptor, True)
    return descriptor


def install() -> None:
    """A stream that a calling program has replaced is left as it is."""
    if sys.stdin is None:
        sys.stdin = open(_placeholder(), closefd=False)  # noqa: SIM115
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr)
    if columns() is None:
        os.environ.pop("COLUMNS", None)  # at a width of 0, Rich prints nothing


def columns() -> int | None:
    """Return the width that COLUMNS asks for, or None if it names no usable one."""
    text = os.environ.get("COLUMNS", "")
    return int(text) if re.fullmatch("[0-9]{1,5}", text) and _NARROWEST <= int(text) <= _WIDEST else None


def has_a_reader() -> bool:
    """Say whether stdout can still be written. A command that prints forever must ask, since no error stops it."""
    raw = _raw_stdout()
    return not (isinstance(raw, _Output) and raw.has_failed)
