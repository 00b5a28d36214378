"""Collect the lines of a JSON document or of a table until it ends."""

from __future__ import annotations

import re

from slurm_gpuhealth.explain.limits import MAX_REPORT, MIB, Budget, Unreadable

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')
_JSON_LINE = re.compile(r'["{}\]]|\[\s*(?:["{}\]\[]|\Z)|(?:-?[0-9.]+|null|true|false) ?,?\Z|,')
_LINE_COST = 50  # what Python needs to keep one


def starts_json(text: str) -> bool:
    return text[:1] == "{" and text[1:].lstrip()[:1] in ('"', "")


class Report:
    def __init__(self, is_json: bool, budget: Budget) -> None:
        self.is_json, self._budget = is_json, budget
        self._lines: list[str] = []
        self._size = self._depth = 0

    def takes(self, text: str) -> bool:
        return bool(_JSON_LINE.match(text)) if self.is_json else text.startswith(("|", "+-", "+="))

    def add(self, text: str) -> bool:
        """Add a line, and return whether the report is now known to be complete."""
        self._lines.append(text)
        self._size += len(text) + 1
        self._budget.spend(len(text) + 1 + _LINE_COST)
        if self._size > MAX_REPORT:
            what = "a JSON document" if self.is_json else "a table"
            raise Unreadable(f"{what} is larger than the limit of {MAX_REPORT // MIB} MiB")
        if self.is_json and ("{" in text or "}" in text):
            bare = _STRING.sub("", text)
            self._depth += bare.count("{") - bare.count("}")
        return self.is_json and self._depth <= 0

    def close(self) -> list[str]:
        self._budget.spend(-self._size - _LINE_COST * len(self._lines))
        return self._lines
