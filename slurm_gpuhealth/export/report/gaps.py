"""Find nodes whose job records are incomplete, so that a partial total is not mistaken for the full one.

Some gaps cannot be seen: jobs whose Prolog or Epilog did not run, and records that a node dropped before a fetch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_gpuhealth.export.report.period import DAY
from slurm_gpuhealth.store.archive import Archive

NEVER_FETCHED, NOT_FETCHED, DROPPED = "never fetched", "not fetched since", "dropped before"


class Gap(NamedTuple):
    node: str
    why: str
    time: float | None


def gaps(archive: Archive, nodes: Iterable[tuple[str, str | None]], start: float, end: float, now: float) -> list[Gap]:
    """Return the gaps in the nodes' job records. `nodes` has each name with the error of its fetch, if any."""
    fetched = archive.fetched()

    def of(node: str, error: str | None) -> Iterator[Gap]:
        if (when := fetched.get(node)) is None:
            yield Gap(node, NEVER_FETCHED, None)
        # An archive is always a little behind the present. Up to a day behind is not reported as a gap.
        elif when < end and (error or end < now or when < now - DAY):
            yield Gap(node, NOT_FETCHED, when)
        if oldest := archive.ledger.job_records_dropped(node, start):
            yield Gap(node, DROPPED, oldest)

    return [gap for node, error in nodes for gap in of(node, error)]
