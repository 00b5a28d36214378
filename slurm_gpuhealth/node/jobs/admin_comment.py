"""Our entries in a job's AdminComment."""

from __future__ import annotations

import json
import re
from contextlib import suppress

from slurm_gpuhealth.policy.ownership import PREFIX

_IN_COMMENT = 5
_SEPARATOR = " | "


def with_entry(before: str, text: str) -> str:
    """Return the AdminComment with `text` added. Where a site keeps a JSON object there, it goes under "gpuhc"."""
    with suppress(ValueError):
        if isinstance(fields := json.loads(before), dict):
            return json.dumps({**fields, "gpuhc": _appended(str(fields.get("gpuhc", "")), text)}, ensure_ascii=False)
    return _appended(before, text)


def _appended(before: str, text: str) -> str:
    """Other people's entries are kept. Of ours, only the last few and the latest count of requeues are kept."""
    parts = [*filter(None, before.split(_SEPARATOR)), PREFIX + text]
    ours = [part for part in parts if part.startswith(PREFIX)]
    kept = {*ours[-_IN_COMMENT:], *[part for part in ours if requeues(part)][-1:]}
    return _SEPARATOR.join(part for part in dict.fromkeys(parts) if part in kept or part not in ours)


def requeue_entry(count: int, limit: int) -> str:
    """Return the entry for a job's `count`th requeue. `requeues` parses it, so its words must not change."""
    return f"requeued the job ({count} of at most {limit})"


def requeues(comment: str) -> int:
    """Return how often gpuhc has requeued the job, according to its AdminComment.

    Slurm's own count includes preemptions. The AdminComment can be trusted, since only root can write it.
    """
    return max(map(int, re.findall(r"gpuhc: requeued the job \(([0-9]+) of", comment)), default=0)


def as_plain_entry(text: str) -> str:
    """Return text that quotes a user, changed so that no part of it reads as another entry."""
    return text.replace("|", "/").replace(PREFIX, "gpuhc ")
