"""The watcher on real Slurm: how soon a fault shows in sinfo, what it costs when idle, and a storm of XIDs.

Usage, as root on a quiet machine: python -m benchmarks.watch [latency] [idle] [storm]

The node has 8 simulated GPUs and 8 network ports, and a file stands in for its kernel log.

latency  The time from appending an Xid 79 to the log until sinfo shows the drain. A loop of sinfo takes one core
         meanwhile, and adds up to one sinfo call to the figure. The target is 250 ms at the 95th percentile.
idle     The CPU time and resident memory of the watcher and its child. The memory is sampled six times, to show any
         growth. The targets are 0.5% of a core and 40 MB.
storm    The time until the drain when --lines XIDs arrive at once, of which only the last is fatal. It is measured with
         the watcher, and then with a health check instead. The target is 5 s for 800,000 lines.
"""

import argparse
import os
import random
import statistics
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from slurm_gpuhealth.sim.cluster import Cluster
from slurm_gpuhealth.sim.faults import xid_line

NODE = "node01"
PARTS = ("latency", "idle", "storm")
# It prints when sinfo first shows the drain. Its polling takes a core, and adds up to one sinfo to the figure.
POLL = f"echo; until sinfo -h -n {NODE} -o %T | grep -q drain; do :; done; echo"


@contextmanager
def watching(cluster):
    started = cluster.start("gpuhc", "watch", env={**cluster.env, "SLURMD_NODENAME": NODE})
    wait_for_verdict(cluster)
    pid = cluster.child_of(started.pid)
    yield pid
    os.kill(pid, 15)
    started.wait()


def wait_for_verdict(cluster):
    cluster.wait((cluster[NODE].dir / "state/verdict").exists, "the watcher's verdict", 180)


def time_to_drain(cluster, records, then=lambda: None):
    """From just before the records are appended to the kernel log."""
    machine = cluster[NODE]
    with machine.changing() as hardware:
        stamp, first = int(machine.uptime * 1e6), hardware.next_seq
        text = "".join(f"4,{seq},{stamp},c;{line}\n" for seq, line in enumerate(records, first)).encode()
        hardware.next_seq += len(records)
    poller = cluster.start("sh", "-c", POLL)
    poller.stdout.readline()
    with open(machine.dir / "kmsg", "ab", 0) as kmsg:
        began = time.perf_counter()
        kmsg.write(text)
    then()
    poller.stdout.readline()
    took = time.perf_counter() - began
    cluster.gpuhc("resume", NODE).check_returncode()
    return took


def tree(pid):
    pids = [pid]
    for each in pids:
        with suppress(OSError):
            pids += map(int, Path(f"/proc/{each}/task/{each}/children").read_text().split())
    return pids


def cpu_seconds(pid):
    """With the children that have ended."""
    fields = [Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()[11:15] for each in tree(pid)]
    return sum(int(ticks) for four in fields for ticks in four) / os.sysconf("SC_CLK_TCK")


def megabytes(pids, field):
    lines = [line.split() for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    return sum(int(words[1]) for words in lines if words[0] == f"{field}:") * 1024 / 1e6


def latency(cluster, rounds):
    line, times = xid_line(cluster[NODE].hardware.gpus[3], 79), []
    with watching(cluster):
        for _ in range(rounds):
            times.append(time_to_drain(cluster, [line]))
            wait_for_verdict(cluster)
            time.sleep(random.random() / 2)
    high = statistics.quantiles(times, n=20, method="inclusive")[-1]
    print(
        f"Xid 79 to DRAIN in sinfo: median {statistics.median(times) * 1e3:.0f} ms, 95th percentile {high * 1e3:.0f} ms"
    )


def idle(cluster, seconds):
    with watching(cluster) as pid:
        time.sleep(min(5, seconds))
        cpu, sizes, began = cpu_seconds(pid), [], time.monotonic()
        for _ in range(5):
            sizes.append(f"{megabytes(tree(pid), 'VmRSS'):.1f}")
            time.sleep(seconds / 5)
        share = (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
        sizes.append(f"{megabytes(tree(pid), 'VmRSS'):.1f}")
    print(f"Idle for {seconds:g} s: {share:.2%} of a core; RSS with its child over that time: {', '.join(sizes)} MB")


def storm(cluster, lines, rounds):
    gpus, rng = cluster[NODE].hardware.gpus, random.Random(1)
    payloads = {
        13: "Graphics SM Warp Exception",
        31: "MMU Fault",
        45: "Ch",
        94: "Contained: SM (0x1). RST: No, D-RST: No",
    }
    noise = [
        xid_line(rng.choice(gpus), code, f"pid={rng.randrange(10**6)}, name=python3, {payloads[code]}")
        for code in rng.choices(list(payloads), k=lines - 1)
    ]
    records, store = [*noise, xid_line(gpus[3], 79)], cluster[NODE].dir / "state/gpuhc.db"
    with watching(cluster) as pid:
        size = store.stat().st_size
        times = [time_to_drain(cluster, records) for _ in range(rounds)]
        peak, grown = megabytes([pid], "VmHWM"), (store.stat().st_size - size) / rounds / 1e3
    print(f"{lines:,} XIDs, the last fatal: drained in {statistics.median(times):.2f} s; ", end="")
    print(f"the watcher's peak RSS {peak:.1f} MB; the store grew by {grown:.0f} KB a storm")
    times = [time_to_drain(cluster, records, lambda: cluster.health_check(NODE)) for _ in range(rounds)]
    print(f"The same by a health check, with no watcher: {statistics.median(times):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help="latency, idle or storm; by default all three")
    parser.add_argument("--rounds", type=int, default=60, help="for the latency; a twentieth as many storms")
    parser.add_argument("--seconds", type=float, default=600, help="of idling")
    parser.add_argument("--lines", type=int, default=800_000)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    with Cluster(nodes=1) as cluster:
        cluster.configure(recovery={"auto": False})  # each round resumes the node by hand
        cluster[NODE].inject("ib")
        parts = {
            "latency": lambda: latency(cluster, args.rounds),
            "idle": lambda: idle(cluster, args.seconds),
            "storm": lambda: storm(cluster, args.lines, max(1, args.rounds // 20)),
        }
        for part in args.parts:
            parts[part]()


if __name__ == "__main__":
    main()
