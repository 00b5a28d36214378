import os

import pytest

from slurm_gpuhealth.sim import cgroups
from tests.helpers import AS_NOBODY, events, job_hook, write_script

NOBODY = {"SLURM_JOB_UID": "65534"}


@pytest.fixture
def leave(sandbox):
    """Start a process that holds a GPU."""
    sandbox.configure(epilog={"diag_level": 0, "deadline": "12s"})

    def leave(gpu, user=AS_NOBODY, job=7, name="train"):
        script = write_script(sandbox.dir / name, "echo $$; sleep 600; :")
        process = sandbox.start(*user, "env", f"SLURM_JOB_ID={job}", script)
        pid = int(process.stdout.readline())
        with sandbox["node01"].changing() as hardware:
            hardware.gpus[gpu].pids.append(pid)
        return process, pid

    return leave


def test_a_leftover_is_reported_and_neither_killed_nor_a_reason_to_drain(sandbox, leave):
    process, pid = leave(0)
    job_hook(sandbox, "epilog", "0", **NOBODY)
    assert events(sandbox) == [f"leftover{pid} gpu0 process {pid} still uses it after job 7 ended"]
    assert process.poll() is None and job_hook(sandbox, "prolog", job=8).returncode == 0


def test_killing_is_opt_in_and_takes_only_the_jobs_own(sandbox, leave):
    sandbox.configure(epilog={"kill_leftovers": True})
    own, roots, another_jobs = leave(0, name="X")[0], leave(0, user=(), name="\rUid: 65534")[0], leave(0, job=8)[0]
    job_hook(sandbox, "epilog", "0", **NOBODY)
    assert own.wait(60) != 0
    assert roots.poll() is None and another_jobs.poll() is None
    assert sum("and gpuhc killed it" in event for event in events(sandbox)) == 1


@pytest.mark.skipif(not cgroups.available(), reason="needs root and cgroup v1")
def test_a_process_in_the_cgroup_of_another_sluid_is_not_killed(sandbox, leave):
    sandbox.configure(epilog={"kill_leftovers": True, "deadline": "6s"})
    processes = {"s8FXJR8V3ZAD00": leave(0)[0], "s8FXJR8V3ZAE00": leave(0)[0]}
    own, other = processes.values()
    with cgroups.private_groups(f"gpuhc-test-{os.getpid()}") as groups:
        for sluid, process in processes.items():
            (step := groups["cpuacct"] / sluid / "step_0").mkdir(parents=True)
            (step / "cgroup.procs").write_text(str(sandbox.child_of(process.pid)))
        job_hook(sandbox, "epilog", "0", SLURM_JOB_SLUID="s8FXJR8V3ZAD00", **NOBODY)
        assert own.wait(60) != 0 and other.poll() is None
        (groups["cpuacct"].parent / "cgroup.procs").write_text(str(sandbox.child_of(other.pid)))


def test_other_gpus_shared_gpus_services_and_processes_that_have_gone_are_no_leftovers(sandbox, leave):
    sandbox.configure(epilog={"kill_leftovers": True})
    job_hook(sandbox, "prolog", "1", job=8)
    sandbox["node01"].inject("mig", 2)
    alive = [leave(5)[0], leave(1)[0], leave(2)[0], leave(0, name="nvidia-cuda-mps-server")[0]]
    with sandbox["node01"].changing() as hardware:
        hardware.gpus[0].pids.append(999_999)
        devices = ",".join([hardware.gpus[0].uuid, hardware.gpus[1].uuid, hardware.gpus[2].mig[0]])
    job_hook(sandbox, "epilog", "0,1,2", CUDA_VISIBLE_DEVICES=devices, **NOBODY)
    assert events(sandbox) == [] and all(process.poll() is None for process in alive)
