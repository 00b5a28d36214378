"""The watcher's loop. Usage: watch CONFIG NODE."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import ExitStack, suppress

from slurm_gpuhealth import process
from slurm_gpuhealth.config import stored_definition
from slurm_gpuhealth.config.load import ConfigFile, load_own
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import ConfigError, GpuhcError, LockBusy, UsageError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.nodes import Definition
from slurm_gpuhealth.node.hook import watcher_ok
from slurm_gpuhealth.node.runtime import marks
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.runtime.own_name import ask_slurm
from slurm_gpuhealth.node.watch.follower import LogFollower
from slurm_gpuhealth.node.watch.poller import Poller
from slurm_gpuhealth.node.watch.stalls import StallWatch
from slurm_gpuhealth.node.watch.systemd import notify
from slurm_gpuhealth.node.watch.usage import UsageMeter

_TICK = 2
_STORE_RETRY = 30
_NAME_RETRY = 10


def _stamp(file: str | None) -> tuple[int, int] | None:
    with suppress(OSError):
        info = os.stat(file or "")
        return info.st_ino, info.st_ctime_ns
    return None


def _definition(config: Config) -> Definition | None:
    return stored_definition.read(config) if config.by_group else None


def _is_in_doubt(node: Node) -> bool:
    return node.flagged or node.marks.get(marks.BARRED) is not None or not node.store.database.durable


def _is_read_only(folder: str) -> bool:
    """Whether that folder, or the place where it would be made, is on a read-only mount."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return bool(os.statvfs(folder).f_flag & os.ST_RDONLY)


def _allow_writing(folder: str) -> str:
    return f"if systemd runs the watcher, make that folder and add ReadWritePaths={folder} to its unit"


def _why_unusable(state_dir: str) -> str:
    if _is_read_only(state_dir):
        return f"state_dir {state_dir} is read-only; {_allow_writing(state_dir)}"
    return f"state_dir {state_dir} cannot be used; run the watcher as root"


class Watcher:
    def __init__(self, file: str | None, name: str) -> None:
        self._file, self._name = file, name
        self._stamp = _stamp(file)
        self._config = load_own(file, name)
        self._definition = None if self._config.provisional else _definition(self._config)
        self._config_is_good = True
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        self._stopping = False
        self._ask_name_at: Deadline | None = Deadline(0)
        self._name_in_hooks: str | None = None

    def run(self) -> None:
        while not self._stopping:
            self._watch(self._config)
            if self._name != self._config.node and not self._stopping:
                # The command line has the name, and `doctor` and `uninstall` read it there.
                argv = process.own_module("node.watch", self._file or "", self._name)
                os.execv(argv[0], argv)
        notify("STOPPING=1")

    def _watch(self, config: Config) -> None:
        """Run the loop until the watcher must stop, or restart for a new config, a new name or a retry of its store."""
        node = Node(config, "watch")
        with ExitStack() as held:
            held.callback(node.store.database.close)
            try:
                if not held.enter_context(node.lock("watch", Deadline.after(1))).fds:
                    raise UsageError(_why_unusable(config.state_dir))
            except LockBusy:
                raise UsageError("a watcher is already running on this node") from None
            watcher_says_ok = held.enter_context(watcher_ok.WatcherOk(node))
            log = held.enter_context(LogFollower(node, watcher_says_ok.withdraw))
            poller = held.enter_context(Poller(node, StallWatch(node).add))
            meter, retry = UsageMeter(node), Deadline.after(_STORE_RETRY)
            node.log.write("info", "watching")
            if config.log.file and _is_read_only(folder := os.path.dirname(config.log.file)):
                node.log.write("warning", f"log.file cannot be written; {_allow_writing(folder)}")
            notify("READY=1")
            while not self._must_begin_again(node) and (node.store.database.durable or not retry.expired):
                notify("WATCHDOG=1")
                began, paused = time.monotonic(), node.paused
                log.advance(paused)
                if sample := poller.advance(paused):
                    meter.add(sample)
                if log.is_settled and poller.healthy_at and self._config_is_good and not _is_in_doubt(node):
                    watcher_says_ok.post(min(began, poller.healthy_at))
                else:
                    watcher_says_ok.withdraw()
                self._wait([self._signals, *log.fds, *poller.fds], min(_TICK, log.patience))

    def _wait(self, fds: list[int], seconds: float) -> None:
        waiting = select.poll()
        for fd in fds:
            waiting.register(fd, select.POLLIN)
        waiting.poll(seconds * 1000)

    def _has_another_name(self, node: Node) -> bool:
        """Whether Slurm has another name for this node, which the watcher then adopts.

        At boot the watcher can start before Slurm can give the name, so it keeps asking until it gets one. It
        asks again when slurmd gives the health check a new name, as after the node was renamed in slurm.conf.
        """
        if (given := node.marks.get(marks.NAME)) not in (None, self._name, self._name_in_hooks):
            self._ask_name_at = Deadline(0)
        self._name_in_hooks = given
        if not self._ask_name_at or not self._ask_name_at.expired:
            return False
        name = None
        with suppress(ConfigError):
            name = ask_slurm(ConfigFile(self._file, strict=False))
        self._ask_name_at = None if name else Deadline.after(_NAME_RETRY)
        if name is None or name == self._name:
            return False
        node.log.write("info", f"Slurm calls this node {name}")
        self._name = name
        return True

    def _must_begin_again(self, node: Node) -> bool:
        try:
            signals = set(os.read(self._signals, 100))
        except BlockingIOError:
            signals = set()
        self._stopping = bool(signals - {signal.SIGHUP})
        # The hooks read the config at every run, so the watcher's OK must never rest on an older config.
        stamp, definition = _stamp(self._file), _definition(self._config)
        if self._stopping or self._has_another_name(node):
            return True
        if not signals and stamp == self._stamp and definition == self._definition:
            return False
        self._stamp, self._definition = stamp, definition
        try:
            self._config, self._config_is_good = load_own(self._file, self._name), True
        except ConfigError as error:
            node.log.write("error", f"{error}; the watcher keeps its previous config")
            self._config_is_good = False
        return self._config_is_good


def main(file: str, name: str) -> int:
    try:
        Watcher(file or None, name).run()
    except GpuhcError as error:
        print(f"gpuhc: {error}", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:3]))
