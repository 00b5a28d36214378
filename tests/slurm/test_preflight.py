"""`gpuhc preflight`, run by an ordinary user in a real allocation."""

import sys
from pathlib import Path

from tests import helpers
from tests.helpers import AS_NOBODY, report


def open_the_way(cluster, needed):
    """Let any user reach these folders, which can lie where only root can go. A job has no capabilities."""
    closed = {folder for path in needed for folder in path.parents if not folder.stat().st_mode & 1}
    for number, folder in enumerate(sorted(closed)):  # only the sandbox sees these mounts
        aside = cluster.dir / f"aside{number}"
        script = f"mkdir {aside}; mount --rbind {folder} {aside}; mount --make-rprivate {aside}"
        script += f"; mount -t tmpfs -o mode=755 tmpfs {folder}"
        for name in {path.relative_to(folder).parts[0] for path in needed if folder in path.parents}:
            script += f"; mkdir {folder}/{name}; mount --rbind {aside}/{name} {folder}/{name}"
        cluster.run("sh", "-ec", script).check_returncode()


def let_a_user_in(cluster):
    """Let any user run this checkout, and the stand-in for PyTorch, which writes to the simulated machine."""
    open_the_way(cluster, [Path(path).resolve() for path in (Path(__file__).parents[2], sys.prefix, sys.base_prefix)])
    for folder in (cluster.dir / "work", cluster.dir / "nodes", *(cluster[name].dir for name in cluster.names)):
        folder.chmod(0o777)
    for name in cluster.names:
        for file in ("calls.log", "hardware.lock"):
            (cluster[name].dir / file).touch()
            (cluster[name].dir / file).chmod(0o666)
        cluster.run("chmod", "-R", "a+rwX", str(cluster[name].dir / "sys"))


def preflight(cluster, options, *args):
    return cluster.run(*AS_NOBODY, "salloc", "-Q", *options.split(), "gpuhc", "preflight", *args)


def test_a_user_finds_the_one_slow_node_of_four_which_earns_one_test_and_no_drain(make_cluster):
    cluster = make_cluster(nodes=4, minors=(0, 1))
    cluster.configure(epilog={"diag_level": 0}, healthcheck={"diag_level": 0}, sweep={"every": "never"})
    cluster["node03"].inject("slow-network")
    cluster.health_check("node03")
    let_a_user_in(cluster)
    ran = preflight(cluster, "-N4 --ntasks-per-node=2 --gpus-per-task=1 -c2")
    assert ran.returncode == 2 and ran.stdout.endswith(" --exclude=node03\n"), ran.stdout + ran.stderr
    assert "node03          failure  all-reduce runs at 11.5 GB/s, others at 46 GB/s" in ran.stdout
    assert "node[01-02,04]  ok" in ran.stdout
    assert not any(cluster.node(name).drained for name in cluster.names)

    cluster.wait(lambda: not cluster.run("squeue", "-h").stdout, "the job to end")
    for _ in range(2):  # the second word within suspects.test_every earns nothing
        cluster.health_check("node03")
        helpers.wait_for_worker_to_end(cluster, "node03")
        cluster.run(*AS_NOBODY, "touch", "-c", "/run/gpuhc/node03.preflight").check_returncode()
    assert helpers.events(cluster, "request", "node03") == ["a test of the node, which failed a user's gpuhc preflight"]
    assert helpers.events(cluster, "result", "node03") == ["resumed"]


def test_every_gpu_is_tested_however_the_job_asked_for_them(make_cluster):
    cluster = make_cluster(nodes=2, minors=(0, 1))
    cluster.configure(epilog={"diag_level": 0})
    for options, gpus in (("-n4 --gpus-per-task=1", [2, 2]), ("--gpus=3", [1, 2])):
        ran = cluster.run("salloc", "-Q", "-N2", *options.split(), "gpuhc", "preflight", "--json")
        tested = [len({speed["uuid"] for speed in node["speeds"]} - {None}) for node in report(ran)["nodes"]]
        assert sorted(tested) == gpus, ran.stdout


def test_only_the_jobs_own_gpus_are_tested_and_a_test_that_cannot_run_blames_no_node(make_cluster):
    cluster = make_cluster(nodes=1, minors=(0, 1, 2, 3))
    cluster.configure(epilog={"diag_level": 0})
    cluster["node01"].inject("slow", 0)
    cluster["node01"].inject("slow", 2)
    let_a_user_in(cluster)
    helpers.start_job(cluster, gpus=1)
    document = report(preflight(cluster, "--gres=gpu:3", "--json"))
    (node,) = document["nodes"]
    assert document["exclude"] == "node01" and helpers.failures(node) == [("slow", 2)] and not node["reported"]
    assert {speed["gpu"] for speed in node["speeds"]} == {1, 2, 3, None}

    cluster.config_file.chmod(0o600)  # and only that file says where the simulated driver is
    as_plain_user = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    ran = cluster.run(*as_plain_user, "salloc", "-Q", "--gres=gpu:1", "gpuhc", "preflight")
    assert ran.returncode == 3 and "libnvidia-ml.so.1" in ran.stdout and "--exclude" not in ran.stdout, ran
