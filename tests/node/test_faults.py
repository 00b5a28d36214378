"""Every passive check against its fault, and against what looks like its fault on a healthy node."""

import pytest

from slurm_gpuhealth.checks import nvml  # noqa: F401 - it registers the checks
from slurm_gpuhealth.checks.registry import GPU_CHECKS
from slurm_gpuhealth.sim.models import MODELS, become
from tests.helpers import check, job_hook, look_once, troubles

PORT = "mlx5_7/1"  # the one beside GPU 5
# The fault on GPU 5, what it gives, and its look-alike. With None, that is the node as it stands.
CASES = [
    ("lost", ("gpu_lost", "failure", 5), "driver-old"),
    ("ecc", ("ecc", "failure", 5), "repaired-long-ago"),
    ("correctable-storm", ("ecc_growth", "warning", 5), "correctable-few"),
    ("remap-pending", ("row_remap", "failure", 5), "repaired-long-ago"),
    ("spare-pending", ("repair", "warning", 5), None),
    ("unrepairable", ("unrepairable", "failure", 5), "repaired-long-ago"),
    ("sram-threshold", ("sram", "failure", 5), None),
    ("pages-exhausted", ("retired_pages", "failure", 5), "pages-retired"),
    ("page-pending", ("retired_pages", "failure", 5), "pages-retired"),
    ("needs-reset", ("recovery_action", "failure", 5), None),
    ("needs-reboot", ("recovery_action", "failure", 5), None),
    ("needs-imex", ("recovery_action", "warning", 5), None),
    ("power-brake", ("slowdown", "failure", 5), "power-capped"),
    ("thermal-slowdown", ("slowdown", "failure", 5), "slowdown-blink"),
    ("driver-slowdown", ("slowdown", "warning", 5), "power-capped"),
    ("too-hot", ("temperature", "failure", 5), "warm"),
    ("power-limit-low", ("power_limit", "warning", 5), None),
    ("persistence-off", ("persistence", "warning", 5), None),
    ("inforom-corrupt", ("inforom", "warning", 5), None),
    ("vbios-other", ("vbios", "failure", 5), None),
    ("driver-other", ("driver_version", "failure", None), None),
    ("pcie-narrow", ("pcie_width", "failure", 5), None),
    ("pcie-replays", ("pcie_replays", "warning", 5), "pcie-few-replays"),
    ("nvlink-down", ("nvlink", "failure", 5), "nvlink-asleep"),
    ("nvlink-errors", ("nvlink_errors", "warning", 5), "nvlink-few-errors"),
    ("nvlink-recovery", ("nvlink_errors", "warning", 5), "nvlink-few-errors"),
    ("fabric-stuck", ("fabric", "failure", 5), None),
    ("fabric-route", ("fabric", "failure", 5), None),
    ("fabric-no-partition", ("fabric", "failure", 5), "fabric-configured"),
    ("fabric-degraded", ("fabric", "warning", 5), None),
    ("clique-other", ("clique", "failure", 5), "rack"),
    ("ib-down", ("ib_ports", "failure", PORT), None),
    ("ib-missing", ("ib_ports", "failure", PORT), None),
    ("ib-slow", ("ib_ports", "failure", PORT), None),
    ("ib-narrow", ("ib_pcie", "failure", PORT), None),
    ("ib-flapping", ("ib_flap", "failure", PORT), None),
    ("ib-errors", ("ib_errors", "warning", PORT), "ib-congested"),
    ("xid95", ("xid", "failure", 5), "xid31"),
    ("off-the-bus-at-load", ("kernel", "failure", 5), None),
    ("init-failure", ("kernel", "failure", 5), None),
    ("init-no-memory", ("kernel", "warning", 5), None),
    ("aer-fatal", ("kernel", "failure", 5), "aer-corrected"),
    ("bind-failure", ("kernel", "failure", 5), "bind-of-another"),
    ("port-error", ("kernel", "failure", 5), "port-error-corrected"),
    ("port-error-no-recovery", ("kernel", "failure", 5), None),
    ("firmware-fatal", ("kernel", "failure", None), "firmware-corrected"),
    ("uvm-fatal", ("kernel", "failure", None), "uvm-loaded"),
    ("teardown-after-fault", ("xid", "failure", 5), "teardown-after-crash"),
    ("drive-dead", ("kernel", "failure", "nvme3"), "drive-slow"),
    ("filesystem-stopped", ("kernel", "failure", "md0"), "image-damaged"),
    ("hung-in-driver", ("kernel", "warning", None), "hung-elsewhere"),
    ("oops-in-driver", ("kernel", "warning", None), "driver-warns"),
    ("amd-uncorrectable", ("kernel", "failure", "0000:2f:00.0"), "amd-correctable"),
    ("unknown-error", ("kernel_log", "unknown", None), "unknown-notice"),
    ("host-memory", ("kernel", "failure", None), None),
    ("host-memory-corrected", ("kernel", "warning", None), None),
    ("hca-dead", ("kernel", "failure", "0000:19:00.0"), "hca-notice"),
    ("sxid-fatal", ("sxid", "failure", "0000:07:00.0"), "sxid-harmless"),
]


