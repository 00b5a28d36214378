"""Decide whether a node has failed together with others, and what they have in common.

Nodes have a common cause if they show the same fault within TOGETHER seconds and share a scope, such as a job or a
switch. The first of _RULES that applies names the cause. All NVLink errors count as one fault, together with the fault
that set them off. The thresholds are judgements, and no real fleet's history has tested them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.model.value import NamedTuple

TOGETHER = 600  # seconds between faults that can have one cause
DAY = 86400

# Faults that are always the node's own, such as errors in the memory of a GPU or of the host.
_OWN = frozenset({"ecc", "remap", "sram", "pages", "unrepairable", "mce", "drive", "amdgpu", "adopted", "unkillable"})
_OWN |= {f"xid{code}" for code in (48, 63, 64, 92, 94, 95, 140, 171, 172)}
# What a GPU shows when a link fails anywhere among its peers, and what it shows when the failure is its own.
_LINK_EFFECTS = frozenset({"nvlink", "fabric", *(f"xid{code}" for code in (74, 144, 145, 146, 147, 148, 150, 155))})
ORIGINS = frozenset({"xid149", "xid79", "offbus"})
_NETWORK = frozenset({"ib", "ib_flap", "mlx5", "efa", "cxi", "xid149", "clique"}) | _LINK_EFFECTS
# These follow from other faults, and one node may have read them where another has not yet.
SYMPTOMS = frozenset({"hang", "recovery", "xid45", "xid154", "uvm", "gone"})

JOB, BLOCK, SWITCH, DOMAIN = "job", "block", "switch", "NVLink domain"
DRIVER, SETTING, CHECK, FLEET = "driver", "setting", "check", "the same fault"
# A node can meet these long after the others, as it boots, or as the fleet limit makes room.
_LASTING = (SETTING, CHECK, DRIVER)


class _Rule(NamedTuple):
    kind: str
    nodes: int  # the fewest that show a common cause
    only_links: bool = False


# The likeliest cause comes first. The more nodes share a scope, the more of them may fail in it by chance.
_RULES = (
    _Rule(SETTING, 2),
    _Rule(CHECK, 2),
    *(_Rule(kind, 2, only_links=True) for kind in (DOMAIN, BLOCK, SWITCH)),
    _Rule(DRIVER, 2),
    _Rule(JOB, 2),
    *(_Rule(kind, 3) for kind in (DOMAIN, BLOCK, SWITCH)),
    _Rule(FLEET, 4),
)


class Cause(NamedTuple):
    id: str
    is_new: bool  # no node has announced it yet
    codes: tuple[str, ...]  # those of this node's faults that it explains
    nodes: tuple[str, ...]
    culprit: str | None = None
    all_codes: tuple[str, ...] = ()  # with those that only the other nodes have


def can_be_shared(finding: Finding) -> bool:
    return finding.tag not in _OWN


def is_news(event: Event) -> bool:
    """Whether the event is a failure that other nodes may have too.

    That is a recorded fault, a fault that the fleet limit held back, or a fault that was rebuilt from a reason.
    """
    if not event.finding:
        return event.kind == "rebuild"
    if event.kind == "alert":
        return event.finding.check == "fleet_limit"
    return event.kind == "fault" and event.finding.status is Status.FAILURE and can_be_shared(event.finding)


def can_be_provoked(code: str) -> bool:
    """Whether a program can bring this fault about on a healthy GPU."""
    return code.startswith(("xid", "offbus")) and code not in _OWN | _NETWORK | SYMPTOMS


def scope_of(cause_id: str) -> str:
    return cause_id.rpartition("@")[0]


def time_of(cause_id: str) -> float | None:
    stamp = cause_id.rpartition("@")[2]
    return float(stamp) if stamp.isdecimal() else None


def _explained(own: Sighting, other: Sighting) -> set[str]:
    """Return those of `own`'s codes that can have the same cause as `other`'s."""
    ours, theirs = set(own.codes), set(other.codes)
    alike = ours & theirs
    if theirs & (_LINK_EFFECTS | ORIGINS):
        alike |= ours & _LINK_EFFECTS
    if theirs & _LINK_EFFECTS:
        alike |= ours & ORIGINS
    if ours - SYMPTOMS and not alike - SYMPTOMS:
        return set()
    return alike and alike | (ours & SYMPTOMS)


def _has_announced(own: Sighting, other: Sighting) -> bool:
    """Whether `other` is part of a cause that would explain `own` too."""
    return bool(other.cause and _explained(own, other._replace(codes=other.shared)))


def _peers(own: Sighting, others: Sequence[Sighting], scope: str, rule: _Rule) -> list[Sighting]:
    def is_peer(other: Sighting) -> bool:
        lasts = rule.kind in _LASTING and scope_of(other.cause) == scope and _is_of_today(other.cause, own)
        if scope not in (*other.scopes, FLEET) or not (lasts or abs(own.at - other.at) <= TOGETHER):
            return False
        codes = _explained(own, other)
        if rule.kind == FLEET:
            return bool(codes & set(other.codes))
        return bool(codes) and (not rule.only_links or not _NETWORK.isdisjoint({*codes, *other.codes}))

    return [other for other in others if other.node != own.node and is_peer(other)]


def _is_of_today(cause_id: str, own: Sighting) -> bool:
    return abs(own.at - (time_of(cause_id) or 0)) <= DAY


def _culprit(members: Collection[Sighting]) -> str | None:
    """One node's Xid 149 among its peers' 145s names a culprit. The same on several nodes points to a switch."""
    origins = {one.node for one in members if not ORIGINS.isdisjoint(one.codes)}
    has_echoes = any(one.node not in origins and not _LINK_EFFECTS.isdisjoint(one.codes) for one in members)
    return next(iter(origins)) if len(origins) == 1 and has_echoes else None


def _announced_id(own: Sighting, peers: Sequence[Sighting], others: Sequence[Sighting]) -> str:
    """A job that has brought down several nodes, and does so again, is still the same cause."""
    earlier_runs = [
        one
        for one in others
        if own.work and one.work == own.work and one.cause.startswith(JOB) and _is_of_today(one.cause, own)
    ]
    known = [one.cause for one in (*peers, *earlier_runs) if _has_announced(own, one)]
    return own.cause or next(iter(known), "")


def find(own: Sighting, others: Sequence[Sighting]) -> Cause | None:
    """Return the cause that `own` has in common with other nodes. `others` may include this node's earlier faults."""
    found: list[tuple[str, list[Sighting]]] = []
    for rule in _RULES:
        for scope in (scope for scope in (*own.scopes, FLEET) if scope.startswith(rule.kind)):
            peers = _peers(own, others, scope, rule)
            is_announced = any(scope_of(one.cause) == scope and _has_announced(own, one) for one in peers)
            if is_announced or len({one.node for one in (own, *peers)}) >= rule.nodes:
                found.append((scope, peers))
    if not found:
        return None
    scope, peers = found[0]
    known = _announced_id(own, [one for _, some in found for one in some], others)
    codes = {code for one in peers for code in _explained(own, one)}
    return Cause(
        known or f"{scope}@{min(one.at for one in (own, *peers))}",
        not known,
        tuple(sorted(codes)),
        tuple(sorted({one.node for one in (own, *peers)})),
        _culprit([one for one in (own, *peers) if abs(one.at - own.at) <= TOGETHER]),
        tuple(sorted(codes.union(*(_explained(one, own) for one in peers)))),
    )


def describe(cause: Cause) -> str:
    shown = ", ".join(cause.nodes[:8]) + (f" and {len(cause.nodes) - 8} more" if len(cause.nodes) > 8 else "")
    blame = f"; the culprit is {cause.culprit}" if cause.culprit else ""
    return f"{scope_of(cause.id)}: {', '.join(cause.all_codes or cause.codes)} on {shown}{blame}"


def still_matters(sighting: Sighting, now: float) -> bool:
    """Whether a sighting whose fault is over can still explain another's."""
    return abs(now - sighting.at) <= (DAY if sighting.work else TOGETHER)
