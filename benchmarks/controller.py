"""What one node costs a real slurmctld that knows few nodes and jobs, and one that knows many.

Usage, as root: python -m benchmarks.controller

One node is real, and runs the real hooks. The others have no slurmd, the jobs are held, and all are in one partition.
Bytes and RPCs are the counters of the simulator's loopback interface, so they include TCP's headers, and each RPC is
one connection.

The first table is of a healthy node whose health check runs every 60 s, and whose weekly sweep tests for
--test-seconds. The target is that the large cluster costs at most twice as much as the small one. A sweep misses that,
because Slurm has no call that counts drained nodes or waiting jobs without sending them all. An hour without a sweep
grows a little, because Slurm sends each partition with a bitmap of all nodes, so it grows more with many partitions.

The second table is of one health check during a circumstantial failure of all nodes, with the default fleet.max_drains
and no repairs. After its first row, every node shows the failure in its Comment and Extra fields, which doubles the
size of a read of all nodes. slurmctld's CPU time includes what it does anyway meanwhile, and varies severalfold between
runs.

The extrapolated rows are sums of the others, and no run has all nodes call at once. They assume that every node waits
for the fleet's lock in the first round without getting it, that as many as the limit allows then drain, and that the
others try again as often as their pauses allow.
"""

from __future__ import annotations

import argparse
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from benchmarks.timing import print_table
from slurm_gpuhealth import files
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.policy import fleet_limit, pacing
from slurm_gpuhealth.sim.cluster import Cluster
from tests import helpers

NODE = "node01"
INTERVAL, HOUR = 60, 3600
DEFAULTS = Config(NODE)
REFUSED_CONNECTION = 100  # bytes, in a SYN and an RST
HARDWARE = "CPUs=192 RealMemory=2000000 Gres=gpu:8 Features=h100"


class Load(NamedTuple):
    bytes: float = 0
    rpcs: float = 0
    cpu: float = 0  # seconds, of slurmctld
    refused: float = 0  # connections that slurmctld tried to the nodes without a slurmd, as it does now and then


def total(*terms: tuple[float, Load]) -> Load:
    """Add up loads, each that many times."""
    return Load(*(sum(times * load[field] for times, load in terms) for field in range(len(Load._fields))))


def counters(cluster: Cluster) -> Load:
    controller = cluster.child_of(cluster._daemons["slurmctld"].pid)
    net = Path(f"/proc/{controller}/net")
    loopback = next(line for line in (net / "dev").read_text().splitlines() if "lo:" in line)
    names, values = (line.split()[1:] for line in (net / "snmp").read_text().splitlines() if line.startswith("Tcp:"))
    tcp = dict(zip(names, map(int, values), strict=True))
    sent = int(loopback.split()[1]) - tcp["AttemptFails"] * REFUSED_CONNECTION
    cpu_clock = (~controller << 3) | 2  # as clock_getcpuclockid makes it
    return Load(sent, tcp["PassiveOpens"], time.clock_gettime(cpu_clock), tcp["AttemptFails"])


def load_of(cluster: Cluster, work: Callable[[], object]) -> Load:
    before = counters(cluster)
    work()
    return total((1, counters(cluster)), (-1, before))


def health_check(cluster: Cluster) -> Load:
    def run() -> None:
        cluster.health_check(NODE)
        cluster.wait(lambda: not cluster.processes(NODE, helpers.FIND_CAUSE), "the search for a common cause")

    return load_of(cluster, run)


def undisturbed(measure: Callable[[], Load]) -> Load:
    """Measure again if slurmctld spent CPU time on calls to the nodes without a slurmd."""
    while (load := measure()).refused:
        pass
    return load


def expect(is_so: object, what: str) -> None:
    if not is_so:
        raise SystemExit(f"the benchmark expected {what}")


