"""Promise 1: a node returns only after the test that can see its fault, or a person's word where no test can."""

import shutil

import pytest

from tests import helpers
from tests.helpers import requalify, result, steps, tend_until_quiet


def mend(cluster, gpu, **values):
    with cluster["node01"].changing() as hardware:
        vars(hardware.gpus[gpu]).update(values)


def replace_gpu(cluster, gpu, **values):
    with cluster["node01"].changing() as hardware:
        vars(hardware.gpus[gpu]).update(uuid=hardware.gpus[gpu].uuid[:-4] + "beef", **values)
        hardware.dcgm.ids, hardware.dcgm.xids = [each.uuid for each in hardware.gpus], []


@pytest.mark.core
def test_a_gpu_that_fails_only_level_4_stays_out_until_it_passes_level_4(cluster):
    cluster.configure(recovery={"auto": True})
    cluster["node01"].inject("memtest-errors", 3)
    assert result(cluster, "--level", "4") == "failed"
    tend_until_quiet(cluster)
    assert steps(cluster["node01"]) == ["-r 4", "reset", "-r 4"]
    assert cluster.node("node01").reason.startswith("gpuhc: held: no repair is left")

    mend(cluster, 3, memtest_errors=False)
    helpers.set_dcgm(cluster["node01"], skips=["memtest"])
    skipped = requalify(cluster, "node01", "--force")["node01"]
    assert (skipped["result"], skipped["why"]) == ("unknown", "the memtest test has not passed on any GPU")
    helpers.set_dcgm(cluster["node01"], skips=[])
    assert result(cluster) == "resumed"


@pytest.mark.parametrize("mishap", ["xid", "crash", "diskless crash"])
def test_an_xid_or_a_crash_under_level_4_is_cleared_only_by_level_4(cluster, mishap):
    cluster.configure(recovery={"auto": False})
    cluster.diskless = mishap == "diskless crash"
    helpers.hold_diags(cluster["node01"])
    cluster.gpuhc("requalify", "node01", "--level", "4", "--detach")
    helpers.wait_for_diag(cluster)
    if mishap == "xid":
        cluster["node01"].inject("xid95", 2)
    else:
        cluster.reboot("node01")
        helpers.wait_responding(cluster)
    helpers.release_diags(cluster["node01"])
    tend_until_quiet(cluster)
    assert result(cluster) == "resumed"
    assert steps(cluster["node01"])[-1] == "-r 4"


def test_a_dead_port_and_no_resume_outlive_a_lost_store(cluster):
    cluster.configure(recovery={"auto": False})
    cluster["node01"].inject("ib")
    cluster.health_check("node01")
    helpers.break_node(cluster, "ib-down")
    helpers.break_node(cluster, "xid95")
    assert result(cluster, "--no-resume") == "failed"
    shutil.rmtree(cluster["node01"].dir / "state")
    cluster.configure(recovery={"auto": True, "repairs": [], "retry_after": "10ms"})
    tend_until_quiet(cluster)
    assert "-r 3" not in steps(cluster["node01"])
    with cluster["node01"].changing() as hardware:
        hardware.ports[2].up = True
    helpers.tend(cluster, lambda: "passed" in cluster.node("node01").reason, "the node to pass")
    assert cluster.node("node01").drained


def test_a_node_without_gpus_comes_back_from_maintenance(make_cluster):
    cluster = make_cluster(nodes=1, minors=())
    cluster.gpuhc("drain", "node01", "--reason", "kernel upgrade")
    assert result(cluster, "--force") == "resumed"


def test_a_lost_store_keeps_the_test_that_a_second_fault_owes(cluster):
    cluster.configure(recovery={"auto": False})
    cluster.diskless = True
    cluster["node01"].inject("overheats", 1)
    assert result(cluster, "--level", "4") == "failed"
    helpers.break_node(cluster, "off-the-bus")
    assert cluster.node("node01").reason.endswith("needs reboot (owes: targeted_power at -r 4)")
    mend(cluster, 1, hot=False)
    cluster.reboot("node01")
    helpers.wait_responding(cluster)
    assert result(cluster) == "resumed"
    assert steps(cluster["node01"])[-1] == "-r 4"


def test_a_lower_level_runs_what_is_owed_and_says_so_unless_it_is_forced(cluster):
    cluster.configure(recovery={"auto": False})
    cluster["node01"].inject("bad-memory", 2)
    assert result(cluster) == "failed"
    ran = cluster.gpuhc("requalify", "node01", "--level", "1")
    assert ran.returncode == 2
    assert "-r 3 ran in place of -r 1" in ran.stdout
    assert steps(cluster["node01"]) == ["-r 3", "-r 3"]

    assert result(cluster, "--level", "1", "--force") == "resumed"
    assert any("although the fault requires -r 3" in event for event in helpers.events(cluster))


