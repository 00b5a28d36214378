"""The batch script of a gap test. Usage: job CONFIG NODE."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

from slurm_gpuhealth.config.load import load_own
from slurm_gpuhealth.errors import LockBusy, SlurmError, StoreError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.node.gaps import own_job, state, testing
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.incident import sweep
from slurm_gpuhealth.node.incident.drain import record_and_drain
from slurm_gpuhealth.node.jobs import running, suspects
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import gaps
from slurm_gpuhealth.policy.gaps import Choice, Seen, Verdict
from slurm_gpuhealth.process import leave_quickly
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.gap_jobs import GapJobs

_PATIENCE = 120


def _ignore_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # children would inherit SIG_IGN


def _leave(*_: object) -> None:
    """Exit by an exception, which lets dcgmi stop its nvvs. A second signal must not cut that short."""
    _ignore_sigterm()
    sys.exit(143)


def _begin(node: Node, job_id: int) -> Choice | None:
    """Return the test to run, or None if this job is to end without one."""
    with node.lock(state.LOCK, Deadline.after(_PATIENCE)):
        slurm, job = Slurm.for_node(node), state.read(node)
        begun = gaps.begun(job, job_id)
        if not begun or not state.is_wanted(node) or not gaps.may_test(slurm.node(node.name)):
            return None
        granted = GapJobs(slurm, node.name).show(job_id).granted
        if choice := gaps.that_fits(gaps.choices(node.config, job.interruptions), granted):
            state.write(node, begun, f"job {job_id} has {granted // 60} minutes, and runs {choice.described}")
        return choice


def _was_ended(node: Node, job_id: int) -> bool:
    """Whether Slurm is ending the job. Its signal can reach a test program first, which then looks as if it crashed."""
    with suppress(SlurmError):  # a controller that does not answer has ended nothing
        return GapJobs(Slurm.for_node(node, Deadline.after(15)), node.name).show(job_id).seen is not Seen.RUNNING
    return False


def _conclude(node: Node, job_id: int, seen: Observation) -> None:
    verdict = gaps.verdict(seen.findings)
    causes = [*having(Status.FAILURE, seen.findings), *having(Status.UNKNOWN, seen.findings)]
    record_and_drain(node, seen, Deadline.after(_PATIENCE), patient=True)
    if verdict is Verdict.PASSED and state.must_stop(node):
        return  # another process has seen a fault
    with node.lock(state.LOCK, Deadline.after(_PATIENCE)):
        if job := gaps.judged(state.read(node), job_id, verdict, time.time(), state.period(node)):
            state.write(node, job, f"job {job_id} {verdict.value}" + (f": {causes[0].headline}" if causes else ""))
            if suspects.want_a_test(node) and verdict is not Verdict.UNPROVEN:
                node.commit(memos=suspects.tested())
            if verdict is Verdict.PASSED:
                sweep.note_result(node, passed=True)


def _test(node: Node, job_id: int) -> None:
    stopped = False

    def give_up() -> bool:
        nonlocal stopped
        stopped = stopped or state.must_stop(node) or bool(running.listed(node))
        return stopped

    own_job.unlist(node, job_id)
    with node.lock(own_job.TEST_LOCK) as own, node.lock("diag", Deadline.after(_PATIENCE)) as diag:
        if give_up() or not (choice := _begin(node, job_id)):
            return
        both = Lock(None)
        both.fds = (*own.fds, *diag.fds)
        seen = testing.run(node, both, choice, give_up)
    if not stopped and not _was_ended(node, job_id):
        _ignore_sigterm()  # a fault that has been found is stored before the next job starts
        _conclude(node, job_id, seen)


def main(config_file: str, name: str) -> int:
    leave_quickly()
    signal.signal(signal.SIGTERM, _leave)
    node = Node(load_own(config_file or None, name), "gap-test")
    try:
        _test(node, int(os.environ["SLURM_JOB_ID"]))
    except (LockBusy, SlurmError, StoreError) as error:
        node.log.write("warning", f"{error}; a later gap test tries again")
        return 3
    except Exception:
        node.log.crash()
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
