"""Read the lines of an nhc.conf, each "TARGET || CHECK", as NHC does, and without running any of them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from slurm_gpuhealth.config.nodelist import NodeList

_MAX_NODES = 100_000
_MAX_LINE = 4000
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "A-Za-z", "[:alnum:]": "A-Za-z0-9", "[:lower:]": "a-z", "[:upper:]": "A-Z"}


class NotConverted(ValueError):
    """A line has no equivalent in gpuhc. The message says why."""


class Line(NamedTuple):
    number: int
    text: str


def lines(text: str) -> Iterator[Line]:
    """Yield the lines that are not comments. NHC's `read` joins a line that ends with a backslash to the next."""
    parts: list[str] = []
    for number, physical in enumerate([*text.split("\n"), ""], 1):
        continues = (len(physical) - len(physical.rstrip("\\"))) % 2
        parts.append(physical[:-1] if continues else physical)
        if not continues:
            whole = "".join(parts).strip()
            if whole and not whole.startswith("#"):
                yield Line(number - len(parts) + 1, whole)
            parts = []


def split(line: Line) -> tuple[str, list[str]]:
    """Return the line's target, and the words of its check."""
    if len(line.text) > _MAX_LINE:
        raise NotConverted(f"it is longer than the limit of {_MAX_LINE} characters")
    # `read` also takes off one level of backslashes.
    target, _, check = (part.strip() for part in re.sub(r"\\(.)", r"\1", line.text).partition("||"))
    if not target or not check:
        raise NotConverted('it is not of the form "TARGET || CHECK", so NHC skips it too')
    if re.search("[\u2018\u2019\u201c\u201d\u00a0]", line.text.partition("#")[0]):
        raise NotConverted('retype its curly quotes or no-break spaces as " and plain spaces')
    bare = _QUOTED.sub(lambda found: "x" * len(found[0]), check)
    if comment := re.search(r"(^|\s)#", bare):
        check, bare = check[: comment.start()], bare[: comment.start()]
    expanded = " ".join([bare, *(quoted for quoted in _QUOTED.findall(check) if quoted[0] == '"')])
    if re.search(r"[;&|<>()]|\{.*(,|\.\.).*\}", bare) or re.search(r"`|\$[\w({@*#?!$]", expanded):
        raise NotConverted("it needs a shell to evaluate it; put it in a script, and run that as a site check")
    try:
        return target, shlex.split(check)
    except ValueError:
        raise NotConverted("its quotes do not match") from None


def is_regex(pattern: str) -> bool:
    return len(pattern) > 1 and pattern[0] == pattern[-1] == "/"


def _listed(target: str) -> list[str] | None:
    """Return the nodes of a target that names them, as {node[01-08]} or node01 does. Return None for a pattern."""
    if re.fullmatch(r"[A-Za-z0-9][\w.-]*", target, re.ASCII):
        return [target]
    if not (target.startswith("{") and target.endswith("}")):
        return None
    try:
        nodes = NodeList(target[1:-1])
    except ValueError as error:
        raise NotConverted(f"its range of nodes cannot be read: {error}") from None
    if nodes.size() > _MAX_NODES:
        raise NotConverted(f"it names more than {_MAX_NODES:,} nodes")
    return nodes.names()


def _matcher(pattern: str) -> Callable[[str], object]:
    for name, members in _CLASSES.items():
        pattern = pattern.replace(name, members)
    if "[:" in pattern or not (is_regex(pattern) or re.fullmatch(r"[\w*?\[\]!^.-]+", pattern)):
        raise NotConverted("its target is not a plain glob, regular expression or range")
    if not is_regex(pattern):
        return lambda name: fnmatchcase(name, pattern.replace("[^", "[!"))
    try:
        return re.compile(pattern[1:-1]).search
    except (re.error, RecursionError, OverflowError) as error:
        raise NotConverted(f"its target is not a regular expression: {error}") from None


def nodes_of(target: str, cluster: Collection[str]) -> frozenset[str] | None:
    """Return the nodes that a target is for, or None if it is for every node. `cluster` is empty if it is unknown."""
    if target == "*":
        return None
    negated, pattern = target.startswith("!"), target.removeprefix("!")
    listed = _listed(pattern)
    # NHC matches the host name, which may have a domain. Slurm's names seldom do.
    named = frozenset(name if name in cluster else name.partition(".")[0] for name in listed or ())
    if not cluster:
        if negated or listed is None:
            raise NotConverted("its target is a pattern, and Slurm gave no nodes to match it against; give --nodes")
        return named
    if listed is None:
        named = frozenset(filter(_matcher(pattern), cluster))
    found = frozenset(name for name in named if name in cluster)
    if not found:
        raise NotConverted(
            "its target matches none of the nodes; NHC matches host names, but gpuhc matches Slurm's node names"
        )
    return frozenset(cluster) - found if negated else found
