from __future__ import annotations

import time
from typing import Annotated

import typer

from slurm_gpuhealth.cli import advise_view, common
from slurm_gpuhealth.config import values
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet import failure_rate
from slurm_gpuhealth.fleet.failure_rate import Known
from slurm_gpuhealth.fleet.selection import MAX_NODES
from slurm_gpuhealth.policy import advice
from slurm_gpuhealth.policy.advice import DAY, Advice, Job

_COST = values.duration(0.001, DAY, ", which is 1d")
_RESTART = values.duration(0, DAY, ", which is 1d")
_MTBF = values.duration(1, 10_000 * DAY, ", which is 10000d")
_RECOVERY = values.duration(1, 100 * DAY, ", which is 100d")


def _confidence(text: str) -> float:
    try:
        if 0.5 <= (share := round(values.share(text), 12)) <= 0.9999:
            return share
    except ValueError:
        pass
    raise ValueError(f'{values.shown(text)} is not from 50% to 99.99%; write one such as "95%"')


def _as_json(job: Job, made: Advice, known: Known | None, confidence: float) -> dict[str, object]:
    plan = made.plan
    return {
        "nodes": job.nodes,
        "checkpoint_cost_seconds": job.checkpoint_cost,
        "restart_cost_seconds": job.restart_cost,
        "confidence": confidence,
        "mtbf": made.mtbf._asdict(),
        "interval_seconds": plan.interval,
        "lost": plan.lost._asdict(),
        "first_order": {"holds": plan.first_order_holds, "lost": plan.first_order_lost},
        "best": {"interval_seconds": plan.best_interval, "lost": plan.best_lost},
        "spares": made.spares._asdict(),
        "history": known and {"from": known.origin, **known.rate._asdict()},
    }


def advise(
    context: typer.Context,
    checkpoint_cost: Annotated[str, typer.Option(metavar="TIME", help="How long a checkpoint stalls the job.")],
    nodes: Annotated[
        int | None, typer.Option("--nodes", "-N", metavar="N", help="How many nodes the job runs on.")
    ] = None,
    restart_cost: Annotated[
        str, typer.Option(metavar="TIME", help="The time from a failure until work goes on.")
    ] = "0s",
    mtbf: Annotated[
        str | None, typer.Option(metavar="TIME", help="The whole job's mean time between failures, if you know it.")
    ] = None,
    recovery_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a failed node is out on average, if you know it.")
    ] = None,
    confidence: Annotated[
        str, typer.Option(metavar="SHARE", help="The confidence of the MTBF's range and of the spares.")
    ] = "95%",
    pool_for: Annotated[
        int | None, typer.Option(metavar="N", help="How many nodes share the pool of spares. By default, all.")
    ] = None,
    block_size: Annotated[int | None, typer.Option(metavar="N", help="How many nodes a topology block has.")] = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if nodes is None and mtbf is None:
        raise UsageError("give the job's size, as in --nodes 64, or its MTBF, as in --mtbf 2h")
    job = Job(
        None if nodes is None else common.parsed("--nodes", values.integer(1, MAX_NODES), nodes),
        common.parsed("--checkpoint-cost", _COST, checkpoint_cost),
        common.parsed("--restart-cost", _RESTART, restart_cost),
        None if mtbf is None else common.parsed("--mtbf", _MTBF, mtbf),
        None if recovery_time is None else common.parsed("--recovery-time", _RECOVERY, recovery_time),
    )
    share = common.parsed("--confidence", _confidence, confidence)
    serves, block = (
        None if count is None else common.parsed(option, values.integer(1, MAX_NODES), count)
        for option, count in (("--pool-for", pool_for), ("--block-size", block_size))
    )
    file = common.readable_config(context, config, loss="the fleet's own rate cannot be found")
    known = failure_rate.find(file, time.time(), common.warn)
    rate = known.rate if known else None
    made = advice.advise(job, rate, share)
    serves = serves or (rate.nodes if rate else None)
    if block and not serves:
        raise UsageError("the fleet's size is not known, so --block-size needs it, as in --pool-for 512")
    pool = advice.pool(job, rate, share, serves, block) if serves else None
    if as_json:
        common.print_json(**_as_json(job, made, known, share), pool=pool and pool._asdict())
    else:
        print(advise_view.text(job, made, known, share, pool))
