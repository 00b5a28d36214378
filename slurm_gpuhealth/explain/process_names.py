"""Drop the process names in nvidia-smi's output. Users choose them, and one with newlines can imitate any line.

A name lies between the line that opens it and the line that gives the memory of its process. A name can hold such a
line too, so the last one before the next name closes it. A name that imitates the end of one entry and the start of
the next still passes off what lies between as real.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slurm_gpuhealth.explain.file_names import tells_of_a_crash
from slurm_gpuhealth.explain.limits import Unreadable
from slurm_gpuhealth.explain.prefixes import HOST

_TAIL = 1 << 16  # how much of a block can belong to a name that ends in the next, with other hosts' lines between
_LINES_OF_A_FILE_NAME = 255
_LEAD = re.compile(rf"[ \t]*(?:({HOST}): )?[ \t]*")


class _Form(NamedTuple):
    before: re.Pattern[str]  # the host's line before the opener
    opener: re.Pattern[str]  # up to the name
    closer: re.Pattern[str]
    longest: int


_FORMS = (
    _Form(
        re.compile(r"Type {2,}: [A-Z+]{1,5}\s*\Z"),
        re.compile(r"Name +: "),
        re.compile(r"Used GPU Memory +: "),
        4096,
    ),
    _Form(
        re.compile(r"<type>[A-Z+]{1,5}</type>"),
        re.compile(r"<process_name>"),
        re.compile(r"<used_memory>"),
        4096,
    ),
    # The table shows only the end of a name, and the memory on the same line.
    _Form(
        re.compile(""),
        re.compile(r"\| +[0-9]+(?: +(?:N/A|[0-9]+)){1,3} +[CGM+]{1,5} {2,}"),
        re.compile(r".{0,100}(?:MiB|N/A) +\|\s*\Z"),
        150,
    ),
)


@dataclass
class _Name:
    form: _Form
    later_lines: list[int]  # that may be part of it
    size: int = 0
    is_closed: bool = False


def _lists_processes(text: str) -> bool:
    # The first test of each pair is the fast one.
    return ("Process" in text and bool(re.search("Process (?:ID|name)", text))) or ("<" in text and "<process_" in text)


class _Sieve:
    def __init__(self, text: str) -> None:
        self._lines: list[str | None] = list(text.split("\n"))
        self._names: dict[str | None, _Name] = {}  # by host
        self._before: dict[str | None, str] = {}
        self._last_crash = -_LINES_OF_A_FILE_NAME - 1

    def sift(self) -> str:
        for number, line in enumerate(self._lines[:]):
            self._line(number, line or "")
        return "\n".join(line for line in self._lines if line is not None)

    def _line(self, number: int, line: str) -> None:
        lead = _LEAD.match(line)
        assert lead  # it matches the empty string
        host, text = lead[1], line[lead.end() :]
        # In the text of one host, what looks like another's prefix is part of the name.
        owner = None if None in self._names else host
        name = self._names.get(owner)
        if not (name and not name.is_closed) and self._opens(number, host, lead[0], text):
            name = None
        elif name:
            self._continue(name, owner, number, text)
        if not name and tells_of_a_crash(line) and self._lines[number] == line:
            self._last_crash = number
        self._before[host] = text

    def _opens(self, number: int, host: str | None, lead: str, text: str) -> bool:
        # The file names in a kernel log must not pass the lines between them off as a process name.
        if number - self._last_crash <= _LINES_OF_A_FILE_NAME:
            return False
        for form in _FORMS:
            if (opener := form.opener.match(text)) and form.before.match(self._before.get(host, "")):
                is_closed = bool(form.closer.match(text))
                self._lines[number] = f"{lead}{opener[0]}-{' N/A |' if is_closed else ''}"
                self._names[host] = _Name(form, [], is_closed=is_closed)
                return True
        return False

    def _continue(self, name: _Name, owner: str | None, number: int, text: str) -> None:
        if name.form.closer.match(text):
            for piece in name.later_lines:
                self._lines[piece] = None
            name.later_lines, name.is_closed = [], True
            if name.form is _FORMS[-1]:  # the end of the name is on this line
                self._lines[number] = None
                return
        name.later_lines.append(number)
        name.size += len(text) + 1
        if name.size > name.form.longest:
            del self._names[owner]


def without_process_names(blocks: Iterable[str]) -> Iterator[str]:
    held = ""
    try:
        for block in blocks:
            text, held = held + block, ""
            if _lists_processes(text):
                text = _Sieve(text).sift()
            tail = text.rfind("\n", 0, max(0, len(text) - _TAIL)) + 1
            if _lists_processes(text[tail:]):
                text, held = text[:tail], text[tail:]
            if text:
                yield text
    except Unreadable:
        yield held
        raise
    if held:
        yield held
