"""The passive checks: read the kernel log, NVML and the network ports, and judge them."""

from __future__ import annotations

import time
from collections.abc import Sequence

from slurm_gpuhealth.checks import by_setting, infiniband, kernel_log, nvml, pcie_errors
from slurm_gpuhealth.checks.registry import CheckContext
from slurm_gpuhealth.model.baselines import Baselines
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Remedy, Status, having, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.readings import Cursor, GpuReading, NvmlReading, Port, Probe
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.node.health import baselines, nvml_timing
from slurm_gpuhealth.node.health.probes import Probes
from slurm_gpuhealth.node.runtime import marks, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import confirmation
from slurm_gpuhealth.policy.warnings import promoted
from slurm_gpuhealth.sources import host
from slurm_gpuhealth.sources.kmsg import KernelLog

# After a fatal XID, NVML may stall. It then gets only this long, since it is needed only to identify the GPU.
_WAIT_AFTER_FAULT = 2
# A Prolog or an Epilog does not open the store to learn from a reading that took less than this.
_FAST = 2


class Observation(NamedTuple):
    findings: Sequence[Finding]
    cursor: Cursor | None = None  # how far the kernel log was read
    gpus: Sequence[GpuReading] = ()
    scope: str | None = None  # names the set of checks, if the findings are that set's complete result
    ports: Sequence[Port] = ()
    driver: str | None = None
    nvml_cut_short: bool = False  # NVML did not answer, but was not given long enough to be called hung

    def plus(self, findings: Sequence[Finding]) -> Observation:
        return self._replace(findings=[*self.findings, *findings])

    def without_circumstantial(self) -> Observation:
        """Return a copy without the circumstantial failures.

        If one came from the kernel log, the cursor is dropped too, so that a later reading finds it again.
        """
        doubts = list(filter(confirmation.needs_second_reading, self.findings))
        cursor = None if any(doubt.seq is not None for doubt in doubts) else self.cursor
        return self._replace(findings=[finding for finding in self.findings if finding not in doubts], cursor=cursor)


def known_gpus(node: Node) -> tuple[Gpu, ...]:
    return node.store.inventory() or host.gpus_on_bus(node.config.paths.sysfs)


def has_no_gpus(node: Node, state: NodeState) -> bool:
    """Whether neither Slurm nor the config gives the node a GPU, and it has never shown one.

    Slurm's GPU count is ignored if only a wrong `expect.gpus` drained the node, since it was in service without GPUs.
    """
    expected, incident = node.config.expect.gpus, node.store.incident()
    by_mistake = incident and {fault.setting for fault in incident.faults} == {"expect.gpus"} and not known_gpus(node)
    return bool(by_mistake or not state.gpus) and (expected == 0 or not (expected or known_gpus(node)))


def cursor_name(node: Node) -> str:
    return "dry_cursor" if node.config.dry_run and not node.read_only else "cursor"


def _read_log(node: Node, deadline: Deadline) -> Observation:
    log = KernelLog(node.config.paths.kmsg, node.cursor(cursor_name(node)).seq, deadline)
    findings = promoted(with_devices_placed(node, kernel_log.scan(log, node.config)), node.config.warnings.drain)
    findings += kernel_log.completeness(log.problem, log.lost, log.seq)
    if not node.boot_id:
        findings.append(unknown("boot_id", f"cannot read {node.config.paths.boot_id}, so reboots go unnoticed"))
    return Observation(findings, Cursor(node.boot_id, log.seq))


def _unless_of_a_display(node: Node, finding: Finding) -> Finding:
    """Turn a display card's failure into a warning. One that its driver does not support fails at every boot."""
    if finding.status is not Status.FAILURE or finding.tag not in ("bind", "amdgpu"):
        return finding
    pci, gpus = finding.gpu.pci if finding.gpu else finding.part, [gpu.pci for gpu in known_gpus(node)]
    # Workstation cards that jobs do use are of the same PCI class.
    if pci and gpus and pci not in gpus and host.is_display_card(node.config.paths.sysfs, pci):
        return confirmation.downgrade(finding, "a display card")._replace(gpu=None, part=pci, remedy=Remedy.NONE)
    return finding


