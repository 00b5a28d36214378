"""Reads what `load_probe.py` prints: one JSON object to a line, with the GPUs' lines in any order.

    {"event": "gpu", "ordinal": 0, "uuid": "GPU-5f0c...", "name": "NVIDIA H100"}      uuid is null if torch has none
    {"event": "done", "ordinal": 0, "phase": "bf16", "speed": 651.2}                   in the unit of its metric
    {"event": "done", "ordinal": 0, "phase": "pattern", "bytes": 75161927680}          a phase without a speed
    {"event": "done", "ordinal": 0, "phase": "vote_fp64", "digest": "9f2c...", "products": 80, "changed": 0, "seed": 7}
    {"event": "skipped", "ordinal": 0, "phase": "bf16", "why": "needs Ampere or later"}
    {"event": "wrong", "ordinal": 0, "phase": "fp32", "detail": "1 of 40 checks failed in round 7"}
    {"event": "error", "ordinal": 0, "text": "CUDA out of memory. ..."}                ordinal is null if it is no GPU's
    {"event": "error", "ordinal": 0, "text": "its process was killed by signal 9", "code": -9}
    {"event": "no_torch", "text": "No module named 'torch'"}

In a complete run each GPU prints "gpu", and then "done" or "skipped" for each of PHASES, or in pair mode for
PAIR_PHASE alone. "wrong" comes as soon as it is seen, and the phase goes on. Other lines and keys are ignored.
The "gpu" line also has the versions "torch" and "cuda", and a "kind". The GPUs of one kind vote with their digests.
"""

from __future__ import annotations

import json
import math
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from slurm_gpuhealth.model.load import METRICS, PAIR_METRIC, LoadError, LoadReport, Measure, Mishap
from slurm_gpuhealth.sources import load_probe_vote as vote

PAIR_PHASE = "pair"
# The phases whose right results are known, in the order run, each with what to say if it was wrong.
_WRONG = {
    "pattern": "memory did not keep a test pattern",
    "memory": "a copy within GPU memory was corrupted",
    "h2d_pinned": "a copy from host to GPU was corrupted",
    "d2h_pinned": "a copy from GPU to host was corrupted",
    "h2d_pageable": "a copy from host to GPU was corrupted",
    "d2h_pageable": "a copy from GPU to host was corrupted",
    "fp32": "an FP32 matrix product was wrong",
    "bf16": "a BF16 matrix product was wrong",
    "all_reduce": "an all-reduce gave a wrong sum",
}
PHASES = (*(phase for phase in _WRONG if phase != "all_reduce"), *vote.FORMATS, "all_reduce")
_VERSIONS = ("torch", "cuda")
# CUDA's texts for cudaErrorECCUncorrectable and cudaErrorNvlinkUncorrectable.
_ECC, _NVLINK = "uncorrectable ECC error", "uncorrectable NVLink error"


class _Line(NamedTuple):
    event: str
    ordinal: int | None
    phase: str
    fields: dict[str, Any]

    def text(self, key: str) -> str:
        return str(self.fields.get(key) or "")

    @property
    def speed(self) -> float | None:
        speed = self.fields.get("speed")
        return float(speed) if isinstance(speed, int | float) and 0 < speed < math.inf else None

    @property
    def has_result(self) -> bool:
        return bool(self.text("digest") if self.phase in vote.FORMATS else self.speed or self.phase == "pattern")


