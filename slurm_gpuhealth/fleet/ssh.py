"""Run a command on one node with ClusterShell's ssh worker, and read its output as it comes.

clush.conf is not read. The node is addressed by its Slurm NodeName, and the login shell must be a POSIX one.
"""

from __future__ import annotations

import queue
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence

from ClusterShell.Event import EventHandler
from ClusterShell.Task import task_self, task_terminate
from ClusterShell.Worker.Ssh import WorkerSsh

from slurm_gpuhealth import process
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.text import one_line

_POLL = 0.2
_CONNECT_TIME = 15
# ssh keeps the first value that it is given, so a site's options cannot undo these.
_FIXED_OPTIONS = ("-n", "-T", "-oBatchMode=yes")


class Session(EventHandler):  # type: ignore[misc]
    """One ssh command, read and closed like a process.Child.

    A ClusterShell task blocks its thread, so each session has its own thread.
    """

    def __init__(self, node: str, argv: Sequence[str], options: Sequence[str]) -> None:
        # In a session of its own, ssh is spared our Ctrl-C, and a jump host finds no terminal to prompt on.
        program = [process.find_program("setsid"), process.find_program("ssh")]
        self._info = {
            "ssh_path": shlex.join(program),
            "ssh_options": shlex.join([*_FIXED_OPTIONS, *options]),
            "connect_timeout": _CONNECT_TIME,
        }
        self._node, self._command = node, shlex.join(argv)  # sshd hands it to a shell
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._errors: list[str] = []
        self._code: int | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            task = task_self()
            for key, value in self._info.items():
                task.set_info(key, value)
            for stream in ("stdout", "stderr"):
                task.set_default(f"{stream}_msgtree", False)
            self._worker = WorkerSsh(self._node, handler=self, command=self._command, stderr=True)
            task.schedule(self._worker)
            self._worker.set_write_eof()
            task.timer(_POLL, self, interval=_POLL, autoclose=True)
            task.resume()
        except OSError as error:
            self._code = 255
            self._errors.append(f"cannot start it: {error.strerror}")
        finally:
            self._lines.put(None)
            task_terminate()

    def ev_read(self, worker: WorkerSsh, node: str, sname: str, msg: bytes) -> None:
        keep = self._errors.append if sname == worker.SNAME_STDERR else self._lines.put
        keep(msg.decode(errors="replace"))

    def ev_hup(self, worker: WorkerSsh, node: str, rc: int) -> None:
        self._code = rc

    def ev_timer(self, timer: object) -> None:
        if self._closing.is_set():
            self._worker.abort()

    def lines(self, silence: float, give_up: Callable[[], bool] = lambda: False) -> Iterator[str]:
        """Yield output lines as they come, until the command ends or is silent for `silence` seconds."""
        deadline = Deadline.after(silence)
        while not deadline.expired and not give_up():
            try:
                line = self._lines.get(timeout=_POLL)
            except queue.Empty:
                continue
            if line is None:
                return
            yield line
            deadline = Deadline.after(silence)

    def close(self) -> process.Finished:
        """Kill ssh if it still runs."""
        self._closing.set()
        self._thread.join(10 * _POLL)
        return process.Finished(self._code, "", "\n".join(self._errors))


def complaint(finished: process.Finished) -> str:
    """Return why the agent stopped answering. ssh, the shell and Python all print the cause last, after any banner."""
    if finished.code is None:
        return "it does not answer ssh"
    last = finished.err.strip().rpartition("\n")[2] or f"it ended with status {finished.code} and no answer"
    return one_line("ssh: " + last.removeprefix("ssh: "), 200)
