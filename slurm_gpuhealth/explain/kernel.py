"""Judge the kernel messages of one text, which can be those of many hosts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from slurm_gpuhealth.checks import unread_lines
from slurm_gpuhealth.checks.kernel_log import KEYWORDS, Scanner
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain import embedded
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.explain.prefixes import Line, sounds_like_the_kernel
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.readings import KernelRecord

# One record of three lines, which some loggers stamp one by one.
_NOTICE = "NVRM: The NVIDIA GPU "
_REST_OF_NOTICE = ("NVRM: (PCI ID: ", "NVRM: fallen off the bus")
_MENTION = re.compile(r"\bS?X(?:id|ID)(?: error| code)?[ :=#]{1,3}[0-9]{1,5}\b")
# The driver logs this heading just before an Xid 119, which an excerpt may have lost.
_GSP_TIMEOUT = re.compile(r"NVRM: (?:GPU\d+ )?\w{10,}: \*{5,} GSP Timeout \*")
_LINES_OF_A_NAME = 8  # a process name can hold newlines


def journal_line(entry: dict[str, Any]) -> Line | None:
    """Return an entry of `journalctl -o json` if the kernel wrote it. What root writes has another facility."""
    if entry.get("_TRANSPORT") != "kernel" or entry.get("SYSLOG_FACILITY", "0") != "0":
        return None
    message, host, stamp = entry.get("MESSAGE"), entry.get("_HOSTNAME"), str(entry.get("__REALTIME_TIMESTAMP"))
    if isinstance(message, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in message):
        message = bytes(message).decode(errors="replace")
    if not isinstance(message, str):
        return None
    seconds = int(stamp) / 1e6 if stamp.isdecimal() and len(stamp) < 20 else None
    return Line(message, True, host=host[:253] if isinstance(host, str) else None, seconds=seconds)


def dmesg_lines(document: dict[str, Any]) -> Iterator[Line]:
    """Yield the kernel's own entries in `dmesg --json`. With -x the facility has a key of its own.

    Any other tool's document gives the kernel messages that it quotes.
    """
    entries = document.get("dmesg")
    if "dmesg" not in document and "_TRANSPORT" not in document:
        yield from (Line(text) for text in embedded.quoted_in(document))
    for entry in entries if isinstance(entries, list) else []:
        if isinstance(entry, dict) and isinstance(entry.get("msg"), str):
            kernel = entry["fac"] == "kern" if "fac" in entry else entry.get("pri") in range(8)
            seconds = entry.get("time")
            yield Line(entry["msg"], True, kernel, seconds=seconds if isinstance(seconds, float) else None)


class _Host:
    def __init__(self, config: Config) -> None:
        self.scanner = Scanner(config)
        self._seconds = 0.0
        self._notice = ""

    def feed(self, message: str, seq: int, seconds: float | None) -> None:
        if self._notice and message.startswith(_REST_OF_NOTICE):
            message = f"{self._notice}\n{message}"
        self._notice = message[:300] if message.startswith(_NOTICE) and "fallen off" not in message else ""
        self._seconds = self._seconds if seconds is None else seconds
        # A negative age keeps the differences, and makes no line of a saved log stale.
        self.scanner.feed(KernelRecord(seq, -self._seconds, message))


class KernelMessages:
    def __init__(self, config: Config, budgets: Budgets) -> None:
        self._config, self._budgets = config, budgets
        self._hosts: dict[str | None, _Host] = {}
        self.recognised = False
        self._has_no_stamps = False  # as from `dmesg -t`, so that each line without a prefix is a message
        self._last_message: int | None = None
        self._mention: Finding | None = None  # the first line of other text that names an Xid
        self._gsp_timeouts: dict[str | None, Finding] = {}  # by host

    def feed(self, line: Line, message: str, seq: int) -> None:
        """Judge one record. `line` is its first line, and `message` its whole text, with any later lines."""
        has_keyword = any(map(message.__contains__, KEYWORDS))
        is_bare = not line.prefixed and (self._has_no_stamps or sounds_like_the_kernel(message))
        may_hide_a_stamp = not line.prefixed and not self._has_no_stamps and (has_keyword or not self.recognised)
        if may_hide_a_stamp and (inner := embedded.behind_a_stamp(message)):
            line, message, is_bare = inner, inner.message, False
        if not line.kernel and not line.may_quote:
            return
        is_a_message = line.kernel and (line.prefixed or is_bare)
        self.recognised = self.recognised or is_a_message
        self._has_no_stamps = self._has_no_stamps or is_bare
        follows_a_message = self._last_message is not None and seq - self._last_message <= _LINES_OF_A_NAME
        self._last_message = seq if is_a_message else self._last_message
        if not has_keyword or (found := embedded.message_in(message, is_a_message=is_a_message)) is None:
            return
        if found != message and sounds_like_the_kernel(found) and not unread_lines.has_users_text(found):
            self.recognised = True
        is_prose = not is_a_message and not follows_a_message and not line.may_quote and found == message
        self._scan(line, found, seq, mentions_an_xid=is_prose and bool(_MENTION.search(found)))

    def _scan(self, line: Line, message: str, seq: int, *, mentions_an_xid: bool) -> None:
        if line.host not in self._hosts:
            self._budgets.hosts.spend(line.host is not None)
            self._hosts[line.host] = _Host(self._config)
        host = self._hosts[line.host]
        before = host.scanner.size
        host.feed(message.rstrip(), seq, line.seconds)
        if mentions_an_xid and not self._mention and not unread_lines.has_users_text(message):
            self._mention = unread_lines.quoted(message)
        if _GSP_TIMEOUT.match(message):
            self._gsp_timeouts.setdefault(line.host, unread_lines.quoted(message))
        self._budgets.findings.spend(host.scanner.size - before)

    def findings(self) -> Iterator[tuple[str | None, Finding]]:
        found = [(name, finding) for name, host in self._hosts.items() for finding in host.scanner.findings()]
        explained = {name for name, f in found if f.tag in ("xid119", unread_lines.CODE) or f.status is Status.FAILURE}
        found += [(name, finding) for name, finding in self._gsp_timeouts.items() if name not in explained]
        # A bug report has each message twice: from syslog, with the host's name, and from dmesg, without.
        named = {finding.key for name, finding in found if name} if len(self._hosts) == 2 else set()
        if self._mention and self.recognised and all(finding.status is Status.OK for _, finding in found):
            found.append((None, self._mention))
        kept = ((name, finding) for name, finding in found if name or finding.key not in named)
        return ((name, f._replace(check="explain") if f.code == unread_lines.CODE else f) for name, f in kept)