def test_every_gpu_check_has_a_case():
    assert GPU_CHECKS.keys() <= {found[0] for _, found, _ in CASES}


@pytest.mark.parametrize(("fault", "found", "look_alike"), CASES, ids=[case[0] for case in CASES])
def test_the_fault_is_found_and_its_look_alike_is_not(sandbox, fault, found, look_alike):
    machine = sandbox["node01"]
    sandbox.configure(expect={"driver": "570.*", "vbios": ["1.0", "96.00.99.00.01"]}, dcgm={"health": False})
    machine.inject("ib")
    look_once(sandbox)
    if look_alike:
        machine.inject(look_alike, 2)
    assert troubles(check(sandbox)) == []
    machine.inject(fault, 5)
    assert troubles(check(sandbox)) == [found]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("old_driver", [False, True], ids=["new", "old"])
def test_a_healthy_node_of_each_model_is_healthy_before_and_after_it_has_learned(sandbox, model, old_driver):
    with sandbox["node01"].changing() as hardware:
        become(hardware, model)
        hardware.old_driver = old_driver and model not in ("b200", "gb200", "b300", "gb300")  # they came after it
    assert troubles(check(sandbox)) == []
    look_once(sandbox)
    assert troubles(check(sandbox, "--level", "3")) == []


def test_what_a_gpu_or_its_driver_does_not_support_is_shown_as_skipped(sandbox):
    with sandbox["node01"].changing() as hardware:
        become(hardware, "v100")
        hardware.gpus[1].ecc = False
    skipped = {entry["check"]: entry["gpus"] for entry in check(sandbox)["skipped"]}
    assert skipped.keys() == {
        "dcgm_health",
        "row_remap",
        "sram",
        "recovery_action",
        "fabric",
        "clique",
        "ecc",
        "ecc_growth",
    }
    assert (skipped["sram"], skipped["ecc"]) == (list(range(8)), [1])
    assert "ecc (gpu1)" in sandbox.gpuhc("check", on="node01").stdout


@pytest.mark.parametrize(
    ("margins", "temperature", "status"),
    [
        (True, 86, "ok"),
        (True, 88, "warning"),
        (False, 88, "warning"),
        (False, 89, "failure"),
        (None, 87, "ok"),
        (None, 88, "failure"),
    ],
)
def test_temperature_is_held_against_the_gpus_own_limits_or_88(sandbox, margins, temperature, status):
    with sandbox["node01"].changing() as hardware:
        hardware.gpus[0].margins, hardware.gpus[0].temperature = margins, temperature
    assert check(sandbox)["status"] == status


def test_an_old_driver_still_shows_slowdown_and_link_errors(sandbox):
    sandbox["node01"].inject("driver-old")
    sandbox.configure(dcgm={"health": False})
    look_once(sandbox)
    sandbox["node01"].inject("power-brake", 0)
    sandbox["node01"].inject("nvlink-errors", 1)
    assert troubles(check(sandbox)) == [("slowdown", "failure", 0), ("nvlink_errors", "warning", 1)]


def test_double_bit_pages_past_15_are_a_fault_only_while_they_grow(sandbox):
    sandbox["node01"].inject("pages-retired", 0)
    look_once(sandbox)
    with sandbox["node01"].changing() as hardware:
        hardware.gpus[0].retired[1] += 1
    assert troubles(check(sandbox)) == [("retired_pages", "failure", 0)]


def test_on_a_new_node_sxm_gpus_are_held_against_their_siblings_and_cards_are_not(sandbox):
    for fault in ("nvlink-down", "pcie-narrow"):
        sandbox["node01"].inject(fault, 3)
    assert troubles(check(sandbox)) == [("pcie_width", "failure", 3), ("nvlink", "failure", 3)]
    with sandbox["node01"].changing() as hardware:
        become(hardware, "a100-pcie")
        hardware.gpus[0].nvlinks = hardware.gpus[1].nvlinks = [1] * 12  # one pair is bridged
        hardware.gpus[3].max_width = 8  # and one slot is narrow
    assert troubles(check(sandbox)) == []
    sandbox.configure(expect={"pcie_width": 16})
    assert troubles(check(sandbox)) == [("pcie_width", "failure", 3)]


