"""Nobody types anything in these tests but where it says so."""

import shutil

import pytest

from slurm_gpuhealth.sim.systemctl import Unit
from tests import helpers
from tests.helpers import events, result, steps, tend, tend_until_quiet, write_script

WITH_REBOOT = {"repairs": ["reset", "reboot"]}


@pytest.fixture
def node(cluster):
    cluster.configure(recovery=WITH_REBOOT)
    cluster.health_check("node01")
    return cluster


def reason(cluster):
    state = cluster.node("node01")
    return state.reason if state.drained else None


def heal(cluster, fault="double-bit-error", gpu=2):
    cluster["node01"].inject(fault, gpu)
    tend_until_quiet(cluster)


@pytest.mark.parametrize("diskless", [False, True], ids=["disk", "diskless"])
@pytest.mark.parametrize(
    ("faults", "expected", "end"),
    [
        (["double-bit-error"], ["reset", "-r 3"], None),
        (["off-the-bus"], ["reboot", "-r 3"], None),
        (["bad-memory", "double-bit-error"], ["reset", "-r 3", "reboot", "-r 3"], "gpuhc: held: no repair is left"),
    ],
    ids=["xid48", "xid79", "survives-both"],
)
def test_the_ladder_under_slurms_own_health_checks(make_cluster, diskless, faults, expected, end):
    cluster = make_cluster(nodes=1, health_check_interval=2)
    cluster.diskless = diskless
    cluster.configure(recovery=WITH_REBOOT)
    for fault in faults:
        cluster["node01"].inject(fault, 2)

    def has_ended():
        return (
            len(steps(cluster["node01"])) >= len(expected)
            and (reason(cluster) or "").startswith(end or "")
            and (bool(reason(cluster)) == bool(end))
        )

    cluster.wait(has_ended, "the end of the ladder", 150)
    if end:
        cluster.reboot("node01")
        cluster.wait(lambda: "slurmd started" in cluster.daemon_log("node01"), "slurmd")
        tend_until_quiet(cluster)
        assert reason(cluster).startswith(end)
        assert "tried reboot" in reason(cluster)
        assert result(cluster) == "held"
    assert steps(cluster["node01"]) == expected + ["reboot"] * bool(end)


def test_a_fault_on_probation_is_tested_at_level_4_and_the_third_incident_is_held(node):
    for _ in range(3):
        heal(node)
    assert steps(node["node01"]) == ["reset", "-r 3", "reset", "-r 4"]
    assert reason(node).startswith("gpuhc: held: repeat offender, 3 incidents in 28 days; fault: xid48 gpu2")
    assert len(events(node, "alert")) == 1
    assert result(node) == "held"
    assert result(node, "--force") == "resumed"


def test_rma_criteria_hold_at_once_and_a_replaced_gpu_inherits_nothing(node):
    heal(node)
    heal(node, "remap-failed")
    assert reason(node).startswith("gpuhc: held: it meets NVIDIA's RMA criteria")
    assert result(node) == "held"
    with node["node01"].changing() as hardware:
        hardware.gpus[2].uuid, hardware.gpus[2].remap_failed = "GPU-00000000-0000-4000-8000-000000000000", False
    node["node01"].boot()
    assert result(node) == "resumed"
    heal(node)
    assert reason(node) is None
    assert steps(node["node01"]) == ["reset", "-r 3", "-r 4", "reset", "-r 3"]


def test_a_repair_that_is_not_allowed_is_named_and_recovery_goes_on_once_someone_has_done_it(node):
    node.configure(recovery={"repairs": ["reset"]})
    heal(node, "off-the-bus")
    assert reason(node).endswith("waiting: a reboot is not allowed; needs reboot")
    assert steps(node["node01"]) == []
    assert len(events(node, "alert")) == 1
    node["node01"].boot()
    tend_until_quiet(node)
    assert reason(node) is None
    assert steps(node["node01"]) == ["-r 3"]


def test_a_reset_by_hand_is_noticed_too(node):
    node.configure(recovery={"repairs": []})
    heal(node)
    assert "a reset is not allowed" in reason(node)
    with node["node01"].changing() as hardware:
        hardware.reset()
    tend_until_quiet(node)
    assert reason(node) is None


