"""The watcher as systemd starts it: with no SLURMD_NODENAME, and in a sandbox. The host here is called localhost."""

import os
import re
import signal
import socket
import subprocess

import pytest

from slurm_gpuhealth import files
from tests import helpers
from tests.helpers import report, write_script


def one_node_only(cluster):
    """As on a real node, no path depends on the node's name."""
    paths = {key: path.replace("{node}", "node01") for key, path in cluster.settings["paths"].items()}
    cluster.configure(state_dir=str(cluster["node01"].dir / "state"), paths=paths, watch={"interval": "0.2s"})


def live_only_on_node01(cluster):
    one_node_only(cluster)
    cluster.configure(dry_run=True, nodes=[{"match": "node01", "dry_run": False}], dcgm={"health": False})


def wait_for_verdict(cluster):
    cluster.wait((cluster["node01"].dir / "state/verdict").exists, "the watcher's verdict")


def read_only(*folders):
    """The start of a command that sees these folders as ProtectSystem=strict shows them."""
    mounts = "".join(f"mount --bind -o ro {folder} {folder} && " for folder in folders)
    return "unshare", "--mount", "sh", "-c", f'{mounts}exec "$@"', "sh"


def test_it_asks_slurm_for_the_nodes_name(cluster):
    live_only_on_node01(cluster)
    cluster.start("gpuhc", "watch")
    wait_for_verdict(cluster)
    assert report(cluster.gpuhc("check", "--json"))["node"] == "node01"
    cluster["node01"].inject("xid95", 3)
    cluster.wait(lambda: cluster.node("node01").drained, "the drain")


def test_one_that_starts_before_slurm_can_tell_takes_the_name_when_slurmd_is_up(cluster):
    live_only_on_node01(cluster)
    cluster.stop_daemon("node01")
    cluster.configure(paths={"slurm_bin": "/nonexistent"})
    cluster.start("gpuhc", "watch")
    wait_for_verdict(cluster)
    cluster["node01"].inject("xid95", 3)
    cluster.wait(lambda: helpers.events(cluster, "dry-run"), "the fault to be seen in a dry run")
    cluster.configure(paths={"slurm_bin": None})
    cluster.start_daemon("node01")
    cluster.wait(lambda: cluster.node("node01").drained, "the drain")


