"""The step that times the Prolog through its wrapper, beside the floor script of benchmarks/prolog.py."""

from __future__ import annotations

import os
import sys
from functools import partial

from benchmarks.timing import FLOOR, cost, in_turn
from slurm_gpuhealth import files, process
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.node.install import setup
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources.probe import driver_env
from tests.gpu.idle import read_gpu
from tests.gpu.outcome import Context, Outcome, Stop, Verdict, headlines, why_unfinished

_ROUNDS = 7
_TARGET = 1.75  # times the floor, as in benchmarks/prolog.py
_JOB = 7


def _findings_of_its_runs(context: Context) -> list[Finding]:
    """The wrapper exits with 0 whatever goes wrong, and a Prolog that did nothing would look fast."""
    node = Node(context.config, "test-gpu", read_only=True)
    if error := files.read_text(node.path("hook-error") or ""):
        raise Stop(Verdict.FAILED, error)
    findings = [event.finding for event in node.store.events(1000) if event.finding]
    unread = [finding for finding in having(Status.UNKNOWN, findings) if finding.check == "nvml"]
    if unread or not (node.store.inventory() or having(Status.FAILURE, findings)):
        raise Stop(Verdict.FAILED, f"the Prolog did not read the GPUs. {headlines(unread)}".strip())
    if _JOB not in [job.id for job in running.listed(node)]:
        raise Stop(Verdict.FAILED, "the Prolog did not record its job")
    return findings


def prolog(context: Context) -> Outcome:
    gpu, config = read_gpu(context).gpu, context.config
    wrapper = str(context.folder / "prolog")
    files.replace(wrapper, setup.scripts(str(context.folder))[wrapper], 0o755)
    # Slurm gives a hook no LD_LIBRARY_PATH, but a container may have nothing else that leads to the driver.
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    env |= {"SLURMD_NODENAME": config.node, "SLURM_JOB_ID": str(_JOB), "SLURM_JOB_USER": "nobody"}
    env |= dict.fromkeys(("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"), str(gpu.number))
    commands = {
        "floor": ([sys.executable, "-I", "-c", FLOOR], driver_env(config.paths.nvidia_lib)),
        "prolog": (["/bin/sh", wrapper], env),
    }
    allowed = context.deadline.remaining
    for name, (argv, environment) in commands.items():
        if (finished := process.run(argv, context.deadline, environment)).code != 0:
            return Outcome(Verdict.FAILED, f"the {name} {why_unfinished(finished)}", log=finished.err)
    # Without persistence mode a round takes seconds. in_turn adds one round to those asked for.
    fitting = int(context.deadline.remaining / (allowed - context.deadline.remaining) * 0.7) - 1
    rounds = max(1, min(_ROUNDS, fitting))
    costs = in_turn({name: partial(cost, *command) for name, command in commands.items()}, rounds)
    failures = having(Status.FAILURE, _findings_of_its_runs(context))
    ours, floor = costs["prolog"].wall, costs["floor"].wall
    detail = f"{ours / floor:.2f} times the floor ({ours * 1e3:.0f} ms against {floor * 1e3:.0f})"
    notes = {"ratio": ours / floor, "rounds": rounds, **{name: one._asdict() for name, one in costs.items()}}
    if failures:
        detail = f"the Prolog finds a fault, so {detail} is not a healthy Prolog's time: {headlines(failures)}"
        return Outcome(Verdict.NOT_RUN, detail, notes=notes)
    above = f", which is above the target of {_TARGET}" if ours / floor > _TARGET else ""
    return Outcome(Verdict.PASSED, detail + above, notes=notes)
