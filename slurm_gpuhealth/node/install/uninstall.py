"""Take gpuhc out of service on this machine. It resumes no node, and deletes neither the config nor the history."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth import process
from slurm_gpuhealth.config.load import ConfigFile, node_name
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import ConfigError, GpuhcError, LockBusy, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.incidents import Event, Phase
from slurm_gpuhealth.model.runs import Step
from slurm_gpuhealth.node.gaps import queue as gap_queue
from slurm_gpuhealth.node.health import warnings
from slurm_gpuhealth.node.incident import withholding
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.put_back import gpu_settings, restore
from slurm_gpuhealth.node.runtime import processes
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.spares.steps import release_all
from slurm_gpuhealth.node.telemetry import extra_field
from slurm_gpuhealth.policy import extra, isolation, notes, outcomes, reasons, transitions
from slurm_gpuhealth.policy.ownership import Owner, owner
from slurm_gpuhealth.policy.warnings import may_replace
from slurm_gpuhealth.slurm import gap_jobs
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.sources import preflight_flag

_PATIENCE = 120
_UNIT = "gpuhc-watch.service"


class Removal(NamedTuple):
    stopped: list[str]
    comments: list[str]  # the nodes whose Comment was cleared
    drains: dict[str, str]  # our reasons, by node
    faults: dict[str, str]  # by node: this machine's open faults that have no drain of ours in Slurm
    problems: list[str]


def _at_work(file: str | None) -> list[processes.Detached]:
    only = os.environ.get("SLURMD_NODENAME")
    return [found for found in processes.detached(file) if only in (None, found.node)]


def _names(config: Config, file: str | None) -> set[str]:
    """Return Slurm's names for this machine.

    A shell has no SLURMD_NODENAME, and the host name may not be a node name.
    """
    names = {config.node, *(found.node for found in _at_work(file))}
    with suppress(SlurmError):
        if "SLURMD_NODENAME" not in os.environ:
            names.update(Slurm(config.paths, Deadline.after(15)).aliases())
    return names


def _disable_watcher(config: Config) -> bool:
    """Stop and disable the watcher's unit. Return whether systemd will leave it stopped."""
    try:
        systemctl = process.find_program("systemctl", config.paths.systemctl)
        return process.run([systemctl, "disable", "--now", _UNIT], Deadline.after(_PATIENCE)).code == 0
    except GpuhcError:
        return True


def _stop_processes(file: str | None, nodes: Mapping[str, Node], removal: Removal) -> None:
    """Stop our background processes with SIGTERM, after giving a reset or a site repair time to finish.

    A signal is used because a worker that ends its run by itself may resume the node.
    """
    deadline, patience, signalled = Deadline.after(2 * _PATIENCE), Deadline.after(_PATIENCE), set()
    while (running := _at_work(file)) and not deadline.expired:
        for pid, module, name in running:
            run = nodes[name].store.active_run() if module == "worker" and name in nodes else None
            may_finish = run and run.step in (Step.RESET, Step.SITE) and not patience.expired
            if pid not in signalled and not may_finish:
                signalled.add(pid)
                removal.stopped.extend({module} - set(removal.stopped))
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
        time.sleep(0.05)
    removal.problems.extend(f"gpuhc's {module} process ({pid}) has not stopped" for pid, module, _ in running)


def _end_run(node: Node, removal: Removal) -> None:
    node.lock("worker", Deadline.after(5)).close()
    node.lock("diag", Deadline.after(_PATIENCE)).close()
    with IncidentManager(node, None, Deadline.after(_PATIENCE)) as manager:
        runs = node.store.unfinished_runs()
        was_repairing = node.config.recovery.after_repair and any(run.step.is_repair for run in runs)
        if was_repairing or (manager.incident and manager.incident.owes_after_repair):
            removal.problems.append(f"a repair of {node.name} was cut short; run recovery.after_repair by hand")
        for run in runs:
            node.commit(run=run._replace(step=Step.DONE, outcome=outcomes.UNINSTALLED))
        if manager.incident and runs and runs[0].step is not Step.QUEUED:
            manager.update(transitions.result_noted(manager.incident, outcomes.UNINSTALLED, None))
            with suppress(SlurmError):  # so that the reason no longer says that it is under test
                if owner(state := manager.read_slurm()) is Owner.US:
                    manager.sync_drain(state)


