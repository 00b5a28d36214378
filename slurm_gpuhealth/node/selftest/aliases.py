"""Replace what identifies a machine, a site or a person in text. One value always gets one alias.

Aliases are numbered in the order of their first use, so that none can be traced back to its value.
"""

from __future__ import annotations

import ipaddress
import re

# The aliases keep the form that the parsers look for.
_FORMS = {
    "uuid": "00000000-0000-0000-0000-{:012}",
    "serial": "{:013}",
    "number": "{}",
    "address": "address{}",
    "path": "/path{}",
}
_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# Identifiers that are recognised by their form, or by the words before them. The group is what gets replaced.
_PATTERNS = (
    ("uuid", rf"({_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}})"),
    ("path", r"(?:(?<=\\[nt])|(?<![\w/.]))(/(?!dev/(?:kmsg|nvidia))[\w.~][^\s'\"\\,;:()]*)"),
    ("user", r"(?<![\w.+-])([\w.+-]+@[\w-]+(?:\.[\w-]+)*)"),
    ("address", rf"(?<![\w.])((?:{_OCTET}\.){{3}}{_OCTET})(?!\w|\.\d)"),
    ("address", rf"(?<![0-9a-fA-F])((?:{_HEX}{{2}}:){{5,}}{_HEX}{{2}}|(?:{_HEX}{{4}}:){{3,}}{_HEX}{{4}})(?![\w:])"),
    ("ipv6", rf"(?<![\w:])((?:{_HEX}{{0,4}}:){{2,7}}{_HEX}{{1,4}})(?![\w:])"),
    ("address", rf"(?i:guid)\W{{1,6}}((?:0x)?{_HEX}{{16}})"),
    ("host", r"specified host: (?!localhost\b)([\w.-]+)"),
    ("number", r"(?i:\b(?:pid|uid|job|job_?id))[ =:_]{1,2}([0-9]+)"),
)
_ANY = "|".join(pattern for _, pattern in _PATTERNS)


def _is_ipv6(text: str) -> bool:
    try:
        return bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False


class Aliases:
    def __init__(self) -> None:
        self._given: dict[str, dict[str, str]] = {}  # by kind and value
        self._issued: set[str] = set()
        self._names: dict[str, str] = {}  # the kind of each value that is looked for everywhere
        self._pattern = re.compile(f"((?!))|{_ANY}")  # the first group is for those values

    def of(self, kind: str, value: str) -> str:
        given = self._given.setdefault(kind, {})
        key = value.lower() if kind in ("uuid", "address") else value
        if key not in given:
            given[key] = _FORMS.get(kind, kind + "{}").format(len(given) + 1)
            self._issued.add(given[key])
        return given[key]

    def hide(self, kind: str, value: str) -> None:
        """Replace this value from now on, wherever it stands as a word. A host's domain is replaced with the host."""
        if not value or value in self._names:
            return
        self._names[value] = kind
        tails = {"host": r"(?:\.[\w-]+)*", "path": r"(?:/[^\s'\"\\,;:()]*)?"}
        longest_first = sorted(self._names, key=len, reverse=True)
        names = "|".join(re.escape(name) + tails.get(self._names[name], "") for name in longest_first)
        self._pattern = re.compile(rf"(?:(?<=\\[nt])|(?<![A-Za-z0-9]))({names})(?![A-Za-z0-9@])|{_ANY}")

    def _replaced(self, found: re.Match[str]) -> str:
        group = found.lastindex or 0
        value = found[group]
        if group == 1:
            kind = self._names.get(value) or ("path" if value.startswith("/") else "host")
        else:
            kind = _PATTERNS[group - 2][0]
        if (kind != "number" and value in self._issued) or (kind == "ipv6" and not _is_ipv6(value)):
            return found[0]
        return found[0].removesuffix(value) + self.of("address" if kind == "ipv6" else kind, value)

    def text(self, text: str) -> str:
        return self._pattern.sub(self._replaced, text)
