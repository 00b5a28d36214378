"""Drop the lines that are only pieces of a file name.

The kernel logs a crash as `app[1]: segfault at ... in NAME[address+size]`. NAME can hold newlines and a whole
stamped Xid line, and `dmesg -r`, `-t` and `-S` do not indent them. The closing bracket gives them away: it
then ends a line that reports no crash.

Two forgeries still pass: a name built to look like a crash, an Xid and a second crash, and any line in a name if the
crash's bracket is as short as `[400000+1000]`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from slurm_gpuhealth.explain.limits import Unreadable
from slurm_gpuhealth.explain.prefixes import HOST

_OPENERS = ("segfault at ", "traps: ", ": unhandled ", "] bad frame in ")
_CLOSER = re.compile(r"\[(?:[0-9a-f]{1,16},)?[0-9a-f]{1,16}\+[0-9a-f]{1,16}\](?: likely on CPU [\w (),]{1,50})?\Z")
_END_OF_A_CLOSER = re.compile(r"\+[0-9a-f]{1,16}\].*")
_LEAD = re.compile(rf"\s*(?!traps: ){HOST}: ")
_LONGEST_NAME = 255  # bytes, and so lines
LONGEST_PROCESS_NAME = 15


def tells_of_a_crash(text: str) -> bool:
    # Spelled out, since this runs for every line.
    return _OPENERS[0] in text or _OPENERS[1] in text or _OPENERS[2] in text or _OPENERS[3] in text


def _closes(text: str) -> bool:
    """Whether the line ends with a crash's closing bracket.

    A bracket that fits in a process name, with a newline, does not count: a user could hide a real fault with it.
    """
    found = _CLOSER.search(text.rstrip()[-150:])
    return found is not None and len(found[0]) >= LONGEST_PROCESS_NAME


def _lead(text: str) -> str:
    found = _LEAD.match(text)
    return found[0].lstrip() if found else ""


def _may_end_a_name(block: str) -> bool:
    ends = _END_OF_A_CLOSER.finditer(block)
    lines = (block[block.rfind("\n", 0, end.start()) + 1 : end.end()] for end in ends)
    return any(not tells_of_a_crash(line) and _closes(line) for line in lines)


class Sieve:
    """Holds back the lines after a crash until it is clear that they are no file name."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._crash: str | None = None

    def release(self) -> str:
        held, self._held, self._crash = self._held, [], None
        return "\n".join([*held, ""])

    def sift(self, lines: Iterable[str]) -> str:
        """Take more lines, and return as one block those that are now known to be no part of a file name."""
        ready = []
        for text in lines:
            if tells_of_a_crash(text):
                ready += [self.release(), text, "\n"]
                self._crash = text
            elif self._crash is None:
                ready += [text, "\n"]
            elif "+" in text and _closes(text):
                # Other hosts' lines may lie between, and the name may go on, as it can hold such a bracket itself.
                lead = _lead(text) if _lead(self._crash) == _lead(text) else ""
                ready += [kept + "\n" for kept in self._held if lead and _lead(kept) != lead]
                self._held = []
            elif len(self._held) >= _LONGEST_NAME or len(text) > 8 * _LONGEST_NAME:
                ready += [self.release(), text, "\n"]
            else:
                self._held.append(text)
        return "".join(ready)


def without_file_names(blocks: Iterable[str]) -> Iterator[str]:
    sieve = Sieve()
    try:
        for block in blocks:
            start, *last = block[:-1].rsplit("\n", _LONGEST_NAME + 1)
            if len(last) <= _LONGEST_NAME or _may_end_a_name(block):
                yield sieve.sift(block.split("\n")[:-1])
                continue
            # Nothing is dropped here, and only a crash near the end can reach into the next block.
            yield sieve.release()
            if tells_of_a_crash(block[len(start) :]):
                yield from (start + "\n", sieve.sift(last))
            else:
                yield block
    except Unreadable:
        yield sieve.release()
        raise
    yield sieve.release()