def _end_withholding(node: Node, removal: Removal) -> None:
    """Drain a node that has a withheld GPU, since no hook would keep jobs off it once its placeholder job has ended."""
    try:
        with IncidentManager(node, None, Deadline.after(_PATIENCE)) as manager:
            if (current := withholding.load(node)) and current.step is not isolation.Step.DONE:
                manager.end_withholding(isolation.End.TURNED_OFF)
                manager.sync_drain(manager.read_slurm())
    except (LockBusy, SlurmError) as error:
        removal.problems.append(f"{node.name} has a withheld GPU, and could not be drained: {error}")


def _tidy(node: Node, removal: Removal) -> None:
    _end_withholding(node, removal)
    if problem := gap_queue.withdraw(node):
        removal.problems.append(f"{problem}; cancel the sweep's job with scancel")
    try:
        _end_run(node, removal)
    except LockBusy as error:
        removal.problems.append(f"a worker or a test has not stopped: {error}")
    if problem := restore.start_again(node, Deadline.after(_PATIENCE)):
        removal.problems.append(f"{problem}; start that by hand")
    if problem := gpu_settings.put_back(node):
        removal.problems.append(f"{problem}; set that by hand")
    if problem := release_all(node, Deadline.after(_PATIENCE)):
        removal.problems.append(f"{problem}; see scontrol show reservation")
    node.commit(Event("uninstall", "the hooks check nothing from now on"))
    warnings.withdraw(node)
    extra_field.withdraw(node)
    preflight_flag.withdraw(node.name)
    if (incident := node.store.incident()) and incident.phase is Phase.OPEN and not incident.has_no_fault_or_hold:
        removal.faults[node.name] = reasons.compose(incident)
    if node.exporter:  # a running exporter would write the metrics file again
        node.exporter.wait(Deadline.after(_PATIENCE))
    try:
        if node.config.prometheus.textfile:  # a stale file would keep its alerts firing
            os.unlink(node.config.prometheus.textfile)
    except FileNotFoundError:
        pass
    except OSError as error:
        removal.problems.append(f"cannot remove {error.filename}: {error.strerror}")


def _clear_slurm(config: Config, names: Collection[str], removal: Removal) -> None:
    """Clear our Comments and Extra keys in Slurm, and list our drains in `removal`.

    On a head node this covers every node, since a node that is down or reimaged cannot clear its own Comment.
    """
    slurm = Slurm.for_command(config)
    nodes = slurm.nodes()
    removal.drains.update({name: state.reason for name, state in nodes.items() if owner(state) is Owner.US})
    if config.sweep.mode == "job" and nodes.keys().isdisjoint(names):
        gap_jobs.cancel_on_all_nodes(slurm)
    for name in removal.drains:
        removal.faults.pop(name, None)
    for state in [nodes[name] for name in names if name in nodes] or nodes.values():
        if state.comment and may_replace(state.comment) and may_replace(slurm.node(state.name).comment):
            slurm.update(state.name, "Comment=")
            removal.comments.append(state.name)
        if keys := extra.ours(state.extra).keys() - set(notes.KEYS):  # a note is the administrator's
            slurm.update(state.name, f"Extra={extra.merged(slurm.node(state.name).extra, dict.fromkeys(keys, ''))}")


def stand_down(file: str | None, hooks: Collection[str]) -> Removal:
    """Stop gpuhc's processes, undo its changes, and return what was done. A step that fails does not stop the rest.

    Disarm the hooks first, or they would start the processes again.
    """
    removal = Removal([], [], {}, {}, [])
    try:
        settings, is_read = ConfigFile(file), True
    except ConfigError as error:
        settings, is_read = ConfigFile(None), False
        removal.problems.append(
            f"without its config, gpuhc cannot restart services, clear Comments or list drains: {error}"
        )
    config = settings.for_node(node_name())
    is_disabled = _disable_watcher(config)
    processes.wait_for_hooks(hooks, Deadline.after(_PATIENCE))  # a running hook can still start a worker
    names = _names(config, file) if is_read else set()
    configs = (settings.for_node(name) for name in names)
    nodes = {own.node: Node(own, "uninstall") for own in configs if os.path.isdir(own.state_dir)}
    _stop_processes(file, nodes, removal)
    if "watch" in removal.stopped and not is_disabled:
        removal.problems.append(f"systemctl could not disable {_UNIT}, and may start the watcher again")
    for node in nodes.values():
        _tidy(node, removal)
    try:
        if is_read:
            _clear_slurm(config, names, removal)
    except SlurmError as error:
        removal.problems.append(f"cannot clear gpuhc's Comments or list its drains in Slurm: {error}")
    return removal