def test_all_links_down_needs_an_expectation_to_be_a_failure(sandbox):
    with sandbox["node01"].changing() as hardware:
        for gpu in hardware.gpus:
            gpu.nvlinks = [0] * 18
    statuses = []
    for nvlinks in (None, 0, 18):
        sandbox.configure(expect={"nvlinks": nvlinks})
        statuses.append(check(sandbox)["status"])
    assert statuses == ["warning", "ok", "failure"]


def test_a_cap_on_all_gpus_is_meant_unless_the_site_says_otherwise(sandbox):
    for gpu in range(8):
        sandbox["node01"].inject("power-limit-low", gpu)
    assert check(sandbox)["status"] == "ok"
    sandbox.configure(expect={"power_limit": 700})
    assert check(sandbox)["status"] == "warning"


def test_a_gpu_off_the_bus_is_one_finding_however_many_peers_complain(sandbox):
    sandbox["node01"].inject("off-the-bus", 5)
    logged = [finding for finding in check(sandbox)["findings"] if finding["check"] == "xid"]
    assert [(finding["code"], finding["gpu"], len(finding["related"])) for finding in logged] == [("xid79", 5, 16)]


def test_records_that_were_overwritten_unread_are_reported(sandbox):
    look_once(sandbox)
    with sandbox["node01"].changing() as hardware:
        hardware.next_seq += 40
    sandbox["node01"].log("something ordinary")
    assert [f["summary"] for f in check(sandbox)["findings"]] == [
        "40 kernel records were overwritten before gpuhc read them"
    ]


def test_uneven_v100_boards_and_the_peers_of_a_mig_gpu_do_not_fail(sandbox):
    sandbox["node01"].inject("mig", 0)
    sandbox["node01"].inject("nvlink-down", 1)
    assert troubles(check(sandbox)) == [("nvlink", "warning", 1)]
    with sandbox["node01"].changing() as hardware:
        become(hardware, "v100")
        hardware.gpus[0].mig, hardware.gpus[1].nvlinks = [], [1, 1, 1, 1, 0, 0]
    assert troubles(check(sandbox)) == []


def test_without_persistence_a_prolog_is_too_short_to_call_nvml_hung(sandbox):
    sandbox["node01"].inject("persistence-off")
    look_once(sandbox)
    sandbox.configure(prolog={"deadline": "4s"}, healthcheck={"deadline": "4s"})
    sandbox["node01"].inject("nvml-hang")
    job_hook(sandbox, "prolog")
    assert troubles(check(sandbox))[0] == ("nvml", "unknown", None)


@pytest.mark.parametrize(
    "words", ["Uncorrected (Fatal) error received:", "Uncorrectable (Fatal) error message received from"]
)
def test_a_root_port_that_passes_on_another_devices_error_convicts_no_gpu(sandbox, words):
    machine = sandbox["node01"]
    sandbox.configure(dcgm={"health": False})
    machine.inject("pcie-switches")
    beside_the_gpu, gpu = machine.hardware.ports[0].address, f"{machine.hardware.gpus[0].address}.0"
    machine.log(f"pcieport 0000:00:01.0: AER: {words} {beside_the_gpu}")
    assert troubles(check(sandbox)) == [("kernel", "warning", beside_the_gpu)]
    machine.log(*(f"pcieport 0000:00:0{n}.0: AER: {words} {source}" for n, source in ((1, gpu), (2, "0000:00:02.0"))))
    assert troubles(check(sandbox)) == [
        ("kernel", "failure", 0),
        ("kernel", "failure", 1),
        ("kernel", "warning", beside_the_gpu),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        (
            "nvidia: probe of 0000:02:00.0 failed with error -1",
            "NVRM: The NVIDIA probe routine failed for 1 device(s).",
        ),
        ("amdgpu 0000:02:00.0: amdgpu: Fatal error during GPU init",),
    ],
    ids=["nvidia", "amd"],
)
def test_a_display_card_that_does_not_start_only_warns(sandbox, lines):
    sandbox.configure(dcgm={"health": False})
    card = sandbox["node01"].dir / "sys/bus/pci/devices/0000:02:00.0"
    card.mkdir()
    sandbox["node01"].log(*lines)
    for kind, status in (("0x030000", "warning"), ("0x120000", "failure")):
        (card / "class").write_text(kind)
        assert check(sandbox)["status"] == status
