import json
import os
import pty
import select
import signal

import pytest

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.sim import cgroups
from tests import helpers
from tests.helpers import break_node, events, hold_diags, release_diags, requalify, result, srun, wait_for_diag

needs_cgroups = pytest.mark.skipif(not cgroups.available(), reason="needs root and cgroup v1")


@pytest.mark.parametrize("confined", [False, pytest.param(True, marks=needs_cgroups)], ids=["plain", "cgroups"])
@pytest.mark.core
def test_of_eight_drained_nodes_the_six_that_pass_resume(make_cluster, confined):
    cluster = make_cluster(nodes=8, confined=confined)
    cluster.configure(recovery={"auto": False})
    for name in cluster.names:
        break_node(cluster, node=name)
        hold_diags(cluster[name])
    cluster["node03"].inject("bad-memory", 5)
    cluster["node07"].inject("dcgm-no-plugins")
    following = cluster.start("gpuhc", "requalify", "node[01-08]")
    # No diag ends until all are running, so the whole takes as long as one.
    able = [name for name in cluster.names if name != "node07"]
    cluster.wait(lambda: all(cluster[name].diag_running for name in able), "seven diags at once")
    for name in able:
        release_diags(cluster[name])
    out, _ = following.communicate(timeout=120)

    assert following.returncode == 2
    assert "node05: dcgmi diag -r 3\n" in out
    assert "\x1b" not in out
    table = {line.split()[0]: line for line in out.rpartition("\n\n")[2].splitlines()}
    assert "resumed" in table["node[01-02,04-06,08]"]
    assert "failed" in table["node03"]
    assert "gpu5 wrong results" in table["node03"]
    assert f"replace gpu5 (serial {cluster['node03'].hardware.gpus[5].serial})" in table["node03"]
    assert "unknown" in table["node07"]
    assert "Cannot load plugins" in table["node07"]
    assert all(len(cluster[name].calls("dcgmi diag -r 3")) == 1 for name in cluster.names)

    for name in cluster.names:
        cluster.health_check(name)
    assert [name for name in cluster.names if cluster.node(name).drained] == ["node03", "node07"]
    assert cluster.node("node03").reason.startswith("gpuhc: diag gpu5 wrong results")
    assert "unproven: Cannot load plugins" in cluster.node("node07").reason
    assert cluster.run("srun", "-N6", "--gres=gpu:8", "true").returncode == 0


@needs_cgroups
def test_under_device_cgroups_the_transport_itself_sees_no_gpu(make_cluster):
    """This is why the Prolog starts the worker, and what the test above would miss if it were not so."""
    cluster = make_cluster(nodes=1, confined=True)
    inside = cluster.run("srun", "-Z", "-w", "node01", "gpuhc", "check", "--json")
    assert [f["summary"] for f in json.loads(inside.stdout)["findings"]] == ["GPUs cannot be counted from inside a job"]
    assert srun(cluster, str(cluster.dir / "etc/prolog")).returncode == 0  # as with PrologFlags=RunInJob
    assert not cluster.node("node01").drained
    srun(cluster, "inject", "node01", "double-bit-error", "0")
    assert cluster.node("node01").reason.startswith("gpuhc: xid48 gpu0")


@pytest.mark.core
def test_a_healthy_node_is_drained_tested_and_resumed(cluster):
    following = helpers.start_requalify(cluster, "--level", "4")
    assert cluster.node("node01").reason == "gpuhc: testing; needs retest"
    assert helpers.report(cluster.gpuhc("status", "--json"))["nodes"][0]["state"] == "testing"
    assert helpers.finish_requalify(cluster, following)["result"] == "resumed"
    assert following.returncode == 0
    assert not cluster.node("node01").drained
    assert cluster["node01"].calls("dcgmi diag -r 4")
    assert not cluster["node01"].calls("nvidia-smi")


@pytest.mark.parametrize("version", ["3.1.8", "3.3.9", "4.2.3"])
def test_older_dcgm_versions(make_cluster, version):
    cluster = make_cluster(nodes=2)
    for name in cluster.names:
        helpers.set_dcgm(cluster[name], version=version)
    cluster["node02"].inject("bad-memory", 6)
    results = requalify(cluster, "node[01-02]")
    assert results["node01"]["result"] == "resumed"
    assert helpers.failures(results["node02"]) == [("diag", 6)]


def test_ctrl_c_stops_the_following_and_running_it_again_reattaches(make_cluster):
    cluster = make_cluster(nodes=2)
    hold_diags(cluster["node01"])
    following = cluster.start("gpuhc", "requalify", "node[01-02]")
    assert any("node02: resumed" in line for line in following.stdout)
    wait_for_diag(cluster)
    os.kill(cluster.child_of(following.pid), signal.SIGINT)
    assert "run the same command to follow it" in following.stdout.read()
    assert following.wait() == 3
    assert cluster["node01"].diag_running
    assert cluster.node("node01").drained

    again = cluster.start("gpuhc", "requalify", "node[01-02]")
    assert any("node01: re-attached" in line for line in again.stdout)
    release_diags(cluster["node01"])
    assert "node[01-02]  resumed" in again.stdout.read()
    assert again.wait() == 0
    assert [len(cluster[name].calls("dcgmi diag")) for name in cluster.names] == [1, 1]
    assert result(cluster) == "resumed"
    assert len(cluster["node01"].calls("dcgmi diag")) == 2


