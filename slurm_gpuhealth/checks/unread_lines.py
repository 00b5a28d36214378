"""Kernel messages that look like a fault, and match no rule. They are unknown, never ok.

A process name has at most 15 bytes. So that a user cannot forge a fault with one, each pattern is longer than
that, or is not applied to the messages in which the kernel prints a name.
"""

from __future__ import annotations

import re

from slurm_gpuhealth.model.findings import Finding, Status

CODE = "unread"
KEYWORDS = ("Xid", "ncorrect", "atal", "fallen off", " Error")

# The messages in which the kernel prints a name or a path that a user chose.
_USERS_TEXT = (
    r"segfault at |traps: |: unhandled |\] bad frame in |audit[:(]|oom-kill|total-vm:|page allocation failure"
    r"|drop_caches| uses obsolete | was killed|\[\d+\]: "
)
_SIGNS = (
    r"Xid \((?:PCI:[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}|[0-9a-fA-F:.]{10,}\))"
    r"|\ANVRM: (?:\w+: )?(?:Xid\b.{7}|.{6,80}\bXid[ :=(]+[0-9])"
    r"|fallen off the bus"
    r"|\ANVRM: (?:GPU\d+ )?\w{10,}: Memory Subsystem Error detected"
    r"|(?<!\b0 )(?<!\b0 new )(?<![Nn]o )\b[Uu]ncorrect(?:able|ed) (?:[\w-]+ ){0,3}[Ee]rror"
    r"(?!s? (?:mask|sever|report|handl|count| *: [0-9N]))"  # the last is a counter of nvidia-smi
    r"|(?<![-\w])[Ff]atal (?:hardware error|machine check|PCIe? (?:[Bb]us )?error|[\w ]{0,20}NVLink error)"
    r"|\[Hardware Error\]: .*(?<![-\w])fatal\b"
)


def has_users_text(message: str) -> bool:
    return bool(re.search(_USERS_TEXT, message))


def quoted(message: str) -> Finding:
    summary = "a log line looks like a fault, but gpuhc does not recognise it"
    return Finding("kernel_log", Status.UNKNOWN, summary, code=CODE, evidence=message[:1000])


def judge(message: str) -> Finding | None:
    if not any(keyword in message for keyword in KEYWORDS):
        return None
    return quoted(message) if re.search(_SIGNS, message[:1000]) and not has_users_text(message) else None
