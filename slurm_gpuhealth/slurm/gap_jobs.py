"""Submit, look up and cancel the job that tests one node in a scheduling gap."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from slurm_gpuhealth.config.settings import Sweep
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.policy.gaps import Minutes, Seen
from slurm_gpuhealth.slurm.client import Slurm, list_job

_PREFIX = "gpuhc-test-"
_LOWEST_PRIORITY = "--nice=2147483645"
_STATES = {"PENDING": Seen.PENDING, "COMPLETING": Seen.COMPLETING}
_STATES |= dict.fromkeys(("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED"), Seen.RUNNING)


class Shown(NamedTuple):
    seen: Seen
    granted: int = 0  # its time limit in seconds, once it runs


class GapJobs:
    """Any user can give a job our name, so each command also asks for our user."""

    def __init__(self, slurm: Slurm, node: str) -> None:
        self._call, self._node = slurm.call, node
        self._name, self._uid = _PREFIX + node, str(os.geteuid())

    def submit_held(self, settings: Sweep, gpus: int, minutes: Minutes, command: Sequence[str]) -> int:
        whole_node = [f"--nodelist={self._node}", "--nodes=1", "--exclusive", "--mem=0", f"--gres=gpu:{gpus}"]
        times = [f"--time-min={minutes.least}", f"--time={minutes.most}"]
        times += [f"--deadline=now+{minutes.deadline}minutes"] if minutes.deadline else []
        options = [f"--job-name={self._name}", f"--partition={settings.partition}", _LOWEST_PRIORITY, "--no-requeue"]
        options += ["--hold", "--parsable", "--chdir=/", "--output=/dev/null", f"--wrap=exec {shlex.join(command)}"]
        said = self._call("sbatch", *settings.sbatch_options, *whole_node, *times, *options)
        if not (found := re.search(r"^([0-9]+)(;.*)?$", said, re.MULTILINE)):
            raise SlurmError("sbatch printed no job id")
        return int(found[1])

    def release(self, job_id: int) -> None:
        self._call("scontrol", "release", str(job_id))

    def show(self, job_id: int) -> Shown:
        listed = list_job(self._call, job_id, "--local", "-ah", "-t", "all", "-o", "%U %T %Q %S %e %j")
        fields = listed.split(maxsplit=5)
        # A controller that has lost its state gives the id to another job.
        if len(fields) < 6 or (fields[0], fields[5].strip()) != (self._uid, self._name):
            return Shown(Seen.GONE)
        _, state, priority, start, end, _ = fields
        seen = Seen.HELD if (state, priority) == ("PENDING", "0") else _STATES.get(state, Seen.GONE)
        return Shown(seen, int(end) - int(start) if start.isdecimal() and end.isdecimal() else 0)

    def cancel_all(self) -> None:
        """Cancel by name, which also finds a job whose id was never stored or was lost with the store."""
        self._call("scancel", f"--user={self._uid}", f"--name={self._name}")


def cancel_on_all_nodes(slurm: Slurm) -> None:
    listed = slurm.call("squeue", "--local", "-ah", f"--user={os.geteuid()}", "-o", "%A %j")
    if ids := re.findall(rf"^([0-9]+) {_PREFIX}", listed, re.MULTILINE):
        slurm.call("scancel", *ids)


def partitions(slurm: Slurm) -> dict[str, dict[str, str]]:
    """Return the settings of each partition."""
    lines = slurm.call("scontrol", "--local", "-a", "-o", "show", "partition").splitlines()
    found = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines)
    return {settings["PartitionName"]: settings for settings in found if "PartitionName" in settings}