@contextmanager
def fleet(size: int) -> Iterator[Cluster]:
    """A cluster of that many nodes and as many jobs, once its node has had the first health check of its boot."""
    conf = [
        *helpers.absent(f"far[1-{size - 1}]", HARDWARE),
        f"MaxArraySize={size + 1}",
        "SchedulerParameters=bf_interval=30",
    ]
    with Cluster(nodes=1, conf=conf) as cluster:
        cluster.run("sbatch", "--hold", f"--array=1-{size}", "--gres=gpu:8", "--wrap", "true").check_returncode()
        cluster.scontrol("update", f"JobId=1_[1-{size - 1}]", "Comment=own")  # which gives each task its own record
        expect(len(set(cluster.run("squeue", "-h", "-o", "%A").stdout.split())) == size, f"{size} jobs")
        cluster.health_check(NODE)
        undisturbed(partial(load_of, cluster, partial(time.sleep, 3)))
        yield cluster


def sweep(cluster: Cluster, seconds: float) -> None:
    """Run a sweep whose test takes that long, with the health checks that fall in it."""
    helpers.store_of(cluster).save(memos={"sweep": time.time() - 1})
    helpers.hold_diags(cluster[NODE])
    cluster.health_check(NODE)
    helpers.wait_for_diag(cluster)
    for _ in range(int(seconds // INTERVAL)):
        time.sleep(INTERVAL)
        cluster.health_check(NODE)
    time.sleep(seconds % INTERVAL)
    helpers.release_diags(cluster[NODE])
    helpers.wait_for_worker_to_end(cluster)
    expect(helpers.events(cluster, "result") == ["resumed"], "the sweep to pass")


def healthy(size: int, test_seconds: float) -> tuple[Load, Load]:
    """The load of an hour's health checks, and that of one sweep."""
    with fleet(size) as cluster:
        store = helpers.store_of(cluster)

        def hourly_check() -> Load:
            store.save(memos={"asked_slurm": (store.memo("asked_slurm")[0], time.time() - 2 * HOUR)})
            return health_check(cluster)

        # Medians, since a ping from slurmctld can fall into any one measurement.
        usual = median_low(health_check(cluster) for _ in range(5))
        hourly = median_low(hourly_check() for _ in range(5))
        expect(hourly.rpcs, "the hourly call")
        hour = total((HOUR / INTERVAL - 1, usual), (1, hourly))
        return hour, load_of(cluster, partial(sweep, cluster, test_seconds))


def slurms_message(rounds: int = 5) -> Load:
    """The load of the message with which slurmctld starts one health check."""
    with Cluster(nodes=1, health_check_interval=2, conf=["SlurmdTimeout=0"]) as cluster:
        runs = cluster.dir / "runs"
        runs.touch()
        files.replace(str(cluster.dir / "etc/healthcheck"), f"#!/bin/sh\necho >>{runs}\n", 0o755)

        def wait_for_a_run() -> None:
            before = runs.read_text()
            cluster.wait(lambda: runs.read_text() != before, "a health check")
            time.sleep(0.3)  # for the end of the connection

        wait_for_a_run()
        return sorted(load_of(cluster, wait_for_a_run) for _ in range(rounds))[rounds // 2]


def report_healthy(sizes: Sequence[int], test_seconds: float) -> None:
    with ThreadPoolExecutor() as pool:
        measured = list(pool.map(partial(healthy, test_seconds=test_seconds), sizes))
    sweeps, messages = HOUR / DEFAULTS.sweep.every, (HOUR / INTERVAL, slurms_message())
    rows = {
        "One sweep": [one for _, one in measured],
        "An hour without a sweep": [hour for hour, _ in measured],
        "An hour with its share of a sweep": [total((1, hour), (sweeps, one)) for hour, one in measured],
        "The same, with the messages that start the health checks": [
            total((1, hour), (sweeps, one), messages) for hour, one in measured
        ],
    }
    print_table(
        ("A healthy node", *(f"{size:,} nodes and jobs" for size in sizes), "Bytes, times", "RPCs, times"),
        [
            (
                title,
                *(f"{load.bytes / 1e3:,.1f} KB in {load.rpcs:.3g} RPCs" for load in (small, large)),
                f"{large.bytes / small.bytes:.1f}",
                f"{large.rpcs / small.rpcs:.1f}",
            )
            for title, (small, large) in rows.items()
        ],
    )


def tries_in_an_hour(name: str, size: int) -> int:
    """How often a node that never gets a place tries, if it does so at the first health check after each pause."""
    tries, now = 0, 0.0
    while now < HOUR:
        tries += 1
        now += (pacing.pause_for_a_place(name, tries, size) // INTERVAL + 1) * INTERVAL
    return tries


def fail_elsewhere(cluster: Cluster, size: int) -> None:
    """Have the other nodes show what this one shows of its failure."""
    shown = cluster.node(NODE)
    cluster.scontrol("update", f"NodeName=far[1-{size - 1}]", f"Comment={shown.comment}", f"Extra={shown.extra}")


def report_failure(size: int) -> None:
    places = fleet_limit.slots(DEFAULTS.fleet.max_drains, size)
    with fleet(size) as cluster:

        def first_try() -> Load:
            shutil.rmtree(cluster[NODE].dir / "state")
            cluster.scontrol("update", f"NodeName={NODE}", "Comment=", "Extra=")
            return health_check(cluster)

        def later_try() -> Load:
            helpers.store_of(cluster).save(memos={"no_place": None})
            return health_check(cluster)

        cluster.configure(expect={"gpus": 9}, recovery={"auto": False})
        terms = ["StartTime=now+1day", "Duration=1", "Users=root", f"Nodes={NODE}"]
        cluster.scontrol("create", "reservation", "ReservationName=gpuhc_lock", *terms)
        locked_out = undisturbed(first_try)
        cluster.scontrol("delete", "ReservationName=gpuhc_lock")
        reason = "Reason=gpuhc: count 8 of 9 GPUs found (circumstantial); needs reboot"
        cluster.scontrol("update", f"NodeName=far[1-{places}]", "State=DRAIN", reason)
        for _ in range(2):  # the others show the failure, and then its common cause
            later_try()
            fail_elsewhere(cluster, size)
        refused, again = undisturbed(first_try), undisturbed(later_try)
        expect(helpers.events(cluster, "alert") and helpers.events(cluster, "cause"), "the limit, and a common cause")
        pausing = undisturbed(partial(health_check, cluster))
        cluster.scontrol("update", "NodeName=far1", "State=DRAIN", "Reason=another cause")
        draining, drained = first_try(), undisturbed(partial(health_check, cluster))
        expect(not draining.refused, "slurmctld to be quiet while the node drained; run it again")
        expect(cluster.node(NODE).drained, "the node to get the last place")
    tries = sum(tries_in_an_hour(f"far{number}", size) for number in range(places, size))
    checks, others = HOUR / INTERVAL, size - places
    first_round = (size, locked_out)
    in_service = (others, refused), (tries - 2 * others, again)
    rows = {
        "Waits for the lock, and does not get it": locked_out,
        "Gets a place, drains, and looks for a common cause": draining,
        "Is drained already": drained,
        "Finds the limit reached, and looks for a common cause": refused,
        "Is in its pause": pausing,
        "Finds the limit reached again": again,
        "Extrapolated: the first round": total(first_round),
        f"Extrapolated: the first hour, at {tries / others:.1f} tries a node": total(
            first_round, (places, draining), (places * (checks - 2), drained), *in_service
        ),
    }
    print_table(
        (f"A health check while all {size:,} nodes fail", "MB", "RPCs", "CPU seconds of slurmctld"),
        [(title, f"{one.bytes / 1e6:,.2f}", f"{one.rpcs:,.0f}", f"{one.cpu:.3f}") for title, one in rows.items()],
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs=2, default=[50, 5000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--test-seconds", type=float, default=150, help="how long a sweep's diag takes")
    options = parser.parse_args(argv)
    report_healthy(options.sizes, options.test_seconds)
    print()
    report_failure(options.sizes[1])


if __name__ == "__main__":
    main()
