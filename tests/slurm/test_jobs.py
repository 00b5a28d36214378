"""What a job and its owner learn of a fault."""

import json
import os
import re

import pytest

from slurm_gpuhealth import files
from slurm_gpuhealth.sim.faults import xid_line
from slurm_gpuhealth.sources.output_probe import pattern
from tests import helpers
from tests.helpers import AS_NOBODY, report

AS_OTHER = ("setpriv", "--reuid=1", "--regid=1", "--clear-groups")
TIMEOUT = "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"


def publishing(cluster, **settings):
    (cluster.dir / "records").mkdir(0o755)
    (cluster.dir / "work").chmod(0o1777)
    cluster.configure(jobs={"record_dir": str(cluster.dir / "records"), **settings}, epilog={"diag_level": 0})
    return cluster


def submit(cluster, script, *options, user=()):
    argv = ("sbatch", "--parsable", "--gres=gpu:1", "--open-mode=append", *options, "--wrap", script)
    ran = cluster.run(*user, *argv)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


def output(cluster, job):
    path = cluster.dir / f"work/slurm-{job}.out"
    return path.read_text() if path.exists() else ""


def start(cluster, *options, script="echo started; sleep 600"):
    job = submit(cluster, script, *options)
    cluster.wait(lambda: "started" in output(cluster, job), "the job to start")
    return job


def field(cluster, job, name):
    return cluster.run("squeue", "-h", "-t", "all", "-j", job, "-O", f"{name}:2000").stdout.strip()


def log_xid(cluster, code, gpu=0, node="node01"):
    cluster[node].log(xid_line(cluster[node].hardware.gpus[gpu], code))
    cluster.health_check(node)
    cluster.wait(lambda: not cluster.processes(node, helpers.NOTIFY_JOBS), "the job to be told")


def records(cluster, job, count=1):
    def found():
        paths = list(cluster.dir.glob(f"records/*/{job}/*.json"))
        return len(paths) >= count and paths

    return cluster.wait(found, f"the records of job {job}")


def verdict(cluster, job, user=()):
    return report(cluster.run(*user, "gpuhc", "job", job, "--json"))


@pytest.mark.core
def test_of_two_jobs_on_a_node_only_the_one_on_the_faulty_gpu_is_told_and_by_default_only_told(cluster):
    publishing(cluster)
    first, second = start(cluster), start(cluster)
    cluster.scontrol("update", f"JobId={second}", "AdminComment=the site's own")
    for code in (13, 31, 79):
        log_xid(cluster, code, gpu=1)
    cluster.wait(lambda: "hardware fault on node01 GPU 1 at" in output(cluster, second), "the notice")
    assert output(cluster, second).count("probably the program") == 1
    assert re.fullmatch(
        r"the site's own \| gpuhc: application.* \| gpuhc: hardware.*", field(cluster, second, "admin_comment")
    )
    assert output(cluster, first) == "started\n" and "gpuhc" not in field(cluster, first, "admin_comment")
    assert field(cluster, first, "State") == field(cluster, second, "State") == "RUNNING"
    assert "has not ended yet" in cluster.gpuhc("job", first).stdout

    cluster.run("scancel", first, second)
    records(cluster, first), records(cluster, second)
    assert verdict(cluster, first)["runs"][0]["verdict"] == "no fault seen"
    shown = cluster.gpuhc("job", second)
    assert re.match(rf"Job {second}: hardware fault on node01 GPU 1 at \d\d:\d\d\n", shown.stdout)
    assert shown.returncode == 2 and "NVRM: Xid" in shown.stdout and "GPU-hours" in shown.stdout


def test_a_ruined_job_is_requeued_up_to_the_cap_and_no_other_task_of_its_array(make_cluster):
    cluster = publishing(make_cluster(nodes=3), on_fault="requeue", max_requeues=1)
    array = submit(cluster, "echo started; sleep 600", "--array=0-1", "--exclusive", "-o", "slurm-%j.out")
    cluster.wait(lambda: "started" in output(cluster, array), "the task that has the array's own id")
    task, other = f"{array}_1", f"{array}_0"
    log_xid(cluster, 64, node=(node := field(cluster, task, "NodeList")))
    assert field(cluster, task, "State") == "RUNNING" and "may be able to finish" in field(
        cluster, task, "admin_comment"
    )
    log_xid(cluster, 79, node=node)
    cluster.wait(lambda: output(cluster, array).count("started") == 2, "the second run")
    log_xid(cluster, 79, node=field(cluster, task, "NodeList"))
    assert (field(cluster, task, "State"), field(cluster, task, "RestartCnt")) == ("RUNNING", "1")
    assert "(1 of at most 1)" in field(cluster, task, "admin_comment")
    cluster.wait(lambda: "it has reached the limit of 1 requeues" in output(cluster, array), "the notice")
    assert field(cluster, other, "RestartCnt") == "0" and "gpuhc" not in field(cluster, other, "admin_comment")


