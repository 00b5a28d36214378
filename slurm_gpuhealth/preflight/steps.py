"""Run `task` on nodes of the caller's allocation. One job step serves all that have the same number of GPUs."""

from __future__ import annotations

import json
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.preflight import messages
from slurm_gpuhealth.preflight.messages import Message
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs

# srun takes most of Slurm's other variables as options, which describe the job's own tasks and not ours.
_KEPT = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_WORKING_CLUSTER")
_OPTIONS = (
    "--job-name=gpuhc-preflight",
    "--ntasks-per-node=1",
    # All the CPUs that the job has on each node, also while another step, such as an interactive shell, holds them.
    "--whole",
    "--overlap",
    # One node's trouble must not end the other nodes' tests.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--export=ALL",
    "--chdir=/",
    "--mpi=none",
)
_TIME_TO_END = 10
_MARK = "GPUHC_PREFLIGHT"  # tells the TaskProlog that the step is ours


def _is_kept(name: str) -> bool:
    return name in _KEPT or name.startswith("SLURM_SACK_") or not name.startswith(("SLURM_", "SRUN_"))


class Steps:
    def __init__(self, slurm: Slurm, job: int, env: Mapping[str, str], python: str | None, deadline: Deadline) -> None:
        """`python` is the one that has gpuhc on the nodes, if it is not this one."""
        self._slurm, self._python, self._deadline = slurm, python, deadline
        self._env = {name: value for name, value in env.items() if _is_kept(name)} | {_MARK: "1"}
        self._gpus = Jobs(slurm).gpu_counts(job)

    def addresses(self) -> dict[str, str]:
        """Return the nodes' addresses, since a node's name in Slurm need not resolve. PrivateData can hide them."""
        with suppress(SlurmError):
            listed = self._slurm.call("sinfo", "--local", "-a", "-h", "-N", "-o", "%N %o")
            return {words[0]: words[1] for words in map(str.split, listed.splitlines()) if len(words) == 2}
        return {}

    def run(self, nodes: Sequence[str], order: Message, pairs: Sequence[str] = ()) -> dict[str, Message]:
        """Return an answer for each node. That of a node which gave none has only an `error`."""
        # The flags are raised even when the time is up, or a slow search would lose what it has found.
        deadline = Deadline.after(30) if order["kind"] == "flag" else self._deadline
        answers: dict[str, Message] = {node: {"error": "the time limit was reached"} for node in nodes}
        by_gpus: dict[int, list[str]] = {}
        for node in () if deadline.expired else nodes:
            by_gpus.setdefault(self._gpus.get(node, 0), []).append(node)
        with ExitStack() as stack:
            started = []
            for gpus, names in by_gpus.items():
                started.append((names, child := self._srun(names, gpus, [json.dumps(order), *pairs])))
                stack.callback(_end, child)
            for names, child in started:
                ended = child.wait(deadline)
                finished = _end(child)
                why = {"error": f"its job step gave no answer: {_cause(finished.err)}"}
                told = messages.decode(finished.out)
                answers |= {node: told.get(node, why if ended else answers[node]) for node in names}
        return answers

    def _srun(self, nodes: Sequence[str], gpus: int, args: Sequence[str]) -> process.Child:
        where = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
        # A step would inherit the job's request. With --gpus-per-task or --gpus it then gets too few, or is refused.
        gres = f"--gres=gpu:{gpus}" if gpus else "--gres=none"
        if len(nodes) == 1 and gpus > min(self._gpus.values(), default=0):
            gres = f"--gpus={gpus}"  # Slurm refuses --gres for one node that has more GPUs than another
        command = process.own_module("preflight.task", *args, python=self._python)
        return self._slurm.start("srun", [*_OPTIONS, *where, gres, *command], self._env)


def _end(srun: process.Child) -> process.Finished:
    """On SIGTERM srun kills its step, so that the GPUs are free for the job. An srun that has ended is only read."""
    srun.signal(signal.SIGTERM, group=False)
    srun.wait(Deadline.after(_TIME_TO_END))
    return srun.close()


def _cause(errors: str) -> str:
    """Return the first line that names an error. The later ones mostly say that a task has exited."""
    lines = errors.strip().splitlines()
    return one_line(
        next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "srun printed no error")
    )
