"""Simulated GPU nodes with gpuhc installed, in namespaces of their own. There is no Slurm here yet.

Only loopback exists inside, and the machine's Slurm, GPUs and kernel log are out of reach.

The nodes have gpuhc's default settings, apart from paths and expect.gpus. So a health check starts to recover a node as
soon as it has drained it. To keep the node drained, call `configure(recovery={"auto": False})`.
"""

from __future__ import annotations

import atexit
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from slurm_gpuhealth import files, process
from slurm_gpuhealth.errors import GpuhcError, ProgramError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.install import setup
from slurm_gpuhealth.sim import clock
from slurm_gpuhealth.sim.hardware import Hardware
from slurm_gpuhealth.sim.machine import Machine, write_program

T = TypeVar("T")
S = TypeVar("S", bound="Sandbox")
Ran = subprocess.CompletedProcess[str]
LONG_UPTIME = 86400


class SimError(GpuhcError):
    """The simulator cannot start, or something in it did not happen."""


def require(program: str, package: str) -> str:
    try:
        return process.find_program(program)
    except ProgramError:
        raise SimError(f"the simulator needs {program}; install {package}, or run scripts/demo") from None


@cache
def _libraries() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gpuhc-lib-"))
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for library, source in (("libnvidia-ml.so.1", "nvml.c"), ("libcuda.so.1", "cuda.c"), ("libnic.so", "nic.c")):
        files_named = ["-o", str(folder / library), str(Path(__file__).with_name(source))]
        compiled = process.run(
            [require("cc", "gcc"), "-shared", "-fPIC", *files_named, "-ldl", f"-Wl,-soname,{library}"],
            Deadline.after(120),
        )
        if compiled.code != 0:
            raise SimError(f"cannot compile {source}: {compiled.err}")
    return folder


@cache
def _can_shift_clocks() -> bool:
    """Time namespaces need Linux 5.6 and util-linux 2.36."""
    usage = process.run([require("unshare", "util-linux"), "--help"], Deadline.after(30)).out
    return "--boottime" in usage and os.path.exists("/proc/self/ns/time")


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


