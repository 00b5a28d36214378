"""Write what a vendor asks for before replacing a GPU.

summary.txt, timeline.txt, xid.txt and rma.json come from the archive, so they are written even for a node that is down.
The diag output and the bug report come from the node. Over srun with ConstrainDevices=yes, nvidia-bug-report.sh is
denied the GPUs, so its nvidia-smi parts are missing.
"""

from __future__ import annotations

import base64
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from slurm_gpuhealth.errors import GpuhcError, UsageError
from slurm_gpuhealth.fleet import history
from slurm_gpuhealth.fleet.rma_case import Case
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.gpus import Place
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import extra
from slurm_gpuhealth.store.archive import Archive, Record

_EVIDENCE_NAME = re.compile(r"diag-[\w-]{1,80}\.txt|nvidia-bug-report\.log(\.gz)?", re.ASCII)
_MAX_EVIDENCE = 100_000_000  # more than a node sends
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]")
_FACTS = {"name": "Model", "serial": "Serial", "uuid": "UUID", "pci": "PCI", "vbios": "VBIOS", "driver": "Driver"}
_COUNTERS = {"counters_at_fault": "Counters at its last fault", "counters": "Counters at its last health check"}


class Report(NamedTuple):
    node: str
    directory: str
    as_of: float
    error: str | None  # why the node gave no answer, or only part of one
    gpus: list[Record]
    notes: list[str]
    files: list[str]
    note: str | None = None  # the node's, from `gpuhc note`


class _Folder:
    """A new directory, opened without following links and held open, so that nobody can redirect what root writes."""

    def __init__(self, path: str) -> None:
        """Create the directory. `path` must be absolute."""
        self._path, self.names = path, list[str]()
        *parents, last = path.split("/")
        self._fd = os.open("/", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for parent in filter(None, parents):
                self._enter(parent)
            os.mkdir(last or ".", 0o700, dir_fd=self._fd)
            self._enter(last)
            if os.fstat(self._fd).st_mode & 0o077 or os.listdir(self._fd):
                raise FileExistsError  # someone has swapped in another directory
        except OSError as error:
            self.close()
            reasons = {FileExistsError: "it exists", NotADirectoryError: "a part of it is a link or a file"}
            why = reasons.get(type(error), error.strerror)
            raise UsageError(
                f"cannot create {path}: {why}; give --output a new directory, with no symlink in its path"
            ) from None

    def _enter(self, name: str) -> None:
        inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._fd)
        os.close(self._fd)
        self._fd = inner

    def append(self, name: str, data: bytes) -> None:
        how = os.O_APPEND if name in self.names else os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | how, 0o600, dir_fd=self._fd), "wb") as file:
                file.write(data)
        except OSError as error:
            raise UsageError(f"cannot write {name} in {self._path}: {error.strerror}") from None
        if name not in self.names:
            self.names.append(name)

    def write_lines(self, name: str, lines: Iterable[str]) -> None:
        """Write the lines with control characters replaced. Users choose part of what the kernel logs."""
        printable = ("".join(char if char.isprintable() else "?" for char in line) for line in lines)
        self.append(name, "".join(f"{line}\n" for line in printable).encode())

    def close(self) -> None:
        os.close(self._fd)


def _xid_lines(events: Sequence[Record]) -> Iterable[str]:
    for event in events:
        finding = event["finding"] or {}
        if finding.get("evidence") and finding["code"].startswith(("xid", "sxid")):
            yield f"{history.clock(event['time'], zone=True)} {event['node']} {finding['evidence']}"


