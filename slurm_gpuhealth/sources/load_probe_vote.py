"""Count the probe's vote: identical GPUs that multiplied the same random data must have got the same bits.

Only the GPUs of one node vote with each other, and only on matrix products. Such faults depend on the data, so a pass
does not prove that a GPU has none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from slurm_gpuhealth.model.load import LoadError, Mishap

# The probe's phases, in the order run, each with the name of its number format.
FORMATS = {f"vote_{name.lower()}": name for name in ("BF16", "FP16", "TF32", "FP32", "FP64", "INT8", "FP8")}


class Ballot(NamedTuple):
    ordinal: int
    kind: str  # equal for GPUs that must give the same bits
    format: str
    digest: str | None  # None: its own repeats differed, so it agrees with nobody
    evidence: str = ""


class Tally(NamedTuple):
    outvoted: list[LoadError]
    problem: str  # results differed, and there was no majority
    alone: list[int]  # the devices that had no identical GPU to vote with


def count(ballots: Sequence[Ballot]) -> Tally:
    """Blame a GPU only if more than half of its kind agree on other bits."""
    groups: dict[tuple[str, str], list[Ballot]] = {}
    for ballot in ballots:
        groups.setdefault((ballot.kind, ballot.format), []).append(ballot)
    lost: dict[int, list[Ballot]] = {}
    undecided, alone = [], set()
    for (_, name), group in groups.items():
        votes = Counter(ballot.digest for ballot in group if ballot.digest)
        majority = next((digest for digest, number in votes.items() if 2 * number > len(group)), None)
        if majority is None:
            undecided.append(name)
            continue
        if len(group) == 1:
            alone.add(group[0].ordinal)
        for ballot in group:
            if ballot.digest != majority:
                evidence = f"{ballot.evidence}; {votes[majority]} of {len(group)} identical GPUs gave {majority}"
                lost.setdefault(ballot.ordinal, []).append(ballot._replace(evidence=evidence))
    outvoted = [
        LoadError(
            Mishap.WRONG,
            f"its {', '.join(ballot.format for ballot in own)} products differ from those of identical GPUs",
            ordinal,
            "\n".join(ballot.evidence for ballot in own),
        )
        for ordinal, own in sorted(lost.items())
    ]
    names = ", ".join(dict.fromkeys(undecided))
    problem = (
        f"{names} products of the same data differed, with no majority to show which GPU is wrong" if names else ""
    )
    return Tally(outvoted, problem, sorted(alone))
