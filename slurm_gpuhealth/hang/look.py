"""Watch a job on this node for a few seconds, without disturbing it."""

from __future__ import annotations

import ipaddress
import re
import time
from collections.abc import Collection, Mapping, Sequence

from slurm_gpuhealth.hang import processes, ras_client, timers
from slurm_gpuhealth.hang.facts import Look, Process
from slurm_gpuhealth.hang.gpus import GpuMeasurement, Measured
from slurm_gpuhealth.hang.processes import Local, Sample
from slurm_gpuhealth.hang.timers import Timer
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.sources import procfs
from slurm_gpuhealth.training import location

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_MOST_PROCESSES = 256


def _addresses() -> tuple[str, ...]:
    found = re.findall(r"(\S+)\n +/32 host LOCAL", procfs.read("net", "fib_trie"))
    found += [str(ipaddress.IPv6Address(int(line[:32], 16))) for line in procfs.read("net", "if_inet6").splitlines()]
    return tuple(sorted(address for address in set(found) if not ipaddress.ip_address(address).is_loopback))


def _number(env: Mapping[str, str], *names: str) -> int | None:
    return next((int(env[name]) for name in names if re.fullmatch("[0-9]{1,9}", env.get(name, ""))), None)


def _step(process: Local) -> str:
    return process.env.get("SLURM_STEP_ID", "batch")


def choose_ranks(
    local: Sequence[Local], told: Mapping[int, int], communicating: Collection[int], samples: Mapping[int, Sample]
) -> dict[int, int | None]:
    """Return the rank of each process that is one, by pid. `told` has the ranks that step timers gave.

    Launchers, shells and data loaders have a rank's variables too. So the rank is the process that has a timer, or
    else uses a GPU or NCCL, or else has the most threads.
    """
    numbers = {pid: told.get(pid, _number(env, *_RANK_VARIABLES)) for pid, env in local}
    launched = {_step(process) for process in local if numbers[process.pid] is not None}
    chosen: dict[tuple[str, int], int] = {}
    for one in sorted(local, key=lambda one: (one.pid in told, one.pid in communicating, samples[one.pid].threads)):
        if _step(one) not in (*launched, "batch", "extern"):
            numbers[one.pid] = _number(one.env, "SLURM_PROCID")
        if (number := numbers[one.pid]) is not None:
            chosen[_step(one), number] = one.pid
    nameless: dict[int, int | None] = {pid: None for pid, _ in local if pid in communicating}
    return nameless | {pid: number for (_, number), pid in chosen.items()}


def _gpu(process: Local, timer: Timer, measured: Measured) -> int | None:
    if len(held := measured.holders.get(process.pid, ())) == 1:
        return held[0]
    gpu = measured.by_index.get(timer.gpu or location.gpu_index(process.env, None))
    return gpu.number if gpu else None


def _with_children(
    used: Mapping[int, float], samples: Mapping[int, Sample], ranks: Collection[int]
) -> dict[int, float]:
    """Add what each process has used to the rank that started it."""
    totals = dict.fromkeys(ranks, 0.0)
    for pid, amount in used.items():
        owner = pid
        while owner not in totals and owner in samples:
            owner = samples[owner].parent
        if owner in totals:
            totals[owner] += amount
    return totals


def _samples(local: Sequence[Local]) -> tuple[dict[int, Sample], dict[int, int]]:
    moved = processes.each(processes.bytes_moved, [pid for pid, _ in local], Deadline.after(2))
    return {pid: sample for pid, _ in local if (sample := processes.sample(pid))}, moved


def _has_advanced(before: Timer | None, now: Timer) -> bool:
    return bool(before and None not in (before.steps, now.steps) and before != now)


def look(job: int, node: str, seconds: float, nvidia_lib: str | None, sysfs: str) -> Look:
    local = processes.on_node(processes.of_job(job), node)
    measurement = GpuMeasurement(local, seconds, nvidia_lib, sysfs)
    # The timers are asked before and after the samples, since answering uses the CPU.
    timers_before = timers.ask({pid for pid, _ in local})
    before, moved_before = _samples(local)
    time.sleep(seconds)
    everyone = processes.of_job(job)
    samples, moved = _samples(local := processes.on_node(everyone, node))
    local = [process for process in local if process.pid in samples]
    answers, measured, servers = timers.ask(samples.keys()), measurement.result(), ras_client.servers(everyone)

    used = {pid: max(0, now.cpu - (before[pid].cpu if pid in before else 0)) / seconds for pid, now in samples.items()}
    told = {pid: timer.rank for pid, timer in answers.items()}
    ranks = choose_ranks(local, told, {*measured.holders, *servers}, samples)
    cpu, found = _with_children(used, samples, ranks), []
    for one in [process for process in local if process.pid in ranks][:_MOST_PROCESSES]:
        pid, timer = one.pid, answers.get(one.pid, Timer(0))
        where = Process(pid, ranks[pid], _step(one), _gpu(one, timer, measured), has_ras=pid in servers)
        state = where._replace(state=samples[pid].state, wchan=procfs.read(pid, "wchan").lstrip("0"), cpu=cpu[pid])
        found.append(state._replace(advanced=_has_advanced(timers_before.get(pid), timer), positions=timer.positions))
    return Look(
        tuple(found),
        cpu=max(used.values(), default=0),
        io=sum(max(0, now - moved_before.get(pid, now)) for pid, now in moved.items()) / seconds / (1 << 20),
        network=measured.network,
        gpus=measured.uses,
        numbers=tuple(gpu.number or 0 for gpu in measured.by_index.values()),
        uuids=tuple(gpu.uuid for gpu in measured.by_index.values() if gpu.uuid),
        gpu_problem=measured.problem,
        addresses=_addresses(),
    )
