"""Parse what `dcgmi health -j` prints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from slurm_gpuhealth.model.readings import HealthIncident, HealthReport


def _table(value: object, *path: str) -> dict[str, Any]:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def is_health_document(document: dict[str, Any]) -> bool:
    return "Overall Health" in _table(document, "body")


def _incidents(body: dict[str, Any]) -> Iterator[HealthIncident]:
    for group in body:
        for number, entity in _table(body, group, "children").items():
            # The id under "None", "Switch" or "CPU" is not a GPU's.
            dcgm_id = int(number) if group == "GPU" and re.fullmatch("[0-9]{1,9}", number) else None
            for system, incident in _table(entity, "children", "Errors", "children").items():
                pieces = _table(incident).get("overflow")
                text = " ".join(map(str, pieces)) if isinstance(pieces, list) else system
                yield HealthIncident(_table(incident).get("value") == "Failure", text, None, dcgm_id)


def report_of(overall: object, incidents: Iterable[HealthIncident]) -> HealthReport:
    """Build the report from the value of "Overall Health" and the incidents listed below it."""
    if overall not in ("Healthy", "Warning", "Failure"):
        return HealthReport("dcgmi health gave no overall health")
    listed = tuple(incidents)
    if overall != "Healthy" and not listed:
        listed = (HealthIncident(overall == "Failure", "DCGM names no cause"),)
    return HealthReport(incidents=listed)


def read_health_document(document: dict[str, Any]) -> HealthReport:
    body = _table(document, "body")
    return report_of(_table(body, "Overall Health").get("value"), _incidents(body))


def watches_on(document: dict[str, Any]) -> set[str]:
    """Return the watches that are on, from the output of `dcgmi health -f`."""
    return {name for name, watch in _table(document, "body").items() if _table(watch).get("value") == "On"}
