"""Turn bytes, as people save and paste them, into blocks of clean whole lines."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

from slurm_gpuhealth.explain.limits import MAX_LINE, MIB, Unreadable
from slurm_gpuhealth.sources.load_tools.gpu_burn import thinned

_BLOCK = 1 << 18
# Only Unicode: a process name can hold any bytes, and must not change how the rest of the log is read.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE = 4096
_MOST_RUNS_OF_NULS = 8  # in the sample; a crash leaves one, and a program or an archive has many
_COLOUR = re.compile(r"\x1b(?:\[[0-9;:]{0,40}[mK]|\[\?[0-9]{1,4}[hl]|\(B)")
_QUOTE = re.compile(r"\n[ \t>][ \t>]{0,80}(?<=>)")  # the first character stands apart, so most lines fail at once
# A crash leaves NULs in a log, files that were joined keep their marks, and json-seq starts a record with RS.
_INVISIBLE = ("\0", "\ufeff", "\u200b", "\x1e", "\x1a")


class _Unzipped(io.RawIOBase):
    """The bytes of a file that may be gzipped. Damage ends them without an error, so that all before it is read."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        self.is_damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer even from a slow pipe, so that `peek` gives a whole sample."""
        view, size = memoryview(buffer), 0
        try:
            while not self.is_damaged and size < len(view) and (count := self._source.readinto1(view[size:])):
                size += count
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.is_damaged = True
        return size


def _decoded(file: io.BufferedReader) -> Iterator[str]:
    import chardet  # slow to load, and `gpuhc explain 79` does not need it

    unzipped = _Unzipped(file)
    data = io.BufferedReader(unzipped, _BLOCK)
    found = chardet.detect(data.peek(), max_bytes=_SAMPLE, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    # chardet names no encoding for text that is full of colour codes or NULs.
    text = io.TextIOWrapper(data, found["encoding"] or "utf-8", errors="replace", newline="\n")
    block = text.read(_BLOCK)
    if len(re.findall("\0+", block[:_SAMPLE])) > _MOST_RUNS_OF_NULS:
        raise Unreadable("not recognised: it is binary, and not gzip")
    while block:
        yield block
        block = text.read(_BLOCK)
    if unzipped.is_damaged:
        raise Unreadable("the gzip data is cut short or damaged")


def _clean(text: str) -> str:
    for char in _INVISIBLE:
        if char in text:  # many times faster than a `replace` that finds nothing
            text = text.replace(char, "")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\xa0" in text:
        text = text.replace("\xa0", " ")
    if ">" in text:
        # Quoting becomes indentation. Removing it would let a file name undo the indentation that gives it away.
        text = _QUOTE.sub(lambda quote: quote[0].replace(">", " "), "\n" + text)[1:]
    return text


def blocks(file: io.BufferedReader) -> Iterator[str]:
    """Yield the file's text in blocks, each of which ends with a newline. Raises Unreadable."""
    unfinished, line_end = "", ""
    for block in _decoded(file):
        text = unfinished + block
        # A process name can hold a CR, so one ends a line only where nothing else does.
        line_end = line_end or next((char for char in "\n\r" if char in text), "")
        if line_end == "\r":
            text = text.replace("\r", "\n")
        if len(text) > MAX_LINE and text.find("\n", 0, MAX_LINE + 1) < 0:
            raise Unreadable(f"a line is longer than the limit of {MAX_LINE // MIB} MiB")
        end = text.rfind("\n") + 1
        unfinished = text[end:]
        if len(unfinished) > _BLOCK and "%  proc'd: " in unfinished:
            unfinished = thinned(unfinished)  # gpu_burn ends a line only after each tenth of its run
        yield _clean(text[:end])
    yield _clean(unfinished + "\n")
