import os
import subprocess
import sys
import tempfile

import pytest

from slurm_gpuhealth.config.settings import Paths
from slurm_gpuhealth.slurm.client import Slurm
from tests.guard import Escape, vet


@pytest.mark.parametrize(
    "argv",
    [
        ["/usr/bin/scontrol", "reboot", "node01"],
        ["nvidia-smi", "--gpu-reset"],
        ["/sbin/reboot"],
        ["sh", "-c", "scontrol update"],
        ["env", "scontrol"],
        [sys.executable, "-m", "slurm_gpuhealth.cli", "status"],
        [f"{tempfile.gettempdir()}/venv/bin/gpuhc", "status"],
        [sys.executable, "-m", "pip", "install", "slurm_gpuhealth-1-py3-none-any.whl"],
        [sys.executable, "-m", "pip", "--python", "/usr", "install", "slurm_gpuhealth-1-py3-none-any.whl"],
        ["git", "-c", "alias.x=!reboot", "x"],
        ["dpkg", "--install", "slurm-gpuhealth_1_all.deb"],
        ["qemu-system-x86_64", "-m", "2048"],
        ["qemu-system-x86_64", "-nic", "none", "-netdev", "user,id=card"],
    ],
)
def test_what_could_reach_the_machine_is_refused(argv):
    with pytest.raises(Escape):
        vet(argv)


def test_the_guard_is_on():
    with pytest.raises(Escape):
        subprocess.run(["/nonexistent/scontrol"], check=False)
    with pytest.raises(Escape):
        os.system("echo reboot")


def test_the_products_own_slurm_client_is_stopped_by_it(monkeypatch):
    monkeypatch.setattr("slurm_gpuhealth.process.find_program", lambda *args: "/nonexistent/scontrol")
    with pytest.raises(Escape):
        Slurm(Paths()).node("node01")


def test_a_sandbox_has_only_loopback_and_hides_the_machine(sandbox):
    interfaces = [line.split(":")[0].strip() for line in sandbox.run("cat", "/proc/net/dev").stdout.splitlines()[2:]]
    assert "lo" in interfaces
    assert sandbox.run("cat", "/proc/net/route").stdout.count("\n") <= 1  # its header
    assert sandbox.run("sh", "-c", "find /run /etc/slurm -mindepth 1").stdout == ""
    for path in ("/dev/kmsg", "/sbin/reboot", "/usr/bin/systemctl", "/usr/bin/nvidia-smi"):
        if os.path.exists(path):
            assert sandbox.run("stat", "-L", "-c", "%t:%T", path).stdout == "1:3\n"  # /dev/null
