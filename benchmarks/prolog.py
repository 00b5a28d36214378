"""What a healthy Prolog costs on a node with 8 GPUs and 8 network ports, beside the floor and beside Meta's GCM.

Usage, as root on a quiet machine: python -m benchmarks.prolog

The floor is the least that a Prolog in Python can do: a script that imports pynvml and reads the ECC counts and the row
remap of each GPU. The Prolog runs through its real wrapper, with 3,000 lines in the kernel log that it has read before.
It is timed with an empty store, with --days of history (130 jobs and 55 events a day, and an incident a week), and with
the watcher running. The sides run in turn, and the figures are medians.

The GPUs are simulated. The stand-in for NVML answers at once, and a real driver adds its own time to every side. The
Prolog reads the GPUs in a child while it does the rest, so its wall time needs a second free core.

GCM is the XID check and the NVML checks (GPU count, ECC and row remap) of gpucm 0.0.2. Install that with
opentelemetry-sdk 1.38 in a virtual environment of its own, and give its health_checks program to --gcm.

The targets: at most 1.75 times the floor, or 0.1 times with the watcher; at most 20% slower with history; 15 times
faster than GCM; and 30 MB for all its processes (PSS).
"""

import argparse
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.timing import FLOOR, Cost, cost, in_turn, print_table
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.sim.machine import write_program
from slurm_gpuhealth.sim.sandbox import Sandbox
from slurm_gpuhealth.store.database import Database
from slurm_gpuhealth.store.store import Store

NODES = {"Prolog": "node01", "Prolog with history": "node02", "Prolog with the watcher": "node03"}


def add_history(path, days):
    """Each day 130 jobs and 55 events, and each week an incident."""
    store, rng = Store(Database(path, print, strict=True)), random.Random(1)
    store.database.do(lambda db: None)
    store.database._db.execute("PRAGMA synchronous = OFF")
    notice = Finding("xid", Status.OK, "a kernel faulted", code="xid13", evidence="x" * 150)
    for day in range(days):
        incident = Incident(str(day), day, "boot", Phase.CLOSED, (notice,)) if day % 7 == 0 else None
        store.save(incident=incident, events=[Event("notice", notice.headline, notice)] * 55)
        for _ in range(130):
            store.end_job(rng.randrange(10**7), {"user": "ada", "gpus": ["GPU-" + "0" * 36] * 8, "usage": {}})
    store.database.close()


def peak_memory(argv, env):
    """In MB, of all its processes together, with shared pages counted once (PSS), and of the largest (RSS)."""
    together = largest = 0
    with subprocess.Popen(argv, env=env) as child:
        while child.poll() is None:
            pids, total = [child.pid], 0
            for pid in pids:
                with suppress(OSError, KeyError):
                    pids += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
                    sizes = dict(
                        line.split()[:2] for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
                    )
                    total, largest = total + int(sizes["Pss:"]), max(largest, int(sizes["Rss:"]))
            together = max(together, total)
    return together * 1024 / 1e6, largest * 1024 / 1e6


def gcm(program, sandbox, env):
    write_program(sandbox.dir / "bin/dmesg", "/bin/cat", str(sandbox["node01"].dir / "kmsg"))
    env = {**env, "PATH": sandbox.env["PATH"]}
    common = ["sim", "prolog", "--sink=do_nothing", f"--log-folder={sandbox.dir}/work"]
    nvml = [f"--check={name}" for name in ("gpu_num", "ecc_uncorrected_volatile_total", "row_remap")]
    commands = ([program, "check-syslogs", "xid", *common], [program, "check-nvidia-smi", *common, *nvml])
    return lambda: Cost(*map(sum, zip(*(cost(command, env) for command in commands), strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--days", type=int, default=365, help="of history in the store")
    parser.add_argument("--gcm", metavar="HEALTH_CHECKS", help="the path of gpucm's health_checks program")
    args = parser.parse_args()
    with Sandbox(nodes=3) as sandbox:
        # The Prolog runs outside the sandbox, where the uptime is this machine's.
        sandbox.configure(boot_grace="0s", paths={"slurm_bin": "/nonexistent"}, log={"syslog": False})
        prolog, envs = [str(sandbox.dir / "etc/prolog")], {}
        for side, name in NODES.items():
            sandbox[name].inject("ib")
            sandbox[name].log(*(f"eth0: an ordinary line, number {number}" for number in range(3000)))
            job = {"SLURM_JOB_ID": "7", "SLURM_JOB_USER": "ada", "SLURM_JOB_GPUS": "0,1"}
            envs[side] = {"SLURMD_NODENAME": name, "CUDA_VISIBLE_DEVICES": "0,1", **job}
            cost(prolog, envs[side])
        add_history(str(sandbox["node02"].dir / "state/gpuhc.db"), args.days)
        driver = {"LD_LIBRARY_PATH": str(sandbox["node01"].dir / "lib")}
        sides = {"The floor script": lambda: cost([sys.executable, "-I", "-c", FLOOR], driver)}
        sides |= {side: lambda env=env: cost(prolog, env) for side, env in envs.items()}
        if args.gcm:
            sides["GCM"] = gcm(args.gcm, sandbox, driver)
        # Outside the sandbox, as the Prolog is, which must see its process id.
        env = {**sandbox.env, "SLURMD_NODENAME": "node03"}
        with subprocess.Popen([sandbox.dir / "bin/gpuhc", "watch"], env=env) as watcher:
            try:
                sandbox.wait((sandbox["node03"].dir / "state/verdict").exists, "the watcher")
                os.sync()
                time.sleep(0.2)
                costs = in_turn(sides, args.rounds)
            finally:
                watcher.terminate()
        floor = costs["The floor script"].wall
        rows = [
            (side, f"{c.wall * 1e3:.1f}", f"{c.cpu * 1e3:.1f}", f"{c.wall / floor:.2f}") for side, c in costs.items()
        ]
        print_table(("", "ms", "CPU ms", "Times the floor"), rows)
        print(f"\nWith history: {costs['Prolog with history'].wall / costs['Prolog'].wall:.2f} times an empty store")
        if args.gcm:
            print(f"GCM: {costs['GCM'].wall / costs['Prolog'].wall:.1f} times the Prolog")
        together, largest = map(max, zip(*(peak_memory(prolog, envs["Prolog"]) for _ in range(5)), strict=True))
        print(f"Memory: {together:.1f} MB for all its processes (PSS), {largest:.1f} MB for the largest (RSS)")


if __name__ == "__main__":
    main()
