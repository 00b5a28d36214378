"""What a node tells the others of its recent faults, through Slurm, so that they can find a common cause.

They are kept in the key `gpuhc_faults` of its Extra field, newest last, each in the form of a URL's query.
They hold fault codes, job ids and what the nodes share, but no user name or job name, since anyone can read the field.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import parse_qs, urlencode

from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import extra

_KEY = "faults"
_LISTS, _NUMBERS, _FLAGS = ("codes", "scopes", "shared"), ("at", "started"), ("culprit", "named")


def encoded(sightings: Iterable[Sighting]) -> str:
    fields = ({name: value for name, value in one._asdict().items() if value and name != "node"} for one in sightings)
    return " ".join(urlencode(one, doseq=True, safe="@/") for one in fields)


def decoded(node: str, text: str) -> list[Sighting]:
    found = []
    for query in text.split():
        fields = {name: tuple(one_line(value) for value in values) for name, values in parse_qs(query).items()}
        with suppress(KeyError, ValueError):
            typed = {name: fields[name] for name in _LISTS if name in fields}
            texts = {name: fields[name][0] for name in ("incident", "cause", "run", "work", "gpu") if name in fields}
            numbers = {name: int(fields[name][0]) for name in _NUMBERS if name in fields}
            flags = {name: name in fields for name in _FLAGS}
            if "at" in numbers and "codes" in typed:
                found.append(Sighting(node, **typed, **texts, **numbers, **flags))  # type: ignore[arg-type]
    return found


def of(state: NodeState) -> list[Sighting]:
    return decoded(state.name, extra.read(state.extra, _KEY))


def shown_in(state: NodeState, sightings: Iterable[Sighting]) -> str:
    """Return the node's Extra field with these sightings."""
    return extra.written(state.extra, _KEY, encoded(sightings))
