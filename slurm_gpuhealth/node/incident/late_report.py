"""Keep a node drained while slurmd may still report a job that the Prolog has refused.

Each such report drains a node that is in service, with the reason `Prolog error`. Usually there is one, as soon as
the Prolog ends. But slurmd repeats it every 15 s, even after the job has left the node, in two cases:

- The controller does not answer.
- The job cannot be requeued, and had ended already, as when its user pressed Ctrl-C during the Prolog, or
  another of its nodes refused it first. slurmd then fails to cancel it, until the controller forgets the job after
  MinJobAge.

Slurm does not show whether a report is still to come. So every refusal counts as unreported, unless the job was
running when it was refused, and its Epilog followed at once and reached a controller that had not restarted. A job that
cannot be requeued must also have no other node that is drained, since that node may have ended it. The Epilog of a job
without GPUs starts no Python, so the time at which Slurm ended the job counts too.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.runtime import marks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.jobs import Jobs, JobState
from slurm_gpuhealth.sources import host

_EPILOG_FOLLOWS = 20  # seconds; with the default MessageTimeout, slurmd's first try outlasts a shorter outage
_NEXT_REPORT = 20  # slurmd's 15 s, and time for the report to arrive
_JOB_FORGOTTEN = 600  # twice the default MinJobAge; a site's longer one must not keep a sound node out
_JOBS_TO_LOOK_UP = 20


def _can_be_requeued(job: JobState) -> bool:
    return job.is_batch and job.may_requeue


def _controller_start(slurm: Slurm) -> str:
    return slurm.settings().get("boot_time", "")


def _may_be_reported_again(slurm: Slurm, refused_jobs: Sequence[int]) -> bool:
    jobs = (Jobs(slurm).find(str(job)) for job in reversed(refused_jobs[-_JOBS_TO_LOOK_UP:]))
    return any(job and not _can_be_requeued(job) for job in jobs)


def _another_node_may_have_refused(node: Node, slurm: Slurm) -> bool:
    if not (shared := node.marks.get(marks.REFUSED_ON)):
        return False
    states = slurm.nodes(with_gpus=False)
    return any(name in states and states[name].drained for name in NodeList(shared).names() if name != node.name)


def _followed_at_once(slurm: Slurm, refused: int, ended: float) -> bool:
    """Whether the job ended soon after its refusal, under a controller that has not restarted since."""
    started = _controller_start(slurm)
    return started.isdecimal() and int(started) <= refused and ended < refused + _EPILOG_FOLLOWS


def _is_settled_by_its_end(node: Node, slurm: Slurm) -> bool:
    job, _, refused = (node.marks.get(marks.UNREPORTED) or "").partition(" ")
    if not job or node.marks.get(marks.REFUSED_ON):
        return False
    ended = Jobs(slurm).end_time(int(job))
    return ended is not None and _followed_at_once(slurm, int(refused), ended)


def expect(node: Node, job_id: int, deadline: Deadline) -> None:
    """Note that the Prolog refuses this job. Of several refusals, the last job's Epilog can settle all."""
    earlier = node.marks.get(marks.UNREPORTED)
    _start_again(node)
    if earlier == "":
        return
    first_refused = earlier.split()[1] if earlier else f"{time.time():.0f}"
    node.marks.set(marks.UNREPORTED, f"{job_id} {first_refused}")
    with suppress(SlurmError):
        job = Jobs(Slurm.for_node(node, deadline)).find(str(job_id))
        if job is None:  # someone imitates slurmd, with a job that does not exist
            if earlier:
                node.marks.set(marks.UNREPORTED, earlier)
            else:
                forget(node)
            return
        if _can_be_requeued(job):
            return
        if job.state in ("RUNNING", "CONFIGURING"):
            if job.nodes != node.name:
                node.marks.set(marks.REFUSED_ON, ",".join(filter(None, (node.marks.get(marks.REFUSED_ON), job.nodes))))
            return
    node.marks.set(marks.UNREPORTED)


def job_ends(node: Node, job_id: int, deadline: Deadline) -> None:
    """Forget the refusal if this Epilog shows that slurmd's first report has got through."""
    mark = node.marks.get(marks.UNREPORTED) or ""
    job, _, refused = mark.partition(" ")
    if job != str(job_id):
        return
    try:
        slurm = Slurm.for_node(node, deadline)
        in_doubt = not _followed_at_once(slurm, int(refused), time.time()) or _another_node_may_have_refused(
            node, slurm
        )
    except SlurmError:
        in_doubt = True
    if in_doubt:
        node.marks.set(marks.UNREPORTED)
    elif node.marks.get(marks.UNREPORTED) == mark:
        forget(node)


def may_come(node: Node, slurm: Slurm, refused_jobs: Sequence[int]) -> bool:
    """Whether a report may still come. The wait begins with the first call, and again if the controller restarts."""
    if node.marks.get(marks.UNREPORTED) is None:
        return False
    if _is_settled_by_its_end(node, slurm):
        forget(node)
        return False
    now, started = int(host.uptime()), _controller_start(slurm)
    since, _, started_before = (node.marks.get(marks.ANSWERING) or "").partition(" ")
    if not since or started != started_before:
        _start_again(node)
        node.marks.set(marks.ANSWERING, f"{now} {started}")
        since = str(now)
    if (quiet := node.marks.get(marks.QUIET)) is None:
        if now >= int(since) + _JOB_FORGOTTEN or not _may_be_reported_again(slurm, refused_jobs):
            node.marks.set(marks.QUIET, str(now))
        return True
    if now < int(quiet) + _NEXT_REPORT:
        return True
    forget(node)
    return False


def expire(node: Node, slurm: Slurm, refused_jobs: Sequence[int]) -> None:
    """Let the wait run out at health checks. Until it has, any `Prolog error` counts as ours, even the site's own."""
    if not _may_be_reported_again(slurm, refused_jobs) and set(refused_jobs).isdisjoint(slurm.jobs_on(node.name)):
        may_come(node, slurm, refused_jobs)


def _start_again(node: Node) -> None:
    """Begin the wait again, as after another refusal. A failed read of Slurm does the same, by clearing ANSWERING."""
    node.marks.clear(marks.ANSWERING)
    node.marks.clear(marks.QUIET)


def forget(node: Node) -> None:
    node.marks.clear(marks.UNREPORTED)
    node.marks.clear(marks.REFUSED_ON)
    _start_again(node)
