from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.status_view import ago
from slurm_gpuhealth.fleet import doctor as fleet
from slurm_gpuhealth.fleet.selection import administrator, fold, select
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.fleet.transport_trial import trial
from slurm_gpuhealth.model.findings import Finding, worst
from slurm_gpuhealth.node.install.doctor import examine
from slurm_gpuhealth.slurm.client import Slurm

_HEADER = ("STATUS", "WHAT", "PROBLEM", "FIX")


def _rows(findings: Iterable[Finding]) -> list[tuple[object, ...]]:
    return [(f.status, f.check, f.summary, f.evidence) for f in sorted(findings, key=lambda f: -f.status.rank)]


def _as_json(findings: Iterable[Finding]) -> list[dict[str, object]]:
    return [dict(zip(("status", "check", "summary", "fix"), row, strict=True)) for row in _rows(findings)]


def _print_nodes(nodes: dict[str, fleet.Examined]) -> None:
    alike: dict[tuple[object, ...], list[str]] = {}
    problems: dict[tuple[object, ...], list[str]] = {}
    for name, node in sorted(nodes.items(), key=lambda item: -item[1].status.rank):
        alike.setdefault((node.status, node.mode, node.version, node.config, node.driver, node.vbios), []).append(name)
        for row in _rows(node.findings):
            problems.setdefault(row, []).append(name)
    rows = []
    for row, names in alike.items():
        oldest = min(nodes[name].checked or 0 for name in names)
        rows.append((fold(names), *row, f"{ago(oldest)} ago" if oldest else None))
    common.print_table(("NODES", "STATUS", "MODE", "VERSION", "CONFIG", "DRIVER", "VBIOS", "CHECKED"), rows)
    if problems:
        print()
        common.print_table(("NODES", *_HEADER), [(fold(names), *row) for row, names in problems.items()], ragged=True)


def _of_nodes(transport: Transport, nodes: list[str], partition: str | None, as_json: bool) -> NoReturn:
    administrator(transport.slurm)
    examined = fleet.examine(transport, select(transport.slurm, nodes, partition))
    status = worst(node.status for node in examined.values())
    if as_json:
        listed = [
            {"node": name, "status": node.status, **node._asdict(), "findings": _as_json(node.findings)}
            for name, node in examined.items()
        ]
        common.print_json(status=status, nodes=listed)
    else:
        _print_nodes(examined)
    common.leave(status)


def doctor(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if nodes or partition:
        _of_nodes(common.connect(context, config), nodes or [], partition, as_json)
    settings = common.node_config(context, config)
    # A fallback from pyslurm is among the findings already.
    transport = Transport(Slurm(settings.paths), common.config_file(context, config))
    found = [*examine(settings), *trial(transport, settings.node)]
    status = worst(finding.status for finding in found)
    if as_json:
        common.print_json(status=status, findings=_as_json(found))
    elif found:
        common.print_table(_HEADER, _rows(found))
    else:
        print("The set-up of this node and slurm.conf are in order.")
    common.leave(status)