def test_an_unknown_result_is_retried_later_and_not_for_ever(node):
    node["node01"].inject("dcgm-no-plugins")
    heal(node)
    assert steps(node["node01"]) == ["reset", "-r 3"]  # the next try is five minutes away
    node.configure(recovery={"retry_after": "0s", "max_retries": 2})
    assert result(node) == "unknown"  # which a person may do, and which starts the count again
    tend_until_quiet(node)
    assert steps(node["node01"]).count("-r 3") == 4
    assert "waiting: 3 attempts were inconclusive" in reason(node)


def test_recovery_waits_for_jobs_and_names_them_when_that_takes_too_long(node):
    node.configure(recovery={"job_wait": "0s"})
    job = helpers.start_job(node)
    heal(node)
    assert events(node, "alert") == [f"needs a person: its jobs have not ended: {job}"]
    assert steps(node["node01"]) == []
    helpers.cancel(node, job)
    tend_until_quiet(node)
    assert reason(node) is None


@pytest.mark.parametrize("how", ["works", "fails", "worker-dies"])
def test_a_reset_stops_the_services_that_run_and_starts_them_again(node, how):
    helpers.run_units(node, {"a": Unit(), "c": Unit()})
    once, real = node.dir / "once", node["node01"].dir / "bin/systemctl"
    if how == "worker-dies":
        die = f'[ "$1 $3" != "stop c" ] || [ -e {once} ] || {{ touch {once}; kill -9 $PPID; }}'
        node.configure(paths={"systemctl": write_script(node.dir / "systemctl", f'{real} "$@" || exit\n{die}')})
    node.configure(recovery={"stop_services": ["a", "b", "c"], "repairs": ["reset"]})
    if how == "fails":
        node["node01"].inject("reset-blocked")
    heal(node, "xid95")
    tend_until_quiet(node)
    calls = [call for call in node["node01"].calls() if not call.startswith(("dcgmi", "passed"))]
    interrupted = ["stop a", "stop c", "start c", "start a"] * (how == "worker-dies")
    assert calls == [*interrupted, "stop a", "stop c", "nvidia-smi --gpu-reset", "start c", "start a"]
    assert (reason(node) is None) == (how != "fails")


def test_the_sites_own_repair_is_the_last_rung_with_its_commands_around_each(node):
    log = node["node01"].dir / "calls.log"
    commands = {key: ["sh", "-c", f"echo {word} $GPUHC_REPAIR >>{log}"] for key, word in
                (("before_repair", "before"), ("repair_command", "site"), ("after_repair", "after"))}  # fmt: skip
    node.configure(recovery={"repairs": ["reset"], **commands})
    node["node01"].inject("bad-memory", 2)
    heal(node)
    assert [call for call in node["node01"].calls() if not call.startswith("dcgmi")] == [
        *("before reset", "nvidia-smi --gpu-reset", "after reset"),
        *("before site-repair", "site site-repair", "after site-repair"),
    ]
    assert reason(node).startswith("gpuhc: held: no repair is left")
    assert "tried site-repair" in reason(node)


def test_a_lost_gpu_that_dcgmi_can_no_longer_name_is_not_a_second_fault(node):
    node.configure(paths={"dcgm_bindings": "/nonexistent"})
    heal(node, "off-the-bus")
    assert events(node, "result") == ["resumed"]
    assert not any("gpu?" in fault for fault in events(node, "fault"))


def test_a_mig_node_drains_and_returns_only_with_its_layout(node):
    node["node01"].inject("mig", 0)
    node.configure(recovery={"after_repair": ["true"], "retry_after": "0s", "max_retries": 30})
    node["node01"].inject("xid95", 0)
    tend(node, lambda: "unproven: its MIG layout is not as it was" in (reason(node) or ""), "the layout to be missed")
    node["node01"].inject("mig", 0)
    tend(node, lambda: reason(node) is None, "the node to return")
    assert steps(node["node01"]) == ["reset"]


def test_invalid_reg_after_our_own_reboot_means_held(node):
    node["node01"].inject("off-the-bus", 7)
    gres = node.slurm_dir / "gres.conf"
    gres.write_text("".join(gres.read_text().splitlines(keepends=True)[:7]))
    tend(node, lambda: events(node, "alert"), "the hold")
    assert "INVALID_REG" in node.node("node01").flags
    assert helpers.store_of(node).incident().hold.startswith("slurmd registered too few")


