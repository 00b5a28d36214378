"""Examine a running job: watch it, query its ranks only if it makes no progress, and give a diagnosis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from slurm_gpuhealth.hang import movement, ras, ras_ranks, waits
from slurm_gpuhealth.hang.diagnosis import Case, diagnose
from slurm_gpuhealth.hang.facts import Diagnosis, Inquiry, Look, Process, Rank, Verdict
from slurm_gpuhealth.model.findings import Finding

_MOST_NOTES = 20


class Nodes(Protocol):
    """The nodes of one job. A node that gives no answer is left out of each result."""

    names: Sequence[str]

    def look(self) -> dict[str, Look]: ...

    def inquire(self, *, dumps: bool, ras_on: str | None) -> dict[str, Inquiry]: ...

    def findings(self) -> dict[str, list[Finding]]: ...


def _of_the_main_step(looks: Mapping[str, Look]) -> dict[Rank, Process]:
    """Return the processes of the step that has the most ranks, since each step numbers its ranks from 0."""
    found = [(node, process) for node, look in looks.items() for process in look.processes]
    sizes = Counter(process.step for _, process in found)
    waiting = {process.step for _, process in found if movement.waits(process) or process.has_ras}
    step = max(sizes, key=lambda step: (step in waiting, sizes[step]), default="")
    return {Rank(p.rank, node, p.gpu, p.pid): p for node, p in found if p.step == step}


def _ras_node(looks: Mapping[str, Look]) -> str | None:
    """Choose one node, as any rank answers for the whole job. A stopped rank would take the call and not answer."""
    if movement.computes_alone(looks):
        return None  # it may be starting, and a query then has crashed jobs
    listening = {node: own for node, look in looks.items() if (own := [p for p in look.processes if p.has_ras])}
    return min(listening, key=lambda node: any(p.state not in ("R", "S") for p in listening[node]), default=None)


def _with_answers(look: Look, inquiry: Inquiry) -> Look:
    answers = {process.pid: process for process in inquiry.processes}
    pairs = ((process, answers.get(process.pid, process)) for process in look.processes)
    merged = (own._replace(positions=own.positions or told.positions, stack=told.stack) for own, told in pairs)
    return look._replace(processes=tuple(merged))


def _concerns(finding: Finding, look: Look | None) -> bool:
    """Whether the finding is of one of the job's GPUs or of the whole node. Another job may have the other GPUs."""
    if not finding.gpu or not look:
        return not finding.gpu
    return finding.gpu.uuid in look.uuids or finding.gpu.number in look.numbers


def _culprits(nodes: Nodes, looks: Mapping[str, Look], inquiries: Mapping[str, Inquiry], symptom: str) -> Diagnosis:
    processes, notes = _of_the_main_step(looks), []
    found = list(waits.from_recorders({rank: process.positions for rank, process in processes.items()}))
    report = next((one.communicators for one in inquiries.values() if one.communicators is not None), None)
    addresses = {node: look.addresses for node, look in looks.items()}
    communicators = ras_ranks.of_a_job(report or (), list(processes), addresses)
    if communicators is None:
        notes.append("NCCL's RAS report describes processes outside this job, so it was not used")
    elif report == ():
        notes.append("NCCL RAS shows that all ranks launched the same collectives; test the nodes with gpuhc fabric")
    elif report is None and not any(process.positions for process in processes.values()):
        notes.append("no NCCL RAS report or PyTorch flight recorder was found; add gpuhc's StepTimer to the job")
    notes += ras.errors(communicators or ())[:3]
    found += waits.from_ras(communicators or ())
    findings = {node: [f for f in own if _concerns(f, looks.get(node))] for node, own in nodes.findings().items()}
    unanswered = [name for name in nodes.names if name not in looks]
    diagnosis = diagnose(Case(found, processes, looks, unanswered, findings), symptom)
    return diagnosis._replace(notes=(*notes, *diagnosis.notes))


def examine(nodes: Nodes) -> Diagnosis:
    looks = nodes.look()
    verdict, why = movement.judge(looks)
    if verdict is Verdict.RUNNING:
        return Diagnosis(verdict, why)
    is_stalled = verdict is Verdict.STALLED
    inquiries = nodes.inquire(dumps=is_stalled, ras_on=_ras_node(looks) if is_stalled else None)
    if any(inquiry.advanced for inquiry in inquiries.values()):
        return Diagnosis(Verdict.RUNNING, "its collectives are advancing")
    looks = {node: _with_answers(look, inquiries.get(node, Inquiry())) for node, look in looks.items()}
    if not is_stalled:
        verdict, why = movement.judge(looks)  # the stacks may show a wait
    diagnosis = _culprits(nodes, looks, inquiries, why) if verdict is Verdict.STALLED else Diagnosis(verdict, why)
    notes = [f"{node}: {note}" for node, inquiry in inquiries.items() for note in inquiry.notes[:3]]
    return diagnosis._replace(notes=(*diagnosis.notes, *notes)[:_MOST_NOTES])
