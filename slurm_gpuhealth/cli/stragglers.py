from __future__ import annotations

import re
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet import steps as step_files
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.training.records import KEPT_STEPS, file_name
from slurm_gpuhealth.training.stragglers import MIN_STEPS, Comparison, Pace, compare

_SHOWN = 8


def _named(pace: Pace) -> str:
    rank = pace.rank
    where = f"rank {rank.number} on {one_line(rank.node, 64)}" + (f" GPU {one_line(rank.gpu, 64)}" if rank.gpu else "")
    return where + (f" ({one_line(rank.uuid, 64)})" if rank.uuid else "")


def _verdict(found: Comparison) -> tuple[Status, str]:
    if slow := [pace for pace in found.paces if pace.is_straggler]:
        others = f"; {len(slow)} ranks are slow in all" if len(slow) > 1 else ""
        how = f"is {slow[0].slower:.0%} slower than the others, and was last in {slow[0].last:.0%} of the steps"
        return Status.WARNING, f"{_named(slow[0])} {how}{others}"
    if found.world == 1:
        return Status.UNKNOWN, "the run has one rank, and nothing to compare it with"
    if not found.paces:
        return Status.UNKNOWN, f"too few steps are recorded yet; each rank needs {MIN_STEPS}"
    if not found.has_waits:
        return Status.UNKNOWN, "the step timer has seen no collective; pass it the model, or use timer.waiting()"
    if found.missing:
        return Status.UNKNOWN, f"no straggler among the {len(found.paces)} of {found.world} ranks that have step times"
    return Status.OK, "no straggler"


def _as_json(pace: Pace) -> dict[str, object]:
    rank = pace.rank
    who = {"rank": rank.number, "node": rank.node, "gpu": rank.gpu or None, "uuid": rank.uuid or None}
    figures = {"work_seconds": pace.work, "delay_seconds": pace.delay, "slower": pace.slower, "last": pace.last}
    return {**who, "straggler": pace.is_straggler, "steps": pace.steps, **figures}


def _show(found: Comparison, problems: dict[int, str]) -> None:
    if found.step_time is not None:
        print(f"{found.world} ranks, {found.steps} steps of {found.step_time * 1000:,.1f} ms; the slowest:")
        shown = [pace for place, pace in enumerate(found.paces) if pace.is_straggler or place < _SHOWN]
        rows = (
            (p.rank.number, p.rank.node, p.rank.gpu, f"{p.work * 1000:,.1f} ms", f"{p.slower:+.1%}", f"{p.last:.0%}")
            for p in shown
        )
        common.print_table(("RANK", "NODE", "GPU", "WORK", "SLOWER", "LAST"), rows)
        if found.missing:
            print(f"Ranks without these steps: {one_line(', '.join(map(str, found.missing)), 200)}")
    for rank, problem in list(problems.items())[:_SHOWN]:
        print(f"{file_name(rank)} is left out: {problem}")


def stragglers(
    context: typer.Context,
    job: Annotated[
        str, typer.Argument(metavar="ID|FOLDER", help="A job id, or the folder that its step timers write to.")
    ],
    steps: Annotated[
        int, typer.Option(min=MIN_STEPS, max=KEPT_STEPS, metavar="N", help="Compare the last N steps.")
    ] = 100,
    margin: Annotated[str, typer.Option(metavar="SHARE", help="How much slower a rank must be to be named.")] = "5%",
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3})?%", margin) or not float(margin[:-1]):
        raise UsageError(f"--margin: {one_line(margin, 40)!r} is not a percentage above 0; write one such as 5%")
    if re.fullmatch(r"[0-9]+[_+][0-9]+", job):
        raise UsageError(f"give the plain job id of job {job}, which sacct shows as JobIDRaw")
    is_id = re.fullmatch(r"[0-9]{1,10}", job)
    settings = common.readable_config(context, config).for_node(node_name()).jobs
    folder = step_files.find(job, settings.steps_dir) if is_id else job
    records, problems = step_files.read(folder)
    found = compare(records, steps, float(margin[:-1]) / 100)
    status, summary = _verdict(found)
    if as_json:
        run = {"restart": found.restart, "world_size": found.world, "steps": found.steps}
        common.print_json(
            status=status,
            summary=summary,
            folder=folder,
            **run,
            step_seconds=found.step_time,
            stragglers=[_as_json(pace) for pace in found.paces if pace.is_straggler],
            ranks=list(map(_as_json, found.paces)),
            missing=found.missing,
            damaged=[{"rank": rank, "problem": problem} for rank, problem in problems.items()],
        )
    else:
        print(f"Job {job}: {summary}" if is_id else summary)
        _show(found, problems)
        if is_id:
            print(f"Read from {one_line(folder, 1000)}. Its name ends with the uid of the user who wrote it.")
    common.leave(status)
