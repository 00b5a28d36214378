"""The unattended loop on a booted node: a reset, then a reboot. Each fixture takes the one node a step further."""

import pytest

from tests.vm.node import GPU_SETTINGS_AT_BOOT, LOG, TEXTFILE

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def drained(shared_node):
    """The kernel has logged an Xid 119. No health check runs, so only the watcher can act on it."""
    node = shared_node
    node.wait_for_a_health_check()
    node.wait(f"grep 'gpu01 watch: info: watching' {LOG}", limit=120)
    node.stop_health_checks()
    node.run(f"rm {TEXTFILE}")
    node.inject("xid119", gpu=1)
    node.wait_for_log(" watch: .*xid119")
    return node


def test_the_watcher_drains_the_node_under_slurms_name_for_it(drained):
    assert drained.run("uname -n") != "gpu01"
    assert "SLURMD_NODENAME" not in drained.run("systemctl show -p Environment gpuhc-watch")
    drained.wait_for_log(" gpu01 watch: .*: drain: ")
    drained.wait("sinfo -h -n gpu01 -o %T | grep -x drained")
    assert "xid119" in drained.reason


def test_what_the_watcher_starts_can_write_outside_its_sandbox(drained):
    watcher = drained.main_pid("gpuhc-watch")
    assert "Read-only" in drained.attempt(f"nsenter -m -t {watcher} touch /var/lib/site/test").output
    assert drained.wait("grep . /var/lib/site/notifications") == "drain gpu01"
    drained.wait(f"grep '^gpuhc_' {TEXTFILE}")


def test_the_drain_is_a_warning_in_the_journal(drained):
    drained.wait("journalctl -t gpuhc -p warning -o cat | grep 'drain: .*xid119'")


@pytest.fixture(scope="module")
def reset(drained):
    """The health check has started the worker, and that has finished."""
    node = drained
    assert node.units_holding_gpus >= {"slurmd", "nvidia-persistenced", "site-monitor"}
    assert node.has_nvidia_drm
    assert node.gpu_settings == GPU_SETTINGS_AT_BOOT
    node.start_health_checks()
    node.wait_for_result()
    return node


def test_after_xid_119_the_gpus_are_reset_and_tested_and_the_node_resumes(reset):
    assert reset.wait_for_result() == "resumed"
    steps = [call for call in reset.calls("") if call.startswith(("nvidia-smi --gpu-reset", "dcgmi diag"))]
    assert len(steps) == 2 and steps[0] == "nvidia-smi --gpu-reset" and " -r 3 " in steps[1]
    assert "reset failed" not in reset.log
    assert reset.boots == 1
    reset.wait_until_idle()


def test_all_that_the_reset_stopped_or_lost_is_back(reset):
    assert reset.stopped_units == []
    assert reset.has_nvidia_drm
    assert reset.gpu_settings == GPU_SETTINGS_AT_BOOT


def test_a_load_test_has_the_whole_node_though_slurmd_is_confined(reset):
    slurmd = reset.main_pid("slurmd")
    assert reset.run(f"grep Cpus_allowed_list /proc/{slurmd}/status | cut -f2") in ("0", "1")
    assert reset.run("cat /sys/fs/cgroup/system.slice/slurmd.service/memory.max") == str(250 << 20)
    given = dict(line.split("=", 1) for line in reset.run("cat /var/lib/site/load-test").splitlines())
    assert "slurmd.service" not in given["cgroup"] and "slurmstepd" not in given["cgroup"]
    assert given["cpus"] == "2"
    assert "memory_limit" not in given


def test_after_xid_79_the_node_reboots_and_resumes_and_runs_a_job(reset):
    node = reset
    node.wait_until_idle()
    node.inject("off-the-bus", gpu=0)
    assert node.wait_for_result(2) == "resumed"
    assert "xid79" in node.log
    assert node.boots == 2
    assert len(node.calls("dcgmi diag")) == 2
    assert node.stopped_units == []
    assert len(node.run_gpu_job()) == 1
