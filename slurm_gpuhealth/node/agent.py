"""The node's end of the transport. Usage: agent CONFIG NODE REQUEST, where the request is JSON.

Under srun the agent only stores a request, and the Prolog of the next srun starts the worker. The agent cannot start
it: with ConstrainDevices=yes a step is denied the GPUs, and with proctrack/cgroup its children die with it. Over ssh
neither is true, so the agent starts the worker itself.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slurm_gpuhealth.config.load import ConfigFile, find
from slurm_gpuhealth.errors import GpuhcError, LockBusy, SlurmError, UsageError
from slurm_gpuhealth.files import is_locked
from slurm_gpuhealth.model import protocol
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.runs import Request, Result, Run, RunKind, Step
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.runtime import definition, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.worker.mailbox import Mailbox
from slurm_gpuhealth.policy import holds, outcomes
from slurm_gpuhealth.process import leave_quickly
from slurm_gpuhealth.sources import host

# Killing srun does not end its command, so a follower ends by itself, and the head node starts another.
_FOLLOW_TIME = 300
_RESULT_KEEPS = 3600  # how long a result that nobody has seen is reported in place of a new run
_WORKER_STARTS = 90  # how long to wait for the worker. If the Prolog cannot start it, the next health check does
_DRY_RUN = "dry_run is on, so nothing was done"
_REQUEST_LOST = "the node has lost its store, and the request with it; run the command again"
_SPEAKING = threading.Lock()


def _say(**message: object) -> None:
    with _SPEAKING:
        print(protocol.MARK + json.dumps(message), flush=True)


def _keep_alive() -> None:
    while True:
        time.sleep(protocol.HEARTBEAT)
        _say()


def _submit(node: Node, asked: dict[str, Any]) -> None:
    request = Request.from_json(asked["request"])
    run = Run(os.urandom(8).hex(), request, time.time())
    if node.config.dry_run:
        node.commit(Event("dry-run", f"would requalify, as {request.by} asked"))
        outcome = outcomes.unproven(_DRY_RUN, advice="set dry_run = false")
        _say(run=run._replace(step=Step.DONE, outcome=outcome).to_json())
        return
    with IncidentManager(node, Deadline.after(60)) as manager:
        earlier = _run_to_follow(node, request) or _unseen_result(node, asked)
        run = run if earlier else _store_request(node, manager, run)
    _say(run=(earlier or run).to_json(), attached=bool(earlier))


def _run_to_follow(node: Node, request: Request) -> Run | None:
    """Return the unfinished run that already does what this request asks, or None if a new run is needed.

    An unattended run that does something else stops for the new run. Any other run raises UsageError.
    """
    if not (runs := node.store.unfinished_runs()):
        return None
    running = runs[-1].request
    if RunKind.BENCH in (request.kind, running.kind):
        what = "gpuhc bench or fabric" if running.kind is RunKind.BENCH else "a requalification"
        raise UsageError(f"the node is busy with {what} that {running.by} started")
    if request.is_served_by(running):
        return runs[-1]
    if not running.unattended:
        raise UsageError(outcomes.other_options(running))
    return None


def _store_request(node: Node, manager: IncidentManager, run: Run) -> Run:
    """Store the request, and the node's present holds: --force ends those, and a bench runs in spite of them.

    A hold that is placed later is not affected. If a hold would remain after --force, the run ends here, so that the
    caller is shown that hold even with --detach.
    """
    request, shown = run.request, []
    if request.force or request.kind is RunKind.BENCH:
        with suppress(SlurmError):
            manager.read_slurm()  # a hold may be only in the reason
    if request.kind is RunKind.BENCH:
        shown = holds.of(manager.incident)
    elif request.force and not node.paused:
        from slurm_gpuhealth.node.health.passive import observe_log
        from slurm_gpuhealth.node.incident import overrides

        shown = overrides.holds_to_end(node, manager, request.by)
        manager.record(observe_log(node, Deadline.after(10)))
        if overrides.release_if_still_held(node, manager, request.by, shown):
            held = outcomes.held(manager.open_or_new(), node.name)
            outcome = held._replace(findings=(*held.findings, *map(outcomes.ended_hold, shown)))
            run = run._replace(step=Step.DONE, boot_id=node.boot_id, outcome=outcome)
    events = [Event("request", f"{request.by} asked for requalification")]
    events += [Event("result", f"{run.outcome.result}: {run.outcome.why}")] if run.outcome else []
    node.commit(*events, run=run, memos=memos.HOLDS_SHOWN.entry((run.id, [hold.text for hold in shown])))
    return run


def _unseen_result(node: Node, asked: dict[str, Any]) -> Run | None:
    """Return a run that ended while nobody followed it, so that it is reported and not repeated."""
    run = node.store.standing_result(asked["unseen"], time.time() - _RESULT_KEEPS)
    if not run or not run.outcome or run.boot_id != node.boot_id:
        return None
    if asked["drained"] == (run.outcome.result is Result.RESUMED):
        return None  # someone has drained or resumed it since
    is_told = asked["failures_too"] or run.outcome.result is Result.HELD or run.outcome.result.status is Status.OK
    return run if is_told else None


def _start_worker(node: Node, asked: dict[str, Any]) -> None:
    if asked.get("over_ssh"):  # so no Prolog has started it
        from slurm_gpuhealth.node.hook.run import HookRun

        HookRun(node, Deadline.after(5)).start_worker()


def _run(node: Node, asked: dict[str, Any]) -> Run:
    if (run := node.store.run(asked["id"])) is None:
        raise UsageError(_DRY_RUN if node.config.dry_run else _REQUEST_LOST)
    return run


def _errand(node: Node, asked: dict[str, Any]) -> None:
    box, detail, patience = Mailbox(node, asked["id"]), "", Deadline.after(_WORKER_STARTS)
    # With "within", the head node sends the same errand again later, which does not start it again.
    deadline = Deadline.after(asked["within"]) if "within" in asked else None
    if deadline:
        _say(within=asked["within"])
    if not _run(node, asked).outcome:
        box.leave(asked["errand"])
    _start_worker(node, asked)
    while (answer := box.answer_to(asked["errand"])) is None:
        if (run := _run(node, asked)).outcome:
            _say(outcome=run.outcome.to_json())
            return
        if run.detail != detail:
            _say(detail=(detail := run.detail))
        if is_locked(node.path("worker.lock")):
            if deadline and deadline.expired:
                return
            patience = Deadline.after(2)
        elif patience.expired:
            raise UsageError(
                "gpuhc's worker is not running on the node; check Prolog= in slurm.conf, and read the node's gpuhc log"
            )
        time.sleep(0.2)
    _say(answer=answer)


def _renew(node: Node, asked: dict[str, Any]) -> None:
    if not _run(node, asked).outcome:
        Mailbox(node, asked["id"]).renew()


def _blocks_the_reset(node: Node) -> bool:
    """Whether this very step's slurmstepd holds the GPUs open, as it can where they are accounted.

    The step ends once the worker has stopped slurmd, since until then the head node would start another.
    """
    from slurm_gpuhealth.slurm.slurmd import slurmd_pids
    from slurm_gpuhealth.sources.holders import holds_a_gpu

    return holds_a_gpu(os.getppid(), node.config.paths.dev) and not slurmd_pids()


def _follow(node: Node, asked: dict[str, Any]) -> None:
    _start_worker(node, asked)
    deadline, last = Deadline.after(0 if asked["once"] else _FOLLOW_TIME), None
    pause = 0.0
    while True:
        working = is_locked(node.path("worker.lock"))
        run, ahead = _run(node, asked), node.store.active_run()
        if ahead and not run.outcome and ahead.id != run.id:
            run = run._replace(step=ahead.step, detail=f"waiting for an unattended run to stop: {ahead.detail}")
        if (run, working) != last:
            _say(run=run.to_json(), working=working)
            last, pause = (run, working), 0.2
        if run.outcome or not working or deadline.expired or (run.step is Step.RESET and _blocks_the_reset(node)):
            return
        time.sleep(pause)
        pause = min(pause * 1.2, 2)


def _maintain(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.worker import maintain_request

    _say(**(answer := maintain_request.answer(node, asked)))
    if asked["start"] and "id" in answer:
        asked = {**asked, **answer}
        _follow(node, asked)
        if _run(node, asked).outcome:
            _say(**maintain_request.answer(node, asked))


def _override(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.gaps import queue as gap_queue
    from slurm_gpuhealth.node.incident import overrides
    from slurm_gpuhealth.node.isolation import shown
    from slurm_gpuhealth.node.telemetry import extra_field

    if asked["op"] == "pause":
        status, summary = overrides.pause(node, asked["by"], asked["seconds"])
        if asked["seconds"] and (problem := gap_queue.withdraw(node)):
            status, summary = Status.WARNING, f"{summary}, but {problem}"
        with suppress(LockBusy, SlurmError):  # the next health check tries again
            extra_field.write_mode(node, Deadline.after(20))
    elif node.config.dry_run:
        node.commit(Event("dry-run", f"would {asked['op']}, as {asked['by']} asked"))
        status, summary = Status.UNKNOWN, _DRY_RUN
    elif asked["op"] == "drain":
        status, summary = overrides.hold(node, asked["by"], asked["text"], asked["take_over"])
    else:
        options = {"take_over": asked["take_over"], "relearn": asked.get("relearn", False)}
        status, summary = overrides.Resume(node, asked["by"], reason=asked.get("reason", ""), **options).run()
        shown.clear_if_over(node)
    _say(status=status, summary=summary)
    if node.exporter and host.inside_a_job():  # it would die with this step
        node.exporter.wait(Deadline.after(5))


def _note(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.telemetry import note
    from slurm_gpuhealth.policy.notes import Note

    status, summary = note.put(node, Note(*asked["note"]))
    _say(status=status, summary=summary)


def _doctor(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.install import doctor_remote

    _say(**doctor_remote.answer(node))


def _history(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.telemetry import history

    for message in history.records(node, asked["position"], asked["marks"] or {}):
        _say(**message)
    if asked.get("forecast"):
        from slurm_gpuhealth.node.incident import dry_run

        _say(forecast=dry_run.forecast(node))


def _evidence(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.health import evidence

    for message in evidence.messages(node, bug_report=asked.get("bug_report", True)):
        _say(**message)


def _gpus(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.health import last_check

    _say(**last_check.read(node).to_json())


def _stall(node: Node, asked: dict[str, Any]) -> None:
    from slurm_gpuhealth.node.stalls.answer import answer

    _say(**answer(node, asked))


_OPERATIONS: dict[str, Callable[[Node, dict[str, Any]], None]] = {
    "submit": _submit,
    "follow": _follow,
    "errand": _errand,
    "renew": _renew,
    "maintain": _maintain,
    "drain": _override,
    "resume": _override,
    "pause": _override,
    "note": _note,
    "doctor": _doctor,
    "records": _history,
    "evidence": _evidence,
    "gpus": _gpus,
    "stall": _stall,
}


def main(config_file: str, name: str, request: str) -> None:
    threading.Thread(target=_keep_alive, daemon=True).start()
    _say()  # tells the head node that the Prolog has passed
    asked = json.loads(request)
    try:
        if asked["protocol"] != protocol.VERSION or asked["op"] not in _OPERATIONS:
            raise UsageError("the node runs another release of gpuhc; install the same one as on this machine")
        # An override or a read must work despite a mistake in the node's [[nodes]] block. A test or change must not.
        file, lenient = ConfigFile(find(config_file), strict=False), asked["op"] not in ("submit", "maintain")
        node = Node(file.on_node(name, despite_mistakes=lenient), "agent", strict=True)
        if node.config.provisional:
            definition.refresh(node, despite_mistakes=lenient)
        _OPERATIONS[asked["op"]](node, asked)
    except GpuhcError as error:
        _say(error=str(error))
    _say(end=True)


if __name__ == "__main__":
    leave_quickly()
    main(*sys.argv[1:4])
