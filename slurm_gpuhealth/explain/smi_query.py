"""Read `nvidia-smi -q`, as text or XML, whole or in part.

Indentation is not used, since pasting and grep lose it. A field belongs to the last section that was named.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain import smi_fields, smi_xml
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.explain.pasted import MOST_DEVICES, NVIDIA_SMI, PCI, Output, judge_gpus
from slurm_gpuhealth.explain.smi_fields import FIELDS, OF_HEALTH, UNCORRECTED, Field, snake_case
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu, pci_address
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.model.text import one_line

_GPU = re.compile(rf"GPU ({PCI})")
# A field, which has a blank before its colon, or the name of a section.
_LINE = re.compile(r"([A-Z][\w .()/-]{0,80}?)(?:[ \t]+:(?:[ \t]+(.*))?)?")
_START = re.compile(
    rf"=+NVSMI LOG=+|<!DOCTYPE nvidia_smi_log|<nvidia_smi_log>|<gpu id=|<[a-z_]{{3,40}}>\Z|GPU {PCI}\Z"
    r"|(?:Driver Version|Attached GPUs|Pending) +: "
    r"|(?:Remapped Rows|Retired Pages|ECC Errors|Volatile|Aggregate|Fabric|Temperature|Link Width)\Z"
)
_PERIODS = {"volatile": "volatile", "volatile_count": "volatile", "aggregate": "aggregate"}
_FABRIC_SUMMARIES = {"Unhealthy": Status.FAILURE, "Limited Capacity": Status.WARNING}


def shows_a_query(text: str) -> bool:
    if _START.match(text):
        return True
    found = re.match(r"<(\w{1,80})>", text) or _LINE.fullmatch(text)
    field = found and FIELDS.get(snake_case(found[1]))
    return bool(field and field.name in OF_HEALTH)


class _Block:
    """The fields of one GPU. In an excerpt, it may have no address."""

    def __init__(self, pci: str | None = None) -> None:
        self.pci = pci
        self.values: dict[str, Any] = {}
        self.errors: dict[str, int] = {}
        self.seen: set[str] = set()  # also the fields that have no value
        self.doubt = ""  # about the first field that could not be read
        self.awaits_its_end = False

    @property
    def gpu(self) -> Gpu | None:
        return Gpu(pci=self.pci) if self.pci else None

    def take(self, field: Field, key: str, text: str) -> bool:
        """Store a field's value, and return whether it is one that nvidia-smi prints."""
        self.seen.add(field.name)
        if smi_fields.is_absent(text):
            return bool(text)
        code = smi_fields.error_code(text)
        if code and (field.query or code != smi_fields.UNKNOWN_ERROR):
            self.errors[field.query or field.name] = code
            return True
        try:
            value = field.parse(text[:100])
        except (KeyError, ValueError):
            if field.name in OF_HEALTH:  # people blank out what identifies a GPU
                self.doubt = self.doubt or f'cannot judge "{key}: {one_line(text, 60)}"'
            return bool(code)
        self.values[field.name] = max(value, self.values[field.name]) if field.name in self.values else value
        return True

    def doubts(self) -> Iterator[Finding]:
        if self.doubt:
            yield unknown(NVIDIA_SMI, self.doubt, self.gpu)
        if self.awaits_its_end:
            yield unknown(NVIDIA_SMI, "nvidia-smi's report is cut short", self.gpu)


