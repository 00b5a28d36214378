"""A private, real Slurm cluster around the simulated nodes: munged, slurmctld and a slurmd for each.

The environment can change every cluster: GPUHC_TEST_SLURM is the prefix of a Slurm to run in place of the machine's,
and GPUHC_TEST_CLIENT and GPUHC_TEST_PYSLURM set slurm.client and paths.pyslurm.
"""

from __future__ import annotations

import os
import pwd
import shutil
import signal
import stat
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from slurm_gpuhealth import files
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.sim import cgroups
from slurm_gpuhealth.sim.sandbox import LONG_UPTIME, Ran, Sandbox, SimError, require
from slurm_gpuhealth.slurm.client import parse_node

_CONTROLLER = "slurmctld"
_PORT = 16817


def _supplied(variable: str, *holding: str) -> str | None:
    folder = os.environ.get(variable)
    for name in holding if folder else ():
        if not os.path.exists(f"{folder}/{name}"):
            raise SimError(f"{variable} names {folder}, which has no {name}")
    return os.path.abspath(folder) if folder else None


class Cluster(Sandbox):
    """`with Cluster(nodes=2) as cluster: cluster.run("srun", "-N2", "true")`."""

    def __init__(
        self,
        nodes: int | Sequence[str] = 2,  # how many, or their names
        minors: tuple[int, ...] = tuple(range(8)),
        *,
        health_check_interval: int = 0,  # 0: it runs only when health_check() is called
        conf: Sequence[str] = (),  # more lines for slurm.conf; a repeated key overrides, and {dir} is the sandbox
        gres: str | None = None,  # gres.conf, in which {dev} is the folder of the device files
        gres_count: int | None = None,  # the GPUs that Slurm is told of, if not all
        topology: str | None = None,  # topology.conf; `conf` names its plug-in
        configless: bool = False,
        confined: bool = False,  # with ConstrainDevices and proctrack/cgroup
        spec_limits: bool = False,  # confined, and with slurmd held to one core and 250 MB
        uptime: int = LONG_UPTIME,
    ) -> None:
        super().__init__(nodes, minors, uptime)
        self._interval, self._conf, self._gres = health_check_interval, conf, gres
        self._topology = topology
        self._gres_count = gres_count or len(minors)
        self._configless, self._confined, self._spec_limits = configless, confined or spec_limits, spec_limits
        self.diskless = False  # if so, a reboot wipes the node's state_dir
        self._daemons: dict[str, subprocess.Popen[str]] = {}

    def _start(self) -> None:
        require("munged", "munge")
        self._prefix = _supplied("GPUHC_TEST_SLURM", "sbin/slurmctld", "sbin/slurmd", "bin/srun")
        if not self._prefix:
            for program, package in (("slurmctld",) * 2, ("slurmd",) * 2, ("srun", "slurm-client")):
                require(program, package)
        groups = (
            self._cleanup.enter_context(cgroups.private_groups(f"gpuhc-sim-{os.urandom(4).hex()}"))
            if self._confined
            else {}
        )
        super()._start()
        if self._prefix:
            self.env["PATH"] = self.env["PATH"].replace(":", f":{self._prefix}/bin:{self._prefix}/sbin:", 1)
        self._mount(groups, "cgroup")
        self.slurm_dir = self.dir / "slurm"
        self._write_conf()
        self._start_munged("munge")
        if self._prefix and not self._configless:
            for name in self.names:
                self._set_apart(name, groups)
        if self._configless:  # until it has its config, slurmd knows only munge's usual place in our private /run
            link = 'mkdir /run/munge && ln -s "$0" /run/munge/munge.socket.2'
            self.run("sh", "-c", link, str(self.slurm_dir / "munge.sock")).check_returncode()
        for name in (_CONTROLLER, *self.names):
            self.start_daemon(name)
        self.wait(lambda: all("BootTime=None" not in self._show(name) for name in self.names), "the slurmds")
        stopping = threading.Event()
        rebooter = threading.Thread(target=self._reboot_on_request, args=[stopping], daemon=True)
        rebooter.start()
        self._cleanup.callback(rebooter.join)
        self._cleanup.callback(stopping.set)

    def _start_munged(self, name: str) -> None:
        own = [f"--{kind}-file={self.slurm_dir}/{name}.{kind}" for kind in ("pid", "seed", "log")]
        socket = self.slurm_dir / f"{name}.sock"
        # --force: in a user namespace /tmp has an owner that munged would reject.
        self._spawn(
            f"{name}d", "munged", "-F", "--force", f"-S{socket}", f"--key-file={self.slurm_dir}/munge.key", *own
        )
        self.wait(socket.exists, "munged")

    def _set_apart(self, name: str, groups: Mapping[str, Path]) -> None:
        """Give a node its own munged and cgroups, for a Slurm built without --enable-multiple-slurmd.

        Else a job's second node takes its credential for a replay, and the first to end it kills the others' tasks.
        """
        self._start_munged(f"{name}-munge")
        shared, own = self.slurm_dir, self.slurm_dir / f"conf-{name}"
        own.mkdir(0o755)
        (own / "slurm.conf").write_text(f"Include {shared}/slurm.conf\nAuthInfo=socket={shared}/{name}-munge.sock\n")
        for file in ("gres.conf", "topology.conf") if self._topology else ("gres.conf",):
            (own / file).symlink_to(shared / file)
        if text := files.read_text(str(shared / "cgroup.conf")):
            (own / "cgroup.conf").write_text(text.replace(f"{self.dir}/cgroup", f"{self.dir}/cgroup-{name}"))
        for group in groups.values():
            (group / name).mkdir()
        self._mount({controller: group / name for controller, group in groups.items()}, f"cgroup-{name}")

    def _mount(self, groups: Mapping[str, Path], folder: str) -> None:
        for controller, group in groups.items():
            (self.dir / folder / controller).mkdir(parents=True)
            self.run("mount", "--bind", str(group), str(self.dir / folder / controller)).check_returncode()

    def _first_settings(self) -> dict[str, Any]:
        settings = super()._first_settings()
        if self._prefix:
            settings["paths"]["slurm_bin"] = f"{self._prefix}/bin"
        if pyslurm := _supplied("GPUHC_TEST_PYSLURM", "pyslurm"):
            settings["paths"]["pyslurm"] = pyslurm
        if client := os.environ.get("GPUHC_TEST_CLIENT"):
            settings["slurm"] = {"client": client}
        return settings

    def _make_devices(self) -> None:
        if not self._confined:
            super()._make_devices()
            return
        for minor in self.minors:
            # A cgroup tells devices apart by number. Major 60 is for local use, and has no driver.
            os.mknod(self.dir / f"dev/nvidia{minor}", stat.S_IFCHR | 0o666, os.makedev(60, minor))

    def _write_conf(self) -> None:
        home, user = self.slurm_dir, pwd.getpwuid(os.geteuid()).pw_name
        home.mkdir(0o755)
        conf = str(home / "slurm.conf")
        self.env["SLURM_CONF"] = conf
        if not self._configless:
            self.configure(paths={"slurm_conf": conf})
        files.replace(str(home / "munge.key"), os.urandom(64).hex())
        gres = self._gres or "".join(
            f"Name=gpu File={{dev}}/nvidia{m} Flags=nvidia_gpu_env\n" for m in sorted(self.minors)
        )
        (home / "gres.conf").write_text(gres.replace("{dev}", str(self.dir / "dev")))
        if self._topology:
            (home / "topology.conf").write_text(f"{self._topology}\n")
        if self._confined:
            limits = "ConstrainRAMSpace=yes\nConstrainCores=yes\n" if self._spec_limits else ""
            (home / "cgroup.conf").write_text(
                f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.dir}/cgroup\nConstrainDevices=yes\n{limits}"
            )
        elif self.run("slurmctld", "-V").stdout.split()[-1] >= "24.05":
            (home / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        files.replace(
            str(home / "reboot"), f'#!/bin/sh\n: >"{self.dir}/nodes/$SLURM_NODE_NAME/reboot-requested"\n', 0o755
        )
        lines = f"""
            ClusterName=sim SlurmctldHost=localhost(127.0.0.1) SlurmctldPort={_PORT} SlurmUser={user} SlurmdUser={user}
            AuthType=auth/munge AuthInfo=socket={home}/munge.sock MailProg=/bin/true RebootProgram={home}/reboot
            StateSaveLocation={home}/state SlurmctldPidFile={home}/slurmctld.pid SlurmdPidFile={home}/%n.pid
            SlurmdSpoolDir={home}/spool-%n SlurmdParameters=config_overrides MpiDefault=none KillWait=2
            ProctrackType=proctrack/{"cgroup" if self._confined else "linuxproc"}
            TaskPlugin=task/{"cgroup" if self._confined else "none"}
            SelectType=select/cons_tres SelectTypeParameters=CR_Core GresTypes=gpu PrologFlags=Alloc
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,nohold_on_prolog_fail
            Prolog={self.dir}/etc/prolog Epilog={self.dir}/etc/epilog
            HealthCheckProgram={self.dir}/etc/healthcheck HealthCheckInterval={self._interval}
        """.split()
        if self._configless:
            lines.append("SlurmctldParameters=enable_configless")
        size = "CPUs=8"
        if self._spec_limits:
            size = f"CPUs={os.cpu_count()} CoreSpecCount=1 RealMemory=4000 MemSpecLimit=250"
            lines.append("SelectTypeParameters=CR_Core_Memory")
        for port, name in enumerate(self.names, 17001):
            lines.append(
                f"NodeName={name} NodeHostname={name} NodeAddr=127.0.0.1 Port={port} {size} Gres=gpu:{self._gres_count}"
            )
        own = [line.replace("{dir}", str(self.dir)) for line in self._conf]
        if any(line.startswith("Prolog=") for line in own):  # from 24.05 a second one would add to the first
            lines.remove(f"Prolog={self.dir}/etc/prolog")
        (home / "slurm.conf").write_text("\n".join([*lines, "PartitionName=gpu Nodes=ALL Default=YES", *own, ""]))

    def _spawn(self, name: str, *argv: str) -> None:
        env = {"PATH": self.env["PATH"], "SLURM_NODE_NAME": name}  # which older slurmds do not give RebootProgram
        if not (self._configless and name in self.names):
            own = self.slurm_dir / f"conf-{name}/slurm.conf"
            env["SLURM_CONF"] = str(own) if own.exists() else self.env["SLURM_CONF"]
        with open(self.slurm_dir / f"{name}.log", "w") as log:
            self._daemons[name] = self.start(*argv, env=env, stdout=log, stderr=log, start_new_session=True)

    def start_daemon(self, name: str, *flags: str) -> None:
        """Start "slurmctld", or a node's slurmd."""
        if name == _CONTROLLER:
            self._spawn(name, name, "-D", *flags)
            self.wait(lambda: "Running as primary" in self.daemon_log(name), name)
        else:
            self._spawn(
                name,
                "slurmd",
                "-D",
                "-N",
                name,
                *flags,
                *([f"--conf-server=127.0.0.1:{_PORT}"] if self._configless else []),
            )

    def signal_daemon(self, name: str, number: int) -> None:
        os.kill(self.child_of(self._daemons[name].pid), number)
        if number != signal.SIGSTOP:
            self._daemons[name].send_signal(signal.SIGCONT)

    def stop_daemon(self, name: str, number: int = signal.SIGTERM) -> None:
        self.signal_daemon(name, number)
        self._daemons.pop(name).wait(60)

    def daemon_log(self, name: str) -> str:
        return (self.slurm_dir / f"{name}.log").read_text(errors="replace")

    def reboot(self, name: str) -> None:
        """Cut a node's power, and start it again."""
        self.stop_daemon(name, signal.SIGKILL)
        while pids := self.processes(name):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self[name].boot()
        if self.diskless:
            shutil.rmtree(self[name].dir / "state", ignore_errors=True)
        self[name].note_call("reboot")
        self.start_daemon(name, "-b")

    def _reboot_on_request(self, stopping: threading.Event) -> None:
        while not stopping.wait(0.2):
            for request in self.dir.glob("nodes/*/reboot-requested"):
                # Slurm dates a boot to the second, and ignores one that is no later than its request.
                if not stopping.wait(1.2):
                    request.unlink()
                    self.reboot(request.parent.name)

    def _show(self, name: str) -> str:
        return self.scontrol("show", "node", name)

    def scontrol(self, *args: str) -> str:
        ran = self.run("scontrol", *args)
        ran.check_returncode()
        return ran.stdout

    def node(self, name: str) -> NodeState:
        return parse_node(name, self._show(name))

    def health_check(self, name: str) -> Ran:
        return self.hook("healthcheck", name)
