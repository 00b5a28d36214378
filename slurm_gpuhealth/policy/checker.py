"""What a node's health check reports in the Extra field, so that one Slurm call shows the unprotected nodes."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import extra, pacing

LIVE, DRY_RUN, PAUSED = "live", "dry-run", "paused"
MODES = (LIVE, DRY_RUN, PAUSED)
BROKEN = "broken"  # the hook's wrapper puts this in place of the mode when Python fails
_DAY = 86400
_LATE = 3600


class Checker(NamedTuple):
    """Each field is one key. Values that are alike on many nodes let sinfo fold them."""

    mode: str = ""
    day: str = ""  # of the last health check
    until: str = ""  # when the pause ends, in seconds since 1970
    blind: str = ""  # a check that could not run
    would: str = ""  # in a dry run, the fault for which the node would be drained


def read(text: str) -> Checker:
    values = extra.ours(text)
    return Checker(*(values.get(key, "") for key in Checker._fields))


def day_of(node: str, now: float) -> str:
    """Each node's day begins at a moment of its own, so that the fleet does not write at midnight."""
    return time.strftime("%F", time.gmtime(now - pacing.position(node) * _DAY))


def is_silent(node: str, checker: Checker, now: float) -> bool:
    return checker.day < day_of(node, now - _LATE)


def steadied(wanted: Mapping[str, str], shown: Mapping[str, str]) -> dict[str, str]:
    """Keep a finding as it is shown if only its figures have changed, as a temperature does every minute."""

    def shape(text: str) -> str:
        return re.sub(r"\b[0-9]+", "", text)

    kept = {key: shown[key] for key in ("blind", "would") if key in shown and shape(shown[key]) == shape(wanted[key])}
    return {**wanted, **kept}
