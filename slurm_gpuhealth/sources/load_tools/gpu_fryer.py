"""gpu-fryer, as text or JSON. It judges speed and throttling, and checks no results."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress

from slurm_gpuhealth.model.load import LoadError, LoadReport, Measure, Mishap
from slurm_gpuhealth.sources.load_tools.job import Job
from slurm_gpuhealth.sources.load_tools.parsing import DECIMAL, MAX_GPUS, ORDINAL, Parser, field, items, listed, number

_LEAST_SECONDS = 15  # it takes 10, but the time to fill the memory and five seconds more count for nothing
_DETECTED = re.compile(rf"Detected GPU #{ORDINAL}: ([^(]{{1,100}})")
_RESULT = re.compile(rf"GPU #{ORDINAL}: +({DECIMAL}) Gflops/s \(min")
_HEALTHY, _UNHEALTHY = "All GPUs seem healthy", "Some GPUs are not healthy"
_REASON = re.compile(rf"\S GPU {ORDINAL} \S (.*)")  # an editor may have changed the dashes
_REASONS = {"GPU is throttled": "Throttling", "GPU is not performing": "LowFlops", "GPU reported 0 FLOPS": "ZeroFlops"}
_PANIC = re.compile(rf"Unable to (?:burn GPU #{ORDINAL}|initialize NVML|poll ).*")
_DOCUMENTS = {"detected_gpus": "detected_gpus", "results": "gpus", "problems": "problems"}


def owns(document: object) -> bool:
    kind = field(document, "type")
    return isinstance(kind, str) and kind in _DOCUMENTS and isinstance(field(document, _DOCUMENTS[kind]), list)


def _ordinal(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < MAX_GPUS else None


class Fryer(Parser):
    test, name = "gpu_fryer", "gpu-fryer"
    signs = rf"{_DETECTED.pattern}|{_RESULT.pattern}|{_HEALTHY}|{_UNHEALTHY}\. Reasons"

    def __init__(self, whole_node: bool = True) -> None:
        """Ignore throttling unless `whole_node`: gpu-fryer reads it from the first GPUs, whichever it burns."""
        super().__init__()
        self._whole_node = whole_node
        self._models: dict[int, str] = {}
        self._speeds: dict[int, float] = {}
        self._healthy: bool | None = None
        self._reasons: dict[tuple[int, str], str] = {}
        self._crashed: set[int] = set()

    def is_of_next_run(self, line: str) -> bool:
        detected = _DETECTED.match(line)
        return self._healthy is not None or (detected is not None and int(detected[1]) in self._models)

    def has_had(self, document: object) -> bool:
        return self._healthy is not None or (field(document, "type") == "detected_gpus" and bool(self._models))

    def excuses(self, exit_code: int) -> bool:
        return exit_code == 1 and bool(self._reasons)

    def _line(self, line: str) -> None:
        if line.startswith("{"):
            with suppress(ValueError, RecursionError):
                self.document(json.loads(line))
        elif found := _DETECTED.match(line):
            self._models[int(found[1])] = found[2]
        elif found := _RESULT.match(line):
            self._speeds[int(found[1])] = float(found[2]) / 1e3
        elif line.startswith((_HEALTHY, f"{_UNHEALTHY}.")):
            self._healthy = line.startswith(_HEALTHY)
        elif found := _REASON.match(line):
            reason = next((name for start, name in _REASONS.items() if found[2].startswith(start)), "")
            self._reasons[int(found[1]), reason] = line[:300]
        elif found := _PANIC.search(line):
            self._crashed.update([int(found[1])] if found[1] else [])
            self._complain(found[0])
        elif line.startswith("Error: ") and _UNHEALTHY not in line:
            self._complain(line)

    def document(self, document: object) -> None:
        if isinstance(message := field(document, "message"), str):
            self._line(f"Error: {message}")
        if not owns(document):
            return
        kind = field(document, "type")
        entries = items(field(document, _DOCUMENTS[kind]))
        self._healthy = not entries if kind == "problems" else self._healthy
        for entry in entries:
            if kind == "detected_gpus" and (n := _ordinal(field(entry, "index"))) is not None:
                self._models[n] = str(field(entry, "name"))[:100]
            elif kind == "results" and (n := _ordinal(field(field(entry, "burn_result"), "gpu_idx"))) is not None:
                self._speeds[n] = (number(field(entry, "flops_avg")) or 0) / 1e12
            elif kind == "problems" and (n := _ordinal(field(entry, "gpu_idx"))) is not None:
                reason = field(entry, "reason")
                self._reasons[n, reason if reason in _REASONS.values() else ""] = f"GPU {n}: {reason}"[:300]

    def _problem(self, gpus: int | None, idle: set[int]) -> str:
        if self._healthy is None:
            return "stopped before it printed its verdict"
        if idle:
            return f"did no work or crashed on {listed(idle)}"
        if not self._speeds:
            return "shows no work"
        if not self._healthy and (not self._reasons or not all(reason for _, reason in self._reasons)):
            return "found a GPU unhealthy, and gave no reason that gpuhc recognises"
        return self._miscount(len(self._speeds), gpus)

    def report(self, gpus: int | None = None) -> LoadReport:
        seen = {*self._models, *self._speeds}
        idle = {n for n in seen if not self._speeds.get(n)} | self._crashed
        idle |= {n for n, reason in self._reasons if reason == "ZeroFlops"}
        verdicts, skipped = {}, []
        if self._whole_node and seen == set(range(len(seen))):
            verdicts["Throttling"] = (Mishap.THROTTLED, "throttled under load")
        else:
            skipped.append("gpu-fryer's throttling check was skipped: on part of a node it reads other GPUs")
        if len(set(self._models.values())) <= 1:
            verdicts["LowFlops"] = (Mishap.SLOW, "slower than the best GPU")
        else:
            skipped.append("gpu-fryer's speed check was skipped: the GPUs are of different models")
        errors = [
            LoadError(*verdicts[reason], n, line)
            for (n, reason), line in self._reasons.items()
            if reason in verdicts and n not in idle
        ]
        measures = [Measure("gpu_fryer.flops", speed, n) for n, speed in self._speeds.items() if n not in idle]
        stopped = min(self._crashed) if len(self._crashed) == 1 else None
        return self._report(self._problem(gpus, idle), measures, errors, skipped, stopped)


def parse(text: str, gpus: int | None = None, whole_node: bool = True) -> LoadReport:
    return Fryer(whole_node).read(text, gpus)


def run(job: Job) -> LoadReport:
    seconds = math.ceil(max(job.seconds, _LEAST_SECONDS))
    in_order = all(reading.gpu.number == n for n, reading in enumerate(job.gpus))
    # By default 1.1 looks in Debian's folder, and 1.2 for a name that only a development package has.
    args = ["--nvml-lib-path", "libnvidia-ml.so.1", str(seconds)]
    return job.run(Fryer(job.whole_node and in_order), args, seconds)
