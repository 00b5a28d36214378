"""Time `gpuhc status` on a real slurmctld that knows many nodes, beside the one sinfo call that it makes.

Usage, as root on a quiet machine: python -m benchmarks.status

The nodes are of four kinds, each is in three partitions, and they have no slurmd. 4% of them are drained, each with a
reason of its own, and all show in their Extra field what a health check would have written. A run counts only if status
shows exactly the drained nodes as problems. The sides run in turn, and the figures are medians.

The target is 1 s and one Slurm call for 10,000 nodes.
"""

from __future__ import annotations

import argparse
import json
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from benchmarks.timing import cost, in_turn, print_table
from slurm_gpuhealth import files
from slurm_gpuhealth.fleet.selection import fold_for_slurm
from slurm_gpuhealth.policy import checker, extra
from slurm_gpuhealth.sim.cluster import Cluster

# The kinds of node: name, share of the cluster and hardware. Each is a partition, and all are in two more.
KINDS = (
    ("h100-{:05}", 0.5, "CPUs=192 RealMemory=2000000 Gres=gpu:8 Features=h100"),
    ("a100-{:05}", 0.3, "CPUs=128 RealMemory=1000000 Gres=gpu:4 Features=a100"),
    ("cpu{}", 0.1, "CPUs=256 RealMemory=500000"),
    ("r{rack:03}n{slot:02}", 0.1, "CPUs=144 RealMemory=900000 Gres=gpu:4 Features=gb200"),
)
RACK = 18
DRAINED = 0.04
# Reasons, and the health that each shows.
REASONS = (
    ("gpuhc: xid79 gpu{gpu} fell off the bus at {number}; needs reboot", "failure"),
    ("gpuhc: xid48 gpu{gpu} double-bit ECC error at {number}; tried reset; testing; needs replacement", "failure"),
    ("gpuhc: held: firmware update, ticket {number}; needs gpuhc resume", "warning"),
    ("NHC: check_fs_mount: /scratch{number} is not mounted", "unknown"),
    ("replacing a fan, ticket {number}", "unknown"),
)


def layout(nodes: int) -> tuple[list[str], list[str]]:
    """The names, and the lines of slurm.conf. These nodes have no slurmd, so Slurm must not set them down."""
    names: list[str] = []
    conf = ["SlurmdTimeout=0"]
    for number, (name, share, hardware) in enumerate(KINDS):
        kind = [name.format(n + 1, rack=n // RACK + 1, slot=n % RACK + 1) for n in range(round(nodes * share))]
        listed = fold_for_slurm(kind)  # as a site writes it; every Slurm command parses this file
        conf.append(f"NodeName={listed} NodeAddr=127.0.0.1 Port=17999 State=IDLE {hardware}")
        conf.append(f"PartitionName=kind{number} Nodes={listed}")
        names += kind
    return names, [*conf, "PartitionName=preempt Nodes=ALL"]


def drain_some(cluster: Cluster, names: Sequence[str]) -> dict[str, str]:
    """Each for a reason of its own. Returns the health that they should show."""
    random, health, commands = Random(1), {}, []
    for number, name in enumerate(random.sample(names, max(len(REASONS), round(len(names) * DRAINED)))):
        reason, health[name] = REASONS[number % len(REASONS)]
        commands.append(f'update NodeName={name} State=DRAIN Reason="{reason.format(gpu=number % 4, number=number)}"\n')
    now = time.time()
    for day in {checker.day_of(name, now) for name in names}:  # as the nodes' health checks would have written
        shown = extra.merged("", {"mode": checker.LIVE, "day": day})
        alike = fold_for_slurm(name for name in (*names, *cluster.names) if checker.day_of(name, now) == day)
        cluster.scontrol("update", f"NodeName={alike}", f"Extra={shown}")
    script = cluster.dir / "work/drains"
    script.write_text("".join(commands))
    cluster.run("sh", "-c", 'scontrol <"$0"', str(script)).check_returncode()
    return health


def spy_on_slurm(cluster: Cluster) -> Callable[[], list[list[str]]]:
    """Returns a function that gives the Slurm calls since it was last called."""
    folder = cluster.dir / "spy"
    folder.mkdir()
    log = folder / "calls"
    log.touch()
    for name in ("scontrol", "sinfo", "squeue", "srun"):
        real = cluster.run("sh", "-c", f"command -v {name}").stdout.strip()
        script = f'#!/bin/sh\necho {name} "$@" >>{shlex.quote(str(log))}\nexec {real} "$@"\n'
        files.replace(str(folder / name), script, 0o755)
    cluster.configure(paths={"slurm_bin": str(folder)})

    def calls() -> list[list[str]]:
        lines = log.read_text().split("\n")[:-1]
        log.write_text("")
        return [line.split(" ") for line in lines]

    return calls


def troubled(cluster: Cluster, command: Sequence[str], count: int) -> dict[str, str]:
    """The health, or in the table the state, of each node that is not ok. JSON must list all `count` nodes."""
    out = cluster.run(*command).stdout
    if "--json" not in command:
        rows = [line.split()[:2] for line in out.partition("\n\n")[0].splitlines()[1:]]
        return {name: state for name, state in rows if state != "idle"}
    nodes = json.loads(out)["nodes"]
    return {node["node"]: node["health"] for node in nodes if node["health"] != "ok"} if len(nodes) == count else {}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=10_000, help="at least 10")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(argv)
    names, conf = layout(options.nodes)
    with Cluster(nodes=1, conf=conf) as cluster:
        drained, count = drain_some(cluster, names), len(names) + len(cluster.names)
        commands = {"gpuhc status": ["gpuhc", "status"], "gpuhc status --json": ["gpuhc", "status", "--json"]}
        calls, made = spy_on_slurm(cluster), {}
        for title, command in commands.items():
            found = troubled(cluster, command, count)
            if found != drained if "--json" in command else found.keys() != drained.keys():
                raise SystemExit(f"{title} does not show the nodes as they are")
            made[title] = calls()
        cluster.configure(paths={"slurm_bin": None})
        floor = "Its sinfo call alone"
        commands[floor], made[floor] = made["gpuhc status"][0], made["gpuhc status"][:1]
        sides = {
            title: partial(cost, [*cluster.enter, *command], cluster.env, [0 if title == floor else 2])
            for title, command in commands.items()
        }
        costs = in_turn(sides, options.rounds)
    print(f"{count:,} nodes, {len(drained)} of them drained; medians of {options.rounds}\n")
    rows = [
        (title, f"{one.wall:.2f}", f"{one.cpu:.2f}", f"{one.wall / costs[floor].wall:.1f}", len(made[title]))
        for title, one in costs.items()
    ]
    print_table(("Command", "Seconds", "CPU seconds", "Times sinfo", "Slurm calls"), rows)


if __name__ == "__main__":
    main()
