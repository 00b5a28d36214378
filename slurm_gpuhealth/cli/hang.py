from __future__ import annotations

from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.fleet.hang import diagnose
from slurm_gpuhealth.hang.facts import Diagnosis, Verdict


def _show(name: str, diagnosis: Diagnosis) -> None:
    print(f"Job {name}: {diagnosis.verdict}; {diagnosis.summary}")
    if diagnosis.verdict is Verdict.STALLED:
        print(f"Cause: {diagnosis.cause}")
    for who, evidence in diagnosis.culprits:
        print(who.label + (f", pid {who.pid}" if who.pid else ""), *(f"  {line}" for line in evidence), sep="\n")
    for note in diagnosis.notes:
        print(f"Note: {note}")


def hang(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="JOB", help="A job id, such as 4711, or 4711_3 in an array.")],
    seconds: Annotated[
        int, typer.Option(metavar="N", min=1, max=600, help="How many seconds to watch for progress.")
    ] = 5,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    common.check_job_id(name)
    file = common.readable_config(context, config)
    job, diagnosis = diagnose(common.slurm_for(file), file, name, seconds)
    if as_json:
        fields = {**diagnosis._asdict(), "culprits": [culprit.to_json() for culprit in diagnosis.culprits]}
        common.print_json(status=diagnosis.verdict.status, job=job.id, **fields)
    else:
        _show(name, diagnosis)
    common.leave(diagnosis.verdict.status)
