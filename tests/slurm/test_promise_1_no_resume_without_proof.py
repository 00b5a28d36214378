import pytest

from tests import helpers
from tests.helpers import break_node, finish_requalify, requalify, result, set_dcgm, start_requalify


def leave_out_a_gpu(cluster):
    set_dcgm(cluster["node01"], omits=[cluster["node01"].hardware.gpus[4].uuid])


def turn_off_a_test(cluster):
    cluster.configure(dcgm={"parameters": ["diagnostic.is_allowed=false"], "ignore_errors": [48, 117]})


def time_out(cluster):
    cluster.configure(recovery={"diag_timeout": "5s"})
    helpers.hold_diags(cluster["node01"])


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        ("dcgm-skips", "the memory test has not passed on any GPU"),
        ("dcgm-garbled", "its report is cut short"),
        (turn_off_a_test, "the diagnostic test has not passed on any GPU"),
        (leave_out_a_gpu, "gpu4 dcgmi diag ran no test on this GPU"),
        (time_out, "dcgmi diag timed out"),
        (lambda cluster: (cluster["node01"].dir / "bin/dcgmi").unlink(), "dcgmi is missing"),
        (lambda cluster: (cluster["node01"].dir / "kmsg").unlink(), "cannot read"),
        (lambda cluster: (cluster["node01"].dir / "lib/libnvidia-ml.so.1").unlink(), "was not found"),
        (lambda cluster: cluster.configure(recovery={"required_tests": ["eud"]}), "the eud test has not passed"),
    ],
    ids=["skipped", "unreadable", "setting", "gpu-left-out", "timed-out", "no-dcgmi", "no-log", "no-nvml", "listed"],
)
def test_a_test_that_did_not_run_is_not_a_pass(cluster, spoil, why):
    cluster.configure(recovery={"auto": False})
    break_node(cluster)
    cluster["node01"].inject(spoil) if isinstance(spoil, str) else spoil(cluster)
    node = requalify(cluster, "node01")["node01"]
    assert node["result"] == "unknown"
    assert why in node["why"]
    assert cluster.node("node01").drained
    assert not cluster["node01"].diag_running


def test_a_skip_of_a_test_that_is_not_required_is_reported(cluster):
    set_dcgm(cluster["node01"], skips=["targeted_power"])
    ran = cluster.gpuhc("requalify", "node01")
    assert ran.returncode == 0
    assert "the targeted_power test was skipped" in ran.stdout


@pytest.mark.parametrize(("fault", "code"), [("missing", "missing"), ("overheats", "diag"), ("remap-failed", "remap")])
def test_every_expected_gpu_must_pass(cluster, fault, code):
    cluster["node01"].inject(fault, 7)
    node = requalify(cluster, "node01")["node01"]
    assert (node["result"], helpers.failures(node)) == ("failed", [(code, 7)])
    assert cluster.node("node01").reason.startswith(f"gpuhc: {code} gpu7")


@pytest.mark.parametrize("fault", ["xid79", "ecc"])
def test_the_passive_checks_must_pass_after_the_diag(cluster, fault):
    following = start_requalify(cluster)
    cluster["node01"].inject(fault, 1)
    assert helpers.failures(finish_requalify(cluster, following)) == [(fault, 1)]
    assert cluster.node("node01").drained


def test_the_same_fault_again_fails_the_test_even_if_the_health_check_reads_it_first(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster, "xid95", 2)
    following = start_requalify(cluster)
    cluster["node01"].inject("xid95", 2)
    cluster.health_check("node01")
    assert finish_requalify(cluster, following)["result"] == "failed"
    assert cluster.node("node01").reason.endswith("tried reset; failed requalification; needs reboot")


def test_a_reboot_alone_clears_nothing(make_cluster):
    cluster = make_cluster(nodes=1, conf=["ReturnToService=2"])
    cluster.configure(recovery={"auto": False})
    break_node(cluster, "off-the-bus")
    cluster.reboot("node01")
    cluster.wait(lambda: "slurmd started" in cluster.daemon_log("node01"), "slurmd")
    cluster.health_check("node01")
    assert cluster.node("node01").drained
    assert helpers.job_hook(cluster, "prolog").returncode == 1


def test_a_node_that_reboots_under_test_has_not_passed(cluster):
    following = start_requalify(cluster)
    cluster.reboot("node01")
    assert finish_requalify(cluster, following)["why"] == "the node rebooted under test"
    assert cluster.node("node01").drained


