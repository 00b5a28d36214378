"""Try NVML and CUDA."""

from __future__ import annotations

from typing import NamedTuple

import pynvml

from slurm_gpuhealth.checks import cuda as cuda_check
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.readings import NvmlReading
from slurm_gpuhealth.node.health.passive import known_gpus
from slurm_gpuhealth.node.selftest.trial import Result, Trial, absent, failed, worked
from slurm_gpuhealth.sources import nvml_recording
from slurm_gpuhealth.sources.cuda import start_cuda
from slurm_gpuhealth.sources.nvml import nvml_reading
from slurm_gpuhealth.sources.probe import ChildProbe, driver_env

_NOT_LOADED, _NO_LIBRARY = 9, 12
_ERROR = "NVML_ERROR_"
_ERRORS = {code: name.removeprefix(_ERROR) for name, code in vars(pynvml).items() if name.startswith(_ERROR)}
_START_FIXES = {4: "run it as root", _NOT_LOADED: "load the driver", 18: "reload the driver, or reboot"}
_SEE_LOG = "look for XIDs with gpuhc check"


class Unanswered(NamedTuple):
    query: str
    error: str
    gpus: list[int]


def nvml(trial: Trial, deadline: Deadline) -> Result:
    env, lock = driver_env(trial.config.paths.nvidia_lib), trial.node.path("probe.lock")
    answers = ChildProbe("NVML", "nvml_recording", nvml_recording.EXTRAS, lock, deadline, env).answers()
    recording, last = nvml_recording.recording_of(answers.messages)
    trial.readings["nvml"] = {
        "probe": answers.probe.value,
        "problem": answers.problem,
        "stuck_in": last,
        "calls": recording,
    }
    trial.nvml = reading = nvml_reading(answers)
    if answers.problem:
        return failed(answers.problem + (f", in {last}" if last else ""), f"{_SEE_LOG}; a hung driver needs a reboot")
    if reading.init_error == _NO_LIBRARY:
        return absent("libnvidia-ml.so.1 was not found", "install the driver, or set paths.nvidia_lib to its folder")
    if reading.init_error is not None:
        nothing_to_drive = reading.init_error == _NOT_LOADED and not known_gpus(trial.node)
        fix = _START_FIXES.get(reading.init_error, _SEE_LOG)
        return (absent if nothing_to_drive else failed)(f"NVML did not start: {reading.problem}", fix)
    return _found(trial, reading)


def _found(trial: Trial, reading: NvmlReading) -> Result:
    if not reading.gpus:
        fix = "in a container, pass the GPUs through; on a node without GPUs, set expect.gpus = 0"
        return absent("the driver shows no GPU", fix)
    if silent := [gpu.gpu.label for gpu in reading.gpus if gpu not in trial.gpus]:
        return failed(f"no answer from {', '.join(silent)}", _SEE_LOG)
    models = ", ".join(dict.fromkeys(gpu.gpu.name or "nameless" for gpu in reading.gpus))
    return worked(f"{len(reading.gpus)} GPUs ({models}), driver {reading.driver}")


def _unanswered_fields(recording: nvml_recording.Recording, number: int) -> dict[str, int]:
    """Return the error code of each NVML field that the GPU did not answer. An answer for any one link counts."""
    answers = recording.get(f"{nvml_recording.FIELDS}(#{number})", ())
    rows = [row for answer in answers if isinstance(answer, list) for row in answer]
    given = {field for field, _, code, *_ in rows if not code}
    return {f"field {field}": code for field, _, code, *_ in rows if field not in given}


def unanswered(trial: Trial) -> list[Unanswered]:
    found: dict[tuple[str, int], list[int]] = {}
    for number, gpu in enumerate(trial.nvml.gpus if trial.nvml else ()):
        for query_and_code in (gpu.errors | _unanswered_fields(trial.readings["nvml"]["calls"], number)).items():
            found.setdefault(query_and_code, []).append(number)
    return [Unanswered(query, _ERRORS.get(code, str(code)), gpus) for (query, code), gpus in found.items()]


def cuda(trial: Trial, deadline: Deadline) -> Result:
    """Start CUDA and count the devices. This creates no CUDA context, so it disturbs no job."""
    reading = start_cuda(trial.config.paths.nvidia_lib, trial.node.path("cuda.lock"), deadline)
    trial.readings["cuda"] = reading._asdict()
    if reading.no_library:
        return absent("libcuda.so.1 was not found", "set paths.nvidia_lib to its folder")
    for finding in cuda_check.judge(reading, 0):
        if finding.status is not Status.OK:
            return failed(finding.summary, "run gpuhc check --level 1 for the remedy")
    return worked(f"it starts, and sees {reading.devices} devices")
