"""Write the hooks and a first config, or hooks that only pass through."""

from __future__ import annotations

import json
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from slurm_gpuhealth import files, process
from slurm_gpuhealth.checks import infiniband, links
from slurm_gpuhealth.config.load import load
from slurm_gpuhealth.config.settings import FILE_NAME, Config
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.sources import host
from slurm_gpuhealth.sources.infiniband import PortsProbe
from slurm_gpuhealth.sources.nvml import NvmlProbe

_TEMPLATES = Path(__file__).parent / "wrappers"
_MARK = "Written by `gpuhc setup`"
_NOTHING = f"#!/bin/sh\n# {_MARK}, and emptied by `gpuhc uninstall`.\n"
HOOKS = ("prolog", "epilog", "healthcheck")


class Installed(NamedTuple):
    hooks: list[str]
    config: str
    config_is_new: bool
    slurm_conf: list[str]
    warnings: list[str]


def slurm_conf_lines(directory: str) -> list[str]:
    def line(key: str, hook: str) -> str:
        path = os.path.join(directory, hook)
        return f'{key}="{path}"' if " " in path else f"{key}={path}"

    return [
        line("Prolog", "prolog"),
        line("Epilog", "epilog"),
        line("HealthCheckProgram", "healthcheck"),
        "HealthCheckInterval=60",
        "HealthCheckNodeState=ANY,CYCLE",
        "PrologFlags=Alloc",
        "SchedulerParameters=nohold_on_prolog_fail",
    ]


def scripts(directory: str, *, pass_through: bool = False) -> dict[str, str]:
    python = "" if pass_through else shlex.quote(sys.executable)
    head, _, body = (_TEMPLATES / "hook.sh").read_text().partition("hook=@HOOK@\npython=@PYTHON@\nconfig=@CONFIG@\n")
    bound = f"python={python}\nconfig={shlex.quote(os.path.join(directory, FILE_NAME))}\n"
    texts = {hook: f"{head}hook={hook}\n{bound}{body}" for hook in HOOKS}
    texts["task-prolog"] = _NOTHING if pass_through else (_TEMPLATES / "task-prolog.sh").read_text()
    return {os.path.join(directory, name): text for name, text in texts.items()}


def _expectations(config: Config) -> tuple[dict[str, float], dict[str, object]]:
    """Return this node's values for `expect`, and the versions and port names that a site may wish to pin."""
    deadline = Deadline.after(60)
    reading = NvmlProbe(config.paths.nvidia_lib, None, deadline).result()
    all_ports = PortsProbe(config.paths.sysfs, None, deadline).result().ports
    # While the fabric is down, a count would be of the management ports.
    active = [] if infiniband.dead_fabric(all_ports) else [p for p in infiniband.for_jobs(all_ports) if p.active]
    rates = [port.rate for port in active if port.rate]
    found: dict[str, float] = {"gpus": max(len(reading.gpus), len(host.gpus_on_bus(config.paths.sysfs)))}
    for key, read in (("nvlinks", links.active_nvlinks), ("pcie_width", links.pcie_width)):
        values = {read(gpu) for gpu in reading.gpus}
        if len(values) == 1 and (value := values.pop()) is not None:  # where GPUs differ, each slot learns its own
            found[key] = value
    if rates:
        found |= {"ib_ports": rates.count(max(rates)), "ib_rate": max(rates)}
    names = [port.name for port in active if port.rate == max(rates, default=None)]
    pins = {"driver": reading.driver, "vbios": reading.gpus[0].vbios if reading.gpus else None, "ports": names}
    return found, {key: value for key, value in pins.items() if value}


def _first_config(config: Config) -> str:
    found, pins = _expectations(config)
    lines = [
        "# Until this is false, gpuhc only records what it would do: see `gpuhc history --dry-run`.",
        "dry_run = true",
        "",
    ]
    block = ["[[nodes]]", f"match = {json.dumps(config.node)}"]
    if not found["gpus"]:
        lines += ["# This machine shows no GPU. Uncomment these lines, and fill in what the compute nodes have:"]
        return "\n".join([*lines, *(f"# {line}" for line in (*block, "expect.gpus = 8")), ""])
    lines += [
        "# These values were read from this node. Check that they are right.",
        '# Then change match to cover all nodes with the same hardware, as in "node[01-64]".',
        *block,
    ]
    lines += [f"expect.{key} = {value:g}" for key, value in found.items()]
    return "\n".join([*lines, *(f"# expect.{key} = {json.dumps(value)}" for key, value in pins.items()), ""])


def check_interpreter(python: str) -> None:
    """Raise UsageError unless this Python can import the hooks with an empty environment, which is how hooks run."""
    argv = [python, "-I", "-c", "import slurm_gpuhealth.node.hook.run, pynvml"]
    finished = process.run(argv, Deadline.after(60), {})
    if finished.code != 0:
        why = one_line(finished.err.strip().rpartition("\n")[2])
        raise UsageError(
            f"{python} cannot run the hooks, which get an empty environment ({why});"
            " install gpuhc into a virtual environment"
        )


def _writable_by_others(*paths: str) -> list[str]:
    found = ((path, files.why_untrusted(os.stat(path))) for path in paths)
    return [f"root will run code from {path}, but {why}" for path, why in found if why]


def _is_ours(path: str) -> bool:
    return _MARK in (files.read_text(path) or "")


def disarm(directory: str) -> list[str]:
    """Replace our hooks with ones that run only the site's chained hooks, and return their paths.

    They are not deleted, because Slurm drains a node whose Prolog is missing.
    """
    hooks = scripts(os.path.abspath(directory), pass_through=True)
    ours = list(filter(_is_ours, hooks))
    try:
        for path in ours:
            files.replace(path, hooks[path], 0o755)
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}; run as root") from None
    return ours


def install(directory: str, config: Config) -> Installed:
    """Write the hooks, and a first config if there is none. An existing config is checked and kept.

    `config` gives the paths at which this node's hardware is read.
    """
    directory = os.path.abspath(directory)
    config_file = os.path.join(directory, FILE_NAME)
    is_new = not os.path.lexists(config_file)
    if not is_new:
        load(config_file, config.node)
    check_interpreter(sys.executable)
    hooks = scripts(directory)
    for path in hooks:
        if os.path.lexists(path) and not _is_ours(path):
            raise UsageError(f"{path} exists and was not written by gpuhc setup; move it, or choose another --dir")
    try:
        os.makedirs(directory, 0o755, exist_ok=True)
        if is_new:
            files.replace(config_file, _first_config(config), 0o644)
        for path, text in hooks.items():
            files.replace(path, text, 0o755)
    except OSError as error:
        raise UsageError(
            f"cannot write to {directory}: {error.strerror}; run as root, or choose another --dir"
        ) from None
    warnings = _writable_by_others(directory, sys.prefix, str(Path(__file__).parents[2]))
    return Installed(list(hooks), config_file, is_new, slurm_conf_lines(directory), warnings)
