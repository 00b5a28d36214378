"""`gpuhc hang` on real jobs: PyTorch with gloo, and a stand-in for NCCL's RAS on simulated GPUs."""

import signal
import sys
import time
from pathlib import Path

import pytest

from slurm_gpuhealth.sim import cgroups, ras
from slurm_gpuhealth.sim.faults import xid_line
from tests.helpers import AS_NOBODY, report, start_job

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[2]

# Rank 0 reads each order from a file and passes it on. A state lasts until the order changes.
OBEDIENT = """
import gc, os, pathlib, signal, time
gc.disable()
import torch, torch.distributed as dist
from slurm_gpuhealth.training import StepTimer

rank = 2 * int(os.environ["SLURM_NODEID"]) + (os.fork() == 0)
os.environ.update(LOCAL_RANK=str(rank % 2))
dist.init_process_group("gloo", "tcp://127.0.0.1:19500", rank=rank, world_size=4)
pair, timer, data = dist.new_group([2, 3]), StepTimer(), torch.zeros(4)
ORDERS = ["work", "sleep", "stop", "chain", "mismatch"]

def order():
    return pathlib.Path("order").read_text()

def rest_during(state):
    while order() == state:
        time.sleep(0.2)

while True:
    told = torch.tensor([ORDERS.index(order())])
    dist.broadcast(told, 0)
    state = ORDERS[told.item()]
    pathlib.Path(f"{state}-{rank}").write_text(str(os.getpid()))
    if (state, rank) in (("sleep", 2), ("chain", 3)):
        rest_during(state)
    if (state, rank) == ("stop", 1):
        os.kill(os.getpid(), signal.SIGSTOP)
    if state == "chain" and rank >= 2:
        dist.all_reduce(data, group=pair)
    dist.broadcast(data, 0) if (state, rank) == ("mismatch", 2) else dist.all_reduce(data)
    timer.step()
    time.sleep(0.2)
"""


def open_to_users(cluster):
    """Let a job of nobody import gpuhc. The checkout can lie where only root can read; the mounts are the sandbox's."""
    wanted = {ROOT, Path(sys.prefix), Path(sys.base_prefix)}
    closed = {path: [up for up in path.parents if not up.stat().st_mode & 1] for path in wanted}
    hidden = {path: cluster.dir / f"kept-{number}" for number, path in enumerate(wanted) if closed[path]}
    script = [f"mkdir {kept} && mount --bind {path} {kept}" for path, kept in hidden.items()]
    script += [f"mount -t tmpfs -o mode=755 tmpfs {top}" for top in {closed[path][-1] for path in hidden}]
    script += [f"mkdir -p {path} && mount --bind {kept} {path}" for path, kept in sorted(hidden.items())]
    cluster.run("sh", "-ec", "\n".join(script)).check_returncode()
    (cluster.dir / "work").chmod(0o1777)


def hang(cluster, job, *user):
    ran = cluster.run(*user, "gpuhc", "hang", job, "--seconds=1", "--json")
    print(ran.stdout, ran.stderr)
    told = report(ran)
    assert ran.returncode == {"running": 0, "stalled": 2, "unknown": 3}[told["verdict"]]
    return told


def named(told):
    return told["verdict"], told["cause"], [(one["rank"], one["node"], one["gpu"]) for one in told["culprits"]]


