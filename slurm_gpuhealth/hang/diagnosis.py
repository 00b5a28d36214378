"""Name the culprit of a stall. The rules are tried in order, from the strongest evidence to the weakest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slurm_gpuhealth.checks.blame import is_ruinous
from slurm_gpuhealth.hang import movement, waits
from slurm_gpuhealth.hang.facts import Cause, Culprit, Diagnosis, Look, Process, Rank, Verdict
from slurm_gpuhealth.hang.waits import Wait
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.text import one_line

_MOST_CULPRITS = 8  # if more ranks than this fit a rule, none is named, unless they share a node
_MOST_SHOWN = 64
_NETWORK, _NVLINK = ("ib_",), ("nvlink", "sxid", "fabric")


class Case(NamedTuple):
    """All that is known of a stalled job. A saved report gives only `waits`."""

    waits: Sequence[Wait]
    processes: Mapping[Rank, Process] = {}
    looks: Mapping[str, Look] = {}
    unanswered: Sequence[str] = ()  # nodes
    findings: Mapping[str, Sequence[Finding]] = {}  # gpuhc's own, of the job's GPUs and of whole nodes

    def spins(self, rank: Rank) -> bool | None:
        """Whether the rank's GPU spins, or None if that is unknown."""
        gpus = self.looks.get(rank.node or "", Look()).gpus
        return next((gpu.spins for gpu in gpus[:64] if gpu.number == rank.gpu), None)


class _Blame(NamedTuple):
    cause: Cause
    culprits: Sequence[Culprit] = ()
    why_none: str = ""


def _faults(case: Case, wanted: Callable[[Finding], bool]) -> _Blame | None:
    found = [(node, f) for node, own in case.findings.items() for f in own if f.status is Status.FAILURE and wanted(f)]
    holders: dict[object, Rank] = {(rank.node, rank.gpu): rank for rank in case.processes if rank.gpu is not None}
    culprits = {}
    for node, fault in found:
        gpu = fault.gpu.number if fault.gpu else None
        who = holders.get((node, gpu), Rank(node=node, gpu=gpu))
        culprits[who] = Culprit(who, (f"has a fault: {fault.headline}",))
    is_network = all(fault.tag.startswith(_NETWORK) for _, fault in found)
    return _Blame(Cause.NETWORK if is_network else Cause.HARDWARE, list(culprits.values())) if found else None


def _fatal_fault(case: Case) -> _Blame | None:
    return _faults(case, is_ruinous)


def _link_fault(case: Case) -> _Blame | None:
    return _faults(case, lambda fault: fault.tag.startswith((*_NETWORK, *_NVLINK)))


def _mismatch(case: Case) -> _Blame | None:
    odd = next((wait.odd for wait in case.waits if wait.odd), None)
    return _Blame(Cause.PROGRAM, odd, "the ranks have called different collectives") if odd else None


def _stopped(case: Case) -> _Blame | None:
    stopped = [rank for rank, process in case.processes.items() if movement.is_stopped(process)]
    culprits = [Culprit(rank, ("is stopped by a signal or a debugger",)) for rank in stopped]
    return _Blame(Cause.PROGRAM, culprits, "many ranks are stopped") if stopped else None


def _is_in_its_own_code(case: Case, rank: Rank) -> bool:
    process = case.processes.get(rank)
    is_gpu_unread = case.spins(rank) is None and case.looks.get(rank.node or "", Look()).gpu_problem
    return not case.spins(rank) and not is_gpu_unread and not (process and process.state == "D")


def _end_of_the_waits(case: Case) -> _Blame | None:
    ends = {rank: wait for rank, wait in waits.ends(case.waits).items() if rank != Rank()}
    # A rank whose GPU spins may wait in something that is not counted, such as a receive.
    ends = {rank: wait for rank, wait in ends.items() if case.spins(rank) is False} or ends
    if not ends or (case.unanswered and not any(rank.node for rank in ends)):
        return None
    culprits = [
        Culprit(
            rank, ("does not answer" if wait.is_silent else "has not joined a collective that other ranks wait in",)
        )
        for rank, wait in ends.items()
    ]
    is_program = all(not wait.is_silent and _is_in_its_own_code(case, rank) for rank, wait in ends.items())
    return _Blame(
        Cause.PROGRAM if is_program else Cause.UNKNOWN, culprits, f"{len(ends):,} ranks are behind or do not answer"
    )


