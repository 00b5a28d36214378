from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from slurm_gpuhealth.cli.common import ConfigOption, JsonOption, leave, node_config, print_json, print_table
from slurm_gpuhealth.cli.speeds import Speed, cells, print_speeds
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.model.findings import Finding, worst
from slurm_gpuhealth.model.readings import Port
from slurm_gpuhealth.model.text import counted
from slurm_gpuhealth.node import check as flow


def print_findings(findings: Sequence[Finding]) -> None:
    rows = [(f.status, f.tag, f.gpu and f.gpu.label, f.summary, f.remedy) for f in findings]
    if rows:
        print_table(("STATUS", "CHECK", "GPU", "FINDING", "REMEDY"), rows)
    places = {f.gpu.label if f.gpu else "The node": f.place for f in findings if f.place}
    for what, place in places.items():
        print(f"{what} is in {place.label}")


def _print_speeds(speeds: Sequence[Speed], findings: Sequence[Finding]) -> None:
    rows = []
    for number in dict.fromkeys(speed["gpu"] for speed in speeds):
        own = [finding for finding in findings if (finding.gpu and finding.gpu.number) == number]
        rows.append(
            ("all" if number is None else f"gpu{number}", cells([s for s in speeds if s["gpu"] == number], own))
        )
    print_speeds("GPU", rows)


def _print_ports(title: str, ports: Sequence[Port]) -> None:
    alike: dict[str, list[str]] = {}
    for port in ports:
        state = f"{port.rate:g} Gb/s" if port.rate else port.state.lower() or "unreadable"
        alike.setdefault(state, []).append(port.name)
    if alike:
        print(f"{title}:", "; ".join(f"{', '.join(names)} ({state})" for state, names in alike.items()))


def check(
    context: typer.Context,
    level: Annotated[
        int | None, typer.Option(min=0, max=4, metavar="N", help="The level of dcgmi diag to add. 0 runs none.")
    ] = None,
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run a suite: image, boot, burn-in, or one from the config.")
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these GPUs, by index or UUID, such as 0,3.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    wanted = (gpus or "").replace(",", " ").split()
    if gpus is not None and not wanted:
        raise UsageError("--gpus names no GPU; write a list such as 0,3")
    settings = node_config(context, config)
    chosen = None if suite is None else flow.find_suite(settings, suite)
    level = (chosen.level if chosen else 0) if level is None else level
    checked = flow.check(settings, level, wanted, chosen)
    findings = sorted(checked.findings, key=lambda finding: -finding.status.rank)
    status = worst(finding.status for finding in findings)
    if as_json:
        listed = [finding.to_json() for finding in findings]
        skipped = [{"check": name, "gpus": [gpu.number for gpu in on]} for name, on in checked.skipped.items()]
        ports = [
            {"name": port.name, "layer": port.layer, "state": port.state, "rate": port.rate, "watched": watched}
            for port, watched in checked.ports
        ]
        print_json(
            node=settings.node,
            status=status,
            level=level,
            gpus=len(checked.gpus),
            findings=listed,
            skipped=skipped,
            suite=suite,
            ports=ports,
            **(checked.load or {}),
        )
    else:
        print(f"{settings.node}: {status} ({counted(len(checked.gpus), 'GPU')}, level {level})")
        print_findings(findings)
        if checked.load:
            _print_speeds(checked.load["speeds"], findings)
        _print_ports("Ports watched", [port for port, watched in checked.ports if watched])
        _print_ports("Ports not watched", [port for port, watched in checked.ports if not watched])
        if checked.skipped:
            some = {name: on for name, on in checked.skipped.items() if 0 < len(on) < len(checked.gpus)}
            where = {name: f" ({', '.join(gpu.label for gpu in on)})" for name, on in some.items()}
            print("Skipped, as not supported here:", ", ".join(name + where.get(name, "") for name in checked.skipped))
    leave(status)
