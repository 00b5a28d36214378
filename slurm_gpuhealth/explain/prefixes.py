"""What dmesg, journalctl, syslog and /dev/kmsg put before a kernel message."""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_gpuhealth.checks.xid import ADDRESS
from slurm_gpuhealth.sources.kmsg import unescape

HOST = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}"
_CLOCK = r"\d\d:\d\d:\d\d"
_DELTA = r"< {0,8}\d{1,10}\.\d{6}>"
UPTIME = rf"\[ {{0,8}}\+?\d{{1,10}}\.\d{{6}}(?: {_DELTA})?\]"
# The names of days and months are translated. Web servers stamp their logs as `dmesg -T` does, and add a level.
_CTIME = (
    rf"\[[^\s\]]{{1,12}} {{1,2}}[^\s\]]{{1,12}} {{1,2}}\d\d? {_CLOCK} \d{{4}}(?: {_DELTA})?\]"
    r"(?! \[?(?:INFO|DEBUG|ERROR|WARN)\b| \[(?:error|warn|notice|info|debug)\])"
)
_ISO = rf"\d{{4}}-\d\d-\d\dT{_CLOCK},\d{{6}}[+-]\d\d:?\d\d"
_STAMP = rf"(?:{UPTIME}|{_CTIME}|{_ISO}|\[{_DELTA}\]|\[[^\s\]\d]{{3,8}} {{0,2}}\d\d? \d\d:\d\d\])"
_CALLER = r"(?: ?\[ {0,8}[TC]\d{1,10}\])?"
_DATE = (
    rf"(?:[^\s:]{{1,12}} {{1,2}}\d\d? (?:\d{{4}} )?{_CLOCK}(?:\.\d{{1,9}})?"
    rf"|\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:\.\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d)?"
    rf"|\S{{2,8}} \d{{4}}-\d\d-\d\d {_CLOCK} \S{{1,6}}|\d{{10}}\.\d{{6}})"
)

_KMSG = re.compile(r"(?P<priority>\d{1,4}),\d{1,20},(?P<microseconds>\d{1,20}),[^;\s]{1,100};")
_LEVEL = "(?:emerg|alert|crit|err|warn|notice|info|debug)"
_PRIORITY = rf"(?:<(?P<priority>\d{{1,4}})>|(?P<facility>[a-z0-9]{{3,8}}) {{0,3}}:{_LEVEL} {{0,3}}: )"
_DMESG_STAMP = rf"(?P<stamp>{_STAMP}){_CALLER}(?: |\Z)"
_DMESG = re.compile(rf"{_PRIORITY}?(?:{_DMESG_STAMP})?")
# grep puts a file's name first. The bare tag is what is left when someone cuts the date off.
_SYSLOG = re.compile(
    rf"(?:/[\w./-]{{1,200}}:)?(?:<\d{{1,3}}>(?:1 )?)?(?P<date>{_DATE}) (?:(?P<host>{HOST}) )?"
    r"(?:(?P<kernel>(?:kern\.\w{3,7} )?kernel(?:: ?| - - - ))|[^\s:]{1,100}: )"
)
_MONOTONIC = re.compile(rf"(?:(?P<date>{UPTIME}) (?P<host>{HOST}) )?(?P<kernel>kernel: )")
# Whatever `parse` takes off, without the groups, so that it can be part of another pattern.
ANY_PREFIX = re.sub(
    r"\(\?P<\w+>", "(?:", "|".join((_DMESG_STAMP, _KMSG.pattern, _SYSLOG.pattern, _PRIORITY, _MONOTONIC.pattern))
)
DATED = re.sub(r"\(\?P<\w+>", "(?:", "|".join((_DMESG_STAMP, _KMSG.pattern, _SYSLOG.pattern)))
_INNER_STAMP = re.compile(rf"{UPTIME}{_CALLER} ?")
_SECONDS = re.compile(r"(\d\d?)(?: \d{4})?[ T](\d\d):(\d\d):(\d\d)|(?<![+\d])(\d+\.\d{6})(?![\d>])")
# How messages start that only a kernel writes. Without a stamp, nothing else shows that a file is a kernel log.
_KERNEL_WORDS = re.compile(
    r"NVRM: |nvidia-(?:nvswitch\d|peermem|modeset|uvm|nvlink)|Linux version \d|mce: |EDAC MC\d|Memory failure: 0x"
    rf"|[\w-]{{1,30}} {ADDRESS}[: ]|ACPI: |EXT4-fs \(|XFS \(|usb \d+-[\d.]+: |audit: type=\d|IPv6: ADDRCONF"
    r"|Out of memory: Kill|Memory cgroup out of memory: |.{0,60}\[\d{1,10}\]: segfault at |kern: +[a-z]{3,7}: "
)
# Syslog writes a T between the day and the time, and has no level where the host should be.
_OF_A_PROGRAMS_LOG = re.compile(r"\d{4}-\d\d-\d\d |\S+ (?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)\b")


class Line(NamedTuple):
    message: str
    prefixed: bool = False
    kernel: bool = True  # as far as the prefix says
    hang: int = 0  # how far the later lines of its record are indented
    host: str | None = None
    seconds: float | None = None  # only differences mean anything
    may_quote: bool = False  # it is from a program's own log, which may quote the kernel


def sounds_like_the_kernel(message: str) -> bool:
    return bool(_KERNEL_WORDS.match(message))


def _seconds(stamp: str | None) -> float | None:
    """Return a time stamp in seconds, from any origin.

    Months are ignored, as their names are translated. So two lines on either side of a month's end seem far apart.
    """
    found = _SECONDS.search(stamp or "")
    if not found:
        return None
    if found[5]:
        return float(found[5])
    day, hour, minute, second = map(int, found.groups()[:4])
    return ((day * 24 + hour) * 60 + minute) * 60 + second


def parse(text: str) -> Line:
    """Parse a line that has no indentation. One known prefix is taken off, and all the rest is the message."""
    if found := _KMSG.match(text):
        message = unescape(text[found.end() :].encode(errors="replace"))
        return Line(message, True, int(found["priority"]) < 8, seconds=int(found["microseconds"]) / 1e6)
    if found := _SYSLOG.match(text) or _MONOTONIC.match(text):
        inner = _INNER_STAMP.match(text, found.end())
        message = text[(inner or found).end() :].replace("#012", "\n")
        line = Line(message, True, bool(found["kernel"]), found.end(), found["host"], _seconds(found["date"]))
        return line._replace(host=None, may_quote=True) if not line.kernel and _OF_A_PROGRAMS_LOG.match(text) else line
    found = _DMESG.match(text)
    if not found or not found.end():
        return Line(text)
    kernel = int(found["priority"] or 0) < 8 and found["facility"] in (None, "kern")
    return Line(text[found.end() :], True, kernel, found.end(), seconds=_seconds(found["stamp"]))
