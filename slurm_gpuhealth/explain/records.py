"""Put the lines of one text back together into records. A later line of a record never starts a message."""

from __future__ import annotations

import re

from slurm_gpuhealth.explain.file_names import LONGEST_PROCESS_NAME, tells_of_a_crash
from slurm_gpuhealth.explain.prefixes import Line

_LONGEST_RECORD = 8192
# Every stamp is at least this wide, and the margin of pasted text is seldom so.
_HANG = 12
_NAMED = re.compile(r"NVRM: Xid \([^()]{1,60}\): \d{1,6}, pid=\d{1,10}, name=")
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}")


def _length(text: str) -> int:
    return len(_ESCAPE.sub("?", text))


class Record:
    """One record, of which more lines may follow."""

    def __init__(self, head: Line, indent: int, seq: int, first: bool) -> None:
        self.head, self.message, self.seq = head, head.message, seq
        self._indent = indent
        self._may_have_lost_its_margin = first and indent == 0

    @property
    def awaits_a_name(self) -> bool:
        return self._room_in_name() >= 0

    def continues_with(self, text: str, indent: int, prefixed: bool) -> bool:
        """Whether the line is part of this record. dmesg and journalctl indent those by the width of the prefix."""
        if self.head.hang and indent - self._indent >= min(self.head.hang, _HANG):
            return not (prefixed and self._may_have_lost_its_margin and self._is_complete())
        return self._finishes_a_name(text)

    def _is_complete(self) -> bool:
        chosen_by_a_user = tells_of_a_crash(self.message) or "\n" in self.message
        return not chosen_by_a_user and _length(self.message) > LONGEST_PROCESS_NAME and self._room_in_name() < 0

    def _room_in_name(self) -> int:
        """How much of the process name in an Xid line can lie on the next line. Negative if none."""
        named = _NAMED.match(self.message)
        return LONGEST_PROCESS_NAME - 1 - _length(self.message[named.end() :][:100]) if named else -1

    def _finishes_a_name(self, text: str) -> bool:
        # Where later lines are not indented, a newline in a name must not cut off the payload.
        room = self._room_in_name()
        return room >= 0 and _length(text[:100].partition(", ")[0]) <= room

    def add(self, text: str) -> None:
        if len(self.message) < _LONGEST_RECORD:
            self.message += "\n" + text[:_LONGEST_RECORD]
