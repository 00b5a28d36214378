"""A node's acceptance sheet as one HTML page, with no script, that prints as it looks."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from slurm_gpuhealth.model.acceptance import Compared, Entry, Grade, Sheet
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.gpus import Place
from slurm_gpuhealth.model.load import figure
from slurm_gpuhealth.model.text import counted, one_line

_STYLE = """
body { max-width: 1100px; margin: auto; padding: 24px; color: #1c2430; font: 14px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 24px; }
h2 { margin: 24px 0 4px; font-size: 17px; break-after: avoid; }
p { margin: 4px 0; overflow-wrap: anywhere; }
div { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
tr { break-inside: avoid; }
th, td { padding: 4px 12px 4px 0; border-bottom: 1px solid #e3e7ec; text-align: left; vertical-align: top; }
td { white-space: pre; }
th, .note, .skipped { color: #5b6675; }
.text { white-space: pre-line; overflow-wrap: anywhere; min-width: 14em; }
.verdict { font-size: 18px; }
.ok { color: #00694e; }
.warning, .unknown { color: #8a5a00; font-weight: 600; }
.failure { color: #b3400a; font-weight: 700; }
@media print { body { padding: 0; font-size: 10px; } }
"""
_VERDICTS = {
    Grade.PASSED: "Passed",
    Grade.WARNING: "Passed with warnings",
    Grade.INCOMPLETE: "Incomplete: the node has not passed",
    Grade.FAILED: "Failed",
}
_MARKS = {Status.WARNING: " *", Status.UNKNOWN: " ?", Status.FAILURE: " !"}
_SYSTEM = {"vendor": "Vendor", "model": "Model", "serial": "Serial", "bios": "BIOS"}
_VERSIONS = {"driver": "Driver", "kernel": "Kernel", "dcgm": "DCGM", "torch": "PyTorch", "cuda": "PyTorch's CUDA"}


class _Cell(NamedTuple):
    lines: Sequence[object]
    style: str = ""


def _element(tag: str, content: object) -> str:
    """All text passes through here, since a node, a tool or a user's job chose much of it."""
    lines, style = content if isinstance(content, _Cell) else ([content], "")
    text = "\n".join("-" if line is None else escape(one_line(str(line), 2000)) for line in lines)
    return f'<{tag} class="{style}">{text}</{tag}>' if style else f"<{tag}>{text}</{tag}>"


def _section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    body = ["<tr>" + "".join(_element("td", cell) for cell in row) + "</tr>" for row in rows]
    head = "<tr>" + "".join(_element("th", cell) for cell in header) + "</tr>" if header else ""
    if not body:
        return f"{_element('h2', title)}<p>Nothing was recorded.</p>"
    below = _element("p", _Cell([note], "note")) if note else ""
    return "\n".join((_element("h2", title), f"<div><table>{head}", *body, f"</table></div>{below}"))


def _clock(when: float | None) -> str | None:
    return None if when is None else time.strftime("%F %T UTC", time.gmtime(when))


def _length(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _facts(sheet: Sheet) -> Iterator[tuple[str, object]]:
    suite = sheet.suite
    parts = [f"dcgmi diag at level {suite['level']}"] if suite["level"] else []
    parts += [f"{suite['duration']:g} s for each load test"] if suite["tests"] or suite["if_installed"] else []
    yield "Suite", f"{suite['name']} ({', '.join(parts)})" if parts else suite["name"]
    yield "Time", f"{_clock(sheet.started)} to {_clock(sheet.ended)} ({_length(sheet.ended - sheet.started)})"
    yield "Run by", sheet.by
    yield "Hardware", sheet.hardware
    yield from ((title, sheet.system.get(key)) for key, title in _SYSTEM.items())
    yield from ((title, sheet.versions.get(key)) for key, title in {**_VERSIONS, "gpuhc": "gpuhc"}.items())


def _gpus(sheet: Sheet) -> str:
    keys = {"gpu": "GPU", "name": "Model", "serial": "Serial", "uuid": "UUID", "pci": "PCI", "vbios": "VBIOS"}
    header, rows = list(keys.values()), [[gpu.get(key) for key in keys] for gpu in sheet.gpus]
    if any(gpu.get("place") for gpu in sheet.gpus):
        header.append("Place")
        for row, gpu in zip(rows, sheet.gpus, strict=True):
            row.append(_Cell([Place.from_json(gpu["place"]).label], "text") if gpu.get("place") else None)
    note = f"These GPUs were not read in this test. They are from the node's records, as of {_clock(sheet.gpus_as_of)}."
    return _section("GPUs", header, rows, note if sheet.gpus_as_of else "")


def _test(test: Entry) -> Sequence[object]:
    lines = [test.detail] if test.detail else []
    for finding in test.findings:
        serial = f" (serial {finding.gpu.serial})" if finding.gpu and finding.gpu.serial else ""
        lines.append(f"{finding.described}{serial}")
    style = "skipped" if test.result is Grade.SKIPPED else str(test.result.status)
    length = _length(test.ended - test.started) if test.started and test.ended else None
    return test.name, _Cell([test.result], style), _clock(test.started), length, _Cell(lines, "text")


def _speed(speed: Compared | None) -> _Cell | None:
    if not speed:
        return None
    share = [f"{speed.value / speed.peers - 1:+.1%}"] if speed.peers else []
    style = "" if speed.status is Status.OK else str(speed.status)
    return _Cell([figure(speed.value) + _MARKS.get(speed.status, ""), *share], style)


def _speeds(speeds: Sequence[Compared]) -> str:
    parts = sorted({speed.gpu for speed in speeds}, key=lambda gpu: -1 if gpu is None else gpu)
    by_metric: dict[str, dict[int | None, Compared]] = {}
    for speed in speeds:
        by_metric.setdefault(speed.metric, {})[speed.gpu] = speed
    rows = []
    for own in by_metric.values():
        first = next(iter(own.values()))
        peers = figure(first.peers) if first.peers else None
        rows.append([first.label, first.unit, peers, *(_speed(own.get(part)) for part in parts)])
    header = ["Speed", "Unit", "Peers", *("Node" if part is None else f"GPU {part}" for part in parts)]
    note = (
        "Peers is the median of the other nodes with the same hardware that did not fail. It needs two such nodes. "
        "Below each speed is its difference from Peers. * marks a warning, ! a failure, and ? an uncertain speed."
    )
    return _section("Speeds", header, rows, note)


def render(sheet: Sheet) -> str:
    title, result = f"Acceptance test of {sheet.node}", sheet.result
    skipped = sum(test.result is Grade.SKIPPED for test in sheet.tests)
    verdict = _VERDICTS[result] + (f" ({counted(skipped, 'test')} skipped)" if skipped else "")
    readings = ("gpu", "samples", "clock", "temperature", "pcie_generation")
    parts = (
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"{_element('title', title)}<style>{_STYLE}</style>",
        _element("h1", title),
        _element("p", _Cell([verdict], f"verdict {result.status}")),
        _element("p", sheet.why) if sheet.why else "",
        _section("Node", (), _facts(sheet)),
        _gpus(sheet),
        _section("Tests", ("Test", "Result", "Started", "Took", "Details"), map(_test, sheet.tests)),
        _speeds(sheet.speeds),
        _section(
            "Under load",
            ("GPU", "Samples", "Median clock, MHz", "Peak temperature, C", "PCIe generation"),
            ([strain.get(key) for key in readings] for strain in sheet.under_load),
        ),
        "</html>\n",
    )
    return "\n".join(filter(None, parts))
