from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from slurm_gpuhealth.cli.common import ConfigOption, JsonOption, leave, own_config, print_json, print_table
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.explain.verdict import Explanation, explain_file, explain_folder
from slurm_gpuhealth.explain.words import explain_word
from slurm_gpuhealth.model.load import METRICS
from slurm_gpuhealth.model.text import one_line

_HEADER = ("HOST", "STATUS", "CHECK", "WHERE", "FINDING", "REMEDY", "EVIDENCE")
_SPEED_HEADER = ("HOST", "MEASURE", "WHERE", "SPEED")
_ALWAYS_SHOWN = ("STATUS", "CHECK", "FINDING", "REMEDY")


def _explain(source: str, config: Config, exit_code: int) -> Explanation:
    if not os.path.isfile(source) and (meaning := explain_word(source, config)):
        return meaning
    try:
        if os.path.isdir(source):
            return explain_folder(source)
        with open(sys.stdin.fileno() if source == "-" else source, "rb", closefd=source != "-") as file:
            return explain_file(file, config, exit_code)
    except OSError as error:
        advice = "give a file, -, a code such as 79, or a reason or its first word"
        raise UsageError(f"cannot read {source}: {error.strerror}; {advice}") from None


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        shown = [n for n, title in enumerate(header) if title in _ALWAYS_SHOWN or any(row[n] for row in rows)]
        print_table([header[n] for n in shown], ([row[n] for n in shown] for row in rows))


def _print(source: str, explanation: Explanation) -> None:
    name = "standard input" if source == "-" else one_line(source)
    remark = "" if explanation.findings else ", no fault found"
    print(f"{name}: {explanation.status} ({explanation.kind}{remark})")
    rows = [
        (host, f.status, f.tag, f.gpu.label if f.gpu else f.part, f.summary, f.remedy, one_line(f.evidence, 160))
        for host, f in explanation.findings
    ]
    _table(_HEADER, rows)
    speeds = [
        (host, METRICS[metric].label, "" if gpu is None else f"gpu{gpu}", f"{value:.1f} {METRICS[metric].unit}")
        for host, (metric, value, gpu) in explanation.speeds
    ]
    _table(_SPEED_HEADER, speeds)
    for note in explanation.notes:
        print(note)


def explain(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE|-|WORD", help="A file, - for standard input, an XID, or a reason or its first word."
        ),
    ],
    exit_code: Annotated[int, typer.Option(metavar="N", help="The exit code of the tool that wrote the output.")] = 0,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    explanation = _explain(source, own_config(context, config), exit_code)
    if as_json:
        findings = [{**finding.to_json(), "host": host} for host, finding in explanation.findings]
        speeds = [
            {"host": host, "metric": metric, "gpu": gpu, "value": value, "unit": METRICS[metric].unit}
            for host, (metric, value, gpu) in explanation.speeds
        ]
        print_json(
            status=explanation.status, kind=explanation.kind, findings=findings, notes=explanation.notes, speeds=speeds
        )
    else:
        _print(source, explanation)
    leave(explanation.status)
