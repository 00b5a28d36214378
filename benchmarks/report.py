"""How long the report takes, and how large it is, for a simulated fleet with a year of history.

Usage: python benchmarks/report.py [--nodes 2500] [--days 365] [--job-records 1000000] [--output FILE]
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import resource
import tempfile
import time
import uuid
from typing import Any, NamedTuple

from slurm_gpuhealth.config.load import ConfigFile
from slurm_gpuhealth.export.report import output, page
from slurm_gpuhealth.export.report.downtimes import Accounting
from slurm_gpuhealth.export.report.gather import UNPROTECTED, Present, gather
from slurm_gpuhealth.export.report.period import DAY, HOUR, Period
from slurm_gpuhealth.fleet import failure_rate
from slurm_gpuhealth.model.downtime import Downtime
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.node.jobs.usage import QUANTITIES
from slurm_gpuhealth.policy.swaps import swap_event
from slurm_gpuhealth.store.archive import FILE_NAME, Archive, open_archive

# Invented: the code, its words, its remedy, its share of the failures, and the median hours to recover.
CAUSES = (
    ("xid79", "fell off the bus", Remedy.REBOOT, 28, 1.5),
    ("xid48", "uncorrectable memory error", Remedy.RESET, 22, 0.6),
    ("xid119", "GSP timed out", Remedy.RESET, 17, 0.5),
    ("nvlink", "17 of 18 NVLinks are active", Remedy.RESET, 12, 2),
    ("diag", "failed the memory test", Remedy.REPLACE, 9, 70),
    ("pcie", "link is x8, not x16", Remedy.REBOOT, 7, 9),
    ("remap", "row remapping failed", Remedy.REPLACE, 5, 120),
)
SPEEDS = {"probe.bf16": 690, "probe.memory": 2900, "probe.h2d_pinned": 54, "probe.all_reduce": 470}
MODEL = "NVIDIA H100 80GB HBM3"
DOWNTIMES = (("Not responding", "slurm"), ("Kill task failed", "slurm"), ("BIOS update", "root"))
# Of each 100 nodes, these have a story of their own, so that a small fleet has each kind too.
REPLACED, MOVED_FROM, MOVED_TO, HELD, DOWN, PAUSED = 2, 4, 5, 8, 12, 16


class SimulatedNode:
    """What a node's agent would answer."""

    def __init__(self, name: str, days: int, now: float, story: int = 0, arriving: Gpu | None = None) -> None:
        self.name, self.now, self.start = name, now, now - days * DAY
        self.chance = chance = random.Random(name)
        self.gpus = [self._new_gpu(n) for n in range(8)]
        self.is_lemon = chance.random() < 0.02
        self.events: list[dict[str, Any]] = []
        self.tables: dict[str, Any] = {"incidents": [], "days": [], "speeds": [], "job_records": [], "marks": {}}
        self.present = Present(name, "ok", "allocated")
        self.tables["removed"] = []
        self.downtimes: list[Downtime] = []
        self.left: Gpu | None = None
        self._readings()
        if story in (REPLACED, MOVED_FROM, MOVED_TO):
            self._swap(now - 0.4 * days * DAY, arriving)
        elif story in (HELD, DOWN):
            self._take_out(now - chance.uniform(0.01, 0.1) * days * DAY, story == HELD)
        else:
            self._incidents(self.start, now)
        if story == PAUSED and not self.present.is_out:
            self.present = Present(name, UNPROTECTED, "allocated (paused)", checker="paused, so nothing is checked")

    def _new_gpu(self, number: int) -> Gpu:
        serial = f"165{self.chance.randrange(10**10):010}"
        return Gpu(number, f"GPU-{uuid.UUID(int=self.chance.getrandbits(128))}", serial=serial)

    def _swap(self, when: float, arriving: Gpu | None) -> None:
        """Replace gpu3: with a new GPU after a failure, or with one that comes from another node."""
        self.left = old = self.gpus[3]
        if not arriving:
            fault = Finding("xid", Status.FAILURE, "fell off the bus", old, Remedy.REPLACE, code="xid79")
            self._incident(when - 6 * HOUR, 7, (fault,), Event("fault", fault.headline, fault))
        self.gpus[3] = arriving or self._new_gpu(3)
        self.events.append({**swap_event(old, self.gpus[3])._replace(time=when).to_json(), "incident": None})
        self.tables["removed"].append({**described(old), "removed": when})
        self._incidents(when + 2 * HOUR, self.now)

    def _take_out(self, when: float, is_held: bool) -> None:
        when = min(self.now - 1, self._incidents(self.start, when))
        if self.present.is_out:
            return
        if is_held:
            self._incident(when, math.inf, (), Event("hold", "replacing a fan"), hold="replacing a fan")
            self.present = Present(self.name, "held", "held", "gpuhc: held: replacing a fan", drained=True, since=when)
        else:
            self.downtimes.append(Downtime(when, None, *DOWNTIMES[0]))
            self.present = Present(self.name, "other", "down", DOWNTIMES[0][0], since=when, by_others=True)

    def _readings(self) -> None:
        chance, usual = self.chance, self.chance.gauss(66, 3) + 8 * self.is_lemon
        for day in range(int(self.start // DAY), int(self.now // DAY) + 1):
            degrees = round(usual + 3 * math.sin(day / 58) + chance.gauss(0, 1.5))
            errors = int(chance.expovariate(0.03)) if chance.random() < (0.3 if self.is_lemon else 0.002) else 0
            # The archive keeps only the hottest GPU of a day, so the other seven would change nothing.
            self.tables["days"].append((day, self.gpus[3].uuid, degrees, errors))
        if self.is_lemon:
            self.present = Present(self.name, "warning", "allocated (warning)", "ecc gpu3 many correctable errors")

    def _incident(
        self, opened: float, hours: float, faults: tuple[Finding, ...], *events: Event, hold: str | None = None
    ) -> float:
        incident, closed = (
            Incident(f"{self.name}-{opened}", opened, "", faults=faults, hold=hold),
            opened + hours * HOUR,
        )
        timed = [*((opened + n, e) for n, e in enumerate(events)), (closed, Event("resume", "it passed"))]
        self.events += [{**e.to_json(), "time": at, "incident": incident.id} for at, e in timed if at < self.now]
        row = (incident.id, closed if closed < self.now else None, json.dumps(incident.to_json()))
        self.tables["incidents"].append(row)
        return closed

    def _sweep(self, when: float) -> float:
        wear = 1 - 0.1 * self.is_lemon * (when - self.start) / (self.now - self.start)
        speeds = {name: {"node": usual * wear * self.chance.gauss(1, 0.006)} for name, usual in SPEEDS.items()}
        self.tables["speeds"].append((when, f"8 x {MODEL}, tested for 60 s", json.dumps([[], speeds])))
        if when + 0.2 * HOUR > self.now:
            self.present = Present(self.name, "testing", "testing", "gpuhc: testing; needs retest", drained=True)
        return self._incident(when, 0.2, (), Event("request", "the sweep"), Event("test", "dcgmi diag -r 2"))

    def _failure(self, when: float) -> float:
        chance = self.chance
        code, words, remedy, _, hours = chance.choices(CAUSES, [cause[3] for cause in CAUSES])[0]
        gpu = self.gpus[3] if self.is_lemon else chance.choice(self.gpus)
        fault = Finding("xid", Status.FAILURE, words, gpu, remedy, code=code)
        reason = f"gpuhc: {fault.headline}; needs {remedy}"
        job = Job(chance.randrange(10**6), f"user{chance.randrange(40)}", ())
        events = (
            Event("fault", fault.headline, fault, jobs=(job,)),
            Event("drain", reason),
            Event("test", "dcgmi diag -r 3"),
        )
        closed = self._incident(when, hours * chance.lognormvariate(0, 0.8), (fault,), *events)
        if closed > self.now:
            state = ("held", "held") if hours > 100 else ("failure", "drained (failure)")
            self.present = Present(self.name, *state, reason, f"gpuhc requalify {self.name}", drained=True)
        return closed

    def _incidents(self, when: float, until: float) -> float:
        """Return when the last of them ended, or `until` if that is later."""
        sweep = when + self.chance.uniform(0, 7 * DAY)
        while True:
            failure = when + self.chance.expovariate(0.04 if self.is_lemon else 0.005) * DAY
            if (begins := max(when, min(failure, sweep))) >= until:
                return max(when, until)
            if failure < sweep:
                when = self._failure(begins)
                continue
            when, sweep = self._sweep(begins), begins + 7 * DAY
            if self.chance.random() < 0.03 and (end := when + self.chance.uniform(2, 20) * HOUR) < until:
                self.downtimes.append(Downtime(when + HOUR, end, *self.chance.choice(DOWNTIMES)))
                when = end


class Fleet(NamedTuple):
    present: list[Present]
    accounting: Accounting


def described(gpu: Gpu) -> dict[str, Any]:
    return {"gpu": gpu.number, "name": MODEL, "serial": gpu.serial, "uuid": gpu.uuid}


def fill(archive: Archive, nodes: int, days: int, now: float) -> Fleet:
    present, downtimes, left = [], {}, None
    for number in range(1, nodes + 1):
        story = number % 100
        node = SimulatedNode(f"node{number:0{len(str(nodes))}}", days, now, story, left if story == MOVED_TO else None)
        archive.merge(node.name, node.events, [described(gpu) for gpu in node.gpus], None, node.tables)
        present.append(node.present._replace(partitions=("train" if number <= 0.8 * nodes else "serve",)))
        downtimes[node.name], left = node.downtimes, node.left
    return Fleet(present, Accounting(downtimes))


def fill_jobs(archive: Archive, names: list[str], records: int, days: int, now: float) -> None:
    """Most jobs have one node, which is the slowest case. They reach the archive by node, as in a weekly fetch."""
    chance, number, made = random.Random(0), 0, 0
    waiting: dict[str, list[tuple[float, int, str]]] = {}
    uuids = [f"GPU-{uuid.UUID(int=chance.getrandbits(128))}" for _ in range(8)]
    for week in range(1, (weeks := math.ceil(days / 7)) + 1):
        while made < records * week // weeks:
            number += 1
            size = min(len(names), records - made, 1 if chance.random() < 0.98 else chance.choice((2, 4, 8, 32)))
            user, seconds = int(2000 * chance.random() ** 3), chance.lognormvariate(7.5, 1.3)
            ended = now - 1 - days * DAY * (1 - made / records)
            gpus = uuids if size > 1 else uuids[: chance.choice((1, 1, 2, 4, 8))]
            mean = chance.uniform(0, 4) if chance.random() < 0.06 else chance.uniform(30, 99)
            usage = {name: {"mean": mean, "peak": 100} for name in QUANTITIES} if chance.random() < 0.9 else {}
            record = {
                **Job(number, f"user{user}", tuple(gpus), ended - seconds, 1000 + user)._asdict(),
                "indices": list(range(len(gpus))),
                "gpu_seconds": len(gpus) * seconds,
                "usage": usage,
                "events": [],
                "account": f"lab{user % 150}",
                "partition": "train",
                "nodes": names[0],
                "unread": None,
                "exit": {"code": 0, "signal": 0},
            }
            for name in chance.sample(names, size):
                waiting.setdefault(name, []).append((ended, number, json.dumps(record)))
            made += size
        with archive.ledger._db as db:  # one transaction, since only the report is timed
            db.execute("BEGIN")
            rows = ((name, job, ended, data) for name, own in waiting.items() for ended, job, data in own)
            db.executemany("INSERT INTO job_records VALUES (?, ?, ?, ?)", rows)
        waiting.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2500)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--job-records", type=int, default=1_000_000)
    parser.add_argument("--output", help="keep the report there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, open_archive(folder, print) as archive:
        now = time.time()
        present, accounting = fill(archive, options.nodes, options.days, now)
        fill_jobs(archive, [node.name for node in present], options.job_records, options.days, now)
        path = os.path.realpath(options.output or f"{folder}/report.html")
        began, cpu = time.perf_counter(), time.process_time()
        report = gather(archive, present, Period.last(options.days * DAY, now), "Simulated data", accounting=accounting)
        output.write(path, page.render(report))
        wall, cpu = time.perf_counter() - began, time.process_time() - cpu
        print(f"{options.nodes:,} nodes, {options.days} days, {report.figures.failures:,} failures")
        print(f"{options.job_records:,} records of {report.chargeback.total['jobs']:,} jobs")
        print(f"archive: {os.path.getsize(f'{folder}/{FILE_NAME}') / 1e6:.0f} MB")
        print(f"report: {os.path.getsize(path) / 1e6:.1f} MB in {wall:.1f} s ({cpu:.1f} s of CPU)")
        began = time.process_time()
        failure_rate.measure(archive, ConfigFile(None), Period.last(failure_rate.WINDOW, now))
        print(f"the failure rate for gpuhc advise: {time.process_time() - began:.1f} s of CPU")
        print(f"memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB at its peak")


if __name__ == "__main__":
    main()