def test_killing_the_worker_in_mid_test_leaves_the_node_drained_and_the_test_is_run_again(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster)
    helpers.hold_diags(cluster["node01"])
    cluster.gpuhc("requalify", "node01", "--detach")
    helpers.wait_for_diag(cluster)
    helpers.kill(cluster, helpers.WORKER)
    cluster.wait(lambda: not cluster["node01"].diag_running, "nvvs to be stopped")
    assert cluster.node("node01").drained
    assert helpers.job_hook(cluster, "prolog").returncode == 1
    helpers.release_diags(cluster["node01"])
    assert result(cluster) == "resumed"
    assert len(cluster["node01"].calls("dcgmi diag -r 3")) == 2


def test_killing_dcgmi_is_not_a_pass(cluster):
    following = start_requalify(cluster)
    helpers.kill(cluster, helpers.DCGMI)
    assert finish_requalify(cluster, following)["result"] == "unknown"
    assert cluster.node("node01").drained


def kill_worker_at(cluster, condition, action=""):
    """From inside a Slurm call of the worker, run `action` and kill the worker. Once only."""
    once = cluster.dir / "killed"
    is_worker = f"grep -q {helpers.WORKER} /proc/$PPID/cmdline"
    strike = f"touch {once}; {action or ':'}; kill -9 $PPID; exit 1"
    helpers.spy_on_slurm(cluster, f"if [ ! -e {once} ] && {is_worker} && {condition}; then {strike}; fi")
    return once


@pytest.mark.timeout(600)
@pytest.mark.parametrize("faulty", [False, True])
def test_killing_the_worker_at_each_slurm_call_never_lets_an_unproven_node_out(cluster, faulty):
    machine, counter = cluster["node01"], cluster.dir / "count"
    cluster.configure(recovery={"auto": False, "probation": "0s", "max_incidents": 100}, dcgm={"health": False})
    if faulty:
        machine.inject("bad-memory")
    for nth in range(1, 40):
        break_node(cluster, "xid95")
        counter.write_text("")
        diags = len(machine.calls("dcgmi diag -r 3"))
        killed = kill_worker_at(
            cluster, f"echo >>{counter} && [ $(wc -l <{counter}) = {nth} ]", '/usr/bin/env "${0##*/}" "$@"'
        )
        cluster.gpuhc("requalify", "node01", "--detach")
        helpers.wait_for_worker_to_end(cluster)
        if not cluster.node("node01").drained:
            assert not faulty
            assert len(machine.calls("dcgmi diag -r 3")) > diags
        cluster.health_check("node01")
        helpers.wait_for_worker_to_end(cluster)
        assert cluster.node("node01").drained == faulty
        if not killed.exists():
            break
        killed.unlink()
    assert 10 < nth < 39


def test_a_new_fault_revokes_a_proof_that_a_dead_worker_left(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster)
    killed = kill_worker_at(cluster, '[ "$3" = State=RESUME ]')
    cluster.gpuhc("requalify", "node01", "--detach")
    cluster.wait(killed.exists, "the worker to reach RESUME")
    helpers.wait_for_worker_to_end(cluster)
    assert helpers.job_hook(cluster, "prolog").returncode == 0  # proven admits jobs
    cluster["node01"].inject("xid79", 0)
    assert helpers.job_hook(cluster, "prolog").returncode == 1
    cluster.health_check("node01")
    helpers.wait_for_worker_to_end(cluster)
    assert cluster.node("node01").drained
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu0")


def test_a_count_learned_after_a_gpu_went_missing_proves_nothing(cluster):
    cluster.configure(expect={"gpus": None}, paths={"sysfs": "/nonexistent"})
    cluster["node01"].inject("missing", 7)
    assert requalify(cluster, "node01")["node01"]["why"] == "Slurm gives it 8 GPUs and NVML shows 7"
    assert cluster.node("node01").drained


def test_a_pass_that_nobody_collected_is_not_reported_for_a_node_drained_since(cluster):
    cluster.gpuhc("requalify", "node01", "--detach")
    helpers.wait_for_worker_to_end(cluster)
    helpers.drain_as_someone_else(cluster, "swapping a GPU")
    cluster["node01"].inject("bad-memory")
    assert result(cluster) == "failed"
