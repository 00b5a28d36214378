"""`srun --no-allocate` runs the Prolog for a job that Slurm does not know, and a Prolog that fails drains its node."""

import json
import os
import signal
import sys
import time

import pytest

from slurm_gpuhealth.slurm.drain import RESUMED
from tests import helpers, release
from tests.helpers import report, write_script

ALL = "node[01-03]"
GUARD = '[ "$SLURM_JOB_ID" -lt 4294901760 ] || exec '


def site_prolog(cluster, path, first="", last=""):
    """Write a Prolog that looks its job up. Returns a function that lists the nodes on which it has run."""
    log = cluster.dir / "prolog-runs"
    log.write_text("")
    look_up = 'scontrol show job "$SLURM_JOB_ID" || exit 1'
    lines = [f"PATH={cluster.env['PATH']}", first, f"echo $SLURMD_NODENAME >>{log}", look_up, last]
    write_script(cluster.dir / path, "\n".join(lines))
    return lambda: log.read_text().split()


def named_prolog(cluster, first=""):
    """The same, as the script that slurm.conf names, and which calls ours."""
    return site_prolog(cluster, "site-prolog", first, f"exec {cluster.dir}/etc/prolog")


def out_of_service(cluster):
    """The reasons of the drained nodes, once the controller has had each slurmd's report of each failed Prolog."""

    def has_reported(name):
        failed = cluster.daemon_log(name).count("prolog failed status")
        return cluster.daemon_log("slurmctld").count(f"_slurm_rpc_node_registration complete for {name}") > failed

    cluster.wait(lambda: all(map(has_reported, cluster.names)), "the reports of slurmd")
    return {name: state.reason for name in cluster.names if (state := cluster.node(name)).drained}


def findings(cluster, on):
    found = report(cluster.gpuhc("doctor", "--json", on=on))["findings"]
    return {f["check"]: f"{f['status']}: {f['summary']}: {f['fix']}" for f in found}


@pytest.fixture
def make_site(make_cluster):
    return lambda nodes, *conf: make_cluster(nodes=nodes, conf=["SlurmctldDebug=debug2", *conf])


@pytest.mark.core
def test_every_command_works_beside_a_chained_prolog_and_does_not_run_it(make_site):
    cluster = make_site(1)
    runs = site_prolog(cluster, "etc/prolog.d/10-site")
    assert helpers.srun(cluster).returncode == 0
    cluster.health_check("node01")
    for command in (
        "history node01",
        "report --json",
        "rma node01",
        "pause node01 --for 1h",
        "unpause node01",
        "drain node01 --reason fan",
        "resume node01",
        "requalify node01 --level 1",
    ):
        ran = cluster.gpuhc(*command.split())
        assert ran.returncode == 0, (command, ran.stdout, ran.stderr)
    assert len(report(cluster.gpuhc("status", "node01", "--gpus", "--json"))["nodes"][0]["gpus"]) == 8
    assert (runs(), out_of_service(cluster)) == (["node01"], {})


@pytest.mark.core
def test_a_prolog_in_slurm_conf_that_fails_is_tried_on_one_node_and_leaves_none_drained(make_site):
    cluster = make_site(3, "Prolog={dir}/site-prolog")
    runs = named_prolog(cluster)
    cluster.configure(dry_run=True)
    ran = cluster.gpuhc("history", ALL, "--json")
    errors = report(ran)["errors"]
    assert (runs(), out_of_service(cluster), ran.returncode) == (["node01"], {}, 3)
    assert "has undone that drain" in errors["node01"] and "gpuhc doctor" in errors["node01"]
    assert "not contacted" in errors["node03"] and "failed on node01" in errors["node03"]

    cluster.configure(dry_run=False)
    for number, command in enumerate(("report", "status --gpus", "requalify", "resume", "bench"), 2):
        ran = cluster.gpuhc(*command.split(), ALL)
        assert "Prolog" in ran.stdout + ran.stderr, command
        assert (len(runs()), out_of_service(cluster)) == (number, {}), command
    assert cluster.run("srun", "-N3", "true").returncode == 0


def test_doctor_names_that_prolog_and_its_guard_makes_the_commands_work(make_site):
    cluster = make_site(1, "Prolog={dir}/site-prolog")
    runs = named_prolog(cluster)
    found = findings(cluster, "node01")
    assert found["transport"].startswith("failure: srun does not reach node01: its Prolog failed")
    assert (runs(), out_of_service(cluster)) == (["node01"], {})
    guard = f"{GUARD}{cluster.dir}/etc/prolog"
    assert all(text in found["Prolog"] for text in (f"{cluster.dir}/site-prolog", guard, 'transport.kind = "ssh"'))

    runs = named_prolog(cluster, guard)
    assert findings(cluster, "node01").keys().isdisjoint({"Prolog", "transport"})
    assert helpers.result(cluster, "--level", "1") == "resumed"
    assert runs() == []


