"""The fleet's failure rate. Root computes it from the archive, and writes it where job owners can read it.

It is one rate for all kinds of node. It counts every fault, even one that lets a job finish, and nothing that gpuhc
does not see, such as a program's crash. Days that a live node spent in an earlier dry run make the rate too low.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from slurm_gpuhealth.config.load import ConfigFile, node_name
from slurm_gpuhealth.errors import StoreError
from slurm_gpuhealth.export.report.common_causes import counted_once
from slurm_gpuhealth.export.report.figures import History, of_node
from slurm_gpuhealth.export.report.outages import CLOSED, FAILURE, OPEN, outages
from slurm_gpuhealth.export.report.period import DAY, HOUR, Period
from slurm_gpuhealth.model.failure_rate import FleetRate
from slurm_gpuhealth.store import shared_rate
from slurm_gpuhealth.store.archive import FILE_NAME, Archive, open_archive

WINDOW = 90 * DAY
STALE = 14 * DAY
ARCHIVE, RECORD_DIR = "archive", "record_dir"

Warn = Callable[[str], None]


class Known(NamedTuple):
    rate: FleetRate
    origin: str


def measure(archive: Archive, config: ConfigFile, period: Period) -> FleetRate | None:
    """Compute the failure rate, counting failures and node-days as the report does. None if there is no node-day."""
    ledger, fetched = archive.ledger, archive.fetched()
    nodes, out = [], []
    # Under dry_run a node has days and opens no incident, so it would seem never to fail.
    live = [name for name in fetched if not config.for_node(name).dry_run]
    # A day more, so that an incident that was rebuilt in the period is joined to the one that was lost before it.
    by_node = {name: list(outages(ledger.incidents(name, period.start - DAY), fetched[name])) for name in live}
    for name, known in counted_once(by_node).items():
        node = of_node(History(name, outages=known, days=ledger.days(name, period.first_day)), period)
        if node.days:
            nodes.append(node)
            out += [one for one in node.outages if one.kind == FAILURE and one.ending in (CLOSED, OPEN)]
    if not nodes:
        return None
    return FleetRate(
        start=period.start,
        as_of=max(fetched[node.name] for node in nodes),
        nodes=len(nodes),
        node_days=sum(node.days for node in nodes),
        failures=sum(node.observed_failures for node in nodes),
        recovered=sum((one.is_new or one.is_victim) and one.ending == CLOSED for one in out),
        seconds_out=HOUR * sum(period.hours_within(one.start, one.end) for one in out),
    )


def _outranks(shared: FleetRate, own: FleetRate, now: float) -> bool:
    """Whether the shared rate is better than this archive's own.

    Any node on which root once ran `gpuhc history` has an archive, which may be old or cover only a few nodes.
    """
    if now - own.as_of > STALE:
        return shared.as_of > own.as_of
    return now - shared.as_of < STALE and shared.nodes > 2 * own.nodes


def share(archive: Archive, config: ConfigFile, now: float, warn: Warn) -> Known | None:
    """Compute the rate from the whole archive, publish it in jobs.record_dir, and return it.

    A better rate that is already published is returned instead. Return None if the archive has no node-day.
    """
    if not (own := measure(archive, config, Period.last(WINDOW, now))):
        return None
    if folder := config.for_node(node_name()).jobs.record_dir:
        with suppress(StoreError):  # the write repairs it, or says what is wrong
            if (shared := shared_rate.read(folder)) and _outranks(shared, own, now):
                return Known(shared, RECORD_DIR)
        try:
            shared_rate.write(folder, own)
        except StoreError as error:
            warn(f"{error}; the failure rate that job owners see was not updated")
    return Known(own, ARCHIVE)


def _from_archive(state_dir: str, config: ConfigFile, now: float, warn: Warn) -> Known | None:
    # Opening would create an archive on a node that has none.
    if not os.access(os.path.join(state_dir, FILE_NAME), os.R_OK | os.W_OK):
        return None
    try:
        with open_archive(state_dir, warn) as archive:
            return share(archive, config, now, warn)
    except StoreError as error:
        warn(str(error))
        return None


def find(config: ConfigFile, now: float, warn: Warn) -> Known | None:
    """Return the best failure rate that this user can read, without asking Slurm or any node."""
    own = config.for_node(node_name())
    known = _from_archive(own.state_dir, config, now, warn)
    if not known and own.jobs.record_dir:
        try:
            shared = shared_rate.read(own.jobs.record_dir)
            known = Known(shared, RECORD_DIR) if shared else None
        except StoreError as error:
            warn(f"{error}; going on without it")
    if known and (age := now - known.rate.as_of) > STALE:
        warn(f"the fleet's history is {age / DAY:.0f} days old; run gpuhc report as root to update it")
    return known
