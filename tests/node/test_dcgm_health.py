import pytest

from slurm_gpuhealth.sim.models import become
from tests.helpers import check, look_once, set_dcgm, troubles


@pytest.fixture(params=["pydcgm", "no-bindings", "broken-bindings"])
def node(sandbox, request):
    bindings = sandbox["node01"].dir / "bindings/pydcgm.py"
    if request.param == "no-bindings":
        bindings.unlink()
    elif request.param == "broken-bindings":
        bindings.write_text("import logger\n")  # as DCGM 4.5.0 ships them
    yield sandbox
    assert bool(sandbox["node01"].calls("dcgmi health")) or request.param == "pydcgm"


def test_watches_are_set_once_keep_those_of_others_and_leak_no_group(node):
    set_dcgm(node["node01"], watches=0x200)
    for _ in range(3):
        look_once(node)
    dcgm = node["node01"].hardware.dcgm
    assert (dcgm.watches, dcgm.times_set, dcgm.groups) == (0x3D3, 1, 0)
    node["node01"].boot()
    look_once(node)
    assert node["node01"].hardware.dcgm.times_set == 2


def test_ok_warning_and_failure_on_the_right_gpus(node):
    look_once(node)
    machine = node["node01"]
    machine.inject("dcgm-renumbered")
    machine.inject("power-capped", 0)
    machine.inject("xid31", 0)
    assert troubles(check(node)) == []
    machine.inject("dcgm-sees-link-errors", 2)
    assert troubles(check(node)) == [("dcgm_health", "failure", 2)]


def test_what_dcgm_reports_for_ever_on_a_healthy_node_is_no_warning(node):
    machine = node["node01"]
    for fault in ("nvlink-few-errors", "driver-old", "imex-stopped"):
        machine.inject(fault, 1)
    look_once(node)
    assert troubles(check(node)) == []


def test_a_bit_error_rate_is_a_failure_only_above_the_limit(node):
    set_dcgm(node["node01"], version="4.5.3")
    look_once(node)
    node["node01"].inject("few-bit-errors", 1)
    node["node01"].inject("bit-errors", 2)
    assert troubles(check(node)) == [("dcgm_health", "failure", 2)]


def test_a_warning_of_dcgms_is_one(node):
    look_once(node)
    node["node01"].inject("dcgm-sees-replays", 1)
    assert troubles(check(node)) == [("dcgm_health", "warning", 1)]


def test_cards_without_a_bridge_are_healthy_even_if_another_tool_watches_their_links(node):
    with node["node01"].changing() as hardware:
        become(hardware, "a100-pcie")
    look_once(node)
    assert not node["node01"].hardware.dcgm.watches & 0x2
    set_dcgm(node["node01"], watches=0xFFFFFFFF)
    assert troubles(check(node)) == []


@pytest.mark.parametrize("fault", ["dcgm-engine-down", "dcgm-hang"])
def test_an_engine_that_does_not_answer_is_unknown(node, fault):
    node.configure(healthcheck={"deadline": "9s"})
    node["node01"].inject(fault)
    assert troubles(check(node)) == [("dcgm_health", "unknown", None)]


def test_a_dry_run_sets_no_watches(sandbox):
    sandbox.configure(dry_run=True)
    look_once(sandbox)
    assert sandbox["node01"].hardware.dcgm.times_set == 0
