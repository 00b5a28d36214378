from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import typer

from slurm_gpuhealth.cli import common, status_view, streams
from slurm_gpuhealth.config import values
from slurm_gpuhealth.config.load import ConfigFile
from slurm_gpuhealth.errors import SlurmError, UsageError
from slurm_gpuhealth.fleet import cliques, draining
from slurm_gpuhealth.fleet.checkers import with_checker
from slurm_gpuhealth.fleet.next_step import NODE
from slurm_gpuhealth.fleet.selection import expand, select_from
from slurm_gpuhealth.fleet.status import STATES, TOTALS, NodeStatus, common_causes, status_of, totals
from slurm_gpuhealth.model.findings import Status, worst
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.slurm.client import Slurm

_WORDS = values.list_of(values.choice({word: word for word in (*TOTALS, *STATES)}))


def _as_json(node: NodeStatus, details: Mapping[str, object] | None) -> dict[str, object]:
    fields = {**node._asdict(), "next_step": node.next_step and node.next_step.replace(NODE, node.node)}
    if node.waiting:
        fields["waiting"] = {"jobs": [job._asdict() for job in node.waiting.jobs], "idle_gpus": node.waiting.idle_gpus}
    if node.withheld:
        fields["withheld"] = node.withheld._asdict()
    if details:  # the readings have a note of their own, which says why they are missing
        fields |= {**details, "gpus_note": details.get("note"), "note": node.note or details.get("note")}
    return fields


def _of_nodes(
    slurm: Slurm, file: ConfigFile, fleet: Mapping[str, NodeState], states: Sequence[NodeState]
) -> list[NodeStatus]:
    try:
        strays = cliques.warnings(slurm, fleet, states)
    except SlurmError as error:
        strays = {}
        common.warn(f"the NVLink cliques are not compared with the blocks: {error}")
    now = time.time()
    return [
        with_checker(
            status_of(one, lambda name: file.for_nodes_like(name).recovery, strays.get(one.name)),
            one,
            lambda name: file.for_nodes_like(name).warnings.extra,
            now,
        )
        for one in states
    ]


def _with_jobs(slurm: Slurm, fleet: Mapping[str, NodeState], nodes: list[NodeStatus]) -> list[NodeStatus]:
    states = (fleet[node.node] for node in nodes)
    try:
        waiting = draining.waiting(slurm, [state for state in states if state.drained and state.busy])
    except SlurmError as error:
        common.warn(f"the jobs of draining nodes are not shown: {error}")
        return nodes
    return [node._replace(waiting=waiting[node.node]) if node.node in waiting else node for node in nodes]


def _watch(show: Callable[[], Status], seconds: float) -> None:
    try:
        while streams.has_a_reader():
            print("\033[H\033[2J" if sys.stdout.isatty() else "", end="")
            print(f"{time.strftime('%F %T')}, every {seconds:g} s\n")
            try:
                show()
            except SlurmError as error:
                print(error)
            print()
            time.sleep(seconds)
    except KeyboardInterrupt:
        pass


def status(
    context: typer.Context,
    nodes: common.NodesArgument = None,
    partition: common.PartitionOption = None,
    state: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only nodes in these states, such as held,warning.")
    ] = None,
    problems: Annotated[
        bool, typer.Option("--problems", help="Only nodes that are not ok. Prints nothing if all are.")
    ] = False,
    gpus: Annotated[bool, typer.Option("--gpus", help="Also show each GPU of the nodes that you name.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing, until Ctrl-C.")] = False,
    interval: Annotated[str, typer.Option(metavar="TIME", help="How often --watch refreshes.")] = "10s",
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if watch and as_json:
        raise UsageError("--json prints one object, so it does not go with --watch")
    if gpus and not nodes:
        raise UsageError("--gpus needs the nodes, as in gpuhc status node01 --gpus")
    words = set(common.parsed("--state", _WORDS, state.lower().replace(" ", "").split(","))) if state else None
    seconds, file = common.parsed("--interval", values.duration(1), interval), common.readable_config(context, config)
    slurm = common.slurm_for(file)

    def show() -> Status:
        names, fleet = expand(nodes) if nodes else None, slurm.nodes(with_gpus=False)
        states = select_from(fleet, names, partition)
        found = _of_nodes(slurm, file, fleet, states)
        shown = [n for n in found if (not words or words & {n.state, n.total}) and not (problems and n.total == "ok")]
        shown = _with_jobs(slurm, fleet, shown)
        overall, details = worst({node.health for node in shown}), {}
        if gpus:
            from slurm_gpuhealth.fleet.gpus import of_nodes

            details = of_nodes(slurm, file, states, shown)
        if as_json:
            listed = [_as_json(node, details.get(node.node)) for node in shown]
            common.print_json(
                status=overall,
                nodes=listed,
                causes=[one._asdict() for one in common_causes(shown)],
                partitions=totals(found),
            )
        elif shown or watch or not problems:  # cron mails whatever is printed
            status_view.print_nodes(shown)
            status_view.print_gpus(details) if gpus else status_view.print_totals(totals(found))
        return overall

    _watch(show, seconds) if watch else common.leave(show())
