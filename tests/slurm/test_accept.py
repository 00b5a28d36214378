"""gpuhc accept on real Slurm."""

import json

from tests import helpers

SUITE = {"name": "delivery", "level": 2, "tests": ["probe"], "if_installed": ["gpu_burn"], "duration": "30s"}


def sheet_of(cluster, name, folder="sheets"):
    path = cluster.dir / f"work/{folder}/{name}.json"
    return json.loads(path.read_text()), path.with_suffix(".html").read_text()


def results(sheet):
    return {test["name"]: test["result"] for test in sheet["tests"]}


def test_the_acceptance_of_four_nodes_of_which_one_is_slow(make_cluster):
    cluster = make_cluster(nodes=4)
    cluster.configure(suites=[SUITE], paths={"gpu_burn": None})
    cluster["node03"].inject("slow", 5)
    (dmi := cluster["node01"].dir / "sys/class/dmi/id").mkdir(parents=True)
    (dmi / "product_serial").write_text("S4711X\n")
    ran = cluster.gpuhc("accept", "node[01-04]", "--suite", "delivery", "--output", "sheets")
    assert ran.returncode == 2, ran.stdout + ran.stderr
    summary = [line.split()[:2] for line in ran.stdout.partition("NODES")[2].splitlines()[1:3]]
    assert summary == [["node[01-02,04]", "passed"], ["node03", "failed"]], ran.stdout
    assert not any(cluster.node(name).drained for name in cluster.names)

    good, page = sheet_of(cluster, "node01")
    assert [gpu["serial"] for gpu in good["gpus"]] == [gpu.serial for gpu in cluster["node01"].hardware.gpus]
    assert good["system"]["serial"] == "S4711X" and "S4711X" in page
    assert all(good["versions"][key] for key in ("driver", "kernel", "dcgm", "torch", "gpuhc"))
    passed = ("checks before", "fabric", "dcgmi diag", "dcgmi diag: memory", "probe", "checks after")
    assert results(good).items() >= {**dict.fromkeys(passed, "passed"), "gpu_burn": "skipped"}.items()
    assert good["gpus"][7]["serial"] in page and good["gpus"][7]["vbios"] in page

    slow, page = sheet_of(cluster, "node03")
    assert [name for name, result in results(slow).items() if result == "failed"] == ["probe"]
    bf16 = {s["gpu"]: (s["value"], s["peers"], s["status"]) for s in slow["speeds"] if s["metric"] == "probe.bf16"}
    assert (bf16[4], bf16[5]) == ((660, 660, "ok"), (528, 660, "failure"))
    assert [(s["value"], s["peers"]) for s in slow["speeds"] if s["metric"] == "pair.all_reduce"] == [(46, 46)]
    assert "-20.0%" in page and f"(serial {slow['gpus'][5]['serial']})" in page
    assert helpers.events(cluster, "accept") == ["passed the acceptance test, with the suite delivery"]
    assert "failed the acceptance test, with the suite delivery: slow gpu5" in cluster.gpuhc("history", "node03").stdout

    # The failure stands as a warning until the node passes a bench.
    assert "accept-slow gpu5 failed" in cluster.node("node03").comment and not cluster.node("node01").comment
    cluster.health_check("node03")
    assert cluster.node("node03").comment.count("accept-slow") == 1
    with cluster["node03"].changing() as hardware:
        hardware.gpus[5].speed = 1
    assert cluster.gpuhc("bench", "node03").returncode == 0 and not cluster.node("node03").comment

    again = cluster.gpuhc("accept", "node03", "--suite", "delivery", "--output", "sheets")
    assert again.returncode == 3 and "an earlier sheet is never replaced" in again.stderr


def test_a_node_that_is_wrong_broken_or_busy_gets_a_sheet_that_shows_what_did_not_run(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.configure(suites=[{**SUITE, "level": 0}], recovery={"auto": False})
    cluster["node01"].inject("silent-fp64", 2)
    cluster.health_check("node02")
    cluster["node02"].inject("off-the-bus", 3)
    helpers.start_job(cluster, "node03")
    ran = cluster.gpuhc("accept", "node[01-03]", "--suite", "delivery", "--output", "sheets", "--json")
    wrong, broken, busy = helpers.report(ran)["nodes"]
    states = [(node["result"], node["drained"]) for node in (wrong, broken, busy)]
    assert states == [("failed", True), ("failed", True), ("incomplete", False)]
    assert wrong["why"] == "probe: gpu2 its FP64 products differ from those of identical GPUs"
    assert [results(wrong)[name] for name in ("fabric", "gpu_burn", "checks after")] == ["incomplete", *["not run"] * 2]
    assert not cluster.node("node01").comment
    assert broken["gpus_as_of"] and cluster["node02"].hardware.gpus[3].serial in sheet_of(cluster, "node02")[1]
    assert set(results(broken).values()) == {"failed", "not run"}
    assert set(results(busy).values()) == {"incomplete", "not run"} and "it has jobs" in busy["why"]
