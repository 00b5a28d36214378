"""The manual's procedures, run from their pages."""

import pytest

from tests import helpers
from tests.manual import PAGES, ROOT, Procedure, blocks

FOUR_GPUS = (0, 1, 2, 3)


@pytest.fixture
def follow():
    begun = []

    def follow(cluster, page, stand_ins=None):
        cluster.configure(healthcheck={"diag_level": 0}, epilog={"diag_level": 0}, recovery={"auto": False})
        begun.append(Procedure(cluster, page, stand_ins or {}))
        return begun[-1]

    yield follow
    assert [(page.commands, page.settings) for page in begun] == [([], [])] * len(begun), "a step was left out"


def check_all(cluster):
    for name in cluster.names:
        cluster.health_check(name)


def test_every_procedure_that_shows_output_is_followed_here():
    pages = [page for page in PAGES if page.parent.name in ("start", "how-to") and blocks(page, "console")]
    tests = (ROOT / "tests/slurm/test_procedures.py").read_text()
    assert pages and [page for page in pages if f'"{page.parent.name}/{page.name}"' not in tests] == []


def test_install(make_cluster, follow):
    cluster = make_cluster(nodes=1, minors=FOUR_GPUS, health_check_interval=600)
    page = follow(cluster, "start/install.md", {"/etc/gpuhc": f"{cluster.dir}/first"})
    page.run("selftest")
    page.run("setup", adding=f"--dir {cluster.dir}/first")
    cluster.configure(dry_run=True)
    page.run("doctor", exit_code=1)


def test_go_live(make_cluster, follow):
    cluster = make_cluster(nodes=2, minors=FOUR_GPUS)
    page = follow(cluster, "how-to/go-live.md")
    cluster.configure(dry_run=True)
    cluster["node02"].inject("off-the-bus", 3)
    check_all(cluster)
    page.run("history --dry-run --summary")
    page.configure()
    page.run("requalify")
    assert not cluster.node("node02").drained
    page.configure()
    check_all(cluster)
    page.run("status", exit_code=2)


def test_answer_a_page_and_the_job_that_the_fault_hit(cluster, follow):
    (cluster.dir / "records").mkdir(0o755)
    cluster.configure(jobs={"record_dir": str(cluster.dir / "records")})
    job = helpers.start_job(cluster, gpus=8)
    owner = follow(cluster, "jobs/failed-job.md", {"4711": job})
    page = follow(cluster, "how-to/answer-a-page.md")
    helpers.break_node(cluster)
    helpers.cancel(cluster, job)
    cluster.wait(lambda: list((cluster.dir / "records").rglob("node01.*.json")), "the job's record")
    owner.run("job", exit_code=2)
    page.run("status", exit_code=2)
    page.run("history")
    page.run("requalify")
    page.run("drain")


def test_upgrade_drivers(make_cluster, follow):
    cluster = make_cluster(nodes=3, minors=(0,), health_check_interval=600)
    page = follow(cluster, "how-to/upgrade-drivers.md")
    upgrade = f"{cluster.dir}/bin/inject $SLURMD_NODENAME driver-other"
    helpers.write_script(cluster.dir / "work/upgrade-driver.sh", upgrade)
    page.run("maintain node01")
    page.run("maintain")
    check_all(cluster)
    page.run("doctor")


def test_accept_nodes(make_cluster, follow):
    cluster = make_cluster(nodes=3)
    page = follow(cluster, "how-to/accept-nodes.md")
    cluster.configure(paths=dict.fromkeys(("gpu_burn", "gpu_fryer", "all_reduce_perf", "nvbandwidth")))
    cluster["node02"].inject("slow", 5)
    page.run("drain")
    page.run("accept", exit_code=2)
    assert (cluster.dir / "work/delivery-7/node02.html").exists()
    page.run("requalify --force")
    assert [name for name in cluster.names if cluster.node(name).drained] == ["node02"]


