"""Sort lines by host: the prefixes of clush and pdsh, and the blocks of `clush -b` and dshbak."""

from __future__ import annotations

import re
from math import prod

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain import prefixes
from slurm_gpuhealth.explain.dcgm import COMPLAINT, TITLE
from slurm_gpuhealth.explain.job_output import shows_a_job
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.explain.load import shows_a_tool
from slurm_gpuhealth.explain.reader import Reader, split_margin
from slurm_gpuhealth.explain.reports import starts_json
from slurm_gpuhealth.explain.tools import shows_a_node_tool
from slurm_gpuhealth.model.text import one_line

_NOT_HOSTS = r"NVRM|mce|traps|kernel|clush|nvidia-nvswitch\d+|NVML|ibpanic|(?i:warn|info|debug)"
_NOT_HOSTS += r"|(?i:[\w.]{0,80}(?:error|exception|warning))"  # as Python starts the last line of a traceback
_PREFIX = re.compile(rf"(?!(?:{_NOT_HOSTS}):)({prefixes.HOST}):(?: |\Z)")
_NODES = r"[A-Za-z0-9][A-Za-z0-9_.,\[\]-]{0,4000}"
_BLOCK_TITLE = re.compile(rf"({_NODES})(?: \(\d+\))?")
_RULE = re.compile(r"-{15,16}")
_GAVE_UP = re.compile(
    rf"(?:clush|pdsh@{prefixes.HOST}): ({_NODES})(?: \(\d+\))?: ((?:ssh )?exited with exit code \d+|command timeout)"
)
_NO_OUTPUT = re.compile(
    r"ssh: (?:connect to host|Could not resolve)|dmesg: read kernel buffer failed"
    r"|-?\w+: (?:line \d+: )?[\w-]+: command not found"
)


def _count(nodes: str) -> int:
    """Return an upper bound on the number of nodes in a node set, without expanding it."""

    def size(ranges: str) -> int:
        return sum(abs(int(end or start) - int(start)) + 1 for start, end in re.findall(r"(\d+)(?:-(\d+))?", ranges))

    patterns = re.findall(r"(?:\[[^\[\]]*\]|[^,\[])+", nodes)
    return sum(prod(map(size, re.findall(r"\[([^\[\]]*)\]", pattern))) for pattern in patterns)


def names(nodes: str) -> list[str]:
    if "[" not in nodes and "," not in nodes:
        return [nodes]
    from ClusterShell.NodeSet import NodeSet, NodeSetException

    try:
        return list(NodeSet(nodes))
    except (NodeSetException, ValueError):
        return [nodes]


def _is_output(host: str, text: str, line: prefixes.Line) -> bool:
    """Whether the text after a new "host: " is known output. Kernel messages start with a word and a colon too."""
    known = (starts_json, TITLE.match, COMPLAINT.match, _NO_OUTPUT.match, prefixes.sounds_like_the_kernel, shows_a_tool)
    if line.prefixed or any(test(text) for test in known) or shows_a_node_tool(text):
        return True
    # A job's errors follow all sorts of words, such as "stderr:". A host or a task has a number.
    return any(map(str.isdigit, host)) and shows_a_job(text)


class Hosts:
    def __init__(self, config: Config) -> None:
        self._config, self._budgets = config, Budgets()
        self.current = Reader(config, self._budgets)  # takes the lines that have no host before them
        self.readers: dict[str | None, Reader] = {None: self.current}  # by node set
        self._before = ("", "")

    def _reader(self, nodes: str) -> Reader:
        if nodes not in self.readers:
            self._budgets.hosts.spend(max(1, _count(nodes)))
            self.readers[nodes] = Reader(self._config, self._budgets)
        self.readers[nodes].catch_up()
        return self.readers[nodes]

    def feed(self, raw: str) -> None:
        indent, text = split_margin(raw)
        self.current.catch_up()
        if (prefix := _PREFIX.match(text)) and prefix[1] in self.readers and self.current.is_idle:
            self._feed_host(prefix[1], text[prefix.end() :])
            return
        line = prefixes.parse(text)
        if self.current.continues(text, indent, line):
            return
        if not line.prefixed:
            if prefix and self._feed_host(prefix[1], text[prefix.end() :]):
                return
            self._notice(text)
        self.current.feed(text, indent, line)

    def _feed_host(self, host: str, raw: str) -> bool:
        indent, text = split_margin(raw)
        line = prefixes.parse(text)
        if host not in self.readers and not _is_output(host, text, line):
            return False
        reader = self._reader(host)
        if not reader.continues(text, indent, line):
            if not line.prefixed and _NO_OUTPUT.match(text):
                reader.problem = one_line(text)
            reader.feed(text, indent, line)
        return True

    def _notice(self, text: str) -> None:
        """Read the lines that clush, pdsh and dshbak write themselves."""
        rule, title = self._before
        self._before = (title, text) if text else self._before
        if _RULE.fullmatch(text) and rule == text and (block := _BLOCK_TITLE.fullmatch(title)):
            self.current.finish()
            self.current = self._reader(block[1])
        elif gave_up := _GAVE_UP.match(text):
            self._reader(gave_up[1]).ending = gave_up[2]
