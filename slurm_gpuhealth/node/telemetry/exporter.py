"""Export metrics and notifications in a separate process, so that no hook waits for a slow disk or network.

Each receiver is served by a thread of its own, so that none waits for another.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

from slurm_gpuhealth.errors import ExportError
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.metrics import Metric
from slurm_gpuhealth.node.runtime import cloud, memos, persist, tasks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.task_main import run_task
from slurm_gpuhealth.node.telemetry import metrics, outbox
from slurm_gpuhealth.node.telemetry.receiver import Receiver, TurnOver

T = TypeVar("T")
Collected = Callable[[], list[Metric]]
Export = Callable[[Node], str | None]  # it returns its problem, or raises it

_WRITE_TIME = 30


def _done_now(call: Callable[[], T]) -> Callable[[], T]:
    """Make the call, and return a function that gives its result or raises its error."""
    try:
        result = call()
    except Exception as error:
        failure = error

        def fail() -> T:
            raise failure

        return fail
    return lambda: result


def _textfile(path: str, collected: Collected, node: Node) -> None:
    from slurm_gpuhealth.export import prometheus, time_limit

    try:
        time_limit.within(_WRITE_TIME, partial(prometheus.write, path, collected(), node.name))
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}") from None


def _notify(name: str, send: Callable[[outbox.Message], None], pace: float, node: Node) -> str | None:
    receiver = Receiver(node, name, pace)
    with suppress(TurnOver):
        outbox.notify(receiver, send)
    return receiver.problem


def _opentelemetry(is_enabled: Callable[[], bool], collected: Collected, node: Node) -> str | None:
    if not is_enabled():
        return None
    try:
        from slurm_gpuhealth.export.otlp import Otlp, is_wanted
    except ImportError:
        raise ExportError("the OpenTelemetry SDK is missing; install gpuhc with the [otel] extra") from None

    otlp, of_events, of_metrics = Otlp(node.name), Receiver(node, "otel"), Receiver(node, "otel metrics")
    problems = []
    if is_wanted("logs"):
        with suppress(TurnOver, ExportError):
            outbox.send_all(of_events, otlp.send_events)
        problems.append(of_events.problem)
    if is_wanted("metrics"):
        with suppress(TurnOver, ExportError):
            of_metrics.send(lambda: otlp.send_metrics(collected(), of_events.position["began"]))
        problems.append(of_metrics.problem)
    return "; ".join(dict.fromkeys(filter(None, problems))) or None


def _exports(node: Node) -> dict[str, Export]:
    """Return the configured exports. What forks or sets variables is done here, before there are threads."""
    config = node.config
    collected = _done_now(lambda: metrics.collect(node) if config.prometheus.textfile or config.otel.is_on else [])
    exports: dict[str, Export] = {}
    if config.prometheus.textfile:
        exports["prometheus.textfile"] = partial(_textfile, config.prometheus.textfile, collected)
    if config.notify.is_on:
        from slurm_gpuhealth.export.notify import PACES, senders

        for name, send in senders(config.notify).items():
            exports[name] = partial(_notify, name, send, PACES.get(name, 0))
    if config.otel.is_on:
        from slurm_gpuhealth.export import otel_env

        exports["otel"] = partial(_opentelemetry, _done_now(lambda: otel_env.apply(config.otel)), collected)
    return exports


def _problem_of(export: Export, node: Node) -> str | None:
    try:
        own = Node(node.config, tasks.EXPORTER.role)  # a connection to the store serves only one thread
        with closing(own.store.database):
            return export(own)
    except ExportError as error:
        return str(error)
    except Exception as error:  # a library's message could hold a URL or a header
        return f"the export failed with an unexpected {type(error).__name__}"


def _export(node: Node, lock: Lock, args: list[str]) -> int:
    """Run every configured export. A problem is logged once when it begins, and once when it ends."""
    if node.store.incident() and cloud.terminates_drained_nodes(node.config):
        persist.snapshot(node, Deadline.after(10))  # the node may be gone before its next health check
    exports, stored = _exports(node), node.recall(memos.EXPORT_PROBLEMS)
    problems = {name: problem for name, problem in stored.items() if name in exports}
    if problems != stored:
        node.remember(memos.EXPORT_PROBLEMS, problems)
    ended: SimpleQueue[tuple[str, str | None]] = SimpleQueue()
    for name in exports:
        Thread(
            target=lambda name: ended.put((name, _problem_of(exports[name], node))), args=[name], daemon=True
        ).start()
    for name, problem in (ended.get() for _ in exports):
        if problem == problems.get(name):
            continue
        if problem:
            problems[name] = problem
            node.log.write("warning", f"{name}: {problem}")
        else:
            del problems[name]
            node.log.write("info", f"{name}: works again")
        node.remember(memos.EXPORT_PROBLEMS, problems)
    return 0


if __name__ == "__main__":
    sys.exit(run_task(tasks.EXPORTER, _export))
