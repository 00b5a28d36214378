"""Decide whether an event counts as a hardware fault or an application error for the jobs that held the GPU."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from slurm_gpuhealth.checks import xid
from slurm_gpuhealth.model.findings import Basis, Finding, RankedEnum, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.model.text import one_line

SIGHTINGS = ("notice", "warning", "fault", "effect")
# After these XIDs the GPU's contexts are gone, or their memory cannot be trusted. Other faults let the job finish.
_FATAL_XIDS = (46, 48, 61, 62, 74, 79, 95, 110, 119, 120, 140, *range(143, 151), 155, 158, 167, 169, 171, 172, 173)
_RUINOUS = {"offbus", "lost", *(f"xid{code}" for code in _FATAL_XIDS)}
_CONTAINED = "xid94"  # a hardware error that ends one program, and leaves the GPU in service


class Blame(RankedEnum):
    NONE = "no fault seen"
    UNKNOWN = "unknown"
    APPLICATION = "application error"
    HARDWARE = "hardware fault"

    @property
    def status(self) -> Status:
        return (Status.OK, Status.UNKNOWN, Status.WARNING, Status.FAILURE)[self.rank]


class Notice(RankedEnum):
    """What a job can be told, from the least to the most severe."""

    APPLICATION = "application error"
    MAY_FINISH = "may finish"
    RUINED = "ruined"


def blame(event: Event) -> Blame:
    """Return whether the hardware or the application is to blame for the event.

    If several jobs share a GPU, gpuhc cannot tell which one caused an application error, so it blames none of them.
    """
    finding = event.finding
    if not finding or not event.jobs or event.kind not in SIGHTINGS:
        return Blame.NONE
    is_of_hardware = finding.gpu or finding.check.startswith(("sxid", "kernel", "ib_", "nvml", "gpu_count"))
    if finding.status is Status.FAILURE and is_of_hardware:
        return Blame.HARDWARE
    if len(event.jobs) > 1:
        return Blame.NONE
    if finding.tag == _CONTAINED:
        return Blame.HARDWARE
    return Blame.APPLICATION if finding.check == "xid" and xid.is_application(int(finding.tag[3:])) else Blame.NONE


def blame_of(event: Event, job: Job) -> Blame:
    verdict = blame(event)
    is_of_a_gpu = verdict is Blame.HARDWARE and event.finding and event.finding.gpu
    return Blame.UNKNOWN if job.guessed and is_of_a_gpu else verdict


def effects(cause: Finding, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield a finding for each other GPU that `cause` gave a fatal error.

    The findings are circumstantial, because the jobs on those GPUs may not have used the failed NVLinks.
    """
    tags = {pci: tag for tag, _, pci in (location.partition(" ") for location in cause.related) if tag in _RUINOUS}
    for gpu in gpus:
        if gpu.pci in tags and cause.gpu and gpu.pci != cause.gpu.pci:
            summary = f"an NVLink failed because of the fault on {cause.gpu.label}"
            yield Finding(
                "xid", Status.FAILURE, summary, gpu, basis=Basis.CIRCUMSTANTIAL, code=tags[gpu.pci], seq=cause.seq
            )


def is_ruinous(finding: Finding) -> bool:
    """Whether a GPU with this fault can run its program no further."""
    return finding.tag in _RUINOUS


def ruins(event: Event, job: Job) -> bool:
    """Whether the event leaves the job unable to go on. This is true only if the job certainly held the failed part."""
    finding = event.finding
    if not finding or blame_of(event, job) is not Blame.HARDWARE or finding.basis is not Basis.CONCLUSIVE:
        return False
    if finding.check == "sxid":
        return len(event.jobs) == 1 and len(job.gpus) > 1 and not job.guessed
    if finding.tag == "xid45":  # a failure only if it names a fatal cause, and the job's channels are gone
        return bool(finding.gpu and finding.gpu.uuid)
    own = [
        location.split()[0] for location in finding.related if finding.gpu and location.endswith(f" {finding.gpu.pci}")
    ]
    return bool(finding.gpu and finding.gpu.uuid) and not _RUINOUS.isdisjoint((finding.tag, *own))


def notice(event: Event, job: Job) -> Notice | None:
    if ruins(event, job):
        return Notice.RUINED
    return {Blame.APPLICATION: Notice.APPLICATION, Blame.HARDWARE: Notice.MAY_FINISH}.get(blame_of(event, job))


def is_news(new: Notice, heard: Sequence[str]) -> bool:
    """Whether a notice is more severe than all that the job has been given so far.

    One fault shows in the kernel log, in NVML and on the other GPUs' links, and a program can log XIDs at will.
    """
    return all(new.rank > old.rank for old in Notice if old.value in heard)


def where(node: str, finding: Finding, when: float) -> str:
    gpu = finding.gpu
    part = finding.part if not gpu else f"GPU {gpu.pci if gpu.number is None else gpu.number}"
    return f"on {node} {part}".rstrip() + time.strftime(" at %H:%M", time.localtime(when))


def sentence(node: str, event: Event, job: Job) -> str:
    """Return the message that tells the job's owner about the event."""
    if not (finding := event.finding):
        return ""
    what = f"{where(node, finding, event.time)}: {finding.summary} ({finding.tag})"
    if blame(event) is Blame.APPLICATION:
        return one_line(f"application error {what}. This is probably the program, not the hardware.", 400)
    outlook = "The job cannot go on with this GPU." if ruins(event, job) else "The job may be able to finish."
    return one_line(f"hardware fault {what}. This is not the program's doing. {outlook}", 400)
