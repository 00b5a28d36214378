from tests.helpers import replace_python, report


def problems(cluster):
    return {
        (f["check"], f["status"]): f"{f['summary']}: {f['fix']}"
        for f in report(cluster.gpuhc("doctor", "--json", on="node01"))["findings"]
    }


def test_a_node_set_up_as_the_manual_says_is_in_order(make_cluster):
    cluster = make_cluster(nodes=1, health_check_interval=600)
    # Whoever owns the checkout that the tests run from is no matter here.
    assert {
        key: text for key, text in problems(cluster).items() if str(cluster.dir) in text or key[0] != "permissions"
    } == {}


def test_mistakes_in_slurm_conf(make_cluster):
    wrong = [
        "Prolog=/bin/true",
        "PrologFlags=Serial",
        "SchedulerParameters=sched_interval=1",
        "HealthCheckNodeState=ALLOC,MIXED",
        "PrologEpilogTimeout=20",
        *("SuspendProgram=/bin/true", "ResumeProgram=/bin/true", "SuspendTime=9000"),
        "SlurmctldParameters=idle_on_node_suspend",
    ]
    cluster = make_cluster(nodes=1, conf=wrong)
    cluster.configure(recovery={"repairs": ["reboot"]})
    found = problems(cluster)
    assert {key for key in found if key[0] != "permissions"} == {
        ("Prolog", "failure"),
        ("PrologFlags", "warning"),
        ("SchedulerParameters", "warning"),
        ("HealthCheckInterval", "failure"),
        ("HealthCheckNodeState", "failure"),
        ("PrologEpilogTimeout", "failure"),
        ("ResumeTimeout", "warning"),
        ("SuspendExcStates", "warning"),
        ("SlurmctldParameters", "warning"),
    }
    assert "link /bin/true into prolog.d" in found["Prolog", "failure"]
    assert "slow epilog" in found["PrologEpilogTimeout", "failure"]
    ran = cluster.gpuhc("doctor", on="node01")
    assert ran.returncode == 2 and "add nohold_on_prolog_fail" in ran.stdout


def test_mistakes_on_the_node(cluster):
    for fault in ("dcgm-no-plugins", "persistence-off"):
        cluster["node01"].inject(fault)
    (cluster["node01"].dir / "bin/nvidia-smi").unlink()
    replace_python(cluster, "echo No module named slurm_gpuhealth >&2; exit 1")
    (cluster.dir / "etc/epilog").chmod(0o777)
    cluster.configure(dry_run=True, expect={"gpus": None}, dcgm={"ignore_errors": [25, 52]})
    found = problems(cluster)
    assert "install datacenter-gpu-manager-4-cudaN" in found["diag", "failure"]
    assert "nvidia-persistenced" in found["persistence", "warning"]
    assert found["dcgm.ignore_errors", "warning"].startswith("52 means bad hardware")
    assert "No module named" in found["hooks", "failure"]
    assert f"{cluster.dir}/etc/epilog as root, but others can write it" in cluster.gpuhc("doctor", on="node01").stdout
    assert {("nvidia-smi", "warning"), ("dry_run", "warning"), ("expect.gpus", "warning")} <= found.keys()
