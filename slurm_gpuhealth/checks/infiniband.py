"""Choose the network ports that jobs use, and check them.

A port that is down is a fault only if it is expected to be up. The rules hold for every kind of network, though
they and their settings are named for InfiniBand.

`expect.ports` names the ports to watch. Without it, `for_jobs` chooses them, and the node learns their rates and PCIe
widths at its first healthy run. Until then a dead port looks like one that was never cabled, so it fails only against
`expect.ib_ports`, and otherwise at most warns. Ports that release 0.1 learned and jobs do not use also only warn.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from slurm_gpuhealth.config.settings import Expect
from slurm_gpuhealth.model.baselines import Baselines
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.readings import Port, PortsReading

# The ports of a large node's fabric, its rails, come in multiples of this. A management card has fewer.
_RAILS = 4
# What a node learns of a port, as the second word of a key in its baselines.
_RATE, _WIDTH, _NOT_FOR_JOBS = "ib_rate", "pcie_width", "not_for_jobs"

Rates = Mapping[str, float]  # Gb/s, by the port's name


def _finding(check: str, port: str, summary: str, status: Status = Status.FAILURE) -> Finding:
    remedy = Remedy.RETEST if status is Status.FAILURE else Remedy.NONE
    return Finding(
        check, status, summary, None, remedy, Basis.CIRCUMSTANTIAL, "ib" if check == "ib_ports" else "", part=port
    )


def _as_warnings(findings: Iterable[Finding], more: str = "") -> list[Finding]:
    return [f._replace(status=Status.WARNING, remedy=Remedy.NONE, summary=f.summary + more) for f in findings]


def _is_plane(name: str) -> bool:
    """Whether the device is one plane of an XDR port. Those devices only serve the subnet manager."""
    return name.startswith("smi")


def without_planes(ports: Sequence[Port]) -> list[Port]:
    return [port for port in ports if not _is_plane(port.name)]


def _grouped(ports: Sequence[Port], field: str) -> list[list[Port]]:
    groups: dict[str, list[Port]] = {}
    for port in ports:
        groups.setdefault(getattr(port, field), []).append(port)
    return list(groups.values())


def for_jobs(ports: Sequence[Port], known: Rates | None = None) -> list[Port]:
    """Return the ports that jobs use: of the groups with one link layer and rate, the one with the most bandwidth.

    A port counts at the best rate of its kind, so dead and slow rails do not change the choice. `known` gives the
    rates of ports that are down.
    """
    ports, known = without_planes(ports), known or {}
    groups: dict[tuple[str, float], list[Port]] = {}
    for alike in _grouped(ports, "kind"):
        if rates := [port.rate or known.get(port.name, 0) for port in alike if port.active or port.name in known]:
            groups.setdefault((alike[0].layer, max(rates)), []).extend(alike)

    def bandwidth(group: tuple[str, float]) -> tuple[float, bool, float]:
        # A management card is on Ethernet and has its second port only as a spare, so Ethernet counts half.
        layer, rate = group
        return (rate or 100) * len(groups[group]) / (2 if layer == "Ethernet" else 1), layer != "Ethernet", rate

    chosen = {port.name for port in groups[max(groups, key=bandwidth)]} if groups else ()
    return [port for port in ports if port.name in chosen]


def dead_fabric(ports: Sequence[Port]) -> list[Port]:
    """Return the ports of a model of card whose ports are all down, if jobs more likely use those than the ones up.

    A port that is down does not tell its rate, and looks like one that was never cabled.
    """
    working = for_jobs(ports)
    layer = working[0].layer if working else "InfiniBand"
    for alike in _grouped(without_planes(ports), "kind"):
        if any(port.active for port in alike):
            continue
        if alike[0].layer == layer:
            if len(alike) >= _RAILS and len(alike) > len(working):
                return alike
        elif layer == "Ethernet" and 2 * len(alike) >= len(working):
            return alike
    return []


def _learned_rates(ports: Sequence[Port], learned: Mapping[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the learned rates of the jobs' ports, and of the other ports.

    Release 0.1 also learned planes and representors, which are no longer read.
    """
    names = {port.name for port in ports}
    read_in_part = {port.device for port in ports if port.unread}
    of_jobs: dict[str, float] = {}
    others: dict[str, float] = {}
    for key, rate in learned.items():
        name, _, what = key.rpartition(" ")
        if what == _RATE and not _is_plane(name) and (name in names or name.partition("/")[0] not in read_in_part):
            (others if f"{name} {_NOT_FOR_JOBS}" in learned else of_jobs)[name] = rate
    return of_jobs, others


def _values(ports: Iterable[Port]) -> dict[str, float]:
    active = [port for port in ports if port.active]
    widths = {f"{port.name} {_WIDTH}": port.width for port in active if port.width is not None}
    return {f"{port.name} {_RATE}": port.rate or 0 for port in active} | widths


