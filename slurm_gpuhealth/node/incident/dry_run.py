"""What a node in a dry run records in place of a drain, and what it would do if dry_run were turned off now."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.node.health import last_check
from slurm_gpuhealth.node.health.passive import is_booting, observe_log
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import proof, reasons, transitions
from slurm_gpuhealth.policy.dry_run import FAULT_GONE, WOULD_DRAIN
from slurm_gpuhealth.sources import host

_LOG_TIME = 20
_RECENT_FAULTS = 1000


def _job_hook_failures(node: Node) -> list[Finding]:
    """Return the failures of the site's checks in the last Prolog and Epilog. The health check may not run those."""
    standing, hooks = node.recall(memos.STANDING), ("prolog", "epilog")
    keys = {key for hook in hooks for key in standing.get(hook, ())}
    names = {check.name for check in node.config.checks if "healthcheck" not in check.hooks}
    found = [event.finding for event in node.store.events(_RECENT_FAULTS, "fault")] if keys and names else []
    return list({f.key: f for f in found if f and f.key in keys and f.tag in names}.values())


def events(
    node: Node, would: Incident, findings: Sequence[Finding], *, is_news: bool
) -> tuple[list[Event], memos.Entries]:
    """Return the events that mark where a drain would have begun, and where its fault was gone, and their memo.

    `would` is the incident with the failures among `findings`. If there are none, they are a health check's.
    """
    logged_in = node.recall(memos.DRY_FAULT)
    if failures := having(Status.FAILURE, findings):
        is_logged = any(failure.seq is not None or proof.lasts_until_a_reboot(failure) for failure in failures)
        boot = node.boot_id if is_logged else logged_in or ""
        begun = [Event("dry-run", WOULD_DRAIN + reasons.compose(would))] if is_news or logged_in is None else []
        return begun, memos.DRY_FAULT.entry(boot) if boot != logged_in else {}
    # Only a repair clears a fault from the kernel log, and the only repair that a dry run can notice is a reboot.
    if logged_in in (None, node.boot_id) or is_booting(node):
        return [], {}
    if any(finding.check == "nvml" for finding in findings) or _job_hook_failures(node):
        return [], {}
    return [Event("dry-run", FAULT_GONE)], memos.DRY_FAULT.entry(None)


def _doubt(node: Node, checked: float | None, unread: Sequence[Finding]) -> str | None:
    """Return why the last health check may not show what the next one will find."""
    if node.paused:
        return "it is paused, so nothing checks it"
    if checked is None or checked < time.time() - host.uptime():
        return "no health check has run since it booted"
    if checked < time.time() - host.uptime() + node.config.boot_grace:
        return "its last health check ran within boot_grace, when some failures only warn"
    if node.config.file and os.path.getmtime(node.config.file) > checked:
        return "its config has changed since its last health check"
    return f"a check had no result: {unread[0].headline}" if unread else None


def forecast(live: Node) -> dict[str, Any]:
    """Return the reason with which the node would drain if dry_run were turned off now. It changes nothing."""
    node = Node(live.config, "agent", strict=True, read_only=True)  # which reads the log from the live cursor
    if not node.config.dry_run:
        return {"dry_run": False}
    last, log = last_check.read(node), observe_log(node, Deadline.after(_LOG_TIME)).findings
    lasting = node.recall(memos.STANDING).get("deep", ())
    found = [*log, *(finding for finding in last.findings if finding.key in lasting), *_job_hook_failures(node)]
    incident = node.store.incident()  # from before dry_run was turned on
    if failures := having(Status.FAILURE, found):
        before = incident or transitions.opened("", time.time(), node.boot_id)
        incident = transitions.faults_found(before, failures, node.boot_id)
    return {
        "dry_run": True,
        "reason": reasons.compose(incident) if incident and incident.phase is Phase.OPEN else None,
        "checked": last.time,
        "paused": node.paused,
        "doubt": _doubt(node, last.time, having(Status.UNKNOWN, found)),
        "jobs": [job._asdict() for job in running.listed(node)],
    }
