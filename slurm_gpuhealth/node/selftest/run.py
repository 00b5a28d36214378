"""Try each source in turn, and judge what they said.

This writes only lock files, in a state_dir that exists, and a temporary folder for the diag.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, unknown
from slurm_gpuhealth.node.health import diag
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.selftest import background, dcgm, gpus, host, kernel, programs, replay, skip_rules
from slurm_gpuhealth.node.selftest.trial import Json, Result, Trial, failed
from slurm_gpuhealth.sources.load_tools import TOOLS

_QUICK = 10  # seconds


class Source(NamedTuple):
    name: str
    attempt: Callable[[Trial, Deadline], Result]
    seconds: float
    skip_rule: Callable[[Trial], Result | None] = lambda trial: None


class Tried(NamedTuple):
    source: str
    result: Result
    seconds: float
    deadline: float

    def to_json(self) -> Json:
        return {"source": self.source, **self.result._asdict(), "seconds": self.seconds, "deadline": self.deadline}


class Selftest(NamedTuple):
    trial: Trial
    tried: list[Tried]
    background: Json
    findings: list[Finding]


def _sources(node: Node) -> Iterator[Source]:
    slow = node.config.healthcheck.deadline * 2 / 3  # the time that a health check's first reading gets
    quick = min(_QUICK, slow)
    yield Source("kernel_log", kernel.kernel_log, quick)
    yield Source("sysfs", host.sysfs, quick)
    yield Source("nvml", gpus.nvml, slow, skip_rules.from_gpus)
    yield Source("cuda", gpus.cuda, slow, skip_rules.from_cuda)
    yield Source("infiniband", host.infiniband, slow, skip_rules.from_pause)
    yield Source("filesystems", host.filesystems, quick, skip_rules.from_pause)
    yield Source("services", host.services, quick)
    yield Source("dcgmi", dcgm.dcgmi, quick, skip_rules.from_gpus)
    yield Source("pydcgm", dcgm.pydcgm, quick, skip_rules.from_gpus)
    yield Source("dcgm_health", dcgm.health, quick, skip_rules.from_gpus)
    yield Source("slurm", programs.slurm, quick)  # just before the diag, whose skip rule uses its job list
    yield Source("dcgm_diag", dcgm.diag, round(diag.time_limit(node, 1).remaining), skip_rules.from_diag)
    yield from (Source(test, partial(programs.load_tool, test), quick) for test in TOOLS)
    yield Source("torch", programs.torch, quick)


def _try(source: Source, trial: Trial) -> Tried:
    began = time.monotonic()
    try:
        result = source.skip_rule(trial) or source.attempt(trial, Deadline.after(source.seconds))
    except Exception as error:  # an answer that breaks a parser is the one most worth saving
        result = failed(f"gpuhc crashed on it: {error!r}", "report it, with the file from --save")
    trial.results[source.name] = result
    return Tried(source.name, result, round(time.monotonic() - began, 3), round(source.seconds, 1))


def selftest(config: Config) -> Selftest:
    node = Node(config, "selftest", read_only=True)
    trial, known = Trial(node), background.of(node)
    tried = [_try(source, trial) for source in _sources(node)]
    try:
        findings = replay.findings(trial.readings, known, trial.nvml)
    except Exception as error:
        findings = [unknown("selftest", f"gpuhc crashed on these readings: {error!r}")]
    return Selftest(trial, tried, known, findings)
