"""Judge whatever the load tools printed on one host."""

from __future__ import annotations

import re
from collections.abc import Iterator
from statistics import median
from typing import Any

from slurm_gpuhealth.checks import load
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.load import METRICS, LoadReport, Measure, Mishap
from slurm_gpuhealth.sources.load_tools import all_reduce, gpu_burn, gpu_fryer, nvbandwidth
from slurm_gpuhealth.sources.load_tools.parsing import Parser, untagged

_PARSERS: dict[str, type[Parser]] = {
    parser.test: parser for parser in (gpu_burn.Burn, gpu_fryer.Fryer, all_reduce.AllReduce, nvbandwidth.Bandwidth)
}
# One pattern for all, since it is tried on every line that has no stamp.
_SIGN = re.compile("|".join(f"(?P<{test}>{parser.signs})" for test, parser in _PARSERS.items()))


def shows_a_tool(text: str) -> bool:
    return bool(_SIGN.match(untagged(text)))


def _laggards(report: LoadReport, share: float) -> Iterator[Finding]:
    """Warn of GPUs that are slower than the others. They never fail, since a saved run cannot be repeated."""
    convicted = {error.ordinal for error in report.errors if error.kind is Mishap.SLOW}
    for metric, value, ordinal in report.measures:
        others = [other.value for other in report.measures if other.metric == metric and other.ordinal != ordinal]
        if others and ordinal not in convicted and value < (1 - share) * (usual := median(others)):
            label, unit = METRICS[metric]
            summary = f"{label} is {1 - value / usual:.0%} below the other GPUs: {value:.1f} against {usual:.1f} {unit}"
            yield Finding(
                load.CHECK, Status.WARNING, summary, Gpu(ordinal), Remedy.RETEST, Basis.CIRCUMSTANTIAL, report.test
            )


class LoadOutput:
    """Splits the text into runs of the tools. A run lasts until the next begins, as stderr can follow the verdict."""

    def __init__(self, config: Config, budgets: Budgets) -> None:
        self._config, self._budgets = config, budgets
        self._run: Parser | None = None
        self.kinds: set[str] = set()
        self.findings: dict[Finding, None] = {}
        self.measures: list[Measure] = []

    def _begin(self, run: Parser) -> None:
        self.finish()
        self._run = run
        self.kinds.add(run.name)

    def line(self, text: str) -> None:
        if sign := _SIGN.match(text):
            parser = _PARSERS[sign.lastgroup or ""]
            if not isinstance(self._run, parser) or self._run.is_of_next_run(text):
                self._begin(parser())
        if self._run:
            self._run.feed(text)

    def document(self, document: dict[str, Any]) -> None:
        if gpu_fryer.owns(document) and (not isinstance(self._run, gpu_fryer.Fryer) or self._run.has_had(document)):
            self._begin(gpu_fryer.Fryer())
        if isinstance(self._run, gpu_fryer.Fryer):
            self._run.document(document)
        if nvbandwidth.owns(document):
            self._bandwidth().document(document)

    def broken_document(self, text: str) -> None:
        if '"nvbandwidth"' in text[:100]:
            self._bandwidth().broken_document(text)

    def _bandwidth(self) -> nvbandwidth.Bandwidth:
        """Return the run that a JSON report belongs to. nvbandwidth prints lines on corrupt data before the report."""
        if isinstance(self._run, nvbandwidth.Bandwidth) and not self._run.begun:
            return self._run
        self._begin(run := nvbandwidth.Bandwidth())
        return run

    def finish(self) -> None:
        run, self._run = self._run, None
        if run:
            report = run.report()
            before = len(self.findings)
            self.findings.update(dict.fromkeys([*load.judge(report, ()), *_laggards(report, self._config.speed.warn)]))
            self._budgets.findings.spend(len(self.findings) - before)
            self._budgets.speeds.spend(len(report.measures))
            self.measures += report.measures
