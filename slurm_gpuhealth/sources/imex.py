"""Read this node's row and column of the IMEX domain, from `nvidia-imex-ctl -N`.

The text is read rather than the JSON of `-j`, because only the text marks which node is this one.
"""

from __future__ import annotations

import re
import socket
from collections.abc import Callable

from slurm_gpuhealth import files, process
from slurm_gpuhealth.config.settings import Paths
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.readings import ImexReading
from slurm_gpuhealth.model.text import one_line

_PROGRAM = "nvidia-imex-ctl"
_OTHER_PLACES = ("/opt/nvidia/imex/bin", "/usr/local/nvidia/imex/bin")
_CONFIG = "/etc/nvidia-imex/config.cfg"
_NODE = r"^Node #([0-9]{1,4}) +([*-]) +(\S+) +(?:\* +)?- +\*?(\w+)"


def _is_own_address(host: str) -> bool:
    """Whether the host is this node. Binding to the address tells that without any traffic or DNS query."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST)
    except (OSError, ValueError):
        return host.partition(".")[0] == socket.gethostname().partition(".")[0]
    family, kind, _, _, address = found[0]
    try:
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _matrix(text: str) -> dict[tuple[str, str], str]:
    header, *lines = text.partition("Nodes From\\To")[2].split("\n")
    columns, rows = header.split(), [line.split() for line in lines]
    whole = [row for row in rows if len(row) == len(columns) + 1 and row[0].isdecimal()]
    return {(row[0], column): cell for row in whole for column, cell in zip(columns, row[1:], strict=True)}


def parse(text: str, is_own: Callable[[str], bool] = _is_own_address) -> ImexReading:
    if "Failed to read node configuration file" in text:
        return ImexReading("IMEX is not configured; if its config is elsewhere, set paths.imex_config", absent=True)
    nodes, cells = re.findall(_NODE, text, re.MULTILINE), _matrix(text)
    statuses = {number: status for number, _, _, status in nodes}
    if not nodes or any((source, target) not in cells for source in statuses for target in statuses):
        last = text.strip().rpartition("\n")[2]
        return ImexReading(f"cannot read what {_PROGRAM} printed: {one_line(last, 120) or 'nothing'}")
    marked = [number for number, mark, _, _ in nodes if mark == "*"]
    own = marked or [number for number, _, host, _ in nodes if is_own(host)]  # older versions mark none
    if len(own) != 1:
        # Where IMEX runs for each job, the list may be that of other nodes' job.
        return ImexReading("cannot tell which of the nodes in IMEX's list is this one", absent=not own)
    running = [number for number, status in statuses.items() if status == "READY" and number != own[0]]
    return ImexReading(status=statuses[own[0]], peers=tuple((cells[own[0], n], cells[n, own[0]]) for n in running))


def read_imex(paths: Paths, deadline: Deadline) -> ImexReading:
    # Without its command service, a healthy daemon looks like a stopped one.
    if re.search(r"^\s*IMEX_CMD_ENABLED\s*=\s*0", files.read_text(paths.imex_config or _CONFIG) or "", re.MULTILINE):
        return ImexReading("IMEX cannot be asked; set IMEX_CMD_ENABLED=1 in its config", absent=True)
    try:
        program = process.find_program(_PROGRAM, paths.imex_ctl, _OTHER_PLACES)
        code, out, err = process.run(
            [program, *(["-c", paths.imex_config] if paths.imex_config else []), "-N"], deadline
        )
    except ProgramError as error:
        return ImexReading(str(error), absent=True)
    return ImexReading(f"{_PROGRAM} did not answer in time") if code is None else parse(f"{out}\n{err}")
