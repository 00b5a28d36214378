"""A hook that ignored its deadline would wait for ever in these tests, since the hangs never end."""

import signal

import pytest

from tests import helpers
from tests.helpers import break_node, cancel, job_hook, spy_on_slurm, srun, start_job

SHORT = {"deadline": "9s"}


def shorten_deadlines(cluster):
    cluster.configure(prolog=SHORT, epilog=SHORT, healthcheck=SHORT)


@pytest.mark.parametrize("suspended", [False, True], ids=["running", "suspended"])
def test_the_reset_and_the_tests_wait_for_the_last_job(cluster, suspended):
    job = start_job(cluster, gpus=0)
    if suspended:
        cluster.scontrol("suspend", job)
    break_node(cluster)
    following = cluster.start("gpuhc", "requalify", "node01")
    assert any(f"waiting for jobs to end: {job}" in line for line in following.stdout)
    assert cluster.node("node01").drained
    assert cluster["node01"].calls() == []
    cancel(cluster, job)
    assert following.wait(120) == 0
    assert cluster["node01"].calls("nvidia-smi --gpu-reset")


def test_they_also_wait_for_a_completing_job(cluster):
    go = cluster.dir / "go"
    (cluster.dir / "etc/epilog").write_text(f"#!/bin/sh\nuntil [ -e {go} ]; do sleep 0.1; done\n")
    cluster.run("srun", "true")
    following = cluster.start("gpuhc", "requalify", "node01")
    assert any("waiting for jobs to end" in line for line in following.stdout)
    assert "COMPLETING" in cluster.node("node01").flags
    assert cluster["node01"].calls() == []
    go.touch()
    assert following.wait(120) == 0


def test_no_job_starts_on_a_node_under_test_even_if_someone_resumes_it(cluster):
    following = helpers.start_requalify(cluster)
    helpers.resume_with_scontrol(cluster)
    assert srun(cluster).returncode != 0
    assert cluster.node("node01").drained
    assert helpers.finish_requalify(cluster, following)["result"] == "resumed"


def test_a_hook_at_level_2_tests_that_jobs_gpus_alone(cluster):
    cluster.configure(prolog={"diag_level": 2}, epilog={"diag_level": 2})
    first = start_job(cluster, gpus=2)
    srun(cluster, gpus=3)
    assert [call.split()[3:7:3] for call in cluster["node01"].calls("dcgmi diag")] == [["2", "0,1"], ["2", "2,3,4"]]
    cancel(cluster, first)
    before = len(cluster["node01"].calls("dcgmi diag"))
    srun(cluster, "false")  # with no other job left, and since it fails, its Epilog tests too
    assert [call.split()[3:7:3] for call in cluster["node01"].calls("dcgmi diag")[before:]] == [["2", "0"]] * 2


def test_a_healthy_node_makes_no_slurm_call_but_one_a_boot(cluster):
    calls = spy_on_slurm(cluster)
    assert srun(cluster).returncode == srun(cluster, gpus=0).returncode == 0
    assert calls() == []
    cluster.health_check("node01")
    cluster.health_check("node01")
    assert len(calls()) == 3 and "Extra=" in calls()[2]  # the first of all also reads and writes the node's mode
    cluster["node01"].boot()
    cluster.health_check("node01")
    cluster.health_check("node01")
    assert len(calls()) == 4


def test_on_a_healthy_node_a_job_without_gpus_starts_no_python(cluster):
    cluster.configure(recovery={"auto": False})
    break_node(cluster)
    assert helpers.result(cluster) == "resumed"
    helpers.replace_python(cluster, f'echo "$4" >>{cluster.dir}/started')
    assert srun(cluster, gpus=0).returncode == 0
    assert not (cluster.dir / "started").exists()
    srun(cluster, gpus=1)
    assert (cluster.dir / "started").read_text() == "prolog\nepilog\n"


