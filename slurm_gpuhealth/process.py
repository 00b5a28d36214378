"""The only code that starts child processes. It uses no shell, and every wait has a deadline."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.value import NamedTuple

if TYPE_CHECKING:
    from subprocess import Popen

# Slurm gives hooks no PATH.
USUAL_DIRS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
MAX_OUTPUT = 32 << 20
# The last three say where auth/slurm has its key and its socket.
_KEPT = ("LD_LIBRARY_PATH", "SLURMD_NODENAME", "SLURM_SACK_KEY", "SLURM_SACK_JWKS", "SLURM_SACK_SOCKET")
_POLL, _SLOWEST_POLL = 0.2, 1


class Finished(NamedTuple):
    code: int | None  # None: it had not ended when we stopped waiting
    out: str
    err: str


class User(NamedTuple):
    uid: int
    gid: int


def find_program(name: str, configured: str | None = None, also: Sequence[str] = ()) -> str:
    if configured:
        candidates = [configured]
    else:
        path = [directory for directory in os.environ.get("PATH", "").split(":") if os.path.isabs(directory)]
        candidates = [os.path.join(directory, name) for directory in (*path, *USUAL_DIRS, *also)]
    for candidate in candidates:
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    raise ProgramError(f"{configured} is missing or not executable" if configured else f"{name} is not installed")


def clean_env(**extra: str) -> dict[str, str]:
    """An environment without the caller's job: CUDA_* variables fail a diag, and SLURM_* ones steer srun."""
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    return {"PATH": ":".join(USUAL_DIRS), "LC_ALL": "C", **kept, **extra}


def own_module(module: str, *args: str, python: str | None = None) -> list[str]:
    """The command that runs one of our modules. -I keeps the working directory off the import path."""
    return [python or sys.executable, "-I", "-m", f"slurm_gpuhealth.{module}", *args]


def leave_quickly() -> None:
    """Skip the garbage collection at exit, which takes a sixth of a short process's time."""
    import atexit
    import gc

    atexit.register(gc.freeze)


def _terminate_with_parent() -> Callable[[], None]:
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(1, int(signal.SIGTERM), 0, 0, 0)  # PR_SET_PDEATHSIG


