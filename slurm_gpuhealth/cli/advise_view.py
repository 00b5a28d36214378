"""The advice in words. Each figure says where it comes from."""

from __future__ import annotations

import textwrap
import time

from slurm_gpuhealth.fleet.failure_rate import ARCHIVE, Known
from slurm_gpuhealth.model.text import counted
from slurm_gpuhealth.policy import advice
from slurm_gpuhealth.policy.advice import DAY, Advice, Job, Mtbf, Pool
from slurm_gpuhealth.policy.lost_time import Plan

_LABEL, _WIDTH = 13, 79
_META = f"{advice.PUBLISHED_RATE} failures per 1,000 node-days on Meta's RSC-1 (Kokolis et al., arXiv 2410.21680)"


def _span(seconds: float) -> str:
    for unit, size, least in (("days", DAY, 2 * DAY), ("h", 3600, 7200), ("min", 60, 120)):
        if seconds >= least:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.3g} s"


def _seconds(seconds: float) -> str:
    """Format a duration in seconds too, so that it can be copied into a job's settings."""
    return f"{seconds:.0f} s ({_span(seconds)})" if seconds >= 120 else _span(seconds)


def _history(known: Known) -> str:
    rate, where = known.rate, "the archive" if known.origin == ARCHIVE else "failure-rate.json"
    day = time.strftime("%F", time.localtime(rate.as_of))
    return f"{counted(rate.failures, 'failure')} in {counted(rate.node_days, 'node-day')} ({where}, as of {day})"


def _source(mtbf: Mtbf, known: Known | None, percent: str) -> str:
    if mtbf.source == advice.GIVEN:
        return "From --mtbf."
    if not known:
        return (
            f"From a published rate: {_META}. "
            "No history of this fleet is available; it is collected when root runs gpuhc report."
        )
    rate = f"{mtbf.failures_per_1000_node_days:.3g} per 1,000 node-days"
    if mtbf.source == advice.FLEET:
        return f"From this fleet: {_history(known)}, which is {rate}."
    if mtbf.source == advice.PUBLISHED:
        return f"From a published rate: {_META}. This fleet's history has too few failures: {_history(known)}."
    return (
        f"From this fleet's {percent} limit, {rate}. Its {_history(known)} are too few for an estimate, "
        f"but rule out the published {_META}."
    )


def _checkpoint(job: Job, plan: Plan) -> list[str]:
    lines = [
        f"every {_seconds(plan.interval)} of work",
        f"The Young/Daly interval for a checkpoint of {_span(job.checkpoint_cost)}.",
    ]
    if not plan.first_order_holds:
        lines.append(
            "That first-order formula does not hold here: a checkpoint or a restart takes too much of the MTBF. "
            f"The exact model is best at {_seconds(plan.best_interval)}, and loses {plan.best_lost:.1%}."
        )
    return lines


def _lost(job: Job, plan: Plan) -> list[str]:
    lost = plan.lost
    parts = f"{lost.checkpoints:.1%} in checkpoints, {lost.redone:.1%} in work done again"
    restarts = f", {lost.restarts:.1%} in restarts." if job.restart_cost else ". Give --restart-cost to count restarts."
    return [f"{lost.total:.1%} of the wall time, or {_span(lost.total * DAY)} a day", parts + restarts]


def _spares(made: Advice, known: Known | None, percent: str) -> list[str]:
    spares = made.spares
    source = {
        advice.GIVEN: "from --recovery-time",
        advice.FLEET: f"from this fleet's {known.rate.recovered if known else 0:,} recoveries",
        advice.PUBLISHED: "as published in StepFun's InfiniteHBD trace; give --recovery-time for your own",
    }[spares.recovery_source]
    more = spares.nodes_at_low_mtbf not in (None, spares.nodes)
    return [
        f"{spares.nodes:,}, enough {percent} of the time"
        + (f" ({spares.nodes_at_low_mtbf} at the low end of the MTBF)" if more else ""),
        f"On average {spares.mean_out:,.2f} are out, each for {_span(spares.recovery_seconds)}, {source}. "
        "Failures that come together need more.",
    ]


def _pool(pool: Pool, percent: str) -> list[str]:
    whole = f"{pool.spares:,} for {counted(pool.serves, 'node')}"
    each = f": {pool.per_block:,} in each block of {pool.block_size:,}" if pool.block_size else ""
    use = "Put this many nodes in the jobs.spares reservation, which all jobs share."
    return [f"{whole}{each}, enough {percent} of the time", use]


def text(job: Job, made: Advice, known: Known | None, confidence: float, pool: Pool | None = None) -> str:
    mtbf, percent = made.mtbf, f"{100 * confidence:g}%"
    size = f" on {counted(job.nodes, 'node')}" if job.nodes else ""
    limits = f" ({percent} confidence: {_span(mtbf.low)} to {_span(mtbf.high)})" if mtbf.low and mtbf.high else ""
    parts = {
        "Job's MTBF": [f"{_span(mtbf.seconds)}{size}{limits}", _source(mtbf, known, percent)],
        "Checkpoint": _checkpoint(job, made.plan),
        "Lost time": _lost(job, made.plan),
        "Spare nodes": _spares(made, known, percent),
    }
    if pool:
        parts["Spare pool"] = _pool(pool, percent)
    lines = []
    for label, paragraphs in parts.items():
        wrapped = [line for one in paragraphs for line in textwrap.wrap(one, _WIDTH - _LABEL, break_on_hyphens=False)]
        lines += [f"{'' if number else label:{_LABEL}}{line}" for number, line in enumerate(wrapped)]
    return "\n".join(lines)