def test_the_releases_wrapper_still_chains_so_its_drain_is_undone_and_doctor_says_to_renew_it(make_site):
    cluster = make_site(1)
    wrapper = cluster.dir / "etc/prolog"
    bound = "".join(line for line in wrapper.read_text().splitlines(True) if line.startswith(("python=", "config=")))
    (template,) = release.extract(cluster).rglob("hook.sh")
    wrapper.write_text(template.read_text().replace("@HOOK@\npython=@PYTHON@\nconfig=@CONFIG@\n", f"prolog\n{bound}"))
    runs = site_prolog(cluster, "etc/prolog.d/10-site")
    found = findings(cluster, "node01")
    assert (runs(), out_of_service(cluster)) == (["node01"], {})
    assert "out of date" in found["hooks"] and "gpuhc setup" in found["hooks"]
    assert found["transport"].startswith("failure")


def test_a_failure_on_a_later_node_stops_the_rest_and_is_undone_even_after_ctrl_c(make_site):
    cluster = make_site(3, "Prolog={dir}/site-prolog")
    cluster.configure(transport={"max_connections": 1})
    runs = named_prolog(cluster, '[ "$SLURMD_NODENAME" = node02 ] || exit 0')
    errors = report(cluster.gpuhc("history", ALL, "--json"))["errors"]
    assert (list(errors), runs(), out_of_service(cluster)) == (["node02", "node03"], ["node02"], {})
    assert "not contacted" in errors["node03"]

    running, go_on = hold_our_prolog(cluster, "history", ALL)
    os.kill(cluster.child_of(running.pid), signal.SIGINT)
    go_on()
    assert out_of_service(cluster) == {}


def hold_our_prolog(cluster, *command):
    """Start a command and hold its Prolog, which fails like any other. Returns it, and a function that ends it."""
    began, go = cluster.dir / "began", cluster.dir / "go"
    for flag in (began, go):
        flag.unlink(missing_ok=True)
    wait = f"touch {began}; until [ -e {go} ]; do sleep 0.1; done"
    named_prolog(cluster, f'[ "$SLURM_JOB_ID" -lt 4294901760 ] || {{ {wait}; }}; exit 1')
    running = cluster.start("gpuhc", *command)
    cluster.wait(began.exists, "the Prolog")

    def go_on():
        go.touch()
        return running.communicate(timeout=120)[0]

    return running, go_on


def wait_for_the_next_second(cluster):
    began = int(time.time())
    cluster.wait(lambda: time.time() >= began + 1, "the next second, since Slurm's times are no more exact")


def test_only_the_commands_own_drain_is_undone(make_site):
    cluster = make_site(1, "Prolog={dir}/site-prolog")

    def error_of_history(meanwhile=lambda: None):
        _, go_on = hold_our_prolog(cluster, "history", "node01", "--json")
        meanwhile()
        return json.loads(go_on())["errors"]["node01"]

    for reason in ("replacing a fan", "gpuhc: held: new cables", "Prolog error"):
        helpers.drain_as_someone_else(cluster, reason)
        error_of_history()
        assert out_of_service(cluster) == {"node01": reason}

    cluster.scontrol("update", "NodeName=node01", "State=UNDRAIN")
    cluster.scontrol("update", "NodeName=node01", "State=DOWN", "Reason=moving the rack")
    error_of_history()
    state = cluster.node("node01")
    assert ("DOWN" in state.flags, state.drained, state.reason) == (True, False, "moving the rack")

    helpers.resume_with_scontrol(cluster)
    error_of_history(lambda: helpers.drain_as_someone_else(cluster, "a new fan"))
    assert out_of_service(cluster) == {"node01": "a new fan"}

    error_of_history(lambda: helpers.resume_with_scontrol(cluster))
    assert out_of_service(cluster) == {"node01": "a new fan"}

    def fail_a_real_job(*command):
        cluster.run(*command)
        cluster.wait(lambda: cluster.node("node01").drained, "the real job's drain")

    for job in (("srun", "true"), ("sbatch", "--wrap=true")):  # the first is cancelled, and the second requeued
        helpers.resume_with_scontrol(cluster)
        assert "may have failed too" in error_of_history(lambda job=job: fail_a_real_job(*job))
        assert list(out_of_service(cluster)) == ["node01"]


def test_a_drain_that_someone_adds_under_the_nodes_old_reason_stays(make_site):
    cluster = make_site(1, "Prolog={dir}/site-prolog")
    cluster.scontrol("update", "NodeName=node01", "State=DOWN", "Reason=bad PSU")
    _, go_on = hold_our_prolog(cluster, "history", "node01")
    wait_for_the_next_second(cluster)
    helpers.drain_as_someone_else(cluster, "bad PSU")
    go_on()
    assert out_of_service(cluster) == {"node01": "bad PSU"}


