"""Run a load test: one of the tools, or our own probe."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_gpuhealth import files, process
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.load import LoadReport
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.sources import load_probe_report
from slurm_gpuhealth.sources.load_tools import run_tool
from slurm_gpuhealth.sources.load_tools.running import run_loaded

PROBE = os.path.join(os.path.dirname(__file__), "load_probe.py")
_START_TIME = 300  # PyTorch and NCCL, from a cold shared file system


class Meeting(NamedTuple):
    """One node's side of a pair test."""

    rank: int
    address: str  # of the node with rank 0
    port: int
    wait: float  # for the partner


class LoadRunner(NamedTuple):
    config: Config
    gpus: Sequence[GpuReading]
    whole_node: bool
    lock_fds: Sequence[int]
    give_up: Callable[[], bool]

    def run(self, test: str, seconds: float) -> LoadReport:
        if test == "probe":
            return self._probe(seconds, 2 * seconds + _START_TIME)
        return run_tool(test, self.config, self.gpus, self.whole_node, seconds, self.lock_fds, self.give_up)

    def pair(self, meeting: Meeting, seconds: float) -> LoadReport:
        side = ["--pair-rank", str(meeting.rank), f"--address={meeting.address}", "--port", str(meeting.port)]
        return self._probe(seconds, 2 * (seconds + meeting.wait), *side, "--wait", f"{meeting.wait:g}")

    def _probe(self, seconds: float, limit: float, *pair_args: str) -> LoadReport:
        test, configured = "pair" if pair_args else "probe", self.config.paths.torch_python
        gpus = [reading.gpu for reading in self.gpus]
        try:
            python = process.find_program("python", configured) if configured else sys.executable
            if why := files.why_untrusted(os.stat(python)):
                raise ProgramError(f"will not run {python} as root: {why}")
            argv = [python, "-I", PROBE, "--seconds", f"{seconds:g}", *pair_args]
            code, out, err = run_loaded(argv, self.config, gpus, limit, self.lock_fds, self.give_up)
        except ProgramError as error:
            return LoadReport(test, str(error))
        report = load_probe_report.parse(out, err, [gpu.uuid or "" for gpu in gpus], bool(pair_args))
        return report._replace(
            problem="the probe timed out or was stopped" if code is None else report.problem,
            installed=report.installed or bool(configured),
            output=f"$ {shlex.join(argv)}\n{out}{err}",
        )
