"""Parse NCCL's RAS report. NCCL has it from 2.24 as text, and from 2.28.7 also as JSON.

The text lists only the minority of each communicator, which may be the ranks that are ahead. `ras_ranks` works out the
others if the communicator spans the job, so a chain of waits through smaller communicators can be missed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slurm_gpuhealth.hang import wire
from slurm_gpuhealth.hang.facts import MAX_KINDS, MAX_RANKS, Communicator, Member, Rank
from slurm_gpuhealth.hang.recorder import MALFORMED

MAX_BYTES = 32 << 20

_N = "[0-9]{1,18}"
_TITLE = re.compile(rf"#{_N}-{_N} \(([0-9a-f]{{1,16}})\) [A-Z]+")
_KIND = re.compile(r"Communicator ranks have different (\w{1,30}) operation counts")
_LAUNCHED = rf"(?:launched up to operation (?P<count>{_N})|not launched any operations)"
_MANY = re.compile(rf"(?P<ranks>{_N}) ranks have {_LAUNCHED}")
# NCCL writes "GPU 0 (NVML 4)" where the two numbers differ.
_GPU = rf"GPUs? (?P<gpu>{_N})[0-9,]*(?: \(NVML (?P<nvml>{_N})[0-9,]*\))?"
_ONE = re.compile(
    rf"Rank (?P<rank>{_N})(?P<alone> has {_LAUNCHED})? -- "
    rf"(?:{_GPU} managed by process (?P<pid>{_N}) on node (?P<host>\S+)|\[process information not found\])"
)
_PROCESS = re.compile(rf"Process (?P<pid>{_N}) on node (?P<host>\S+) managing {_GPU}")
_ERROR = re.compile(rf"(?:Initialization|Asynchronous) errors? on {_N} ranks?|Communicator ranks have different status")
_IN_PROGRESS = 7  # ncclInProgress, which is no error
_WHOLE_JOB = ""  # the name under which processes are listed that are missing from no communicator in particular


def is_report(start: str) -> bool:
    """Whether a text begins as a RAS report does. A job's log can have the first line too."""
    if re.search(r"^[ \t]*[NR]CCL version ", start, re.MULTILINE):
        return bool(re.search(r"^[ \t]*Job summary[ \t\r]*$", start, re.MULTILINE))
    return bool(re.search(r'"[nr]ccl_version"\s*:', start) and re.search(r'"communicators(_count)?"\s*:', start))


def _json_rank(rank: Mapping[str, Any]) -> Rank:
    gpu = rank.get("nvml_dev", -1)
    return Rank(rank["rank"], rank["host"], gpu if gpu >= 0 else None, rank["pid"])


def _has_error(status: Mapping[str, Any]) -> bool:
    codes = {status.get("init_state", 0), status.get("async_error", 0)}
    return bool(codes - {0, _IN_PROGRESS} or status.get("abort_flag"))


def _from_json(text: str) -> Iterator[Communicator]:
    for one in json.JSONDecoder().raw_decode(text[text.index("{") :])[0]["communicators"]:
        kinds = tuple(one["ranks"][0]["collective_counts"])[:MAX_KINDS] if one["ranks"] else ()
        members = [Member(_json_rank(r), tuple(r["collective_counts"][kind] for kind in kinds)) for r in one["ranks"]]
        members += [Member(_json_rank(rank), None) for rank in one.get("missing_ranks", ())]
        members += [Member(Rank(), None)] if len(members) < one["size"] else []
        has_errors = any(_has_error(rank.get("status", {})) for rank in one["ranks"])
        yield Communicator(one["hash"].removeprefix("0x"), one["size"], kinds, tuple(members), has_errors=has_errors)


def _text_rank(found: re.Match[str]) -> Rank:
    rank, gpu, pid = found.groupdict().get("rank"), found["nvml"] or found["gpu"], found["pid"]
    return Rank(int(rank) if rank else None, found["host"], int(gpu) if gpu else None, int(pid) if pid else None)


class _Counts:
    """What the text says of one kind of collective in one communicator."""

    def __init__(self) -> None:
        self.ranks_at: dict[int, int] = {}
        self.listed: dict[Rank, int] = {}

    @property
    def unlisted(self) -> int | None:
        """The count of the ranks that are not listed, or None if they have several."""
        counts = self.ranks_at.keys() - self.listed.values()
        return min(counts) if len(counts) == 1 else None