def parse(out: str, err: str, uuids: Sequence[str], pair: bool = False) -> LoadReport:
    """Parse the probe's output. `uuids` are the GPUs that the probe was given, in order."""
    test, phases = ("pair", (PAIR_PHASE,)) if pair else ("probe", PHASES)
    lines = list(_lines(out, len(uuids)))
    report = LoadReport(test, output="\n".join(part.strip() for part in (out, err) if part.strip()))
    if missing := _of(lines, "no_torch"):
        advice = "install gpuhc with its probe extra, or set paths.torch_python"
        return report._replace(
            problem=f"cannot import torch ({_first(missing[0].text('text'))}); {advice}", installed=False
        )
    # With other GPUs than those given, what was found would be held against the wrong ones.
    if strangers := _strangers(lines, uuids):
        return report._replace(problem=strangers)
    problem = _problem(lines, err, len(uuids), phases)
    tally = vote.count([ballot for phase in vote.FORMATS for ballot in _ballots(lines, phase, len(uuids))])
    skipped = [f"{_label(line.phase)}: {line.text('why')}" for line in _of(lines, "skipped")]
    if tally.alone:
        skipped.append(
            f"the vote of device {', '.join(map(str, tally.alone))}: there is no identical GPU to compare with"
        )
    return report._replace(
        problem=problem or tally.problem,
        measures=tuple(_measures(lines, len(uuids), phases)),
        errors=(*_wrong(lines, len(uuids)), *tally.outvoted, *_hardware(lines, err)),
        skipped=tuple(dict.fromkeys(skipped)),
    )


def versions(out: str) -> dict[str, str]:
    """Return the versions of PyTorch and of its CUDA, as far as the probe's output has them."""
    return {key: line.text(key) for line in _of(list(_lines(out, 0)), "gpu") for key in _VERSIONS if line.text(key)}


def formats_run(out: str, count: int) -> list[str]:
    """Return the number formats that all `count` GPUs multiplied for the vote."""
    lines = list(_lines(out, count))
    return [name for phase, name in vote.FORMATS.items() if len(_of(lines, "done", phase)) == count]


def _label(phase: str) -> str:
    if phase in vote.FORMATS:
        return f"{vote.FORMATS[phase]} on random data"
    return METRICS[name].label if (name := f"probe.{phase}") in METRICS else phase


def _ballots(lines: Sequence[_Line], phase: str, count: int) -> Iterator[vote.Ballot]:
    """Yield nothing unless every GPU has finished the phase, since a majority of the quickest is no majority."""
    done = {line.ordinal: line for line in _of(lines, "done", phase) if line.has_result}
    if not {*done, *(line.ordinal for line in _of(lines, "skipped", phase))} >= set(range(count)):
        return
    kinds = {line.ordinal: line.text("kind") for line in _of(lines, "gpu")}
    for ordinal, line in done.items():
        if ordinal is not None:
            digest, changed = line.text("digest"), line.text("changed")
            what = f"{changed} of {line.text('products')} products changed on a repeat" if changed else f"gave {digest}"
            evidence = f"device {ordinal}, {phase}, seed {line.fields.get('seed')}: {what}"
            yield vote.Ballot(
                ordinal, kinds.get(ordinal, ""), vote.FORMATS[phase], None if changed else digest, evidence
            )


def _lines(out: str, count: int) -> Iterator[_Line]:
    for text in out.splitlines():
        try:
            fields = json.loads(text[max(text.find('{"event"'), 0) :])  # a library may have left a line unfinished
        except ValueError:
            continue
        if isinstance(fields, dict):
            ordinal = fields.get("ordinal")
            ordinal = ordinal if isinstance(ordinal, int) and 0 <= ordinal < count else None
            yield _Line(str(fields.get("event")), ordinal, str(fields.get("phase", "")), fields)


def _of(lines: Sequence[_Line], event: str, phase: str | None = None) -> list[_Line]:
    return [line for line in lines if line.event == event and phase in (None, line.phase)]


def _first(text: str) -> str:
    return text.strip().partition("\n")[0][:200]


def _strangers(lines: Sequence[_Line], uuids: Sequence[str]) -> str:
    for line in _of(lines, "gpu"):
        if line.ordinal is None:
            return f"torch saw more GPUs than the {len(uuids)} given"
        seen, given = line.text("uuid"), uuids[line.ordinal]
        if seen and seen.lower().removeprefix("gpu-") != given.lower().removeprefix("gpu-"):
            return f"torch saw {seen} in the place of {given}"
    return ""


