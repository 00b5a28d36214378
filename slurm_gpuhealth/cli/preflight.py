from __future__ import annotations

import os
import shutil
from typing import Annotated, Any

import typer

from slurm_gpuhealth.checks import speed
from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.speeds import rounds_as_json
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.config.schema import LOAD_DURATION
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.selection import expand, fold_for_slurm
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.load import WHOLE_NODE
from slurm_gpuhealth.model.text import counted, one_line
from slurm_gpuhealth.preflight.steps import Steps
from slurm_gpuhealth.preflight.survey import Survey, Tested
from slurm_gpuhealth.slurm.client import Slurm


def _allocation() -> tuple[int, list[str]]:
    job, nodes = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_JOB_NODELIST")
    if not job.isdecimal() or not nodes:
        raise UsageError("preflight tests the nodes of your own job; run it in a batch script or under salloc")
    # Of a step with a terminal, only the first task runs what the user types.
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ:
        raise UsageError("preflight starts its own job steps; run it once, without srun")
    return int(job), expand([nodes])


def _program(python: str) -> str:
    if not (found := shutil.which(python)):
        raise UsageError(f"--python: {one_line(python, 200)!r} is missing or not executable")
    return os.path.abspath(found)


def preflight(
    context: typer.Context,
    duration: Annotated[
        str, typer.Option(metavar="TIME", help="How long the GPUs are loaded. Each all-reduce takes half as long.")
    ] = "10s",
    time_limit: Annotated[str, typer.Option(metavar="TIME", help="The limit for all tests together.")] = "5m",
    python: Annotated[
        str | None,
        typer.Option(metavar="PROGRAM", help="A Python with PyTorch. By default paths.torch_python, or else python3."),
    ] = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    seconds = common.parsed("--duration", LOAD_DURATION, duration)
    limit = common.parsed("--time-limit", LOAD_DURATION, time_limit)
    if seconds >= limit:
        raise UsageError("--duration must be shorter than --time-limit")
    job, nodes = _allocation()
    python = None if python is None else _program(python)
    settings = common.readable_config(context, config).for_node(node_name())
    env = {**os.environ, **({"GPUHC_CONFIG": settings.file} if settings.file else {})}
    steps = Steps(Slurm(settings.paths), job, env, settings.paths.python, Deadline.after(limit))
    survey = Survey(steps, nodes, settings.speed, python, (lambda text: None) if as_json else common.warn)
    survey.test_alone(seconds)
    survey.test_in_pairs(seconds / 2, settings.load.port, job)
    survey.report_bad_nodes()
    status = worst(node.status for node in survey.nodes.values())
    if as_json:
        listed = [_to_json(name, node) for name, node in survey.nodes.items()]
        exclude = fold_for_slurm(survey.bad) if survey.bad else ""
        common.print_json(status=status, job=job, exclude=exclude, nodes=listed, rounds=rounds_as_json(survey.rounds))
    else:
        _print(survey, job, status)
    common.leave(status)


def _to_json(name: str, node: Tested) -> dict[str, Any]:
    numbers = {reading.gpu.uuid: reading.gpu.number for reading in node.gpus}
    return {
        "node": name,
        "status": node.status,
        "findings": [finding.to_json() for finding in node.findings],
        "speeds": [
            {"metric": metric, "gpu": numbers.get(part), "uuid": None if part == WHOLE_NODE else part, "value": value}
            for metric, parts in speed.settled(node.runs).items()
            for part, value in parts.items()
        ],
        "pair_speed": node.pair_speed,
        "reported": node.reported,
    }


def _described(node: Tested) -> str:
    gravest = sorted(node.findings, key=lambda finding: -finding.status.rank)
    more = f" (and {len(gravest) - 1} more; see --json)" if len(gravest) > 1 else ""
    return gravest[0].described + more if gravest else ""


def _print(survey: Survey, job: int, status: Status) -> None:
    print(f"Job {job}: {status} ({counted(len(survey.nodes), 'node')})")
    ordered = sorted(survey.nodes.items(), key=lambda item: item[1].status.rank)
    common.print_by_node(("STATUS", "FINDING"), {name: (node.status, _described(node)) for name, node in ordered})
    if survey.bad:
        print(f"Submit the job again with --exclude={fold_for_slurm(survey.bad)}")
