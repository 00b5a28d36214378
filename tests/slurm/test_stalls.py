"""The watcher and stalled jobs. The ranks are stand-ins for NCCL's, with its RAS server."""

import json
import signal
import sys

import pytest

from slurm_gpuhealth.sim import ras
from tests import helpers

AFTER = 3


def watched(make_cluster, nodes):
    cluster = make_cluster(nodes=nodes, minors=(0, 1, 2))
    (records := cluster.dir / "records").mkdir(0o755)
    jobs = {"hang_after": f"{AFTER}s", "record_dir": str(records)}
    cluster.configure(watch={"interval": "0.3s"}, jobs=jobs, epilog={"diag_level": 0})
    for name in cluster.names:
        cluster.start("gpuhc", "watch", env={**cluster.env, "SLURMD_NODENAME": name})
    return cluster


class Watched:
    def __init__(self, cluster, job):
        self.cluster, self.id = cluster, job

    def does(self, *by_node):
        """Set what the first GPU of each node does. Its other GPUs train with it, or else spin."""
        for name, doing in zip(self.cluster.names, by_node, strict=True):
            with self.cluster[name].changing() as hardware:
                for gpu in hardware.gpus:
                    gpu.doing = doing if doing == "training" or gpu.minor == 0 else "spinning"

    def trains(self):
        def has_worked(name):
            file = self.cluster[name].dir / "state/progress.json"
            jobs = json.loads(file.read_text()).values() if file.exists() else ()
            return any(job and job["worked"] > AFTER and job["moved"] == job["seen"] for job in jobs)

        self.does(*["training"] * len(self.cluster.names))
        self.cluster.wait(lambda: all(map(has_worked, self.cluster.names)), "the watchers to see it work")

    def field(self, name):
        return self.cluster.run("squeue", "-h", "-t", "all", "-j", self.id, "-O", f"{name}:1000").stdout.strip()


class Training(Watched):
    def __init__(self, cluster, nodes_of_ranks, *options):
        self.cluster, self.folder = cluster, cluster.dir / "work/ras"
        self.folder.mkdir()
        layout = f"-n{len(nodes_of_ranks)} --distribution=arbitrary -w {','.join(nodes_of_ranks)}"
        ranks = f"unset SLURM_NTASKS_PER_NODE; srun {layout} {sys.executable} -m slurm_gpuhealth.sim.ras {self.folder}"
        options += (f"-N{len(cluster.names)}", "--ntasks-per-node=3", "--gres=gpu:3", f"--output={self.folder}/out")
        self.id = cluster.run("sbatch", "--parsable", *options, "--wrap", ranks).stdout.strip()
        cluster.wait(lambda: len(list(self.folder.glob("rank-*"))) == len(nodes_of_ranks), "the ranks")

    @property
    def output(self):
        return (self.folder / "out").read_text()


def logs(cluster):
    return "".join(log.read_text() for log in cluster.dir.glob("nodes/*/state/gpuhc.log"))


def recorded(cluster):
    return [event for name in cluster.names for event in helpers.store_of(cluster, name).events(9, "stall")]


@pytest.mark.timeout(300)
def test_a_job_is_left_alone_while_it_is_healthy_and_told_once_when_it_stalls(make_cluster):
    cluster = watched(make_cluster, 2)
    job = Training(cluster, ["node01", "node02", "node02", "node02"])
    job.trains()

    job.does("evaluating", "spinning")
    cluster.wait(lambda: "it has moved data on node01" in logs(cluster), "node02 to hear of the evaluation")

    saves = "import time\nwhile True: open('/dev/null', 'w').write('x' * 2_000_000); time.sleep(0.1)"
    step = ("srun", f"--jobid={job.id}", "--overlap", "-N1", "-n1", "-w", "node01")
    saving = cluster.start(*step, sys.executable, "-c", f"print(flush=True)\n{saves}")
    saving.stdout.readline()
    job.does("resting", "spinning")
    cluster.wait(lambda: "it reads or writes on node01" in logs(cluster), "the checkpoint to be seen")

    cluster.scontrol("suspend", job.id)
    cluster.wait(lambda: "it is SUSPENDED" in logs(cluster), "the suspension to be seen")
    cluster.scontrol("resume", job.id)
    job.trains()
    cluster.run("scancel", "--signal=KILL", f"{job.id}.1").check_returncode()
    saving.wait()
    assert ras.queries(job.folder) == 0 and "gpuhc" not in job.output + job.field("admin_comment")

    # All GPUs spin, and the report lists only rank 0, which is ahead. The ranks that it waits for are on node02.
    ras.describe(job.folder, {0: 641, 1: 640, 2: 640, 3: 640}, version="2.27.3")
    job.does("spinning", "spinning")
    cluster.wait(lambda: "the job has stalled" in job.output, "the notice", AFTER + 120)
    assert "rank 1 on node02 GPU 0 has not joined a collective" in job.output
    cluster.wait(lambda: helpers.store_of(cluster, "node02").memo("hung_jobs"), "node02 to learn that it was named")
    assert [event.finding.related for event in recorded(cluster)] == [("node02",)]
    assert "node02" in job.field("admin_comment")
    cluster.wait(lambda: not cluster.processes("node01", "stalls.examine"), "the examination to end")
    assert (job.field("State"), job.field("RestartCnt")) == ("RUNNING", "0")
    assert not any(cluster.node(name).drained for name in cluster.names)

    helpers.cancel(cluster, job.id)
    cluster.wait(
        lambda: (
            f"Job {job.id}: " in (out := cluster.gpuhc("job", job.id).stdout) and "has stalled" in out.split("\n")[0]
        ),
        "its record",
    )
    assert '"Stalls"' in (page := cluster.gpuhc("report", "-o", "-").stdout) and '["node02",1,1]' in page.replace(
        " ", ""
    )


@pytest.mark.timeout(300)
def test_one_node_requeues_a_job_that_asked_for_it_although_its_first_node_is_dead(make_cluster):
    cluster = watched(make_cluster, 3)
    job = Training(cluster, cluster.names, "--comment=run 7 gpuhc:on_hang=requeue")
    job.trains()
    helpers.kill(cluster, "node.watch")
    cluster.stop_daemon("node01", signal.SIGKILL)
    ras.describe(job.folder, {0: None, 1: 9, 2: 9})
    job.does(*["spinning"] * 3)
    cluster.wait(lambda: job.field("RestartCnt") == "1", "the requeue", AFTER + 120)
    assert "requeued the job (1 of at most 3), as it asked" in job.field("admin_comment")
    assert [event.finding.related for event in recorded(cluster)] == [("node01",)]


def test_an_allocation_that_can_take_no_notice_is_recorded_and_cancelled_as_it_asked(make_cluster):
    cluster = watched(make_cluster, 1)
    cluster.run("salloc", "--no-shell", "--gres=gpu:3", "--comment=gpuhc:on_hang=cancel").check_returncode()
    job = Watched(cluster, cluster.run("squeue", "-h", "-o", "%i").stdout.strip())
    job.trains()
    job.does("spinning")
    cluster.wait(lambda: "telling it failed" in logs(cluster) or job.field("State") != "RUNNING", "the examination")
    assert "cancelled the job, as it asked" in job.field("admin_comment") and len(recorded(cluster)) == 1
