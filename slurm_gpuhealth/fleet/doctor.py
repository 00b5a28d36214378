"""`gpuhc doctor NODES`: ask each node about its set-up, and find those that differ from the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.errors import GpuhcError
from slurm_gpuhealth.fleet.srun_errors import Blocked
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.findings import Finding, Status, worst
from slurm_gpuhealth.model.nodes import NodeState

# What is compared, and whether only among nodes with the same model of GPU.
_COMPARED = {"version": False, "config": False, "driver": True, "vbios": True}


class Examined(NamedTuple):
    findings: Sequence[Finding]
    mode: str | None = None
    version: str | None = None
    config: str | None = None  # a hash of the file
    checked: float | None = None  # when its last health check ran
    driver: str | None = None
    model: str | None = None
    vbios: str | None = None

    @property
    def status(self) -> Status:
        return worst(finding.status for finding in self.findings)


def drift(nodes: Mapping[str, Examined]) -> Iterator[tuple[str, Finding]]:
    """Warn of each node whose value is not the most common. If two values are equally common, that is every node."""
    for field, by_model in _COMPARED.items():
        groups: dict[str | None, dict[str, str]] = {}
        for name, node in nodes.items():
            if value := getattr(node, field):
                groups.setdefault(node.model if by_model else None, {})[name] = value
        for values in groups.values():
            ranked = Counter(values.values()).most_common()
            for name, value in values.items() if len(ranked) > 1 else ():
                other, count = ranked[1] if value == ranked[0][0] else ranked[0]
                if count == ranked[0][1]:
                    others = f"{count} other node{'s have' if count > 1 else ' has'}"
                    yield (
                        name,
                        advice(
                            field, f"is {value}, and {others} {other}", "make them the same, unless this is intended"
                        ),
                    )


def examine(transport: Transport, states: Sequence[NodeState]) -> dict[str, Examined]:
    def one(state: NodeState) -> Examined:
        if state.powered_down:
            return Examined([advice("transport", "it is powered down, and was not asked", "none", Status.OK)])
        try:
            answer = transport.ask(state, {"op": "doctor"})
        except Blocked as error:
            return Examined([advice("transport", error.cause, error.fix, Status.UNKNOWN)])
        except GpuhcError as error:
            return Examined(
                [advice("gpuhc", f"gave no answer: {error}", "run gpuhc doctor on the node", Status.UNKNOWN)]
            )
        fields = {key: answer.get(key) for key in Examined._fields[1:]}
        return Examined([Finding.from_json(data) for data in answer["findings"]], **fields)

    nodes = transport.on_each(states, one)
    for name, finding in list(drift(nodes)):
        nodes[name] = nodes[name]._replace(findings=[*nodes[name].findings, finding])
    return nodes
