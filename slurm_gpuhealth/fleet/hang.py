"""Reach the nodes of a running job for `gpuhc hang`.

All that comes from the job is read by a step of that job, which runs as its owner even when root asks. So root opens
nothing that a user chose, and under ConstrainDevices the step sees the job's GPUs.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from slurm_gpuhealth import process
from slurm_gpuhealth.config.load import ConfigFile
from slurm_gpuhealth.config.settings import Paths
from slurm_gpuhealth.errors import GpuhcError, SlurmError, Unreachable, UsageError
from slurm_gpuhealth.fleet.selection import expand, fold, fold_for_slurm
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.hang import inquiry, processes, wire
from slurm_gpuhealth.hang.examine import examine
from slurm_gpuhealth.hang.facts import Diagnosis, Inquiry, Look, Verdict
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import reasons
from slurm_gpuhealth.policy.ownership import Owner, owner
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs, JobState

T = TypeVar("T")

_LOOKING, _LAUNCH, _RETRYING, _ASKING_AGENTS = 20, 20, 45, 20  # seconds
_ANSWER_BYTES, _ANSWER_BYTES_A_NODE = 4 << 20, 64 << 10
_LONGEST_ARGUMENT = 100_000
_OPTIONS = (
    *("--overlap", "--mem=0", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--chdir=/", "--input=none"),
    *("--kill-on-bad-exit=0", "--wait=0", "--job-name=gpuhc-hang"),
)
# A step gets all of its job's GPUs. But Slurm refuses that for a job that asked with --gpus, if its nodes have unequal
# numbers of them or one node is left out. The step then asks for less.
_ALL_GPUS, _NO_GPUS = "", "--gres=none"
_FEWER_GPUS = {_ALL_GPUS: "--gpus-per-node=1", "--gpus-per-node=1": _NO_GPUS}


def _owner(slurm: Slurm, job: JobState) -> process.User | None:
    """Return the user to become, or None if the caller owns the job."""
    uid, gid = map(int, slurm.call("squeue", "--local", "-a", "-h", "-j", job.address, "-o", "%U %G").split()[:2])
    if os.geteuid() not in (0, uid):
        raise UsageError(f"job {job.address} belongs to another user; only its owner or root can examine it")
    return None if os.geteuid() == uid else process.User(uid, gid)


class _JobNodes:
    def __init__(self, slurm: Slurm, config: ConfigFile, job: JobState, seconds: float) -> None:
        self._slurm, self._config, self._job, self._seconds = slurm, config, job, seconds
        self._user = _owner(slurm, job)
        self.names: Sequence[str] = expand([job.nodes])
        self._states: dict[str, NodeState] = {}
        with suppress(SlurmError):  # PrivateData can hide the nodes from a user
            known = slurm.nodes()
            self._states = {name: known[name] for name in self.names if name in known}
        self.looks: dict[str, Look] = {}

    def _step(
        self, names: Sequence[str], kind: type[T], limit: float, gpus: str, **asked: object
    ) -> tuple[dict[str, T], str]:
        """Return the nodes' answers, and what srun complained of."""
        request = json.dumps({**asked, "limit": round(limit)})
        pieces = [request[start : start + _LONGEST_ARGUMENT] for start in range(0, len(request), _LONGEST_ARGUMENT)]
        argv = process.own_module("hang.step", *pieces, python=self._config.for_node(names[0]).paths.python)
        listed = fold_for_slurm(names)
        where = [f"--jobid={self._job.id}", f"--nodelist={listed}", f"--nodes={len(names)}", f"-n{len(names)}"]
        child = self._slurm.start("srun", [*where, *_OPTIONS, *gpus.split(), *argv], {processes.MARK: "1"}, self._user)
        try:
            child.wait(Deadline.after(limit + _LAUNCH))
        finally:
            finished = child.close()
        return wire.read(finished.out, names, kind, _ANSWER_BYTES + _ANSWER_BYTES_A_NODE * len(names)), finished.err

    def look(self) -> dict[str, Look]:
        down = {name for name, state in self._states.items() if not state.flags.isdisjoint({"NOT_RESPONDING", "DOWN"})}
        own = {name: self._config.for_node(name).paths for name in self.names}
        paths = {name: (p.nvidia_lib, p.sysfs) for name, p in own.items() if p.nvidia_lib or p.sysfs != Paths().sysfs}
        names, gpus, err = [name for name in self.names if name not in down], _ALL_GPUS, ""
        limit, retries = self._seconds + _LOOKING, Deadline.after(_RETRYING)
        while names and not retries.expired:
            self.looks, err = self._step(names, Look, limit, gpus, seconds=self._seconds, paths=paths)
            # One node that cannot be reached fails the launch on all.
            if failed := set(re.findall(r"launch for \S+ failed on node (\S+):", err)) & set(names):
                names = [name for name in names if name not in failed]
            elif not self.looks and gpus in _FEWER_GPUS and re.search("Unable to create step.*(GRES|gres)", err):
                gpus = _FEWER_GPUS[gpus]
            else:
                break
        if not self.looks:
            why = one_line(err.strip().rpartition("\n")[2], 200) or "srun gave no reason"
            raise Unreachable(f"no node of job {self._job.address} answers: {why}")
        # For a job that asked with --gpus, Slurm can also give the step fewer GPUs and not say so.
        each = min(len(look.numbers) for look in self.looks.values())
        if not retries.expired and any(0 < len(look.gpus) < each for look in self.looks.values()):
            gpus = f"--gpus-per-node={each}"
            self.looks |= self._step(list(self.looks), Look, limit, gpus, seconds=self._seconds, paths=paths)[0]
        return self.looks

    def inquire(self, *, dumps: bool, ras_on: str | None) -> dict[str, Inquiry]:
        ranks = {name: [(one.pid, one.rank) for one in look.processes[:256]] for name, look in self.looks.items()}
        limit = inquiry.SECONDS + 5
        return self._step(list(ranks), Inquiry, limit, _NO_GPUS, ranks=ranks, dumps=dumps, ras_on=ras_on)[0]

    def _from_the_agents(self) -> Mapping[str, list[Finding] | None]:
        transport, deadline = Transport(self._slurm, self._config), Deadline.after(_ASKING_AGENTS)

        def one(state: NodeState) -> list[Finding] | None:
            with suppress(GpuhcError):
                if state.name in self.looks and not deadline.expired:
                    for answer in list(transport.stream(state.name, {"op": "gpus"}, lambda: deadline.expired)):
                        return list(map(Finding.from_json, answer["findings"]))
            return None

        return transport.on_each(list(self._states.values()), one)

    def findings(self) -> dict[str, list[Finding]]:
        """Root gets each node's faults and warnings. Others get the fault that the node's reason names."""
        ours = {name: state.reason for name, state in self._states.items() if owner(state) is Owner.US}
        found = {name: [fault] for name, reason in ours.items() if (fault := reasons.parse(reason).fault)}
        told = self._from_the_agents() if os.geteuid() == 0 else {}
        return found | {name: findings for name, findings in told.items() if findings}


def diagnose(slurm: Slurm, config: ConfigFile, name: str, seconds: float) -> tuple[JobState, Diagnosis]:
    if not (job := Jobs(slurm).find(name)):
        raise UsageError(f"Slurm does not show job {name}; for a job that has ended, see gpuhc job {name}")
    if job.state != "RUNNING":
        return job, Diagnosis(Verdict.UNKNOWN, f"it is {job.state.lower()}, and only a running job can be examined")
    nodes = _JobNodes(slurm, config, job, seconds)
    diagnosis = examine(nodes)
    silent = [name for name in nodes.names if name not in nodes.looks]
    notes = [f"no answer from {fold(silent)}"] if silent else []
    return job, diagnosis._replace(notes=(*notes, *diagnosis.notes))
