"""Load tests on real Slurm: in requalification, and through gpuhc bench."""

import os
import signal

import pytest

from slurm_gpuhealth.sim import models
from slurm_gpuhealth.sim.load_probe import use_real_torch
from tests import helpers

PROFILE = "8 x NVIDIA H100 80GB HBM3, 700 W, tested for 60 s"


def bench(cluster, *args):
    return {node["node"]: node for node in helpers.report(cluster.gpuhc("bench", "--json", *args))["nodes"]}


def states(results):
    return {name: (node["status"], node["drained"]) for name, node in results.items()}


def set_speed(machine, speed):
    with machine.changing() as hardware:
        for gpu in hardware.gpus:
            gpu.speed = speed


def start_bench(cluster):
    with cluster["node01"].changing() as hardware:
        hardware.load_holds = True
    following = cluster.start("gpuhc", "bench", "node01")
    cluster.wait(lambda: cluster["node01"].hardware.loaded, "the load")
    assert cluster.node("node01").drained
    return following


def test_bench_marks_the_slow_gpu_and_the_slow_node_among_those_of_their_hardware(make_cluster):
    cluster = make_cluster(nodes=6)
    cluster["node02"].inject("slow", 3)
    set_speed(cluster["node03"], 0.85)
    with cluster["node06"].changing() as hardware:
        models.become(hardware, "a100")
    set_speed(cluster["node06"], 0.55)
    ran = cluster.gpuhc("bench", "node[01-06]")
    rows = {line.split()[0]: line for line in ran.stdout.split("(probe)")[1].split("\n\n")[0].splitlines()[1:]}
    assert ran.returncode == 2 and {name for name, row in rows.items() if "!" in row} == {"node02", "node03"}
    assert max(map(len, rows.values())) <= 80 and "8 x NVIDIA A100-SXM4-80GB" in ran.stdout
    assert not any(cluster.node(name).drained for name in cluster.names)
    kept = [len(helpers.store_of(cluster, name).speeds(PROFILE)) for name in cluster.names[:3]]
    assert kept == [1, 0, 0], "a failed run is in a baseline"
    assert [name for name in cluster.names if "bench-slow" in cluster.node(name).comment] == ["node02", "node03"]

    assert helpers.requalify(cluster, "node02")["node02"]["result"] == "resumed"  # with no load test
    assert "bench-slow" in cluster.node("node02").comment
    cluster.gpuhc("resume", "node02", "--relearn")
    assert not cluster.node("node02").comment

    # Alone, it is judged by the nodes before it. What drained it must pass before it returns.
    assert states(bench(cluster, "node03", "--drain")) == {"node03": ("failure", True)}
    assert cluster.node("node03").reason.startswith("gpuhc: slow ")
    assert helpers.requalify(cluster, "node03")["node03"]["result"] == "failed"
    set_speed(cluster["node03"], 1)
    assert helpers.requalify(cluster, "node03")["node03"]["result"] == "resumed"
    assert not cluster.node("node03").comment


def test_bench_leaves_each_node_as_it_was_unless_its_results_are_wrong(make_cluster):
    cluster = make_cluster(nodes=5)
    helpers.drain_as_someone_else(cluster, "new machine")
    cluster.gpuhc("drain", "node02", "--reason", "acceptance")
    helpers.start_job(cluster, "node03")
    cluster["node04"].inject("bad-memory", 1)
    helpers.requalify(cluster, "node05", "--no-resume")
    reasons = [cluster.node(name).reason for name in cluster.names]
    expected = [("ok", True), ("ok", True), ("unknown", False), ("failure", True), ("ok", True)]
    assert list(states(bench(cluster, "node[01-05]")).values()) == expected
    reasons[3] = "gpuhc: probe gpu1 memory did not keep a test pattern; needs reset"
    assert [cluster.node(name).reason for name in cluster.names] == reasons
    assert not cluster["node03"].calls("probe") and not helpers.store_of(cluster).incident()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_when_the_head_node_stops_so_does_the_load_and_the_node_returns(cluster, number):
    cluster.configure(load={"head_timeout": "8s" if number == signal.SIGKILL else "5m"})
    following = start_bench(cluster)
    if number == signal.SIGINT:
        assert "node is busy with gpuhc bench or fabric" in helpers.requalify(cluster, "node01")["node01"]["why"]
    os.kill(cluster.child_of(following.pid), number)
    cluster.wait(lambda: not cluster.node("node01").drained, "the node to return")
    assert not cluster.processes("node01", helpers.LOAD_PROBE)


def test_bench_reports_a_missing_gpu_and_a_fault_that_a_hook_read_first_and_keeps_neither_run(cluster):
    cluster.configure(expect={"gpus": 9})
    assert helpers.failures(bench(cluster, "node01")["node01"]) == [("missing", None)]
    assert not cluster.node("node01").drained
    cluster.configure(expect={"gpus": 8})
    following = start_bench(cluster)
    helpers.break_node(cluster, "xid119")
    assert "gpu2 GSP firmware does not answer (drained)" in following.communicate(timeout=60)[0]
    assert following.returncode == 2 and not helpers.store_of(cluster).speeds(PROFILE)


def test_a_node_that_goes_down_under_a_bench_stays_out(cluster):
    cluster.configure(recovery={"auto": False})
    following = start_bench(cluster)
    cluster.reboot("node01")
    following.kill()
    helpers.tend(cluster, lambda: "it went down under load" in cluster.node("node01").reason, "the reason")
    assert cluster.node("node01").drained


def test_requalification_judges_a_node_by_its_own_past_until_an_override_accepts_it(cluster):
    cluster.configure(load={"tests": ["probe"]})
    assert [helpers.result(cluster) for _ in range(2)] == ["resumed"] * 2
    cluster["node01"].inject("slow-nvlink")
    node = helpers.requalify(cluster, "node01")["node01"]
    assert node["result"] == "failed" and "past" in node["why"]
    assert len(helpers.store_of(cluster).speeds(PROFILE)) == 2
    assert states(bench(cluster, "node01", "--afresh")) == {"node01": ("ok", True)}
    assert len(helpers.store_of(cluster).speeds(PROFILE)) == 1
    cluster.gpuhc("resume", "node01", "--relearn")
    assert not helpers.store_of(cluster).speeds(PROFILE)


def test_a_site_without_dcgm_requalifies_with_the_real_probe_and_not_without_it(make_cluster):
    cluster = make_cluster(nodes=1, minors=(0, 1))
    with cluster["node01"].changing() as hardware:
        for gpu in hardware.gpus:
            gpu.name = "NVIDIA CPU"  # which has no datasheet
    use_real_torch(cluster["node01"])
    cluster.configure(paths={"dcgmi": "/nonexistent"}, dcgm={"health": False}, recovery={"diag_level": 0})
    assert "load.tests must include the probe" in helpers.requalify(cluster, "node01")["node01"]["why"]
    cluster.configure(load={"tests": ["probe"], "duration": "1s"}, speed={"warn": "99%", "fail": "99%"})
    assert helpers.result(cluster) == "resumed"
    assert not cluster["node01"].calls("dcgmi") and helpers.events(cluster, "test")[0] == "probe"
