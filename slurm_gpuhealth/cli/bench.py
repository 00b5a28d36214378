from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.head import DrainOption, bench_nodes_of, drained_now, named_nodes
from slurm_gpuhealth.cli.speeds import cells, print_speeds
from slurm_gpuhealth.config.load import node_name
from slurm_gpuhealth.config.schema import LOAD_DURATION, LOAD_TESTS
from slurm_gpuhealth.fleet import bench as flow
from slurm_gpuhealth.fleet.peers import PeerBook
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.load import METRICS


def bench(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    tests: Annotated[
        str | None, typer.Option(metavar="LIST", help="The tests to run. By default load.tests, or else probe.")
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long each test runs. By default load.duration.")
    ] = None,
    drain: DrainOption = False,
    afresh: Annotated[
        bool, typer.Option("--afresh", help="Forget earlier results. Use it after a driver upgrade.")
    ] = False,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    wanted = common.parsed("--tests", LOAD_TESTS, (tests or "").replace(",", " ").replace("-", "_").split())
    seconds = None if duration is None else common.parsed("--duration", LOAD_DURATION, duration)
    transport = common.connect(context, config)
    book = PeerBook(transport.config.for_node(node_name()).state_dir, common.warn)
    with bench_nodes_of(transport, named_nodes(transport, nodes, partition), as_json, "bench") as bench_nodes:
        results = flow.bench(bench_nodes, book, wanted, seconds, drain=drain, afresh=afresh)
    overall, drained = worst(result.status for result in results.values()), drained_now(transport)
    if as_json:
        listed = [
            {
                "node": name,
                "status": r.status,
                "drained": name in drained,
                **r._asdict(),
                "findings": [f.to_json() for f in r.findings],
            }
            for name, r in results.items()
        ]
        common.print_json(status=overall, units={name: metric.unit for name, metric in METRICS.items()}, nodes=listed)
    else:
        _print(results, drained)
    common.leave(overall)


def _print(results: Mapping[str, flow.Benched], drained: set[str]) -> None:
    kinds = list(dict.fromkeys(result.hardware for result in results.values() if result.speeds))
    rows, legend = [], []
    for number, hardware in enumerate(kinds, 1):
        alike = {name: result for name, result in results.items() if result.hardware == hardware}
        rows += [(name, cells(result.speeds, result.findings)) for name, result in alike.items()]
        rows.append((f"median {number}", cells([s for result in alike.values() for s in result.speeds], typical=True)))
        legend.append((number, hardware, fold(alike)))
    print_speeds("NODE", rows)
    if kinds:
        print("\nEach figure is the node's slowest GPU. * is a warning, and ! a failure.\n")
        common.print_table(("MEDIAN", "HARDWARE", "NODES"), legend)
    troubles = [
        (
            name,
            finding.status,
            finding.described + (" (drained)" if name in drained and finding.status is Status.FAILURE else ""),
        )
        for name, result in results.items()
        for finding in result.findings
        if finding.status is not Status.OK
    ]
    if troubles:
        print()
        common.print_table(("NODE", "STATUS", "FINDING"), troubles)
