"""The summary of a dry run, against what happens when it is turned off."""

from tests.helpers import cancel, report, srun, start_job


def summary(cluster, *args):
    return report(cluster.gpuhc("history", "--dry-run", "--summary", "--json", *args))


def test_a_dry_run_predicts_what_drains_when_it_is_turned_off(make_cluster):
    cluster = make_cluster(nodes=5, conf=["PartitionName=few Nodes=node[01,05]"])
    cluster.configure(dry_run=True, fleet={"max_drains": 1}, dcgm={"health": False}, recovery={"auto": False})
    cluster.configure(healthcheck={"diag_level": 0}, nodes=[{"match": "node[03-04]", "expect": {"gpus": 9}}])

    def health_checks(*names):
        for name in names or cluster.names:
            cluster.health_check(name)

    # The week: an XID under a job, another that a reboot clears, and a wrong setting on two nodes.
    hit = start_job(cluster, gpus=8)
    cluster["node01"].inject("xid79", 3)
    cluster["node02"].inject("double-bit-error", 1)
    health_checks()
    cancel(cluster, hit)
    assert srun(cluster, node="node02", gpus=2).returncode == 0
    cluster["node02"].boot()
    health_checks("node02")
    assert srun(cluster, node="node02").returncode == 0
    cluster["node05"].log(f"NVRM: Xid (PCI:{cluster['node05'].hardware.gpus[0].address}): 119, Timeout waiting for GSP")

    found = summary(cluster, "--since", "7d")
    would = {row["node"]: row for row in found["would_drain"]}
    assert sorted(would) in (["node01", "node02", "node03"], ["node01", "node02", "node04"])
    assert would["node01"]["reasons"][0].startswith("gpuhc: xid79 gpu3") and would["node01"]["jobs_hit"] == [int(hit)]
    assert would["node02"]["jobs_kept_off"] == [int(hit) + 1]
    assert 0 < found["totals"]["job_gpu_hours"] < would["node02"]["gpu_hours_out"]
    assert [row["why"] for row in found["held_back"]] == ["fleet.max_drains (1) is reached"]
    effects = {row["node"]: row["effect"] for row in found["going_live"]}
    assert effects == {"node01": "drains", "node03": "drains", "node04": "held-back", "node05": "drains"}

    ran = cluster.gpuhc("history", "--dry-run", "--summary", "--partition", "few")
    assert ran.returncode == 0 and "2 nodes will drain" in ran.stdout and "node02" not in ran.stdout
    assert {event["node"] for event in report(cluster.gpuhc("history", "--json"))["events"]} >= set(would)
    assert not any(cluster.node(name).drained for name in cluster.names)

    cluster.configure(dry_run=False)
    health_checks()
    drained = {name: state.reason for name in cluster.names if (state := cluster.node(name)).drained}
    assert drained == {row["node"]: row["reason"] for row in found["going_live"] if row["effect"] == "drains"}