def _problem(lines: Sequence[_Line], err: str, count: int, phases: Sequence[str]) -> str:
    if errors := _of(lines, "error"):
        # Later errors are mostly effects of the first, but the effects of a kill can be reported before it.
        errors.sort(key=lambda line: line.fields.get("code") not in (-signal.SIGKILL, -signal.SIGTERM))
        where = "" if errors[0].ordinal is None else f" on device {errors[0].ordinal}"
        return f"the probe stopped{where}: {_first(errors[0].text('text'))}"
    if not count:
        return "the probe was given no GPU"
    finished = {(line.phase, line.ordinal) for line in _of(lines, "skipped") if line.text("why")}
    finished |= {(line.phase, line.ordinal) for line in _of(lines, "done") if line.has_result}
    for phase in phases:
        if late := [str(ordinal) for ordinal in range(count) if (phase, ordinal) not in finished]:
            if not lines:
                return "the probe did not start: " + (_first(err.strip().rpartition("\n")[2]) or "it printed nothing")
            return f"the probe did not finish its {phase} phase on device {', '.join(late)}"
    return ""


def _measures(lines: Sequence[_Line], count: int, phases: Sequence[str]) -> Iterator[Measure]:
    for phase in phases:
        metric = PAIR_METRIC if phase == PAIR_PHASE else f"probe.{phase}"
        done = _of(lines, "done", phase)
        speeds = {line.ordinal: line.speed for line in done if line.speed and line.ordinal is not None}
        if phase in ("all_reduce", PAIR_PHASE) and speeds and len(speeds) == count:
            yield Measure(metric, min(speeds.values()))
        if phase not in ("all_reduce", "pattern", *vote.FORMATS):
            yield from (Measure(metric, speeds[ordinal], ordinal) for ordinal in sorted(speeds))


def _wrong(lines: Sequence[_Line], count: int) -> Iterator[LoadError]:
    found: dict[tuple[str, int | None], LoadError] = {}
    sums = {line.ordinal for line in _of(lines, "wrong", "all_reduce")}
    summed = {line.ordinal for line in _of(lines, "done", "all_reduce")}
    for line in _of(lines, "wrong"):
        text, ordinal = _WRONG.get(line.phase, "a result was wrong"), line.ordinal
        if line.phase == PAIR_PHASE:
            # Either node may be at fault, or the network.
            text, ordinal = f"an all-reduce between two nodes gave a wrong sum on rail {line.ordinal}", None
        elif line.phase == "all_reduce" and (len(sums) > 1 or len(summed | sums) < count):
            # One GPU's mistake spreads to the others, so a GPU is named only if all the rest had the right sum.
            ordinal = None
        evidence = f"device {line.ordinal}, {line.phase}: {line.text('detail')}"
        found.setdefault((text, ordinal), LoadError(Mishap.WRONG, text, ordinal, evidence))
    yield from found.values()


def _hardware(lines: Sequence[_Line], err: str) -> Iterator[LoadError]:
    told = [(line.ordinal, row) for line in _of(lines, "error") for row in line.text("text").splitlines()]
    for phrase in (_ECC, _NVLINK):
        rows = [(ordinal, row) for ordinal, row in told if phrase in row]
        # NCCL's watchdog thread aborts the process, and then only stderr has the error.
        rows = rows or [(None, row) for row in err.splitlines() if phrase in row]
        if rows:
            # One bad link fails every GPU that has mapped memory behind it, so the reporter may be healthy.
            is_own = phrase == _ECC and len({ordinal for ordinal, _ in rows}) == 1
            ordinal, evidence = rows[0][0] if is_own else None, rows[0][1].strip()[:500]
            yield LoadError(Mishap.HARDWARE, f"CUDA reported an {phrase}", ordinal, evidence)
