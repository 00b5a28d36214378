"""A node's answer to `gpuhc doctor NODES`. The agent may be denied the GPUs, so it uses the last health check."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slurm_gpuhealth import __version__, files
from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.health import last_check
from slurm_gpuhealth.node.install import doctor
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry import extra_field

_OVERDUE = 3600


def _health_checks(node: Node, checked: float | None) -> Iterator[Finding]:
    error = node.path("hook-error") or ""
    if os.path.exists(error) and os.path.getmtime(error) > (checked or 0):
        yield advice("hooks", one_line(files.read_text(error) or ""), doctor.READ_HOOK_ERROR, Status.FAILURE)
    elif node.paused:
        yield advice("pause", "the node is paused, so nothing is checked", "run gpuhc unpause for the node")
    elif not checked or time.time() - checked > _OVERDUE:
        summary = "has not run for over an hour" if checked else "has not run yet"
        fix = "check HealthCheckProgram and HealthCheckInterval in slurm.conf"
        yield advice("health check", summary, fix, Status.FAILURE)


def answer(node: Node) -> dict[str, Any]:
    last, file = last_check.read(node), node.config.file
    found = [*doctor.examine(node.config, with_gpus=False), *_health_checks(node, last.time)]
    versions = node.recall(memos.VERSIONS)
    vbios = versions.get("vbios", {})
    return {
        "mode": extra_field.mode(node),
        "version": __version__,
        "config": file and hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12],
        "checked": last.time,
        "driver": last.driver or versions.get("driver"),
        "model": ", ".join(sorted({gpu.name for gpu in node.store.inventory() if gpu.name})) or None,
        "vbios": ", ".join(sorted(set(vbios.values()))) or None,
        "findings": [finding.to_json() for finding in (*found, *doctor.of_the_set_up(last.findings))],
    }
