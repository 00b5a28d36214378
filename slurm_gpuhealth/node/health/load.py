"""Run the load tests on this node's GPUs, and judge their results, their speeds and their readings under load."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slurm_gpuhealth.checks import load, speed
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.findings import Finding, Status, having, unknown, worst
from slurm_gpuhealth.model.load import WHOLE_NODE, LoadReport, Plan, Speeds
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.health import evidence, failed_bench, speeds
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.health.sampling import Sampler
from slurm_gpuhealth.node.runtime import scope
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import confirmation
from slurm_gpuhealth.sources import load_probe_report
from slurm_gpuhealth.sources.load import LoadRunner, Meeting

ON_MIG = "load tests do not run with MIG on"


def _skipped(summary: str) -> Finding:
    return Finding("load", Status.OK, summary, code="skipped")


class Load:
    """One round of load tests. Call `measure`, then `conclude`, then `keep` if the node has passed.

    `lock` is the diag lock.
    """

    def __init__(
        self,
        node: Node,
        lock: Lock,
        gpus: Sequence[GpuReading],
        plan: Plan,
        give_up: Callable[[], bool] = lambda: False,
        announce: Callable[[str], None] = lambda what: None,
    ) -> None:
        self._node, self._gpus, self.plan, self._announce = node, gpus, plan, announce
        self._sampler = Sampler(node, gpus, plan.seconds, give_up)
        whole = len(gpus) >= len(node.store.inventory())
        self._runner = LoadRunner(node.config, gpus, whole, lock.fds, self._sampler.must_stop)
        self._runs: list[Speeds] = []
        self._found: list[Finding] = []
        self._slow: list[Finding] = []
        self.tests: dict[str, dict[str, Any]] = {}  # each test that was started, for an acceptance sheet
        self.versions: dict[str, str] = {}
        self.profile = speeds.profile(gpus, plan.seconds)

    @property
    def speeds(self) -> Speeds:
        return speed.settled(self._runs) if self._runs else {}

    def _judged(self, report: LoadReport) -> list[Finding]:
        findings = load.judge(report, [reading.gpu for reading in self._gpus])
        status = worst(finding.status for finding in findings)
        if status in (Status.UNKNOWN, Status.FAILURE) and report.output and not self._node.read_only:
            evidence.keep_output(self._node, report.test, status, report.output)
        return findings

    def _run_one(self, test: str) -> LoadReport:
        started = self.tests[test]["started"] if test in self.tests else time.time()
        report, detail = self._runner.run(test, self.plan.seconds), ""
        if test == "probe":
            self.versions = load_probe_report.versions(report.output)
            if formats := load_probe_report.formats_run(report.output, len(self._gpus)):
                detail = f"Products of random data in {', '.join(formats)}"
        parts = {"installed": report.installed, "skipped": report.skipped, "detail": detail}
        self.tests[test] = {"started": started, "ended": time.time(), **parts}
        return report

    def _run(self, tests: Sequence[str], again: str = "") -> bool:
        """Run each of these tests and record its speeds. Return whether nothing so far has failed or is unknown."""
        run: dict[str, dict[str, float]] = {}
        self._runs.append(run)
        for test in tests:
            self._announce(f"{test}{again}")
            report = self._run_one(test)
            if not report.installed and test not in self.plan.tests:
                self._found.append(_skipped(f"{test} is not installed"))
                continue
            findings = self._judged(report)
            if any(map(confirmation.needs_second_reading, findings)) and not confirmation.is_conclusive(findings):
                self._announce(f"{test} again")
                report = self._run_one(test)
                second = self._judged(report)
                findings = [*confirmation.confirmed(findings, second), *having(Status.UNKNOWN, second)]
            self._found += findings
            if not report.problem and not confirmation.is_conclusive(findings):
                for metric, value, ordinal in report.measures:
                    part = WHOLE_NODE if ordinal is None else self._gpus[ordinal].gpu.uuid or ""
                    run.setdefault(metric, {})[part] = value
            if self._sampler.stopped or having(Status.FAILURE, findings):
                self._found += [unknown("load", "the load tests were stopped")] if self._sampler.stopped else []
                break
        return self._is_sound()

    def _is_sound(self) -> bool:
        return worst(finding.status for finding in self._found) in (Status.OK, Status.WARNING)

    def measure(self) -> None:
        if any(reading.mig_enabled for reading in self._gpus):
            self._found.append(_skipped(ON_MIG))
        elif group := scope.slurmd_limits():
            summary = f"not run, since gpuhc cannot leave slurmd's cgroup {group}, which limits its CPUs or memory"
            self._found.append(unknown("load", summary))
        else:
            self._run(list(dict.fromkeys([*self.plan.tests, *self.plan.if_installed])))

    def conclude(self, peers: Mapping[str, float] | None = None) -> Observation:
        """Repeat the tests that look slow, and return all findings. `peers` overrides the peers' stored speeds."""
        known = speeds.references(self._node, self._gpus, self.plan.seconds)
        against = (self._gpus, known if peers is None else known._replace(peers=peers), self._node.config.speed)
        while any(self._runs) and self._is_sound() and (metrics := speed.wanted_again(self._runs, *against)):
            tests = sorted({metric.partition(".")[0] for metric in metrics})
            if self._run(tests, " again, as it looked slow") and not metrics <= self._runs[-1].keys():
                summary = f"{', '.join(tests)} looked slow, and some speeds were missing when it was repeated"
                self._found.append(unknown("load", summary))
        self._slow = speed.judge(self._runs, *against) if any(self._runs) else []
        seen = self._sampler.seen()
        return seen._replace(findings=list(dict.fromkeys([*self._found, *self._slow, *seen.findings])))

    def keep(self) -> None:
        speeds.keep(self._node, self._gpus, self.plan.seconds, self.speeds, self._slow)
        failed_bench.tests_passed(self._node, measured=bool(self.speeds))

    def pair(self, meeting: Meeting) -> tuple[LoadReport, Observation]:
        """Run a pair test with another node. Return its report, and what was sampled on this node meanwhile.

        The report covers both nodes, so its findings are not held against this one.
        """
        report = self._runner.pair(meeting, self.plan.seconds)
        self._judged(report)
        return report, self._sampler.seen()

    def to_json(self) -> dict[str, Any]:
        numbers = {reading.gpu.uuid: reading.gpu.number for reading in self._gpus}
        return {
            "hardware": speed.hardware_type(self._gpus),
            "speeds": [
                {
                    "metric": metric,
                    "gpu": numbers.get(part),
                    "uuid": None if part == WHOLE_NODE else part,
                    "value": value,
                }
                for metric, by_part in self.speeds.items()
                for part, value in by_part.items()
            ],
            "under_load": [{**strain._asdict(), "gpu": strain.gpu.number} for strain in self._sampler.strains()],
        }