def _silent_node(case: Case) -> _Blame | None:
    culprits = [Culprit(Rank(node=node), ("does not answer",)) for node in case.unanswered]
    return _Blame(Cause.UNKNOWN, culprits, "many nodes do not answer") if culprits else None


def _resting_gpu(case: Case) -> _Blame | None:
    spinning = [rank for rank in case.processes if case.spins(rank)]
    resting = [rank for rank, own in case.processes.items() if case.spins(rank) is False and not movement.waits(own)]
    if not 0 < len(resting) <= len(spinning):
        return None
    cause = Cause.PROGRAM if all(_is_in_its_own_code(case, rank) for rank in resting) else Cause.UNKNOWN
    return _Blame(
        cause, [Culprit(rank, ("has an idle GPU while the other ranks' GPUs are busy waiting",)) for rank in resting]
    )


def _other_stack(case: Case) -> _Blame | None:
    seen = {rank: process for rank, process in case.processes.items() if process.stack}
    outside = [rank for rank, process in seen.items() if not movement.waits(process)]
    if not 0 < len(outside) <= len(seen) / 2:
        return None
    cause = Cause.PROGRAM if all(_is_in_its_own_code(case, rank) for rank in outside) else Cause.UNKNOWN
    return _Blame(cause, [Culprit(rank, ("is not in a collective, but the other ranks are",)) for rank in outside])


def _no_end(case: Case) -> _Blame | None:
    if not case.waits:
        return None
    if wait := next(iter(waits.ends(case.waits).values()), None):
        what = wait.sentence if wait.waiting else f"ranks of {wait.place} do not answer"
        return _Blame(Cause.UNKNOWN, why_none=f"{what}, and the records do not say which ranks those are")
    if entered := next((wait for wait in case.waits if not wait.awaited), None):
        why = f"every rank has entered {entered.place} and it does not end, which points to a link or a GPU"
        return _Blame(Cause.NETWORK, why_none=why)
    circle = "; ".join(wait.sentence for wait in waits.chain(case.waits[0], case.waits))
    return _Blame(Cause.PROGRAM, why_none=f"the ranks wait for each other: {circle}")


_RULES = (
    _fatal_fault,
    _mismatch,
    _stopped,
    _end_of_the_waits,
    _silent_node,
    _resting_gpu,
    _other_stack,
    _link_fault,
    _no_end,
)


def _more_evidence(case: Case, rank: Rank) -> Iterator[str]:
    if own := [wait for wait in case.waits if rank in wait.awaited and wait.waiting]:
        yield from (wait.sentence for wait in waits.chain(min(own, key=lambda wait: len(wait.awaited)), case.waits))
    if process := case.processes.get(rank):
        yield f"its process is in state {process.state}" + (f", in {process.wchan}" if process.wchan else "")
        if process.cpu >= movement.BUSY and not case.spins(rank):
            yield "it uses the CPU, so it may only be slow, for example because it is compiling"
        if process.stack:
            yield "its stack: " + " < ".join(process.stack[:4])
    if (spins := case.spins(rank)) is not None:
        yield "its GPU is busy but moves no data" if spins else "its GPU is idle"


def _of_the_nodes(case: Case) -> Iterator[str]:
    for node, findings in case.findings.items():
        yield from (f"{node}: {finding.status}: {finding.headline}" for finding in findings)
    for node, look in case.looks.items():
        if look.gpu_problem:
            yield f"{node}: {look.gpu_problem}"


def diagnose(case: Case, symptom: str) -> Diagnosis:
    """`symptom` says how the stall shows, for when nothing more can be said."""
    blame = next(filter(None, (rule(case) for rule in _RULES)), _Blame(Cause.UNKNOWN))
    named = sorted((one for one in blame.culprits if one.who != Rank()), key=lambda one: one.who.order)
    notes = tuple(_of_the_nodes(case))
    nodes = {one.who.node for one in named}
    if not named or (len(named) > _MOST_CULPRITS and (len(nodes) > 1 or None in nodes)):
        summary = f"no rank can be named: {blame.why_none or symptom}"
        return Diagnosis(Verdict.STALLED, one_line(summary, 400), blame.cause, notes=notes)
    culprits = tuple(Culprit(who, (*first, *_more_evidence(case, who))) for who, first in named[:_MOST_SHOWN])
    others = f" (also {', '.join(one.who.label for one in named[1:_MOST_CULPRITS])})" if named[1:] else ""
    summary = f"{named[0].who.label} {named[0].evidence[0]}{others}"
    return Diagnosis(Verdict.STALLED, one_line(summary, 400), blame.cause, culprits, notes)
