from __future__ import annotations

from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.check import print_findings
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.selftest import gpus, run, saved


def _print(test: run.Selftest) -> None:
    rows = [
        (source, result.verdict, f"{seconds:.2f}", result.detail + (f". Fix: {result.fix}" if result.fix else ""))
        for source, result, seconds, _ in test.tried
    ]
    common.print_table(("SOURCE", "VERDICT", "SECONDS", "DETAIL"), rows)
    alike: dict[tuple[str, str], list[str]] = {}
    for query, error, numbers in gpus.unanswered(test.trial):
        alike.setdefault((",".join(map(str, numbers)), error), []).append(query)
    if alike:
        print("\nQueries that NVML did not answer. It is normal for a GPU model to lack a few:")
        common.print_table(("GPUS", "ERROR", "QUERIES"), ((*key, ", ".join(names)) for key, names in alike.items()))
    if test.findings:
        print("\nWhat the readings show. This does not count toward the exit code; gpuhc check judges the node:")
        print_findings(test.findings)


def selftest(
    context: typer.Context,
    save: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Save the raw readings to a new file, with serials and names replaced."),
    ] = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    settings = common.node_config(context, config)
    if save is not None:
        saved.check_path(save)
    test = run.selftest(settings)
    status = worst(tried.result.status for tried in test.tried)
    alike, problem = None, {}
    if save is not None:
        document = saved.document(test)
        try:
            saved.write(save, document)
            alike = saved.replays_alike(document)
        except UsageError as error:  # the verdicts are still worth having
            save, status, problem = None, worst([status, Status.UNKNOWN]), {"error": one_line(str(error), 1000)}
    if as_json:
        common.print_json(
            node=settings.node,
            status=status,
            sources=[tried.to_json() for tried in test.tried],
            unanswered=[query._asdict() for query in gpus.unanswered(test.trial)],
            findings=[finding.to_json() for finding in test.findings],
            saved=save,
            replays=alike,
            **problem,
        )
    else:
        print(f"{settings.node}: sources {status}")
        _print(test)
        if save:
            print(f"\nSaved {save}. Read it before you share it.")
            if not alike:
                print("Replaying it does not give these findings. That is a bug in gpuhc; please report it.")
    if problem:
        common.warn(problem["error"])
    common.leave(status)
