"""Judge from a node's traffic whether a job's GPUs have stopped working, against what that job did before.

When one rank stops, the others wait for it in a collective. Their GPUs then spin: they show full utilisation, and move
no data. The limits below have not been tried on a real hang. A stall in which no GPU spins is not seen.
"""

from __future__ import annotations

from collections.abc import Sequence

from slurm_gpuhealth.model.traffic import GpuTraffic, Traffic
from slurm_gpuhealth.model.value import NamedTuple

MAX_GAP = 60  # seconds without a measurement, after which nothing is known of that time

_IDLE, _SPINS = 5, 90  # percent of utilisation
_WORKS = 2  # percent of memory traffic
_WORKED = 120  # seconds
# A job moves data if it exceeds both a share of its usual traffic and the noise of an idle machine.
_MEMORY_SHARE, _MEMORY_NOISE = 0.05, 0.1
_LINK_SHARE, _LINK_NOISE = 0.001, 1
_ARITHMETIC_NOISE = 0.5
_POWER_SHARE = 0.8
_BEYOND_A_PAUSE = 1.5  # a stall must last this many times the longest pause from which the job came back


class Progress(NamedTuple):
    """What one node has seen of a job. Times are by the monotonic clock."""

    seen: float  # the end of the last measurement
    moved: float  # when the job last did anything
    spins_since: float | None = None  # since when a GPU has spun while nothing moved
    worked: float = 0  # seconds
    # The means of its busiest GPU, and of the network, while it worked.
    memory: float = 0
    nvlink: float = 0
    network: float = 0
    power: float = 0
    longest_pause: float = 0  # of those in which a GPU spun, and from which the job came back
    waiting: Sequence[int] = ()  # the processes whose GPUs spin

    @property
    def still(self) -> float:
        """The seconds for which the job has done nothing."""
        return self.seen - self.moved


def period(stall_after: float) -> float:
    """Return the seconds that one measurement covers."""
    return min(10, stall_after / 5)


def _is_at_work(gpu: GpuTraffic, past: Progress) -> bool:
    if gpu.memory > max(_MEMORY_NOISE, _MEMORY_SHARE * past.memory):
        return True
    if (gpu.nvlink or 0) > max(_LINK_NOISE, _LINK_SHARE * past.nvlink):
        return True
    if gpu.utilisation < _SPINS:
        return gpu.utilisation > _IDLE  # kernels start and end
    # A kernel can calculate for long without touching memory. Without GPM, only its power shows that.
    if gpu.arithmetic is not None:
        return gpu.arithmetic > _ARITHMETIC_NOISE
    return gpu.power is None or gpu.power > _POWER_SHARE * past.power


def _waiting(gpus: Sequence[GpuTraffic]) -> list[int]:
    """Return the processes whose own GPUs all spin.

    Ranks often keep an unused context on the first GPU, so a process's own GPUs are those that it shares with fewest.
    """
    waiting = []
    for pid in sorted({pid for gpu in gpus for pid in gpu.pids}):
        used = [gpu for gpu in gpus if pid in gpu.pids]
        fewest = min(len(gpu.pids) for gpu in used)
        if all(gpu.utilisation >= _SPINS for gpu in used if len(gpu.pids) == fewest):
            waiting.append(pid)
    return waiting


def _with_work(past: Progress, traffic: Traffic) -> Progress:
    """Add a measurement to the job's usual traffic."""
    worked, gpus = past.worked + traffic.seconds, traffic.gpus

    def mean(before: float, values: Sequence[float | None]) -> float:
        return before + (max(value or 0 for value in values) - before) * traffic.seconds / worked

    return past._replace(
        worked=worked,
        memory=mean(past.memory, [gpu.memory for gpu in gpus]),
        nvlink=mean(past.nvlink, [gpu.nvlink for gpu in gpus]),
        network=mean(past.network, [traffic.network]),
        power=mean(past.power, [gpu.power for gpu in gpus]),
    )


def restarted(past: Progress, when: float) -> Progress:
    """Leave the time before `when` out of any stall or pause, as for a job that was suspended then."""
    spins_since = None if past.spins_since is None else max(past.spins_since, when)
    return past._replace(moved=max(past.moved, when), spins_since=spins_since)


def advanced(past: Progress | None, traffic: Traffic) -> Progress:
    """Add a measurement, which has only the job's own GPUs, and the network only if that is all the job's."""
    began, gpus = traffic.time - traffic.seconds, traffic.gpus
    past = past or Progress(began, began)
    if not 0 <= traffic.time - past.seen <= MAX_GAP:
        past = past._replace(moved=began, spins_since=None)
    now = past._replace(seen=traffic.time, spins_since=None, waiting=_waiting(gpus))
    sends = (traffic.network or 0) > max(_LINK_NOISE, _LINK_SHARE * past.network)
    if not sends and not any(_is_at_work(gpu, past) for gpu in gpus):
        spins_since = began if past.spins_since is None else past.spins_since
        return now._replace(spins_since=spins_since) if any(gpu.utilisation >= _SPINS for gpu in gpus) else now
    pause = 0 if past.spins_since is None or not past.worked else began - past.spins_since
    now = now._replace(moved=traffic.time, longest_pause=max(past.longest_pause, pause))
    return _with_work(now, traffic) if any(gpu.memory >= _WORKS for gpu in gpus) else now


def looks_stalled(job: Progress, stall_after: float) -> bool:
    """Whether the job had been working, and a GPU has now spun for too long while nothing moved on this node."""
    if job.spins_since is None or job.worked < min(_WORKED, stall_after / 2):
        return False
    return job.seen - job.spins_since >= max(stall_after, _BEYOND_A_PAUSE * job.longest_pause)
