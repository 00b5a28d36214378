"""The stored state of a withheld GPU, as the incident manager keeps it. The caller holds the node lock."""

from __future__ import annotations

import time

from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import isolation
from slurm_gpuhealth.policy.isolation import End, Step, Withholding


def load(node: Node) -> Withholding | None:
    stored = node.recall(memos.WITHHOLDING)
    return Withholding.from_json(stored) if stored else None


def save(node: Node, withholding: Withholding, *events: Event) -> None:
    node.commit(*events, memos=memos.WITHHOLDING.entry(withholding._asdict()))


def is_unfinished(node: Node) -> bool:
    """Whether a GPU is withheld, or a placeholder may still have to be cancelled."""
    return (current := load(node)) is not None and current.step is not Step.DONE


def end(node: Node, why: End) -> None:
    if (before := load(node)) and (after := isolation.ended(before, why, time.time())) != before:
        summary = f"{after.gpu} is no longer withheld, as {why}; that saved {after.saved / 3600:.1f} GPU-hours"
        if not before.keeper:
            summary = f"{after.gpu} could not be withheld, as {why}"
        event = Event("withhold-end", summary, Finding("isolation", Status.OK, why, gpu_seconds=round(after.saved)))
        save(node, after, *([] if before.has_ended else [event]))


def why_it_ends(node: Node, current: Withholding, incident: Incident | None, state: NodeState | None) -> End | None:
    settings, has_run = node.config.isolation, bool(node.store.active_run())
    return isolation.why_it_ends(
        current, incident, settings, boot_id=node.boot_id, now=time.time(), has_run=has_run, state=state
    )


def keeps_in_service(node: Node, incident: Incident | None, state: NodeState | None) -> bool:
    """Whether the node takes work although its incident is open. If it no longer may, that is stored."""
    if not (current := load(node)) or current.has_ended:
        return False
    if why := why_it_ends(node, current, incident, state):
        end(node, why)
    return not why and current.step is not Step.PLACING
