"""Recognise a job that provokes faults on healthy GPUs.

A job is named if RUNS of its runs within a day were followed by the same XID, on different GPUs or on several nodes at
once. Requeues count as runs, and so do new jobs with the same user and name.
"""

from __future__ import annotations

from collections.abc import Sequence

from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.policy.causes import DAY, JOB, ORIGINS, SYMPTOMS, Cause, can_be_provoked

RUNS = 3
# A job on thousands of GPUs meets a real fault every few hours, and must still be requeued.
_EARLY = 3600


def _is_suspicious(run: Sequence[Sighting]) -> bool:
    return len({one.node for one in run}) > 1 or run[0].at - run[0].started <= _EARLY


def _runs_before(own: Sighting, others: Sequence[Sighting], code: str) -> list[list[Sighting]]:
    """Return the suspicious runs of the same work that had this fault, each before the next began, newest first."""
    runs: dict[str, list[Sighting]] = {}
    for one in sorted(others, key=lambda one: -one.at):
        if one.work == own.work and one.run != own.run and code in one.codes and own.at - one.at <= DAY:
            runs.setdefault(one.run, []).append(one)
    chain, next_start = [], own.started
    for run in filter(_is_suspicious, runs.values()):
        if min(one.at for one in run) <= next_start:
            chain.append(run)
            next_start = run[0].started
    return chain


def _is_a_pattern(own: Sighting, runs: Sequence[Sequence[Sighting]], code: str) -> bool:
    """One bad GPU must not explain the runs. Nor must one node's power or PCIe switch, which drops any of its GPUs."""
    if len(runs) < RUNS - 1:
        return False
    if all(len({one.node for one in run}) > 1 for run in runs):
        return True
    faults = [own, *(one for run in runs for one in run)]
    is_one_node = code in ORIGINS and len({one.node for one in faults}) == 1
    return _is_suspicious([own]) and len({one.gpu for one in faults}) >= RUNS and not is_one_node


def provoked_code(own: Sighting, others: Sequence[Sighting]) -> str | None:
    """Return the fault that `own`'s job has provoked in RUNS runs, this one included."""
    for code in filter(can_be_provoked, own.codes if own.work else ()):
        if _is_a_pattern(own, _runs_before(own, others, code)[: RUNS - 1], code):
            return code
    return None


def as_a_cause(own: Sighting, others: Sequence[Sighting], code: str) -> Cause | None:
    """Blame the job for this fault, unless the same GPU had it before, and so may be bad as well."""
    same_work = [one for one in others if one.work == own.work and one.run != own.run]
    if any(one.gpu == own.gpu for one in same_work):
        return None
    known = own.cause or next((one.cause for one in same_work if one.named and one.cause), "")
    codes = tuple(other for other in own.codes if other == code or other in SYMPTOMS)
    return Cause(known or f"{JOB} {own.run}@{own.at}", False, codes, (own.node,))
