"""`gpuhc demo`: real commands on a simulated cluster, each after a sentence that says what it shows.

Each part waits until what it describes has happened, and the demo stops with an error if that does not happen.
"""

from __future__ import annotations

import json
import os
import pwd
import shlex
import shutil
import signal
import sys
import tempfile
import textwrap
from collections.abc import Callable

from slurm_gpuhealth.sim.cluster import Cluster
from slurm_gpuhealth.sim.sandbox import SimError

_TOPOLOGY = """SwitchName=rack1 Nodes=node[01-03]
SwitchName=rack2 Nodes=node[04-08]
SwitchName=spine Switches=rack[1-2]"""
_SINFO_R = ("sinfo", "-R", "-o", "%8N %E")
# It stands for a user's program, and runs until the cluster ends.
_JOB_SCRIPT = '#!/bin/sh\ntouch "started-$SLURM_JOB_NAME"\nexec sleep infinity\n'
_PATIENCE = 120  # seconds for one wait, which only a very busy machine needs
_SHELL_HELP = """
You are in a shell inside the cluster. Leaving it ends the cluster. node05 and node08 are idle. Things to try:
  gpuhc requalify 'node[01,03,07]'    repair and test drained nodes
  gpuhc maintain 'node[05,08]' --batch 1 --run 'echo upgraded'
                                      drain, change, test and resume one node at a time
  inject                              list the faults
  inject node05 off-the-bus 3         break a GPU; the next job or health check finds it
  srun -w node05 --gres=gpu:1 true
  sinfo -R; gpuhc status; gpuhc history node05
The config is $GPUHC_CONFIG.
"""


