import json

import pytest

from slurm_gpuhealth.model.load import TESTS
from tests import helpers


def suite(sandbox, *tests, args=()):
    sandbox.configure(suites=[{"name": "mine", "tests": list(tests), "duration": "2s"}])
    return helpers.check(sandbox, "--suite", "mine", *args)


def start_held(sandbox):
    with sandbox["node01"].changing() as hardware:
        hardware.load_holds = True
    sandbox.configure(suites=[{"name": "mine", "tests": ["probe"], "duration": "2s"}])
    checking = sandbox.start(
        "gpuhc", "check", "--json", "--suite", "mine", env=sandbox.env | {"SLURMD_NODENAME": "node01"}
    )
    sandbox.wait(lambda: sandbox["node01"].hardware.loaded, "the load")
    return checking


def test_a_healthy_node_passes_every_test_and_gives_its_speeds(sandbox):
    document = suite(sandbox, *TESTS)
    assert helpers.troubles(document) == []
    assert {speed["metric"].partition(".")[0] for speed in document["speeds"]} == set(TESTS)
    assert len([speed for speed in document["speeds"] if speed["metric"] == "probe.bf16"]) == 8


@pytest.mark.parametrize(
    ("fault", "metric", "status"), [("slow", "probe.bf16", "failure"), ("slow-pcie", "probe.h2d_pinned", "warning")]
)
def test_a_slow_gpu_is_named_only_after_a_repeat(sandbox, fault, metric, status):
    sandbox["node01"].inject(fault, 5)
    document = suite(sandbox, "probe")
    assert helpers.troubles(document)[0] == ("speed", status, 5) and metric in document["findings"][0]["related"]
    assert len(sandbox["node01"].calls("probe")) > 1


@pytest.mark.parametrize("test", ["probe", "gpu_burn"])
def test_wrong_results_name_the_gpu_among_those_chosen(sandbox, test):
    sandbox["node01"].inject("bad-memory", 6)
    assert helpers.failures(suite(sandbox, test, args=["--gpus", "2,6"])) == [(test, 6)]


def test_the_datasheet_catches_a_node_whose_gpus_are_all_slow(sandbox):
    with sandbox["node01"].changing() as hardware:
        for gpu in hardware.gpus:
            gpu.speed = 0.2
    assert {code for code, _ in helpers.failures(suite(sandbox, "probe"))} == {"slow"}


def test_what_shows_only_under_load_is_sampled(sandbox):
    sandbox["node01"].inject("overheats", 1)
    sandbox["node01"].inject("pcie-downgrades", 4)
    assert helpers.check(sandbox)["status"] == "ok"
    checking, samples = start_held(sandbox), set()
    sandbox.wait(lambda: samples.update(sandbox.processes("node01", "activity")) or len(samples) > 3, "samples")
    with sandbox["node01"].changing() as hardware:
        hardware.load_holds = False
    document = json.loads(checking.communicate(timeout=60)[0])
    assert helpers.failures(document) == [("under-load", 1), ("under-load", 4)]
    assert [(gpu["clock"], gpu["pcie_generation"]) for gpu in document["under_load"][3:5]] == [(1755, 5), (1755, 3)]


def test_a_fatal_xid_stops_the_test_and_nothing_of_it_is_left(sandbox):
    checking = start_held(sandbox)
    sandbox["node01"].inject("xid79", 3)
    assert helpers.failures(json.loads(checking.communicate(timeout=60)[0])) == [("xid79", 3)]
    assert not sandbox.processes("node01", helpers.LOAD_PROBE)


def test_a_missing_tool_is_unknown_if_the_suite_needs_it_and_skipped_if_not(sandbox):
    sandbox.configure(paths=dict.fromkeys(("gpu_burn", "gpu_fryer", "nvbandwidth")))
    assert helpers.troubles(suite(sandbox, "gpu_burn")) == [("load", "unknown", None)]
    document = helpers.check(sandbox, "--suite", "burn-in")
    assert document["status"] == "ok" and "gpu_burn is not installed" in [f["summary"] for f in document["findings"]]
    assert helpers.steps(sandbox["node01"]) == ["-r 4"] and sandbox["node01"].calls("probe") == ["probe 1800"]


def test_the_image_suite_asks_for_no_mount_or_port_and_the_boot_suite_does_with_no_load(sandbox):
    sandbox.configure(host={"mounts": ["/no/such/mount"]}, expect={"ib_ports": 8})
    assert helpers.check(sandbox, "--suite", "boot")["status"] == "failure"
    assert sandbox["node01"].calls("dcgmi diag -r 1") and not sandbox["node01"].calls("probe")
    assert helpers.check(sandbox, "--suite", "image")["status"] == "ok"
    assert sandbox["node01"].calls("probe") == ["probe 10"]


def test_no_load_is_put_beside_a_job(sandbox):
    assert helpers.job_hook(sandbox, "prolog").returncode == 0
    assert suite(sandbox, "probe")["findings"][0]["summary"] == "not tested: job 7 is on the node"


def test_an_unknown_suite_gets_the_names_of_those_that_exist(sandbox):
    ran = sandbox.gpuhc("check", "--suite", "burn", on="node01")
    assert (ran.returncode, ran.stderr) == (3, "gpuhc: there is no suite 'burn'; the suites are image, boot, burn-in\n")