def test_hang_names_the_rank_that_sleeps_is_stopped_ends_a_chain_or_calls_another_collective(make_cluster):
    cluster = make_cluster(nodes=2, minors=(0, 1))
    work = cluster.dir / "work"
    open_to_users(cluster)
    (work / "job.py").write_text(OBEDIENT)

    def order(state):
        (work / "order.new").write_text(state)
        (work / "order.new").replace(work / "order")

    def reach(state):
        cluster.wait(lambda: len(list(work.glob(f"{state}-?"))) == 4, f"the ranks to {state}", 200)

    order("work")
    script = f"OMP_NUM_THREADS=1 srun {sys.executable} job.py"
    job = cluster.run(*AS_NOBODY, "sbatch", "--parsable", "-N2", "--gres=gpu:2", "--wrap", script).stdout.strip()
    reach("work")
    assert named(hang(cluster, job, *AS_NOBODY)) == ("running", "unknown", [])
    stranger = cluster.run(*(word.replace("65534", "1") for word in AS_NOBODY), "gpuhc", "hang", job)
    assert stranger.returncode == 3 and "only its owner or root" in stranger.stderr

    order("sleep")
    reach("sleep")
    told = hang(cluster, job)
    assert named(told) == ("stalled", "program", [(2, "node02", 0)])
    assert told["culprits"][0]["pid"] == int((work / "sleep-2").read_text())

    order("stop")
    reach("stop")
    told = hang(cluster, job, *AS_NOBODY)
    assert named(told) == ("stalled", "program", [(1, "node01", 1)]) and "is stopped" in told["summary"]

    order("chain")
    cluster.run("sh", "-c", "kill -CONT $(cat stop-1)").check_returncode()
    reach("chain")
    told = hang(cluster, job, *AS_NOBODY)
    assert named(told) == ("stalled", "program", [(3, "node02", 1)])
    assert "rank 2 waits for rank 3 in all_reduce 1 of group 1" in told["culprits"][0]["evidence"]

    order("mismatch")
    reach("mismatch")
    ran = cluster.run(*AS_NOBODY, "gpuhc", "hang", job, "--seconds=1")
    assert ran.stdout.startswith(f"Job {job}: stalled; rank 2 on node02 GPU 0 called broadcast"), ran
    assert "\nCause: program\n" in ran.stdout


@pytest.mark.skipif(not cgroups.available(), reason="it needs root and cgroup v1")
def test_a_confined_job_that_burns_cpu_beside_a_working_one_is_stalled_and_its_lost_node_is_named(make_cluster):
    cluster = make_cluster(nodes=2, minors=(0, 1, 2), confined=True, conf=["MessageTimeout=3"])
    for name in cluster.names:
        start_job(cluster, name)
        with cluster[name].changing() as hardware:
            hardware.gpus[0].doing, hardware.gpus[2].doing = "training", "spinning"
    script = "srun nice sh -c 'touch rank-$SLURM_PROCID; while :; do :; done'"
    job = cluster.run("sbatch", "--parsable", "-N2", "--gpus=4", "--wrap", script).stdout.strip()
    cluster.wait(lambda: len(list(cluster.dir.glob("work/rank-?"))) == 2, "the ranks")
    cluster.stop_daemon("node02", signal.SIGKILL)
    assert named(hang(cluster, job)) == ("stalled", "unknown", [(None, "node02", None)])


def test_ras_is_asked_only_in_a_stall_and_a_forged_report_drains_leaks_and_delays_nothing(make_cluster):
    cluster = make_cluster(nodes=2, minors=(0, 1))
    work = cluster.dir / "work"

    def gpus_are(doing):
        for name in cluster.names:
            with cluster[name].changing() as hardware:
                for gpu in hardware.gpus:
                    gpu.doing = doing

    script = f"NCCL_RAS_ADDR=localhost:28100 srun {sys.executable} -m slurm_gpuhealth.sim.ras {work}"
    size = ("-N2", "--ntasks-per-node=2", "--gres=gpu:2")
    job = cluster.run("sbatch", "--parsable", *size, "--wrap", script).stdout.strip()
    cluster.wait(lambda: len(list(work.glob("rank-?"))) == 4, "the ranks")
    gpus_are("training")
    assert hang(cluster, job)["verdict"] == "running" and ras.queries(work) == 0

    # The text lists only rank 0, which is ahead, and in a second communicator the rank that holds up the other two.
    gpus_are("spinning")
    ras.describe(work, {0: 641, 1: 640, 2: 640, 3: 640}, {1: 8, 3: 7}, {2: 5, 3: 4}, version="2.27.3")
    assert named(hang(cluster, job)) == ("stalled", "unknown", [(3, "node02", 1)]) and ras.queries(work) == 2

    others = {rank: {"host": "secret\x1b[2J", "pid": 999_990 + rank, "cuda_dev": 0, "nvml_dev": 0} for rank in range(2)}
    ras.describe(work, raw=ras.json_report([{0: 2, 1: 1}], others))
    began, told = time.monotonic(), hang(cluster, job)
    assert named(told) == ("stalled", "unknown", []) and "was not used" in told["notes"][0]
    assert "secret" not in str(told) and time.monotonic() - began < 60
    assert not any(cluster.node(name).drained for name in cluster.names)

    cluster["node01"].log(xid_line(cluster["node01"].hardware.gpus[1], 79))
    cluster.health_check("node01")
    assert named(hang(cluster, job)) == ("stalled", "hardware", [(1, "node01", 1)])
