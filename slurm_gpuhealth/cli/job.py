from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import SlurmError, UsageError
from slurm_gpuhealth.fleet.job import JobRun, OnNode, runs
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import worst
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs, JobState
from slurm_gpuhealth.store import published

_UNITS = {"utilisation": ("%", 1), "memory": (" GiB", 1 << 30), "temperature": (" C", 1), "power": (" W", 1)}
_ACTIVE = ("RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")


def _look_up(config: Config, name: str) -> tuple[int, JobState | None, list[JobRun]]:
    state = None
    with suppress(SlurmError):  # the records need no controller
        state = Jobs(Slurm.for_command(config, Deadline.after(15))).find(name)
    if not state and not name.isdecimal():
        raise UsageError(f"Slurm does not show job {name}; give its plain job id, which sacct shows as JobIDRaw")
    number, folder = state.id if state else int(name), config.jobs.record_dir
    if not folder:
        raise UsageError("this cluster publishes no records of jobs; an administrator can set jobs.record_dir")
    try:
        found = published.read(folder, number)
    except PermissionError:
        raise UsageError(f"only the owner of job {name} can read its records") from None
    except OSError as error:
        raise UsageError(f"cannot read {published.folder_of(folder, number)}: {error.strerror}") from None
    made = runs(found, {state.restarts: state.nodes} if state and state.nodes else {})
    if not made:
        raise UsageError(f"job {name} has no record in {folder}: it has not run, had no GPUs, or ended too long ago")
    return number, state, made


def _usage(nodes: Sequence[OnNode]) -> str:
    parts = []
    for name, (unit, scale) in _UNITS.items():
        if sampled := [node.usage[name] for node in nodes if name in node.usage]:
            mean, peak = fmean(one["mean"] for one in sampled), max(one["peak"] for one in sampled)
            parts.append(f"{name} {mean / scale:.0f}{unit} (peak {peak / scale:.0f})")
    return ", ".join(parts) or "not sampled"


def _show(run: JobRun, title: str, is_active: bool) -> None:
    lead = run.lead
    print(f"{title}: {'it has not ended yet' if is_active and lead.ended is None else lead.summary}")
    if ended := next((node.exit for node in run.nodes if node.exit and any(node.exit.values())), None):
        print(f"  ended by signal {ended['signal']}" if ended["signal"] else f"  exit code {ended['code']}")
    if recorded := [node for node in run.nodes if node.gpu_seconds is not None]:
        hours = sum(node.gpu_seconds or 0 for node in recorded) / 3600
        print(f"  {hours:,.2f} GPU-hours; usage of a GPU: {_usage(recorded)}")
    alike: dict[tuple[str, ...], list[str]] = {}
    for node in sorted(run.nodes, key=lambda node: -node.verdict.rank):
        alike.setdefault((node.verdict, *node.evidence), []).append(node.node)
    for (verdict, *evidence), names in alike.items():
        print(f"  {one_line(fold(names), 2000)}: {verdict}", *(f"    {line}" for line in evidence), sep="\n")


def _as_json(run: JobRun) -> dict[str, object]:
    nodes = [{key: value for key, value in node._asdict().items() if key != "since"} for node in run.nodes]
    return {"restart": run.restart, "verdict": run.lead.verdict, "summary": run.lead.summary, "nodes": nodes}


def job(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="ID", help="A job id, such as 4711, or 4711_3 in an array.")],
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    common.check_job_id(name)
    number, state, made = _look_up(common.own_config(context, config), name)
    status = worst(run.lead.verdict.status for run in made)
    if as_json:
        known = {"state": state and state.state, "admin_comment": state and state.admin_comment}
        common.print_json(status=status, job=number, **known, runs=list(map(_as_json, made)))
    else:
        for run in made:
            is_active = bool(state and state.state in _ACTIVE and state.restarts == run.restart)
            _show(run, f"Job {name}" + (f", run {run.restart + 1}" if made[-1].restart > 0 else ""), is_active)
        if state:
            print(f"State in Slurm: {state.state}")
        if state and state.admin_comment:
            print(f"AdminComment: {one_line(state.admin_comment, 3000)}")
    common.leave(status)