def test_detach_starts_the_work_and_returns(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster, "xid95")
    hold_diags(cluster["node01"])
    assert cluster.gpuhc("requalify", "node01", "--detach").returncode == 0
    wait_for_diag(cluster)
    release_diags(cluster["node01"])
    helpers.wait_for_worker_to_end(cluster)
    assert not cluster.node("node01").drained
    break_node(cluster, "remap-failed")
    assert result(cluster) == "held"  # and not the pass that nobody had collected


def test_a_terminal_gets_a_live_display(cluster):
    hold_diags(cluster["node01"])
    leader, follower = pty.openpty()
    env = cluster.env | {"TERM": "xterm", "COLUMNS": "100"}
    following = cluster.start("gpuhc", "requalify", "node01", env=env, stdout=follower)
    screen = bytearray()

    def shows(text):
        while select.select([leader], [], [], 0)[0]:
            screen.extend(os.read(leader, 4096))
        return text in screen

    cluster.wait(lambda: shows(b"0:01  dcgmi diag -r 3"), "a running clock")
    release_diags(cluster["node01"])
    cluster.wait(lambda: shows(b"WHAT TO DO"), "the table")
    assert following.wait() == 0
    assert b"\x1b[2K" in screen  # rows are redrawn in place
    os.close(leader)
    os.close(follower)


def test_an_unreachable_node_does_not_hold_up_the_others(make_cluster):
    cluster = make_cluster(nodes=2, conf=["MessageTimeout=4"])
    cluster.configure(recovery={"auto": False})
    for name in cluster.names:
        break_node(cluster, node=name)
    cluster.signal_daemon("node01", signal.SIGSTOP)
    helpers.spy_on_slurm(
        cluster, f'case "$*" in *list=node01*) until [ -e {cluster.dir}/go ]; do sleep 0.1; done; esac'
    )
    following = cluster.start("gpuhc", "requalify", "--json", "node[01-02]")
    cluster.wait(lambda: not cluster.node("node02").drained, "node02 to resume while node01 is still being tried")
    (cluster.dir / "go").touch()
    nodes = json.loads(following.communicate(timeout=120)[0])["nodes"]
    assert [node["result"] for node in nodes] == ["unreachable", "resumed"]
    assert following.returncode == 3
    assert cluster.node("node01").drained


def test_bad_requests_get_one_line_and_change_nothing(make_cluster):
    cluster = make_cluster(nodes=2)
    for argv, expected in [
        (["gpuhc", "requalify", "node[01-04]"], "no Slurm partition contains node[03-04]"),
        (["gpuhc", "requalify", "node[02-01]"], "the range 02-01 runs backwards"),
        (["gpuhc", "requalify", "node[01-02"], "brackets do not match"),
        (["gpuhc", "requalify", "node[1-99999999999]"], "more than 100,000 nodes"),
        (["gpuhc", "requalify", "node01;reboot"], "it contains ';'"),
        (["gpuhc", "requalify", ""], "names no node"),
        (["gpuhc", "requalify"], "say which nodes"),
        (["gpuhc", "requalify", "--partition", "cpu"], "no partition 'cpu'"),
        (["gpuhc", "requalify", "node01", "--level", "5"], "--level"),
        (["gpuhc", "drain", "node01", "nodeX", "--reason", "fan"], "no Slurm partition contains nodeX"),
        (["gpuhc", "drain", "node01", "--reason", " "], "--reason is empty"),
        ([*helpers.AS_NOBODY, "gpuhc", "requalify", "node01"], "nobody may not do this"),
        ([*helpers.AS_NOBODY, "gpuhc", "drain", "node01", "--reason", "fan"], "nobody may not do this"),
        ([*helpers.AS_NOBODY, "gpuhc", "resume", "node01"], "nobody may not do this"),
    ]:
        ran = cluster.run(*argv)
        assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (3, "", 1), argv
        assert expected in ran.stderr
    assert not any(cluster.node(name).drained or (cluster[name].dir / "state").exists() for name in cluster.names)


def test_partition_and_drained_select_nodes(make_cluster):
    cluster = make_cluster(nodes=4, conf=["PartitionName=spare Nodes=node[03-04]"])
    cluster.configure(recovery={"auto": False})
    assert cluster.gpuhc("requalify", "--drained").returncode == 0
    break_node(cluster, node="node01")
    break_node(cluster, node="node03")
    helpers.drain_as_someone_else(cluster, "fan", "node02")
    assert list(requalify(cluster, "--drained", "--partition", "spare")) == ["node03"]
    assert list(requalify(cluster, "--drained")) == ["node01"]
    assert list(requalify(cluster, "--partition", "spare")) == ["node03", "node04"]


