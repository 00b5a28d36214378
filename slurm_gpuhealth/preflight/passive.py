"""The passive checks that a user can run: those of the job's own GPUs, and of the node's network ports."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slurm_gpuhealth.checks import by_setting, infiniband, nvml
from slurm_gpuhealth.checks.registry import CheckContext
from slurm_gpuhealth.config.settings import Config, Expect
from slurm_gpuhealth.model.baselines import Baselines
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, unknown
from slurm_gpuhealth.model.readings import GpuReading, Probe
from slurm_gpuhealth.policy import confirmation, job_gpus
from slurm_gpuhealth.sources.infiniband import PortsProbe
from slurm_gpuhealth.sources.nvml import NvmlProbe

_TIME = 20
_NO_PAST = Baselines({}, {})  # only root can read what the node has learned


class Seen(NamedTuple):
    findings: Sequence[Finding]
    gpus: Sequence[GpuReading] = ()


def devices(env: Mapping[str, str]) -> list[str]:
    return [name for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name not in ("", "NoDevFiles")]


def own_gpus(readings: Sequence[GpuReading], env: Mapping[str, str]) -> list[GpuReading] | None:
    """Return the GPUs that CUDA gives the job, or None if they cannot be told from other jobs' GPUs."""
    names = devices(env)
    if not all(name.isdecimal() for name in names):
        named = job_gpus.by_uuid(names, [reading.gpu for reading in readings])
        return [reading for reading in readings if reading.gpu in named] if named else None
    if len(readings) <= len(names):  # the job has the whole node, or its cgroup hides the other GPUs
        return list(readings)
    # CUDA puts the fastest model first, and only like GPUs in NVML's order.
    models = {reading.device_id for reading in readings} - {None}
    is_in_order = len(models) <= 1 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not is_in_order or max(map(int, names)) >= len(readings):
        return None
    return [readings[int(name)] for name in names]


def _judged(rule: Callable[[Expect], Iterator[Finding]], expect: Expect) -> list[Finding]:
    """Make a warning of a failure that only a setting causes. Else a wrong setting has users exclude every node."""
    return [
        confirmation.downgrade(f, f"according to the site's setting {f.setting}")
        if f.setting and f.status is Status.FAILURE
        else f
        for f in by_setting.judged(rule, expect)
    ]


def _read(config: Config, env: Mapping[str, str]) -> Seen:
    deadline, names = Deadline.after(_TIME), devices(env)
    probe = NvmlProbe(config.paths.nvidia_lib, None, deadline)
    found: list[Finding] = []
    if config.expect.ib_ports != 0:
        ports = PortsProbe(config.paths.sysfs, None, deadline, named=config.expect.ports).result()
        found += _judged(lambda expect: infiniband.judge(ports, expect, _NO_PAST), config.expect)
    reading = probe.result()
    own = own_gpus(reading.gpus, env) if reading.probe is Probe.DONE and reading.gpus else []
    if own is None:
        return Seen([*found, unknown("gpus", "cannot tell which of the node's GPUs belong to the job")])
    # Several MIG instances can be of one GPU.
    count = len(own) if any(gpu.mig_enabled for gpu in own) else len(names)
    of_the_job = reading._replace(gpus=tuple(own))

    def rule(expect: Expect) -> Iterator[Finding]:
        return nvml.judge(of_the_job, CheckContext(expect._replace(gpus=count), _NO_PAST, reading.gpus), (), hung=False)

    return Seen([*found, *_judged(rule, config.expect)], own)


def look(config: Config, env: Mapping[str, str]) -> Seen:
    if not devices(env):
        return Seen([unknown("gpus", "the job has no GPU on this node")])
    seen = _read(config, env)
    if any(map(confirmation.needs_second_reading, seen.findings)):
        second = _read(config, env)
        return Seen(confirmation.confirmed(seen.findings, second.findings), second.gpus)
    return seen
