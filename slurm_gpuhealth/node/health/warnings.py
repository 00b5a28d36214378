"""Store a node's standing warnings, and publish them in its Slurm Comment and to its jobs.

A warning stands until a check no longer finds it or, if it came from the kernel log, for a day. It keeps the figures
that it had when it began, so that the Comment is not rewritten for each new reading. A Comment that someone else wrote,
such as Slinky's pod data, is never replaced.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import files
from slurm_gpuhealth.checks import unread_lines
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import warnings
from slurm_gpuhealth.policy.warnings import Standing

_LOG = "log"
# Only these scopes keep warnings. The health check ("deep") covers the other hooks, which may not run again.
_SCOPES = ("deep", "diag")
_LOGGED_STANDS = 86400
_MAX_LOGGED = 50
_PUBLIC = "/run/gpuhc"  # as in node/install/wrappers/task-prolog.sh
_FOR_JOBS = 10


def after(node: Node, findings: Sequence[Finding], scope: str | None) -> dict[str, Any] | None:
    """Return the new value of the WARNINGS memo, or None if these findings change nothing."""
    found = having(Status.WARNING, findings)
    logged = [finding for finding in found if finding.seq is not None and finding.check != "kernel_log"]
    logged += [finding for finding in findings if finding.code == unread_lines.CODE]
    if not logged and scope not in _SCOPES:
        return None
    before, now = node.recall(memos.WARNINGS), time.time()
    old = {key: entry for key, entry in before.get(_LOG, {}).items() if now - entry[0] < _LOGGED_STANDS}
    log = {**old, **{finding.key: [now, finding.to_json()] for finding in logged if finding.key not in old}}
    changed = {**before, _LOG: dict(list(log.items())[:_MAX_LOGGED])}
    if scope in _SCOPES:
        known = before.get(scope, {})
        changed[scope] = {f.key: known.get(f.key, [now, f.to_json()]) for f in found if f.seq is None}
    changed = {name: entries for name, entries in changed.items() if entries}
    return None if changed == before else changed


def standing(node: Node) -> list[Standing]:
    """Return the standing warnings: GPU warnings first, and the oldest first within each group."""
    entries = {key: entry for scope in node.recall(memos.WARNINGS).values() for key, entry in scope.items()}
    found = [Standing(since, Finding.from_json(finding)) for since, finding in entries.values()]
    return sorted(found, key=lambda warning: (warning.finding.gpu is None, warning.since))


def show_to_jobs(node: Node) -> None:
    """Write the warnings to a file that the TaskProlog, which runs as the job's user, can read."""
    path, shown = f"{_PUBLIC}/{node.name}.warnings", [] if node.config.dry_run else standing(node)[:_FOR_JOBS]
    text = "".join(f"gpuhc: warning on {node.name}: {one_line(w.finding.headline)}\n" for w in shown)
    with suppress(OSError):
        if text.strip() != (files.read_text(path) or ""):
            os.makedirs(_PUBLIC, exist_ok=True)
            os.chmod(_PUBLIC, 0o755)
            files.replace(path, text, 0o644, sync=False)


def withdraw(node: Node) -> None:
    """Forget the published warnings. Called by `uninstall`, so that a later installation publishes them again."""
    node.remember(memos.COMMENT, None)
    with suppress(OSError):
        os.unlink(f"{_PUBLIC}/{node.name}.warnings")


def _wanted(node: Node) -> str:
    return warnings.comment(standing(node)) if node.config.warnings.comment else ""


def are_unpublished(node: Node) -> bool:
    return not node.config.dry_run and _wanted(node) != node.recall(memos.COMMENT)


def publish(node: Node, state: NodeState | None, deadline: Deadline) -> bool:
    """Write the warnings to the node's Comment if they have changed, and return False if that failed.

    `state` is a fresh Slurm reading, if any.
    """
    if not are_unpublished(node) and (state is None or not _differs(node, state)):
        return True
    from slurm_gpuhealth.slurm.client import Slurm

    slurm, wanted = Slurm.for_node(node, deadline), _wanted(node)
    try:
        if _differs(node, slurm.node(node.name)):
            slurm.update(node.name, f"Comment={wanted}")
    except SlurmError as error:
        node.log.write("warning", f"{error}; a later health check tries again")
        return False
    node.remember(memos.COMMENT, wanted)
    return True


def _differs(node: Node, state: NodeState) -> bool:
    return state.comment != _wanted(node) and warnings.may_replace(state.comment)
