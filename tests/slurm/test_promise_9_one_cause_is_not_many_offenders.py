"""Nodes that fail together are drained and tested, reported as one event, and earn no offences."""

import json
import shutil

import pytest

from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.policy import offences, sightings
from tests import helpers
from tests.helpers import report, steps, store_of


def with_notifications(cluster):
    """Returns a function that lists the notifications, once no node has more to send."""
    told = cluster.dir / "work/told"
    told.touch()
    command = helpers.write_script(cluster.dir / "etc/page", f'printf "%s\\n" "$GPUHC_EVENT" >>{told}')
    cluster.configure(notify={"command": [command]})

    def messages():
        for task in (helpers.FIND_CAUSE, helpers.EXPORTER):
            cluster.wait(lambda task=task: not any(cluster.processes(name, task) for name in cluster.names), task)
        return [json.loads(line) for line in told.read_text().splitlines()]

    return messages


def check_all(cluster, names=None):
    """Slurm starts all health checks in the same second."""
    hook = str(cluster.dir / "etc/healthcheck")
    for running in [cluster.start(hook, env={"SLURMD_NODENAME": name}) for name in names or cluster.names]:
        running.communicate()


def reasons(cluster):
    listed = cluster.run("sinfo", "-hN", "-t", "drain", "-o", "%N %E").stdout.splitlines()
    return dict(line.split(" ", 1) for line in listed)


def recover(cluster, but=()):
    def is_done():
        for name in cluster.names:
            cluster.wait(lambda name=name: not cluster.processes(name, helpers.WORKER), "the worker", 300)
        out = {name: reason for name, reason in reasons(cluster).items() if name not in but or "held" not in reason}
        assert not any("held" in reason for reason in out.values())
        return not out or check_all(cluster, list(out))

    cluster.wait(is_done, "the nodes to recover", 400)


def offences_of(cluster, name):
    store = store_of(cluster, name)
    incidents = [incident for incident, _ in store.closed_incidents(0)] + [store.incident()]
    return sum(map(offences.is_offence, filter(None, incidents)))


@pytest.mark.timeout(400)
def test_a_job_that_provokes_faults_holds_no_node_and_is_named(make_cluster):
    cluster = make_cluster(nodes=2)
    (cluster.dir / "records").mkdir(0o755)
    cluster.configure(jobs={"record_dir": str(cluster.dir / "records")}, epilog={"diag_level": 0})
    messages = with_notifications(cluster)
    for run in (1, 2, 3):
        script = "inject $SLURMD_NODENAME xid119 $SLURM_NODEID; exit 1"
        cluster.run("srun", "-N2", "--gres=gpu:8", "sh", "-c", script)
        cluster.wait(lambda: not cluster.run("squeue", "-h").stdout, "the Epilogs")
        assert len(reasons(cluster)) == 2
        # A simulated repair takes seconds, and could end before the other node has shown its fault.
        for name in cluster.names:
            cluster.wait(lambda name=name, run=run: len(sightings.of(cluster.node(name))) == run, "its sighting")
        if run == 1:
            messages()
            (cause,) = report(cluster.gpuhc("status", "--json"))["causes"]
            assert (cause["cause"], cause["nodes"], cause["culprit"]) == ("job 1", cluster.names, None)
            assert cluster.gpuhc("status").stdout.count("common cause: job 1") == 1
        recover(cluster)
        helpers.wait_responding(cluster), helpers.wait_responding(cluster, "node02")

    assert [steps(cluster[name]) for name in cluster.names] == [["reset", "-r 3"] * 3] * 2
    assert [offences_of(cluster, name) for name in cluster.names] == [0, 0]
    together, named = messages()
    assert (together["type"], together["summary"]) == ("common-cause", "job 1: xid119 on node01, node02")
    assert named["type"] == "provoking-job" and named["summary"].startswith("job 3 of root was followed by xid119")
    cluster.wait(lambda: "probably provokes that fault" in cluster.gpuhc("job", "3").stdout, "its owner to be told")
    assert "provokes" not in cluster.gpuhc("job", "2").stdout
    figures = report(cluster.gpuhc("report", "--json", "--output", str(cluster.dir / "work/report.html")))
    assert (figures["failures"], figures["worst_nodes"], figures["worst_gpus"]) == (1, [], [])
    assert [(row["cause"], row["nodes"]) for row in figures["common_causes"]] == [("job 1", cluster.names)]


