"""A machine under QEMU, and the commands that a test runs in it."""

import ctypes
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

# Many times what anything takes on an idle host, so that a busy one does not fail a test.
LIMIT = 600
_PR_SET_PDEATHSIG = 1
_KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 quiet "
    # Now and then the emulator crashes a booting kernel that patches its own code on two CPUs. It then boots again.
    "oops=panic panic=-1 "
    # These only spare the emulator some work.
    "mitigations=off cryptomgr.notests lsm=capability audit=0 init_on_alloc=0 norandmaps tsc=reliable"
)


class Finished(NamedTuple):
    code: int
    output: str


class GuestError(Exception):
    """The guest does not answer."""


class Rebooted(GuestError):
    """The guest rebooted before it answered."""


def _die_with_the_tests():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Guest:
    """What it writes to its disk lasts across a reboot, and is thrown away when it stops."""

    def __init__(self, disk, folder):
        self._disk, self._console = disk, folder / "console.log"
        self._ids, self._unread = itertools.count(), b""
        self.boots = 0

    def __enter__(self):
        self._socket, theirs = socket.socketpair()
        options = (
            ("-nic", "none"),
            ("-accel", "tcg"),
            ("-machine", "q35"),
            ("-cpu", "qemu64,+rdrand"),  # without it, the boot waits for entropy
            ("-smp", "2,sockets=1,cores=2"),
            ("-m", "2048"),
            ("-nodefaults",),
            ("-display", "none"),
            ("-kernel", self._disk.with_name("vmlinuz")),
            ("-initrd", self._disk.with_name("initrd")),
            ("-append", _KERNEL_OPTIONS),
            ("-drive", f"file={self._disk},format=raw,if=virtio,snapshot=on"),
            ("-serial", f"file:{self._console}"),
            ("-device", "virtio-serial-pci"),
            ("-chardev", f"socket,id=agent,fd={theirs.fileno()}"),
            ("-device", "virtserialport,chardev=agent"),
        )
        with theirs:
            self._qemu = subprocess.Popen(
                ["qemu-system-x86_64", *map(os.fspath, itertools.chain(*options))],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                preexec_fn=_die_with_the_tests,  # noqa: PLW1509
            )
        return self

    def __exit__(self, *exception):
        self._qemu.kill()
        self._qemu.wait()
        self._socket.close()

    @property
    def console(self):
        return self._console.read_text(errors="replace") if self._console.exists() else ""

    def _receive(self, deadline):
        while True:
            while b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                with suppress(ValueError):
                    return json.loads(line)
            self._socket.settimeout(max(0.01, deadline - time.monotonic()))
            try:
                data = self._socket.recv(1 << 16)
            except TimeoutError:
                raise GuestError("the guest did not answer in time") from None
            if not data:
                raise GuestError(f"QEMU ended with {self._qemu.wait()}")
            self._unread += data

    def attempt(self, command, limit=LIMIT):
        """Run a bash command as root, and give its exit code and its output."""
        request = {"id": next(self._ids), "command": command, "limit": limit}
        deadline = time.monotonic() + limit + 60
        self._socket.sendall(f"{json.dumps(request)}\n".encode())
        while (answer := self._receive(deadline)).get("id") != request["id"]:
            if answer.get("booted"):
                self.boots += 1
                if self.boots > 1:
                    raise Rebooted(f"the guest rebooted while it ran {command!r}")
        return Finished(answer["code"], answer["output"].strip())

    def run(self, command, limit=LIMIT):
        """Run a bash command that must succeed, and give its output."""
        code, output = self.attempt(command, limit)
        if code != 0:
            raise AssertionError(f"{command!r} exited with {code}: {output}")
        return output

    def wait(self, command, limit=LIMIT):
        """Run a bash command until it succeeds, also across a reboot, and give its output."""
        deadline, last = time.monotonic() + limit, None
        while time.monotonic() < deadline:
            with suppress(Rebooted):
                if (last := self.attempt(command)).code == 0:
                    return last.output
            time.sleep(1)
        raise AssertionError(f"{command!r} did not succeed in {limit} s: {last}")
