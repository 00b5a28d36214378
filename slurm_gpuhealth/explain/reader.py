"""Read what one host printed, in which kernel lines, JSON and tables can follow one another."""

from __future__ import annotations

import json

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain import prefixes
from slurm_gpuhealth.explain.dcgm import TITLE, DcgmOutput
from slurm_gpuhealth.explain.kernel import KernelMessages, dmesg_lines, journal_line
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.explain.load import LoadOutput
from slurm_gpuhealth.explain.records import Record
from slurm_gpuhealth.explain.reports import Report, starts_json
from slurm_gpuhealth.explain.tools import Tools
from slurm_gpuhealth.sources.load_tools.parsing import untagged

_JSON = json.JSONDecoder(strict=False)


def split_margin(line: str) -> tuple[int, str]:
    text = line.lstrip()
    indent = len(line[: len(line) - len(text)].expandtabs())
    text = text.rstrip()
    return indent, text.strip("`") if text.startswith("`") else text


class Reader:
    def __init__(self, config: Config, budgets: Budgets) -> None:
        self.kernel = KernelMessages(config, budgets)
        self.dcgm = DcgmOutput(config, budgets)
        self.load = LoadOutput(config, budgets)
        self.tools = Tools(config, budgets)
        self.problem = ""  # why some or all of the output is missing
        self.ending = ""  # how the command ended, if clush or pdsh say that it failed
        self._budgets = budgets
        self._record: Record | None = None
        self._report: Report | None = None
        self._seq = 0
        self._last_skipped = ""

    @property
    def is_idle(self) -> bool:
        return self._record is None

    @property
    def awaits_a_name(self) -> bool:
        """Whether the next line may be the rest of a process name, whatever it looks like."""
        return self._record is not None and self._record.awaits_a_name

    @property
    def can_skip(self) -> bool:
        """Whether another stamped line, with no keyword and no indentation, would only be counted."""
        return bool(self._last_skipped) or (self.kernel.recognised and not self._report and not self.awaits_a_name)

    def skip(self, last: str, count: int) -> None:
        """Count such lines. The last is kept, since the next line may continue its record."""
        self._last_skipped = last
        self._seq += count

    def catch_up(self) -> None:
        """Parse the last line that was skipped. Call this before giving the reader another line."""
        if self._last_skipped:
            text, self._last_skipped = self._last_skipped.rstrip(), ""
            self._seq -= 1
            self.feed(text, 0, prefixes.parse(text))

    def continues(self, text: str, indent: int, line: prefixes.Line) -> bool:
        """Add the line to the record before if it belongs there, and return whether it did."""
        if self._record and self._record.continues_with(text, indent, line.prefixed):
            self._record.add(text)
            return True
        return False

    def feed(self, text: str, indent: int, line: prefixes.Line) -> None:
        """Read a line that continues no record. `line` is `text`, parsed."""
        if text[:1] == "[" and not line.prefixed:
            text = untagged(text)
        if not text:
            return
        first = self._seq == 0
        self._seq += 1
        self._end_record()
        if self._report and (line.prefixed or not self._report.takes(text)):
            self._end_report()
        if not self._report and not line.prefixed and (starts_json(text) or TITLE.match(text)):
            self._report = Report(starts_json(text), self._budgets.unfinished)
        if self._report:
            if self._report.add(text):
                self._end_report()
            return
        self._record = Record(line, indent, self._seq, first)
        if not line.prefixed:
            self.dcgm.line(text)
            self.load.line(text)
        if self.tools.line(text, line):
            self._record = None

    def finish(self) -> None:
        self.catch_up()
        self._end_record()
        self._end_report()
        self.load.finish()
        self.tools.finish()

    def _end_record(self) -> None:
        record, self._record = self._record, None
        if record:
            self.kernel.feed(record.head, record.message, record.seq)

    def _end_report(self) -> None:
        report, self._report = self._report, None
        if report and report.is_json:
            self._read_json("\n".join(report.close()))
        elif report:
            self.dcgm.table(report.close())

    def _read_json(self, text: str) -> None:
        try:
            document, _ = _JSON.raw_decode(text)
        except (ValueError, RecursionError):
            if '"_TRANSPORT"' in text or '"__CURSOR"' in text:
                self.problem = "a journal entry is cut short or damaged"
            else:
                self.dcgm.broken_document(text)
                self.load.broken_document(text)
            return
        entry = journal_line(document)
        for line in [entry] if entry else dmesg_lines(document):
            self._seq += not entry  # an entry of the journal has been counted as a line
            self.kernel.feed(line, line.message, self._seq)
        self.dcgm.document(document)
        self.load.document(document)
        self.tools.fabric_manager.journal_entry(document)
