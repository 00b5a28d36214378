"""Keeps the tests away from a real Slurm, GPU reset or reboot.

A test's own process may start only what is listed here. Everything else runs inside a sandbox, which has
no network but loopback and in which the machine's Slurm configuration, nvidia-smi and reboot are masked.
Building and installing need the package index, so those few commands may run outside. What they install may not.
QEMU may run too, if its guest has no network card.
"""

import os
import sys
import tempfile

ALLOWED = {"unshare", "nsenter", "cc"}
# Harmless as long as they are not told to start something that is not.
SHELLS = {"sh", "sleep", os.path.basename(sys.executable)}
FORBIDDEN = (
    "scontrol",
    "sinfo",
    "squeue",
    "srun",
    "sbatch",
    "scancel",
    "nvidia-smi",
    "dcgmi",
    "reboot",
    "slurm_gpuhealth",
)
PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "scripts", "package")


class Escape(BaseException):
    """Not an Exception, so that the code under test cannot swallow it."""


def _is_temporary(path):
    return os.path.realpath(path).startswith(os.path.realpath(tempfile.gettempdir()) + os.sep)


def _builds_or_installs(argv):
    match argv:
        case ["git", "init" | "add" | "commit", *_]:
            return True
        case [sys.executable, "-m", "pip", "--python", venv, "install", *_]:
            return _is_temporary(venv)
    return argv[0] == PACKAGE


def _is_isolated_guest(argv):
    options = [word for word in argv if word in ("-nic", "-net", "-netdev")]
    return argv[:3] == ["qemu-system-x86_64", "-nic", "none"] and options == ["-nic"]


def vet(argv):
    argv = [os.fsdecode(word) for word in ([argv] if isinstance(argv, str | bytes) else argv)]
    program = os.path.basename(argv[0].split()[0])
    is_stand_in = os.path.isabs(argv[0]) and _is_temporary(argv[0]) and program not in (*SHELLS, "gpuhc")
    is_harmless = program in SHELLS and not any(word in arg for arg in argv[1:] for word in FORBIDDEN)
    if not (program in ALLOWED or is_harmless or is_stand_in or _builds_or_installs(argv) or _is_isolated_guest(argv)):
        raise Escape(f"a test tried to run {argv} outside a sandbox")


def audit(event, args):
    if not os.environ.get("PYTEST_CURRENT_TEST"):
        return
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
        vet(args[1])
    elif event == "os.system":
        vet(["sh", "-c", args[0]])
