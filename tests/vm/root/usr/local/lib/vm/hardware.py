#!/usr/bin/python3 -I
"""Connects the simulator's GPUs to the guest's kernel. Usage: hardware build LIBRARIES | boot | inject FAULT GPU"""

import os
import shutil
import stat
import sys
from pathlib import Path

from slurm_gpuhealth.sim.hardware import Hardware
from slurm_gpuhealth.sim.machine import Machine

MACHINE = Machine("/var/lib/sim/gpu01")
MINORS = (0, 1)
NVIDIA_MAJOR = 195
POWER_CAP = 500


def build(libraries):
    hardware = Hardware.of(MACHINE.name, MINORS, "/dev")
    hardware.daemon_sets_persistence = False  # as on Ubuntu, so a reset turns persistence mode off
    MACHINE.build(hardware, Path(libraries))
    # The stand-in nvidia-smi looks in these for what would make it refuse a reset.
    for name, real in (("dev", "/dev"), ("sys/module", "/sys/module")):
        shutil.rmtree(MACHINE.dir / name, ignore_errors=True)
        (MACHINE.dir / name).symlink_to(real)


def boot():
    for minor in MINORS:
        os.mknod(f"/dev/nvidia{minor}", stat.S_IFCHR, os.makedev(NVIDIA_MAJOR, minor))
        os.chmod(f"/dev/nvidia{minor}", 0o666)
    MACHINE.boot()
    with MACHINE.changing() as hardware:
        for gpu in hardware.gpus:  # as a site's boot script would
            gpu.persistence, gpu.power_limit = True, POWER_CAP


def inject(fault, gpu):
    """The simulator writes the fault's records to a file. The kernel is given each of them to log."""
    with open(MACHINE.dir / "kmsg") as records:
        records.seek(0, os.SEEK_END)
        MACHINE.inject(fault, int(gpu))
        for record in records:
            Path("/proc/fakegpu").write_text(record.partition(";")[2])


if __name__ == "__main__":
    {"build": build, "boot": boot, "inject": inject}[sys.argv[1]](*sys.argv[2:])
