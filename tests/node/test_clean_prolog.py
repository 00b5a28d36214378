"""A Prolog whose reading is clean ends early, without the incident manager, unless it has something to store."""

import shlex
import sys

import pytest

from tests.helpers import events, job_hook, look_once, replace_python

MANAGER = "slurm_gpuhealth.node.incident.manager"


@pytest.fixture
def ends_early(sandbox):
    """Return a function that runs a Prolog, which must admit its job, and says whether it ended early."""
    sandbox.configure(paths={"slurm_bin": "/nonexistent"})
    look_once(sandbox)
    imports = sandbox.dir / "imports"
    replace_python(sandbox, f'exec {shlex.quote(sys.executable)} -X importtime "$@" 2>{imports}')

    def ends_early():
        ran = job_hook(sandbox, "prolog")
        assert (ran.returncode, ran.stderr) == (0, "")
        return MANAGER not in imports.read_text()

    return ends_early


def test_a_healthy_prolog_ends_early_and_still_notes_its_job(sandbox, ends_early):
    before = events(sandbox)
    assert ends_early()
    assert (sandbox["node01"].dir / "state/started/7").exists()
    assert events(sandbox) == before


def test_the_end_of_a_warning_is_stored_so_that_its_return_is_a_new_event(sandbox, ends_early):
    fault = sandbox.dir / "fault"
    sandbox.configure(checks=[{"name": "fan", "command": ["test", "!", "-e", str(fault)], "hooks": ["prolog"]}])
    fault.touch()
    assert not ends_early()
    fault.unlink()
    assert not ends_early()
    assert ends_early()
    fault.touch()
    assert not ends_early()
    assert [event.split()[0] for event in events(sandbox, "warning")] == ["fan", "fan"]


def test_a_dry_run_does_not_end_early(sandbox, ends_early):
    sandbox.configure(dry_run=True)
    assert not ends_early()


def test_a_node_that_is_flagged_for_attention_does_not_end_early(sandbox, ends_early):
    (sandbox["node01"].dir / "state/attention").touch()
    assert not ends_early()
