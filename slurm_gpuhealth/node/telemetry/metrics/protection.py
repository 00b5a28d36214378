"""The metrics of gpuhc itself: whether it still runs on the node, and whether a fault would drain it."""

from __future__ import annotations

import time
from collections.abc import Iterator

from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.node.health.last_check import LastCheck
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.metrics.samples import single


def metrics(node: Node, seen: LastCheck) -> Iterator[Metric]:
    # An unknown with a `seq` is only an unreadable line of the kernel log. It does not mean that a check cannot run.
    is_blind = any(finding.seq is None for finding in having(Status.UNKNOWN, seen.findings))
    why = {
        "dry-run": node.config.dry_run,
        "paused": node.paused,
        "cannot-check": is_blind or not seen.time or not node.store.database.durable,
    }
    samples = [Sample({"why": name}, int(applies)) for name, applies in why.items()]
    yield Metric("gpuhc_unprotected", "1 for each reason why a fault might not drain the node.", samples)
    about = "When these metrics were collected. A paused node goes on collecting them."
    yield Metric("gpuhc_export_timestamp_seconds", about, single(time.time()), "s")
