# ruff: noqa: E501  (a table, one rule to a line)
"""Kernel messages that tell of trouble without proving a fault. They are never ok, and never drain a node."""

import pytest

from slurm_gpuhealth.model.findings import Status
from tests.explain.forms import BOOT, CONFIG, explain, log, verdict

AMD = "amdgpu 0000:2f:00.0: amdgpu: "
RING = "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring comp_1.0.0 timeout, "
BANK = "mce: [Hardware Error]: CPU 7: Machine Check: 0 Bank 1: "
# A line, its code, and a healthy line like it.
WARNINGS = [
    ("nvme nvme4: controller is down; will reset: CSTS=0x3, PCI_STATUS=0x11", "drive", "nvme nvme4: resetting controller"),
    ("nvme nvme4: I/O 9 QID 3 timeout, reset controller", "drive", "nvme nvme4: I/O 9 QID 3 timeout, aborting"),
    ("nvme nvme4: I/O tag 9 (a009) opcode 0x2 (Read) QID 3 timeout, disable controller", "drive", "nvme nvme4: Shutdown timeout set to 8 seconds"),
    ("nvme nvme4: Device not ready; aborting reset, CSTS=0x1", "drive", "nvme nvme4: 8/0/0 default/read/poll queues"),
    (f"{AMD}SMU: I'm not done with your previous command!", "amdgpu", f"{AMD}SMU is initialized successfully!"),
    (f"{AMD}MES failed to respond to msg=ADD_QUEUE", "amdgpu", f"{AMD}SMU driver if version not matched"),
    (f"{AMD}ring sdma0 timeout, signaled seq=4, emitted seq=6", "amdgpu", f"{AMD}ring sdma0 uses VM inv eng 0 on hub 8"),
    (f"{RING}signaled seq=4, emitted seq=6", "amdgpu", f"{RING}but soft recovered"),
    ("NVRM: The NVIDIA probe routine was not called for 8 device(s).", "bind", "NVRM: loading NVIDIA UNIX x86_64"),
    ("NVRM: No NVIDIA devices probed.", "bind", "NVRM: No NVIDIA GPU found."),
    ("NVRM: No NVIDIA graphics adapter probed!", "bind", "NVRM: No NVIDIA[7]: segfault at 0"),
    (f"{BANK}b200000000070005", "mce", f"{BANK}ee00000000401100"),
]  # fmt: skip
BANNER = "NVRM: GPU2 _kgspLogXid119: ********** GSP Timeout **********"
XID119 = "NVRM: Xid (PCI:0000:3b:00): 119, Timeout after 6s of waiting for RPC response from GPU2 GSP!"
MEMORY = "NVRM: GPU2 kgmmuCheckMemSubsysError_IMPL: Memory Subsystem Error detected."


@pytest.mark.parametrize("form", ["kmsg", "dmesg", "journal"])
@pytest.mark.parametrize(("line", "code", "healthy"), WARNINGS)
def test_a_sign_of_trouble_warns_and_its_look_alike_does_not(form, line, code, healthy):
    assert [(f.tag, f.status) for _, f in explain(log(form, BOOT, line)).findings] == [(code, "warning")]
    assert verdict(log(form, BOOT, healthy)) == ("ok", [])


@pytest.mark.parametrize("line", [*(line for line, *_ in WARNINGS), BANNER, MEMORY])
def test_a_process_name_forges_none(line):
    assert verdict(log("dmesg", BOOT, f"{line[:15]} invoked oom-killer: gfp_mask=0x100cca")) == ("ok", [])


def test_an_uncorrected_machine_check_is_not_called_corrected():
    text = log("dmesg", "mce: [Hardware Error]: Machine check events logged", f"{BANK}b200000000070005")
    assert [f.summary for _, f in explain(text).findings] == [
        "an uncorrected machine check was found, probably from the previous boot"
    ]


@pytest.mark.parametrize("line", [BANNER, MEMORY])
def test_a_log_that_ends_before_the_xid_is_unknown(line):
    assert explain(log("dmesg", BOOT, line)).status == "unknown"
    assert verdict(log("dmesg", BOOT, line, XID119)) == ("failure", [(None, "xid119", "0000:3b:00.0")])


def test_the_heading_of_a_gsp_timeout_does_not_undo_an_override():
    assert explain(log("dmesg", BOOT, BANNER, XID119), config=CONFIG._replace(xid={119: Status.OK})).status == "ok"
