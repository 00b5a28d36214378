"""Decide which lines are parsed. A log line that has a stamp and none of the rules' keywords is only counted.

Nearly all of a kernel log is such lines, and parsing each takes ten times as long.
"""

from __future__ import annotations

import re

from slurm_gpuhealth.checks.kernel_log import KEYWORDS
from slurm_gpuhealth.explain import fabric_manager
from slurm_gpuhealth.explain.hosts import Hosts
from slurm_gpuhealth.explain.prefixes import ANY_PREFIX, HOST

# A whole entry of `journalctl -o json`. A message with unprintable bytes is an array of numbers, which hides keywords.
_JOURNAL_ENTRY = r'\{(?!.*: ?\[ ?\d)(?=.*"_TRANSPORT" ?: ?"kernel")[^{\n]*\}(?=\r?\n)'
_STAMPED = rf"(?:{ANY_PREFIX}|{_JOURNAL_ENTRY}).*"
_PREFIX = re.compile(ANY_PREFIX)
_LINES = re.compile(rf"(?:{_STAMPED}\n)+")
_LINE_OF_A_HOST = re.compile(rf"({HOST}): ({_STAMPED})\n")


def _lines_with_a_keyword(block: str) -> list[int]:
    """Return the offset in the block of each line that has a keyword."""
    starts = set()
    # The keywords are stripped because `find` is slow when the last character is as common as a blank.
    for keyword in map(str.rstrip, (*KEYWORDS, fabric_manager.KEYWORD)):
        at = block.find(keyword)
        while at >= 0:
            starts.add(block.rfind("\n", 0, at) + 1)
            at = block.find(keyword, block.index("\n", at))
    return sorted(starts)


def _skip_stamped_lines(block: str, at: int, stop: int, hosts: Hosts) -> int:
    """Return where the next line to parse starts, which is `stop` at the latest."""
    if hosts.current.awaits_a_name:
        return at
    while line := _LINE_OF_A_HOST.match(block, at, stop):
        reader = hosts.readers.get(line[1])
        if not reader or not reader.can_skip:
            return at
        reader.skip(line[2], 1)
        at = line.end()
    if hosts.current.can_skip and (lines := _LINES.match(block, at, stop)):
        # A line with a prefix starts a record of its own, so the line before it need not be kept.
        last = "" if _PREFIX.match(block, lines.end()) else lines[0][:-1].rpartition("\n")[2]
        hosts.current.skip(last, lines[0].count("\n"))
        return lines.end()
    return at


def feed_block(block: str, hosts: Hosts) -> None:
    """Give a block to `hosts`. The effect is that of feeding it every line, but faster."""
    at = 0
    for stop in (*_lines_with_a_keyword(block), len(block)):
        while at <= stop:
            at = _skip_stamped_lines(block, at, stop, hosts)
            if at == len(block):
                return
            end = block.index("\n", at)
            hosts.feed(block[at:end])
            at = end + 1
