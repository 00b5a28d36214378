"""What each of NHC's checks becomes in gpuhc."""

from __future__ import annotations

import getopt
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from slurm_gpuhealth.config.nhc.lines import NotConverted, is_regex

_UNITS = {"": 1, "k": 1, "m": 1 << 10, "g": 1 << 20, "t": 1 << 30}  # in KiB
# They say how NHC itself runs.
_OWN_VARIABLES = {
    "NHC_RM",
    "NHC_CHECK_ALL",
    "NHC_CHECK_FORKED",
    "DETACHED_MODE",
    "TIMEOUT",
    "DEBUG",
    "VERBOSE",
    "SILENT",
}
_TEST_FILES = 'for f; do for t in FLAGS; do test $t "$f" || { echo "test $t $f failed"; exit 1; }; done; done'


class Converted(NamedTuple):
    settings: dict[str, Any]  # as they would be read from gpuhc.toml
    differences: Sequence[str] = ()  # how gpuhc will behave differently


def _options(args: list[str], letters: str) -> tuple[dict[str, list[str]], list[str]]:
    try:
        pairs, rest = getopt.getopt(args, letters)
    except getopt.GetoptError as error:
        raise NotConverted(str(error)) from None
    given: dict[str, list[str]] = {}
    for flag, value in pairs:
        given.setdefault(flag[1], []).append(value)
    if "0" in given:
        raise NotConverted("with -0 it never fails in NHC, but in gpuhc it would drain the node")
    return given, rest


def _padded(args: list[str], count: int) -> list[str]:
    return [*args, *[""] * count][:count]


def _bytes(text: str) -> int:
    """Read one of NHC's sizes, which are in KiB unless they have a unit."""
    if not (found := re.fullmatch(r"([0-9]{1,15})([kmgt]?)b?", text.lower())):
        raise NotConverted(f"{text!r} is not a size")
    return int(found[1]) * _UNITS[found[2]] * 1024


def _number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise NotConverted(f"{text!r} is not a whole number")
    return int(text)


def _wildcards(pattern: str) -> list[str] | None:
    """Return a match string as wildcards of which one must fit, or None if it is more than words and alternatives."""
    if not is_regex(pattern):
        return None if re.search(r"^!|[\[{(]", pattern) else [pattern]
    word = r"[\w:/@=,.-]+"
    found = re.fullmatch(rf"(\^?)(?:({word})|\(({word}(?:\|{word})*)\))(\$?)", pattern[1:-1])
    if not found:
        return None
    start, end = "" if found[1] else "*", "" if found[4] else "*"
    return [start + one.replace(".", "?") + end for one in (found[2] or found[3]).split("|")]


def _mount_option(pattern: str) -> list[str] | None:
    if found := re.fullmatch(r"/\((?:\^\|,|,\|\^)\)([\w=.-]+)\((?:\$\|,|,\|\$)\)/", pattern):
        return [found[1]]
    wildcards = _wildcards(pattern)
    if not wildcards or len(wildcards) > 1:
        return None
    return [option for option in wildcards[0].split(",") if option.strip("*")]


def _mount(access: list[str], args: list[str]) -> Converted:
    if args and args[0].startswith("/"):  # the form of NHC before 1.4
        paths = args[:1]
        given = {flag: [value] for flag, value in zip("st" if access else "sto", args[1:], strict=False) if value}
    else:
        given, rest = _options(args, "0rE:F:O:e:f:o:s:t:")
        paths = [*given.get("f", ()), *given.get("F", ()), *rest]
    if not paths:
        raise NotConverted("it names no mount point")
    wanted: dict[str, list[str]] = {}
    differences = ["gpuhc does not mount it again or run an action"] if given.keys() & set("reE") else []
    for flag, key in (("t", "type"), ("s", "source")):
        for pattern in given.get(flag, ()):
            if key not in wanted and (wildcards := _wildcards(pattern)):
                wanted[key] = wildcards
            else:
                differences.append(f"the {key} {pattern} is not checked")
    options = list(access)
    for pattern in given.get("o", ()):
        options += (found := _mount_option(pattern)) or ()
        differences += [] if found else [f"the option {pattern} is not checked"]
    wanted |= {"options": options} if options else {}
    return Converted({"mounts": [{"path": path, **wanted} for path in paths]}, differences)


def _disk_space(is_free_space: bool, args: list[str]) -> Converted:
    path, limit = _padded(args, 2)
    host: dict[str, Any] = {"writable": [path]}
    if is_free_space and not limit.endswith("%"):
        host["min_free"] = f"{_bytes(limit) // 1000}KB"
    difference = (
        "the path must be writable, and counts as full below host.min_free (one limit for all paths)"
        " or with no inodes left"
    )
    return Converted({"host": host}, [difference, "a full disk only warns, unless you set host.drain_when_full"])


