"""Find a kernel message behind a prefix that `prefixes` does not know, such as that of `grep -n` or of another tool.

Every rule matches more than the 15 bytes of a process name, so a name cannot forge a message wherever the search stops.
A file's path is long enough to forge one. So inside a line that is already a kernel message, a second message counts
only if nothing but tags such as `kernel: ` come before it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_gpuhealth.checks.unread_lines import has_users_text
from slurm_gpuhealth.checks.xid import ADDRESS
from slurm_gpuhealth.explain import prefixes
from slurm_gpuhealth.explain.prefixes import Line

_LONGEST_LEAD = 500
_START = re.compile(
    r"(?<![\w-])(?:NVRM: |nvidia(?:-nvswitch\d+)?: |mce: |EDAC MC|Memory failure: |nvme nvme|XFS \(|EXT4-fs \("
    rf"|[a-z][\w-]{{1,30}} {ADDRESS}[: ]|(?:\{{\d+\}})?\[Hardware Error\]|Kernel panic - "
    r"|INFO: task |BUG: |Oops: |RIP: 0010|general protection fault|---\[ end|(?<!\? )(?<!\.)[\w.]+\+0x[0-9a-f]+/0x)"
)
_STAMP = re.compile(rf"(?<=[-:|\s])(?:{prefixes.DATED})")
_TAGS = re.compile(r"(?:[^\s\[\]]{1,60} {0,3}: ?|\[[^\]]{1,60}\]:? ?){1,8}")
_FROM_USER_SPACE = re.compile(
    r"\b(?:user|daemon|auth|local[0-7]) {0,3}: {0,3}(?:emerg|alert|crit|err|warn|notice|info|debug)"
)
_END_OF_QUOTE = r"(?=\s*(?:[,}\])]\s*[\"'{}\])]|[}\]).]*\Z|\s\w+=))"


def behind_a_stamp(text: str) -> Line | None:
    """Parse from the first stamp that is known, which also tells the host and whether the kernel wrote the line."""
    found = _STAMP.search(text[:_LONGEST_LEAD])
    if not found or has_users_text(text[: found.start()]) or _START.search(text[: found.start()]):
        return None
    line = prefixes.parse(text[found.start() :])
    return line._replace(kernel=False) if _FROM_USER_SPACE.search(text[: found.start()]) else line


def message_in(text: str, *, is_a_message: bool) -> str | None:
    """Return the kernel message in `text`, or None if user space wrote it.

    If no message starts later in the text, all of the text is returned.
    """
    first = text.partition("\n")[0]
    found = _START.search(first[:_LONGEST_LEAD])
    lead = text[: found.start()] if found else ""
    if _FROM_USER_SPACE.search(lead) and not is_a_message:
        return None
    if not lead or has_users_text(lead.replace("]: ", "] ")) or (is_a_message and not _TAGS.fullmatch(lead)):
        return text
    message = text[len(lead) :]
    return re.split(re.escape(lead[-1]) + _END_OF_QUOTE, message, maxsplit=1)[0] if lead[-1] in "\"'" else message


def quoted_in(document: object) -> Iterator[str]:
    """Yield the strings of another tool's JSON that hold a kernel message."""
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += reversed(list(value.values()) if isinstance(value, dict) else value)
        elif isinstance(value, str) and "NVRM: " in value:
            yield value
