"""What DCGM reports on healthy servers, and the real faults of the same kinds."""

import json

import pytest

from slurm_gpuhealth.node.selftest import saved
from slurm_gpuhealth.sim.models import become
from tests.helpers import check, look_once, set_dcgm, troubles


def with_cards(sandbox, model="l40s"):
    with sandbox["node01"].changing() as hardware:
        become(hardware, model)
    return sandbox["node01"]


def statuses(sandbox, level):
    return {status for _, status, _ in troubles(check(sandbox, "--level", level))}


@pytest.mark.parametrize("version", ["3.1.8", "4.6.0"])
def test_dcgm_is_asked_to_test_a_card_that_it_does_not_list(sandbox, version):
    set_dcgm(sandbox["node01"], version=version, lists_the_model=False)
    assert troubles(check(sandbox, "--level", "3")) == []
    sandbox["node01"].inject("bad-memory", 1)
    assert troubles(check(sandbox, "--level", "3")) == [("diag", "failure", 1)]


def test_the_sites_parameters_reach_dcgm_and_a_test_that_they_turn_off_is_no_pass(sandbox):
    sandbox.configure(dcgm={"parameters": ["diagnostic.is_allowed=false"]})
    assert troubles(check(sandbox, "--level", "3")) == [("proof", "unknown", None)]
    sandbox.configure(dcgm={"parameters": ["pcie.no_such_thing=1"]})
    (finding,) = check(sandbox, "--level", "1")["findings"]
    assert finding["status"] == "unknown" and "has no parameter 'no_such_thing'" in finding["summary"]


def test_an_ignored_error_is_ignored_by_the_diag_the_watches_and_explain(sandbox):
    machine = sandbox["node01"]
    look_once(sandbox)
    machine.inject("bit-errors", 3)
    output = sandbox.dir / "work/diag.json"
    output.write_text(sandbox.run(str(machine.dir / "bin/dcgmi"), "diag", "-r", "2", "-j").stdout)
    assert troubles(check(sandbox, "--level", "2")) == [("dcgm_health", "failure", 3), ("diag", "failure", 3)]
    assert sandbox.gpuhc("explain", str(output), "--exit-code", "205").returncode == 2
    sandbox.configure(dcgm={"ignore_errors": [119]}, recovery={"required_tests": ["pcie"]})
    assert troubles(check(sandbox, "--level", "2")) == []
    assert sandbox.gpuhc("explain", str(output), "--exit-code", "205").returncode == 0


def test_a_harmless_bit_error_rate_passes_the_diag(sandbox):
    set_dcgm(with_cards(sandbox, "b200"), version="4.5.3")
    sandbox["node01"].inject("few-bit-errors", 3)
    sandbox.configure(recovery={"required_tests": ["pcie"]})
    assert troubles(check(sandbox, "--level", "2")) == []


def test_the_generation_of_an_older_server_is_no_fault_and_a_link_below_it_is(sandbox):
    machine = with_cards(sandbox)
    machine.inject("older-server")
    assert troubles(check(sandbox, "--level", "2")) == []
    with machine.changing() as hardware:
        hardware.gpus[2].pcie_generation_under_load = 1
    assert troubles(check(sandbox, "--level", "2")) == [("diag", "warning", 2)]


def test_peer_copies_that_fail_between_all_cards_are_a_setting_unless_they_once_worked(sandbox):
    machine = with_cards(sandbox)
    machine.inject("iommu")
    assert statuses(sandbox, "2") == {"warning"}
    with machine.changing() as hardware:
        for gpu in hardware.gpus:
            gpu.peer_copies_fail = False
    look_once(sandbox)
    sandbox.configure(epilog={"diag_level": 2})
    sandbox.hook("epilog", "node01", SLURM_JOB_ID="7", SLURM_JOB_GPUS="0,1,2,3,4,5,6,7", SLURM_JOB_EXIT_CODE="256")
    machine.inject("iommu")
    assert statuses(sandbox, "2") == {"failure"}
    sandbox.configure(dcgm={"parameters": ["pcie.test_p2p_on=false"]})
    assert statuses(sandbox, "2") == set()


def test_selftest_replays_an_ignored_error_as_the_hooks_judge_it(sandbox):
    sandbox["node01"].inject("persistence-off", 1)
    sandbox.configure(dcgm={"ignore_errors": [29]})
    file = sandbox.dir / "work/saved.json"
    sandbox.gpuhc("selftest", "--save", str(file), on="node01")
    replayed, _ = saved.replayed_and_expected(json.loads(file.read_text()))
    assert troubles(check(sandbox, "--level", "1")) == [("persistence", "warning", 1)]
    assert [f["check"] for f in replayed["findings"] if f["status"] != "ok"] == ["persistence"]


def test_a_corrupt_inforom_is_a_warning_for_dcgm_too(sandbox):
    sandbox["node01"].inject("inforom-corrupt", 1)
    assert troubles(check(sandbox, "--level", "1")) == [("inforom", "warning", 1), ("diag", "warning", 1)]


def test_a_t4_that_has_been_wider_fails_the_diag_when_it_stays_narrow(sandbox):
    machine = with_cards(sandbox, "t4")
    with machine.changing() as hardware:
        hardware.gpus[1].width = 16
    look_once(sandbox)
    machine.inject("pcie-narrow", 1)
    assert troubles(check(sandbox, "--level", "2")) == [("diag", "failure", 1)]