def test_rma(cluster, follow):
    machine = cluster["node01"]
    page = follow(cluster, "how-to/rma.md", {"SERIAL": machine.hardware.gpus[2].serial})
    cluster.health_check("node01")
    helpers.break_node(cluster, "remap-failed")
    page.run("status", exit_code=2)
    page.run("rma")
    page.run("note")
    with machine.changing() as hardware:
        gpu = hardware.gpus[2]
        gpu.uuid, gpu.serial, gpu.remap_failed = gpu.uuid[:-4] + "beef", "1659999999999", False
    machine.boot()
    cluster.health_check("node01")
    page.run("requalify")
    assert helpers.steps(machine)[-1] == "-r 4"
    page.run("history --serial")


def test_shared_nodes(cluster, follow):
    page = follow(cluster, "how-to/shared-nodes.md")
    page.configure()
    cluster.configure(recovery={"auto": True})
    helpers.start_job(cluster)
    cluster["node01"].inject("double-bit-error", 3)
    cluster.health_check("node01")
    cluster.wait(lambda: helpers.events(cluster, "withhold") and not cluster.node("node01").drained, "the resume")
    cluster.health_check("node01")
    page.run("status", exit_code=1)


def test_cpu_nodes(make_cluster, follow):
    cluster = make_cluster(nodes=1, minors=(0,), conf=helpers.absent("node02", ""))
    page = follow(cluster, "how-to/cpu-and-cloud-nodes.md")
    page.configure()
    page.run("config show")


def test_racks(sandbox, follow):
    page = follow(sandbox, "how-to/racks.md")
    sandbox["node01"].inject("rack")
    page.configure()
    helpers.look_once(sandbox)
    sandbox["node01"].inject("double-bit-error", 2)
    page.run("check", exit_code=2)


def test_leave_nhc(make_cluster, follow):
    cluster = make_cluster(nodes=1, minors=(0,))
    page = follow(cluster, "how-to/leave-nhc.md", {"/etc/nhc/": ""})
    (cluster.dir / "work/nhc.conf").write_text("* || check_fs_mount_rw -f /\n* || check_ps_service -u root sshd\n")
    helpers.drain_as_someone_else(cluster, "NHC: check_nvsmi_healthmon failed")
    page.run("config from-nhc")
    page.run("config check")
    page.run("requalify --take-over")


def test_monitor(make_cluster, follow):
    cluster = make_cluster(nodes=2)
    folders = dict.fromkeys(("/var/lib/prometheus/node-exporter", "/var/www"), str(cluster.dir / "work"))
    page = follow(cluster, "how-to/monitor.md", folders)
    page.configure()
    helpers.break_node(cluster)
    cluster.wait((cluster.dir / "work/gpuhc.prom").exists, "the metrics")
    page.settings.pop()  # Slack, which test_notifications.py has
    page.run("report --output")
    page.run("report --week")


def test_busy_clusters(make_cluster, follow):
    (lines,) = (block for block in blocks(ROOT / "docs/how-to/busy-clusters.md", "") if "PreemptType" in block)
    conf = [line for line in lines.splitlines() if "..." not in line]
    cluster = make_cluster(nodes=2, minors=(0,), conf=conf, health_check_interval=600)
    page = follow(cluster, "how-to/busy-clusters.md", {"node[17-18]": "node[01-02]"})
    cluster.configure(recovery={"auto": True})
    page.configure()
    page.run("doctor")
    cluster.configure(nodes=[{"match": "node01", "sweep": {"every": "1s"}}])
    helpers.tend(cluster, lambda: helpers.events(cluster, "gap-test"), "a gap test")
    cluster.wait(lambda: not cluster.run("squeue", "-ah").stdout, "its end")
    page.run("history")

    page.run("advise")
    page.run("scontrol create reservation")
    page.configure()
    page.run("requalify")


def test_upgrade_or_remove(make_cluster, follow):
    cluster = make_cluster(nodes=2, minors=(0,), health_check_interval=600)
    page = follow(cluster, "how-to/upgrade-or-remove.md", {"/etc/gpuhc": str(cluster.dir / "etc")})
    check_all(cluster)
    page.run("doctor")
    page.run("uninstall")