def _corrected(ports: Sequence[Port], learned: Mapping[str, float]) -> dict[str, float]:
    """Return the baselines with the choice of ports corrected: release 0.1 may have learned management ports.

    Nothing is forgotten. Such ports are marked, and the jobs' ports are added if none of them was learned.
    """
    rates, others = _learned_rates(ports, learned)
    known = [port for port in ports if port.name in rates]
    # Without a missing port, or one whose rate was lost with the store, the choice would be wrong.
    if not rates or len(known) < len(rates) or not all(rates.values()):
        return dict(learned)
    at_best = [p._replace(rate=rates[p.name]) if (p.rate or 0) < rates.get(p.name, 0) else p for p in ports]
    chosen = {port.name: port for port in for_jobs([port for port in at_best if port.name not in others], rates)}
    marks = {f"{name} {_NOT_FOR_JOBS}": 1.0 for name in rates if name not in chosen}
    if len(marks) < len(rates):
        return {**learned, **marks}
    # A few ports on Ethernet may be for management. A few on a link layer that was learned have been cabled since.
    layers = {"Ethernet", *(port.layer for port in known)}
    may_be_for_other_uses = len(chosen) < _RAILS and all(port.layer in layers for port in chosen.values())
    return dict(learned) if may_be_for_other_uses else {**_values(chosen.values()), **learned, **marks}


def learn(
    ports: Sequence[Port], expect: Expect, learned: Mapping[str, float], *, as_meant: bool = False
) -> dict[str, float]:
    """Return the baselines with what a healthy reading adds. With `as_meant`, ports that are down are unused."""
    if expect.ports:
        return {**_values(port for port in ports if port.name in expect.ports), **learned}
    if any(_learned_rates(ports, learned)):
        return _corrected(ports, learned)
    return {**_values(for_jobs(ports) if as_meant or not dead_fabric(ports) else ()), **learned}


class _Node:
    """A node's ports, split into the jobs' ports and the others with the help of what the node has learned."""

    def __init__(self, ports: Sequence[Port], past: Baselines) -> None:
        self.all, self.ports = ports, without_planes(ports)
        self.by_name = {port.name: port for port in ports}
        self.rates, self.other_rates = _learned_rates(ports, _corrected(ports, past.learned))
        kinds = {port.kind for port in self.ports if port.name in self.rates}
        self.jobs = for_jobs([port for port in self.ports if port.kind in kinds or not self.rates], self.rates)
        self.dead = [] if self.rates else dead_fabric(ports)

    def watched(self, expect: Expect) -> list[str]:
        in_use = [port.name for port in self.dead] or [port.name for port in self.jobs if port.active]
        return list(dict.fromkeys(expect.ports or (*self.rates, *in_use)))

    def shortfalls(self, rates: Rates) -> list[Finding]:
        return list(filter(None, (_shortfall(name, self.by_name.get(name), rate) for name, rate in rates.items())))

    def short_among(self, ports: Iterable[Port], rate: float = 0) -> list[Finding]:
        return self.shortfalls({port.name: rate for port in ports})


def watched(ports: Sequence[Port], expect: Expect, past: Baselines) -> list[str]:
    """Return the names of the ports that are checked, among them any that are expected and missing."""
    return [] if expect.ib_ports == 0 else _Node(ports, past).watched(expect)


def _shortfall(name: str, port: Port | None, rate: float) -> Finding | None:
    if port is None:
        return _finding("ib_ports", name, "is missing")
    if not port.active:
        return _finding("ib_ports", name, f"is {port.state.lower() or 'unreadable'} ({port.physical})")
    if port.rate is not None and port.rate < rate:
        return _finding("ib_ports", name, f"runs at {port.rate:g} Gb/s, not {rate:g}")
    return None


def _good(ports: Iterable[Port], rate: float) -> list[Port]:
    return [port for port in ports if not _shortfall(port.name, port, rate)]


def _counted_by_release_0_1(ports: Sequence[Port]) -> list[Port]:
    """Return the InfiniBand ports if they are at least half of all RDMA ports, and else the other ones."""
    rdma = [port for port in ports if port.layer != "Slingshot"]
    lead = sum((1 + port.unread) * (1 if port.layer == "InfiniBand" else -1) for port in rdma)
    return [port for port in rdma if (port.layer == "InfiniBand") == (lead >= 0)]


def _counts_other_ports(node: _Node, count: int, rate: float) -> bool:
    """Whether `expect.ib_ports` counts a whole link layer, as in release 0.1, and that layer has enough good ports."""
    if any(port.unread for port in node.jobs):  # it may count representors
        return True
    good = len(_good(node.jobs, rate))
    has_all_rails = 0 < good < count != len(node.jobs) and good % _RAILS == 0
    total = sum(1 + port.unread for port in _good(_counted_by_release_0_1(node.all), rate))
    return total == count or (total > count and has_all_rails)


