import fcntl
import os

import pytest

from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.node.runtime import marks
from tests import helpers
from tests.helpers import break_node, drain_as_someone_else, requalify, result, spy_on_slurm, srun


def test_a_node_drained_by_someone_else_is_tested_and_left_as_it_is(cluster):
    drain_as_someone_else(cluster, "replacing a fan")
    assert result(cluster, "--repair", "reset") == "passed"
    assert cluster.gpuhc("resume", "node01").returncode == 1
    assert cluster.node("node01").drained
    assert cluster.node("node01").reason == "replacing a fan"
    assert cluster["node01"].calls("dcgmi diag -r 3")
    assert not cluster["node01"].calls("nvidia-smi")
    helpers.resume_with_scontrol(cluster)
    assert srun(cluster).returncode == 0


def test_a_test_that_could_not_run_leaves_nothing_of_ours_on_their_node(cluster):
    drain_as_someone_else(cluster, "replacing a fan")
    cluster["node01"].inject("dcgm-no-plugins")
    assert result(cluster) == "unknown"
    helpers.resume_with_scontrol(cluster)
    cluster.health_check("node01")
    assert not cluster.node("node01").drained


def test_our_fault_waits_behind_their_reason_and_drains_once_it_is_lifted(cluster):
    drain_as_someone_else(cluster, "replacing a fan")
    break_node(cluster, "xid79")
    assert cluster.gpuhc("drain", "node01", "--reason", "ours").returncode == 1
    assert cluster.node("node01").reason == "replacing a fan"
    helpers.resume_with_scontrol(cluster)
    cluster.health_check("node01")
    assert cluster.node("node01").reason.startswith("gpuhc: held: ours; fault: xid79 gpu2")


def test_take_over_makes_their_drain_ours(cluster):
    drain_as_someone_else(cluster, "replacing a fan")
    assert result(cluster, "--take-over") == "resumed"
    assert not cluster.node("node01").drained
    assert helpers.events(cluster, "take-over") == ["replaced the reason: replacing a fan"]


def test_a_reason_written_during_the_tests_is_kept_even_after_take_over(cluster):
    drain_as_someone_else(cluster, "old")
    following = helpers.start_requalify(cluster, "--take-over")
    drain_as_someone_else(cluster, "do not resume")
    assert helpers.finish_requalify(cluster, following)["result"] == "passed"
    assert cluster.node("node01").drained
    assert cluster.node("node01").reason == "do not resume"


def test_a_node_that_someone_set_down_is_left_down(cluster):
    cluster.scontrol("update", "NodeName=node01", "State=DOWN", "Reason=bad PSU")
    cluster["node01"].inject("xid79")
    cluster.health_check("node01")
    assert result(cluster) == "unknown"
    assert cluster.node("node01").reason == "bad PSU"
    assert not cluster["node01"].calls("dcgmi diag -r 3")


def test_a_pending_reboot_is_neither_tested_through_nor_cancelled(cluster):
    helpers.start_job(cluster)
    break_node(cluster, "xid79")
    cluster.scontrol("reboot", "node01")
    assert requalify(cluster, "node01")["node01"]["why"] == "a reboot is pending"
    assert cluster.gpuhc("resume", "node01").returncode == 3
    assert {"DRAIN", "REBOOT_REQUESTED"} <= cluster.node("node01").flags


def test_the_prolog_error_that_our_refusal_caused_is_ours(cluster):
    spy_on_slurm(cluster, "exit 1")
    cluster["node01"].inject("xid79", 3)
    assert srun(cluster).returncode != 0
    assert cluster.node("node01").reason == "Prolog error"
    spy_on_slurm(cluster)
    cluster.health_check("node01")
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu3")


def refuse_a_job_slowly(cluster):
    """Our Prolog refuses a job and drains the node. Slurm hears of it when the returned file is removed."""
    gate, prolog = cluster.dir / "work/gate", cluster.dir / "etc/prolog"
    gate.touch()
    wait = f"while [ -e {gate} ]; do sleep 0.1; done"
    helpers.write_script(prolog, prolog.read_text().replace("    exit 1", f"    {wait}; exit 1"))
    helpers.resume_with_scontrol(cluster)
    cluster.start("srun", "--gres=gpu:1", "true")
    cluster.wait(lambda: cluster.node("node01").drained, "the Prolog to drain")
    return gate


def test_a_refusal_that_slurm_hears_of_after_someone_resumed_the_node_is_still_ours(cluster):
    break_node(cluster, "xid79")
    gate = refuse_a_job_slowly(cluster)
    cluster.scontrol("update", "NodeName=node01", "State=UNDRAIN")
    left = cluster.node("node01").reason  # 23.11 to 25.11 leave the old one, and Slurm's own drain then keeps it
    with open(cluster["node01"].dir / "state/node.lock") as lock:  # or the job's Epilog could replace the reason first
        fcntl.flock(lock, fcntl.LOCK_EX)
        gate.unlink()
        cluster.wait(lambda: cluster.node("node01").drained, "Slurm to hear of it")
        assert cluster.node("node01").reason == (left or "Prolog error")
    cluster.health_check("node01")
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu2")