def test_a_job_is_not_requeued_once_it_has_provoked_a_fault_on_three_nodes(make_cluster):
    cluster = make_cluster(nodes=4)
    (cluster.dir / "records").mkdir(0o755)
    jobs = {"on_fault": "requeue", "max_requeues": 9, "record_dir": str(cluster.dir / "records")}
    cluster.configure(jobs=jobs, recovery={"auto": False})
    script = "inject $SLURMD_NODENAME xid119 0; exit 1"
    job = cluster.run("sbatch", "--parsable", "--gres=gpu:8", "--wrap", script).stdout.strip()

    def refused():
        return any(
            "it provokes faults" in text for name in reasons(cluster) for text in helpers.events(cluster, "job", name)
        )

    cluster.wait(refused, "the job to be named", 120)
    shown = cluster.scontrol("show", "job", job)
    assert "Restarts=2" in shown and "JobState=FAILED" in shown and len(reasons(cluster)) == 3
    cluster.wait(lambda: "probably provokes that fault" in cluster.gpuhc("job", job).stdout, "its owner to be told")
    cluster.wait(lambda: sum(offences_of(cluster, name) for name in reasons(cluster)) == 2, "the third to be excused")


def fail_together(make_cluster, before_each_slurm_call):
    """One job leaves a fault on two nodes."""
    cluster = make_cluster(nodes=2)
    cluster.configure(epilog={"diag_level": 0}, recovery={"auto": False})
    messages = with_notifications(cluster)
    calls = helpers.spy_on_slurm(cluster, before_each_slurm_call)
    cluster.run("srun", "-N2", "--gres=gpu:8", "sh", "-c", "inject $SLURMD_NODENAME xid119 0; exit 1")
    cluster.wait(lambda: not cluster.run("squeue", "-h").stdout, "the Epilogs")
    messages()
    return cluster, messages, calls


@pytest.mark.parametrize("mishap", ["exit 1", "kill -KILL $PPID; exit 1"], ids=["refused", "killed"])
def test_a_search_that_ends_just_after_it_has_found_the_cause_leaves_no_offence(make_cluster, mishap):
    cluster, _, calls = fail_together(make_cluster, f'case "$*" in update*Extra=*cause=*) {mishap} ;; esac')
    assert any("cause=" in call for call in calls())

    helpers.spy_on_slurm(cluster)
    cluster.configure(recovery={"auto": True})
    recover(cluster)
    assert [offences_of(cluster, name) for name in cluster.names] == [0, 0]


def fail_unseen_by_each_other(make_cluster):
    """Slurm refuses to show either node's sighting."""
    cluster, messages, _ = fail_together(make_cluster, 'case "$*" in update*Extra=*) exit 1 ;; esac')
    return cluster, messages


def test_a_node_learns_of_a_peer_that_failed_just_within_ten_minutes_of_it(make_cluster):
    cluster, messages = fail_unseen_by_each_other(make_cluster)
    for name, age in (("node01", 800), ("node02", 250)):
        store = store_of(cluster, name)
        (own,) = sightings.decoded(name, memos.SIGHTINGS.read(store))
        store.save(memos=memos.SIGHTINGS.entry(sightings.encoded([own._replace(at=own.at - age)])))
    helpers.spy_on_slurm(cluster)
    for name in ("node02", "node01"):
        cluster.health_check(name)
        messages()
    assert offences_of(cluster, "node01") == 0