def _short_of_count(node: _Node, count: int, rate: float) -> list[Finding]:
    """Return the failures for too few good ports. They name the ports at fault if those can be identified."""
    if learned := node.shortfalls({name: rate for name, was in node.rates.items() if was >= rate}):
        return learned
    pools = [node.jobs, *_grouped(node.ports, "layer")]
    pool = next((pool for pool in pools if len(pool) == count > len(_good(pool, rate))), node.jobs or node.ports)
    good, suspects = len(_good(pool, rate)), node.short_among(pool, rate)
    if len(suspects) == count - good:
        return suspects
    summary = f"{good} of {count} ports are active" + (f" at {rate:g} Gb/s" if rate else "")
    if len(suspects) > count - good:
        summary += f"; see {', '.join(suspect.part for suspect in suspects)}"
    return [_finding("ib_ports", "", summary)._replace(evidence="\n".join(suspect.described for suspect in suspects))]


def _against_count(node: _Node, count: int, rate: float) -> list[Finding]:
    good = len(_good(node.jobs, rate))
    if len(node.dead) == count != good and not _counts_other_ports(node, count, rate):
        return node.short_among(node.dead)
    if good >= count:
        gone = node.shortfalls({name: rate for name, was in node.rates.items() if was >= rate})
        return [*_as_warnings(gone), *_dead_fabric_warnings(node)]
    if _counts_other_ports(node, count, rate):
        # The count may just as well be of the jobs' ports, with others that happen to make up for the dead ones.
        doubts = node.short_among(node.jobs) if len(node.jobs) == count and not node.rates else []
        return [*node.shortfalls(node.rates), *_as_warnings(doubts), *_dead_fabric_warnings(node)]
    return _short_of_count(node, count, rate)


def _dead_fabric_warnings(node: _Node) -> list[Finding]:
    return _as_warnings(node.short_among(node.dead), "; if jobs do not use it, set expect.ports")


def _is_rate_of_other_ports(node: _Node, rate: float) -> bool:
    """Whether the rate suits only another link layer, to which release 0.1 may have applied it."""
    layers = _grouped([port for port in node.ports if port.active], "layer")
    return not _good(node.jobs, rate) and any(_good(layer, rate) == layer for layer in layers)


def _against_learned(node: _Node, rate: float | None) -> list[Finding]:
    if node.dead:
        return _dead_fabric_warnings(node)
    active = [port.name for port in node.jobs if port.active]
    if rate and _is_rate_of_other_ports(node, rate):
        rate = None
    found = node.shortfalls(node.rates | (dict.fromkeys(active, rate) if rate else {}))
    if not node.rates and len(node.jobs) % _RAILS == 0 and 4 * len(active) >= 3 * len(node.jobs):
        found += _as_warnings(node.short_among(node.jobs), ", unlike the other rails")
    return found


def _presence(node: _Node, expect: Expect) -> list[Finding]:
    if expect.ports:
        learned = node.rates | node.other_rates
        return node.shortfalls({name: expect.ib_rate or learned.get(name, 0) for name in expect.ports})
    if expect.ib_ports is None:
        found = _against_learned(node, expect.ib_rate)
    else:
        found = _against_count(node, expect.ib_ports, expect.ib_rate or 0)
    named = {finding.part for finding in found}
    return [*found, *(f for f in _as_warnings(node.shortfalls(node.other_rates)) if f.part not in named)]


def _speed(port: Port, ports: Sequence[Port], past: Baselines, is_new: bool) -> Iterator[Finding]:
    """Judge the port's rate and PCIe width. Either may be low by design, so most warnings end once they are learned."""
    rates = [other.rate for other in ports if other.kind == port.kind and other.rate]
    faster = sum(rate > port.rate for rate in rates) if port.rate else 0
    is_a_rail = len(rates) % _RAILS == 0 and faster % _RAILS != 0
    if port.rate and faster >= 3 * rates.count(port.rate) and (is_new or is_a_rail):
        summary = f"runs at {port.rate:g} Gb/s, and other ports of its kind at {max(rates):g}"
        yield _finding("ib_slow", port.name, summary, Status.WARNING)
    was = past.learned.get(f"{port.name} {_WIDTH}", 0)
    if port.width and port.width < was:
        yield _finding("ib_pcie", port.name, f"its PCIe link is x{port.width:g}, not x{was:g}")
    elif port.width and port.width < (port.max_width or 0) and is_new:
        yield _finding("ib_pcie", port.name, f"its PCIe link is x{port.width:g} of x{port.max_width:g}", Status.WARNING)


def judge(reading: PortsReading, expect: Expect, past: Baselines) -> Iterator[Finding]:
    if reading.problem:
        yield unknown("ib_ports", reading.problem)
        return
    node = _Node(reading.ports, past)
    short = _presence(node, expect)
    yield from short
    names, reported = node.watched(expect), {finding.part for finding in short}
    ports = [port for port in reading.ports if port.active and port.name in names]
    for port in ports:
        if port.name in reported:
            continue
        yield from _speed(port, ports, past, is_new=not node.rates)
        if port.counters:
            from slurm_gpuhealth.checks import port_counters  # a Prolog reads no counters

            yield from port_counters.judge(port, past)