class Demo:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        kept = ("TERM", "LANG", "LC_ALL", "NO_COLOR", "COLUMNS")
        self._env = cluster.env | {name: os.environ[name] for name in kept if name in os.environ}
        (cluster.dir / "work/job.sh").write_text(_JOB_SCRIPT)

    def say(self, text: str) -> None:
        text = textwrap.fill(
            text, min(110, shutil.get_terminal_size((110, 24)).columns), subsequent_indent="   ", break_on_hyphens=False
        )
        print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)

    def type(self, *argv: str) -> int:
        print(f"$ {shlex.join(argv)}", flush=True)
        return self._cluster.start(*argv, env=self._env, stdout=None, stderr=sys.stdout).wait()

    def _wait(self, condition: Callable[[], object], what: str) -> None:
        self._cluster.wait(condition, what, _PATIENCE)

    def _drained(self) -> set[str]:
        return set(self._cluster.run("sinfo", "-h", "-N", "-t", "drain", "-o", "%N").stdout.split())

    def _jobs(self, *options: str) -> list[str]:
        """Each job's state and nodes."""
        return self._cluster.run("squeue", "-h", "-o", "%T %N", *options).stdout.splitlines()

    def _submit(self, name: str, *options: str) -> None:
        self.type("sbatch", "-J", name, *options, "job.sh")
        self._wait((self._cluster.dir / f"work/started-{name}").exists, f"the job {name} to start")
        reason = ("squeue", "-h", f"--name={name}", "-o", "%r")
        self._wait(lambda: self._cluster.run(*reason).stdout.strip() == "None", f"the Prologs of the job {name}")

    def _run_health_checks(self, *names: str) -> None:
        """Run them until each node has an incident, since Slurm's next round may be half a minute away."""
        cluster = self._cluster

        def all_found() -> bool:
            due = [name for name in names if not (cluster[name].dir / "state/attention").exists()]
            for hook in [cluster.start(str(cluster.dir / "etc/healthcheck"), env={"SLURMD_NODENAME": n}) for n in due]:
                hook.communicate()
            return not due

        self._wait(all_found, f"the health check to find the fault on {', '.join(names)}")

    def faults(self) -> None:
        self.say(
            "1. gpuhc checks the GPUs before and after every job. This job has a bug, and the driver logs Xid 13. "
            "That is no fault of the GPU, so nothing drains."
        )
        self.type("srun", "-w", "node02", "--gres=gpu:8", "inject", "node02", "xid13", "1")
        self._wait(lambda: not self._jobs() and not self._drained(), "the first job to end")
        self.type(*_SINFO_R)

        self.say(
            "2. GPU 2 of node03 has a memory error during a job. That is a real fault: the Epilog drains the node."
        )
        self.type("srun", "-w", "node03", "--gres=gpu:8", "inject", "node03", "double-bit-error", "2")
        self.say("   GPU 5 of idle node06 has one too, and its memory is bad for good. The health check drains it.")
        self.type("inject", "node06", "bad-memory", "5")
        self.type("inject", "node06", "double-bit-error", "5")
        self._run_health_checks("node06")
        self._wait(lambda: not self._jobs() and self._drained() == {"node03", "node06"}, "two drains")
        self.type(*_SINFO_R)

    def requalify(self) -> None:
        self.say(
            "3. Requalify both nodes: a GPU reset, then dcgmi diag -r 3. Only a node that passes comes back. "
            "By default gpuhc starts this by itself."
        )
        self.type("gpuhc", "requalify", "node[03,06]")
        if self._drained() != {"node06"} or not self._cluster["node03"].calls("dcgmi diag -r 3"):
            raise SimError("the demo expected node03 to be tested and resumed, and node06 to stay drained")

    def withhold(self) -> None:
        self.say("4. A long job uses one GPU of node04, and another GPU of that node has a memory error.")
        self._submit("long", "-w", "node04", "--gres=gpu:1")
        self.type("inject", "node04", "double-bit-error", "3")
        self._run_health_checks("node04")
        self.say(
            "   With isolation.gpus on, gpuhc withholds only the bad GPU, and repairs it when the node falls idle. "
            "A new job gets the six others."
        )
        placeholder = "--name=gpuhc-withheld-node04"
        self._wait(
            lambda: self._jobs(placeholder) == ["RUNNING node04"] and "node04" not in self._drained(),
            "node04 to withhold its GPU",
        )
        self.type("srun", "-w", "node04", "--gres=gpu:6", "printenv", "CUDA_VISIBLE_DEVICES")

    def replace(self) -> None:
        self.say(
            "5. A training job runs on two nodes, and node08 is a spare. Then one of the job's GPUs stops responding."
        )
        self._submit("train", "-N2", "--gres=gpu:8", "--exclude=node[01-04]", "--time=60")
        squeue = ("squeue", "--name=train", "-O", "JobID:7,Name:7,State:9,RestartCnt:15,NodeList:12")
        self.type(*squeue)
        self.type("inject", "node07", "xid119", "4")
        self._run_health_checks("node07")
        self.say(
            '   With jobs.on_fault = "replace", the job keeps its healthy node and restarts on the spare, '
            "without waiting in the queue."
        )
        self._wait(lambda: self._jobs("--name=train") == ["RUNNING node[05,08]"], "the job to restart on the spare")
        self.type(*squeue)

    def common_cause(self) -> None:
        self.say("6. One NVLink of node02 fails, and all three nodes of its rack log fatal errors.")
        rack = {"node02": "rack-link-down", "node01": "rack-link-echo", "node03": "rack-link-echo"}
        for name, fault in rack.items():
            self.type("inject", name, fault)
        self._run_health_checks(*rack)
        self.say(
            "   gpuhc drains all three, reports them as one event, and names the node that caused it. "
            "Status shows every problem with its next step."
        )

        def is_found() -> bool:
            causes = json.loads(self._cluster.gpuhc("status", "--json").stdout)["causes"]
            return [(cause["nodes"], cause["culprit"]) for cause in causes] == [(sorted(rack), "node02")]

        self._wait(is_found, "the nodes to find their common cause")
        self.type("gpuhc", "status")

    def report(self) -> str:
        """Return the report's path, which is outside the cluster's directory and so outlives it."""
        folder = os.path.realpath(tempfile.mkdtemp(prefix="gpuhc-demo-"))
        path = os.path.join(folder, "report.html")
        self.say("7. The report is one HTML file, with a map of the fleet and each node's timeline.")
        self.type("gpuhc", "report", "--since", "7d", "--output", path)
        if not os.path.exists(path):
            raise SimError("the demo wrote no report")
        # The demo may run through sudo, and the browser does not.
        os.chmod(path, 0o644)
        os.chmod(folder, 0o755)
        return path

    def shell(self) -> None:
        self._cluster.run("scancel", "--name=train")
        self._wait(lambda: not self._jobs("--name=train"), "the training job to end")
        print(_SHELL_HELP, flush=True)
        env = self._env | {"PS1": r"(simulated cluster) \$ ", "HOME": str(self._cluster.dir / "work")}
        argv = ("bash", "--norc") if os.path.exists("/bin/bash") else ("sh",)
        shell = self._cluster.start(*argv, env=env, stdin=None, stdout=None, stderr=None)
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the shell's
        shell.wait()
        signal.signal(signal.SIGINT, before)


def _set_up(cluster: Cluster) -> None:
    cluster.configure(
        recovery={"auto": False},  # so that drained nodes stay as they are while the demo shows them
        isolation={"gpus": True},
        jobs={"on_fault": "replace"},
    )
    owner = pwd.getpwuid(os.geteuid()).pw_name
    terms = ("Nodes=node08", f"Users={owner}", "StartTime=now", "Duration=infinite", "Flags=IGNORE_JOBS")
    cluster.scontrol("create", "reservation", "ReservationName=spares", *terms)
    for name in cluster.names:
        with cluster[name].changing() as hardware:
            hardware.dcgm.seconds = 1


def run(*, shell: bool) -> None:
    print("Starting a private Slurm cluster of eight nodes. Slurm and gpuhc are real; the GPUs are simulated.")
    print("The simulator's `inject` command causes the faults.", flush=True)
    with Cluster(
        nodes=8, health_check_interval=30, conf=["TopologyPlugin=topology/tree"], topology=_TOPOLOGY
    ) as cluster:
        _set_up(cluster)
        demo = Demo(cluster)
        demo.faults()
        demo.requalify()
        demo.withhold()
        demo.replace()
        demo.common_cause()
        report = demo.report()
        if shell:
            demo.shell()
    print("\nThe cluster is gone. Its GPUs were simulated; all that it leaves on this machine is its report.")
    print(f"Open it in a browser: file://{report}")
