"""Parse the tables that `dcgmi diag` and `dcgmi health -c` print without -j."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from slurm_gpuhealth.model.readings import DiagReport, HealthIncident, HealthReport
from slurm_gpuhealth.sources import diag_report, health_report

_PIECE = 45  # diag cuts a text after this many characters, even inside a word
_RESULT = re.compile(r"(Pass|Fail|Warn|Skip)(?: - (?:All|GPUs?:? ([0-9, ]+)))?\Z")
_ENTITY_RESULT = re.compile(r"([A-Za-z_]+) ?([0-9]{1,9}): (Pass|Fail|Warn|Skip)\Z")
_REMARK = re.compile(r"(Warning|Error|Info)(?::? ([A-Za-z_]+) ?([0-9]{1,9}))?\Z")


def _rows(lines: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each row's two cells. The second keeps a blank at its start, which may be the one between two words."""
    for line in lines:
        label, bar, value = line[1:].partition("|")
        if line.startswith("| ") and bar:
            yield label.strip(), value.removeprefix(" ").removesuffix("|").rstrip()
        elif section := re.match(r"[|+]-{2,9} +(\w+)", line):
            yield "-", section[1]


def _unwrapped(rows: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    label, pieces = "", [""]
    for next_label, value in (*rows, ("-", "")):
        if not next_label and _REMARK.match(label) and not _ENTITY_RESULT.match(value):
            pieces.append(value)
            continue
        yield label, "".join(piece.ljust(_PIECE) for piece in pieces).strip()
        label, pieces = next_label, [value]


def _status(word: str) -> str:
    return "Fail" if word == "Warn" else word  # as in the JSON


def _add_row(test: dict[str, Any], label: str, value: str) -> None:
    if remark := _REMARK.match(label):
        if remark[1] != "Info" and remark[2] in (None, "GPU"):
            holder = {"entity_id": remark[3]} if remark[2] else {}
            test["results"].append({**holder, "status": "Fail", "warnings": value})
    elif entity := _ENTITY_RESULT.match(value):
        if entity[1] == "GPU":
            test["results"].append({"entity_id": entity[2], "status": _status(entity[3])})
    elif result := _RESULT.match(value):
        numbers = re.findall("[0-9]+", result[2] or "") or [None]
        test["results"] += [{"gpu_id": number, "status": _status(result[1])} for number in numbers]


def read_diag(lines: list[str]) -> DiagReport:
    """Read a diag table by rebuilding its JSON, so that both forms are judged by the same rules.

    An error of the extended diagnostic (eud) has no fixed wording, and a table has no error ids, so it is unknown.
    """
    categories: list[dict[str, Any]] = [{"tests": []}]
    for label, value in _unwrapped(_rows(lines)):
        if label == "-":
            categories.append({"category": value, "tests": []})
            continue
        tests = categories[-1]["tests"]
        if label and not _REMARK.match(label) and _RESULT.match(value):
            tests.append({"name": label, "results": []})
        elif not tests and _REMARK.match(label):  # an excerpt that starts below the test's own row
            tests.append({"name": "unnamed", "results": []})
        if tests:
            _add_row(tests[-1], label, value)
    for test in (test for category in categories for test in category["tests"]):
        if any("warnings" in row for row in test["results"]):  # then a bare Fail is explained
            test["results"] = [row for row in test["results"] if "warnings" in row or row["status"] != "Fail"]
    return diag_report.read_document({"DCGM Diagnostic": {"test_categories": categories}})


def read_health(lines: list[str]) -> HealthReport:
    overall, group, dcgm_id = "", "", None
    incidents: list[tuple[bool, list[str], int | None]] = []
    for label, value in _rows(lines):
        name = label.removeprefix("-> ")
        if label == "Overall Health":
            overall = value.strip()
        elif not label and incidents:
            incidents[-1][1].append(value)
        elif name == label:
            group, dcgm_id = label, None
        elif re.fullmatch("[0-9]{1,9}", name):
            dcgm_id = int(name) if group == "GPU" else None
        elif name != "Errors":
            incidents.append((value.strip() == "Failure", [name], dcgm_id))
    found = [HealthIncident(failed, " ".join(text[1:] or text), None, gpu) for failed, text, gpu in incidents]
    return health_report.report_of(overall, found)
