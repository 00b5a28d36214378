"""The agent's answer to `gpuhc maintain`. The head node may ask any number of times, and the command still runs once.

The answer is a `report` if the node has finished or is to be left alone, the `id` of its run if it is at work, and
`ready` if it could begin and was not asked to.
"""

from __future__ import annotations

import time
from typing import Any

from slurm_gpuhealth.files import is_locked
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Request, Run
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.model.value import known_fields
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.runtime import changes, cloud, memos, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import holds, maintenance, outcomes
from slurm_gpuhealth.policy import maintenance_reports as reports
from slurm_gpuhealth.policy.maintenance import Change, Progress, Record
from slurm_gpuhealth.policy.maintenance_reports import Command, Report, Verdict

_DRY_RUN = Report(Verdict.UNKNOWN, why="dry_run is on, so nothing was done", advice="set dry_run = false")


def _from_hold(change: Change, incident: Incident | None) -> Record | None:
    """Rebuild the record from the hold, on a node that has lost its store."""
    for hold in holds.of(incident):
        if (shown := maintenance.read_hold(hold.text)) and shown.id == change.id:
            return Record(change, shown.progress, boot=shown.boot)
    return None


def _held_before(node: Node, run: Run) -> list[str]:
    run_id, texts = node.recall(memos.HOLDS_SHOWN)
    return list(texts) if run_id == run.id else []


def _earlier_report(node: Node, record: Record, incident: Incident | None) -> Report:
    run = node.store.run(record.run)
    if record.progress is not Progress.DONE:
        report = reports.of_run(record, reports.command_went_wrong(record, node.name), ())
    elif run and run.outcome:
        report = reports.of_run(record, run.outcome, _held_before(node, run))
    else:
        report = reports.of_run(record, outcomes.unproven("the result of its tests is lost"), ())
    return reports.of_the_past(record, report, is_out=incident is not None)


def _report_from_head(remembered: str, incident: Incident | None) -> Report:
    """Report on a node that knows nothing of a change which the head node has started on it."""
    if remembered == Command.SUCCEEDED and not incident:
        return Report(Verdict.RESUMED, Command.SUCCEEDED, earlier=True)
    why = "it has lost its gpuhc database since the change began, so the result is not known"
    advice = f"if the change was made, run gpuhc requalify on it; otherwise {reports.RETRY}"
    return Report(Verdict.UNKNOWN, Command(remembered), why, advice, counts=incident is not None, earlier=True)


def _why_skip(node: Node, record: Record, incident: Incident | None, state: NodeState) -> Outcome | None:
    if node.paused:
        return reports.skipped(outcomes.PAUSED.why, f"run gpuhc unpause on it, then {reports.CONTINUE}")
    if busy := [run for run in node.store.unfinished_runs() if not run.request.unattended]:
        return reports.skipped(f"it is busy with work that {busy[0].request.by} started")
    if is_locked(node.path(f"{tasks.MAINTAIN.lock}.lock")):
        return reports.skipped("an earlier command is still running on it")
    if not state.drained and cloud.terminates_drained_nodes(node.config):
        return reports.skipped("this cloud terminates a node that is drained", "change the node's image instead")
    return reports.why_skip(record, incident, state)


def _queue(node: Node, record: Record, incident: Incident | None, asked: dict[str, Any]) -> None:
    """Store the request with the holds that it runs under. Any later hold stops it."""
    run, change = Run(asked["id"], Request(asked["by"]), time.time()), record.change
    shown = memos.HOLDS_SHOWN.entry((run.id, [hold.text for hold in holds.of(incident)]))
    event = Event("request", f"{asked['by']} asked for maintenance {change.id}: {one_line(change.command, 200)}")
    node.commit(event, run=run, memos=changes.entries(record._replace(run=run.id)) | shown)


def _decide(node: Node, manager: IncidentManager, change: Change, asked: dict[str, Any]) -> Report | dict[str, Any]:
    record = changes.recall(node, change.id)
    if record and (run := node.store.run(record.run)):
        if not run.outcome:
            return {"id": run.id}
        if run.id == asked["id"]:
            return reports.of_run(record, run.outcome, _held_before(node, run))
    state = manager.read_slurm()
    incident, retry = manager.incident, asked["retry"]
    record = record or _from_hold(change, incident)
    if not record and (remembered := asked["remembered"]) and (not retry or remembered == Command.SUCCEEDED):
        return _report_from_head(remembered, incident)
    record = record or Record(change)
    went_wrong = record.progress in (Progress.BEGUN, Progress.FAILED)
    if record.progress is Progress.DONE or (went_wrong and not retry):
        return _earlier_report(node, record, incident)
    is_held_by_a_change = any(maintenance.read_hold(hold.text) for hold in holds.of(incident))
    if retry and record.progress is not Progress.SUCCEEDED:
        record = Record(change, Progress.WAITING_AGAIN if is_held_by_a_change else Progress.WAITING)
    record = record._replace(change=change)
    if outcome := _why_skip(node, record, incident, state):
        return reports.of_skip(record, outcome)
    if not asked["start"]:
        return {"ready": True}
    _queue(node, record, incident, asked)
    return {"id": asked["id"]}


def answer(node: Node, asked: dict[str, Any]) -> dict[str, Any]:
    change = Change(**known_fields(Change, asked["change"]))
    if node.config.dry_run:
        node.commit(Event("dry-run", f"would run maintenance {change.id}, as {asked['by']} asked"))
        return {"report": _DRY_RUN._asdict()}
    with IncidentManager(node, Deadline.after(60)) as manager:
        decided = _decide(node, manager, change, asked)
    return {"report": decided._asdict()} if isinstance(decided, Report) else decided
