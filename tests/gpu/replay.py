"""Judge a saved file of readings again. It needs no GPU, root or PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.node.selftest import saved
from tests.gpu import memory, probe, step_timer
from tests.gpu.outcome import Json

# The key that names the step that a file is from.
STEP = "test_gpu"
# The files of the other steps are those of `gpuhc selftest --save`.
JUDGES: dict[str, Callable[[Json], list[Finding]]] = {
    "cuda-memory": memory.judge,
    "probe": probe.judge,
    "bit-flip": probe.judge,
    "step-timer": step_timer.judge,
}


def files_in(folder: Path) -> list[Path]:
    """The files of readings that scripts/test-gpu wrote, at any depth."""
    return sorted(path for path in folder.rglob("*.json") if f'"{STEP}":' in path.read_text())


def findings(step: str, readings: Json) -> list[str]:
    """Without their summaries, so that rewording one spoils no file."""
    found = [finding for finding in JUDGES[step](readings) if finding.code != "skipped"]
    return sorted(f"{finding.check} {finding.key} {finding.remedy}" for finding in found)


def replayed_and_expected(document: Json) -> tuple[object, object]:
    if document.get(STEP) not in JUDGES:
        return saved.replayed_and_expected(document)
    return findings(document[STEP], document["readings"]), sorted(document["expected"])
