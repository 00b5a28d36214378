"""Install gpuhc in a temporary virtual environment, and run the steps there. Usage: launch.py DEPS_DIR OPTIONS...

The hooks and probes run as `python -I -m slurm_gpuhealth...`, which ignores PYTHONPATH, so they need an environment.
This file imports only the standard library.
"""

from __future__ import annotations

import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_IMPORTS = "import ClusterShell, pynvml, rich, typer, slurm_gpuhealth.cli.main"
_IMPORT_SECONDS = 20


def _install(work: Path, deps: Path) -> None:
    """The code is copied, so that Python can cache its bytecode without writing into the tree."""
    venv.create(work / "venv", symlinks=True)
    for folder in ("slurm_gpuhealth", "benchmarks", "tests/gpu"):
        shutil.copytree(_ROOT / folder, work / "code" / folder)
    for package in ("benchmarks", "tests"):  # or an installed package of the same name would hide them
        (work / "code" / package / "__init__.py").touch()
    libraries = [shutil.copytree(deps, work / "deps")] if deps.is_dir() else site.getsitepackages()
    site_packages = next(work.glob("venv/lib/python*/site-packages"))
    (site_packages / "gpuhc.pth").write_text("".join(f"{path}\n" for path in (work / "code", *libraries)))


def _require_dependencies(python: str, deps: Path) -> None:
    ran = subprocess.run(
        [python, "-I", "-c", _IMPORTS], capture_output=True, text=True, timeout=_IMPORT_SECONDS, check=False
    )
    if ran.returncode:
        error = ran.stderr.strip().rpartition("\n")[2]
        where = f"{deps} lacks" if deps.is_dir() else f"there is no {deps}, and {sys.executable} lacks"
        sys.exit(
            f"test-gpu: {where} gpuhc's dependencies ({error}).\n"
            "Run scripts/test-gpu --prepare on a machine with a network, and copy the folder that it fills to here. "
            "Or set PYTHON to a Python in which gpuhc is installed."
        )


def main(deps: str, *options: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("test-gpu: stopped"))  # so that the folder is removed
    work = Path(tempfile.mkdtemp(prefix="gpuhc-test-gpu-"))
    python = str(work / "venv/bin/python")
    try:
        _install(work, Path(deps))
        _require_dependencies(python, Path(deps))
        # From here on, the new process removes the folder.
        os.execv(python, [python, "-I", "-m", "tests.gpu.run", str(work), sys.executable, *options])
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"test-gpu: cannot install gpuhc in {work}: {error}; set TMPDIR to another folder")
    finally:
        shutil.rmtree(work, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