class _Fork:
    """The `main` of one of our modules, run in a copy of this process. It has what Child needs of a Popen."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], keep_fds: Sequence[int]) -> None:
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        try:
            self.pid = os.fork()
        except OSError as error:
            raise ProgramError(f"cannot start {argv[3]}: {error.strerror}") from None
        if self.pid == 0:
            try:
                os.dup2(their_out, 1)
                os.dup2(their_err, 2)
                _become(argv[3], argv[4:], env, keep_fds)
            except BaseException as error:
                os.write(2, f"{error!r}\n".encode())
            finally:
                os._exit(1)
        os.close(their_out)
        os.close(their_err)
        self.stdout, self.stderr = (open(fd, "rb", 0) for fd in (out, err))  # noqa: SIM115
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code


def _become(module: str, args: Sequence[str], env: Mapping[str, str], keep_fds: Sequence[int]) -> None:
    os.setsid()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep_fds}:
        os.closerange(fd, fd + 1)
    with open("/proc/self/comm", "w") as name:  # for ps, since its command line is the parent's
        name.write(module.rpartition(".")[2][:15])
    sys.argv[1:] = args
    os.environ.clear()
    os.environ.update(env)
    import_module(module).main()


def _spawn(
    argv: Sequence[str],
    env: Mapping[str, str],
    keep_fds: Sequence[int],
    cwd: str,
    detached: bool,
    tied: bool,
    user: User | None,
) -> Popen[bytes]:
    import subprocess

    output = subprocess.DEVNULL if detached else subprocess.PIPE
    try:
        return subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=keep_fds,
            start_new_session=True,
            user=user.uid if user else None,
            group=user.gid if user else None,
            extra_groups=[] if user else None,
            preexec_fn=_terminate_with_parent() if tied else None,  # noqa: PLW1509 - no caller has threads
        )
    except OSError as error:
        raise ProgramError(f"cannot start {argv[0]}: {error.strerror}") from None


class Child:
    """A process in a session of its own, which has none of our descriptors but `keep_fds`.

    With `detached` its output goes nowhere, so it outlives a hook and does not hold Slurm's pipe open.
    With `tied` it gets SIGTERM when we die, however we die.
    With `forked`, `argv` is from `own_module`, and the child skips Python's start-up. The caller must have no threads.
    With `user`, which a fork does not take, root starts the child as that user.
    """

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        *,
        keep_fds: Sequence[int] = (),
        cwd: str = "/",
        detached: bool = False,
        tied: bool = False,
        forked: bool = False,
        user: User | None = None,
    ) -> None:
        env = clean_env() if env is None else env
        self._process = _Fork(argv, env, keep_fds) if forked else _spawn(argv, env, keep_fds, cwd, detached, tied, user)
        self._began = time.monotonic()
        self._out, self._err = bytearray(), bytearray()
        streams = ((self._process.stdout, self._out), (self._process.stderr, self._err))
        self._open = {pipe.fileno(): buffer for pipe, buffer in streams if pipe}

    def _pump(self, seconds: float) -> bool:
        """Wait that long for output, and say whether any came."""
        poller = select.poll()
        for fd in self._open:
            poller.register(fd, select.POLLIN)
        ready = poller.poll(seconds * 1000)
        for fd, _ in ready:
            data = os.read(fd, 1 << 16)
            if not data:
                del self._open[fd]
            elif len(self._open[fd]) < MAX_OUTPUT:
                self._open[fd] += data
        return bool(ready)

    def _advance(self, deadline: Deadline) -> bool:
        """Read for a moment, and say whether the child has ended and its output is all in."""
        pause = min(max(_POLL, (time.monotonic() - self._began) / 10), _SLOWEST_POLL, deadline.remaining)
        if self._open:
            # A grandchild can keep the pipes open after the child has gone.
            ended = self._process.poll() is not None
            return not self._pump(0 if ended else pause) and ended
        until, nap = Deadline.after(pause), 0.0002
        while self._process.poll() is None:
            if until.expired:
                return False
            time.sleep(min(nap := 2 * nap, 0.05, until.remaining))
        return True

    def wait(self, deadline: Deadline, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Say whether the child ended before the deadline, and before `give_up` said so."""
        while not self._advance(deadline):
            if deadline.expired or give_up():
                return False
        return True

    def lines(self, silence: float, give_up: Callable[[], bool] = lambda: False) -> Iterator[str]:
        """Yield the child's output as it comes, until it ends or prints nothing for `silence` seconds."""
        deadline, ended = Deadline.after(silence), False
        while not ended and not deadline.expired and not give_up():
            ended = self._advance(deadline)
            for line in self._take_lines():
                yield line
                deadline = Deadline.after(silence)

    @property
    def fds(self) -> list[int]:
        """The descriptors to poll for the child's output."""
        return list(self._open)

    def lines_so_far(self) -> tuple[list[str], bool]:
        """Without waiting: the lines that have come, and whether it has closed its output."""
        while self._open and self._pump(0) and len(self._out) < MAX_OUTPUT:
            self._err.clear()
        return self._take_lines(), not self._open

    def _take_lines(self) -> list[str]:
        *complete, self._out[:] = self._out.split(b"\n")
        return [line.decode(errors="replace") for line in complete]

    def signal(self, number: int, *, group: bool = True) -> None:
        if self._process.poll() is None:
            try:
                (os.killpg if group else os.kill)(self._process.pid, number)
            except ProcessLookupError:  # a fork that has not yet made its session
                os.kill(self._process.pid, number)

    def close(self) -> Finished:
        """Kill what still runs, without waiting: a process stuck in the driver does not die."""
        code = self._process.poll()
        self.signal(signal.SIGKILL)
        for pipe in (self._process.stdout, self._process.stderr):
            if pipe:
                pipe.close()
        self._open.clear()
        return Finished(code, self._out.decode(errors="replace"), self._err.decode(errors="replace"))


def run(
    argv: Sequence[str], deadline: Deadline, env: Mapping[str, str] | None = None, keep_fds: Sequence[int] = ()
) -> Finished:
    child = Child(argv, env, keep_fds=keep_fds)
    try:
        child.wait(deadline)
    finally:
        finished = child.close()
    return finished