def test_a_cause_that_is_found_just_before_the_resume_counts_even_if_it_cannot_be_shown(make_cluster):
    cluster, messages = fail_unseen_by_each_other(make_cluster)
    helpers.spy_on_slurm(cluster, 'case "$*" in update*node01*Extra=*) exit 1 ;; esac')
    cluster.health_check("node02")
    messages()
    assert helpers.result(cluster, "--repair", "reset") == "resumed"
    assert offences_of(cluster, "node01") == 0

    helpers.spy_on_slurm(cluster)
    for name in cluster.names:
        cluster.health_check(name)
        messages()
    assert offences_of(cluster, "node02") == 0


def test_a_wrong_setting_drains_within_the_limit_reboots_nothing_and_ends_with_the_setting(make_cluster):
    cluster = make_cluster(nodes=4)
    for name in cluster.names[1:]:
        cluster[name].inject("no-gpus")
        shutil.rmtree(cluster[name].dir / "sys/bus/pci/devices", ignore_errors=True)
    cluster.configure(expect={"gpus": 8}, fleet={"max_drains": 1}, recovery={"repairs": ["reset", "reboot"]})
    messages = with_notifications(cluster)
    for _ in range(2):
        check_all(cluster)
        (told,) = messages()
    assert told["type"] == "common-cause" and told["summary"].startswith("setting expect.gpus: driver on node02")
    (reason,) = reasons(cluster).values()
    assert "(circumstantial); waiting" in reason
    (cause,) = report(cluster.gpuhc("status", "--json"))["causes"]
    assert cause["nodes"] == cluster.names[1:]

    cluster.configure(expect={"gpus": None}, notify={"digest_every": "0s"})
    check_all(cluster)
    recover(cluster)
    assert not any(steps(cluster[name]) for name in cluster.names)
    assert [message for message in messages() if "driver" in json.dumps(message)] == [told]


def test_the_hold_that_the_last_release_placed_for_a_wrong_setting_ends_with_it(make_cluster):
    cluster = make_cluster(nodes=1, minors=())
    with cluster["node01"].changing() as hardware:
        hardware.driver_error = 9
    cluster.configure(expect={"gpus": 8})
    fault = "fault: driver is not loaded; tried reboot; failed requalification"
    reason = f"gpuhc: held: no repair is left; {fault}; needs reboot, then gpuhc requalify --force"
    cluster.scontrol("update", "NodeName=node01", "State=DRAIN", f"Reason={reason}")
    cluster.health_check("node01")
    assert "held" in cluster.node("node01").reason
    cluster.configure(expect={"gpus": 0})
    helpers.tend(cluster, lambda: not cluster.node("node01").drained, "the node to return")
    assert not steps(cluster["node01"])


@pytest.mark.core
@pytest.mark.timeout(900)
def test_one_bad_link_in_a_rack_leaves_one_node_out_and_no_other_with_an_offence(make_cluster):
    """Slurm has blocks from 23.11. Before that, a few nodes under one switch stand in for the rack."""
    has_blocks = helpers.slurm_release() >= "23.11"
    size, plugin = (18, "block") if has_blocks else (3, "tree")
    topology = (
        f"BlockName=rack1 Nodes=node[01-{size:02}]\nBlockSizes={size}"
        if has_blocks
        else "SwitchName=rack1 Nodes=node[01-03]"
    )
    cluster = make_cluster(
        nodes=size, minors=(0, 1, 2, 3), conf=[f"TopologyPlugin=topology/{plugin}"], topology=topology
    )
    cluster.configure(recovery={"link_wait": "0s", "repairs": ["reset"]}, healthcheck={"diag_level": 0})
    messages, culprit = with_notifications(cluster), "node02"
    cluster.health_check(culprit)  # from which it learns its links
    for name in cluster.names:
        cluster[name].inject("rack-link-down" if name == culprit else "rack-link-echo", 1)
    cluster.configure(recovery={"auto": False})
    check_all(cluster)
    (told,) = messages()
    (cause,) = report(cluster.gpuhc("status", "--json"))["causes"]
    assert told["type"] == "common-cause" and told["summary"].startswith(cause["cause"])
    assert cause["cause"] == ("block rack1" if has_blocks else "switch rack1")
    assert (cause["nodes"], cause["culprit"]) == (cluster.names, culprit)

    cluster.configure(recovery={"auto": True})
    others = [name for name in cluster.names if name != culprit]

    def is_over():
        out = reasons(cluster)
        idle = [name for name in out if "waiting" not in out[name] and not cluster.processes(name, helpers.WORKER)]
        if idle:
            check_all(cluster, idle)
        return list(out) == [culprit] and "waiting" in out[culprit]

    cluster.wait(is_over, "all but the culprit to return", 600)
    assert all(steps(cluster[name]) == ["reset", "-r 3"] for name in others)
    assert [name for name in cluster.names if offences_of(cluster, name)] == [culprit]
    assert [(message["type"], message["node"]) for message in messages()[1:]] == [("needs-person", culprit)]


