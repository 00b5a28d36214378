"""Move a process out of slurmd's cgroup, in which a hook starts it.

MemSpecLimit and CoreSpecCount confine that cgroup to a little memory and a few cores, and a load test needs the whole
node. The worker must also outlive a stop of slurmd.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources import host

_ROOT = "/sys/fs/cgroup"
_TIME = 30
_SYSTEMD = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")


class _Limited(NamedTuple):
    group: str  # the folder of a cgroup in which Slurm limits its own daemons
    outside: str  # the folder of the nearest cgroup that is free of those limits


def _own_groups() -> str:
    return read_text("/proc/self/cgroup") or ""


def _is_limited_v2(group: str) -> bool:
    return read_text(f"{group}/memory.max") not in (None, "max") or bool(read_text(f"{group}/cpuset.cpus"))


def _limited_groups() -> list[_Limited]:
    found = []
    for line in _own_groups().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and (v1 := re.fullmatch(r"(.*)/slurm(_[^/]+)?/system", path)):
            found.append(_Limited(f"{_ROOT}/{controllers}{path}", f"{_ROOT}/{controllers}{v1[1]}"))
        elif not controllers and "/slurm" in path:
            # Under cgroup v2, the root is the only group with children that may also hold processes.
            groups = (_ROOT + path[: part.end()] for part in re.finditer(r"/[^/]+", path))
            found += [_Limited(group, _ROOT) for group in groups if "/slurm" in group and _is_limited_v2(group)]
    return found


def _enter_scope(role: str) -> str | None:
    """Ask systemd for a scope around this process. Return what went wrong, if anything did."""
    unit, deadline = f"gpuhc-{role}-{os.getpid()}-{os.urandom(2).hex()}.scope", Deadline.after(_TIME)
    properties = ["2", "PIDs", "au", "1", str(os.getpid()), "CollectMode", "s", "inactive-or-failed"]
    call = ["call", *_SYSTEMD, "StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", *properties, "0"]
    try:
        finished = process.run([process.find_program("busctl"), *call], deadline)
    except ProgramError as error:
        return str(error)
    while unit not in _own_groups():  # the call only queues the job
        if finished.code != 0 or deadline.expired:
            return one_line(finished.err) or "systemd did not answer in time"
        time.sleep(0.02)
    return None


def leave_slurmd(node: Node, role: str) -> None:
    if host.has_systemd() and (problem := _enter_scope(role)):
        node.log.write("warning", f"cannot leave slurmd's cgroup for a systemd scope: {problem}")
    # A scope does not undo the v1 cgroups that slurmd makes without systemd's knowledge.
    for limited in _limited_groups():
        with suppress(OSError), open(f"{limited.outside}/cgroup.procs", "w") as members:
            members.write(str(os.getpid()))
    with suppress(OSError):  # without cgroups, CoreSpecCount sets slurmd's CPU mask
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


def slurmd_limits() -> str | None:
    """Return the slurmd cgroup whose limits still apply to this process, or None if there is none."""
    return next((limited.group for limited in _limited_groups()), None)
