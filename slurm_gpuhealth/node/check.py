"""`gpuhc check`: look at this node, without Slurm and without changing what the hooks will see."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from slurm_gpuhealth.checks import infiniband, registry
from slurm_gpuhealth.config.settings import Config, Suite
from slurm_gpuhealth.errors import LockBusy, UsageError
from slurm_gpuhealth.files import read_text
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having, unknown
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Phase
from slurm_gpuhealth.model.load import Plan
from slurm_gpuhealth.model.readings import GpuReading, Port
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.health import baselines, cuda, diag, gpudirect, passive, periodic, places, rack, speeds
from slurm_gpuhealth.node.health.load import Load
from slurm_gpuhealth.node.incident import sweep
from slurm_gpuhealth.node.jobs import running, suspects
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import job_gpus

_HOOK_ERROR_MATTERS = 3600


class Checked(NamedTuple):
    findings: list[Finding]
    gpus: list[Gpu]
    skipped: dict[str, list[Gpu]]  # by check name; the list is empty for a check of the whole node
    load: dict[str, Any] | None = None  # the load tests' speeds, and the samples taken during them
    ports: Sequence[tuple[Port, bool]] = ()  # each network port, and whether it is watched


def find_suite(config: Config, name: str) -> Suite:
    for suite in config.suites:
        if suite.name == name:
            return suite
    names = ", ".join(suite.name for suite in config.suites)
    raise UsageError(f"there is no suite {one_line(name, 60)!r}; the suites are {names}")


def check(config: Config, level: int, wanted: Sequence[str], suite: Suite | None = None) -> Checked:
    suite = suite or Suite("")
    plan = Plan(suite.tests, suite.duration or config.load.duration, suite.if_installed)
    loading = bool(plan.tests or plan.if_installed)
    if not suite.surroundings:
        config = config._replace(expect=config.expect._replace(ib_ports=0))
    if level or loading:
        with suppress(OSError):
            os.makedirs(config.state_dir, 0o700, exist_ok=True)  # for the diag lock
    node = Node(config, "check", read_only=True)
    seen = passive.observe(node, Deadline.after(config.healthcheck.deadline), "deep")
    more = periodic.everything(node, seen, Deadline.after(config.healthcheck.deadline)) if suite.surroundings else []
    more += gpudirect.findings(node, seen)
    if suite.surroundings:
        more += rack.findings(node, seen.gpus, running.listed(node), Deadline.after(config.healthcheck.deadline))
    skipped: dict[str, list[Gpu]] = {finding.check: [] for finding in more if finding.code == "skipped"}
    seen = seen.plus(
        [
            *(finding for finding in more if finding.code != "skipped"),
            *suspects.findings(node),
            *sweep.findings(node),
            *([] if loading else speeds.findings(node)),
        ]
    )
    gpus = _select(wanted, [gpu.gpu for gpu in seen.gpus] or passive.known_gpus(node))
    findings = passive.without_repeats([*seen.findings, *_on_record(node)])
    if wanted:
        findings = [f for f in findings if not f.gpu or f.gpu.number in [gpu.number for gpu in gpus]]
    if level:
        findings += _diag(node, level, seen.gpus, gpus, findings)
    load = None
    if loading and not having(Status.FAILURE, findings):
        load, found = _load(node, plan, [gpu for gpu in seen.gpus if gpu.gpu in gpus and gpu.gpu.uuid])
        shown = {finding.key for finding in findings if finding.seq is not None}
        findings += [finding for finding in found if finding.key not in shown]
    for gpu in seen.gpus:
        for name in registry.skipped(gpu) if gpu.gpu in gpus and "handle" not in gpu.errors else ():
            skipped.setdefault(name, []).append(gpu.gpu)
    return Checked(places.added(node, findings, seen.gpus), gpus, skipped, load, _ports(node, seen))


def _ports(node: Node, seen: passive.Observation) -> list[tuple[Port, bool]]:
    was_read = not any(finding.check == "ib_ports" for finding in having(Status.UNKNOWN, seen.findings))
    watched = infiniband.watched(seen.ports, node.config.expect, baselines.load(node, counters=False))
    ports = {port.name: port for port in infiniband.without_planes(seen.ports)}
    for name in watched:
        ports.setdefault(name, Port(name, "MISSING" if was_read else "UNKNOWN", "", None, "", None, None))
    return [(port, name in watched) for name, port in ports.items()]


def _select(wanted: Sequence[str], gpus: Sequence[Gpu]) -> list[Gpu]:
    chosen: list[Gpu] = []
    for name in wanted:
        found = job_gpus.by_uuid([name], gpus) or [gpu for gpu in gpus if str(gpu.number) == name]
        if not found:
            has = f"GPUs 0 to {len(gpus) - 1}" if gpus else "no GPU that can be read"
            raise UsageError(f"--gpus: there is no GPU {one_line(name, 60)}; this node has {has}")
        chosen += found
    return list(dict.fromkeys(chosen or gpus))


def _on_record(node: Node) -> Iterator[Finding]:
    """Yield the open incident's faults and hold, and any recent hook error.

    A new reading would miss the faults whose log lines lie before the cursor.
    """
    incident = node.store.incident()
    if incident and incident.phase is Phase.OPEN:
        yield from incident.faults
        if incident.hold is not None:
            yield Finding("hold", Status.WARNING, f"held: {incident.hold}")
    with suppress(OSError):
        path = node.path("hook-error") or ""
        if time.time() - os.path.getmtime(path) < _HOOK_ERROR_MATTERS:
            yield Finding("hook", Status.WARNING, f"in the last hour {one_line(read_text(path) or '')}")


def _load(node: Node, plan: Plan, gpus: Sequence[GpuReading]) -> tuple[dict[str, Any] | None, Sequence[Finding]]:
    """Run the load tests, unless a job is on the node. Return their speeds and findings.

    Even a job on other GPUs shares the node's power, memory bus and links.
    """
    if jobs := running.listed(node):
        return None, [unknown("load", f"not tested: job {jobs[0].id} is on the node")]
    if not gpus:
        return None, [unknown("load", "there is no GPU to test")]
    try:
        with node.lock("diag") as lock:
            load = Load(node, lock, gpus, plan, lambda: bool(running.listed(node)))
            load.measure()
            findings = load.conclude().findings
    except LockBusy:
        return None, [diag.ANOTHER_RUNNING]
    after = passive.observe(node, Deadline.after(node.config.healthcheck.deadline))
    known = {finding.key for finding in findings}
    return load.to_json(), [*findings, *(f for f in having(Status.FAILURE, after.findings) if f.key not in known)]


def _diag(
    node: Node, level: int, present: Sequence[GpuReading], gpus: list[Gpu], found: list[Finding]
) -> list[Finding]:
    mig = any(gpu.mig_enabled for gpu in present)
    readings = [gpu for gpu in present if gpu.gpu in gpus and "handle" not in gpu.errors and gpu.gpu.uuid]
    held = {uuid: job.id for job in running.listed(node) for uuid in job.gpus} if level > 1 or mig else {}
    busy = [
        unknown("diag", f"not tested: job {held[g.uuid]} is using it", g) for g in gpus if g.uuid and g.uuid in held
    ]
    readings = [gpu for gpu in readings if gpu.gpu.uuid not in held]
    if not readings:
        return busy or ([] if having(Status.FAILURE, found) else [unknown("diag", "there is no GPU to test")])
    try:
        with node.lock("diag") as lock:
            if mig:
                return [*busy, *cuda.instead_of_diag(node, readings)]
            started = [] if having(Status.FAILURE, found) else cuda.start_up(node, len(present))
            run = diag.run_diag(node, lock, level, [gpu.gpu for gpu in readings], diag.time_limit(node, level))
    except LockBusy:
        return [diag.ANOTHER_RUNNING]
    explained = any(finding.status in (Status.FAILURE, Status.UNKNOWN) for finding in run.findings)
    return [*busy, *started, *run.findings, *([] if explained else diag.missing_proof(node, level, readings, run))]
