"""`isolation.gpus`: a busy node goes on taking work, without its one bad GPU."""

import signal

import pytest

from tests import helpers
from tests.helpers import events, report, start_job

BAD = "3"
TASK = "node.isolation.withhold"


def with_long_job(make_cluster, *conf, **options):
    """A node with a long job on GPU 0."""
    cluster = make_cluster(nodes=1, conf=["ReturnToService=2", *conf], **options)
    cluster.configure(isolation={"gpus": True}, epilog={"diag_level": 0}, healthcheck={"diag_level": 0})
    cluster.long_job = start_job(cluster)
    return cluster


@pytest.fixture
def busy(make_cluster):
    return with_long_job(make_cluster)


def placeholders(cluster):
    return cluster.run("squeue", "-h", "--name=gpuhc-withheld-node01", "-o", "%A").stdout.split()


def withhold(cluster):
    before = len(events(cluster, "withhold"))
    cluster["node01"].inject("double-bit-error", int(BAD))
    cluster.health_check("node01")
    cluster.wait(lambda: len(events(cluster, "withhold")) > before, "the node to take work")
    cluster.wait(lambda: not cluster.processes("node01", TASK) and len(placeholders(cluster)) == 1, "one placeholder")
    assert not cluster.node("node01").drained
    return placeholders(cluster)[0]


def gpus_of_jobs(cluster, count):
    """Submit that many jobs of one GPU, and one more, which must wait. Return the GPUs that they get."""
    log = cluster.dir / "work/given"
    log.write_text("")
    script = f"echo $SLURM_JOB_GPUS >>{log}; exec sleep 600"
    cluster.run("sbatch", "--job-name=small", f"--array=0-{count}", "--gres=gpu:1", "--wrap", script)
    cluster.wait(lambda: len(log.read_text().split()) >= count, "the small jobs")
    cluster.run("scancel", "--state=PENDING", "--name=small")
    cluster.run("scancel", "--name=small")
    cluster.wait(lambda: not cluster.run("squeue", "-h", "--name=small").stdout, "their Epilogs")
    return sorted(log.read_text().split())


@pytest.mark.core
def test_jobs_get_every_other_gpu_and_once_idle_the_node_is_repaired_and_all_eight_return(busy):
    keeper = withhold(busy)
    assert f"IDX:{BAD})" in busy.scontrol("-d", "show", "job", keeper)
    busy.stop_daemon("slurmctld")
    busy.start_daemon("slurmctld")
    busy.wait(lambda: "MIXED" in busy.node("node01").flags, "the controller to hear of the jobs")
    busy.scontrol("reconfigure")
    assert gpus_of_jobs(busy, 6) == list("124567")

    busy.health_check("node01")
    (node,) = report(busy.gpuhc("status", "--json"))["nodes"]
    assert (node["state"], node["health"], node["withheld"]["gpu"]) == ("mixed", "warning", 3)
    assert "withheld: xid48 gpu3" in busy.gpuhc("status").stdout and placeholders(busy) == [keeper]
    assert not helpers.steps(busy["node01"])

    assert helpers.job_hook(busy, "prolog", "1", job=900).returncode == 0  # a job whose Epilog never runs
    helpers.cancel(busy, busy.long_job)
    assert busy.node("node01").reason.startswith("gpuhc: xid48 gpu3")
    helpers.tend(busy, lambda: events(busy, "result") == ["resumed"], "the repair")
    assert helpers.steps(busy["node01"]) == ["reset", "-r 3"] and not placeholders(busy)
    assert helpers.srun(busy, gpus=8).returncode == 0
    busy.health_check("node01")
    assert "withheld" not in busy.node("node01").extra
    figures = report(busy.gpuhc("report", "--json", "--output", str(busy.dir / "work/report.html")))
    assert figures["failures"] == 1 and [row["gpu_hours_saved"] > 0 for row in figures["withheld"]] == [True]