def _cpus(args: list[str]) -> Converted:
    sockets, cores, threads = _padded(args, 3)
    least = _number(threads or cores or sockets)
    return Converted({"host": {"min_cpus": least}}, ["only too few CPUs fail; sockets and cores are not compared"])


def _memory(args: list[str]) -> Converted:
    minimum, _, fudge = _padded(args, 3)
    least = _bytes(minimum)
    least = least * 100 // (100 + _number(fudge[:-1])) if fudge.endswith("%") else least - _bytes(fudge or "0")
    return Converted({"host": {"min_memory": f"{least // 10**6}MB"}}, ["more memory than the maximum is no failure"])


def _ethernet(args: list[str]) -> Converted:
    return Converted({"host": {"ethernet": _padded(args, 1)}}, ["the link must be up; NHC only asks that it exists"])


def _infiniband(args: list[str]) -> Converted:
    rate, device = _padded(args, 2)
    expect: dict[str, Any] = {"ib_rate": _number(rate)}
    if not device:
        return Converted({"expect": expect}, ["every port that jobs use must have this rate, and not just one"])
    difference = "only the ports in expect.ports are checked, each for the lowest rate given"
    return Converted({"expect": {**expect, "ports": [device]}}, [difference])


def _service(args: list[str]) -> Converted:
    given, names = _options(args, "0E:SVcd:e:fkm:rsu:v")
    if given.keys() & set("skE"):
        raise NotConverted("it asks that a service does not run, and gpuhc has no such check")
    if len(names) != 1:
        raise NotConverted("it does not name one service")
    differences = [f"gpuhc asks systemd for the unit {names[0]}, and does not look for a process"]
    if given.keys() & set("Srce"):
        differences.append("gpuhc drains the node, and does not start the service")
    return Converted({"host": {"services": names}}, differences)


def _site_check(name: str, command: list[str], **more: str) -> dict[str, Any]:
    name = re.sub(r"[^\w.-]", "", name, flags=re.ASCII).lstrip("_.-")[:19] or "command"
    return {"checks": [{"name": name, "command": command, "exit_codes": "plain", **more}]}


def _command_status(args: list[str]) -> Converted:
    given, command = _options(args, "r:t:")
    if not command:
        raise NotConverted("it names no command")
    name, expected = os.path.basename(command[0]), _number(given.get("r", ["0"])[-1])
    if expected:
        command = ["/bin/sh", "-c", f'"$@"; [ $? = {expected} ]', "sh", *command]
    settings = _site_check(name, command, deadline=f"{_number(given.get('t', ['5'])[-1])}s")
    return Converted(settings, ["a command that times out or cannot start is unknown, and drains nothing"])


def _file_test(args: list[str]) -> Converted:
    flags, paths = [word for word in args if word.startswith("-")], [word for word in args if not word.startswith("-")]
    if not flags or not paths or not all(re.fullmatch("-[bcdefghkprsuwxOGLS]", flag) for flag in flags):
        raise NotConverted("it uses a file test that /bin/sh lacks, or names no file")
    script = _TEST_FILES.replace("FLAGS", " ".join(flags))
    return Converted(_site_check(f"file-{os.path.basename(paths[0])}", ["/bin/sh", "-c", script, "sh", *paths]))


def _built_in(args: list[str]) -> Converted:
    return Converted({})


_CHECKS: dict[str, Callable[[list[str]], Converted]] = {
    "check_fs_mount": partial(_mount, []),
    "check_fs_mount_rw": partial(_mount, ["rw"]),
    "check_fs_mount_ro": partial(_mount, ["ro"]),
    "check_fs_free": partial(_disk_space, True),
    **dict.fromkeys(("check_fs_used", "check_fs_ifree", "check_fs_iused"), partial(_disk_space, False)),
    "check_hw_cpuinfo": _cpus,
    "check_hw_physmem": _memory,
    "check_hw_eth": _ethernet,
    "check_hw_ib": _infiniband,
    "check_ps_service": _service,
    "check_cmd_status": _command_status,
    "check_file_test": _file_test,
    **dict.fromkeys(("check_nv_healthmon", "check_nvsmi_healthmon", "check_hw_mcelog"), _built_in),
}


def convert(words: list[str]) -> Converted:
    """Convert one check. Raises NotConverted."""
    if not words:
        return Converted({})
    if words[0] in _CHECKS:
        return _CHECKS[words[0]](words[1:])
    assignment, *more = words[1:] if words[0] == "export" and words[1:] else words
    variable, is_set, value = assignment.partition("=")
    if not is_set:
        raise NotConverted("gpuhc has no such check; write a site check, or keep this line and run NHC beside gpuhc")
    if variable == "MARK_OFFLINE" and not more:
        return Converted({"dry_run": value != "1"})
    if variable in _OWN_VARIABLES and not more:
        return Converted({})
    raise NotConverted("gpuhc has no such variable")
