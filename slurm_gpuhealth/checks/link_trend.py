"""Find an NVLink whose counters grow over days while those of the node's other links do not.

The check `nvlink_errors` compares readings minutes apart, and so misses a slow rise. This check only ever warns, since
no test could show that the link is cured. Its thresholds are judgements, and have met only simulated hardware.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from slurm_gpuhealth.checks.links import ERRORS, RECOVERIES, by_link
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.readings import GpuReading

CHECK = "nvlink_trend"
_DAY = 86400
_WINDOW = 7 * _DAY
_QUIET = 2 * _DAY  # a link that has not grown for this long is well again
_FEWEST_DAYS = 3
_FEWEST_SIBLINGS = 3

# By GPU UUID. "last" has each link's count at the last reading, by counter. "growth" has, by "COUNTER LINK", one
# entry for each day on which it grew: when it last did, and by how much that day.
History = Mapping[str, Mapping[str, Any]]
Growth = list[list[float]]


class _Rule(NamedTuple):
    word: str
    least: int  # the least growth within the window that counts
    times: int  # and it must be this many times the growth that three in four of the node's links stay within


# Healthy links correct errors, at rates that differ widely. They hardly ever have to recover.
_RULES = {RECOVERIES: _Rule("recoveries", 10, 10), ERRORS: _Rule("errors", 10_000, 100)}


def _recent(growth: Growth, now: float) -> Growth:
    return [entry for entry in growth if abs(now - entry[0]) < _WINDOW]  # the clock may have stepped back


def _plus(growth: Growth, count: int, now: float) -> Growth:
    if growth and growth[-1][0] // _DAY == now // _DAY:
        return [*growth[:-1], [now, growth[-1][1] + count]]
    return [*growth, [now, count]]


def _of_one_gpu(past: Mapping[str, Any], counters: Mapping[str, int], now: float) -> dict[str, Any]:
    last = dict(past.get("last", {}))
    growth = {key: kept for key, days in past.get("growth", {}).items() if (kept := _recent(days, now))}
    for counter in _RULES.keys() & counters.keys():
        counts = {str(link): count for link, count in by_link(counters, counter).items()}
        # What a link had counted before the first reading may be months old.
        for link, count in counts.items() if counter in last else ():
            before = last[counter].get(link, 0)
            if grown := count - before if count >= before else count:  # a reset or a reboot starts it from 0
                growth[f"{counter} {link}"] = _plus(growth.get(f"{counter} {link}", []), grown, now)
        last[counter] = counts
    return {"last": last, "growth": growth}


def updated(history: History, gpus: Sequence[GpuReading], now: float) -> History:
    """Add a deep reading to the history. A GPU that gave no counters keeps what it had."""
    read = {
        gpu.gpu.uuid: _of_one_gpu(history.get(gpu.gpu.uuid, {}), gpu.counters, now)
        for gpu in gpus
        if gpu.gpu.uuid and gpu.counters and _RULES.keys() & gpu.counters.keys()
    }
    return {**history, **read}


def _standing_out(
    history: History, gpus: Sequence[GpuReading], counter: str, now: float
) -> Iterator[tuple[GpuReading, str]]:
    rule = _RULES[counter]
    links = [
        (gpu, link, _recent(history.get(gpu.gpu.uuid or "", {}).get("growth", {}).get(f"{counter} {link}", []), now))
        for gpu in gpus
        if counter in (gpu.counters or ())
        for link in range(len(gpu.nvlinks or ()))
    ]
    # A link that is not wired counts nothing, and would make every other stand out.
    totals = sorted(sum(count for _, count in days) for gpu, link, days in links if days or (gpu.nvlinks or ())[link])
    if len(totals) <= _FEWEST_SIBLINGS:
        return
    # Not the second highest: both ends of a link may be in this node, and one switch serves a link of every GPU.
    usual = totals[(len(totals) - 1) * 3 // 4]
    for gpu, link, days in links:
        total = sum(count for _, count in days)
        if len(days) >= _FEWEST_DAYS and now - days[-1][0] < _QUIET and total >= max(rule.least, rule.times * usual):
            others = f"at most {usual:,}" if usual else "none"
            yield gpu, f"link {link} had {total:,} {rule.word} on {len(days)} days, and most other links had {others}"


def judge(history: History, gpus: Sequence[GpuReading], now: float) -> Iterator[Finding]:
    """Yield one warning for each GPU that has such a link."""
    found = [one for counter in _RULES for one in _standing_out(history, gpus, counter, now)]
    for gpu in gpus:
        if said := [text for other, text in found if other is gpu]:
            more = f" ({len(said) - 1} more like it)" if said[1:] else ""
            yield Finding(CHECK, Status.WARNING, said[0] + more, gpu.gpu, evidence="; ".join(said))
