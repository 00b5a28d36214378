"""`gpuhc fabric`: all-reduces between pairs of nodes, to name those with a bad network.

Only nodes of the same hardware are paired, and `policy/pairs.py` chooses the pairs. A pair meets at its first node's
NodeAddr, on one of the ports from `load.port`. PyTorch does not authenticate those connections.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.fleet.bench_nodes import BenchNodes
from slurm_gpuhealth.fleet.transport import Message
from slurm_gpuhealth.model.findings import Finding, Status, unknown
from slurm_gpuhealth.policy.pairs import CHECK, Pair, Search, Trial, Verdict

_PORTS = 100


class Surveyed(NamedTuple):
    verdicts: dict[str, Verdict]
    rounds: list[list[Trial]]


class Fabric:
    def __init__(self, bench_nodes: BenchNodes, config: Config, seconds: float, wait: float) -> None:
        self._bench_nodes, self._config, self._seconds, self._wait = bench_nodes, config, seconds, wait
        self._ports = count()  # a new one for each pair, as a hung test may still hold the last

    def _round(self, pairs: Sequence[Pair]) -> list[Trial]:
        bench_nodes, errands = self._bench_nodes, {}
        for pair in pairs:
            where = (
                bench_nodes.members[pair[0]].address,
                self._config.load.port + next(self._ports) % _PORTS,
                self._wait,
            )
            for rank, name in enumerate(pair):
                errands[name] = {
                    "kind": "pair",
                    "meeting": (rank, *where),
                    "partner": pair[1 - rank],
                    "seconds": self._seconds,
                }
        answers = bench_nodes.send(errands)
        return [_trial(pair, [answers.get(name) for name in pair]) for pair in pairs]

    def _able_alone(self, verdicts: dict[str, Verdict]) -> None:
        """Run the probe alone on each node that failed without a speed.

        If the probe cannot run there either, the failure says nothing about the network, so it becomes unknown.
        """
        mute = [name for name, v in verdicts.items() if v.finding.status is Status.FAILURE and v.speed is None]
        alone = self._bench_nodes.send(
            {name: {"kind": "measure", "tests": ["probe"], "seconds": self._seconds} for name in mute}
        )
        for name, answer in alone.items():
            if doubts := [f for f in map(Finding.from_json, answer["findings"]) if f.status is Status.UNKNOWN]:
                verdicts[name] = Verdict(unknown(CHECK, f"the probe fails even without a partner: {doubts[0].summary}"))

    def search(self, names: Sequence[str]) -> Surveyed:
        """Run the pair tests among these members, and leave them drained. One that drops out gets no verdict."""
        kinds: dict[str, list[str]] = {}
        for name in names:
            kinds.setdefault(self._bench_nodes.members[name].hardware, []).append(name)
        verdicts: dict[str, Verdict] = {}
        rounds: list[list[Trial]] = []
        for nodes in kinds.values():
            search = Search(nodes, self._round, self._config.speed)
            verdicts |= search.verdicts()
            rounds += map(list, search.rounds)
        self._able_alone(verdicts)
        return Surveyed(verdicts, rounds)

    def survey(self, drain: bool) -> Surveyed:
        bench_nodes = self._bench_nodes
        verdicts, rounds = self.search(list(bench_nodes.members))
        bench_nodes.dismiss({name: {**last_words(verdict), "drain": drain} for name, verdict in verdicts.items()})
        for name, why in bench_nodes.dropped.items():
            if name not in verdicts or verdicts[name].finding.key != why.key:
                verdicts[name] = Verdict(why)
        return Surveyed(dict(sorted(verdicts.items())), rounds)


def _trial(pair: Pair, answers: Sequence[Message | None]) -> Trial:
    if lost := tuple(name for name, answer in zip(pair, answers, strict=True) if answer is None):
        return Trial(pair, None, f"{' and '.join(lost)} dropped out", lost)
    speeds = [answer["speed"] for answer in answers if answer]
    problem = next((answer["problem"] for answer in answers if answer and answer["problem"]), "")
    return Trial(pair, min(speeds) if all(speeds) else None, problem)


def last_words(verdict: Verdict) -> Message:
    if verdict.finding.status is Status.FAILURE:
        return {"findings": [verdict.finding.to_json()]}
    return {"pair_speed": verdict.speed}
