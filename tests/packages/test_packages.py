"""The .deb and the .rpm, under the real dpkg and rpm, on a node that has real Slurm and no network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_gpuhealth import __version__
from tests import helpers
from tests.guard import PACKAGE

PREFIX = "/usr/lib/gpuhc"
SITE = f"{PREFIX}/lib/python3/site-packages"
LIVE = f"\npython={PREFIX}/bin/python\n"
NAME = "slurm-gpuhealth"
# On Debian, rpm knows of no Python and no shell. It gives scriptlets an empty /tmp, which is where the simulator lives.
RPM = "rpm --dbpath /run/rpm --nodeps --define '__transaction_unshare_paths /home'"


class Host:
    """A node whose system folders are its own."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.hooks = cluster.dir / "etc"  # where slurm.conf says, which is not the default
        self.sh(str(Path(__file__).with_name("private-system.sh")))
        assert self.sh("test ! -f /usr/bin/systemctl && test ! -f /usr/sbin/reboot && ls -A /etc/slurm") == ""
        (cluster.dir / "bin/gpuhc").unlink()  # the checkout's
        self._systemctl = cluster.dir / "systemctl.log"
        helpers.write_script(cluster.dir / "bin/systemctl", f'echo "$@" >>{self._systemctl}')
        self.sh("mkdir -p /run/systemd/system && ln -sf $(command -v systemctl) /usr/local/bin/")

    def sh(self, script):
        ran = self.cluster.run("sh", "-ec", script, env=self.cluster.env | {"SLURMD_NODENAME": "node01"})
        assert ran.returncode == 0, ran.stdout + ran.stderr
        self.stderr = ran.stderr
        return ran.stdout

    def systemctl_calls(self):
        calls = self._systemctl.read_text().splitlines()
        self._systemctl.write_text("")
        return calls

    def prologs(self):
        return [self.sh(f"cat {folder}/prolog") for folder in (self.hooks, "/etc/gpuhc")]

    def assert_a_job_runs(self):
        assert helpers.srun(self.cluster, "echo", "ran").stdout == "ran\n"
        assert not self.cluster.node("node01").drained
        assert not (self.cluster["node01"].dir / "state/hook-error").exists()

    def set_up(self):
        assert self.sh("gpuhc --version") == f"gpuhc {__version__}\n"
        assert self.systemctl_calls() == ["daemon-reload"]
        assert "requalify" in self.sh("gpuhc-operator --help")
        self.sh("grep -q '^# %GROUP ' /usr/share/gpuhc/operators/sudoers; ! ls /etc/sudoers.d/*gpuhc*")
        self.sh("test ! -e /etc/gpuhc; ! ls /etc/systemd/system/*/gpuhc-watch.service")
        self.sh(f"ls {SITE}/slurm_gpuhealth/node/hook/__pycache__/prolog.*.pyc")
        self.sh(f"gpuhc setup --dir {self.hooks}; gpuhc setup; echo '# edited' >>/etc/gpuhc/gpuhc.toml")
        assert all(LIVE in text for text in self.prologs())
        self.assert_a_job_runs()
        self.configs = self.sh(f"cat {self.hooks}/gpuhc.toml /etc/gpuhc/gpuhc.toml")
        self.sh(f"echo '# of the old version' | tee -a {self.hooks}/prolog /etc/gpuhc/prolog")

    def assert_upgraded(self):
        assert self.stderr == ""
        assert self.systemctl_calls() == ["daemon-reload", "try-restart gpuhc-watch.service"]
        assert all(LIVE in text and "of the old version" not in text for text in self.prologs())
        assert self.sh(f"cat {self.hooks}/gpuhc.toml /etc/gpuhc/gpuhc.toml") == self.configs
        self.assert_a_job_runs()

    def assert_removed(self):
        assert "stop gpuhc-watch.service" in self.systemctl_calls()
        self.sh(f"test ! -e {PREFIX}; test ! -e /usr/bin/gpuhc; grep -q '# edited' /etc/gpuhc/gpuhc.toml")
        assert all("\npython=\n" in text for text in self.prologs())
        chained = self.cluster.dir / "chained"
        chained.unlink(missing_ok=True)
        helpers.write_script(self.hooks / "prolog.d/site", f": >{chained}")
        self.assert_a_job_runs()
        assert chained.exists()


@pytest.mark.timeout(900)
def test_the_packages_from_install_to_removal(tmp_path, make_cluster):
    """One test, since the build is slow and would be repeated by each process of a parallel run."""
    argv = [PACKAGE, "--output", str(tmp_path), "deb", "rpm"]
    subprocess.run(argv, env={**os.environ, "VENV": sys.prefix}, check=True)
    [deb], [rpm] = tmp_path.glob("*_all.deb"), tmp_path.glob("*.noarch.rpm")
    live_through_the_deb(Host(make_cluster(nodes=1)), deb)
    live_through_the_rpm(Host(make_cluster(nodes=1)), rpm)
    assert not os.path.lexists(PREFIX) and not os.path.lexists("/etc/gpuhc")


def live_through_the_deb(host, deb):
    cluster = host.cluster
    host.sh(f"dpkg --path-include='/usr/share/doc/*' --install {deb}")
    assert host.sh(f"dpkg --verify {NAME}; find {PREFIX} -name '*.so' -o ! -type l -perm /022 -o ! -user root") == ""
    host.sh(f"""
        cd /usr/share
        ls man/man8/gpuhc.8.gz doc/{NAME}/docs/start/install.md doc/{NAME}/etc/prometheus/alerts.yml
        ls gpuhc/grafana/*.json
        grep -q 'Apache License' doc/{NAME}/copyright
        for file in bash-completion/completions/gpuhc zsh/vendor-completions/_gpuhc fish/*/gpuhc.fish; do
            grep -q _GPUHC_COMPLETE $file
        done
        ls {SITE}/tomli/__init__.py {SITE}/clustershell-*/licenses/COPYING*
        grep -qx 'ExecStart=/usr/bin/gpuhc watch' /usr/lib/systemd/system/gpuhc-watch.service
    """)
    host.set_up()

    host.sh(f"""
        dpkg-deb --raw-extract {deb} /run/next
        sed -i 's/^Version: .*/&.1/' /run/next/DEBIAN/control
        dpkg-deb -Znone --build /run/next /run/next.deb
        dpkg --unpack /run/next.deb
    """)
    host.assert_a_job_runs()  # in the middle of the upgrade
    host.sh(f"dpkg --configure {NAME}")
    host.assert_upgraded()

    helpers.srun(cluster, "inject", "node01", "off-the-bus", "0")
    assert cluster.node("node01").reason.startswith("gpuhc: xid79 gpu0")
    assert "gpuhc: xid79 gpu0" in host.sh(f"dpkg --remove {NAME}")
    assert cluster.node("node01").drained
    helpers.resume_with_scontrol(cluster)
    host.assert_removed()
    host.sh(f"dpkg --purge {NAME}; grep -q '# edited' /etc/gpuhc/gpuhc.toml")
    host.assert_a_job_runs()


def live_through_the_rpm(host, rpm):
    host.sh(f"{RPM} --install {rpm}")
    host.sh(f"ls /usr/share/zsh/site-functions/_gpuhc /usr/share/licenses/{NAME}/LICENSE")
    host.set_up()
    host.sh(f"{RPM} --reinstall {rpm}")
    host.assert_upgraded()
    host.sh(f"ln -sf /nonexistent {PREFIX}/bin/python")  # so that gpuhc uninstall fails
    host.sh(f"{RPM} --erase {NAME}")
    assert "uninstall did not finish" in host.stderr
    host.assert_removed()
