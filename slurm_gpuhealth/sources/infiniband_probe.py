"""The child that reads the network ports, since those reads go to firmware. Arguments: SYSFS [deep] [port=NAME ...].

It also has the reader of RDMA devices: InfiniBand, RoCE and EFA.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from slurm_gpuhealth.sources import NETWORKS
from slurm_gpuhealth.sources.child import say, serve

_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)
_ROCE_COUNTERS = ("local_ack_timeout_err", "roce_slow_restart")
_INTERFACE_COUNTERS = ("carrier_down_count", "statistics/rx_crc_errors")
_EFA_COUNTERS = (
    "rx_drops",
    "retrans_timeout_events",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
)
_MOST_PORTS = 4  # of any real card


def text(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4096).decode(errors="replace").strip()
    return ""


def number(path: str) -> float | None:
    """Return the number that starts a file such as "400 Gb/sec (4X NDR)" or "17@1675489372.7", or None.

    A counter can read "N/A (no PMA)".
    """
    with suppress(ValueError):
        return float(text(path).partition(" ")[0].partition("@")[0])
    return None


def listed(path: str) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(path))
    return []


def counts(folder: str, paths: Iterable[str]) -> dict[str, int]:
    """Return the counters that can be read, by the names of their files."""
    found = {os.path.basename(path): number(f"{folder}/{path}") for path in paths}
    return {name: int(count) for name, count in found.items() if count is not None}


def widths(card: str) -> dict[str, Any]:
    return {"width": number(f"{card}/current_link_width"), "max_width": number(f"{card}/max_link_width")}


def _named_ports(device: str, named: Collection[str]) -> list[str]:
    return [name.partition("/")[2] for name in named if name.partition("/")[0] == os.path.basename(device)]


def is_read(device: str, named: Collection[str]) -> bool:
    """Virtual functions come and go with containers and guests, so they are read only if the site names them."""
    return bool(_named_ports(device, named)) or not os.path.exists(f"{device}/device/physfn")


def _port(device: str, index: str) -> dict[str, Any]:
    folder = f"{device}/ports/{index}"
    state, layer = text(f"{folder}/state").rpartition(" ")[2], text(f"{folder}/link_layer")
    port = {
        "name": f"{os.path.basename(device)}/{index}",
        "state": state,
        "physical": text(f"{folder}/phys_state").partition(" ")[2],
        "rate": number(f"{folder}/rate") if state == "ACTIVE" else None,
    }
    if layer == "Unknown" and os.path.realpath(f"{device}/device/driver").endswith("/efa"):
        # An EFA port always reads ACTIVE, and its PCIe link is made up by the hypervisor.
        return port | {"kind": "EFA", "width": None, "max_width": None}
    return port | {"kind": f"{text(f'{device}/board_id')} {layer}".strip()} | widths(f"{device}/device")


def _ports(device: str, named: Collection[str]) -> list[dict[str, Any]]:
    """Read the device's ports, except planes and representors. The last port's `unread` counts those left out."""
    every = sorted(listed(f"{device}/ports"), key=lambda index: (len(index), index))
    wanted = every
    if len(every) > _MOST_PORTS:
        # In switchdev mode a card has a port for each function that it could have. The uplink is the first or the last.
        # If one device has several uplinks, the site must name the others in expect.ports.
        wanted = [every[0], every[-1]]
    elif os.path.basename(device).startswith("smi"):
        wanted = every[:1]
    wanted = [*wanted, *_named_ports(device, named)]
    ports = [_port(device, index) for index in every if index in wanted]
    if len(ports) < len(every):
        ports[-1]["unread"] = len(every) - len(ports)
    return ports


def _counters(root: str, port: dict[str, Any]) -> dict[str, int]:
    name, _, index = port["name"].partition("/")
    folder = f"{root}/{name}/ports/{index}"
    if port["kind"] == "EFA":
        of_the_device = counts(f"{root}/{name}/hw_counters", ["no_completion_cmds"])
        return of_the_device | counts(f"{folder}/hw_counters", _EFA_COUNTERS)
    found = counts(f"{folder}/counters", _COUNTERS)
    if port["kind"].endswith("Ethernet"):
        found |= counts(f"{folder}/hw_counters", _ROCE_COUNTERS)
        if interface := text(f"{folder}/gid_attrs/ndevs/0"):
            found |= counts(f"{os.path.dirname(root)}/net/{interface}", _INTERFACE_COUNTERS)
    return found


def _card(device: str) -> str:
    return os.path.realpath(f"{device}/device").rpartition(".")[0] or device


def devices(root: str, *, deep: bool, named: Collection[str]) -> Iterator[dict[str, Any]]:
    folders = [f"{root}/{name}" for name in listed(root) if is_read(f"{root}/{name}", named)]
    ports = [(device, port) for device in folders for port in _ports(device, named)]
    # The card that manages an HGX B200's NVSwitches carries no job's traffic. Only its VPD tells, which
    # is slow to read, and its ports are never the node's fastest.
    fastest = max((port["rate"] or 0 for _, port in ports), default=0)
    slower = {device for device, port in ports if port["rate"] != fastest or fastest <= 100}
    managing = {_card(device) for device in slower if "SMDL=SW_MNG" in text(f"{device}/device/vpd")}
    for device, port in ports:
        if not managing or _card(device) not in managing or port["name"] in named:
            yield port | {"counters": _counters(root, port)} if deep else port


def read_ports(sysfs: str, *, deep: bool, named: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Read the ports of every kind of network. Those that are `named` are never left out."""
    for folder, module in NETWORKS.items():
        if os.path.isdir(root := f"{sysfs}/{folder}"):
            # This module may be running as __main__, and would be loaded a second time.
            is_this = module == "infiniband_probe"
            read = devices if is_this else import_module(f"slurm_gpuhealth.sources.{module}").devices
            yield from read(root, deep=deep, named=named)


def named_in(args: Iterable[str]) -> list[str]:
    return [arg.removeprefix("port=") for arg in args if arg.startswith("port=")]


def _work(args: list[str]) -> None:
    for port in read_ports(args[0], deep="deep" in args[1:], named=named_in(args[1:])):
        say(port=port)


def main() -> None:
    serve(_work)


if __name__ == "__main__":
    main()
