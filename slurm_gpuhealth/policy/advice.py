"""Estimate a job's MTBF, checkpoint interval and spare nodes from failure rates. Times are in seconds.

A job's MTBF is 1 / (nodes * a node's failure rate). The rate is the fleet's own once it has had ENOUGH failures. Until
then it is the published rate, moved to the nearer end of the fleet's confidence interval if it lies outside that.
Real failures come in bursts, so a large job needs more spares than this model gives; benchmarks/spares.py measures it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from slurm_gpuhealth.model.failure_rate import FleetRate
from slurm_gpuhealth.policy import lost_time, poisson

DAY = 86400
# With fewer failures than this, the ends of a 95% interval lie about a factor of 4 or more apart.
ENOUGH = 10
# Failures per 1,000 node-days of Meta's RSC-1: Kokolis et al., HPCA 2025, arXiv 2410.21680.
# Its nodes have eight A100s. Their RSC-2 had 2.34, so this is only a rough guide.
PUBLISHED_RATE = 6.5
# The mean time out of service in StepFun's InfiniteHBD trace, arXiv 2502.03885; benchmarks/spares.py counts it.
PUBLISHED_RECOVERY = 6.1 * DAY

GIVEN, FLEET, PUBLISHED, FLEET_LIMIT = "given", "fleet", "published", "fleet-limit"


class Job(NamedTuple):
    nodes: int | None  # needed unless there is an `mtbf`
    checkpoint_cost: float
    restart_cost: float = 0
    mtbf: float | None = None
    recovery_time: float | None = None


class Mtbf(NamedTuple):
    source: str
    seconds: float
    low: float | None = None  # the confidence interval, for the source FLEET
    high: float | None = None
    failures_per_1000_node_days: float | None = None


class Spares(NamedTuple):
    nodes: int
    nodes_at_low_mtbf: int | None
    mean_out: float
    recovery_seconds: float
    recovery_source: str


class Pool(NamedTuple):
    """The size of `jobs.spares`."""

    serves: int  # nodes
    spares: int
    block_size: int | None = None
    per_block: int | None = None


class Advice(NamedTuple):
    mtbf: Mtbf
    plan: lost_time.Plan
    spares: Spares


def _mtbf(nodes: int, fleet: FleetRate | None, confidence: float) -> Mtbf:
    def seconds(rate: float) -> float:
        return 1000 * DAY / (rate * nodes)

    rate = PUBLISHED_RATE
    if fleet:
        lowest, highest = (1000 * count / fleet.node_days for count in poisson.interval(fleet.failures, confidence))
        if fleet.failures >= ENOUGH:
            rate = 1000 * fleet.failures / fleet.node_days
            return Mtbf(FLEET, seconds(rate), seconds(highest), seconds(lowest), rate)
        # Few failures can still rule the published rate out, as 2 in 50,000 node-days do.
        rate = min(max(rate, lowest), highest)
    return Mtbf(PUBLISHED if rate == PUBLISHED_RATE else FLEET_LIMIT, seconds(rate), failures_per_1000_node_days=rate)


def _recovery(job: Job, fleet: FleetRate | None) -> tuple[float, str]:
    if job.recovery_time is not None:
        return job.recovery_time, GIVEN
    if fleet and fleet.recovered >= ENOUGH:
        # Open failures count towards the time but not the recoveries. Leaving them out would miss the long repairs,
        # which are what use up the spares.
        return fleet.seconds_out / fleet.recovered, FLEET
    return PUBLISHED_RECOVERY, PUBLISHED


def advise(job: Job, fleet: FleetRate | None, confidence: float) -> Advice:
    mtbf = Mtbf(GIVEN, job.mtbf) if job.mtbf else _mtbf(job.nodes or 1, fleet, confidence)
    recovery, source = _recovery(job, fleet)
    # The number of nodes in repair is Poisson with this mean, however the repair times are spread (M/G/infinity).
    out = recovery / mtbf.seconds
    at_low = poisson.quantile(recovery / mtbf.low, confidence) if mtbf.low else None
    spares = Spares(poisson.quantile(out, confidence), at_low, out, recovery, source)
    return Advice(mtbf, lost_time.plan(job.checkpoint_cost, job.restart_cost, mtbf.seconds), spares)


def pool(job: Job, fleet: FleetRate | None, confidence: float, serves: int, block_size: int | None) -> Pool:
    """Size the pool for that many nodes. A job's own MTBF is ignored, since it also counts program crashes."""
    size = min(block_size or serves, serves)
    each = poisson.quantile(_recovery(job, fleet)[0] / _mtbf(size, fleet, confidence).seconds, confidence)
    # A spare serves only its own block.
    return Pool(serves, each * math.ceil(serves / size), block_size and size, block_size and each)
