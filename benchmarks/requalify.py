"""The CPU time that `gpuhc requalify` takes for each node on real Slurm, beyond that of the tests themselves.

Usage, as root: python -m benchmarks.requalify --nodes 16

It counts a cgroup (v1) that holds the whole simulator: the head node's command, slurmctld, the slurmds, munged and all
that runs on the nodes. Without cgroup v1 it counts the whole machine, which must then be quiet. The GPUs are simulated.

The tests' own time is measured in turn and subtracted. It is that of `gpuhc check --level 3` and of one more
`gpuhc check` on each node, less the start-up of those commands, for which a run that stops at a bad option stands.
The figures are medians.

The target is 0.6 CPU seconds a node. Most of the time goes into starting Python four times on each node (two agents,
a Prolog and the worker), and the rest into Slurm's commands, which read the node before and after each step.
"""

import argparse
import json
import os
import statistics
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from slurm_gpuhealth.sim import cgroups
from slurm_gpuhealth.sim.cluster import Cluster


def machine_seconds():
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


@contextmanager
def cpu_clock():
    """Yield a function that gives the CPU seconds of this process and of all that it starts from now on."""
    if not cgroups.available():
        yield machine_seconds
        return
    with cgroups.private_groups(f"gpuhc-benchmark-{os.getpid()}") as groups:
        group = groups["cpuacct"]
        (group / "cgroup.procs").write_text("0")
        try:
            yield lambda: int((group / "cpuacct.usage").read_text()) / 1e9
        finally:
            (group.parent / "cgroup.procs").write_text("0")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with cpu_clock() as seconds, Cluster(nodes=args.nodes, conf=["MessageTimeout=60"]) as cluster:

        def cpu_of(work):
            before = seconds()
            work()
            return seconds() - before

        def requalify():
            ran = cluster.run("gpuhc", "requalify", "--json", ",".join(cluster.names), timeout=900)
            assert {node["result"] for node in json.loads(ran.stdout)["nodes"]} == {"resumed"}, ran.stdout

        def check(*options):
            """On all nodes at once too, since a busy machine spends more CPU time on the same work."""
            envs = [{**cluster.env, "SLURMD_NODENAME": name} for name in cluster.names]
            start = partial(cluster.start, "gpuhc", "check", *options)
            return cpu_of(lambda: [child.communicate() for child in [start(env=env) for env in envs]]) / args.nodes

        totals, tests = [], []
        for _ in range(args.rounds):
            totals.append(cpu_of(requalify) / args.nodes)
            # The passive checks run before and after the diag.
            tests.append(check("--level", "3") + check() - 2 * check("--level", "9"))
        total, test = statistics.median(totals), statistics.median(tests)
        print(f"CPU seconds a node: {total:.2f} in all, {test:.2f} in the tests, {total - test:.2f} beyond them")


if __name__ == "__main__":
    main()