def test_no_resume_leaves_a_node_that_passed_for_a_person(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster)
    assert result(cluster, "--no-resume") == "passed"
    cluster.health_check("node01")
    assert cluster.node("node01").reason.endswith("; tried reset; passed -r 3; needs gpuhc resume")
    helpers.resume_with_scontrol(cluster)
    cluster.health_check("node01")
    assert srun(cluster).returncode == 0
    assert not cluster.node("node01").drained


@pytest.mark.core
def test_a_reboot_that_is_allowed_is_done_and_then_tested(make_cluster):
    cluster = make_cluster(nodes=1, health_check_interval=300)
    cluster.configure(recovery={"auto": False})
    cluster.configure(recovery={"repairs": ["reset", "reboot"]})
    break_node(cluster, "off-the-bus")
    assert result(cluster) == "resumed"
    steps = [call for call in cluster["node01"].calls() if call == "reboot" or "-r 3" in call]
    assert [step.split(" -j")[0] for step in steps] == ["reboot", "dcgmi diag -r 3"]
    assert not cluster.node("node01").drained


def test_a_repair_that_is_not_allowed_is_skipped_and_the_tests_decide(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster, "off-the-bus", 3)
    ran = cluster.gpuhc("requalify", "node01", "--repair", "reboot")
    assert ran.returncode == 2
    assert "recovery.repairs does not allow it" in ran.stdout
    assert "reboot it, then gpuhc requalify" in ran.stdout
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu3 fell off the bus; failed")
    assert not cluster["node01"].calls("reboot")
    cluster.reboot("node01")
    cluster.wait(lambda: "slurmd started" in cluster.daemon_log("node01"), "slurmd")
    assert result(cluster) == "resumed"


def test_a_reset_that_fails_is_reported(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster)
    cluster["node01"].inject("reset-blocked")
    node = requalify(cluster, "node01")["node01"]
    assert node["result"] == "failed"
    assert any("In use by another client" in finding["summary"] for finding in node["findings"])
    assert "needs reset" in cluster.node("node01").reason


def test_the_worker_waits_out_the_boot_grace_before_it_fails_a_node_for_a_missing_gpu(make_cluster):
    grace = Config("node01").boot_grace
    cluster = make_cluster(nodes=2, uptime=int(grace) - 45)
    for name in cluster.names:
        cluster[name].inject("missing", 7)
    following = cluster.start("gpuhc", "requalify", "--json", "node[01-02]")

    def is_waiting(name):
        run = (cluster[name].dir / "state/worker.lock").exists() and helpers.store_of(cluster, name).active_run()
        return run and run.detail.startswith("waiting for the node to settle")

    cluster.wait(lambda: all(map(is_waiting, cluster.names)), "both workers to wait")
    with cluster["node01"].changing() as hardware:
        hardware.gpus[7].present = True
    cluster.wait(lambda: events(cluster, "result", "node02"), "node02 to fail", 120)
    assert cluster["node02"].uptime >= grace
    late, lost = json.loads(following.communicate(timeout=120)[0])["nodes"]
    assert (late["result"], late["why"]) == ("resumed", "")
    assert (lost["result"], helpers.failures(lost)) == ("failed", [("missing", 7)])


def test_a_reset_cures_a_hung_driver(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster, "gsp-timeout")
    assert result(cluster) == "resumed"


def test_a_prolog_that_is_not_wired_in_is_named_and_the_health_check_takes_over(make_cluster):
    cluster = make_cluster(nodes=1)
    (cluster.dir / "etc/prolog").write_text("#!/bin/sh\n")
    node = requalify(cluster, "node01")["node01"]
    assert node["result"] == "unknown"
    assert "Prolog did not start the worker" in node["why"]
    cluster.health_check("node01")
    helpers.wait_for_worker_to_end(cluster)
    assert events(cluster, "result") == ["resumed"]


def test_a_node_without_gpus_is_not_drained_for_a_test_that_it_cannot_take(cluster):
    cluster.configure(expect={"gpus": 0})
    assert requalify(cluster, "node01")["node01"]["why"] == "it has no GPU to test"
    assert not cluster.node("node01").drained


def test_a_node_that_is_powered_down_is_said_to_be(make_cluster):
    saving = ["SuspendProgram=/bin/true", "ResumeProgram=/bin/true", "SuspendTime=9000"]
    cluster = make_cluster(nodes=1, conf=saving)
    cluster.scontrol("update", "NodeName=node01", "State=POWER_DOWN")
    cluster.wait(lambda: cluster.node("node01").powered_down, "the node to be powered down")
    node = requalify(cluster, "node01")["node01"]
    assert (node["result"], node["why"]) == ("unreachable", "it is powered down")
