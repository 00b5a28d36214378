"""Find a job's processes on this machine. This runs as the job's owner."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.sources import procfs

K = TypeVar("K")
T = TypeVar("T")

MARK = "GPUHC_HANG"  # in the environment of our own steps and their probes
_TICKS = os.sysconf("SC_CLK_TCK")


class Local(NamedTuple):
    pid: int
    env: Mapping[str, str]  # as it was when the process started


class Sample(NamedTuple):
    state: str
    parent: int
    threads: int
    cpu: float  # seconds, with its children that have ended


def each(work: Callable[[K], T], items: Iterable[K], deadline: Deadline) -> dict[K, T]:
    """Do the work for all items at once, and return what is ready by the deadline. The rest is abandoned."""
    results: dict[K, T] = {}

    def one(item: K) -> None:
        results[item] = work(item)

    threads = [threading.Thread(target=one, args=[item], daemon=True) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline.remaining)
    return dict(results)


def sample(pid: int) -> Sample | None:
    fields = procfs.read(pid, "stat").rpartition(")")[2].split()
    if not fields or fields[0] == "Z":
        return None
    return Sample(fields[0], int(fields[1]), int(fields[17]), sum(map(int, fields[11:15])) / _TICKS)


def bytes_moved(pid: int) -> int:
    return sum(map(int, re.findall(r"^[rw]char: ([0-9]+)", procfs.read(pid, "io"), re.MULTILINE)))


def _environment(pid: int) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in procfs.read(pid, "environ").split("\0"))


def _is_ours(pid: int) -> bool:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid == os.geteuid()
    return False


def of_job(job: int) -> list[Local]:
    pids = [pid for pid in procfs.pids() if _is_ours(pid)]
    # Reading the environment blocks while the process is stuck in a driver. Its cgroup then tells whose it is.
    environments = each(_environment, pids, Deadline.after(3))
    found = []
    for pid in pids:
        env, cgroup = environments.get(pid, {}), procfs.read(pid, "cgroup")
        if "SLURM_JOB_ID" in env:
            belongs = env["SLURM_JOB_ID"] == str(job)
        else:
            step = re.search(rf"/job_{job}/step_(\w+)", cgroup)
            belongs, env = bool(step), {**env, "SLURM_STEP_ID": step[1] if step else ""}
        if belongs and MARK not in env and not procfs.read(pid, "comm").startswith("slurmstepd"):
            found.append(Local(pid, env))
    return found


def on_node(processes: Iterable[Local], node: str) -> list[Local]:
    """Keep those of one node, as a machine can run several slurmds."""
    return [process for process in processes if process.env.get("SLURMD_NODENAME", node) == node]