def test_a_job_that_the_fault_has_brought_down_is_requeued_unless_it_has_no_requeue(make_cluster):
    cluster = publishing(make_cluster(nodes=2), on_fault="requeue")
    jobs = [
        submit(cluster, "inject $SLURMD_NODENAME xid79 0; exit 1", "-w", node, option)
        for node, option in (("node01", "--requeue"), ("node02", "--no-requeue"))
    ]
    for node in cluster.names:
        cluster.wait(lambda node=node: helpers.events(cluster, "job", node), "the decision")
    assert [field(cluster, job, "RestartCnt") for job in jobs] == ["1", "0"]
    assert helpers.events(cluster, "job", "node02") == [f"job {jobs[1]}: not requeued, as it has --no-requeue"]


def test_a_signal_reaches_the_batch_shell_after_a_dry_run_and_an_outage(cluster):
    publishing(cluster, on_fault="signal")
    job = start(cluster, script="trap 'echo signalled' USR1; echo started; sleep 600 & wait; wait")
    cluster.configure(dry_run=True)
    log_xid(cluster, 48)
    assert any(event.startswith(f"would signal job {job}") for event in helpers.events(cluster, "dry-run"))
    assert output(cluster, job) == "started\n"
    cluster.configure(dry_run=False)
    helpers.spy_on_slurm(cluster, "echo Unable to contact slurm controller >&2; exit 1")
    log_xid(cluster, 48)
    helpers.spy_on_slurm(cluster)
    cluster.health_check("node01")
    cluster.wait(lambda: "signalled" in output(cluster, job), "the signal")


def test_the_owner_alone_gets_the_verdict_and_a_node_without_a_record_is_unknown(make_cluster):
    cluster = publishing(make_cluster(nodes=2))
    job = submit(cluster, f"echo '{TIMEOUT}\x1b[2J'; exit 3", "-N2", user=AS_NOBODY)
    paths = sorted(records(cluster, job, 2))
    (run,) = verdict(cluster, job, AS_NOBODY)["runs"]
    assert run["verdict"] == "no fault seen" and run["nodes"][0]["exit"] == {"code": 3, "signal": 0}
    assert run["nodes"][1]["evidence"][0].startswith(f"its output has an NCCL time-out: {TIMEOUT}")
    assert "\x1b" not in cluster.gpuhc("job", job).stdout
    as_owner = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    assert [cluster.run(*user, "cat", str(paths[0])).returncode for user in (as_owner, AS_OTHER)] == [0, 1]

    paths[1].unlink()
    assert [node["verdict"] for node in verdict(cluster, job)["runs"][0]["nodes"]] == ["no fault seen", "unknown"]
    paths[0].write_text('{"events": 7, "nodes": "["}')
    assert cluster.gpuhc("job", job).returncode == 3 and "damaged" in cluster.gpuhc("job", job).stdout
    assert "has no record" in cluster.gpuhc("job", "999").stderr


def fail_by_hand(sandbox, job, path, user="nobody", uid="65534"):
    who = {"SLURM_JOB_USER": user, "SLURM_JOB_UID": uid, "SLURM_JOB_GID": uid}
    helpers.job_hook(sandbox, "prolog", job=job, **who)
    ended = {"SLURM_JOB_EXIT_CODE": "256", "SLURM_JOB_STDOUT": str(path), "SLURM_JOB_WORK_DIR": str(sandbox.dir)}
    assert helpers.job_hook(sandbox, "epilog", job=job, **who, **ended).returncode == 0
    records(sandbox, job)
    return helpers.job_record(sandbox, job)["output"]