def test_a_node_is_not_resumed_before_slurm_has_heard_of_a_refusal(make_cluster):
    cluster = make_cluster(nodes=1, conf=["MinJobAge=5"])
    following = helpers.start_requalify(cluster)
    gate = refuse_a_job_slowly(cluster)
    helpers.release_diags(cluster["node01"])
    cluster.wait(lambda: "refused job" in helpers.store_of(cluster).active_run().detail, "the worker to wait")
    gate.unlink()
    assert helpers.finish_requalify(cluster, following)["result"] == "resumed"
    assert srun(cluster).returncode == 0


def test_a_refusal_that_slurmd_reports_again_and_again_after_an_unseen_outage_strands_no_node(make_cluster):
    cluster = make_cluster(nodes=1, conf=["MessageTimeout=2", "MinJobAge=15"])
    cluster.configure(recovery={"auto": False})
    break_node(cluster, "xid79")
    gate = refuse_a_job_slowly(cluster)
    cluster.wait(lambda: not cluster.processes("node01", helpers.HOOK), "gpuhc's part of the Prolog")
    cluster.stop_daemon("slurmctld")
    gate.unlink()
    cluster.wait(lambda: "Retrying" in cluster.daemon_log("node01"), "slurmd to put off its report")
    cluster.start_daemon("slurmctld")
    cluster.wait(lambda: cluster.run("scancel", "--me").returncode == 0, "the controller")
    cluster.wait(lambda: not cluster.node("node01").busy, "the job to leave")
    cluster.health_check("node01")

    cluster.scontrol("update", "NodeName=node01", "State=UNDRAIN")
    cluster.wait(lambda: cluster.node("node01").drained, "slurmd's report")
    cluster.health_check("node01")
    assert cluster.node("node01").reason.startswith("gpuhc: xid79")

    def reports():
        return cluster.daemon_log("node01").count("Retrying")

    cluster.wait(lambda: cluster.gpuhc("resume", "node01").returncode == 0, "the resume", 120)
    before = reports()
    assert not cluster.run("squeue", "-h", "-t", "all").stdout, "slurmd reports the job for as long as Slurm lists it"
    assert srun(cluster, gpus=0).returncode == 0 and not cluster.node("node01").drained and reports() == before


def test_the_second_node_to_refuse_one_srun_knows_that_slurmd_will_report_it_again(make_cluster):
    cluster, nodes = make_cluster(nodes=2), ("node01", "node02")
    cluster.configure(recovery={"auto": False})
    for node in nodes:
        cluster[node].inject("xid79")
    assert cluster.run("srun", "--nodes=2", "--gres=gpu:1", "true").returncode != 0
    cluster.wait(lambda: not any(cluster.node(node).busy for node in nodes), "the job to leave")

    def late():
        return [node for node in nodes if "Retrying" in cluster.daemon_log(node)]

    cluster.wait(late, "a report to fail")
    assert all((cluster[node].dir / "state" / marks.UNREPORTED).is_symlink() for node in late())


def test_the_sites_prolog_error_long_after_our_refusal_is_not_ours(cluster):
    cluster.configure(recovery={"auto": False})
    spy_on_slurm(cluster, "exit 1")
    cluster["node01"].inject("xid79")
    cluster.run("sbatch", "--gres=gpu:1", "--output=/dev/null", "--wrap=true")
    cluster.wait(lambda: cluster.node("node01").drained and not cluster.node("node01").busy, "the refusal")
    cluster.run("scancel", "--me")
    spy_on_slurm(cluster)
    cluster.health_check("node01")
    if (quiet := cluster["node01"].dir / "state" / marks.QUIET).is_symlink():  # as if the next check came much later
        boot_id = os.readlink(quiet).split()[0]
        quiet.unlink()
        quiet.symlink_to(f"{boot_id} 0")
    cluster.health_check("node01")

    helpers.write_script(cluster.dir / "etc/prolog", "exit 1")
    helpers.resume_with_scontrol(cluster)
    assert srun(cluster).returncode != 0
    cluster.wait(lambda: cluster.node("node01").drained and not cluster.node("node01").busy, "Slurm's drain")
    cluster.health_check("node01")
    assert cluster.node("node01").reason == "Prolog error"


def test_any_other_prolog_error_is_not_ours(cluster):
    drain_as_someone_else(cluster, "Prolog error")
    break_node(cluster, "xid79")
    assert result(cluster) == "passed"
    assert cluster.node("node01").drained
    assert cluster.node("node01").reason == "Prolog error"