@pytest.mark.parametrize("renamed", [False, True])
def test_where_scontrol_knows_no_alias_it_takes_the_name_that_the_health_check_is_given(make_cluster, renamed):
    """slurmd finds itself by its full host name, and `scontrol show aliases` does not."""
    node = "NodeName=gpu7 NodeHostname=rack1.example.org NodeAddr=127.0.0.1 Port=17100 CPUs=8"
    cluster = make_cluster(nodes=1, conf=[node], health_check_interval=600)
    cluster.stop_daemon("node01")
    one_node_only(cluster)
    (cluster.dir / "hosts").write_text("127.0.0.1 localhost\n127.0.0.2 rack1.example.org rack1\n")
    cluster.run("sh", "-c", f"mount --bind {cluster.dir}/hosts /etc/hosts && hostname rack1").check_returncode()

    def wait_for_name(name):
        log = str(cluster["node01"].dir / "state/gpuhc.log")
        cluster.wait(lambda: f"{name} watch: info: watching" in (files.read_text(log) or ""), f"the name {name}")

    if not renamed:
        (cluster["node01"].dir / "state/name").unlink()  # slurmd ran a health check before it registered as node01
    cluster.start("gpuhc", "watch")
    if renamed:
        wait_for_name("node01")
        wait_for_verdict(cluster)
    cluster.start("slurmd", "-D", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for_name("gpu7")
    assert report(cluster.gpuhc("check", "--json"))["node"] == "gpu7"


def test_the_hooks_do_not_trust_a_watcher_that_was_given_another_name(cluster):
    live_only_on_node01(cluster)
    cluster.health_check("node01")
    cluster.start("gpuhc", "watch", env={**cluster.env, "SLURMD_NODENAME": "other"})
    wait_for_verdict(cluster)
    (found,) = (f for f in report(cluster.gpuhc("doctor", "--json"))["findings"] if f["check"] == "watcher")
    assert "node name other, not node01" in found["summary"]
    cluster["node01"].inject("xid95", 3)
    cluster.wait(lambda: helpers.events(cluster, "dry-run"), "the fault to be seen in a dry run")
    wait_for_verdict(cluster)
    assert helpers.srun(cluster).returncode != 0 and cluster.node("node01").drained


def test_the_verdict_of_a_dry_run_admits_no_job_once_the_node_is_live(cluster):
    cluster.configure(dry_run=True, dcgm={"health": False})
    machine = cluster["node01"]
    watcher = cluster.start("gpuhc", "watch", env={**cluster.env, "SLURMD_NODENAME": "node01"})
    machine.inject("xid95", 3)
    cluster.wait(lambda: helpers.events(cluster, "dry-run"), "the fault to be seen in a dry run")
    verdict = cluster.wait(lambda: files.read_text(str(machine.dir / "state/verdict")), "the watcher's verdict")
    os.kill(cluster.child_of(watcher.pid), signal.SIGSTOP)
    cluster.configure(dry_run=False)
    # A chained hook makes it fresh again, just before the wrapper looks.
    stamp = f'read -r now _ </proc/uptime; echo "${{now%.*}}${{now#*.}} {verdict.split(maxsplit=1)[1]}"'
    write_script(cluster.dir / "etc/prolog.d/stamp", f"{stamp} >{machine.dir}/state/verdict")
    assert helpers.job_hook(cluster, "prolog").returncode == 1


def test_what_it_starts_runs_outside_its_sandbox(cluster):
    one_node_only(cluster)
    out = cluster.dir / "out"
    out.mkdir()
    # As systemd does, this starts the command afresh: in the first process's mounts, and with only the given variables.
    options = 'case $1 in --setenv=*) variables="$variables ${1#*=}" ;; esac; shift'
    stand_in = f'while [ "$1" != -- ]; do {options}; done; shift\nexec nsenter -t 1 -m -r env -i $variables "$@"'
    cluster.configure(
        paths={"systemd_run": write_script(cluster.dir / "systemd-run", stand_in)},
        notify={"command": ["sh", "-c", f'echo "$GPUHC_TEXT" >>{out}/notices']},
        prometheus={"textfile": f"{out}/gpuhc.prom"},
    )
    cluster.start(*read_only(out), "gpuhc", "watch")
    wait_for_verdict(cluster)
    cluster["node01"].inject("lost", 3)  # which a child of the watcher acts on
    cluster.wait(lambda: "fell off the bus" in (files.read_text(f"{out}/notices") or ""), "the notice")
    assert (out / "gpuhc.prom").exists()


@pytest.mark.parametrize("exists", [True, False])
def test_a_read_only_state_dir_names_the_setting_of_the_unit(sandbox, exists):
    state = sandbox.dir / "work/state"
    if exists:
        state.mkdir()
    sandbox.configure(state_dir=str(state))
    ran = sandbox.run(*read_only(state.parent), "gpuhc", "watch")
    assert ran.returncode == 3 and f"ReadWritePaths={state}" in ran.stderr


def test_drains_and_alerts_reach_syslog_at_warning_or_above(cluster):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(cluster.dir / "syslog"))
        syslog.settimeout(60)
        cluster.configure(log={"syslog_socket": str(cluster.dir / "syslog")})
        helpers.break_node(cluster, "xid79")  # which needs a reboot, and that is not allowed
        severities = {}
        while "alert" not in severities:
            priority, kind = re.match(r"<([0-9]+)>[^:]+: [^:]+: \w+: ([\w-]+)", syslog.recv(4000).decode()).groups()
            severities[kind] = int(priority) & 7
    assert (severities["drain"], severities["alert"]) == (4, 3)