def test_a_job_that_turns_its_output_into_a_link_a_fifo_or_10_gb_leaks_nothing_and_delays_nothing(cluster):
    publishing(cluster)
    secret = cluster.dir / "secret"
    secret.write_text(f"s3cr3t {TIMEOUT}\n")
    secret.chmod(0o600)
    ways = {
        f"ln -s {secret} $f": {"signs": {}, "problem": "its output cannot be read: Permission denied"},
        "mkfifo $f": {"signs": {}, "problem": "its output cannot be read: it is not a regular file"},
        f"truncate -s 10G $f; printf '\\n%s\\n' '{TIMEOUT}' >>$f": {
            "signs": {"nccl-timeout": TIMEOUT},
            "problem": None,
        },
    }
    jobs = [submit(cluster, f"f=slurm-$SLURM_JOB_ID.out; rm $f; {way}; exit 1", user=AS_NOBODY) for way in ways]
    assert not any("s3cr3t" in records(cluster, job)[0].read_text() for job in jobs)
    assert [helpers.job_record(cluster, job)["output"] for job in jobs] == list(ways.values())


def test_a_node_in_different_users_failed_jobs_becomes_a_suspect_and_is_tested(cluster):
    publishing(cluster)
    cluster.configure(sweep={"every": "never"})
    for job, (user, uid) in enumerate([("nobody", "65534"), ("nobody", "65534"), ("daemon", "1")], 101):
        assert not helpers.events(cluster, "request")
        (cluster.dir / f"work/{user}-00{job}.node01").write_text("CUDA error: uncorrectable ECC error encountered\n")
        assert "cuda-hardware" in fail_by_hand(cluster, job, "work/%u-%5j.%N", user, uid)["signs"]
        cluster.health_check("node01")
    cluster.wait(lambda: helpers.events(cluster, "result") == ["resumed"], "the test")
    assert helpers.steps(cluster["node01"]) == ["-r 2"]


def test_records_outlast_a_missing_directory_and_a_crash_and_go_when_they_are_old(sandbox):
    publishing(sandbox).configure(paths={"slurm_bin": "/nonexistent"})
    (sandbox.dir / "records").rmdir()
    helpers.job_hook(sandbox, "prolog", SLURM_JOB_UID="1")
    sandbox.hook("healthcheck", "node01")
    sandbox["node01"].boot()
    sandbox.hook("healthcheck", "node01")
    sandbox.wait(lambda: "record_dir" in (sandbox["node01"].dir / "state/gpuhc.log").read_text(), "the complaint")
    (sandbox.dir / "records").mkdir(0o755)
    sandbox.hook("healthcheck", "node01")
    records(sandbox, 7)
    assert sandbox.gpuhc("job", "7").stdout.startswith("Job 7: unknown: node01 went down while the job was running")
    sandbox.configure(jobs={"keep": "1s"})
    sandbox.wait(lambda: sandbox.hook("healthcheck", "node01") and not os.listdir(sandbox.dir / "records"), "pruning")


def test_the_task_prolog_warns_once_and_sets_what_the_user_has_not(make_cluster):
    cluster = make_cluster(nodes=1, conf=["TaskProlog={dir}/etc/task-prolog"])
    cluster["node01"].inject("xid109", 2)
    cluster.health_check("node01")
    script = (
        "srun -n2 printenv TORCH_NCCL_DUMP_ON_TIMEOUT NCCL_RAS_ADDR TORCH_NCCL_DEBUG_INFO_TEMP_FILE; srun -n1 echo done"
    )
    job = submit(cluster, script, "-n2", f"--export=ALL,TORCH_NCCL_DUMP_ON_TIMEOUT=0,TMPDIR={cluster.dir}/work")
    cluster.wait(lambda: "done" in output(cluster, job), "the job")
    warning, *printed = output(cluster, job).splitlines()
    assert warning.startswith("gpuhc: warning on node01: xid109 gpu2")
    of_a_task = ["0", f"localhost:{63001 + int(job)}", f"{cluster.dir}/work/gpuhc-dumps.{job}.0/step_0_rank_"]
    assert sorted(printed) == sorted([*of_a_task, *of_a_task, "done"])


def test_a_line_from_before_a_job_began_is_not_its_own_and_a_paused_node_gives_no_verdict(cluster):
    publishing(cluster)
    cluster.gpuhc("pause", "node01", "--for", "1h")
    helpers.job_hook(cluster, "prolog", job=101, SLURM_JOB_UID="1")
    cluster["node01"].log(xid_line(cluster["node01"].hardware.gpus[0], 13))
    helpers.job_hook(cluster, "epilog", job=101)
    helpers.job_hook(cluster, "prolog", job=102, SLURM_JOB_UID="2")
    cluster.gpuhc("unpause", "node01")
    helpers.job_hook(cluster, "epilog", job=102)
    records(cluster, 101), records(cluster, 102)
    assert [verdict(cluster, job)["runs"][0]["verdict"] for job in ("101", "102")] == ["unknown", "no fault seen"]
    assert any("xid13" in event for event in helpers.events(cluster, "notice"))