class Sandbox:
    def __init__(
        self, nodes: int | Sequence[str] = 1, minors: tuple[int, ...] = tuple(range(8)), uptime: int = LONG_UPTIME
    ) -> None:
        """`minors` gives each GPU's device file, in NVML's order. `uptime` is the nodes' at the start, in seconds."""
        self.names = [f"node{number:02}" for number in range(1, nodes + 1)] if isinstance(nodes, int) else list(nodes)
        self.minors = minors
        self._uptime = uptime
        self._cleanup = ExitStack()

    def __enter__(self: S) -> S:
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc: object) -> None:
        self._cleanup.close()

    def __getitem__(self, name: str) -> Machine:
        return Machine(self.dir / "nodes" / name)

    def _start(self) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="gpuhc-sim-"))
        self._cleanup.callback(shutil.rmtree, self.dir, ignore_errors=True)
        self.dir.chmod(0o755)
        for folder in ("bin", "dev", "etc", "work"):
            (self.dir / folder).mkdir(0o755)
        self._make_devices()
        libraries = _libraries()
        self._clock_offsets = clock.offsets_for(self._uptime) if _can_shift_clocks() else {}
        for name in self.names:
            hardware = Hardware.of(name, self.minors, str(self.dir / "dev"))
            self[name].build(hardware, libraries, self._clock_offsets.get("monotonic", 0))
        write_program(self.dir / "bin/gpuhc", *process.own_module("cli"))
        write_program(self.dir / "bin/inject", *process.own_module("sim.faults", str(self.dir / "nodes")))
        self.config_file = self.dir / "etc/gpuhc.toml"
        self.env = {
            "PATH": ":".join((str(self.dir / "bin"), *process.USUAL_DIRS)),
            "GPUHC_CONFIG": str(self.config_file),
        }
        self.settings = self._first_settings()
        self.configure()
        self._make_namespaces()
        for path, text in setup.scripts(str(self.dir / "etc")).items():
            files.replace(path, text, 0o755, sync=False)

    def _make_devices(self) -> None:
        for minor in self.minors:
            (self.dir / f"dev/nvidia{minor}").symlink_to("/dev/null")

    def _first_settings(self) -> dict[str, Any]:
        node = f"{self.dir}/nodes/{{node}}"
        paths = {
            "kmsg": "kmsg",
            "boot_id": "boot_id",
            "sysfs": "sys",
            "dev": "dev",
            "nvidia_lib": "lib",
            "dcgm_bindings": "bindings",
            "dcgmi": "bin/dcgmi",
            "nvidia_smi": "bin/nvidia-smi",
            "imex_ctl": "bin/nvidia-imex-ctl",
            "torch_python": "bin/torch-python",
            "gpu_burn": "bin/gpu_burn",
            "gpu_fryer": "bin/gpu-fryer",
            "all_reduce_perf": "bin/all_reduce_perf",
            "nvbandwidth": "bin/nvbandwidth",
        }
        return {
            "state_dir": f"{node}/state",
            # On this machine's own clocks, the nodes would be booting whenever it is.
            "boot_grace": None if self._clock_offsets else "0s",
            "expect": {"gpus": len(self.minors)},
            "paths": {key: f"{node}/{name}" for key, name in paths.items()},
        }

    def configure(self, **settings: object) -> None:
        """Change gpuhc.toml. A table is merged with the one there, and None removes a key."""
        for key, value in settings.items():
            merged = {**self.settings.get(key, {}), **value} if isinstance(value, dict) else value
            self.settings[key] = (
                {k: v for k, v in merged.items() if v is not None} if isinstance(merged, dict) else merged
            )
        text = "".join(f"{key} = {_toml(value)}\n" for key, value in self.settings.items() if value is not None)
        files.replace(str(self.config_file), text, 0o644, sync=False)

    def _make_namespaces(self) -> None:
        rootless = os.geteuid() != 0
        unshare = [require("unshare", "util-linux"), *(["--map-current-user", "--keep-caps"] if rootless else [])]
        shifts = [f"--{name}={seconds}" for name, seconds in self._clock_offsets.items()]
        argv = [
            *unshare,
            *(["--time", *shifts] if shifts else []),
            "--net",
            "--uts",
            "--pid",
            "--fork",
            "--mount-proc",
            *process.own_module("sim.jail", str(self.dir), *process.USUAL_DIRS),
        ]
        pipe = subprocess.PIPE
        jail = subprocess.Popen(
            argv, cwd=self.dir / "work", stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        )
        self._children: list[subprocess.Popen[Any]] = []
        self._cleanup.callback(self._end_namespaces, jail)
        if not jail.stdout or not jail.stdout.readline():
            why = jail.stderr.read().strip().rpartition("\n")[2] if jail.stderr else ""
            raise SimError(f"cannot create the simulator's namespaces ({why}); run it as root, outside a container")
        first = self.child_of(jail.pid)
        self._pid_namespace = os.readlink(f"/proc/{first}/ns/pid")
        user = ["--user", "--preserve-credentials"] if rootless else []
        self.enter = [require("nsenter", "util-linux"), f"--target={first}", *user, "-n", "-u", "-p", "-m", "-r", "-w"]
        self.enter += ["--time"] if shifts else []

    def _end_namespaces(self, jail: subprocess.Popen[str]) -> None:
        for child in self._children:
            child.send_signal(signal.SIGCONT)  # nsenter stops itself when its child is stopped
        jail.communicate()  # closes its stdin; the kernel then ends every process inside
        for child in self._children:
            with child:
                pass

    @staticmethod
    def child_of(pid: int) -> int:
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])

    def start(self, *argv: str, env: Mapping[str, str] | None = None, **options: Any) -> subprocess.Popen[str]:
        """Start a command inside. What is returned is nsenter, and the command is its child."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        child = subprocess.Popen(
            [*self.enter, *argv], env=self.env if env is None else env, text=True, errors="replace", **options
        )
        self._children = [*(other for other in self._children if other.poll() is None), child]
        return child

    def run(self, *argv: str, env: Mapping[str, str] | None = None, timeout: float = 120) -> Ran:
        child = self.start(*argv, env=env)
        out, err = child.communicate(timeout=timeout)
        return subprocess.CompletedProcess(argv, child.returncode, out, err)

    def gpuhc(self, *args: str, on: str | None = None) -> Ran:
        """Run gpuhc on the head node, or `on` a compute node."""
        return self.run("gpuhc", *args, env=self.env | ({"SLURMD_NODENAME": on} if on else {}))

    def hook(self, name: str, node: str, **variables: str) -> Ran:
        """Run a hook's wrapper now, with no more environment than Slurm would give it."""
        context = {"SLURM_SCRIPT_CONTEXT": f"{name}_slurmd"} if name in ("prolog", "epilog") else {}
        return self.run(str(self.dir / "etc" / name), env={"SLURMD_NODENAME": node, **context, **variables})

    def processes(self, node: str, containing: str = "") -> list[int]:
        """The processes inside that run on behalf of a node, by their ids outside."""
        found = []
        for proc in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(proc / "ns/pid") != self._pid_namespace:
                    continue
                on_node = f"SLURMD_NODENAME={node}".encode() in (proc / "environ").read_bytes().split(b"\0")
                if on_node and any(containing.encode() in (proc / name).read_bytes() for name in ("cmdline", "comm")):
                    found.append(int(proc.name))
        return found

    def wait(self, condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
        deadline, pause = Deadline.after(timeout), 0.05
        while not (value := condition()):
            if deadline.expired:
                raise SimError(f"gave up after waiting {timeout:g} s for {what}")
            time.sleep(pause := min(1.4 * pause, 0.7))  # frequent polling would slow the work that it waits for
        return value
