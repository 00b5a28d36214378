"""Turn what a node answered during `gpuhc accept` into its sheet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from slurm_gpuhealth.config.settings import Suite
from slurm_gpuhealth.fleet.bench_nodes import Member
from slurm_gpuhealth.fleet.transport import Message
from slurm_gpuhealth.model.acceptance import Compared, Entry, Grade, Sheet
from slurm_gpuhealth.model.findings import Finding, Status, worst
from slurm_gpuhealth.model.load import METRICS, metric_of
from slurm_gpuhealth.store.archive import Archive


def _not_shown(findings: Sequence[Finding], tests: Sequence[Entry]) -> list[Finding]:
    shown = {(finding.key, finding.evidence or finding.summary) for test in tests for finding in test.findings}
    return [f for f in findings if f.status is not Status.OK and (f.key, f.evidence or f.summary) not in shown]


def _of_test(test: str, findings: Sequence[Finding]) -> Iterator[Finding]:
    """One finding covers all of a GPU's slow speeds, with a line of evidence for each. Yield only this test's part."""
    for finding in findings:
        if finding.check == "speed":
            lines = zip(finding.related, finding.evidence.splitlines(), strict=False)
            if own := [line for metric, line in lines if metric.partition(".")[0] == test]:
                yield finding._replace(summary=own[0])
        elif finding.code == test:
            yield finding


def load_tests(suite: Suite, answer: Message, earlier: Sequence[Entry]) -> list[Entry]:
    """Return an entry for each load test of the suite and for each part that it skipped, and one for other findings."""
    findings, entries = [Finding.from_json(data) for data in answer["findings"]], []
    for test in dict.fromkeys((*suite.tests, *suite.if_installed)):
        if not (ran := answer["tests"].get(test)):
            entries.append(Entry(test, Grade.NOT_RUN, "the load tests stopped before this one began"))
        elif not ran["installed"]:
            result = Grade.NOT_RUN if test in suite.tests else Grade.SKIPPED
            entries.append(Entry(test, result, "it is not installed", list(_of_test(test, findings))))
        else:
            entry = Entry.judged(test, list(_of_test(test, findings)), ran["started"], ran["ended"])
            entries.append(entry._replace(detail=ran["detail"]))
            for part in ran["skipped"]:
                what, _, why = part.partition(": ")
                entries.append(Entry(f"{test}: {what}", Grade.SKIPPED, why))
    rest = _not_shown(findings, [*earlier, *entries])
    if rest or answer["under_load"]:
        return [*entries, Entry.judged("readings under load", rest)]
    return [*entries, Entry("readings under load", Grade.SKIPPED, "no test ran long enough to take a reading")]


class Record:
    """What is known so far of one node."""

    def __init__(self) -> None:
        self.tests: list[Entry] = []
        self.speeds: list[Compared] = []
        self.under_load: Sequence[Message] = ()
        self.versions: dict[str, str | None] = {}
        self.stopped = ""  # why it takes no more tests

    @property
    def all_ran(self) -> bool:
        return all(test.result.status is not Status.UNKNOWN for test in self.tests)

    @property
    def has_failed(self) -> bool:
        return any(test.result is Grade.FAILED for test in self.tests)

    def stop(self, last: Entry) -> None:
        self.tests.append(last)
        self.stopped = self.stopped or f"testing stopped at: {last.name}"

    def add_measures(self, answer: Message, peers: Mapping[str, float]) -> None:
        findings, order = [Finding.from_json(data) for data in answer["findings"]], list(METRICS)
        self.under_load = answer["under_load"]
        self.versions |= answer["versions"]
        for speed in sorted(answer["speeds"], key=lambda s: order.index(s["metric"]) if s["metric"] in order else 0):
            metric, gpu = speed["metric"], speed["gpu"]
            status = worst(f.status for f in findings if metric in f.related and (f.gpu and f.gpu.number) == gpu)
            self.speeds.append(Compared(metric, *metric_of(metric), gpu, speed["value"], peers.get(metric), status))

    def add_the_rest(self, findings: Sequence[Finding]) -> None:
        """Record what the node found at the end that no test has shown."""
        if rest := _not_shown(findings, self.tests):
            self.tests.append(Entry.judged("other findings", rest))

    def sheet(self, name: str, suite: Suite, member: Member | None, by: str, started: float, ended: float) -> Sheet:
        about = (member and member.about) or {}
        return Sheet(
            *(name, suite._asdict(), by, started, ended, self.tests, self.speeds, self.under_load),
            hardware=member.hardware if member else None,
            system=about.get("system", {}),
            versions={**about.get("versions", {}), **self.versions},
            gpus=about.get("gpus", ()),
        )


def with_archived_gpus(sheet: Sheet, archive: Archive, fetched: Mapping[str, float]) -> Sheet:
    """A node that failed at the start has not listed its GPUs, and its vendor needs their serials most."""
    if sheet.gpus or not (gpus := archive.gpus(sheet.node)):
        return sheet
    return sheet._replace(gpus=gpus, gpus_as_of=fetched.get(sheet.node), versions={"driver": gpus[0].get("driver")})