def _is_from_before(name: str, removed: float) -> bool:
    """Whether this is the output of a diag from before that time. Its name begins with its time in UTC."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(removed))
    return name.startswith("diag-") and name.split("-")[1] <= stamp


def _copy_evidence(
    transport: Transport, state: NodeState, removed: float | None, folder: _Folder, notes: list[str]
) -> None:
    received = 0
    for message in transport.answers(state, {"op": "evidence", "bug_report": not removed}):
        name = message.get("file", "")
        if "note" in message:
            notes.append(one_line(message["note"]))
        elif _EVIDENCE_NAME.fullmatch(name) and (not removed or _is_from_before(name, removed)):
            data = base64.b64decode(message["data"])
            if (received := received + len(data)) > _MAX_EVIDENCE:
                raise GpuhcError(f"it sent more than {_MAX_EVIDENCE // 10**6} MB")
            folder.append(name, data if name.endswith(".gz") else _CONTROL.sub(b"?", data))
    if not any(name.startswith("diag-") for name in folder.names):
        notes.append("there is no diag output: the node has no saved output of a failed dcgmi diag")


def _faults(gpu: Record, events: Sequence[Record]) -> list[Record]:
    """Return the first event of each different failure of the GPU."""
    first: dict[tuple[str, str], Record] = {}
    for event in events:
        finding = event["finding"]
        if finding and finding["status"] == Status.FAILURE and gpu["uuid"] and finding["uuid"] == gpu["uuid"]:
            first.setdefault((finding["code"], finding["summary"]), event)
    return list(first.values())


def _gpu_lines(gpu: Record, events: Sequence[Record]) -> Iterable[str]:
    yield from (f"{title}: {gpu[key] or 'unknown'}" for key, title in _FACTS.items())
    if place := gpu.get("place"):
        yield f"Place: {Place.from_json(place).label}"
    if removed := gpu.get("removed"):
        yield f"Removed no later than: {history.clock(removed, zone=True)}"
        yield f"Replaced with: {gpu['replaced_by'] or 'nothing'}"
    for event in _faults(gpu, events):
        when, finding = history.clock(event["time"], zone=True), event["finding"]
        yield f"Fault: {when} {event['node']} {finding['code']} {finding['summary']}"
    for key, title in _COUNTERS.items():
        if counters := gpu.get(key):
            yield f"{title}, read {history.clock(counters['time'], zone=True)}:"
            yield from (f"  {name}: {count}" for name, count in counters["counts"].items())


def _summary(report: Report, events: Sequence[Record]) -> Iterable[str]:
    yield f"Node: {report.node}"
    yield f"As of: {history.clock(report.as_of, zone=True)}"
    if report.note:
        yield f"Administrator's note: {report.note}"
    yield from (f"Note: {note}" for note in report.notes)
    for gpu in report.gpus:
        yield from ("", f"GPU {gpu['gpu']}")
        yield from (f"  {line}" for line in _gpu_lines(gpu, events))


def write(transport: Transport, archive: Archive, case: Case, directory: str | None) -> Report:
    node, error, gpus, events, notes = case.node, case.error, case.gpus, case.events, list(case.notes)
    as_of = archive.fetched()[node]
    note = (extra.read(case.state.extra, "note") or None) if case.state else None
    directory = os.path.abspath(directory or f"rma-{node}-{time.strftime('%Y%m%dT%H%M%S')}")
    with closing(_Folder(directory)) as folder:
        lines = (f"{history.clock(e['time'], zone=True)} {e['node']} {e['kind']}: {history.what(e)}" for e in events)
        folder.write_lines("timeline.txt", lines)
        folder.write_lines("xid.txt", _xid_lines(events))
        if error:
            notes.append(f"{history.fallback(error, as_of)}, without diag output or a bug report")
        elif case.state:
            try:
                _copy_evidence(transport, case.state, case.removed, folder, notes)
            except GpuhcError as broken:
                error = str(broken)
                notes.append(f"the diag output and the bug report are incomplete: {error}")
        files = sorted([*folder.names, "rma.json", "summary.txt"])
        report = Report(node, directory, as_of, error, gpus, notes, files, note)
        folder.write_lines("summary.txt", _summary(report, events))
        document = {"node": node, "as_of": as_of, "gpus": gpus, "notes": notes, "note": note, "events": events}
        folder.write_lines("rma.json", json.dumps(document, indent=2).splitlines())
    return report
