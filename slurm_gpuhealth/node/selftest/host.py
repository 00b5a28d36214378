"""Try what the host has: sysfs, the network ports, file systems and services."""

from __future__ import annotations

import os

from slurm_gpuhealth import process
from slurm_gpuhealth.checks import host
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having
from slurm_gpuhealth.node.health.probes import ports_probe
from slurm_gpuhealth.node.selftest.trial import Result, Trial, absent, failed, skipped, worked
from slurm_gpuhealth.sources.host import gpus_on_bus
from slurm_gpuhealth.sources.host_checks import read_filesystems, read_services

_ON_THE_HOST = "run it on the host and not in a container"


def sysfs(trial: Trial, deadline: Deadline) -> Result:
    paths = trial.config.paths
    if not trial.node.boot_id:
        return absent(f"cannot read {paths.boot_id}, so reboots go unnoticed", _ON_THE_HOST)
    if not os.path.isdir(f"{paths.sysfs}/bus/pci/devices"):
        return absent(f"{paths.sysfs} has no PCI devices, so gpuhc may not identify a lost GPU", _ON_THE_HOST)
    return worked(f"read the boot id, and found {len(gpus_on_bus(paths.sysfs))} GPUs on the PCI bus")


def infiniband(trial: Trial, deadline: Deadline) -> Result:
    expected = trial.config.expect.ib_ports
    if expected == 0:
        return skipped("expect.ib_ports is 0", needed=False)
    problem, ports = ports_probe(trial.node, deadline, "deep").result()
    trial.readings["infiniband"] = {"problem": problem, "ports": [port._asdict() for port in ports]}
    if problem:
        return failed(problem, "look for a card whose firmware has stopped, or set expect.ib_ports = 0")
    if not ports:
        needed = bool(expected or trial.config.expect.ports)
        fix = "load the cards' driver" if needed else ""
        return absent("sysfs shows no InfiniBand, RoCE, EFA or Slingshot port", fix, needed=needed)
    return worked(f"{len(ports)} ports, {sum(port.active for port in ports)} of them active")


def filesystems(trial: Trial, deadline: Deadline) -> Result:
    """Read the file systems that the config lists. If it lists none, read / to show that the probe works."""
    listed = list(dict.fromkeys((*trial.config.host.mounts, *trial.config.host.writable)))
    found = read_filesystems(listed or ["/"], trial.node.path("filesystems.lock"), deadline)
    trial.readings["filesystems"] = [one._asdict() for one in found if listed]
    if unread := [one for one in found if one.problem]:
        return failed(f"{unread[0].path}: {unread[0].problem}", "check its file server, or remove it from [host]")
    return worked(f"read {', '.join(one.path for one in found)}")


def services(trial: Trial, deadline: Deadline) -> Result:
    """Ask systemd about the services that the config lists or, if it lists none, those that a reset stops."""
    config = trial.config
    names = config.host.services or config.recovery.stop_services or ("slurmd",)
    reading = read_services(config.paths.systemctl, names, deadline)
    if needed := bool(config.host.services):
        trial.readings["services"] = reading._asdict()
    if not (doubts := having(Status.UNKNOWN, host.services(reading, names))):
        return worked(", ".join(map(" is ".join, zip(names, reading.output.splitlines(), strict=True))))
    try:
        process.find_program("systemctl", config.paths.systemctl)
    except ProgramError as error:
        return absent(str(error), "set paths.systemctl" if needed else "", needed=needed)
    if "not been booted with systemd" in reading.output:
        return absent("systemd is not running", _ON_THE_HOST if needed else "", needed=needed)
    return failed(doubts[0].summary, "see what systemctl is-system-running prints")