@pytest.mark.parametrize("why", ["their-reason", "maintenance", "paused", "auto-off"])
def test_nothing_unattended_touches_a_node_that_is_spoken_for(node, why):
    node.configure(recovery={"auto": False})
    helpers.break_node(node)
    if why == "their-reason":
        helpers.drain_as_someone_else(node, "fan")
    elif why == "maintenance":
        node.scontrol("create", "reservation", "StartTime=now", "Duration=60", "Users=root", "Flags=MAINT", "Nodes=ALL")
        node.wait(lambda: any("MAINT" in flag for flag in node.node("node01").flags), "the reservation")
    elif why == "paused":
        assert node.gpuhc("pause", "node01", "--for", "4h").returncode == 0
    node.configure(recovery={"auto": why != "auto-off"})
    tend_until_quiet(node)
    assert reason(node)
    assert steps(node["node01"]) == []


def test_a_pause_stops_a_test_lasts_across_a_reboot_and_forgets_no_fault(node):
    following = helpers.start_requalify(node)
    assert node.gpuhc("pause", "node01", "--for", "4h").returncode == 0
    assert not node["node01"].diag_running
    assert helpers.finish_requalify(node, following)["why"] == "it is paused"
    node.gpuhc("resume", "node01")
    node["node01"].boot()
    node["node01"].inject("driver-unloaded")  # as during an upgrade
    node["node01"].inject("xid95")
    assert helpers.srun(node).returncode == 0
    node.health_check("node01")
    assert reason(node) is None
    assert node.gpuhc("pause", "node01", "--for", "soon").returncode == 3
    node.configure(recovery={"auto": False})
    node.gpuhc("unpause", "node01")
    node.health_check("node01")
    assert reason(node)
    assert "xid95" in "".join(events(node, "fault"))


def test_a_drain_that_adopt_reasons_matches_is_taken_on_and_another_is_not(node):
    node.configure(recovery={"adopt_reasons": ["Node unexpectedly rebooted*"]})
    helpers.drain_as_someone_else(node, "NHC: something")
    tend_until_quiet(node)
    assert reason(node) == "NHC: something"
    node.scontrol("update", "NodeName=node01", "State=DOWN", "Reason=Node unexpectedly rebooted")
    tend_until_quiet(node)
    assert node.node("node01").flags.isdisjoint({"DOWN", "DRAIN"})
    assert steps(node["node01"]) == ["-r 3"]


def test_with_persist_dir_a_diskless_node_remembers_its_offences(node):
    (node.dir / "shared").mkdir()
    node.configure(persist_dir=str(node.dir / "shared"))
    for _ in range(3):
        heal(node)
        node.health_check("node01")
        shutil.rmtree(node["node01"].dir / "state")
        node["node01"].boot()
    assert reason(node).startswith("gpuhc: held: repeat offender")


def test_a_reboot_that_did_not_happen_uses_up_no_rung(node):
    node.configure(recovery={"retry_after": "0s", "max_retries": 1})
    helpers.spy_on_slurm(node, '[ "$1" != reboot ] || exit 0')
    heal(node, "xid79")
    assert steps(node["node01"]) == []
    assert events(node, "repair") == ["rebooting"] * 2
    assert reason(node).endswith("waiting: 2 attempts were inconclusive; needs reboot")


def test_rma_criteria_that_only_a_diag_shows_hold_the_node_too(node):
    following = helpers.start_requalify(node)
    node["node01"].inject("remap-failed", 1)
    assert helpers.finish_requalify(node, following)["result"] == "failed"
    with node["node01"].changing() as hardware:
        hardware.gpus[1].remap_failed = False
    tend_until_quiet(node)
    assert "RMA criteria" in reason(node)


def test_a_diskless_node_runs_after_repair_once_its_reboot_is_over(node):
    node.diskless = True
    node.configure(recovery={"after_repair": ["sh", "-c", f"echo site >>{node['node01'].dir}/calls.log"]})
    node["node01"].inject("off-the-bus")
    tend(node, lambda: "-r 3" in steps(node["node01"]) and reason(node) is None, "the node to return")
    assert steps(node["node01"]) == ["reboot", "site", "-r 3"]


def test_bad_host_memory_is_held_and_an_administrators_drain_does_not_hide_that(node):
    heal(node, "host-memory")
    assert reason(node).startswith("gpuhc: held: no test covers the host's memory")
    assert steps(node["node01"]) == []
    ran = node.gpuhc("drain", "node01", "--reason", "driver")
    assert ran.returncode == 1
    assert "held already" in ran.stdout
    assert "host's memory" in reason(node)
