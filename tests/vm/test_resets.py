"""Resets that a person asks for, and resets that go wrong."""

import pytest

from tests.vm.node import GPU_SETTINGS_AT_BOOT, MACHINE

pytestmark = pytest.mark.timeout(1800)

SLOW_NVIDIA_SMI = f"""#!/bin/sh
if [ "$1" = --gpu-reset ]; then
    touch /run/reset-began
    until [ -e /run/reset-may-end ]; do sleep 1; done
fi
exec {MACHINE}/bin/nvidia-smi "$@"
"""


def test_requalify_follows_a_reset_that_stops_slurmd(node):
    node.let_slurmd_outlive_persistenced()
    slurmd = node.main_pid("slurmd")
    assert "resumed" in node.run("gpuhc requalify gpu01 --repair reset")
    assert node.calls("nvidia-smi --gpu-reset") == ["nvidia-smi --gpu-reset"]
    assert "reset failed" not in node.log
    assert node.main_pid("slurmd") != slurmd
    assert node.stopped_units == []
    node.wait_until_idle()


def test_a_gpu_that_hangs_until_its_reset_gets_its_settings_back(node):
    node.let_slurmd_outlive_persistenced()
    node.wait_for_a_health_check()
    node.inject("gsp-timeout", gpu=1)
    assert node.wait_for_result() == "resumed"
    assert node.boots == 1
    assert node.gpu_settings == GPU_SETTINGS_AT_BOOT
    assert node.stopped_units == []


def test_slurmd_comes_back_if_the_worker_is_killed_during_the_reset(node):
    node.write("/usr/bin/nvidia-smi", SLOW_NVIDIA_SMI)
    node.inject("xid119")
    node.wait("test -e /run/reset-began")
    assert "slurmd" in node.stopped_units
    node.run("pkill -KILL -f 'slurm_gpuhealth[.]node[.]worker' && touch /run/reset-may-end")
    node.wait("systemctl is-active slurmd")
    assert node.wait_for_result() == "resumed"
    assert node.stopped_units == []
    assert node.has_nvidia_drm
    assert node.gpu_settings == GPU_SETTINGS_AT_BOOT
    node.wait_until_idle()


def test_a_foreign_process_that_holds_a_gpu_is_named(node):
    node.edit_config('repairs = ["reset", "reboot"]', 'repairs = ["reset"]')
    node.run("cp /usr/bin/sleep /usr/local/bin/telegraf")
    node.run("systemd-run --unit=telegraf -p Type=exec -p StandardInput=file:/dev/nvidia1 telegraf infinity")
    holder = f"telegraf (pid {node.main_pid('telegraf')})"
    doctor = node.attempt("COLUMNS=300 gpuhc doctor").output
    (warning,) = (line for line in doctor.splitlines() if "a reset would fail" in line)
    assert holder in warning
    assert any(line.startswith("ok") and "slurmd (pid" in line for line in doctor.splitlines())  # a reset stops it
    node.inject("xid119")
    result = node.wait_for_result()
    assert result.startswith("failed") and holder in result
    node.wait("sinfo -h -n gpu01 -o %T | grep -x drained")
    assert node.stopped_units == []
    assert node.has_nvidia_drm
    assert "telegraf" in node.units_holding_gpus
