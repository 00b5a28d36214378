"""A pyslurm that cannot be used costs one line, and nothing else."""

import json
import os
import signal

import pytest

from slurm_gpuhealth.sim.cluster import Cluster
from tests import slurm_reads
from tests.helpers import break_node, job_hook, report

INSTEAD = "; using Slurm's commands instead"
LOADS = """
__version__ = "{release}"
def slurm_init(): pass
def __getattr__(name): return Nodes
class Nodes:
    def load(*name):
"""
# The package, and what is said of it.
BROKEN = {
    "missing": (None, "is not installed in {folder}"),
    "without-its-library": (
        "raise ImportError('libslurm.so.44: no such file')",
        "cannot be imported (libslurm.so.44: no such file)",
    ),
    "exits": (
        "import os; print('{{noise', flush=True); os.write(2, b'first\\nfatal: no config\\n'); os._exit(1)",
        "exited with status 1 at import (fatal: no config)",
    ),
    "exits-as-if-well": ("raise SystemExit", "exited with status 0 at import"),
    "another-release": ("__version__ = '20.11.8'", "20.11.8 is built for another release than Slurm {short}"),
    "hangs-at-import": ("import signal; signal.pause()", "did not answer in 4 s"),
    "hangs-in-a-call": (LOADS + "        import signal; signal.pause()", "did not answer in 4 s"),
    "fails-in-a-call": (LOADS + "        raise OSError('Zero Bytes')", "failed (OSError: Zero Bytes)"),
    "dies-in-a-call": (LOADS + "        import os; os.kill(os.getpid(), 9)", "crashed"),
}


@pytest.fixture(scope="module")
def shared():
    """For the tests that change nothing in it."""
    with Cluster(nodes=1) as cluster:
        yield cluster


def install(cluster, kind):
    """Returns the line that it must cause."""
    source, problem = BROKEN[kind]
    folder = cluster.dir / kind
    release = cluster.scontrol("--version").split()[-1]
    known = {"folder": folder, "release": release.replace(".0", "."), "short": release[:5]}
    folder.mkdir(exist_ok=True)
    if source:
        (folder / "pyslurm").mkdir(exist_ok=True)
        noted = f"print(file=open('{folder}/imports', 'a'), flush=True)\n"
        (folder / "pyslurm/__init__.py").write_text(noted + source.format(**known))
    cluster.configure(slurm={"client": "pyslurm"}, paths={"pyslurm": str(folder)})
    return f"pyslurm {problem.format(**known)}{INSTEAD}"


def imports(cluster, kind):
    noted = cluster.dir / kind / "imports"
    return len(noted.read_text()) if noted.exists() else 0


def logged(cluster):
    lines = (cluster["node01"].dir / "state/gpuhc.log").read_text().splitlines()
    return [line.partition("warning: ")[2] for line in lines if "pyslurm" in line]


@pytest.mark.parametrize("kind", BROKEN)
def test_it_is_tried_once_and_the_commands_answer(shared, kind):
    line, before = install(shared, kind), imports(shared, kind)
    reading = slurm_reads.start(shared, "nodes", "node node01", "jobs_on node01", "find 1")
    (nodes, node, jobs, job), _, said = slurm_reads.finish(reading)
    assert said == [f"gpuhc: {line}"]
    assert (list(nodes), node["gpus"], jobs, job) == (["node01"], 8, [], None)
    assert imports(shared, kind) - before == (kind != "missing")
    shared.wait(lambda: shared.run("sh", "-c", "grep -qs 'pyslurm_chil[d]' /proc/*/cmdline").returncode, "its end", 10)


def test_json_stays_alone_on_stdout(shared):
    line = install(shared, "exits")
    shared.health_check("node01")
    ran = shared.gpuhc("status", "--json")
    assert (ran.returncode, ran.stderr) == (0, f"gpuhc: {line}\n")
    assert [node["node"] for node in json.loads(ran.stdout)["nodes"]] == ["node01"]


def test_doctor_reports_it_and_a_folder_that_others_can_write(shared):
    line = install(shared, "another-release")
    (shared.dir / "another-release").chmod(0o777)
    ran = shared.gpuhc("doctor", "--json", on="node01")
    found = [(f["check"], f["status"], f["summary"]) for f in report(ran)["findings"]]
    assert ("pyslurm", "warning", line) in found and ran.stderr == ""
    summary = f"gpuhc uses {shared.dir}/another-release as root, but others can write it"
    assert ("permissions", "failure", summary) in found


def test_with_little_time_left_it_is_not_tried(shared):
    install(shared, "hangs-at-import")
    before = imports(shared, "hangs-at-import")
    (node,), _, said = slurm_reads.finish(slurm_reads.start(shared, "node node01", seconds=4))
    assert (node["flags"], said, imports(shared, "hangs-at-import")) == (["IDLE"], [], before)


def test_healthy_hooks_never_load_it_and_the_others_drain_and_log_it_once_an_hour(cluster):
    cluster.configure(recovery={"auto": False})
    cluster.configure(healthcheck={"diag_level": 0}, epilog={"diag_level": 0})
    cluster.health_check("node01")  # the first of a boot asks Slurm
    line = install(cluster, "exits")
    healthy = [job_hook(cluster, "prolog"), job_hook(cluster, "epilog"), cluster.health_check("node01")]
    assert [ran.returncode for ran in healthy] == [0, 0, 0] and imports(cluster, "exits") == 0
    break_node(cluster)
    assert cluster.health_check("node01").stderr == ""
    assert imports(cluster, "exits") > 1 and logged(cluster) == [line]
    os.utime(cluster["node01"].dir / "state/pyslurm-fallback", (1, 1))
    cluster.health_check("node01")
    assert logged(cluster) == [line, line]


def test_an_outage_is_not_laid_to_it_and_costs_its_time_once(make_cluster):
    cluster = make_cluster(nodes=1, conf=["MessageTimeout=6"])
    install(cluster, "hangs-in-a-call")
    cluster.signal_daemon("slurmctld", signal.SIGSTOP)
    (answer,), (took,), said = slurm_reads.finish(slurm_reads.start(cluster, "node node01"))
    assert "sinfo failed" in answer["error"] and said == [] and took < 12
    assert imports(cluster, "hangs-in-a-call") == 1


def test_a_misspelt_client_is_refused(shared):
    shared.configure(slurm={"client": "pyslrum"})
    ran = shared.gpuhc("status")
    assert ran.returncode == 3 and 'slurm.client: "pyslrum" is not one of cli, pyslurm; did you mean' in ran.stderr
