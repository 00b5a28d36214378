"""Track application XIDs and failed jobs, and request a test of a GPU or node on which they keep happening."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from slurm_gpuhealth.checks import driver_traces, xid
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.runs import Request
from slurm_gpuhealth.node.health import warnings
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.runtime import cloud, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import suspects
from slurm_gpuhealth.policy.job_gpus import holders
from slurm_gpuhealth.policy.suspects import Strike
from slurm_gpuhealth.sources import preflight_flag

_WHOLE_NODE = "node"  # in place of a GPU's UUID
_CRASHES = (driver_traces.CODE, "firmware", "mce")


def _stored(node: Node, memo: memos.Memo[Sequence[Sequence[Any]]] = memos.STRIKES) -> list[Strike]:
    return [Strike(*strike) for strike in node.recall(memo)]


def note_failed_job(node: Node, job: int, user: str) -> None:
    """Record a job whose output shows an NCCL time-out or a CUDA hardware error."""
    strike = Strike(now := time.time(), _WHOLE_NODE, job, user)
    node.remember(memos.FAILED_JOBS, suspects.with_strikes(_stored(node, memos.FAILED_JOBS), [strike], now))


def note_hung_job(node: Node, job: int, user: str) -> None:
    """Record a job whose stall named this node and no other."""
    strike = Strike(now := time.time(), _WHOLE_NODE, job, user)
    node.remember(memos.HUNG_JOBS, suspects.with_strikes(_stored(node, memos.HUNG_JOBS), [strike], now))


def strikes_after(node: Node, logged: Sequence[Finding]) -> list[Strike] | None:
    """Return the strikes to store, or None if these log findings add none.

    If several jobs share a GPU, gpuhc cannot tell which one caused an XID, so it records no strike.
    """
    hit = {f.gpu.uuid: f for f in logged if f.check == "xid" and f.gpu and xid.is_application(int(f.tag[3:]))}
    new, now = [], time.time()
    for uuid in filter(None, hit):
        jobs = holders(hit[uuid], running.listed(node))
        new += [Strike(now, uuid, job.id, job.user) for job in jobs if len(jobs) == 1]
    return suspects.with_strikes(_stored(node), new, now) if new else None


def findings(node: Node) -> list[Finding]:
    found = suspects.suspects(_stored(node), time.time())
    failed = suspects.suspects(_stored(node, memos.FAILED_JOBS), time.time()).get(_WHOLE_NODE)
    summary = f"{failed} jobs of different users failed here with NCCL or CUDA errors"
    of_the_node = [Finding("suspect", Status.WARNING, summary, None, Remedy.RETEST)] if failed else []
    if hung := suspects.suspects(_stored(node, memos.HUNG_JOBS), time.time()).get(_WHOLE_NODE):
        summary = f"{hung} jobs of different users stalled, waiting for this node"
        of_the_node.append(Finding("suspect", Status.WARNING, summary, None, Remedy.RETEST, code="suspect-stalls"))
    return of_the_node + [
        Finding(
            "suspect", Status.WARNING, f"{found[gpu.uuid]} jobs of different users had XIDs on it", gpu, Remedy.RETEST
        )
        for gpu in (node.store.inventory() if found else ())
        if gpu.uuid and gpu.uuid in found
    ]


def _named_by_preflight(node: Node, tested: float) -> list[Finding]:
    """Return a cause for a test if a preflight named this node. Any user can do that, so it is never a warning."""
    if preflight_flag.raised_at(node.name) <= max(tested, time.time() - suspects.WINDOW):
        return []
    return [Finding("suspect", Status.WARNING, "the node, which failed a user's gpuhc preflight", None, Remedy.RETEST)]


def _causes_for_a_test(node: Node) -> list[Finding]:
    """Return the suspects, and any preflight report or kernel crash warning since the last test of suspects."""
    tested = node.recall(memos.SUSPECT_TESTED)
    crashes = [w.finding for w in warnings.standing(node) if w.finding.tag in _CRASHES and w.since > tested]
    crashes = [crash for crash in crashes if crash.remedy is Remedy.RETEST]
    return [*findings(node), *_named_by_preflight(node, tested), *crashes]


def want_a_test(node: Node) -> bool:
    """Whether a suspect should be tested now. Users can cause these XIDs at will, so such tests are rate-limited."""
    every = node.config.suspects.test_every
    if every is None or not node.config.recovery.auto or node.config.dry_run or not _causes_for_a_test(node):
        return False
    return not 0 <= time.time() - node.recall(memos.SUSPECT_TESTED) < every


def test_is_due(node: Node) -> bool:
    """Whether to drain the node for a test of its suspects."""
    return node.config.sweep.mode == "drain" and want_a_test(node) and not cloud.terminates_drained_nodes(node.config)


def tested() -> memos.Entries:
    """Return the entries that clear the strikes, and put off the next such test."""
    return (
        memos.SUSPECT_TESTED.entry(time.time())
        | memos.STRIKES.entry(())
        | memos.FAILED_JOBS.entry(())
        | memos.HUNG_JOBS.entry(())
    )


def request_test(node: Node) -> None:
    """Request a level 2 test of the suspects, and clear the strikes. The caller holds the node lock."""
    if not node.store.incident() and not node.store.active_run():
        request = Request("the health check", level=2, precaution=True, unattended=True)
        what = f"a test of {', '.join(finding.described for finding in _causes_for_a_test(node))}"
        node.request(request, what, tested())