def test_with_nvml_hung_the_first_job_runs_and_the_second_miss_drains(cluster):
    cluster.health_check("node01")
    shorten_deadlines(cluster)
    cluster["node01"].inject("nvml-hang", 3)
    start_job(cluster)
    assert helpers.events(cluster, "unknown") == ["nvml NVML did not answer in time"]
    cluster.wait(lambda: cluster.node("node01").drained, "the drain, with no further hook")
    assert cluster.node("node01").reason == "gpuhc: hang NVML hung twice in a row (circumstantial); needs reboot"


def test_stuck_probes_do_not_pile_up(cluster):
    shorten_deadlines(cluster)
    cluster["node01"].inject("nvml-stuck", 3)
    for _ in range(4):
        assert cluster.health_check("node01").returncode == 0
    helpers.tend(cluster, lambda: cluster.node("node01").drained, "the drain")
    cluster.wait(lambda: not cluster.processes("node01", helpers.NVML_WAIT), "the patient check to end")
    assert len(cluster.processes("node01", helpers.NVML_PROBE)) == 1


def test_with_dcgm_hung_the_hooks_end_and_start_no_second_diag(cluster):
    shorten_deadlines(cluster)
    cluster["node01"].inject("dcgm-hang")
    assert srun(cluster).returncode == 0
    assert cluster.health_check("node01").returncode == 0
    assert cluster["node01"].calls() == ["dcgmi -v"]
    assert not cluster.node("node01").drained
    log = (cluster["node01"].dir / "state/gpuhc.log").read_text()
    assert "unknown: diag dcgmi diag -r 1 did not end before the hook's deadline" in log
    assert "unknown: diag another diag is running" in log


def test_a_diag_that_outlasts_its_hook_still_drains_the_node(cluster):
    shorten_deadlines(cluster)
    helpers.hold_diags(cluster["node01"], from_level=1)
    srun(cluster)
    helpers.wait_for_diag(cluster)
    cluster["node01"].inject("remap-pending", 0)
    helpers.release_diags(cluster["node01"])
    cluster.wait(lambda: cluster.node("node01").drained, "the drain")
    assert cluster.node("node01").reason.startswith("gpuhc: diag gpu0")


def test_a_prologs_level_2_diag_does_not_run_on_into_the_job(cluster):
    cluster.configure(prolog={"diag_level": 2, **SHORT})
    helpers.hold_diags(cluster["node01"])
    start_job(cluster)
    assert cluster["node01"].calls("dcgmi diag -r 2")
    cluster.wait(lambda: not cluster["node01"].diag_running, "nvvs to be stopped")


def test_with_slurmctld_hung_the_hooks_end_and_the_job_is_still_refused(make_cluster):
    cluster = make_cluster(nodes=1, conf=["MessageTimeout=100"])  # longer than the test waits for a hook
    shorten_deadlines(cluster)
    cluster["node01"].inject("xid79")
    cluster.signal_daemon("slurmctld", signal.SIGSTOP)
    env = {"SLURMD_NODENAME": "node01", "SLURM_JOB_ID": "5", "SLURM_JOB_GPUS": "0"}
    for hook, status in (("prolog", 1), ("epilog", 0), ("healthcheck", 0)):
        assert cluster.run(str(cluster.dir / "etc" / hook), env=env, timeout=40).returncode == status
    cluster.signal_daemon("slurmctld", signal.SIGCONT)
    assert job_hook(cluster, "prolog").returncode == 1
    assert cluster.node("node01").drained


def test_hooks_that_overlap_in_one_stall_count_one_miss(cluster):
    shorten_deadlines(cluster)
    cluster["node01"].inject("nvml-hang", 3)
    env = {"SLURMD_NODENAME": "node01", "SLURM_JOB_GPUS": "0"}
    prologs = [cluster.start(str(cluster.dir / "etc/prolog"), env=env | {"SLURM_JOB_ID": job}) for job in "123"]
    assert [prolog.wait() for prolog in prologs] == [0, 0, 0]
    assert not cluster.node("node01").drained
