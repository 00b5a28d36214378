"""The verdict on one saved text."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth.checks import unread_lines
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain import dcgm, hangs
from slurm_gpuhealth.explain.decoding import blocks
from slurm_gpuhealth.explain.file_names import without_file_names
from slurm_gpuhealth.explain.hosts import Hosts, names
from slurm_gpuhealth.explain.job_output import JOB_OUTPUT
from slurm_gpuhealth.explain.limits import MAX_FINDINGS, Unreadable
from slurm_gpuhealth.explain.line_filter import feed_block
from slurm_gpuhealth.explain.process_names import without_process_names
from slurm_gpuhealth.explain.reader import Reader
from slurm_gpuhealth.model.findings import Finding, Status, unknown, worst
from slurm_gpuhealth.model.load import Measure

CHECK = "explain"
KERNEL_LOG, MIXED, UNRECOGNISED = "kernel-log", "mixed", "unrecognised"
_NOT_RECOGNISED = "not recognised: it has no kernel lines, no error of a job, and no output of a tool that gpuhc knows"
# dcgmi diag exits with one of these when its report has errors, even if those are only about the site's settings.
_REPORT_HAS_ERRORS = (205, 226)


class HostFinding(NamedTuple):
    host: str | None
    finding: Finding


class Explanation(NamedTuple):
    kind: str
    findings: tuple[HostFinding, ...]
    notes: tuple[str, ...] = ()
    speeds: tuple[tuple[str | None, Measure], ...] = ()  # each with its host, or set of hosts

    @property
    def status(self) -> Status:
        return worst(finding.status for _, finding in self.findings)


def _read(file: io.BufferedReader, hosts: Hosts, ras: hangs.RasReport) -> str:
    """Feed the file to the readers. Return why it could not be read to its end, or ""."""
    problem = ""
    try:
        for block in without_file_names(without_process_names(ras.passing(blocks(file)))):
            feed_block(block, hosts)
        for reader in hosts.readers.values():
            reader.finish()
    except Unreadable as error:
        problem = str(error)
        for reader in hosts.readers.values():
            with suppress(Unreadable):
                reader.finish()
    return problem


def _of_a_job(reader: Reader) -> list[Finding]:
    of_load_tools = list(reader.load.findings) if reader.load.kinds else None
    is_alone = not reader.kernel.recognised and not reader.tools.kinds
    return reader.tools.job.findings(is_alone=is_alone, of_load_tools=of_load_tools)


def _kinds(reader: Reader) -> set[str]:
    kinds = reader.dcgm.kinds | reader.load.kinds | reader.tools.kinds
    if not kinds and _of_a_job(reader):
        kinds = {JOB_OUTPUT}
    return kinds | ({KERNEL_LOG} if reader.kernel.recognised else set())


def _findings_of(reader: Reader, must_be_recognised: bool) -> list[HostFinding]:
    of_a_job = _of_a_job(reader)
    found = [
        HostFinding(host, finding)
        for host, finding in reader.kernel.findings()
        if finding.code != unread_lines.CODE or not any(finding.evidence in read.evidence for read in of_a_job)
    ]
    logged = {finding.key for _, finding in found}  # the kernel and Fabric Manager both log an SXid
    found += [HostFinding(host, f) for host, f in reader.tools.fabric_manager.findings() if f.key not in logged]
    of_tools = (*reader.dcgm.findings(), *reader.load.findings, *reader.tools.findings, *of_a_job)
    found += [HostFinding(None, finding) for finding in of_tools]
    problem = reader.problem
    exited = re.search(r"exit code ([0-9]{1,3})$", reader.ending)
    explained = any(f.status is not Status.OK or (exited and _explains(int(exited[1]), f)) for _, f in found)
    if not problem and reader.ending and not explained:
        problem = f"the command failed: {reader.ending}"
    if not problem and must_be_recognised and not _kinds(reader):
        problem = _NOT_RECOGNISED
    return [*found, HostFinding(None, unknown(CHECK, problem))] if problem else found


def _findings(hosts: Hosts) -> Iterator[HostFinding]:
    # In one host's log without stamps, what looked like another host may have been a process name.
    are_hosts = not hosts.readers[None].kernel.recognised
    for nodes, reader in hosts.readers.items():
        if nodes is None:
            yield from _findings_of(reader, must_be_recognised=False)
        elif found := _findings_of(reader, must_be_recognised=are_hosts):
            members = names(nodes)
            # A log host's syslog speaks of other hosts.
            own = len({host for host, _ in found} - {None}) <= 1
            for name in members:
                yield from (HostFinding(name if own else host or name, finding) for host, finding in found)


def _explains(exit_code: int, finding: Finding) -> bool:
    if finding.status in (Status.OK, Status.WARNING):
        return finding.check == "diag" and finding.code != "skipped" and exit_code in _REPORT_HAS_ERRORS
    return True


def _notes_on_a_hang(found: Iterable[HostFinding]) -> tuple[str, ...]:
    return (hangs.ONE_MOMENT,) if any(finding.status is Status.WARNING for _, finding in found) else ()


def explain_folder(folder: str) -> Explanation:
    found = tuple(map(HostFinding._make, hangs.of_dumps(folder)))
    return Explanation(hangs.FLIGHT_RECORDER, found, _notes_on_a_hang(found))


def explain_file(file: io.BufferedReader, config: Config, exit_code: int = 0) -> Explanation:
    """Judge a saved text. `exit_code` is that of the command that printed it."""
    hosts, ras = Hosts(config), hangs.RasReport()
    problem = _read(file, hosts, ras)
    found = dict.fromkeys(map(HostFinding._make, () if problem else ras.findings()))
    notes = _notes_on_a_hang(found)
    for item in _findings(hosts):
        if len(found) < MAX_FINDINGS * (2 if item.finding.status is Status.FAILURE else 1):
            found[item] = None
        else:
            problem = f"it has more findings than the limit of {MAX_FINDINGS}"
    kinds = {kind for reader in hosts.readers.values() for kind in _kinds(reader)}
    kinds |= {hangs.RAS_REPORT} if ras.recognised else set()
    kinds = kinds - {dcgm.ERROR} or kinds
    if not problem and not kinds and not found:
        problem = _NOT_RECOGNISED
    if not problem and exit_code and not any(_explains(exit_code, finding) for _, finding in found):
        problem = f"the command exited with {exit_code}, and nothing in its output says why"
    if problem:
        found[HostFinding(None, unknown(CHECK, problem))] = None
    kind = MIXED if len(kinds) > 1 else next(iter(kinds), UNRECOGNISED)
    speeds = tuple((nodes, measure) for nodes, reader in hosts.readers.items() for measure in reader.load.measures)
    return Explanation(kind, tuple(sorted(found, key=lambda item: -item.finding.status.rank)), notes, speeds)