def test_only_a_job_that_surely_had_the_failed_gpu_is_ruined_and_no_record_names_a_process(sandbox):
    publishing(sandbox, on_fault="requeue").configure(dry_run=True, paths={"slurm_bin": "/nonexistent"})
    sandbox.hook("healthcheck", "node01")
    jobs = {1: "0", 2: "1", 3: "2", 4: "99"}
    (sandbox.dir / "records/0").mkdir(0o755)
    (sandbox.dir / "records/0/3").write_text("in the way of one record")
    for job, gpus in jobs.items():
        helpers.job_hook(sandbox, "prolog", gpus, job, SLURM_JOB_UID="1")
    node = sandbox["node01"]
    node.log(f"NVRM: Xid (PCI:{node.hardware.gpus[0].address}): 79, pid=42, name=s3cr3t, GPU has fallen off the bus.")
    node.log(xid_line(node.hardware.gpus[1], 74))
    for job, gpus in jobs.items():
        helpers.job_hook(sandbox, "epilog", gpus, job)
    assert not any("s3cr3t" in records(sandbox, job)[0].read_text() for job in (1, 2, 4))
    verdicts = [verdict(sandbox, job)["runs"][0]["verdict"] for job in "124"]
    assert verdicts == ["hardware fault", "hardware fault", "unknown"]
    sandbox.wait(lambda: not sandbox.processes("node01", helpers.NOTIFY_JOBS), "the jobs to be told")
    done = [event.partition(":")[0] for event in helpers.events(sandbox, "dry-run") if " job " in event]
    assert done == ["would tell job 1", "would tell job 2", "would requeue job 1"]


def test_a_job_that_is_slow_to_complete_holds_up_no_other_and_its_requeue_still_counts(cluster):
    publishing(cluster, on_fault="requeue")
    slow, other = start(cluster), start(cluster)
    (cluster.dir / "etc/epilog.d").mkdir()
    gate = f"#!/bin/sh\nwhile [ $SLURM_JOB_ID = {slow} ] && [ ! -e {cluster.dir}/go ]; do /bin/sleep 0.2; done\n"
    files.replace(str(cluster.dir / "etc/epilog.d/gate"), gate, 0o755)
    for job, gpu in ((slow, 0), (other, 1)):
        cluster["node01"].log(xid_line(cluster["node01"].hardware.gpus[gpu], 48))
        cluster.health_check("node01")
        cluster.wait(lambda job=job: field(cluster, job, "RestartCnt") == "1", "the requeue")
    (cluster.dir / "go").touch()
    cluster.wait(lambda: "(1 of at most 3)" in field(cluster, slow, "admin_comment"), "the count")


def test_no_job_is_requeued_until_the_drain_is_through_and_a_heterogeneous_one_is_told(make_cluster):
    cluster = publishing(make_cluster(nodes=2, conf=["SchedulerParameters=bf_interval=1"]), on_fault="requeue")
    job = start(cluster, "-w", "node01", "--open-mode=append", ":", "--gres=gpu:1", "-w", "node02")
    helpers.spy_on_slurm(cluster, 'case "$*" in *State=DRAIN*) exit 1 ;; esac')
    log_xid(cluster, 79, node="node02")
    cluster.wait(lambda: "hardware fault on node02" in output(cluster, job), "the notice")
    assert set(field(cluster, job, "RestartCnt").split()) == {"0"}
    helpers.spy_on_slurm(cluster)
    cluster.health_check("node02")
    cluster.wait(lambda: "(1 of at most 3)" in field(cluster, job, "admin_comment"), "the requeue")


def test_an_output_name_that_other_jobs_would_match_is_not_read():
    assert pattern("%x-%j.out", {"j": "7"}) == "*-7.out"
    with pytest.raises(OSError, match="may be another job's"):
        pattern("%x.out", {"j": "7"})


def test_a_sites_json_in_the_admin_comment_stays_json(cluster):
    job = start(cluster)
    cluster.scontrol("update", f"JobId={job}", 'AdminComment={"queue": "a | b"}')
    log_xid(cluster, 79)
    cluster.wait(lambda: "hardware fault" in field(cluster, job, "admin_comment"), "the comment")
    fields = json.loads(field(cluster, job, "admin_comment"))
    assert fields["queue"] == "a | b" and fields["gpuhc"].startswith("gpuhc: hardware fault")