def with_devices_placed(node: Node, findings: Sequence[Finding]) -> list[Finding]:
    """Judge the kernel's findings again, with what sysfs says of the devices that they name."""

    def beneath(port: str) -> list[Gpu]:
        return [gpu for gpu in known_gpus(node) if gpu.pci and host.is_beneath(node.config.paths.sysfs, gpu.pci, port)]

    return [_unless_of_a_display(node, finding) for finding in pcie_errors.placed(findings, beneath)]


def put_off(node: Node) -> list[Finding]:
    """Return the failures of this boot that last until a reboot, and were logged when they could not drain yet."""
    boot_id, stored = node.recall(memos.PUT_OFF)
    return [Finding.from_json(one) for one in stored] if boot_id == node.boot_id else []


def named(findings: Sequence[Finding], gpus: Sequence[Gpu]) -> list[Finding]:
    """Fill in the identity of each finding's GPU. The kernel log gives only its PCI address."""
    by_pci = {gpu.pci: gpu for gpu in gpus}
    return [f._replace(gpu=by_pci.get(f.gpu.pci, f.gpu)) if f.gpu else f for f in findings]


def without_repeats(findings: Sequence[Finding]) -> list[Finding]:
    """Keep only the first finding of each key."""
    return list({finding.key: finding for finding in reversed(findings)}.values())[::-1]


def observe_log(node: Node, deadline: Deadline) -> Observation:
    seen = _read_log(node, deadline)
    return seen._replace(findings=named(seen.findings, known_gpus(node))) if seen.findings else seen


def uncounted(findings: Sequence[Finding], known: Sequence[Gpu]) -> list[Finding]:
    """Adjust NVML's findings for a job that hides some of the GPUs: the GPU count becomes unknown."""
    hidden = unknown("gpu_count", "GPUs cannot be counted from inside a job")
    return [hidden if finding.check == "gpu_count" else finding for finding in named(findings, known)]


def _missed_before(node: Node, began: float) -> bool:
    """Whether NVML had missed a deadline before this reading began. Hooks that overlap count one stall only once."""
    missed = node.marks.get(marks.NVML_MISSED)
    return missed is not None and float(missed) < began


def _judge_nvml(node: Node, reading: NvmlReading, known: Sequence[Gpu], past: Baselines, hung: bool) -> list[Finding]:
    """Judge the reading, and remember what the next one will be judged against."""
    expected = node.config.expect.gpus or len(known)
    if reading.gpus and reading.probe is not Probe.MISSED:
        slow = any(gpu.persistence is False for gpu in reading.gpus)
        node.marks.set(marks.SLOW_DRIVER) if slow else node.marks.clear(marks.SLOW_DRIVER)
    findings = by_setting.judged(
        lambda expect: nvml.judge(reading, CheckContext(expect, past, reading.gpus), known, hung), node.config.expect
    )
    if reading.probe is Probe.DONE:
        node.marks.clear(marks.NVML_MISSED)
    elif reading.probe is Probe.MISSED and node.marks.get(marks.NVML_MISSED) is None:
        node.marks.set(marks.NVML_MISSED, str(time.monotonic()))
    gpus = tuple(gpu.gpu for gpu in reading.gpus)
    if gpus != tuple(known) and host.inside_a_job():
        return uncounted(findings, known)
    whole = reading.probe is Probe.DONE and len(gpus) >= max(expected, 1) and not node.read_only
    if whole and gpus != tuple(known) and not any("handle" in g.errors or "uuid" in g.errors for g in reading.gpus):
        from slurm_gpuhealth.node.health import inventory  # only when the GPUs have changed

        inventory.update(node, gpus)
    return findings