def test_the_node_drains_when_the_placeholder_is_cancelled_or_a_second_fault_appears(busy):
    keeper = withhold(busy)
    waiting = busy.run("sbatch", "--parsable", "--gres=gpu:7", "--wrap", "touch ran").stdout.strip()
    helpers.cancel(busy, keeper)
    assert busy.node("node01").reason == "gpuhc: xid48 gpu3 uncorrectable memory error; needs reset"
    busy.health_check("node01")
    assert not placeholders(busy) and not events(busy, "refuse") and not (busy.dir / "work/ran").exists()
    helpers.cancel(busy, waiting)

    with busy["node01"].changing() as hardware:
        hardware.gpus[int(BAD)].uncorrected, hardware.gpus[int(BAD)].remap_pending = 0, False
    assert busy.gpuhc("resume", "node01").returncode == 0
    keeper = withhold(busy)
    helpers.job_hook(busy, "epilog", "", job=keeper, SLURM_JOB_UID="0")  # as just after slurmctld has started
    assert busy.node("node01").drained
    busy.wait(lambda: not placeholders(busy), "the placeholder to go")
    with busy["node01"].changing() as hardware:
        hardware.gpus[int(BAD)].uncorrected, hardware.gpus[int(BAD)].remap_pending = 0, False
    assert busy.gpuhc("resume", "node01").returncode == 0
    withhold(busy)
    busy["node01"].inject("xid119", 5)
    assert helpers.srun(busy).returncode != 0
    busy.wait(lambda: not placeholders(busy), "the placeholder to go")
    assert busy.node("node01").drained and "another fault" in events(busy, "withhold-end")[-1]


def test_site_checks_a_dry_run_and_someone_elses_drain_end_it_and_an_override_leaves_nothing(make_cluster):
    cluster = with_long_job(make_cluster, minors=(0, 1, 2, 3))

    def override():
        with cluster["node01"].changing() as hardware:
            hardware.gpus[int(BAD)].uncorrected, hardware.gpus[int(BAD)].remap_pending = 0, False
        assert cluster.gpuhc("resume", "node01", "--take-over").returncode == 0
        assert "withheld" not in cluster.node("node01").extra
        cluster.wait(lambda: not placeholders(cluster), "the placeholder to go")

    failing = {"name": "fans", "command": [helpers.write_script(cluster.dir / "fans", "exit 2")]}
    for change, undo in (({"checks": [failing]}, {"checks": []}), ({"dry_run": True}, {"dry_run": False})):
        withhold(cluster)
        cluster.configure(**change)
        cluster.health_check("node01")
        assert cluster.node("node01").reason.startswith("gpuhc: xid48 gpu3")
        cluster.configure(**undo)
        override()

    withhold(cluster)
    assert cluster.gpuhc("pause", "node01", "--for", "1h").returncode == 0
    helpers.drain_as_someone_else(cluster, "a fan")
    cluster.health_check("node01")
    cluster.wait(lambda: not placeholders(cluster), "the placeholder to go")
    assert cluster.node("node01").reason == "a fan" and "xid48 gpu3" in cluster.node("node01").extra
    override()


def test_the_next_health_check_removes_a_placeholder_that_a_resume_could_not_cancel(make_cluster):
    cluster = with_long_job(make_cluster, minors=(0, 1, 2, 3))
    keeper = withhold(cluster)
    with cluster["node01"].changing() as hardware:
        hardware.gpus[int(BAD)].uncorrected, hardware.gpus[int(BAD)].remap_pending = 0, False
    helpers.spy_on_slurm(cluster, '[ "${0##*/}" != scancel ] || exit 1')
    resumed = cluster.gpuhc("resume", "node01")
    assert placeholders(cluster) == [keeper] and "withheld" not in cluster.node("node01").extra
    helpers.spy_on_slurm(cluster)
    cluster.health_check("node01")
    cluster.wait(lambda: not placeholders(cluster), "the placeholder to go", 15)
    assert resumed.returncode == 1 and "placeholder job could not be cancelled" in " ".join(resumed.stdout.split())
    assert not cluster.node("node01").drained


