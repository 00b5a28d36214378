"""Installs into clean virtual environments, which see nothing of the checkout. They need the package index."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests import helpers
from tests.guard import PACKAGE

pytestmark = pytest.mark.timeout(600)

CHECKOUT = Path(__file__).parents[2]
OWN_TOOLS = {**os.environ, "VENV": sys.prefix}


def run(*argv, **options):
    ran = subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=False, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in found}


def install(source, prefix):
    """Returns the gpuhc command, once it is clear that every file of the source tree's package came along."""
    venv.create(prefix, symlinks=True)
    options = ["--no-compile", "-c", CHECKOUT / "requirements.lock"]
    run(sys.executable, "-m", "pip", "--python", prefix, "install", *options, source)
    [package] = prefix.glob("lib/python*/site-packages/slurm_gpuhealth")
    assert files_in(package) == files_in(CHECKOUT / "slurm_gpuhealth")
    assert (prefix / "share/man/man8/gpuhc.8").is_file()
    return str(prefix / "bin/gpuhc")


def assert_its_hooks_work(gpuhc, cluster):
    ran = cluster.run(gpuhc, "setup", "--dir", str(cluster.dir / "etc"))
    assert ran.returncode == 0, ran.stderr
    assert f"\npython={Path(gpuhc).parent}/python" in (cluster.dir / "etc/prolog").read_text()
    assert helpers.srun(cluster, "echo", "ran").stdout == "ran\n"
    helpers.srun(cluster, "inject", "node01", "off-the-bus", "0")
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu0")
    assert not (cluster["node01"].dir / "state/hook-error").exists()


def test_from_a_git_url_setup_and_the_hooks_work(tmp_path, cluster):
    repository = tmp_path / "repository"
    for folder in ("slurm_gpuhealth", "etc"):
        shutil.copytree(CHECKOUT / folder, repository / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / file, repository)
    author = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    for command in (["init"], ["add", "."], ["commit", "-m", "All of it"]):
        run("git", *command, cwd=repository, env={"PATH": os.environ["PATH"], **author})
    gpuhc = install(f"git+{repository.as_uri()}", tmp_path / "venv")
    shutil.rmtree(repository)
    assert_its_hooks_work(gpuhc, cluster)


def test_from_a_wheel_the_hooks_work_and_the_demo_shows_the_loop_and_has_a_shell(tmp_path, cluster):
    run(PACKAGE, "--output", tmp_path, "wheel", env=OWN_TOOLS)
    [wheel] = tmp_path.glob("*.whl")
    gpuhc = install(wheel, tmp_path / "venv")
    assert_its_hooks_work(gpuhc, cluster)

    # The demo makes its own sandbox. This one is only around it, as around everything that a test starts.
    # The periodic health check may drain the node before the job is placed, so the job does not wait for long.
    typed = "inject node05 off-the-bus 3\nsrun -I30 -w node05 --gres=gpu:1 true\nsinfo -h -n node05 -o 'now %E'\n"
    shown = run("unshare", "--net", gpuhc, "demo", "--shell", input=typed, env={"PATH": os.defpath}, cwd=tmp_path)
    report = Path(shown.splitlines()[-1].partition("file://")[2])
    page = report.read_text()
    report.unlink()
    report.parent.rmdir()
    assert "the GPUs are simulated" in shown.splitlines()[0]
    _, ignored, drained, requalified, withheld, replaced, status, after = re.split(r"(?m)^[1-7]\. ", shown)
    assert "gpuhc: " not in ignored
    assert "node03   gpuhc: xid48 gpu2" in drained and "node06   gpuhc: xid48 gpu5" in drained
    assert "node03  resumed" in requalified and "node06  failed" in requalified
    assert sorted(re.search(r"(?m)^[0-9,]+$", withheld)[0].split(",")) == list("124567")
    assert re.findall(r"RUNNING +(\d) +(\S+)", replaced) == [("0", "node[05,07]"), ("1", "node[05,08]")]
    assert re.search(r"node\[01,03\] +drained .* common cause: switch rack1, culprit node02", status)
    assert re.search("node06 +drained .* diag gpu5", status) and re.search("node04 +mixed .one GPU withheld", status)
    assert "xid48 gpu5" in page and "5 failures" in after
    # A health check that has just read the log sees the fault first in NVML, and then names it "lost".
    assert re.search("now gpuhc: (xid79|lost) gpu3", after), after
