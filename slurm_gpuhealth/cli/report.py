from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.common import warn
from slurm_gpuhealth.cli.head import head_archive
from slurm_gpuhealth.config import values
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.export.report import chargeback, chargeback_csv, gaps, page, period, text
from slurm_gpuhealth.export.report import output as files
from slurm_gpuhealth.export.report.gather import Report, gaps_of, gather, jobs_of
from slurm_gpuhealth.export.report.outages import FAILURE
from slurm_gpuhealth.export.report.period import DAY, Period
from slurm_gpuhealth.export.report.summary_section import out_now, unprotected
from slurm_gpuhealth.fleet import failure_rate
from slurm_gpuhealth.fleet.powered_down import real_gaps
from slurm_gpuhealth.fleet.report import read_accounting, survey
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import counted, one_line

_DEFAULT_FILE = "gpuhc-report.html"
_RANKINGS, _RANKED = ("worst_nodes", "worst_gpus", "slowest_nodes", "hottest_gpus"), 10
_SINCE = values.duration(1, 3650 * DAY, ", which is 3650d")
_TABLE = values.choice({name: name for name in chargeback_csv.TABLES})
_GAPS = {
    gaps.NEVER_FETCHED: "never fetched",
    gaps.NOT_FETCHED: "last fetched before the period's end",
    gaps.DROPPED: "the archive has dropped the oldest records",
}


def _as_json(made: Report) -> dict[str, object]:
    figures = made.figures
    return {
        "start": made.period.start,
        "end": made.period.end,
        "step_days": made.period.step,
        **figures._asdict(),
        **{key: getattr(figures, key)[:_RANKED] for key in _RANKINGS},
        "ranked": {key: len(getattr(figures, key)) for key in _RANKINGS},
        "summary": made.summary._asdict(),
        "before": made.before._asdict(),
        "accounting": made.accounting.downtimes is not None,
        "out": [dict(zip(("node", "state", "reason", "hours"), row, strict=True)) for row in out_now(made)],
        "unprotected": [{"node": name, "why": why} for name, why in unprotected(made)],
        "temperature": figures.temperature._asdict(),
        "speeds": [{**speed._asdict(), "spread": speed.spread._asdict()} for speed in figures.speeds],
        "chargeback": {
            **made.chargeback._asdict(),
            "idle_rule": {
                "utilisation_below": chargeback.IDLE_BELOW,
                "min_seconds": chargeback.IDLE_AFTER,
                "min_sampled_share": chargeback.SAMPLED_SHARE,
            },
            "gaps": [gap._asdict() for gap in made.gaps],
        },
    }


def _summary(made: Report) -> str:
    figures = made.figures
    nodes, failures = counted(figures.nodes, "node"), counted(figures.failures, "failure")
    # Nodes with a common cause are one failure, so more nodes can have one open than there are failures.
    still = f"still open on {counted(len(figures.open), 'node')}" if figures.open else "none still open"
    lost = f"{nodes}, {failures} ({still}), {figures.gpu_hours[FAILURE]:,.1f} GPU-hours lost"
    out = sum(node.present.is_out for node in made.nodes)
    return f"{lost}; {counted(out, 'node')} out of service" if out else lost


def _warn_of(found: Sequence[gaps.Gap]) -> None:
    missing: dict[str, list[str]] = {}
    for gap in found:
        missing.setdefault(gap.why, []).append(gap.node)
    for why, names in missing.items():
        warn(f"jobs may be missing from {one_line(fold(names), 200)}: {_GAPS[why]}")


def _refuse_conflicts(as_json: bool, output: str | None, csv: str | None, summary: bool) -> None:
    if as_json and output == "-":
        raise UsageError("--json and --output - both print to stdout; give --output a file")
    if csv is not None and (as_json or output):
        raise UsageError("--csv prints to stdout, so it cannot be used with --json or --output")
    if summary and (as_json or csv is not None or output == "-"):
        raise UsageError("--summary prints to stdout, so it cannot be used with --json, --csv or --output -")


def _periods(since: str | None, week: str | None, month: str | None, now: float) -> tuple[Period, Period]:
    """Return the report's period, and the one before it."""
    if sum(given is not None for given in (since, week, month)) > 1:
        raise UsageError("--since, --week and --month each choose the period; give only one of them")
    if week is not None:
        return common.parsed("--week", lambda given: period.named("week", given, now), week)
    if month is not None:
        return common.parsed("--month", lambda given: period.named("month", given, now), month)
    covered = Period.last(common.parsed("--since", _SINCE, "90d" if since is None else since), now)
    return covered, covered.before


def _write(made: Report, path: str | None, to_stdout: bool) -> None:
    if path:
        files.write(path, page.render(made))
    elif to_stdout:
        sys.stdout.buffer.write(page.render(made).encode())


def report(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="How far back the report goes. By default 90d.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=f"The file to write, or - for stdout. By default ./{_DEFAULT_FILE}."
        ),
    ] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Contact no node, and use only the archive.")] = False,
    csv: Annotated[
        str | None, typer.Option(metavar="TABLE", help=f"Print GPU use as CSV: {', '.join(chargeback_csv.TABLES)}.")
    ] = None,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="Cover a month in UTC, such as 2026-03 or last.")
    ] = None,
    week: Annotated[
        str | None, typer.Option(metavar="YYYY-Www", help="Cover a week in UTC, such as 2026-W11 or last.")
    ] = None,
    summary: Annotated[bool, typer.Option("--summary", help="Print a summary in plain text, for mail.")] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    _refuse_conflicts(as_json, output, csv, summary)
    _periods(since, week, month, time.time())  # refuse a mistake before the fetch, which can take minutes
    table = None if csv is None else common.parsed("--csv", _TABLE, csv)
    target = output or (None if as_json or table or summary else _DEFAULT_FILE)
    path = os.path.abspath(target) if target and target != "-" else None
    scope = ", ".join([*(nodes or ()), *([f"partition {partition}"] if partition else ())])
    transport = common.connect(context, config)
    with head_archive(transport) as archive:
        present, off = survey(transport, archive, nodes or (), partition, offline, warn)
        now, made = time.time(), None
        covered, before = _periods(since, week, month, now)
        if table:
            chargeback_csv.write(sys.stdout, table, jobs_of(archive, present, covered.start, covered.end))
            found = gaps_of(archive, present, covered.start, covered.end, now)
            _warn_of(real_gaps(transport.slurm, found, set(off)))
        else:
            known = read_accounting(transport.slurm, before.start, warn)
            scope = one_line(scope, 120)
            made = gather(archive, present, covered, scope, offline, before=before, now=now, accounting=known)
            made = made._replace(gaps=real_gaps(transport.slurm, made.gaps, set(off)))
            _write(made, path, target == "-")
        failure_rate.share(archive, transport.config, now, warn)
    errors = {node.name: node.error for node in present if node.error}
    if made and as_json:
        common.print_json(file=path, errors=errors, powered_down=off, **_as_json(made))
    else:
        if errors:
            name, problem = next(iter(errors.items()))
            silent = one_line(fold(errors), 200)
            warn(f"no answer from {silent} ({name}: {problem}); the report uses their archived history")
        if made and summary:
            print(text.render(made))
        elif made and path:
            print(f"Wrote {one_line(path, 1000)}\n{_summary(made)}")
    common.leave(Status.UNKNOWN if errors else Status.OK)