@pytest.mark.parametrize(
    ("reason", "is_known"), [("Prolog error", False), ("Prolog error", True), ("Epilog error", False)]
)
def test_a_prolog_that_someone_runs_by_hand_makes_no_drain_ours(cluster, reason, is_known):
    """Running the hooks by hand is the usual way to learn which of them fails."""
    drain_as_someone_else(cluster, reason)
    break_node(cluster, "xid79")
    job = cluster.run("sbatch", "--parsable", "--wrap=true").stdout.strip() if is_known else "900"
    env = {"SLURMD_NODENAME": "node01", "SLURM_JOB_ID": job, "SLURM_JOB_GPUS": "0"}
    assert cluster.run(str(cluster.dir / "etc/prolog"), env=env).returncode == 1
    assert result(cluster) == "passed"
    assert cluster.node("node01").drained and cluster.node("node01").reason == reason


def test_a_prolog_that_someone_runs_inside_a_job_makes_no_drain_ours(make_cluster):
    """With a TaskProlog, Slurm leaves SLURM_SCRIPT_CONTEXT=prolog_task in the environment of every task."""
    cluster = make_cluster(nodes=1, conf=["TaskProlog={dir}/etc/task-prolog"])
    cluster.configure(recovery={"auto": False})
    drain = "scontrol update NodeName=node01 State=DRAIN Reason='Prolog error'"
    ran = helpers.srun(cluster, "sh", "-c", f"{drain}; inject node01 xid79 0; {cluster.dir}/etc/prolog")
    assert "gpuhc refused the job" in ran.stdout
    assert result(cluster) == "passed"
    assert cluster.node("node01").drained and cluster.node("node01").reason == "Prolog error"


def test_a_prolog_that_someone_runs_by_hand_drains_a_bad_node_and_records_no_refused_job(cluster):
    cluster["node01"].inject("xid79")
    env = {"SLURMD_NODENAME": "node01", "SLURM_JOB_ID": "900", "SLURM_JOB_GPUS": "0"}
    assert cluster.run(str(cluster.dir / "etc/prolog"), env=env).returncode == 1
    assert cluster.node("node01").reason.startswith("gpuhc: xid79")
    history = cluster.gpuhc("history", on="node01").stdout
    assert "xid79" in history and "job 900" not in history


def of_this_node(calls):
    """The search for a common cause reads the fleet in the background, at a moment of its own."""
    return [call for call in calls if not call.startswith("sinfo --local")]


def test_a_failed_read_means_no_write(cluster):
    calls = spy_on_slurm(cluster, 'case "$*" in "-n node01 "*) exit 1; esac')
    cluster["node01"].inject("xid79")
    cluster.health_check("node01")
    assert [call.split()[:3] for call in of_this_node(calls())] == [["sinfo", "-n", "node01"]]


def test_a_failed_read_means_no_resume_until_slurm_answers_again(cluster):
    broken = cluster.dir / "broken"
    calls = spy_on_slurm(cluster, f'case "$*" in "-n node01 "*) [ ! -e {broken} ] || exit 1; esac')
    following = helpers.start_requalify(cluster)
    broken.touch()
    before = len(calls())
    helpers.release_diags(cluster["node01"])
    cluster.wait(lambda: len(calls()) > before + 2, "the worker to try again")
    assert all(call.startswith("sinfo -n node01 ") for call in calls()[before:])
    broken.unlink()
    assert helpers.finish_requalify(cluster, following)["result"] == "resumed"


def test_every_write_has_a_read_just_before_it_and_just_after(cluster):
    cluster.configure(recovery={"auto": False})
    calls = spy_on_slurm(cluster)
    break_node(cluster)
    assert result(cluster) == "resumed"
    made = [
        call for call in of_this_node(calls()) if call.startswith(("scontrol", "sinfo")) and "--version" not in call
    ]
    writes = [n for n, call in enumerate(made) if " update " in call]
    assert len(writes) >= 3
    assert all(made[n + side].startswith("sinfo -n node01 ") for n in writes for side in (-1, 1))


def test_a_refusal_is_ours_even_if_the_node_was_locked_at_the_time(cluster):
    cluster.health_check("node01")
    cluster.configure(prolog={"deadline": "5s"})
    cluster["node01"].inject("xid79", 3)
    with Lock(str(cluster["node01"].dir / "state/node.lock")):
        assert cluster.run("srun", "--gres=gpu:1", "true").returncode != 0
        assert cluster.node("node01").reason == "Prolog error"
    cluster.health_check("node01")
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu3")


def test_the_hourly_diag_leaves_alone_a_node_that_is_busy_or_that_someone_is_working_on(make_cluster):
    cluster = make_cluster(nodes=4)
    drain_as_someone_else(cluster, "firmware update", "node02")
    maintenance = ["StartTime=now", "Duration=60", "Users=root", "Flags=MAINT", "Nodes=node03"]
    cluster.scontrol("create", "reservation", *maintenance)
    cluster.wait(lambda: any("MAINT" in flag for flag in cluster.node("node03").flags), "the reservation")
    helpers.start_job(cluster, "node04")
    for name in cluster.names * 2:
        cluster.health_check(name)
    assert [len(cluster[name].calls("dcgmi diag -r 1")) for name in cluster.names] == [1, 0, 0, 0]
