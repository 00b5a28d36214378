"""The first process of a sandbox. It seals the namespaces, and ends them by exiting when its stdin closes.

A crashed test or demo therefore leaves nothing running. Usage: jail SANDBOX_DIR PROGRAM_FOLDER...
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys

_MS_BIND = 4096
# Hidden: the machine's own Slurm and munge, its init system and syslog, and whatever reaches real GPUs.
_EMPTIED = (
    "/run",
    "/etc/slurm",
    "/etc/slurm-llnl",
    "/etc/gpuhc",
    "/var/lib/gpuhc",
    "/var/spool/slurmd",
    "/var/lib/slurm",
)
_PROGRAMS = ("nvidia-smi", "dcgmi", "reboot", "shutdown", "poweroff", "systemctl", "ipmitool")


def _mount(source: str, target: str, kind: str = "", flags: int = 0) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(source.encode(), target.encode(), kind.encode(), flags, None):
        raise OSError(ctypes.get_errno(), f"cannot mount on {target}")


def main(directory: str, *program_folders: str) -> None:
    with socket.socket() as interface:
        fcntl.ioctl(interface, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
        # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 does not count as an address.
        fcntl.ioctl(interface, 0x8916, struct.pack("16sH2x4B16x", b"lo:1", 2, 127, 0, 0, 2))  # SIOCSIFADDR
    socket.sethostname("localhost")
    for folder in filter(os.path.isdir, _EMPTIED):
        if os.path.realpath(directory).startswith(f"{folder}/"):
            sys.exit(f"the simulator hides {folder}, so set TMPDIR to a folder outside it")
        _mount("tmpfs", folder, "tmpfs")
    dangerous = [f"{place}/{name}" for place in program_folders for name in _PROGRAMS]
    devices = [f"/dev/{name}" for name in os.listdir("/dev") if name.startswith("nvidia") or name in ("kmsg", "log")]
    for path in {os.path.realpath(path) for path in (*dangerous, *devices)}:
        if os.path.exists(path) and not os.path.isdir(path):
            _mount("/dev/null", path, flags=_MS_BIND)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)  # every test waits for this exit, and there is nothing to tidy up


if __name__ == "__main__":
    main(*sys.argv[1:])
