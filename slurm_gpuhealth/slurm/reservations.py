"""Read and change Slurm's reservations, and the jobs in them."""

from __future__ import annotations

import re
from collections.abc import Collection

from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.reservations import Placement, Reservation
from slurm_gpuhealth.slurm.client import FIELD, RECORD, Slurm, list_job, output_format

_JOB_FIELDS = (
    *("JobID", "JobArrayID", "State", "RestartCnt", "NodeList", "Reservation"),
    *("UserID", "Partition", "ReqNodes", "ExcNodes", "EligibleTime", "TimeLimit"),
)
_LISTING = ("--local", "-a", "-h", "-O", output_format(*_JOB_FIELDS))


def _names(text: str) -> frozenset[str]:
    return frozenset(NodeList(text).names() if text not in ("", "(null)") else ())


def _limit(text: str) -> float:
    """Read a time limit such as 2-12:00:00 or 30:00. Any word, such as UNLIMITED, means that there is none."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not found:
        return float("inf")
    return sum(int(part) * size for part, size in zip(found.groups("0"), (86400, 3600, 60, 1), strict=True))


def parse(text: str) -> dict[str, Reservation]:
    """Read `scontrol -o show reservation`. A name may hold spaces."""
    found = {}
    for name, start, end, rest in re.findall(r"^ReservationName=(.*?) StartTime=(\d+) EndTime=(\d+)(.*)", text, re.M):
        words = dict(re.findall(r" (\w+)=(\S*)", rest))
        nodes, flags = _names(words.get("Nodes", "")), words.get("Flags", "").split(",")
        found[name] = Reservation(name, nodes, int(start), int(end), frozenset(flags))
    return found


def parse_jobs(text: str) -> list[Placement]:
    """Read squeue's records of `_JOB_FIELDS`."""
    jobs = []
    for record in text.split(RECORD):
        fields = [field.strip().replace("(null)", "") for field in record.split(FIELD)]
        if len(fields) == len(_JOB_FIELDS):
            number, address, state, restarts, nodes, reservation, uid, partitions, *wishes, eligible, limit = fields
            job = Placement(int(number), number if "[" in address else address, state, int(restarts), _names(nodes))
            jobs.append(
                job._replace(
                    reservation=reservation,
                    uid=int(uid),
                    partitions=tuple(partitions.split(",")),
                    required=_names(wishes[0]),
                    excluded=_names(wishes[1]),
                    eligible=int(eligible) if eligible.isdecimal() else None,
                    time_limit=_limit(limit),
                )
            )
    return jobs


class Reservations:
    def __init__(self, slurm: Slurm) -> None:
        self._call = slurm.call

    def all(self) -> dict[str, Reservation]:
        return parse(self._call("scontrol", "-o", "show", "reservation"))

    def job(self, job_id: int) -> Placement | None:
        listed = list_job(self._call, job_id, *_LISTING, "-t", "all")
        return next((job for job in parse_jobs(listed) if job.id == job_id), None)

    def jobs_in(self, name: str) -> list[Placement]:
        return parse_jobs(self._call("squeue", *_LISTING, "-R", name))

    def create(self, name: str, nodes: Collection[str], uid: int, idle_minutes: int) -> bool:
        """Reserve the nodes for a user, whatever runs on them. Return False if the name is taken.

        Slurm kills a job whose reservation ends, so this one has no end. Slurm deletes it once no job has been in it
        for `idle_minutes`.
        """
        terms = [f"ReservationName={name}", f"Nodes={','.join(sorted(nodes))}", f"Users={uid}", "StartTime=now"]
        flags = f"Flags=IGNORE_JOBS,OVERLAP,NO_HOLD_JOBS_AFTER_END,PURGE_COMP={idle_minutes}"
        try:
            self._call("scontrol", "create", "reservation", *terms, "Duration=infinite", flags)
        except SlurmError as error:
            if "Duplicate" not in str(error):
                raise
            return False
        return True

    def set_nodes(self, name: str, nodes: Collection[str]) -> None:
        self._call("scontrol", "update", f"ReservationName={name}", f"Nodes={','.join(sorted(nodes))}")

    def move(self, job: Placement, name: str) -> None:
        """Put a pending or running job in that reservation, or with "" in none."""
        self._call("scontrol", "update", f"JobId={job.address}", f"Reservation={name}")

    def start_soon(self, job: Placement, name: str | None = None) -> None:
        """End the two minutes that a requeued job waits, and in the same call put it in the reservation `name`."""
        within = [f"Reservation={name}"] if name else []
        self._call("scontrol", "update", f"JobId={job.address}", *within, "StartTime=now+2")

    def delete(self, name: str) -> None:
        self._call("scontrol", "delete", f"ReservationName={name}")
