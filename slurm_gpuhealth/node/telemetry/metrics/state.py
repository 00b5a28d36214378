"""The metrics of the node as a whole: what is wrong, where its recovery stands, and whether gpuhc is at work."""

from __future__ import annotations

import time
from collections.abc import Iterator

from slurm_gpuhealth import __version__
from slurm_gpuhealth.checks.catalog import table
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Incident, Phase, Stage
from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.model.runs import Run, Step
from slurm_gpuhealth.node.health.last_check import LastCheck
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.metrics.samples import RANKS, labels_of, one_of, single
from slurm_gpuhealth.policy import holds

_STATES = ("none", "open", "repairing", "testing", "passed", "held")


def _state(incident: Incident | None, run: Run | None) -> str:
    if incident is None:
        return "none"
    if run and run.step.is_repair:
        return "repairing"
    if run and run.step in (Step.TEST, Step.SERVE):
        return "testing"
    if incident.hold is not None:
        return "held"
    return "open" if incident.phase is Phase.OPEN else "passed"


def _is_stuck(incident: Incident | None, run: Run | None, unattended: bool) -> bool:
    """Whether recovery cannot go on without a person.

    An administrator's own hold, or a pass with --no-resume, does not count, since a person already knows of it.
    """
    if incident is None or incident.phase is not Phase.OPEN:
        return False
    if incident.hold is not None:
        return bool(holds.ours(incident))
    if run:  # a run may wait for ever for jobs to end, or for a reboot
        return bool(incident.alerted) and run.step in (Step.PREPARE, Step.REBOOT)
    called = bool(incident.alerted) and time.time() >= incident.retry_at  # `alerted` stays set through later retries
    return called or incident.stage is Stage.WAITING or not (unattended or incident.hand_back)


def _code(finding: Finding) -> str:
    """Return the finding's `code` label. A number in no catalog is dropped, to keep the number of series bounded."""
    kind = finding.tag.rstrip("0123456789")
    number = finding.tag.removeprefix(kind)
    return kind if kind in ("xid", "sxid", "dcgm") and number and int(number) not in table(kind) else finding.tag


def _findings(seen: LastCheck) -> list[Sample]:
    gpus = {finding: gpu.reading.gpu for gpu in seen.gpus for finding in gpu.findings}
    labels = (
        {**labels_of(gpus.get(finding) or finding.gpu or Gpu()), "code": _code(finding), "status": str(finding.status)}
        for finding in seen.findings
    )
    return [Sample(each, 1) for each in {tuple(each.values()): each for each in labels}.values()]


def metrics(node: Node, seen: LastCheck) -> Iterator[Metric]:
    store = node.store
    incident, run = store.incident(), store.active_run()
    stuck = _is_stuck(incident, run, node.config.recovery.auto) or bool(node.recall(memos.UNSTARTED_SERVICES))
    limited = any(finding.check == "fleet_limit" for finding in seen.findings)
    failing = [Sample({"receiver": name}, 1) for name in node.recall(memos.EXPORT_PROBLEMS)]
    states = one_of("state", _STATES, _state(incident, run))
    times = {
        "last_check": ("When the last health check ran, or 0 if none has.", seen.time or 0),
        "incident_start": ("When the open incident began.", incident.opened if incident else None),
        "pause_end": ("When the last pause ends, or ended.", node.pause.end),
    }
    yield Metric("gpuhc_build_info", "The release of gpuhc.", [Sample({"version": __version__}, 1)])
    yield Metric("gpuhc_node_health", f"The node's health: {RANKS}.", single(seen.status.rank))
    yield Metric("gpuhc_finding", "1 for each current fault, warning and unknown result.", _findings(seen))
    yield Metric("gpuhc_incident_state", "1 for the current state of the node's incident.", states)
    yield Metric("gpuhc_needs_person", "1 if recovery cannot go on without a person.", single(stuck))
    yield Metric("gpuhc_fleet_limit_tripped", "1 if the fleet limit prevents a drain.", single(limited))
    yield Metric("gpuhc_paused", "1 while the node is paused.", single(node.paused))
    yield Metric("gpuhc_dry_run", "1 if dry_run is set, so that nothing drains.", single(node.config.dry_run))
    yield Metric("gpuhc_export_failing", "1 for each receiver that failed in the previous export.", failing)
    for name, (about, when) in times.items():
        yield Metric(f"gpuhc_{name}_timestamp_seconds", about, single(when), "s")
