"""Read what a GPU job needs of the host: CPUs, memory, links, file systems, services, and the site's own checks."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from slurm_gpuhealth import files, process
from slurm_gpuhealth.config.settings import SiteCheck
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.readings import CommandReading, Filesystem, Link, Probe
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.sources.probe import ChildProbe

TOO_SLOW = CommandReading(None, "it did not end in time")


def online_cpus(sysfs: str) -> int | None:
    """Count the CPUs that are online, whichever of them this process may use."""
    ranges = re.findall(r"([0-9]+)(?:-([0-9]+))?", files.read_text(f"{sysfs}/devices/system/cpu/online") or "")
    return sum(int(last or first) - int(first) + 1 for first, last in ranges) or None


def total_memory(meminfo: str) -> int | None:
    found = re.search(r"^MemTotal: +([0-9]+) kB", files.read_text(meminfo) or "", re.MULTILINE)
    return int(found[1]) * 1024 if found else None


def read_links(sysfs: str, names: Sequence[str], lock_path: str | None, deadline: Deadline) -> list[Link]:
    if not names:
        return []
    answers = ChildProbe("the Ethernet links", "ethernet_probe", [sysfs, *names], lock_path, deadline).answers()
    found = {values["name"]: Link(**values) for values in answers.all("link")}
    return [found.get(name) or Link(name, answers.problem) for name in names]


def read_filesystems(
    paths: Sequence[str], lock_path: str | None, deadline: Deadline, *, described: bool = False
) -> list[Filesystem]:
    if not paths:
        return []
    answers = ChildProbe("the file systems", "filesystem_probe", paths, lock_path, deadline).answers()
    found = {values["path"]: Filesystem(**values) for values in answers.all("filesystem")}
    if not described:
        found = {path: one._replace(type="", source="", options="") for path, one in found.items()}
    hung = answers.probe is Probe.MISSED
    return [found.get(path) or Filesystem(path, hung=hung, problem=answers.problem) for path in paths]


def read_services(systemctl: str | None, names: Sequence[str], deadline: Deadline) -> CommandReading:
    """Run `systemctl is-active`, which prints one word for each service."""
    try:
        argv = [process.find_program("systemctl", systemctl), "is-active", "--", *names]
        code, out, err = process.run(argv, deadline)
    except ProgramError as error:
        return CommandReading(None, str(error))
    return CommandReading(code, "systemctl did not answer in time" if code is None else out or err)


def start_trusted(command: Sequence[str], env: Mapping[str, str], keep_fds: Sequence[int] = ()) -> process.Child:
    program = process.find_program(command[0], command[0] if os.path.isabs(command[0]) else None)
    if why := files.why_untrusted(os.stat(program)):
        raise ProgramError(f"will not run {program} as root: {why}")
    return process.Child([program, *command[1:]], env, keep_fds=keep_fds)


def run_trusted(
    command: Sequence[str], env: Mapping[str, str], seconds: float, keep_fds: Sequence[int] = ()
) -> str | None:
    """Run a command that root can trust, and return what went wrong, or None if it succeeded."""
    child = start_trusted(command, env, keep_fds)
    child.wait(Deadline.after(seconds))
    code, out, err = child.close()
    if code is None:
        return f"{command[0]} did not end in time"
    return one_line(f"{out} {err}", 200) or f"{command[0]} exited with {code}" if code else None


def run_site_checks(checks: Sequence[SiteCheck], node: str, deadline: Deadline) -> list[CommandReading]:
    """Run the site's checks in parallel. They get the hook's environment, with the job's variables, and a PATH."""
    env = {**process.clean_env(), **os.environ, "SLURMD_NODENAME": node}
    started: list[tuple[process.Child, Deadline] | ProgramError] = []
    for check in checks:
        try:
            started.append(
                (
                    start_trusted([word.replace("{node}", node) for word in check.command], env),
                    deadline.within(check.deadline),
                )
            )
        except ProgramError as error:
            started.append(error)
    readings = []
    for item in started:
        if isinstance(item, ProgramError):
            readings.append(CommandReading(None, str(item)))
            continue
        item[0].wait(item[1])
        code, out, err = item[0].close()
        readings.append(TOO_SLOW if code is None else CommandReading(code, out.strip() or err))
    return readings
