"""Checks on the host, and the verdicts of a site's own checks. All their failures are circumstantial."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from slurm_gpuhealth.config.settings import Host, Mount, SiteCheck
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.nodes import Definition
from slurm_gpuhealth.model.readings import CommandReading, Filesystem, Link
from slurm_gpuhealth.model.text import one_line

SITE = "site"
# The kernel keeps a little more or less memory for itself from one version to the next. A DIMM is 3% or more.
_MEMORY_SLACK = 0.01
_NOT_DEFINED = "the node could not get its CPUs and RealMemory from Slurm; check that slurmctld is up"


def _failure(check: str, part: str, summary: str) -> Finding:
    return Finding(check, Status.FAILURE, summary, None, Remedy.RETEST, Basis.CIRCUMSTANTIAL, part=part)


def cpus(online: int | None, wanted: int | str, definition: Definition | None) -> Iterator[Finding]:
    least = wanted if isinstance(wanted, int) else definition.cpus if definition else 0
    if online is None or not least:
        yield unknown("cpus", _NOT_DEFINED if online else "sysfs does not list the online CPUs")
    elif online < least:
        by = "Slurm defines" if wanted == "slurm" else "host.min_cpus is"
        yield _failure("cpus", "", f"only {online} online, and {by} {least}")


def ram(total: int | None, wanted: int | str, definition: Definition | None) -> Iterator[Finding]:
    if total is None:
        yield unknown("ram", "paths.meminfo has no MemTotal")
    elif isinstance(wanted, int):
        if total < wanted:
            yield _failure("ram", "", f"only {total // 10**6} MB, and host.min_memory is {wanted // 10**6} MB")
    elif not definition or not definition.memory:
        yield unknown("ram", _NOT_DEFINED)
    elif total >> 20 < definition.memory * (1 - _MEMORY_SLACK):
        yield _failure("ram", "", f"only {total >> 20} MiB, and Slurm defines RealMemory={definition.memory}")


def ethernet(link: Link, least_rate: float) -> Iterator[Finding]:
    if link.problem:
        yield unknown("ethernet", link.problem)._replace(part=link.name)
    elif not link.state:
        yield _failure("ethernet", link.name, "is missing")
    elif link.state not in ("up", "unknown"):  # a driver that does not track its link says "unknown" while it is up
        yield _failure("ethernet", link.name, f"is {one_line(link.state, 30)}")
    elif link.rate and link.rate < least_rate:
        yield _failure("ethernet", link.name, f"runs at {link.rate:g} Gb/s, not {least_rate:g}")


def _fits(text: str, patterns: Sequence[str]) -> bool:
    # Only * and ? are wildcards. An IPv6 address in a source has brackets.
    return not patterns or any(fnmatchcase(text, pattern.replace("[", "[[]")) for pattern in patterns)


def _mismatch(found: Filesystem, wanted: Mount) -> str:
    if not _fits(found.type, wanted.type):
        return f"has type {found.type}, not {' or '.join(wanted.type)}"
    if not _fits(found.source, wanted.source):
        return f"is mounted from {found.source}, not {' or '.join(wanted.source)}"
    for option in ",".join(wanted.options).split(","):
        if option and not any(_fits(present, [option]) for present in found.options.split(",")):
            return f"is mounted without {option}"
    return ""


def filesystem(found: Filesystem, host: Host, mounts: Sequence[Mount] = ()) -> Iterator[Finding]:
    wanted = next((mount for mount in mounts if mount.path == found.path), None)
    check = "mount" if wanted or found.path in host.mounts else "disk"
    if found.hung:
        yield _failure(check, found.path, "does not answer")
    elif found.problem:
        yield unknown(check, found.problem)._replace(part=found.path)
    elif found.error:
        yield _failure(check, found.path, f"cannot be reached: {found.error}")
    elif check == "mount" and not found.mounted:
        yield _failure(check, found.path, "is not mounted")
    elif wanted and (mismatch := _mismatch(found, wanted)):
        yield _failure(check, found.path, one_line(mismatch, 160))
    elif found.path in host.writable and found.read_only:
        yield _failure("disk", found.path, "is read-only")
    elif found.path in host.writable and (
        found.out_of_inodes or (found.free is not None and found.free < host.min_free)
    ):
        # Any user could fill it, and so drain one node after another.
        full = _failure("disk", found.path, "has no inodes left" if found.out_of_inodes else "is full")
        yield full if host.drain_when_full else full._replace(status=Status.WARNING, remedy=Remedy.NONE)


def services(reading: CommandReading, names: Sequence[str]) -> Iterator[Finding]:
    states = reading.output.splitlines()
    if reading.code is None or len(states) != len(names) or any(" " in state for state in states):
        yield unknown("service", one_line(reading.output) or "systemctl printed nothing")
        return
    for name, state in zip(names, states, strict=True):
        if state in ("activating", "reloading", "refreshing"):
            yield Finding("service", Status.WARNING, f"is {state}", part=name)
        elif state != "active":
            yield _failure("service", name, f"is {one_line(state, 30)}")


def site_check(check: SiteCheck, reading: CommandReading, gpus: Sequence[Gpu] = ()) -> Iterator[Finding]:
    """Judge one run of a site's check. `gpus` are those that its JSON may name."""
    blank = Finding(
        SITE, Status.UNKNOWN, "", None, Remedy.NONE, Basis.CIRCUMSTANTIAL, check.name, reading.output[:1000]
    )
    if reading.code is None or reading.code < 0 or reading.code in (126, 127):
        status = Status.UNKNOWN  # it did not run, or was killed
    elif check.output == "json":
        from slurm_gpuhealth.checks import site_json  # late, since a Prolog may run site checks

        yield from site_json.findings(reading.output, reading.code, blank, gpus)
        return
    elif reading.code == 0:
        return
    elif check.exit_codes == "plain":
        status = Status.FAILURE
    else:
        status = {1: Status.WARNING, 2: Status.FAILURE}.get(reading.code, Status.UNKNOWN)
    # What follows a bar is a Nagios plugin's performance data.
    said = reading.output.strip().partition("\n")[0]
    summary = one_line(said.partition("|")[0] if check.exit_codes == "nagios" else said, 160) or f"exit {reading.code}"
    remedy = Remedy.RETEST if status is Status.FAILURE else Remedy.NONE
    yield blank._replace(status=status, summary=summary, remedy=remedy)
