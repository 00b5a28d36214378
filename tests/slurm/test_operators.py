"""docs/how-to/operators.md under the real sudo. The users and the sudoers exist only in the sandbox's own /etc."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import helpers

SHIPPED = Path(__file__).parents[2] / "etc/operators"
AS_OPERATOR = ("setpriv", "--reuid=4711", "--regid=4711", "--clear-groups")
AS_OTHER = ("setpriv", "--reuid=4712", "--regid=4712", "--clear-groups")

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("visudo"), reason="it needs root and sudo")


def sh(cluster, script):
    ran = cluster.run("sh", "-ec", script)
    assert ran.returncode == 0, ran.stderr


def install(cluster):
    """Install both files, at a site whose sudoers lets users keep and set variables."""
    wrapper = cluster.dir / "bin/gpuhc-operator"
    sh(
        cluster,
        f"""
        sed 's|^python=.*|python={sys.executable}|' {SHIPPED}/gpuhc-operator | install -m 755 /dev/stdin {wrapper}
        cp -a /etc /run/etc
        cd /run/etc
        rm -rf sudoers sudoers.d
        printf 'on-call:*:4711:4711::/:/bin/sh\\nvisitor:*:4712:4712::/:/bin/sh\\n' >>passwd
        echo hpc-ops:x:4711:on-call >>group
        echo 'Defaults !env_reset, setenv, env_keep += "GPUHC_CONFIG SUDO_USER"' >sudoers
        echo '@includedir /etc/sudoers.d' >>sudoers
        mkdir -p sudoers.d gpuhc
        sed 's|/usr/bin/gpuhc-operator|{wrapper}|' {SHIPPED}/sudoers >sudoers.d/gpuhc-operators
        chmod 440 sudoers sudoers.d/*
        cp {cluster.config_file} gpuhc/
        mount --bind /run/etc /etc
        visudo -cs
        """,
    )


def test_an_operator_takes_a_node_out_and_back_under_their_own_name_and_can_do_nothing_else(cluster):
    def sudo(*words, user=AS_OPERATOR, **variables):
        return cluster.run(*user, "sudo", "-n", *words, env=cluster.env | variables)

    install(cluster)
    assert sudo("gpuhc-operator", "status").stderr.startswith("sudo: ")
    sh(cluster, "cd /run/etc/sudoers.d; sed -i 's/^# %GROUP /%hpc-ops /' gpuhc-operators; visudo -cs")

    own = {"GPUHC_CONFIG": "/nonexistent", "SLURM_CONF": "/nonexistent", "SUDO_USER": "visitor"}
    for line in (
        *("drain node01 --reason fan", "resume node01 --reason dust", "note node01 ticket"),
        *("drain node01 --reason fan", "pause node01 --for 1h", "unpause node01"),
    ):
        ran = sudo("gpuhc-operator", *line.split(), **own)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    assert cluster.node("node01").drained
    assert helpers.report(sudo("gpuhc-operator", "requalify", "node01", "--force", "--json"))["status"] == "ok"
    assert not cluster.node("node01").drained
    history = sudo("gpuhc-operator", "history", "node01", "--csv").stdout
    assert history.count("on-call as root") >= 7 and "visitor" not in history
    assert helpers.report(sudo("gpuhc-operator", "doctor", "node01", "--json"))["nodes"][0]["mode"] == "live"
    assert "SERIAL" in sudo("gpuhc-operator", "status", "node01", "--gpus").stdout

    assert "No such option: --config" in sudo("gpuhc-operator", "status", "--config", "/nonexistent").stderr
    for refused in (
        sudo("gpuhc-operator", "status", user=AS_OTHER),
        sudo("gpuhc", "status"),
        sudo("-E", "gpuhc-operator", "status"),
        sudo("SUDO_USER=visitor", "gpuhc-operator", "status"),
    ):
        assert refused.stderr.startswith("sudo: ") and not refused.stdout
