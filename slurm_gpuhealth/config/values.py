"""Parsers for single config values. Each raises ValueError with what is wrong and the likely fix."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Parser = Callable[[Any], T]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def shown(value: object) -> str:
    """Format a value as it would be written in TOML."""
    import json

    written = "a table" if isinstance(value, dict) else json.dumps(value, default=str, ensure_ascii=False)
    return written if len(written) <= 60 else written[:57] + "..."


def likely(word: str, options: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word.lower().replace("-", "_"), list(options), 1)), None)


def _wrong(value: object, wanted: str, fix: str) -> ValueError:
    return ValueError(f"{shown(value)} is not {wanted}; {fix}")


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong(value, "true or false", "write true or false, without quotes")
    return value


def integer(low: int, high: int, why: str = "") -> Parser[int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and value.strip().isdecimal():
            raise _wrong(value, "a number", f"write {value.strip()}, without quotes")
        if type(value) is not int or not low <= value <= high:
            raise _wrong(value, "allowed", f"write a whole number from {low} to {high}{why}")
        return value

    return parse


def number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
        raise _wrong(value, "a number of 0 or more", "write one such as 400, without quotes or a unit")
    return value


def _with_unit(value: object, units: Mapping[str, float]) -> float | None:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]+)", value.strip().lower())
    return float(found[1]) * units[found[2]] if found and found[2] in units else None


def duration(low: float = 0, high: float = float("inf"), why: str = "") -> Parser[float]:
    def parse(value: object) -> float:
        seconds = _with_unit(value, _SECONDS)
        if seconds is None:
            bare = type(value) in (int, float) or str(value).isdecimal()
            fix = f'give it a unit, such as "{value}s"' if bare else 'write one such as "90s", "5m", "4h" or "7d"'
            raise _wrong(value, "a duration", fix)
        if seconds < low:
            raise _wrong(value, "long enough", f'write at least "{low:g}s"')
        if seconds > high:
            raise _wrong(value, "short enough", f'write at most "{high:g}s"{why}')
        return seconds

    return parse


def duration_or_never(value: object) -> float | None:
    try:
        return None if value == "never" else duration(1)(value)
    except ValueError as error:
        raise ValueError(f'{error}, or "never"') from None


def or_word(parser: Parser[T], *words: str) -> Parser[T | str]:
    def parse(value: object) -> T | str:
        try:
            return str(value) if value in words else parser(value)
        except ValueError as error:
            raise ValueError(f"{error}, or {' or '.join(map(shown, words))}") from None

    return parse


def size(value: object) -> int:
    count = _with_unit(value, _BYTES)
    if count is None or count < 10_000:
        raise _wrong(value, "a size of 10 KB or more", 'write one such as "10MB"')
    return int(count)


def path(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("/") or not value.isprintable():
        raise _wrong(value, "an absolute path", 'write one that starts with "/", in quotes')
    if other := re.search(r"\{(?!node\})[^}]*\}", value):
        raise _wrong(other[0], "a known placeholder", "the only one is {node}")
    return value


def prom_file(value: object) -> str:
    if not (file := path(value)).endswith(".prom"):
        raise _wrong(value, "a file that node_exporter reads", 'end its name with ".prom"')
    return file


def choice(options: Mapping[str, T]) -> Parser[T]:
    def parse(value: object) -> T:
        if isinstance(value, str) and value in options:
            return options[value]
        near = likely(str(value), options)
        raise _wrong(value, f"one of {', '.join(options)}", f'did you mean "{near}"?' if near else "choose one")

    return parse


def list_of(item: Parser[T]) -> Parser[tuple[T, ...]]:
    def parse(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise _wrong(value, "a list", f"write [{shown(value)}]")
        return tuple(map(item, value))

    return parse


def one_or_more(item: Parser[T]) -> Parser[tuple[T, ...]]:
    return lambda value: list_of(item)(value if isinstance(value, list) else [value])


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise _wrong(value, "a line of text", "write it in quotes")
    return value


def name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,23}", value):
        raise _wrong(value, "a name", 'write one word of up to 24 characters, such as "fans"')
    return value


def port(value: object) -> str:
    """Parse a network port's name, also in NCCL's form mlx5_0:1. A device alone means its port 1."""
    found = isinstance(value, str) and re.fullmatch(r"([A-Za-z0-9][\w.-]{0,62})(?:[/:]([1-9][0-9]{0,3}))?", value)
    if not found:
        raise _wrong(value, "a network port", 'list each by its name, as in ["mlx5_0", "mlx5_1/2"]')
    return f"{found[1]}/{found[2] or 1}"


def interface(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,14}", value, re.ASCII):
        raise _wrong(value, "a network interface", 'list each by its name, as in ["eth0", "bond0"]')
    return value


def command(value: object) -> tuple[str, ...]:
    if (
        not isinstance(value, list)
        or not value
        or not all(isinstance(word, str) and "\0" not in word for word in value)
    ):
        raise _wrong(value, "a command", 'no shell is used, so write a list such as ["/usr/bin/test", "-d", "/home"]')
    return tuple(value)


def share(value: object) -> float:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?%", value) or not float(value[:-1]):
        raise _wrong(value, "a percentage above 0 and below 100", 'write one such as "10%"')
    return float(value[:-1]) / 100


def variable(value: object) -> str:
    if not isinstance(value, str) or not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", value) or not value.isprintable():
        raise _wrong(value, "an environment variable", 'write one such as "NCCL_IB_HCA=mlx5"')
    return value


def dcgm_parameter(tests: Collection[str]) -> Parser[str]:
    """Return a parser for TEST.NAME=VALUE.

    A test that is not in `tests` is accepted, since a later DCGM may have it, unless its name looks like a typo.
    """

    def parse(value: object) -> str:
        form = r"(?:([a-z0-9_]+)(?:\.[a-z0-9_]+){1,2}|generic_mode)=[!-:<-~]+"
        if not isinstance(value, str) or not (found := re.fullmatch(form, value)):
            fix = 'write each as one TEST.NAME=VALUE in lower case, such as "diagnostic.test_duration=60"'
            raise _wrong(value, "a DCGM parameter", fix)
        if found[1] and found[1] not in tests and (near := likely(found[1], tests)):
            raise _wrong(found[1], "a DCGM test", f'did you mean "{near}"?')
        return value

    return parse


def count_or_share(value: object) -> int | str:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and re.fullmatch(r"(100|[0-9]{1,2}(\.[0-9]+)?)%", value):
        return value
    raise _wrong(value, "a count or a percentage", 'write one such as 4 or "10%"')


def secret(parser: Parser[T], wanted: str) -> Parser[T]:
    """Wrap a parser so that its error does not show the value. Errors are logged, and the value may be a secret."""

    def parse(value: object) -> T:
        try:
            return parser(value)
        except ValueError:
            raise ValueError(f"must be {wanted}") from None

    return parse


def _url_or_file(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"https?://[!-~]+", value) else path(value)


url_or_file = secret(
    _url_or_file, "a URL that starts with https:// or http://, or the absolute path of a file that contains the URL"
)
