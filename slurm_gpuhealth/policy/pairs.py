"""Name the nodes with a bad network from all-reduces between pairs.

First all nodes run in pairs, at once. Then each node of a pair that failed runs with a node that passed.

A pair falls short if it hangs, gets a wrong sum, or is `speed.warn` below the upper quartile of the pairs. A node is
blamed only if it falls short with two partners. Nobody is blamed if every pair fails, or if nodes that had passed fail
too. A single pair, or pairs that are all equally slow, pass, because there is nothing to compare them with.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence

from slurm_gpuhealth.config.settings import Speed
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.model.value import NamedTuple

CHECK = "pair"

Pair = tuple[str, str]


class Trial(NamedTuple):
    pair: Pair
    speed: float | None  # GB/s. None: it hung, crashed or gave a wrong sum
    problem: str = ""
    lost: tuple[str, ...] = ()  # the nodes that dropped out; the trial then says nothing of the partner


Round = Callable[[Sequence[Pair]], Sequence[Trial]]


class Verdict(NamedTuple):
    finding: Finding
    speed: float | None = None  # the speed of the deciding trial


def _par(trials: Sequence[Trial]) -> float:
    """Return the speed of a healthy pair: the upper quartile, which holds even when most pairs have a bad node."""
    speeds = sorted(trial.speed for trial in trials if trial.speed)
    return speeds[math.ceil(0.75 * (len(speeds) - 1))] if speeds else 0


def _in_twos(nodes: Sequence[str]) -> list[Pair]:
    return list(zip(nodes[::2], nodes[1::2], strict=False))


class Search:
    """A search for bad nodes among nodes of one hardware type. `run` tests a list of pairs at the same time."""

    def __init__(self, nodes: Sequence[str], run: Round, limits: Speed) -> None:
        self._nodes, self._run, self._limits = nodes, run, limits
        self.rounds: list[Sequence[Trial]] = []
        self.par = 0.0
        self._verdicts: dict[str, Verdict] = {}
        self._lost: set[str] = set()
        self._failed: dict[str, list[Trial]] = {node: [] for node in nodes}

    def _passes(self, trial: Trial, share: float) -> bool:
        return bool(trial.speed and not trial.lost and trial.speed >= self.par * (1 - share))

    def _round(self, pairs: Sequence[Pair]) -> Sequence[Trial]:
        trials = self._run(pairs)
        self.rounds.append(trials)
        self._lost.update(node for trial in trials for node in trial.lost)
        return trials

    def _note(self, node: str, trial: Trial) -> None:
        if self._passes(trial, self._limits.warn):
            self._verdicts[node] = Verdict(Finding(CHECK, Status.OK, ""), trial.speed)
        elif not trial.lost:
            self._failed[node].append(trial)
        if self.par and len(self._failed[node]) > 1:  # it failed with two partners, the second known to be good
            self._verdicts[node] = Verdict(self._blame(self._failed[node]), trial.speed)

    def _blame(self, trials: Sequence[Trial]) -> Finding:
        best = max(trials, key=lambda trial: trial.speed or 0)
        figure = trials[-1].speed or best.speed
        what = f"runs at {figure:.4g} GB/s" if figure else "does not finish"
        finding = Finding(
            CHECK, Status.FAILURE, f"all-reduce {what}, others at {self.par:.4g} GB/s", None, Remedy.RETEST
        )
        if self._passes(best, self._limits.fail):
            return finding._replace(status=Status.WARNING, remedy=Remedy.NONE)
        return finding._replace(basis=Basis.CIRCUMSTANTIAL, evidence=trials[-1].problem)

    def _open(self) -> list[str]:
        return [node for node in self._nodes if node not in self._verdicts and node not in self._lost]

    def _passed(self) -> list[str]:
        return [
            n for n, verdict in self._verdicts.items() if verdict.finding.status is Status.OK and n not in self._lost
        ]

    def _first_round(self) -> None:
        """Test all nodes in pairs, and set `par`. Repeat if nodes dropped out and no pair gave a speed."""
        while len(nodes := self._open()) > 1:
            lost = len(self._lost)
            trials = [*self._round(_in_twos(nodes))]
            if len(nodes) == 3:  # one pair has no other to be compared with
                for node in nodes[:2]:
                    trials += self._round([(nodes[2], node)]) if len(self._lost) == lost else []
            self.par = _par([trial for trial in trials if not trial.lost])
            if self.par or len(self._lost) == lost:
                for trial in trials:
                    for node in trial.pair:
                        self._note(node, trial)
                return

    def _matched(self, passed: list[str]) -> list[Pair]:
        """Pair each suspect with a node that it has not met, and remove that node from `passed`."""
        pairs = []
        for suspect in self._open():
            met = {node for trial in self._failed[suspect] for node in trial.pair}
            if partner := next((node for node in passed if node not in met), None):
                passed.remove(partner)
                pairs.append((suspect, partner))
        return pairs

    def verdicts(self) -> dict[str, Verdict]:
        """Run the search, and return a verdict for each node that has not dropped out."""
        self._first_round()
        all_failed = any(self._failed.values()) and not self.par
        why = "every pair failed, so no node is blamed" if all_failed else "no healthy node is left to pair it with"
        while pairs := self._matched(spare := self._passed()):
            control = _in_twos(spare)[:2]
            trials = self._round([*pairs, *control])
            if control and not any(self._passes(trial, self._limits.fail) for trial in trials):
                why = "nodes that had passed failed too, so no node is blamed"
                break
            for trial in trials[: len(pairs)]:
                self._note(trial.pair[0], trial)
        for node in self._open():
            problems = [trial.problem for trial in self._failed[node] if trial.problem]
            self._verdicts[node] = Verdict(unknown(CHECK, ": ".join([why, *problems[:1]])))
        return {node: verdict for node, verdict in self._verdicts.items() if node not in self._lost}


def _faults(incident: Incident) -> Collection[Finding]:
    return [fault for fault in incident.faults if fault.tag == CHECK]


def owes_a_test(incident: Incident) -> bool:
    return bool(_faults(incident)) and not incident.pair_passed


def still_standing(incident: Incident, speed: float, limits: Speed) -> list[Finding]:
    return falls_short(_faults(incident), speed, limits)


def falls_short(faults: Collection[Finding], speed: float, limits: Speed) -> list[Finding]:
    """Return the pair faults that this speed does not clear.

    A lone pair has no others to compare with, so the bar is the other pairs' speed when the fault was found. That speed
    is read from the fault's summary, which the drain reason also holds.
    """
    pars = [(fault, re.search(r"others at ([0-9.e+-]+) GB/s", fault.summary)) for fault in faults]
    return [
        fault._replace(summary=f"all-reduce runs at {speed:.4g} GB/s, {par[0]}")
        for fault, par in pars
        if par and speed < float(par[1]) * (1 - limits.fail)
    ]
