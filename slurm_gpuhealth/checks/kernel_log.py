"""Fold kernel records into findings. One fault logs many lines, on many GPUs, and is one finding."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator

from slurm_gpuhealth.checks import driver_traces, hardware_lines, pcie_errors, sxid, unread_lines, xid
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.readings import KernelRecord
from slurm_gpuhealth.model.value import NamedTuple

# Any message that gives a finding holds one of these.
KEYWORDS = tuple(dict.fromkeys((*hardware_lines.KEYWORDS, *driver_traces.KEYWORDS, *unread_lines.KEYWORDS)))
# A line that was this old when first seen may have been dealt with before gpuhc was installed.
STALE_AFTER = 86400
MAX_FINDINGS = 2000
_MANY_CORRECTED = 100
# How close in time, and in the log, an effect lies to its cause.
_NEAR_SECONDS, _NEAR_RECORDS = 120, 5000
# These messages begin with a process name, and later give the name of a file or a cgroup. A user chooses both.
_OF_A_PROCESS = (
    r"(?s).{0,15}(?:\[\d+\](?:: segfault at |: unhandled | bad frame in )|: page allocation |: vmalloc error)"
)


def _xids(*codes: int) -> frozenset[str]:
    return frozenset(f"xid{code}" for code in codes)


_LINK_LOSS = _xids(45, 74, *range(144, 151), 154, 155) | {"sxid20034", "sxid19084", "sxid22012", "uvm", "gone"}
_WITH_THE_BUS = _xids(119, 120) | {"offbus", "aer", "gsp", "rminit"}
# Causes, likeliest first. Each has the errors that it explains on its own GPU, and those anywhere in the node.
_CAUSES: dict[str, tuple[frozenset[str], frozenset[str]]] = {
    "xid79": (_WITH_THE_BUS, _LINK_LOSS),
    "offbus": (_WITH_THE_BUS, _LINK_LOSS),
    "xid64": (_xids(45, 48, 63, 94, 95, 171, 172), _xids(154)),
    "xid48": (_xids(45, 63, 94, 95, 171, 172), _xids(154)),
    "xid95": (_xids(45, 63, 94), _xids(154)),
    "xid119": (_xids(45, 120) | {"gsp"}, _xids(154)),
    "xid120": (_xids(45) | {"gsp"}, _xids(154)),
    "xid149": (_xids(45, 154), _xids(45, 145, 154)),  # its peers' traffic over the link fails
    "xid154": (frozenset(), _xids(154) | {"uvm"}),  # a call for a reboot is logged for every GPU
}


class _Burst(NamedTuple):
    finding: Finding
    first: KernelRecord
    last: KernelRecord
    lines: int


def _near(one: KernelRecord, other: KernelRecord) -> bool:
    return abs(one.age - other.age) <= _NEAR_SECONDS and abs(one.seq - other.seq) <= _NEAR_RECORDS


def _explains(cause: _Burst, effect: _Burst) -> bool:
    here, anywhere = _CAUSES[cause.finding.tag]
    same_gpu = cause.finding.gpu == effect.finding.gpu
    if effect.finding.tag == "xid154" and not same_gpu and effect.finding.remedy is Remedy.RESET:
        return cause.finding.tag in ("xid79", "offbus") and _near(cause.first, effect.last)
    related = effect.finding.tag in anywhere or (same_gpu and effect.finding.tag in here)
    return related and all(_near(cause.first, end) or _near(cause.last, end) for end in (effect.first, effect.last))


def _adds_nothing(burst: _Burst, others: Iterable[_Burst]) -> bool:
    """Whether the burst only accompanies a failure that says more: one that names the GPU, or that matched a rule."""
    finding = burst.finding
    is_vague = finding.tag == "bind" and not finding.gpu
    if not is_vague and finding.tag not in (unread_lines.CODE, pcie_errors.ON_A_PORT):
        return False
    failures = [other for other in others if other.finding.status is Status.FAILURE and other is not burst]
    if finding.tag == unread_lines.CODE:
        return any(_near(burst.first, other.first) and _near(burst.last, other.last) for other in failures)
    if is_vague:
        return any(other.finding.tag in ("bind", "offbus") for other in failures)
    return any(other.finding.tag == "aer" and other.finding.evidence == finding.evidence for other in failures)


def _graver(one: Finding, other: Finding) -> Finding:
    return other if other.remedy is not one.remedy and other.remedy.rank > one.remedy.rank else one


class Scanner:
    """Collects findings from one machine's kernel records, fed in order. Its memory use is bounded."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._bursts: dict[str, _Burst] = {}
        self._uuids: dict[str | None, str | None] = {}
        self._overflowed = False
        self._keys: dict[Hashable, str] = {}  # the key of each burst, by `xid.likeness` of its lines
        self._latest: dict[str, KernelRecord] = {}
        self._traces = driver_traces.Traces()
        self.lines = 0  # how many lines gave a finding

    @property
    def failures(self) -> set[str]:
        return {key for key, burst in self._bursts.items() if burst.finding.status is Status.FAILURE}

    @property
    def size(self) -> int:
        """The number of distinct findings and GPU UUIDs that the scanner holds."""
        return len(self._bursts) + len(self._uuids)

    def last_line_of(self, finding: Finding) -> int:
        """Return the sequence number of the finding's own last line. `finding.seq` may belong to an absorbed effect."""
        burst = self._bursts.get(finding.key)
        return self._latest.get(finding.key, burst.last).seq if burst else finding.seq or 0

    def feed(self, record: KernelRecord) -> None:
        message = record.message
        likeness = xid.likeness(message) if message.startswith("NVRM: Xid (") else None
        if key := self._keys.get(likeness):  # most lines of a storm repeat an earlier one
            self._latest[key] = record
            self.lines += 1
            return
        if re.match(_OF_A_PROCESS, message):
            return
        finding = (
            xid.judge(message, self._config.xid)
            or sxid.judge(message, self._config.sxid)
            or hardware_lines.judge(message)
            or self._traces.feed(record)
            or unread_lines.judge(message)
        )
        if finding is None:
            if (gpu := hardware_lines.identity(message)) and len(self._uuids) < MAX_FINDINGS:
                self._uuids[gpu.pci] = gpu.uuid
            return
        if finding.code == "xid154" and xid.asks_for_no_recovery(message):
            self._bursts.pop(finding._replace(status=Status.FAILURE).key, None)  # the driver has withdrawn its request
        if finding.code == "aer" and finding.gpu and finding.remedy is Remedy.RETEST:
            finding = self._after_port_error(finding.gpu, record) or finding
        if finding.code == pcie_errors.ON_A_PORT:
            finding = pcie_errors.at_its_source(finding)
        key = finding.key
        self.lines += 1
        self._latest.pop(key, None)
        if burst := self._bursts.get(key):
            self._bursts[key] = _Burst(_graver(burst.finding, finding), burst.first, record, burst.lines + 1)
        elif len(self._bursts) < MAX_FINDINGS * (2 if finding.status is Status.FAILURE else 1):
            self._bursts[key] = _Burst(finding, record, record, 1)
        else:
            self._overflowed = True
        if likeness and key in self._bursts and len(self._keys) < MAX_FINDINGS:
            self._keys[likeness] = key

    def _after_port_error(self, gpu: Gpu, record: KernelRecord) -> Finding | None:
        """Return a recent fatal error of a PCIe port as this GPU's failure, if there was one.

        The kernel asks each device under the port to recover from the error, and so names the GPUs there.
        """
        errors = [b for b in self._bursts.values() if b.finding.tag == pcie_errors.ON_A_PORT and _near(b.last, record)]
        return pcie_errors.laid_to(gpu, errors[-1].finding) if errors else None

    def findings(self) -> list[Finding]:
        """Return one finding for each fault, in the order in which the faults began."""
        bursts = {key: burst._replace(last=self._latest.get(key, burst.last)) for key, burst in self._bursts.items()}
        bursts = {key: burst._replace(finding=self._finished(burst)) for key, burst in bursts.items()}
        for tag in _CAUSES:
            for key in [k for k, b in bursts.items() if b.finding.tag == tag and b.finding.status is Status.FAILURE]:
                effects = [k for k, b in bursts.items() if k != key and key in bursts and _explains(bursts[key], b)]
                for effect in effects:
                    bursts[key] = bursts[key]._replace(
                        finding=_absorbed(bursts[key].finding, bursts.pop(effect).finding)
                    )
        found = _without_echoes([b.finding for b in bursts.values() if not _adds_nothing(b, bursts.values())])
        overflow = (
            [
                unknown(
                    "kernel_log", f"the log has more than {MAX_FINDINGS} different errors, and the rest are not listed"
                )
            ]
            if self._overflowed
            else []
        )
        return found + overflow

    def _finished(self, burst: _Burst) -> Finding:
        finding = burst.finding._replace(seq=burst.last.seq)
        if burst.last.age > STALE_AFTER:
            finding = finding._replace(basis=Basis.CIRCUMSTANTIAL)
        if finding.gpu and finding.gpu.pci in self._uuids:
            finding = finding._replace(gpu=finding.gpu._replace(uuid=self._uuids[finding.gpu.pci]))
        if finding.code == "aer" and finding.status is Status.OK and burst.lines >= _MANY_CORRECTED:
            finding = finding._replace(status=Status.WARNING, summary=f"{burst.lines} {finding.summary}")
        return finding


def _absorbed(cause: Finding, effect: Finding) -> Finding:
    return cause._replace(
        remedy=_graver(cause, effect).remedy,
        seq=max(cause.seq or 0, effect.seq or 0),
        related=(*cause.related, effect.location, *effect.related),
    )


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """Keep only the most severe finding for each location.

    The extra lines that come with an error repeat its code, but get a milder verdict.
    """
    gravest = {finding.location: finding for finding in sorted(findings, key=lambda finding: finding.status.rank)}
    return [finding for finding in findings if gravest[finding.location] is finding]


def scan(records: Iterable[KernelRecord], config: Config) -> list[Finding]:
    scanner = Scanner(config)
    for record in records:
        scanner.feed(record)
    return scanner.findings()


def completeness(problem: str, lost: int, seq: int) -> Iterator[Finding]:
    if problem:
        yield unknown("kernel_log", problem)
    if lost:
        yield Finding(
            "kernel_log", Status.WARNING, f"{lost} kernel records were overwritten before gpuhc read them", seq=seq
        )
