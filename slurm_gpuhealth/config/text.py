"""Read a file that a person wrote, and parse the config's TOML."""

from __future__ import annotations

import os
import re
import stat
import sys
from typing import Any

from slurm_gpuhealth.files import why_untrusted

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SIZE = 1 << 20


def _encoding(data: bytes) -> str:
    import chardet  # only for text that is not ASCII, since loading it takes as long as a whole Prolog

    return chardet.detect(data, include_encodings=("utf-8", "utf-8-sig", "utf-16", "cp1252"))["encoding"] or "utf-8"


def read_trusted(file: str) -> str:
    """Return the text of a small file. Raises ValueError also if root is reading it and others can write it."""
    return read_small(file, trusted=True)


def read_small(file: str, *, trusted: bool = False) -> str:
    """Return the text of a small file, in any common encoding. Raises ValueError if it cannot be read."""
    try:
        with open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as stream:
            info = os.fstat(stream.fileno())
            if not stat.S_ISREG(info.st_mode):
                raise ValueError("it is not a regular file")
            if trusted and (why := why_untrusted(info)):
                raise ValueError(f"root does not trust this file: {why}")
            data = stream.read(MAX_SIZE + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_SIZE:
        raise ValueError("it is larger than the limit of 1 MiB")
    text = data.decode("ascii" if data.isascii() else _encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str) -> dict[str, Any]:
    if not text.strip("\0 \t\n"):
        # Read as valid, it would turn dry_run off.
        raise ValueError(
            "it is empty, perhaps after a failed copy; restore it, or write dry_run = false in it to use the defaults"
        )
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n") if place else text.rstrip().split("\n")
        line = lines[int(place[1]) - 1 if place else -1].strip()
        line = re.sub(r"(://|OTEL_\w+=|[Bb]earer ).*", r"\1...", line)  # what follows may be a secret
        raise ValueError(f"not valid TOML: {error}: {line[:80]!r}{_syntax_hint(line, str(error))}") from None


def _syntax_hint(line: str, error: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d\u00a0]", line):
        return '; retype its curly quotes or no-break spaces as " and plain spaces'
    if "overwrite" in error or "twice" in error:
        return "; it is set twice, so remove one"
    if bare := re.fullmatch(r"[\w.-]+\s*=\s*([^\s\"'\[{#]+)\s*(#.*)?", line):
        word = bare[1]
        return f"; write {word.lower()}" if word.lower() in ("true", "false") else f'; text needs quotes: "{word}"'
    return ""
