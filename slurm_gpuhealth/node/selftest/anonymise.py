"""Find the identifiers in each kind of reading, and replace them with aliases.

Replaced: UUIDs, serials, GUIDs, MAC and IP addresses, the names of hosts, users, processes and interfaces, pids, job
ids, paths, unusual names of cards and services, and all of Slurm's record but _SLURM_KEPT.
Kept: models, PCI addresses, versions, counters, temperatures, memory addresses and the time since boot. A name that
gpuhc does not know, in a tool's free text, also stays, so a person must read the file before sharing it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from slurm_gpuhealth.checks.xid import ADDRESS
from slurm_gpuhealth.node.selftest.aliases import Aliases
from slurm_gpuhealth.node.selftest.trial import Json
from slurm_gpuhealth.sources.kmsg import unescape

# Each finds serials in JSON text, our own or DCGM's.
_SERIALS = (
    r'"(?:serial|serial_num|chassisSerialNumber|nvmlDeviceGetSerial\([^"]*\))"\s*:\s*(\[[^\]]*\]|"[^"]*")',
    r'"GPU Device Serials"\s*:\s*(\{[^}]*\})',
    r"(?i:serial number)(?: is|:) *([0-9A-Za-z]+)",
)
# A process name is up to 15 arbitrary bytes, so its end cannot be found. These patterns match the longest candidate.
_IN_KERNEL_LINES = (
    ("process", r", name=(?!<unknown>,)(.{0,15}?(?=, Ch [0-9a-f]{8})|.{0,15}(?=, |\Z)|[^,]*)"),
    ("process", r"API mismatch: the client '(.*)' \(pid"),
    ("process", r"\AMemory failure: \w+: (?:Sending SIGBUS to|Killing) (.*:[0-9]+|.*)"),
    ("interface", rf"\Amlx5_core {ADDRESS} ([^\s:]+):"),
    ("interface", rf"\Acxi_\w+ {ADDRESS}: cxi[0-9]+\[([^\]]+)\]"),
    ("builder", r"\ANVRM: loading NVIDIA.*? [0-9]+\.[0-9.]+ +(.+)"),
)
# The names that drivers and udev give. Any other is a site's own, or holds a GUID.
_USUAL_CARD = (
    r"(mlx[45]|hfi1|bnxt_re|irdma|efa|ionic|cxi|smi)_?(ib|bond_)?[0-9]+|(ib|roce|rdma)(P[0-9]+)?p[0-9]+s[0-9]+(f[0-9])?"
)
_USUAL_SERVICE = r"(nvidia-(persistenced|fabricmanager|dcgm|imex)|slurmd|munge)(\.service)?"
# Names that are never replaced: they identify nobody, and the parsers need them as ordinary words.
_ANYONES = {"root", "localhost", "nvidia", "gpu", "dcgm", "test", "health", "memory", "host", "user"}
_SLURM_KEPT = {"Arch", "Version", "State", "NextState", "CPUTot", "CPUAlloc", "Sockets", "CoresPerSocket", "RealMemory"}
_GRES_WORDS = r"[0-9-]+[KMG]?|gpu|mps|shard|S|IDX|null|no_consume|N/A"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _serials(document: Json) -> Iterator[str]:
    text = "\n".join([json.dumps(document), *_strings(document)])
    for pattern in _SERIALS:
        for holder in re.findall(pattern, text):
            # A word that is shorter, or has no digit, is an index or a word such as "N/A".
            yield from (word for word in re.findall(r"[\w-]{5,}", holder) if re.search("[0-9]", word))


class Anonymiser:
    def __init__(self, document: Json, hosts: Iterable[str], users: Iterable[str], paths: Iterable[str]) -> None:
        self._aliases = aliases = Aliases()
        readings, known = document["readings"], document["background"]
        for gpu in known["gpus"]:  # so that the aliases count up with the GPUs
            aliases.text(gpu["uuid"] or "")
        ports = [port["name"] for port in readings.get("infiniband", {}).get("ports", ())]
        ports += [key for table in ("learned", "counters") for key in known["past"][table] if "/" in key]
        ports += known["expect"].get("ports", ())
        cards = [port.partition("/")[0] for port in ports]
        slurm = "\n".join(readings.get("slurm", ()))
        hosts = [*hosts, *re.findall(r"\bNode(?:Name|HostName|Addr)=([A-Za-z][\w-]*)", slurm)]
        secrets = {
            "serial": _serials(document),
            "host": hosts,
            "user": users,
            "path": (path for path in (*paths, *known["host"]["mounts"], *known["host"]["writable"]) if path != "/"),
            "interface": known["host"].get("ethernet", ()),
            "card": (card for card in cards if not re.fullmatch(_USUAL_CARD, card)),
            "service": (name for name in known["host"]["services"] if not re.fullmatch(_USUAL_SERVICE, name)),
        }
        for kind, values in secrets.items():
            for value in values:
                if value not in _ANYONES:
                    aliases.hide(kind, value)

    def _member(self, key: str, value: Any) -> Any:
        if key in ("pid", "cliqueId"):
            return int(self._aliases.of("number", str(value)))
        return self._aliases.of("serial", value) if key == "chassisSerialNumber" and value else self._anywhere(value)

    def _anywhere(self, value: Any) -> Any:
        """Replace the identifiers in every value of a JSON structure.

        Keys are left alone, since they are our own words or NVML's. `apply` handles the baselines' keys, which are not.
        """
        if isinstance(value, dict):
            return {key: self._member(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._anywhere(item) for item in value]
        return self._aliases.text(value) if isinstance(value, str) else value

    def _kernel_record(self, record: str) -> str:
        header, _, escaped = record.partition(";")
        text = unescape(escaped.encode())
        for kind, pattern in _IN_KERNEL_LINES:
            if found := re.search(pattern, text, re.DOTALL):
                text = text[: found.start(1)] + self._aliases.of(kind, found[1]) + text[found.end(1) :]
        data = self._aliases.text(text).encode()
        escaped = "".join(chr(byte) if 32 <= byte < 127 and byte != 92 else f"\\x{byte:02x}" for byte in data)
        return f"{','.join(header.split(',')[:4])};{escaped}"  # a fifth field is the caller's pid

    def _slurm_field(self, key: str, value: str) -> str:
        def gres_word(word: re.Match[str]) -> str:
            return word[0] if re.fullmatch(_GRES_WORDS, word[0]) else self._aliases.of("gres", word[0])

        if key in _SLURM_KEPT or value in ("", "None", "(null)", "N/A", "n/a"):
            return value
        if key == "Gres":
            return re.sub(r"[^:,()]+", gres_word, value)
        return self._aliases.of("host" if key.startswith("Node") else "text", value)

    def _slurm(self, lines: list[str]) -> Iterator[str]:
        """Anonymise `scontrol show node` output, keeping its layout and the values of the fields in _SLURM_KEPT.

        Free text comes last and can span lines, so its further lines are dropped.
        """
        free = False
        for line in lines:
            if told := re.match(r"( +(?:Reason|Comment|Extra)=)(.*)", line):
                free = True
                yield told[1] + self._slurm_field("", told[2])
            elif not free and (fields := re.findall(r"(?<!\S)(\w+)=(\S*)", line)):
                indent = " " * (len(line) - len(line.lstrip()))
                yield indent + " ".join(f"{key}={self._slurm_field(key, value)}" for key, value in fields)

    def apply(self, document: Json) -> Json:
        readings = dict(document["readings"])
        log, slurm = readings.pop("kernel_log", None), readings.pop("slurm", None)
        clean: Json = self._anywhere({**document, "readings": readings})
        past = clean["background"]["past"]
        for table in ("learned", "counters"):
            past[table] = {self._aliases.text(key): value for key, value in past[table].items()}
        if log:
            records = [self._kernel_record(record) for record in log["records"]]
            clean["readings"]["kernel_log"] = {**self._anywhere({**log, "records": []}), "records": records}
        if slurm:
            clean["readings"]["slurm"] = list(self._slurm(slurm))
        return clean
