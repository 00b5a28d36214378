"""nvbandwidth, as text or JSON. It has no thresholds, and exits 0 for tests that it waived or that broke."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from statistics import median_high

from slurm_gpuhealth.model.load import LoadError, LoadReport, Measure, Mishap
from slurm_gpuhealth.sources.load_tools.job import Job
from slurm_gpuhealth.sources.load_tools.parsing import ORDINAL, Parser, field, items, listed, number

Matrix = list[list[float | None]]

_PEER = "nvbandwidth.peer"
_METRICS = {
    "host_to_device_memcpy_ce": "nvbandwidth.h2d",
    "device_to_host_memcpy_ce": "nvbandwidth.d2h",
    "device_to_device_memcpy_read_ce": _PEER,
}
_MAX_SIDE = 128  # of a matrix
_VERSION = re.compile(r"nvbandwidth Version: v?([0-9]{1,3})\.([0-9]{1,3})")
_FIRST_WITH_NOTE = (0, 6)
_DEVICE = re.compile(rf"Device {ORDINAL}: ")
# Other programs say "Running" too, so only a name in nvbandwidth's style shows that this is its output.
_OWN_TEST = r"Running (?:\w{0,60}_(?:ce|sm)|device_local_copy)\.\Z"
_RUNNING = re.compile(r"Running ([a-z0-9]{1,20}_\w{1,60})\.\Z")
_ROW = re.compile(r"[0-9]{1,3}((?: +(?:[0-9]+\.[0-9]+|N/A))+)\Z")
_CORRUPT = re.compile(r"Invalid value when checking the pattern|ASSERT in expression h_errorFlag == 0")
_CUDA_ERROR = r"\[(?:CUDA_ERROR_|cudaError)\w+\] .{0,200} in expression "
_COMPLAINT = re.compile(rf"{_CUDA_ERROR}|NVML_ERROR: |ASSERT in expression |(?:ERROR|Error): ")


def owns(document: object) -> bool:
    return isinstance(field(document, "nvbandwidth"), dict)


def _per_gpu(metric: str, matrix: Matrix) -> Iterator[Measure]:
    for n in range(len(matrix[0]) if matrix else 0):
        column = [row[n] for row in matrix if n < len(row)]
        ways = [column, matrix[n]] if metric == _PEER and n < len(matrix) else [column]
        # A bad GPU spoils one cell in each way of its peers, and every cell in a way of its own.
        medians = [median_high(cells) for way in ways if (cells := [cell for cell in way if cell is not None])]
        if medians:
            yield Measure(metric, min(medians), n)


class Bandwidth(Parser):
    test = name = "nvbandwidth"
    signs = rf"{_VERSION.pattern}|{_OWN_TEST}|{_CORRUPT.pattern}|{_CUDA_ERROR}"

    def __init__(self) -> None:
        super().__init__()
        self.begun = self._measured = self._awaits_note = False
        self._devices: set[int] = set()
        self._running = self._aborted = self._corrupt = ""
        self._matrix: Matrix = []
        self._measures: dict[str, list[Measure]] = {}
        self._skipped: dict[str, None] = {}

    def is_of_next_run(self, line: str) -> bool:
        return self.begun and bool(_VERSION.match(line))

    def read(self, text: str, gpus: int | None = None) -> LoadReport:
        if start := re.search(r'\{\s*"nvbandwidth"', text):
            try:
                document, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            except (ValueError, RecursionError):
                self.broken_document(text)
            else:
                self.document(document)
                text = text[: start.start()] + text[end:]
        return super().read(text, gpus)

    def _line(self, line: str) -> None:
        if _CORRUPT.search(line):
            self._corrupt = self._corrupt or line[:300]
        elif _COMPLAINT.match(line):
            self._complain(line)
        elif found := _VERSION.match(line):
            self.begun, self._awaits_note = True, (int(found[1]), int(found[2])) >= _FIRST_WITH_NOTE
        elif line.startswith("NOTE: The reported results"):
            self._awaits_note = False
        elif found := _DEVICE.match(line):
            self._devices.add(int(found[1]))
        elif found := _RUNNING.match(line):
            self._aborted = self._aborted or self._running
            self._running, self._matrix = found[1], []
        elif line.startswith(("Waived:", "Waiving ")):
            self._waive("")
        elif self._running and len(self._matrix) < _MAX_SIDE and (found := _ROW.match(line)):
            self._matrix.append([number(word) for word in found[1].split()[:_MAX_SIDE]])
        elif self._running and line.startswith(("SUM ", "&&&& PERF ")):
            self._take(self._running, self._matrix)
            self._running, self._matrix = "", []

    def _waive(self, name: str) -> None:
        what = "the copy between GPUs" if _METRICS.get(name) == _PEER else "a test"
        self._skipped[f"nvbandwidth skipped {what}, which does not apply to this hardware"] = None

    def _take(self, name: str, matrix: Matrix) -> None:
        if not any(matrix):
            self._aborted = self._aborted or name
            return
        self._measured = True
        if metric := _METRICS.get(name):
            self._measures[metric] = list(_per_gpu(metric, matrix))

    def broken_document(self, text: str) -> None:
        self.begun = True
        self._complain("its report is cut short or damaged")
        if corrupt := _CORRUPT.search(text):
            self._corrupt = corrupt[0]

    def document(self, document: object) -> None:
        root = field(document, "nvbandwidth")
        self.begun = True
        self._devices.update(range(len(items(field(root, "GPU Device list")))))
        cases = items(field(root, "testcases"))
        for error in (field(holder, "error") for holder in (root, *cases)):
            if isinstance(error, str):
                self.feed(f"Error: {error}")
        for case in cases:
            name, status = str(field(case, "name"))[:80], field(case, "status")
            if status == "Waived":
                self._waive(name)
            else:
                rows = items(field(case, "bandwidth_matrix"))[:_MAX_SIDE] if status == "Passed" else []
                self._take(name, [[number(cell) for cell in items(row)[:_MAX_SIDE]] for row in rows])

    def _problem(self, gpus: int | None) -> str:
        if unfinished := self._aborted or self._running:
            return f"did not finish {unfinished}"
        if self._awaits_note:
            return "did not finish"
        if not self._measured:
            return "shows no measurement"
        for metric in (
            metric for metric in _METRICS.values() if metric != _PEER and (gpus or metric in self._measures)
        ):
            moved = {measure.ordinal for measure in self._measures.get(metric, ()) if measure.value}
            if idle := self._devices - moved:
                return f"shows no transfer on {listed(idle)}"
        return self._miscount(len(self._devices), gpus)

    def report(self, gpus: int | None = None) -> LoadReport:
        errors = [LoadError(Mishap.WRONG, "a copy corrupted its data", None, self._corrupt)] if self._corrupt else []
        measures = [measure for measures in self._measures.values() for measure in measures]
        skipped = list(self._skipped)
        if _PEER in self._measures and (alone := self._devices - {m.ordinal for m in self._measures[_PEER]}):
            skipped.append(f"nvbandwidth skipped the copy between GPUs on {listed(alone)}, for lack of peer access")
        return self._report(self._problem(gpus), measures, errors, skipped)


def parse(text: str, gpus: int | None = None) -> LoadReport:
    return Bandwidth().read(text, gpus)


def run(job: Job) -> LoadReport:
    # Text, since the JSON leaves out why a test broke and is lost altogether if the tool hangs.
    return job.run(Bandwidth(), ["-t", *_METRICS], job.seconds)
