"""Names that differ before their end. Slurm 22.05 refuses a node list with any text after its last bracket."""

from random import Random

import pytest

from slurm_gpuhealth.fleet.selection import fold_for_slurm
from tests.helpers import report

FOLDED = {"gpu[1-2]-ib": ("gpu1-ib", "gpu2-ib"), "r[1-2]n08": ("r1n08", "r2n08")}


@pytest.fixture(params=FOLDED)
def pair(make_cluster, request):
    cluster = make_cluster(nodes=FOLDED[request.param], minors=(0, 1))
    cluster.configure(epilog={"diag_level": 0}, recovery={"auto": False})
    cluster.folded = request.param
    return cluster


def test_hang_reaches_a_job_on_them_and_status_shows_that_they_wait_for_it(pair):
    job = pair.run("sbatch", "--parsable", "-N2", "--gres=gpu:1", "--wrap=srun sleep 600").stdout.strip()
    pair.wait(lambda: f"{job}.0" in pair.run("squeue", "-s", "-h", "-o%i").stdout, "the job's step")
    examined = pair.gpuhc("hang", job, "--seconds=1", "--json")
    assert "verdict" in report(examined) and "no answer" not in examined.stdout, examined
    assert pair.gpuhc("drain", pair.folded, "--reason", "fan").returncode == 0
    waiting = [node["waiting"] for node in report(pair.gpuhc("status", "--json"))["nodes"]]
    assert [([one["id"] for one in node["jobs"]], node["idle_gpus"]) for node in waiting] == [([job], 1)] * 2


def test_slurm_takes_the_list_that_preflight_says_to_exclude(pair):
    for name in pair.names:
        pair[name].inject("slow", 0)
    allocation = ["salloc", "-Q", "-N2", "--gres=gpu:2", "gpuhc", "preflight"]
    exclude = report(pair.run(*allocation, "--json"))["exclude"]
    assert pair.scontrol("show", "hostnames", exclude).split() == pair.names
    assert pair.run(*allocation).stdout.endswith(f" --exclude={exclude}\n")


def test_they_are_drained_and_requalified(pair):
    for name in pair.names:
        pair[name].inject("xid95")
        pair.health_check(name)
    assert all(pair.node(name).reason.startswith("gpuhc: xid95") for name in pair.names)
    ran = pair.gpuhc("requalify", pair.folded, "--repair", "reset")
    assert ran.returncode == 0 and not any(pair.node(name).drained for name in pair.names), ran


def test_slurm_reads_any_folded_list_as_the_names_that_went_in(cluster):
    forms = [
        "n{0}",
        "n{0:03}",
        "gpu{0}-ib",
        "r{0}n{1:02}",
        "r{0}n{1}.ib",
        "x{0}c{1}s{2}b0n0",
        "ip-10-0-{0}-{1}",
        "head",
    ]
    random = Random(1)
    for _ in range(40):
        used = random.sample(forms, 3)
        names = {random.choice(used).format(*random.choices(range(8, 12), k=3)) for _ in range(random.randint(1, 40))}
        assert sorted(cluster.scontrol("show", "hostnames", fold_for_slurm(names)).split()) == sorted(names)