def test_mig_does_not_stand_in_for_a_diag_test_that_failed(cluster):
    cluster.configure(recovery={"auto": False})
    cluster["node01"].inject("memtest-errors", 3)
    assert result(cluster, "--level", "4") == "failed"
    cluster["node01"].inject("mig", 0)
    outcome = requalify(cluster, "node01", "--force", "--level", "4")["node01"]
    assert outcome["result"] == "unknown"
    assert "-r 4" in outcome["why"]


def test_a_replacement_that_fails_level_4_is_not_resumed_on_level_3(cluster):
    cluster.configure(recovery={"auto": True})
    cluster.health_check("node01")
    helpers.break_node(cluster, "remap-failed")
    replace_gpu(cluster, 2, remap_failed=False, memtest_errors=True)
    assert result(cluster) == "failed"
    tend_until_quiet(cluster)
    assert set(steps(cluster["node01"])) == {"-r 4", "reset"}
    assert cluster.node("node01").drained


def test_a_host_memory_error_is_held_with_recovery_off_and_outlives_a_new_gpu(cluster):
    cluster.configure(recovery={"auto": False})
    cluster.health_check("node01")
    helpers.break_node(cluster, "remap-failed")
    helpers.break_node(cluster, "host-memory")
    assert "held: no test covers the host's memory" in cluster.node("node01").reason
    replace_gpu(cluster, 2, remap_failed=False)
    outcome = requalify(cluster, "node01")["node01"]
    assert (outcome["result"], outcome["why"]) == ("held", "no test covers the host's memory")
    assert result(cluster, "--force") == "resumed"


def test_force_does_not_end_a_hold_that_the_fault_had_yet_to_be_given(cluster):
    cluster.configure(recovery={"auto": False})
    cluster["node01"].inject("host-memory")
    assert result(cluster, "--force") == "held"
    assert result(cluster, "--force") == "resumed"


def test_a_host_memory_error_during_a_repair_holds_the_node(cluster):
    began, go = cluster.dir / "began", cluster.dir / "go"
    before = helpers.write_script(cluster.dir / "before", f": >{began}; until [ -e {go} ]; do sleep 0.1; done")
    cluster.configure(recovery={"auto": True, "before_repair": [before]})
    helpers.break_node(cluster, "xid95")
    cluster.wait(began.exists, "before_repair")
    helpers.break_node(cluster, "host-memory")
    go.touch()
    tend_until_quiet(cluster)
    assert cluster.node("node01").reason.startswith("gpuhc: held: no test covers the host's memory")


@pytest.mark.parametrize("gpus", [0, 8])
def test_a_node_drained_by_a_site_check_returns_when_that_check_passes(make_cluster, gpus):
    cluster = make_cluster(nodes=1, minors=tuple(range(gpus)))
    broken = cluster.dir / "broken"
    check = helpers.write_script(cluster.dir / "scratch", f"[ ! -e {broken} ] || {{ echo is gone; exit 2; }}")
    cluster.configure(
        recovery={"auto": True}, expect={"gpus": gpus or None}, checks=[{"name": "scratch", "command": [check]}]
    )
    broken.touch()
    tend_until_quiet(cluster)
    assert cluster.node("node01").reason.startswith("gpuhc: scratch is gone")
    broken.unlink()
    sweep_due = helpers.store_of(cluster).memo("sweep")
    helpers.tend(cluster, lambda: not cluster.node("node01").drained, "the node to return")
    helpers.wait_for_worker_to_end(cluster)
    assert steps(cluster["node01"]) == []
    assert helpers.store_of(cluster).memo("sweep") == sweep_due


def test_a_site_check_that_fails_during_maintenance_does_not_spare_the_gpus_their_test(cluster):
    broken = cluster.dir / "broken"
    check = helpers.write_script(cluster.dir / "scratch", f"[ ! -e {broken} ] || exit 2")
    cluster.configure(recovery={"auto": False}, checks=[{"name": "scratch", "command": [check]}])
    broken.touch()
    cluster.health_check("node01")
    cluster.gpuhc("drain", "node01", "--reason", "new driver")
    broken.unlink()
    assert result(cluster, "--force") == "resumed"
    assert steps(cluster["node01"]) == ["-r 3"]


def test_a_network_card_timeout_stops_at_the_fleet_limit(cluster):
    cluster.configure(fleet={"max_drains": 0})
    cluster["node01"].log(
        "mlx5_core 0000:19:00.0: wait_func:1132:(pid 123): ACCESS_REG(0x805) timeout."
        " Will cause a leak of a command resource"
    )
    cluster.health_check("node01")
    assert not cluster.node("node01").drained
    assert "over the fleet limit" in helpers.events(cluster, "warning")[0]
