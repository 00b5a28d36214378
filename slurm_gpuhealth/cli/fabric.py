from __future__ import annotations

from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.head import DrainOption, bench_nodes_of, drained_now, named_nodes
from slurm_gpuhealth.cli.speeds import rounds_as_json
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.config.schema import LOAD_DURATION
from slurm_gpuhealth.fleet.fabric import Fabric, Surveyed
from slurm_gpuhealth.model.findings import Status, worst


def fabric(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    duration: Annotated[str, typer.Option(metavar="TIME", help="How long each all-reduce runs.")] = "10s",
    wait: Annotated[str, typer.Option(metavar="TIME", help="How long a node waits for its partner to answer.")] = "2m",
    drain: DrainOption = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    seconds, patience = (
        common.parsed("--duration", LOAD_DURATION, duration),
        common.parsed("--wait", LOAD_DURATION, wait),
    )
    transport = common.connect(context, config)
    with bench_nodes_of(transport, named_nodes(transport, nodes, partition), as_json, "fabric") as bench_nodes:
        surveyed = Fabric(bench_nodes, transport.config.for_node(node_name()), seconds, patience).survey(drain)
    overall, drained = worst(verdict.finding.status for verdict in surveyed.verdicts.values()), drained_now(transport)
    if as_json:
        listed = [
            {
                "node": name,
                "status": f.status,
                "speed": speed,
                "drained": name in drained,
                "findings": [f.to_json()] if f.status is not Status.OK else [],
            }
            for name, (f, speed) in surveyed.verdicts.items()
        ]
        common.print_json(status=overall, nodes=listed, rounds=rounds_as_json(surveyed.rounds))
    else:
        _print(surveyed, drained)
    common.leave(overall)


def _print(surveyed: Surveyed, drained: set[str]) -> None:
    trials = [
        (number, " + ".join(trial.pair), trial.speed and f"{trial.speed:.4g}", trial.problem)
        for number, in_round in enumerate(surveyed.rounds, 1)
        for trial in in_round
    ]
    if trials:
        print()
        common.print_table(("ROUND", "PAIR", "GB/S", "PROBLEM"), trials)
    ordered = sorted(surveyed.verdicts.items(), key=lambda item: item[1].finding.status.rank)
    rows = {name: (f.status, "drained" if name in drained else "in service", f.described) for name, (f, _) in ordered}
    print()
    common.print_by_node(("STATUS", "STATE", "FINDING"), rows)