class Query(Output):
    def __init__(self, config: Config, budgets: Budgets) -> None:
        super().__init__(config, budgets)
        self.with_mig: set[str | None] = set()  # UUIDs
        self._gpus: list[GpuReading] = []
        self._summaries: list[Finding] = []
        self._block: _Block | None = None
        self._driver: str | None = None
        self._attached: int | None = None
        self._shows_health = False
        self._section = self._period = ""
        self._counts_seen: set[str] = set()  # in this section

    def line(self, text: str) -> None:
        if text[0] == "<":
            for element in smi_xml.elements(text):
                self._element(element)
        elif gpu := _GPU.fullmatch(text):
            self._begin_gpu(gpu[1])
        elif not (found := _LINE.fullmatch(text)):
            self.interrupt()
        elif ":" in text:
            self._field(found[1], found[2] or "")
        else:
            self._begin_section(snake_case(found[1]))

    def interrupt(self) -> None:
        """Another line has come between, such as grep's "--", so the next field's section is not known."""
        self._section = self._period = ""

    def _element(self, element: smi_xml.Element) -> None:
        if element.tag == "gpu" and re.fullmatch(PCI, element.id):
            self._begin_gpu(element.id)
        elif element.value is not None:
            self._field(element.tag, element.value)
        else:
            self._begin_section(element.tag)

    def _begin_gpu(self, address: str | None) -> _Block:
        self._end_gpu()
        pci = address and pci_address(address)
        if len(self._gpus) >= MOST_DEVICES or (pci and any(gpu.gpu.pci == pci for gpu in self._gpus)):
            self.finish()
        if pci:
            self.interrupt()
        self._hold_a_device()
        self._block = _Block(pci)
        return self._block

    def _begin_section(self, name: str) -> None:
        self._section = name
        self._counts_seen.clear()
        if name.lstrip("/") not in ("single_bit", "double_bit"):
            self._period = _PERIODS.get(name, "")
        if name in ("processes", "/gpu") and self._block:
            self._block.awaits_its_end = False
            # Judging now keeps little in memory while the reports of many hosts are read.
            if len(self._gpus) + 1 == self._attached:
                self.finish()

    def _field(self, key: str, text: str) -> None:
        name = snake_case(key)
        if field := FIELDS.get(f"{self._section}/{name}") or FIELDS.get(name):
            if field is UNCORRECTED:
                self._count(name, key, text)
            elif not text.endswith(" us"):  # the time spent in a slowdown has the slowdown's name
                self._take(field, key, text)
        elif name == "driver_version" and re.fullmatch("[0-9.]{5,20}", text):
            self.finish()
            self._driver = text
        elif name == "attached_gpus" and re.fullmatch("[0-9]{1,4}", text):
            self._judge()
            self._attached, self.recognised = int(text), True
        elif name == "processes":
            self._begin_section(name)
        elif name == "product_brand" and self._block and self._attached:
            self._block.awaits_its_end = True  # only a whole report has this field
        elif (name, text) == ("pending", "Yes"):
            self._doubt("a row remap or a page retirement is pending, and the text does not show which")

    def _count(self, name: str, key: str, text: str) -> None:
        if name in self._counts_seen:  # grep has dropped the line that says Aggregate or Volatile
            self._period = ""
        self._counts_seen.add(name)
        if self._period == "volatile" or (not self._period and not re.fullmatch("[1-9][0-9]*", text)):
            self._take(UNCORRECTED, key, text)
        elif not self._period:
            self.recognised = True
            self._doubt("it counts uncorrectable errors, and the text does not show if they are Volatile or Aggregate")

    def _doubt(self, text: str) -> None:
        block = self._block or self._begin_gpu(None)
        block.doubt = block.doubt or text

    def _take(self, field: Field, key: str, text: str) -> None:
        block = self._block
        if block is None or (field.name in block.seen and field is not UNCORRECTED):
            block = self._begin_gpu(None)  # an excerpt without the lines that name the GPUs
        if block.take(field, key, text) and field.name in OF_HEALTH:
            self.recognised = self._shows_health = True

    def _end_gpu(self) -> None:
        block, self._block = self._block, None
        if not block:
            return
        if block.pci or block.seen & OF_HEALTH:
            self._gpus.append(smi_fields.reading(block.pci, block.values, block.errors))
        if block.values.get("mig") and len(self.with_mig) < MOST_DEVICES:
            self.with_mig.add(block.values.get("uuid"))
        if status := _FABRIC_SUMMARIES.get(summary := block.values.get("fabric_summary", "")):
            remedy = Remedy.RETEST if status is Status.FAILURE else Remedy.NONE
            said = f"nvidia-smi reports its fabric health as {summary.lower()}"
            self._summaries.append(Finding("fabric", status, said, block.gpu, remedy, Basis.CIRCUMSTANTIAL))
        self._add(block.doubts())

    def _omissions(self, shown: int) -> Iterator[Finding]:
        if self._attached is None:
            return
        summary = f"the text shows {shown} of {self._attached} GPUs"
        if not self._shows_health:
            yield unknown(NVIDIA_SMI, "the text has none of the fields that show a GPU's health")
        elif shown == 1 < self._attached:  # as with -i
            yield Finding(NVIDIA_SMI, Status.OK, summary, code="skipped")
        elif shown < self._attached:
            yield unknown(NVIDIA_SMI, summary)

    def _judge(self) -> None:
        self._end_gpu()
        gpus, summaries, self._gpus, self._summaries = self._gpus, self._summaries, [], []
        self._release_devices()
        expect = self._config.expect
        found = judge_gpus(gpus, expect if len(gpus) == self._attached else expect._replace(gpus=None), self._driver)
        # The summary also covers causes for which this driver prints no field.
        explained = {f.location for f in found if f.status is Status.FAILURE}
        found += [summary for summary in summaries if summary.location not in explained]
        omissions = list(self._omissions(len(gpus)))
        self._attached, self._shows_health = None, False
        self._add([*found, *omissions])

    def finish(self) -> None:
        self._judge()
        self._driver = None
