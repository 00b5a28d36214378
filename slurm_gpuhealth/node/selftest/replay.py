"""Put raw readings through the parsers and checks of `gpuhc check --level 1`. It reads nothing of this machine.

Unlike `gpuhc check`, it judges the whole kernel log, also the lines that hooks have handled. It leaves out site checks,
the faults in the store, second readings, and the rule that every required test must have passed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from slurm_gpuhealth.checks import cuda, diag, host, infiniband, kernel_log, nvml
from slurm_gpuhealth.checks.registry import CheckContext
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.readings import (
    CommandReading,
    CudaReading,
    Filesystem,
    GpuReading,
    HealthReport,
    NvmlReading,
    Port,
    PortsReading,
    Probe,
)
from slurm_gpuhealth.node.health import passive, seen_xids
from slurm_gpuhealth.node.health.dcgm_findings import health_findings
from slurm_gpuhealth.node.selftest import background
from slurm_gpuhealth.node.selftest.trial import Json
from slurm_gpuhealth.policy.warnings import promoted
from slurm_gpuhealth.slurm.client import parse_node
from slurm_gpuhealth.sources import dcgm_health, dcgmi_recording, nvml_recording
from slurm_gpuhealth.sources.kmsg import KernelLog
from slurm_gpuhealth.sources.nvml import nvml_reading
from slurm_gpuhealth.sources.probe import Answers

_NEVER = Deadline(float("inf"))


def _log(raw: Json, config: Config) -> list[Finding]:
    log = KernelLog("", -1, _NEVER)
    log.now = raw["now"]
    found = promoted(kernel_log.scan(log.parse("\n".join(raw["records"]).encode()), config), config.warnings.drain)
    return [*found, *kernel_log.completeness(raw["problem"], raw["lost"], log.seq)]


def played_nvml(raw: Json) -> NvmlReading:
    probe = Probe(raw["probe"])
    return nvml_reading(Answers(probe, raw["problem"], nvml_recording.play(raw["calls"], probe is Probe.DONE)))


def _gpus(reading: NvmlReading, known: background.Background) -> list[Finding]:
    found = list(
        nvml.judge(reading, CheckContext(known.config.expect, known.past, reading.gpus), known.gpus, known.nvml_missed)
    )
    hidden = known.inside_a_job and tuple(gpu.gpu for gpu in reading.gpus) != known.gpus
    return passive.uncounted(found, known.gpus) if hidden else found


def _health(readings: Json) -> HealthReport | None:
    if raw := readings.get("pydcgm"):
        answers = Answers(Probe(raw["probe"]), raw["problem"], raw["messages"])
        if dcgm_health.bindings_worked(answers):
            return dcgm_health.from_bindings(answers)
    recording = readings.get("dcgm_health")
    return dcgm_health.from_dcgmi(dcgmi_recording.Player(recording).run, set()) if recording else None


def _host(readings: Json, config: Config) -> Iterator[Finding]:
    for raw in readings.get("filesystems", ()):
        yield from host.filesystem(Filesystem(**raw), config.host)
    if raw := readings.get("services"):
        yield from host.services(CommandReading(**raw), config.host.services)


def _tests(readings: Json, gpus: Sequence[GpuReading], config: Config, failing: bool) -> Iterator[Finding]:
    if "cuda" in readings and not failing:  # after another fault, a CUDA error is only a symptom
        yield from cuda.judge(CudaReading(**readings["cuda"]), len(gpus))
    if recording := readings.get("dcgm_diag"):
        answering = [gpu.gpu for gpu in gpus if "handle" not in gpu.errors and gpu.gpu.uuid]
        for report in dcgmi_recording.Player(recording).diag(1, answering, _NEVER):
            yield from diag.judge(report, config.xid, config.dcgm.ignore_errors)


def findings(readings: Json, saved_background: Json, live: NvmlReading | None = None) -> list[Finding]:
    """Return the findings for the sources in `readings`. `live`, if given, replaces the NVML recording."""
    known = background.read(saved_background)
    config = known.config
    gpus: Sequence[GpuReading] = ()
    found: list[Finding] = []
    if "nvml" in readings:
        reading = nvml.identified(live or played_nvml(readings["nvml"]), known.gpus)
        gpus, found = reading.gpus, _gpus(reading, known)
    if raw := readings.get("infiniband"):
        ports = PortsReading(raw["problem"], tuple(Port(**port) for port in raw["ports"]))
        found += infiniband.judge(ports, config.expect, known.past)
    logged = _log(readings["kernel_log"], config) if "kernel_log" in readings else []
    found = [*passive.named(logged, [*known.gpus, *(gpu.gpu for gpu in gpus)]), *promoted(found, config.warnings.drain)]
    if gpus and (report := _health(readings)):
        found += health_findings(report, gpus, config, seen_xids.locations(found))
    found += _host(readings, config)
    found = passive.without_repeats(found)
    return [*found, *dict.fromkeys(_tests(readings, gpus, config, bool(having(Status.FAILURE, found))))]


def slurm_node(readings: Json) -> Json | None:
    """Return what gpuhc parses from Slurm's record of the node, or None if the record cannot be parsed."""
    try:
        state = parse_node("", "\n".join(readings.get("slurm", ())))
    except SlurmError:
        return None
    return {"state": sorted(state.flags), "gpus": state.gpus, "has_reason": bool(state.reason)}
