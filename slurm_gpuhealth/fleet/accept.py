"""`gpuhc accept`: take many nodes through a suite and the pair tests together, and keep a record for each.

A test that did not run is never shown as passed. It is skipped if it does not apply to the node, and otherwise it is
not run, which leaves the node incomplete. A conclusive failure ends a node's tests.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from slurm_gpuhealth.checks.speed import MIN_PEERS
from slurm_gpuhealth.config.settings import Config, Suite
from slurm_gpuhealth.fleet import accept_record, bench, fabric
from slurm_gpuhealth.fleet.accept_record import Record
from slurm_gpuhealth.fleet.bench_nodes import BenchNodes
from slurm_gpuhealth.fleet.peers import PeerBook
from slurm_gpuhealth.fleet.transport import Message
from slurm_gpuhealth.model.acceptance import Compared, Entry, Grade, Sheet
from slurm_gpuhealth.model.findings import Finding, Status, unknown
from slurm_gpuhealth.model.load import PAIR_METRIC
from slurm_gpuhealth.policy.confirmation import is_conclusive
from slurm_gpuhealth.policy.pairs import CHECK, Verdict

_PAIR_TEST = "fabric"
_PAIR_SECONDS, _PAIR_WAIT = 10, 120


class Acceptance:
    """`suites` has each named node's suite, with its duration filled in."""

    def __init__(self, bench_nodes: BenchNodes, suites: Mapping[str, Suite], config: Config, book: PeerBook) -> None:
        self._nodes, self._suites, self._config, self._book = bench_nodes, suites, config, book
        self._records = {name: Record() for name in suites}
        self._last_words: dict[str, dict[str, Any]] = {name: {} for name in suites}
        self._members = dict(bench_nodes.members)
        for name, record in self._records.items():
            if name not in self._members:
                self._dropped_out(name, "start")
            elif not self._members[name].about:
                record.stop(Entry("start", Grade.NOT_RUN, "the gpuhc on this node is too old for gpuhc accept"))

    def _going(self, names: Sequence[str], test: str) -> list[str]:
        """Return the nodes that are still under test. For the others, the test is recorded as not run."""
        for name in names:
            if why := self._records[name].stopped:
                self._records[name].tests.append(Entry(test, Grade.NOT_RUN, why))
        return [name for name in names if not self._records[name].stopped]

    def _findings_at_the_end(self, name: str) -> list[Finding]:
        outcome, why = self._nodes.outcomes.get(name), self._nodes.dropped.get(name)
        return list(dict.fromkeys([*([why] if why else []), *(outcome.findings if outcome else ())]))

    def _dropped_out(self, name: str, test: str) -> None:
        findings = self._findings_at_the_end(name) or [unknown("node", "the node did not answer")]
        self._records[name].stop(Entry.judged(test, findings))

    def _add(self, name: str, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if is_conclusive(entry.findings):
                self._records[name].stop(entry)
            else:
                self._records[name].tests.append(entry)

    def _step(self, test: str, errands: Mapping[str, Message]) -> None:
        """Run one test, which the nodes grade themselves."""
        going = self._going(list(errands), test)
        answers = self._nodes.send({name: {**errands[name], "name": test} for name in going})
        for name in going:
            if name in answers:
                self._add(name, [Entry.from_json(data) for data in answers[name]["tests"]])
                self._records[name].versions |= answers[name].get("versions", {})
            else:
                self._dropped_out(name, test)

    def _checks(self, test: str) -> None:
        self._step(test, {n: {"kind": "checks", "surroundings": s.surroundings} for n, s in self._suites.items()})

    def _diag(self) -> None:
        self._step("dcgmi diag", {n: {"kind": "diag", "level": s.level} for n, s in self._suites.items() if s.level})

    def _has_no_like_node(self, name: str) -> bool:
        """Whether no other node that was named can be its partner. One that never answered might have been."""
        others = (self._members.get(other) for other in self._suites if other != name)
        return all(other and other.hardware != self._members[name].hardware for other in others)

    def _fabric(self) -> None:
        going, started = self._going(list(self._suites), _PAIR_TEST), time.time()
        verdicts = fabric.Fabric(self._nodes, self._config, _PAIR_SECONDS, _PAIR_WAIT).search(going).verdicts
        for name in going:
            if name in self._nodes.dropped:
                self._dropped_out(name, _PAIR_TEST)
            elif self._has_no_like_node(name):
                why = "it needs a second node of the same hardware"
                self._add(name, [Entry(_PAIR_TEST, Grade.SKIPPED, why)])
            else:
                verdict = verdicts.get(name, Verdict(unknown(CHECK, "no other node was available to pair it with")))
                self._add(name, [Entry.judged(_PAIR_TEST, [verdict.finding], started, time.time())])
                self._last_words[name] |= fabric.last_words(verdict)
                self._records[name].speeds += self._pair_speed(name, verdict, verdicts)

    def _pair_speed(self, name: str, own: Verdict, verdicts: Mapping[str, Verdict]) -> list[Compared]:
        hardware = self._members[name].hardware
        others = [
            verdict.speed
            for other, verdict in verdicts.items()
            if other != name and verdict.speed and verdict.finding.status is Status.OK
            if self._members[other].hardware == hardware
        ]
        peers = median_low(others) if len(others) >= MIN_PEERS else None
        label = "all-reduce between nodes"
        return [Compared(PAIR_METRIC, label, "GB/s", None, own.speed, peers, own.finding.status)] if own.speed else []

    def _load_tests(self) -> dict[str, Message]:
        """Return the answers of the nodes that finished them."""
        suites = {name: suite for name, suite in self._suites.items() if suite.tests or suite.if_installed}
        errands = {
            name: {"tests": suite.tests, "if_installed": suite.if_installed, "seconds": suite.duration}
            for name, suite in suites.items()
            if not self._records[name].stopped
        }
        answers, peers = bench.measure(self._nodes, errands, self._book.read())
        for name, suite in suites.items():
            record = self._records[name]
            if name in answers:
                self._add(name, accept_record.load_tests(suite, answers[name], record.tests))
                record.add_measures(answers[name], peers[name])
                self._last_words[name]["peers"] = peers[name]
                continue
            if name in errands:
                self._dropped_out(name, "load tests")
            for test in dict.fromkeys((*suite.tests, *suite.if_installed)):
                result = Grade.INCOMPLETE if name in errands else Grade.NOT_RUN
                record.tests.append(Entry(test, result, record.stopped))
        return answers

    def _end(self, drain: bool) -> None:
        for name, record in self._records.items():
            self._last_words[name] |= {
                "drain": drain,
                "incomplete": not record.all_ran,
                "suite": self._suites[name].name,
            }
        self._nodes.dismiss(self._last_words)
        for name, record in self._records.items():
            record.add_the_rest(self._findings_at_the_end(name))
            outcome = self._nodes.outcomes.get(name)
            if outcome and outcome.result.status is not Status.OK and record.all_ran and not record.has_failed:
                record.add_the_rest([unknown("node", outcome.why)])  # such as a pause after its last test

    def run(self, drain: bool, by: str, started: float) -> list[Sheet]:
        self._checks("checks before")
        self._fabric()  # it is short, and its test of a silent node replaces that node's last load test
        self._diag()
        answers = self._load_tests()
        self._checks("checks after")
        self._end(drain)
        self._book.add(bench.sound({name: said for name, said in answers.items() if name not in self._nodes.dropped}))
        ended = time.time()
        return [
            record.sheet(name, self._suites[name], self._members.get(name), by, started, ended)
            for name, record in sorted(self._records.items())
        ]
