"""Look up, notify, signal and requeue Slurm jobs."""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.slurm.client import FIELD, RECORD, Slurm, gpus_in, list_job, output_format, parse_records

_FIELDS = ("JobID", "JobArrayID", "State", "BatchFlag", "Requeue", "RestartCnt", "NodeList", "admin_comment")


class JobState(NamedTuple):
    id: int
    address: str  # such as 100_7, since the id of one task of an array can also mean them all
    state: str
    is_batch: bool
    may_requeue: bool
    restarts: int
    nodes: str
    admin_comment: str


class Jobs:
    def __init__(self, slurm: Slurm) -> None:
        self._call, self._read = slurm.call, slurm.read

    def find(self, name: str) -> JobState | None:
        """Look up a job by its id or its address, or return None. Slurm forgets a job minutes after it ends."""
        return self._read(("job", name), lambda found: JobState(*found) if found else None, lambda: self._list(name))

    def _list(self, name: str) -> JobState | None:
        listed = list_job(self._call, name, "--local", "-a", "-h", "-t", "all", "-O", output_format(*_FIELDS))
        for fields in parse_records(listed, len(_FIELDS)):
            if name in fields[:2]:
                number, address, state, batch, requeue, restarts, nodes, comment = fields
                address = number if "[" in address else address  # an array's waiting tasks, a list that is cut short
                flags = (batch != "0", requeue != "0", int(restarts))
                return JobState(int(number), address, state, *flags, nodes, "" if comment == "(null)" else comment)
        return None

    def _first_line(self, job_id: int, states: str, form: str) -> str:
        return list_job(self._call, job_id, "-a", "-h", "-t", states, "-o", form).partition("\n")[0]

    def name(self, job_id: int) -> str | None:
        return self._first_line(job_id, "all", "%j") or None

    def end_time(self, job_id: int) -> int | None:
        """Return when the job was cancelled or failed, if it was and Slurm still knows it."""
        ended = self._first_line(job_id, "CANCELLED,FAILED", "%e")
        return int(ended) if ended.isdecimal() else None

    def comment(self, job_id: int) -> str:
        """Return the comment that the job's owner gave it. The id of an array's last task lists the other tasks too."""
        columns = output_format("JobID", "Comment")
        listed = self._call("squeue", "--local", "-a", "-h", "-t", "all", "-j", str(job_id), "-O", columns)
        records = (record.partition(FIELD) for record in listed.split(RECORD))
        return next((comment for number, _, comment in records if number.strip() == str(job_id)), "")

    def gpu_counts(self, job_id: int) -> dict[str, int]:
        """Return how many GPUs the job has on each of its nodes."""
        shown = self._call("scontrol", "--local", "-d", "show", "job", str(job_id))
        counts: dict[str, int] = {}
        for nodes, gres in re.findall(r"^ +Nodes=([\w.,\[\]-]+) CPU_IDs=.* GRES=(.*)", shown, re.MULTILINE):
            counts = dict.fromkeys(NodeList(nodes).names(), gpus_in(gres)) | counts
        return counts

    def is_expedited(self, job_id: int) -> bool:
        """Whether the job has `--requeue=expedite`, which Slurm has from 25.11."""
        return bool(
            re.search(
                r"(?:^| )ExpeditedRequeue=Yes\b", self._call("scontrol", "show", "job", str(job_id)), re.MULTILINE
            )
        )

    def notify(self, job: JobState, text: str) -> None:
        """An allocation with no batch script and no salloc or srun, as from `salloc --no-shell`, takes no notice."""
        try:
            self._call("scontrol", "notify", str(job.id), text)
        except SlurmError as error:
            if "presently disabled" not in str(error):
                raise

    def update(self, job: JobState, setting: str) -> None:
        self._call("scontrol", "update", f"JobId={job.address}", setting)

    def signal(self, job: JobState, name: str) -> None:
        """Signal a batch job's shell, which decides whether to pass it on, or else the job's steps."""
        self._call("scancel", f"--signal={name}", *(["--batch"] if job.is_batch else []), job.address)

    def cancel(self, job: JobState) -> None:
        self._call("scancel", job.address)

    def requeue(self, job: JobState) -> None:
        self._call("scontrol", "requeue", job.address.partition("+")[0])  # a heterogeneous job goes whole