def pause_the_undo(cluster):
    """Let our Prolog fail, and hold the command once the node is drained. Returns a function that ends it."""
    gate = cluster.dir / "work/gate"
    helpers.spy_on_slurm(cluster, f"while [ -e {gate} ]; do /bin/sleep 0.1; done")
    _, go_on = hold_our_prolog(cluster, "history", "node01")
    gate.touch()
    (cluster.dir / "go").touch()
    cluster.wait(lambda: cluster.node("node01").drained, "Slurm's drain")
    return lambda: (gate.unlink(), go_on())


def test_the_drain_of_a_reboot_asap_stays(make_site):
    cluster = make_site(1, "Prolog={dir}/site-prolog")
    write_script(cluster.dir / "site-prolog", "exit 0")
    helpers.start_job(cluster, gpus=0)
    go_on = pause_the_undo(cluster)
    cluster.scontrol("reboot", "ASAP", "node01")
    go_on()
    assert {"DRAIN", "REBOOT_REQUESTED"} <= cluster.node("node01").flags


@pytest.mark.parametrize("ends", ["before", "meanwhile"])
def test_a_drain_that_hides_the_failed_epilog_of_a_real_job_stays(make_site, ends):
    cluster = make_site(1, "Prolog={dir}/site-prolog", "Epilog={dir}/site-epilog")
    end, fail = cluster.dir / "work/end", cluster.dir / "work/fail"
    write_script(cluster.dir / "site-prolog", "exit 0")
    epilog = f'[ "$SLURM_JOB_ID" -lt 4294901760 ] || exit 0; until [ -e {fail} ]; do /bin/sleep 0.1; done; exit 1'
    write_script(cluster.dir / "site-epilog", epilog)
    cluster.run("sbatch", "--output=/dev/null", f"--wrap=: >{end}.waits; until [ -e {end} ]; do sleep 0.1; done")
    cluster.wait(end.with_suffix(".waits").exists, "the job")
    if ends == "before":
        end.touch()
        cluster.wait(lambda: "COMPLETING" in cluster.node("node01").flags, "the Epilog")
        wait_for_the_next_second(cluster)
    go_on = pause_the_undo(cluster)
    end.touch()
    fail.touch()
    cluster.wait(lambda: not cluster.node("node01").busy, "the Epilog to fail")
    go_on()
    assert cluster.node("node01").drained


def test_a_prolog_that_fails_after_srun_has_stopped_waiting_is_undone_too(make_site):
    cluster = make_site(1, "Prolog={dir}/site-prolog", "MessageTimeout=2")
    _, go_on = hold_our_prolog(cluster, "history", "node01", "--json")
    cluster.wait(lambda: cluster.run("pgrep", "-x", "srun").returncode == 1, "srun to give up")
    assert "has undone that drain" in json.loads(go_on())["errors"]["node01"]
    assert out_of_service(cluster) == {}


def test_a_command_that_began_during_anothers_drain_undoes_its_own(make_cluster):
    cluster = make_cluster(nodes=1, conf=["Prolog={dir}/site-prolog"])
    work = cluster.dir / "work"
    named_prolog(cluster, f": >{work}/began; until [ -e {work}/go ]; do /bin/sleep 0.1; done; /bin/sleep 1")
    helpers.drain_as_someone_else(cluster, "Prolog error")
    command = cluster.start("gpuhc", "history", "node01")
    cluster.wait((work / "began").exists, "the Prolog")
    wait_for_the_next_second(cluster)
    cluster.scontrol("update", "NodeName=node01", "State=UNDRAIN", f"Reason={RESUMED}")  # as the other command does
    (work / "go").touch()
    assert "has undone that drain" in "".join(command.communicate()) and not cluster.node("node01").drained


@pytest.mark.parametrize(("reason", "afterwards"), [("Prolog error", None), ("fan", "fan")])
def test_a_failure_that_slurmd_reports_late_is_undone_on_a_node_that_was_resumed_meanwhile(cluster, reason, afterwards):
    """slurmd answers srun before it tells the controller. Here the test makes that report, after the third read."""
    helpers.drain_as_someone_else(cluster, reason)
    calls = helpers.spy_on_slurm(cluster)
    undo = """if True:
        import os
        from slurm_gpuhealth.config.load import load
        from slurm_gpuhealth.fleet import prolog_drain
        from slurm_gpuhealth.slurm.client import Slurm
        slurm = Slurm(load(os.environ["GPUHC_CONFIG"], "head").paths)
        before = prolog_drain.read_before(slurm, "node01")
        os.system("scontrol update NodeName=node01 State=UNDRAIN")
        prolog_drain.undo(slurm, before)
    """
    undoing = cluster.start(sys.executable, "-c", undo)
    cluster.wait(lambda: len(calls()) > 3 or undoing.poll() is not None, "the wait for the report")
    helpers.drain_as_someone_else(cluster, "Prolog error")
    assert undoing.communicate() == ("", "")
    assert (state.reason if (state := cluster.node("node01")).drained else None) == afterwards