def test_it_waits_for_a_ruined_jobs_requeue_and_for_free_cores_and_comes_before_a_higher_tier(make_cluster):
    tiers = ["PreemptType=preempt/partition_prio", "PreemptMode=CANCEL", "PartitionName=low Nodes=ALL PriorityTier=0"]
    tiers += ["PartitionName=urgent Nodes=ALL PriorityTier=5"]
    cluster = with_long_job(make_cluster, *tiers, minors=(0, 1, 2))
    cluster.configure(jobs={"on_fault": "requeue"})

    def submit(*options, script="exec sleep 600"):
        return cluster.run("sbatch", "--parsable", *options, "--wrap", script).stdout.strip()

    def state(job):
        return cluster.run("squeue", "-h", "-t", "all", "-j", job, "-O", "State,RestartCnt").stdout.split()

    ruined = submit("-p", "urgent", "--gres=gpu:2", script="touch up; until [ -e die ]; do sleep 0.1; done; exit 1")
    small = submit("-p", "low", "-c6")
    cluster.wait(lambda: (cluster.dir / "work/up").exists() and state(small) == ["RUNNING", "0"], "the jobs")
    cluster["node01"].inject("xid95", 2)
    (cluster.dir / "work/die").touch()
    cluster.wait(lambda: state(ruined) == ["PENDING", "1"] and not cluster.processes("node01", TASK), "the requeue")
    assert state(small) == ["RUNNING", "0"] and cluster.node("node01").drained

    helpers.cancel(cluster, small)
    submit("-p", "urgent", "--gres=gpu:2")
    helpers.tend(cluster, lambda: any("holds gpu2" in text for text in events(cluster, "notice")), "the placeholder")
    assert not events(cluster, "refuse")


def test_the_prolog_refuses_that_gpu_and_a_diskless_node_keeps_the_fault_through_a_reboot(busy):
    busy.diskless = True
    busy.configure(recovery={"auto": False})
    withhold(busy)
    assert helpers.job_hook(busy, "prolog", "2", job=900).returncode == 0
    busy.reboot("node01")
    busy.wait(lambda: not busy.run("squeue", "-h", "-t", "RUNNING,COMPLETING").stdout, "Slurm to miss the jobs")
    busy.run("scancel", busy.long_job)
    busy["node01"].inject("xid119", 5)  # a new fault must not hide the old one
    busy.health_check("node01")
    assert busy.node("node01").reason.startswith("gpuhc: xid48 gpu3")
    assert helpers.result(busy) == "resumed" and "withheld" not in busy.node("node01").extra

    helpers.wait_responding(busy)
    other = start_job(busy)
    keeper = withhold(busy)
    # A controller that has just started names no GPUs to the hooks. Here another user's job has the placeholder's.
    assert helpers.job_hook(busy, "prolog", "", job=other, SLURM_JOB_UID="7").returncode == 0
    assert helpers.job_hook(busy, "prolog", "", job=keeper, SLURM_JOB_UID="7").returncode == 1
    assert busy.node("node01").drained and "given that GPU" in events(busy, "withhold-end")[-1]


@pytest.mark.timeout(400)
def test_a_kill_at_any_slurm_call_leaves_the_gpu_held_or_the_node_drained(make_cluster):
    cluster = make_cluster(nodes=1, minors=(0, 1, 2))
    cluster.configure(isolation={"gpus": True}, epilog={"diag_level": 0}, healthcheck={"diag_level": 0})
    start_job(cluster)
    # The task is killed just after its Nth write to Slurm.
    fuse = cluster.dir / "work/fuse"
    kill = f"""if grep -qa {TASK} /proc/$PPID/cmdline && [ "${{0##*/}}" != sinfo ] && ! echo "$*" | grep -qw show &&
        read -r left <{fuse}; then
        echo $((left - 1)) >{fuse}; [ "$left" != 1 ] || kill -{signal.SIGKILL:d} $PPID; fi"""
    helpers.spy_on_slurm(cluster, kill)

    def is_settled():
        if cluster.processes("node01", TASK):
            return False
        cluster.health_check("node01")
        left = cluster.run("squeue", "-h", "--name=gpuhc-withheld-node01", "-o", "%T").stdout.split()
        return not cluster.processes("node01", TASK) and left == ([] if cluster.node("node01").drained else ["RUNNING"])

    kills = 0
    while True:
        fuse.write_text(f"{kills + 1}\n")
        cluster["node01"].inject("xid95", 2)
        cluster.health_check("node01")
        cluster.wait(is_settled, "a placeholder or a drain", 120)
        assert cluster.node("node01").drained or "IDX:2)" in cluster.scontrol(
            "-d", "show", "job", *placeholders(cluster)
        )
        assert cluster.gpuhc("resume", "node01").returncode == 0
        cluster.wait(lambda: not placeholders(cluster), "the placeholder to go")
        if int(fuse.read_text()) > 0:
            break
        kills += 1
    assert kills >= 7