def _text_communicator(name: str, kinds: Mapping[str, _Counts], missing: Sequence[Rank]) -> Communicator:
    size = max((sum(counts.ranks_at.values()) for counts in kinds.values()), default=0) + len(missing)
    is_clear = all(counts.unlisted is not None for counts in kinds.values())
    # Where the unlisted ranks have several counts, a listed rank is compared with the highest of them.
    usual = [max(counts.ranks_at.keys() - counts.listed.values(), default=0) for counts in kinds.values()]
    members = [
        Member(rank, tuple(counts.listed.get(rank, rest) for counts, rest in zip(kinds.values(), usual, strict=True)))
        for rank in dict.fromkeys(rank for counts in kinds.values() for rank in counts.listed)
    ]
    members += [Member(rank, None) for rank in missing]
    if is_clear or len(members) >= size:
        return Communicator(name, size, tuple(kinds), tuple(members), tuple(usual) if len(members) < size else None)
    members += [Member(Rank(), tuple(min(counts.ranks_at, default=0) for counts in kinds.values()))]
    return Communicator(name, size, tuple(kinds), (*members, Member(Rank(), tuple(usual))))


def _lines(text: str) -> list[str]:
    lines = [" ".join(line[:400].split()) for line in text.splitlines()]
    if "Warnings" not in lines:  # the last heading
        raise ValueError("it is cut short")
    return lines


def _from_text(text: str) -> Iterator[Communicator]:
    kinds: dict[str, dict[str, _Counts]] = {}
    missing: dict[str, list[Rank]] = {}
    with_errors = set()
    name, counts, count, is_incomplete = _WHOLE_JOB, None, 0, False
    for line in _lines(text):
        if found := _TITLE.fullmatch(line):
            name, counts, is_incomplete = found[1], None, line.endswith("INCOMPLETE")
            if is_incomplete:
                missing.setdefault(name, [])
        elif _ERROR.fullmatch(line):
            with_errors.add(name)
        elif found := _PROCESS.fullmatch(line):
            missing.setdefault(_WHOLE_JOB, []).append(_text_rank(found))
        elif found := _KIND.fullmatch(line):
            own = kinds.setdefault(name, {})
            counts = own.setdefault(found[1], _Counts()) if len(own) < MAX_KINDS else None
        elif counts and (found := _MANY.fullmatch(line)):
            counts.ranks_at[count := int(found["count"] or 0)] = int(found["ranks"])
        elif (found := _ONE.fullmatch(line)) and is_incomplete:
            missing.setdefault(name, []).append(_text_rank(found))
        elif found and counts:
            if found["alone"]:
                counts.ranks_at[count := int(found["count"] or 0)] = 1
            counts.listed[_text_rank(found)] = count
    for name in dict.fromkeys([*kinds, *missing, *sorted(with_errors)]):
        absent = (missing[name] or [Rank()]) if name in missing else []  # of many missing ranks, none is listed
        yield _text_communicator(name, kinds.get(name, {}), absent)._replace(has_errors=name in with_errors)


def differs(communicator: Communicator) -> bool:
    """Whether a rank is missing, has an error, or has launched other collectives than the rest."""
    counts = {member.counts for member in communicator.members}
    return communicator.has_errors or None in counts or len((counts | {communicator.unlisted}) - {None}) > 1


def errors(communicators: Sequence[Communicator]) -> list[str]:
    """Return a sentence for each communicator with errors. The ranks that report one are often only victims."""
    return [
        f"ranks of communicator {one.name} report an error or differ in state"
        for one in communicators
        if one.has_errors
    ]


def parse(text: str) -> tuple[Communicator, ...]:
    """Return the report's communicators. Raises ValueError, whose message repeats nothing of the text."""
    if not is_report(text[:65536]):
        raise ValueError("it is not a RAS report")
    try:
        found = list(_from_json(text) if 'ccl_version"' in text[:65536] else _from_text(text))
        communicators: tuple[Communicator, ...] = wire.checked(tuple[Communicator, ...], json.loads(json.dumps(found)))
    except MALFORMED:
        raise ValueError("it is cut short or damaged") from None
    if any(communicator.size > MAX_RANKS for communicator in communicators):
        raise ValueError(f"it has more ranks than the limit of {MAX_RANKS:,}")
    return communicators
