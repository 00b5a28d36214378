"""Counters that only grow. The store drops old events and jobs, so each is stored with the last row that it counted."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from slurm_gpuhealth.checks.catalog import table
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.node.jobs import usage
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.sources import host
from slurm_gpuhealth.store import results

OTHER = "other"
MAX_UNLISTED = 16  # how many codes outside the catalog get a count of their own
_SIGHTINGS = ("notice", "warning", "fault")
_BATCH = 2000


class EventCounts(NamedTuple):
    number: int  # the number of the last event counted
    kinds: Mapping[str, int]
    xids: Mapping[str, int]  # by code
    slots: Mapping[str, int]  # XIDs by PCI address
    first_counted: Mapping[str, float]  # when each code was first counted


def _xids(event: Event) -> Iterator[tuple[str, str]]:
    """Yield the code and PCI address of each XID in the event, including the XIDs that were merged into their cause.

    So XIDs count as the history has them: a burst of one code on one GPU is one event, and so is a fault that repeats
    while its incident is open.
    """
    if event.finding and event.kind in _SIGHTINGS:
        for location in dict.fromkeys((event.finding.location, *event.finding.related)):
            if found := re.fullmatch(r"xid([0-9]+) ?(.*)", location):
                yield found[1], found[2]


def _capped(code: str, counted: Mapping[str, int]) -> str:
    if code in counted or int(code) in table("xid"):
        return code
    unlisted = sum(known != OTHER and int(known) not in table("xid") for known in counted)
    return code if unlisted < MAX_UNLISTED else OTHER


def events(node: Node) -> EventCounts:
    """Add the new events to the stored counts, and return the counts. The caller holds the exporter's lock."""
    before = EventCounts(*node.recall(memos.EVENT_COUNTS))
    number, kinds, xids, slots = before.number, Counter(before.kinds), Counter(before.xids), Counter(before.slots)
    # A diskless node gets its old events back without their counts, which must not look like a burst of new ones.
    oldest = 0 if number else time.time() - host.uptime()
    while batch := node.store.events_after(number, _BATCH):
        number = batch[-1][0]
        for event in (event for _, event in batch if event.time >= oldest):
            kinds[event.kind] += 1
            for code, address in _xids(event):
                xids[_capped(code, xids)] += 1
                slots[address] += 1
    counts = EventCounts(number, kinds, xids, slots, {**dict.fromkeys(xids, time.time()), **before.first_counted})
    if number != before.number:
        node.remember(memos.EVENT_COUNTS, counts)
    return counts


def gpu_seconds(node: Node, running: Sequence[Job]) -> float:
    """Update and return the total GPU-seconds that jobs have held.

    List `running` before this call, so that a job that ends meanwhile appears in both lists instead of in neither.
    """
    before = node.recall(memos.JOB_SECONDS)
    number, total, credited = before
    ended, now = node.store.database.do(lambda db: results.jobs_ended_after(db, number)), time.time()
    spans = {usage.key(job): (job, now) for job in running}
    spans |= {usage.key(job): (job, end) for _, job, end in ended}
    # Seconds already counted are kept, even if the clock is set back or the job's Epilog never runs.
    used = {key: max(credited.get(key, 0), len(job.gpus) * (end - job.started)) for key, (job, end) in spans.items()}
    total += sum(seconds - credited.get(key, 0) for key, seconds in used.items())
    after = [ended[-1][0] if ended else number, total, {key: used[key] for key in map(usage.key, running)}]
    if after != before:
        node.remember(memos.JOB_SECONDS, after)
    return float(total)
