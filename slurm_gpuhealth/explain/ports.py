"""Read `ibstat` and `ibstatus`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from slurm_gpuhealth.checks import infiniband
from slurm_gpuhealth.config.settings import Config, Expect
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.explain.pasted import MOST_DEVICES, NO_PAST, Output
from slurm_gpuhealth.model.findings import Finding, Status, unknown
from slurm_gpuhealth.model.readings import Port, PortsReading
from slurm_gpuhealth.model.text import one_line

IBSTAT = "ibstat"
_DEVICE = re.compile(r"(?:CA:?|Infiniband device) '([\w.:-]{1,64})'(?: port ([0-9]{1,3}) status:)?")
_PORT = re.compile(r"Port ([0-9]{1,3}):")
# ibstatus prints the kernel's files, in which a state has its number first.
_FIELD = re.compile(
    r"(CA type|[Ss]tate|Physical state|phys state|[Rr]ate|Link layer|link_layer):[ \t]+(?:[0-9]{1,2}: )?(.{1,60})"
)
_NAMES = {"ca type": "model", "physical state": "physical", "phys state": "physical", "link layer": "link_layer"}
_STATES = re.compile("down|init|initializing|armed|active|active_defer", re.IGNORECASE)
_ERROR = re.compile(r"ibpanic: \[[0-9]+\] \w+: |Fatal error: +(?:device '|No devices)")


def shows_ports(text: str) -> bool:
    field = _FIELD.fullmatch(text)
    return bool(_DEVICE.fullmatch(text) or _ERROR.match(text) or (field and _STATES.fullmatch(field[2])))


def _port(name: str, model: str, fields: dict[str, str]) -> Port:
    state = fields["state"].upper().replace("INITIALIZING", "INIT")
    rate = re.match(r"[0-9]{1,5}(?:\.[0-9]+)?", fields.get("rate", ""))
    kind = f"{model} {fields.get('link_layer', 'InfiniBand')}".strip()
    physical = one_line(fields.get("physical", "not shown"))
    return Port(name, state, physical, float(rate[0]) if rate and state == "ACTIVE" else None, kind, None, None)


def _inactive(ports: Sequence[Port], judged: Collection[str]) -> Iterator[Finding]:
    """Report the ports that are not active. They at most warn, since the text does not say which are cabled."""
    in_use = {port.kind for port in ports if port.active}
    for port in ports:
        if not port.active and port.name not in judged:
            # Most servers have Ethernet ports that nobody uses.
            is_spare = in_use and "Ethernet" in port.kind and port.kind not in in_use
            if port.physical == "LinkUp":
                status, meaning = Status.WARNING, "it has a link, and no subnet manager has activated it"
            else:
                status, meaning = Status.OK if is_spare else Status.WARNING, "that is a fault if it is cabled"
            summary = f"is {port.state.lower()} ({port.physical}); {meaning}"
            yield Finding("ib_ports", status, summary, code="ib", part=port.name)


class Ports(Output):
    def __init__(self, config: Config, budgets: Budgets) -> None:
        super().__init__(config, budgets)
        self._ports: dict[str, Port] = {}
        self._device = self._model = self._number = ""
        self._fields: dict[str, str] = {}

    def line(self, text: str) -> None:
        if found := _FIELD.fullmatch(text):
            self._field(_NAMES.get(found[1].lower(), found[1].lower()), found[2])
        elif found := _DEVICE.fullmatch(text):
            self._end_port()
            self._device, self._model, self._number = found[1], "", found[2] or ""
        elif self._device and (found := _PORT.fullmatch(text)):
            if self._number:
                self._end_port()
            self._number = found[1]
        elif _ERROR.match(text):
            self.recognised = True
            self._add([unknown(IBSTAT, one_line(text, 160))])

    def _field(self, name: str, value: str) -> None:
        if name == "model":
            self._model = value
            return
        if name in self._fields:  # grep has dropped the line that names the next port
            self._end_port()
        # Other programs print a state and a rate too.
        if self._device or self._fields or (name == "state" and _STATES.fullmatch(value)):
            self._fields[name] = value
        if "state" in self._fields and (name == "physical" or self._number):
            self.recognised = True

    def _end_port(self) -> None:
        fields, number, self._fields, self._number = self._fields, self._number, {}, ""
        if not self._device and "physical" not in fields:
            return
        name = f"{self._device}/{number or 1}" if self._device else f"port{len(self._ports) + 1}"
        if "state" not in fields:
            self._add([unknown(IBSTAT, "the text does not show its state")._replace(part=name)])
            self._device = ""
            return
        if not number and name in self._ports:
            name = f"{self._device}/{1 + sum(other.startswith(f'{self._device}/') for other in self._ports)}"
        if name in self._ports or len(self._ports) >= MOST_DEVICES:
            self._judge()
        self._hold_a_device()
        self._ports[name] = _port(name, self._model, fields)

    def _judge(self) -> None:
        ports, self._ports = tuple(self._ports.values()), {}
        self._release_devices()
        if not ports:
            return
        expect = self._config.expect
        if len(ports) == 1 < (expect.ib_ports or 0):  # someone asked about one port
            expect = Expect(ib_rate=expect.ib_rate)
        found = list(infiniband.judge(PortsReading(ports=ports), expect, NO_PAST))
        if expect.ib_ports is None or found:
            found += _inactive(ports, [finding.part for finding in found])
        self._add(found)

    def finish(self) -> None:
        self._end_port()
        self._device = ""
        self._judge()
