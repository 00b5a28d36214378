"""Test all nodes alone, then in pairs, and compare each with the other nodes of the same hardware."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from slurm_gpuhealth.checks import speed
from slurm_gpuhealth.config.settings import Speed
from slurm_gpuhealth.model.findings import Finding, Status, having, unknown, worst
from slurm_gpuhealth.model.load import References, Speeds
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.policy import pairs
from slurm_gpuhealth.policy.pairs import Pair, Trial
from slurm_gpuhealth.preflight.messages import Message
from slurm_gpuhealth.sources.nvml import gpu_reading

CHECK = "preflight"
_PORTS = 100
# One node more or less does not move the median of this many, and leaving each out in turn takes quadratic time.
_MANY = 50


class Runner(Protocol):
    def addresses(self) -> Mapping[str, str]: ...

    def run(self, nodes: Sequence[str], order: Message, pairs: Sequence[str] = ()) -> dict[str, Message]: ...


@dataclass
class Tested:
    """What is known of one node."""

    findings: list[Finding] = field(default_factory=list)
    gpus: Sequence[GpuReading] = ()
    runs: list[Speeds] = field(default_factory=list)
    can_run: bool = False  # whether the probe's last run on it gave speeds
    pair_speed: float | None = None
    reported: bool = False  # whether the node was told that it is bad, so that it can be tested later

    @property
    def status(self) -> Status:
        return worst(finding.status for finding in self.findings)


class Survey:
    def __init__(
        self, steps: Runner, nodes: Sequence[str], limits: Speed, python: str | None, say: Callable[[str], None]
    ) -> None:
        """`python` runs the probe, if the user has chosen one. `say` is told of each step as it begins."""
        self._steps, self._limits, self._python, self._say = steps, limits, python, say
        self.nodes = {name: Tested() for name in nodes}
        self.rounds: list[Sequence[Trial]] = []

    @property
    def bad(self) -> list[str]:
        return [name for name, node in self.nodes.items() if node.status is Status.FAILURE]

    def _measure(self, names: Sequence[str], seconds: float) -> None:
        order = {"kind": "alone", "python": self._python, "seconds": seconds}
        for name, answer in self._steps.run(names, order).items():
            node = self.nodes[name]
            found = [Finding.from_json(data) for data in answer.get("findings", ())]
            node.can_run = bool(answer.get("speeds"))
            if node.can_run:
                node.runs.append(answer["speeds"])
            elif not having(Status.FAILURE, found) and not having(Status.UNKNOWN, found):
                found.append(unknown(CHECK, answer.get("error", "nothing was measured")))
            node.gpus = node.gpus or [gpu_reading(values) for values in answer.get("gpus", ())]
            node.findings = list({finding.key: finding for finding in (*node.findings, *found)}.values())

    def _by_hardware(self, names: Sequence[str]) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(speed.hardware_type(self.nodes[name].gpus), []).append(name)
        return list(groups.values())

    def _references(self) -> dict[str, References]:
        """Return what each measured node is compared with: the other nodes of its hardware."""
        found = {}
        for group in self._by_hardware([name for name, node in self.nodes.items() if node.runs]):
            speeds = {name: speed.settled(self.nodes[name].runs) for name in group}
            shared = speed.peer_medians(speeds.values()) if len(group) > _MANY else {}
            for name in group:
                peers = shared or speed.peer_medians(own for other, own in speeds.items() if other != name)
                found[name] = References(peers, ())
        return found

    def _looks_slow(self, name: str, references: References) -> bool:
        node = self.nodes[name]
        return node.can_run and bool(speed.wanted_again(node.runs, node.gpus, references, self._limits))

    def test_alone(self, seconds: float) -> None:
        self._say("checking the GPUs and measuring their speed")
        self._measure(list(self.nodes), seconds)
        references = self._references()
        while again := [name for name in references if self._looks_slow(name, references[name])]:
            self._say("measuring again where a GPU looked slow")
            self._measure(again, seconds)
        for name, against in references.items():
            node = self.nodes[name]
            node.findings += speed.judge(node.runs, node.gpus, against, self._limits)

    def test_in_pairs(self, seconds: float, first_port: int, offset: int) -> None:
        """Search among the nodes that are not bad and can run the probe. `offset` keeps jobs on different ports."""
        if len(self.nodes) == 1:
            return
        addresses, ports = self._steps.addresses(), (first_port + n % _PORTS for n in count(offset))

        def run(chosen: Sequence[Pair]) -> list[Trial]:
            self._say("running all-reduces in pairs")
            meetings = [f"{a},{b},{addresses.get(a, a)},{next(ports)}" for a, b in chosen]
            names = [name for pair in chosen for name in pair]
            answers = self._steps.run(names, {"kind": "pair", "python": self._python, "seconds": seconds}, meetings)
            for name, answer in answers.items():
                if "error" in answer:
                    self.nodes[name].findings.append(unknown(pairs.CHECK, answer["error"]))
            return [_trial(pair, answers) for pair in chosen]

        able = [name for name, node in self.nodes.items() if node.can_run and node.status is not Status.FAILURE]
        for group in self._by_hardware(able):
            search = pairs.Search(group, run, self._limits)
            for name, (finding, figure) in search.verdicts().items():
                self.nodes[name].pair_speed = figure
                self.nodes[name].findings += [] if finding.status is Status.OK else [finding]
            self.rounds += search.rounds

    def report_bad_nodes(self) -> None:
        for name, answer in self._steps.run(self.bad, {"kind": "flag"}).items():
            self.nodes[name].reported = answer.get("flagged", False)


def _trial(pair: Pair, answers: Mapping[str, Message]) -> Trial:
    if lost := tuple(name for name in pair if "error" in answers[name]):
        return Trial(pair, None, f"{' and '.join(lost)} dropped out", lost)
    speeds = [answers[name]["speed"] for name in pair]
    problem = next(filter(None, (answers[name]["problem"] for name in pair)), "")
    return Trial(pair, min(speeds) if all(speeds) else None, problem)
