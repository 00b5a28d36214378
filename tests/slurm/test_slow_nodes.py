"""A driver or a level 1 diag that is slow on a healthy node."""

from slurm_gpuhealth.files import Lock
from tests import helpers
from tests.helpers import events, job_hook, srun, start_job, store_of


def slow_driver(cluster, seconds):
    with cluster["node01"].changing() as hardware:
        hardware.init_seconds = seconds


def wait_for_patient_check(cluster):
    cluster.wait(lambda: not cluster.processes("node01", helpers.NVML_WAIT), "the patient check to end", 120)


def diags(cluster):
    return len(cluster["node01"].calls("dcgmi diag -r 1"))


def test_with_a_driver_that_takes_8_s_jobs_run_one_after_another_and_nothing_drains(cluster):
    cluster["node01"].inject("slow-driver")
    cluster.health_check("node01")
    start_job(cluster)
    assert cluster.run("srun", "--gres=gpu:1", "true").returncode == 0
    wait_for_patient_check(cluster)
    assert not cluster.node("node01").drained and not events(cluster, "fault")


def test_a_driver_too_slow_for_any_hook_is_learned_and_a_later_hang_still_drains(cluster):
    cluster.configure(healthcheck={"deadline": "9s"})  # its first reading gets 4 s
    slow_driver(cluster, 5)
    for _ in range(2):
        cluster.health_check("node01")
        wait_for_patient_check(cluster)
    assert store_of(cluster).memo("nvml_seconds") >= 5 and not events(cluster, "fault")
    cluster["node01"].inject("nvml-hang", 3)
    helpers.tend(cluster, lambda: cluster.node("node01").drained, "the drain", timeout=200)
    assert cluster.node("node01").reason.startswith("gpuhc: hang NVML hung")


def test_a_prolog_refuses_no_job_for_a_silent_driver_however_long_it_waited(cluster):
    cluster.health_check("node01")
    cluster.configure(healthcheck={"deadline": "1s"}, prolog={"deadline": "9s"})
    cluster["node01"].inject("nvml-hang", 3)
    with Lock(str(cluster["node01"].dir / "state/nvml-wait.lock")):  # only the Prologs look
        assert [job_hook(cluster, "prolog", job=job).returncode for job in (1, 2)] == [0, 0]
    assert not cluster.node("node01").drained


def test_a_slow_diag_gives_way_to_the_next_job_and_then_moves_to_an_idle_health_check(cluster):
    machine = cluster["node01"]
    cluster.configure(epilog={"deadline": "9s"}, healthcheck={"diag_level": 0})
    cluster.health_check("node01")
    helpers.hold_diags(machine, from_level=1)
    srun(cluster, "false")
    helpers.wait_for_diag(cluster)
    cluster.wait(lambda: "did not end before" in (machine.dir / "state/gpuhc.log").read_text(), "the Epilog to leave")
    cluster.configure(epilog={"diag_budget": "1s"})
    job = start_job(cluster)
    cluster.wait(lambda: not cluster.processes("node01", helpers.HOOK_DIAG), "the diag to give way")
    assert not machine.diag_running
    cluster.health_check("node01")  # beside the job
    helpers.cancel(cluster, job)
    srun(cluster, "false")
    assert diags(cluster) == 1

    helpers.release_diags(machine)
    cluster.health_check("node01")
    assert diags(cluster) == 2
    cluster.health_check("node01")
    assert diags(cluster) == 2 and not cluster.node("node01").drained


def test_a_fault_that_a_postponed_diag_finds_drains_the_node(cluster):
    cluster.configure(epilog={"diag_budget": "0s"})
    cluster.health_check("node01")
    srun(cluster, "false")
    assert diags(cluster) == 1
    helpers.hold_diags(cluster["node01"], from_level=1)
    checking = cluster.start(str(cluster.dir / "etc/healthcheck"), env={"SLURMD_NODENAME": "node01"})
    helpers.wait_for_diag(cluster)
    cluster["node01"].inject("remap-pending", 0)
    helpers.release_diags(cluster["node01"])
    checking.wait(60)
    cluster.wait(lambda: cluster.node("node01").reason.startswith("gpuhc: diag gpu0"), "the drain")
