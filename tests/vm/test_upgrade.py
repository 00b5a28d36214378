"""An upgrade from an earlier package while its watcher runs, and then a removal."""

import pytest

from tests.vm.node import CONFIG

pytestmark = pytest.mark.timeout(2400)

DISK = "earlier.img"
VERSION = "dpkg-query -W -f '${Version}' slurm-gpuhealth"


@pytest.fixture(scope="module")
def upgraded(shared_node):
    """The earlier package has held the node, and the upgrade has restarted its watcher."""
    node = shared_node
    node.wait_for_a_health_check()
    node.run("gpuhc drain gpu01 --reason 'upgrading gpuhc'")
    version, watcher = node.run(VERSION), node.main_pid("gpuhc-watch")
    output = node.run("dpkg --install /opt/current.deb", limit=1200)  # it compiles all of its Python
    assert "gpuhc:" not in output  # the prefix of its warnings
    assert node.run(VERSION) != version
    assert watcher != 0 and node.main_pid("gpuhc-watch") not in (0, watcher)
    return node


def test_an_upgrade_keeps_a_hold_and_the_new_release_can_end_it(upgraded):
    assert upgraded.stopped_units == []
    upgraded.wait_for_log("gpu01 watch: info: watching")
    assert "upgrading gpuhc" in upgraded.reason
    assert "resumed" in upgraded.run("gpuhc requalify gpu01 --force --repair reset")
    assert "reset failed" not in upgraded.log
    assert len(upgraded.run_gpu_job()) == 1


def test_a_removal_stops_the_watcher_and_jobs_still_run(upgraded):
    upgraded.run("dpkg --remove slurm-gpuhealth")
    assert upgraded.stopped_units == ["gpuhc-watch"]
    assert upgraded.run("find /etc/systemd/system -name gpuhc-watch.service") == ""
    upgraded.wait("! pgrep -f '/usr/lib/gpuhc/bin/[p]ython'")
    upgraded.run(f"test -e {CONFIG} -a -e /var/lib/gpuhc/gpuhc.db")
    assert len(upgraded.run_gpu_job()) == 1
    upgraded.wait_until_idle()