def test_nodes_in_one_nvlink_domain_fail_together_and_one_in_another_does_not(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.configure(recovery={"auto": False}, healthcheck={"diag_level": 0})
    for name, rack in zip(cluster.names, (1, 1, 2), strict=True):
        with cluster[name].changing() as hardware:
            for gpu in hardware.gpus:
                gpu.rack = rack
        cluster[name].inject("rack-link-echo")
    cluster.scontrol("update", "NodeName=node01", 'Extra={"rack": 7}')
    messages = with_notifications(cluster)
    check_all(cluster)
    assert sorted((one["type"], one["node"] == "node03") for one in messages()) == [
        ("common-cause", False),
        ("drain", True),
    ]
    assert [offences_of(cluster, name) for name in cluster.names] == [0, 0, 1]
    assert json.loads(cluster.node("node01").extra)["rack"] == 7


@pytest.mark.timeout(400)
def test_after_a_driver_update_diskless_nodes_reboot_in_turn_and_stay_one_event(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.diskless = True
    cluster.configure(recovery={"repairs": ["reset", "reboot"]}, fleet={"max_reboots": 1})
    # The count is taken at each reboot, so that no moment is missed.
    counts, reboot = [], cluster.reboot

    def counting(name):
        counts.append(cluster.run("sinfo", "-hN", "-O", "StateComplete:80").stdout.count("reboot"))
        reboot(name)

    cluster.reboot = counting
    messages = with_notifications(cluster)
    for name in cluster.names:
        cluster[name].inject("driver-mismatch")
    cluster.configure(recovery={"auto": False})
    check_all(cluster)
    assert [message["summary"] for message in messages()] == ["driver change: driver on node01, node02, node03"]
    cluster.configure(recovery={"auto": True})
    cluster.wait(lambda: not reasons(cluster) or check_all(cluster, list(reasons(cluster))), "all to return", 300)
    assert counts == [1, 1, 1] and all(steps(cluster[name]) == ["reboot", "-r 3"] for name in cluster.names)
    assert len(messages()) == 1
    rebuilt = [incident for name in cluster.names for incident, _ in store_of(cluster, name).closed_incidents(0)]
    assert len(rebuilt) == 3 and all(fault.is_victim for incident in rebuilt for fault in incident.faults)


def test_another_failure_of_the_same_check_is_told_and_so_is_a_node_that_stays_out(make_cluster):
    cluster, work = (made := make_cluster(nodes=3)), made.dir / "work"
    script = helpers.write_script(cluster.dir / "etc/bmc", f"[ -e {work}/$1 ] || exit 0; cat {work}/$1; exit 2")
    cluster.configure(checks=[{"name": "bmc", "command": [script, "{node}"]}], fleet={"max_drains": "100%"})
    messages = with_notifications(cluster)
    for name, text in zip(cluster.names, ("inlet is at 41 C", "inlet is at 43 C", "PSU2 has failed"), strict=True):
        (work / name).write_text(text)
    check_all(cluster)
    assert sorted((one["type"], one["node"] == "node03") for one in messages()) == [
        ("common-cause", False),
        ("drain", True),
    ]
    store = store_of(cluster, "node01")
    store.save(incident=store.incident()._replace(opened=store.incident().opened - 3600))
    check_all(cluster)
    assert sorted(one["node"] for one in messages() if one["type"] == "needs-person") == ["node01", "node03"]
