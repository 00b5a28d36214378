"""Choose the nodes of a report, and read their current state."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_gpuhealth.config.load import ConfigFile
from slurm_gpuhealth.errors import ProgramError, SlurmError, UsageError
from slurm_gpuhealth.export.report.downtimes import Accounting
from slurm_gpuhealth.export.report.gather import GONE, UNPROTECTED, Present
from slurm_gpuhealth.fleet import history
from slurm_gpuhealth.fleet.checkers import with_checker
from slurm_gpuhealth.fleet.next_step import NODE
from slurm_gpuhealth.fleet.powered_down import is_off
from slurm_gpuhealth.fleet.selection import expand
from slurm_gpuhealth.fleet.status import status_of
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy import extra
from slurm_gpuhealth.policy.ownership import Owner
from slurm_gpuhealth.slurm import accounting
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.store.archive import Archive


class Surveyed(NamedTuple):
    present: list[Present]
    powered_down: list[str]


def present_of(config: ConfigFile, state: NodeState, error: str | None) -> Present:
    status = status_of(state, lambda name: config.for_nodes_like(name).recovery)
    is_serving = status.owner is Owner.NOBODY and status.total != "other"
    status = with_checker(status, state, lambda name: config.for_nodes_like(name).warnings.extra, time.time())
    return Present(
        name=state.name,
        group=UNPROTECTED if is_serving and status.checker else status.total,
        label=status.label,
        reason=status.reason or "; ".join(status.warnings) or None,
        next_step=status.next_step and status.next_step.replace(NODE, state.name),
        partitions=state.partitions,
        gres=state.gpus,
        drained=state.drained,
        error=error,
        note=extra.read(state.extra, "note") or None,
        since=status.since,
        by_others=status.owner is Owner.OTHER,
        checker=status.checker,
    )


def read_accounting(slurm: Slurm, since: float, warn: Callable[[str], None]) -> Accounting:
    try:
        return Accounting(accounting.downtimes(slurm, since))
    except SlurmError as error:
        warn(f"{error}; the report does not have the outages in Slurm's accounting")
        return Accounting(error=str(error))


def _without_slurm(archive: Archive, lists: Sequence[str]) -> list[Present]:
    archived = archive.fetched()
    names = expand(lists) if lists else sorted(archived)
    if unknown := [name for name in names if name not in archived]:
        raise UsageError(f"the archive has no records of {unknown[0]}, and Slurm does not answer")
    return [Present(name) for name in names]


def survey(
    transport: Transport,
    archive: Archive,
    lists: Sequence[str],
    partition: str | None,
    offline: bool,
    warn: Callable[[str], None],
) -> Surveyed:
    """Return the current state of the chosen nodes. Unless `offline`, also bring the archive up to date."""
    try:
        states, gone = history.choose(transport, archive, lists, partition)
        gres = transport.slurm.gpu_counts()
    except (SlurmError, ProgramError) as error:
        if not offline or partition is not None:
            raise
        warn(f"{error}; the report does not show the present state of the nodes")
        return Surveyed(_without_slurm(archive, lists), [])
    states = [state._replace(gpus=gres.get(state.name, 0)) for state in states]
    if not lists and any(state.gpus for state in states):  # a cluster may have no GRES at all
        states = [state for state in states if state.gpus or archive.gpus(state.name)]
    errors = {} if offline else history.fetch(transport, archive, [state for state in states if not is_off(state)], ())
    present = [present_of(transport.config, state, errors.get(state.name)) for state in states]
    present += [Present(name, GONE, "no longer in Slurm") for name in gone]
    return Surveyed(present, [state.name for state in states if is_off(state)])