class _Reading:
    """One reading of the GPUs and the network ports, and the findings from it."""

    def __init__(self, node: Node, probes: Probes, finds_hangs: bool) -> None:
        self._node, self._nvml, self._ports, self._finds_hangs = node, probes.nvml, probes.ports, finds_hangs
        self.nvml_seconds: float | None = None  # how long NVML took; None unless it read the GPUs

    def _waited_long_enough(self, reading: NvmlReading, began: float) -> bool:
        waited = max(reading.seconds, time.monotonic() - began)
        return self._finds_hangs and waited >= nvml_timing.hang_limit(self._node)

    def judged(self, known: Sequence[Gpu], past: Baselines, began: float, hurry: Deadline | None = None) -> Observation:
        findings: list[Finding] = []
        seen = Observation(findings)
        if self._nvml:
            reading = nvml.identified(self._nvml.result(hurry), known)
            missed = reading.probe is Probe.MISSED
            cut_short = missed and not self._waited_long_enough(reading, began)
            hung = missed and not cut_short and _missed_before(self._node, began)
            findings += _judge_nvml(self._node, reading, known, past, hung)
            self.nvml_seconds = reading.seconds if reading.probe is Probe.DONE and reading.gpus else None
            seen = seen._replace(gpus=reading.gpus, driver=reading.driver, nvml_cut_short=cut_short)
        if self._ports:
            ports = self._ports.result(hurry)
            findings += by_setting.judged(
                lambda expect: infiniband.judge(ports, expect, past), self._node.config.expect
            )
            seen = seen._replace(ports=ports.ports)
        return seen._replace(findings=promoted(findings, self._node.config.warnings.drain))


def observe(
    node: Node,
    deadline: Deadline,
    *extras: str,
    booting: bool = False,
    log_is_read: bool = False,
    finds_hangs: bool = True,
    probes: Probes | None = None,
) -> Observation:
    """Run the passive checks. The first reading gets two thirds of the time, and a second, if needed, the rest.

    `extras` are those of NvmlProbe. Without `finds_hangs`, a silent NVML is unknown however long it stays silent.
    `probes` are those of the first reading, if the caller has started them already.
    """
    first = deadline.within(deadline.remaining * 2 / 3)
    probes = probes or Probes(node, first, extras)
    reading, began, deep = _Reading(node, probes, finds_hangs), probes.began, "deep" in extras
    log = Observation(()) if log_is_read else _read_log(node, first)
    known, past = known_gpus(node), baselines.load(node, counters=deep)
    hurry = Deadline.after(_WAIT_AFTER_FAULT) if having(Status.FAILURE, log.findings) else None
    seen = reading.judged(known, past, began, hurry)
    healthy = all(finding.status in (Status.OK, Status.WARNING) for finding in (*log.findings, *seen.findings))
    if healthy and reading.nvml_seconds and not node.read_only and (deep or reading.nvml_seconds > _FAST):
        nvml_timing.learn(node, reading.nvml_seconds)
    if not node.read_only and not booting:
        if healthy and not node.flagged and not host.inside_a_job():
            baselines.learn(node, past, seen.gpus, seen.ports)
        if deep:
            baselines.keep_counters(node, past, seen.gpus, seen.ports)
    findings = list(seen.findings)
    if not booting and any(map(confirmation.needs_second_reading, findings)):
        second = _Reading(node, Probes(node, deadline, extras), finds_hangs).judged(known, past, began, hurry)
        findings = confirmation.confirmed(findings, second.findings)
        seen = second if len(second.gpus) > len(seen.gpus) else seen  # a GPU came up between the two
    findings = [*named(log.findings, [*known, *(gpu.gpu for gpu in seen.gpus)]), *findings]
    if booting:
        findings = list(map(confirmation.during_boot, findings))
    elif deep:
        findings += put_off(node)
    return seen._replace(findings=findings, cursor=log.cursor, scope="deep" if deep else "passive")


def is_booting(node: Node) -> bool:
    return host.uptime() < node.config.boot_grace
