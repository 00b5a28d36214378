"""The checks beyond the passive ones: DCGM's health watches, the host, and the site's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slurm_gpuhealth.checks import dcgm_health, host, links
from slurm_gpuhealth.config import stored_definition
from slurm_gpuhealth.config.settings import SiteCheck
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Remedy, Status, having, unknown
from slurm_gpuhealth.model.nodes import Definition
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.health.dcgm_findings import health_findings
from slurm_gpuhealth.node.health.passive import Observation, known_gpus
from slurm_gpuhealth.node.health.seen_xids import locations_seen
from slurm_gpuhealth.node.runtime import definition, marks, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import confirmation
from slurm_gpuhealth.policy.warnings import promoted
from slurm_gpuhealth.sources import host_checks as sources
from slurm_gpuhealth.sources.dcgm_health import read_health, wanted_watches

_HOST_TIME, _DCGM_TIME = 5, 10
_PROVISIONAL = unknown("config", "Slurm has not told the node its partitions and features, so some checks are off")


def settled(read: Callable[[], list[Finding]], booting: bool) -> list[Finding]:
    """Read once, and again if a failure needs confirming."""
    findings = read()
    if booting:
        return list(map(confirmation.during_boot, findings))
    return (
        confirmation.confirmed(findings, read()) if any(map(confirmation.needs_second_reading, findings)) else findings
    )


def _cpus_and_ram(node: Node, deadline: Deadline) -> list[Finding]:
    config, settings = node.config, node.config.host

    def judge(defined: Definition | None) -> list[Finding]:
        findings: list[Finding] = []
        if settings.min_cpus != "off":
            findings += host.cpus(sources.online_cpus(config.paths.sysfs), settings.min_cpus, defined)
        if settings.min_memory != "off":
            findings += host.ram(sources.total_memory(config.paths.meminfo), settings.min_memory, defined)
        return findings

    if not settings.compares_with_slurm:
        return judge(None)
    stored = stored_definition.read(config)
    findings = judge(stored)
    # Someone may have changed slurm.conf to fit the node since the copy was made.
    if (not stored or having(Status.FAILURE, findings)) and (fresh := definition.ask(config, deadline)):
        definition.keep(node, fresh)
        return judge(fresh)
    return findings


def host_checks(node: Node, deadline: Deadline, booting: bool = False) -> list[Finding]:
    config, settings = node.config, node.config.host
    share = min(_HOST_TIME, deadline.remaining / 3)

    def read() -> list[Finding]:
        paths = list(dict.fromkeys((*settings.mounts, *(mount.path for mount in config.mounts), *settings.writable)))
        found = sources.read_filesystems(paths, node.path("filesystems.lock"), deadline.within(share), described=True)
        findings = [finding for one in found for finding in host.filesystem(one, settings, config.mounts)]
        if settings.services:
            reading = sources.read_services(config.paths.systemctl, settings.services, deadline.within(share))
            findings += host.services(reading, settings.services)
        lock = node.path("ethernet.lock")
        for link in sources.read_links(config.paths.sysfs, settings.ethernet, lock, deadline.within(share / 2)):
            findings += host.ethernet(link, settings.ethernet_rate)
        return findings + _cpus_and_ram(node, deadline.within(share / 2))

    return settled(read, booting) + ([_PROVISIONAL] if config.provisional else [])


def site(
    node: Node, checks: Sequence[SiteCheck], deadline: Deadline, booting: bool = False, seen: Sequence[GpuReading] = ()
) -> list[Finding]:
    """Run these site checks. `seen` is the GPUs' reading, for a node that has not stored its GPUs yet."""
    left = list(checks)
    gpus = [*(gpu.gpu for gpu in seen), *known_gpus(node)] if any(check.output == "json" for check in checks) else []
    runs: list[list[Finding]] = []
    cut_off: set[str] = set()  # the checks whose second run ran out of time

    def read() -> list[Finding]:
        readings = list(zip(left, sources.run_site_checks(left, node.name, deadline), strict=True))
        cut_off.update(check.name for check, reading in readings if runs and reading == sources.TOO_SLOW)
        findings = [finding for check, reading in readings for finding in host.site_check(check, reading, gpus)]
        findings = promoted(findings, node.config.warnings.drain)
        failed = {finding.tag for finding in findings if finding.status is Status.FAILURE}
        left[:] = [check for check in left if check.name in failed]  # only those are run a second time
        runs.append(findings)
        return findings

    findings = settled(read, booting)
    # A check too slow to run twice in one hook is confirmed by its failure in the hook before.
    for check in checks:
        mark = f"{marks.UNCONFIRMED}-{check.name}"
        if check.name not in cut_off:
            node.marks.clear(mark)
        elif node.marks.get(mark) is None:
            node.marks.set(mark)
        else:
            findings = [*(f for f in findings if f.tag != check.name), *(f for f in runs[0] if f.tag == check.name)]
    return findings


def judges_imex(node: Node, gpus: Sequence[GpuReading]) -> bool:
    return node.config.rack.imex != "off" and bool(links.clique_of(gpus) or node.recall(memos.NVLINK_DOMAIN))


def dcgm(node: Node, seen: Observation, deadline: Deadline, booting: bool = False) -> list[Finding]:
    if not node.config.dcgm.health or not seen.gpus:
        return []
    changes_nothing = node.read_only or node.config.dry_run
    watches = set() if changes_nothing else wanted_watches(any(any(gpu.nvlinks or ()) for gpu in seen.gpus))
    # DCGM also reports on a GPU at which the NVML reading hung.
    answered = {gpu.gpu.uuid for gpu in seen.gpus}
    gpus = [*seen.gpus, *(GpuReading(gpu, {}) for gpu in node.store.inventory() if gpu.uuid not in answered)]

    def read() -> list[Finding]:
        report = read_health(node.config.paths, node.path("dcgm.lock"), deadline.within(_DCGM_TIME), watches)
        if report is None:
            return [Finding(dcgm_health.CHECK, Status.OK, "DCGM is not installed, or has no watches", code="skipped")]
        found = health_findings(report, gpus, node.config, locations_seen(node, seen.findings))
        # DCGM reports the whole IMEX domain's state on each of its nodes, and a stopped daemon on an idle one.
        return [finding for finding in found if finding.tag != "dcgm122" or not judges_imex(node, seen.gpus)]

    return settled(read, booting)


def _due(node: Node) -> list[SiteCheck]:
    """Return the health check's site checks, and any other site check whose failure waits for a repair.

    Those must run too, because recovery skips the repair of a circumstantial fault that the health check does not see.
    """
    incident = node.store.incident() if node.flagged else None
    waiting = {f.tag for f in (incident.faults if incident else ()) if f.remedy is not Remedy.RETEST}
    return [
        check
        for check in node.config.checks
        if "healthcheck" in check.hooks or (check.output == "json" and check.name in waiting)
    ]


def everything(node: Node, seen: Observation, deadline: Deadline, booting: bool = False) -> list[Finding]:
    """Run the DCGM, host and site checks. Each gets a share of the time, so that a slow one cannot starve the rest."""
    checks = _due(node)
    findings = dcgm(node, seen, deadline.within(deadline.remaining / 3), booting)
    findings += host_checks(node, deadline.within(deadline.remaining / (2 if checks else 1)), booting)
    return findings + site(node, checks, deadline, booting, seen.gpus)
