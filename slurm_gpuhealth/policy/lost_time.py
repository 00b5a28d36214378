"""What checkpoints and failures cost a job. All times are in seconds.

Let C be the cost of a checkpoint, R that of a restart, M the MTBF, and T the work between two checkpoints. With
failures at a constant rate, one interval takes W = M * exp(R/M) * (exp((T+C)/M) - 1) on average, and the lost share is
1 - T/W. Checkpoints take C/W, restarts 1 - exp(-R/M), and the rest is work done again.

Young and Daly's T = sqrt(2*C*M) minimises the first-order loss C/T + (T/2 + R)/M, which holds while C and R are small
compared with M.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from slurm_gpuhealth.policy.poisson import boundary
from slurm_gpuhealth.training import checkpoint_interval

# The first-order formula assumes at most one failure per interval, and none during a restart. It becomes inaccurate
# when more than this share of the time is lost.
FIRST_ORDER_LIMIT = 0.25


class Loss(NamedTuple):
    """Shares of the wall time."""

    total: float
    checkpoints: float
    redone: float
    restarts: float


class Plan(NamedTuple):
    interval: float  # Young/Daly
    lost: Loss
    first_order_lost: float
    best_interval: float  # of the exact model
    best_lost: float

    @property
    def first_order_holds(self) -> bool:
        return self.first_order_lost <= FIRST_ORDER_LIMIT


def loss(interval: float, cost: float, restart: float, mtbf: float) -> Loss:
    """Return the shares of the wall time that are lost.

    This is exact for failures at a constant rate, which may also strike during a checkpoint or a restart.
    """
    cycle, running = (interval + cost) / mtbf, math.exp(-restart / mtbf)
    # Checkpoints that are finished, per second. With negative exponents a hopeless job gives 0, not an overflow.
    finished = running * math.exp(-cycle) / (-math.expm1(-cycle) * mtbf)
    redone = max(0.0, running - finished * (interval + cost))
    return Loss(1 - finished * interval, finished * cost, redone, 1 - running)


def plan(cost: float, restart: float, mtbf: float) -> Plan:
    interval = checkpoint_interval(cost, mtbf)
    # Where the derivative of the exact loss is 0. The restart is only a factor, and so does not move it.
    best = mtbf * boundary(lambda share: share < -math.expm1(-share - cost / mtbf))
    first_order = cost / interval + (interval / 2 + restart) / mtbf
    return Plan(interval, loss(interval, cost, restart, mtbf), first_order, best, loss(best, cost, restart, mtbf).total)
