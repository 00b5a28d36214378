import os

import pytest

from slurm_gpuhealth.config.load import load
from tests import helpers
from tests.helpers import job_hook, replace_python


def test_setup_writes_the_hooks_and_a_dry_run_config_for_this_hardware(sandbox):
    directory = sandbox.dir / "it's $(new)"
    ran = sandbox.gpuhc("setup", "--dir", str(directory), on="node01")
    assert ran.returncode == 0 and f'Prolog="{directory}/prolog"' in ran.stdout and "PrologFlags=Alloc" in ran.stdout
    assert all(os.access(directory / name, os.X_OK) for name in ("prolog", "epilog", "healthcheck", "task-prolog"))
    config = load(str(directory / "gpuhc.toml"), "node01")
    assert (config.dry_run, config.expect.gpus) == (True, 8)
    assert load(str(directory / "gpuhc.toml"), "node02").expect.gpus is None

    (directory / "gpuhc.toml").write_text(sandbox.config_file.read_text())
    sandbox["node01"].inject("xid79")
    sandbox.configure(dry_run=True)  # the hooks are bound to the config beside them, and not to this one
    env = {"SLURMD_NODENAME": "node01", "SLURM_JOB_GPUS": "0"}
    assert sandbox.run(str(directory / "prolog"), env=env).returncode == 1


def test_setup_keeps_an_existing_config_and_a_hook_that_is_not_ours(sandbox):
    before = sandbox.config_file.read_text()
    assert "Kept" in sandbox.gpuhc("setup", "--dir", str(sandbox.dir / "etc")).stdout
    assert sandbox.config_file.read_text() == before
    (sandbox.dir / "etc/epilog").write_text("the site's own")
    ran = sandbox.gpuhc("setup", "--dir", str(sandbox.dir / "etc"))
    assert ran.returncode == 3 and "epilog exists and was not written by gpuhc setup" in ran.stderr
    assert (sandbox.dir / "etc/epilog").read_text() == "the site's own"


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ('state_dir = "{}/{{node}}"', "utf-8"),
        ("\tstate_dir='{}/{{node}}' # \"a comment\"\r\n", "utf-8-sig"),
        ('# state_dir = "/old"\r\nstate_dir = "{}/node01"\r\n', "utf-16"),
        ('[[nodes]]\nmatch = "node01"\n"state_dir" = "{}/{{node}}"', "utf-8"),
    ],
)
def test_the_wrapper_follows_an_edited_state_dir_without_python(sandbox, line, encoding):
    state = sandbox.dir / "moved/node01"
    state.mkdir(parents=True)
    sandbox.config_file.write_bytes(line.format(state.parent).encode(encoding))
    assert load(str(sandbox.config_file), "node01").state_dir == str(state)
    replace_python(sandbox, "exit 77")
    assert job_hook(sandbox, "prolog", gpus="").returncode == 0
    (state / "attention").touch()
    assert job_hook(sandbox, "prolog", gpus="").returncode == 1


@pytest.mark.parametrize(("status", "passed_on"), [(0, 0), (1, 0), (2, 0), (3, 0), (77, 1), (127, 0)])
def test_only_a_deliberate_failure_of_the_prolog_or_epilog_reaches_slurm(sandbox, status, passed_on):
    replace_python(sandbox, f"exit {status}")
    codes = [job_hook(sandbox, hook).returncode for hook in ("prolog", "epilog", "healthcheck")]
    assert codes == [passed_on, passed_on, 0]


def test_a_healthy_prolog_imports_nothing_slow_and_no_slurm_client(sandbox):
    env = {"SLURMD_NODENAME": "node01", "SLURM_JOB_GPUS": "0"}
    python = next(line[7:] for line in (sandbox.dir / "etc/prolog").read_text().split("\n") if line[:7] == "python=")
    ran = sandbox.run(python, "-v", "-m", helpers.HOOK, "prolog", str(sandbox.config_file), env=env)
    imported = {line.split("'")[1] for line in ran.stderr.splitlines() if line.startswith("import '")}
    assert ran.returncode == 0 and "slurm_gpuhealth.node.hook.prolog" in imported
    assert not imported & {"typer", "rich", "ClusterShell", "pynvml", "slurm_gpuhealth.slurm.client"}
    assert not imported & {"subprocess", "dataclasses", "logging", "pathlib", "socket", "threading", "urllib"}
    packages = {name.split(".")[1] for name in imported if name.startswith("slurm_gpuhealth.")}
    assert not packages & {"cli", "explain", "export", "fleet", "sim"}


def test_setup_learns_what_to_expect_from_the_hardware(sandbox):
    with sandbox["node01"].changing() as hardware:
        hardware.add_ports()
        hardware.ports[0].rate, hardware.ports[1].up = 200, False
    sandbox.gpuhc("setup", "--dir", str(sandbox.dir / "new"), on="node01")
    file = sandbox.dir / "new/gpuhc.toml"
    assert load(str(file), "node01").expect[:5] == (8, 18, 16, 6, 400)
    assert '# expect.driver = "570.148.08"' in file.read_text()
    sandbox["node01"].inject("nvlink-down")
    sandbox.gpuhc("setup", "--dir", str(sandbox.dir / "uneven"), on="node01")
    assert load(str(sandbox.dir / "uneven/gpuhc.toml"), "node01").expect.nvlinks is None
