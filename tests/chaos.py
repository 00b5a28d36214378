"""A seeded storm on real Slurm, with the promises checked as it goes.

It runs on five nodes, with withholding, gap tests and spares turned on. After every 50 faults it lets the nodes
recover, and `chaos_audit` checks their records. The seed fixes the choice of faults, and not the moment at which each
strikes, so two runs of one seed differ.

For a long one: sudo .venv/bin/python -m tests.chaos SEED FAULTS
"""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from slurm_gpuhealth.sim.cluster import Cluster
from slurm_gpuhealth.sim.sandbox import SimError
from tests import helpers
from tests.chaos_audit import USUAL_LEVEL, Audit
from tests.slurm.test_spares import reservations, reserve

STORM = 50  # faults between two calms
# The faults, by their rows in the table that a long storm prints.
ROWS = (
    {"gpu": "A GPU fault", "application_xid": "an application or forged XID"},
    {"kill_worker": "A killed worker", "kill_hook_or_diag": "hook or diag", "kill_cli": "`requalify`"},
    {"hang_nvml": "A hung NVML", "hang_dcgm": "a hung DCGM", "stop_controller": "a stopped controller"},
    {"fill_disk": "A full disk", "damage_store": "a damaged store"},
    {"administrator_drains": "An administrator's drain", "administrator_resumes": "their resume"},
    {"memtest": "A fault that only level 4 shows", "level_1": "`requalify --level 1`", "hold": "a `gpuhc drain` hold"},
    {"busy_gpu": "A memory fault beside a long job", "batch_gpu": "a fault under a batch job"},
    {"kill_task": "A killed gap test, withholding or replacement", "cancel_placeholder": "a cancelled placeholder"},
)
# The chance that what is wrong ends after each fault. A wrong resume takes some seconds, so some things last longer.
ENDS, ENDS_LATER = 0.4, {"hold": 0.1, "memtest": 0.2, "long": 0.1, "batch": 0.15}
HOLD = "waiting for a spare part"
THEIRS = "an administrator is at work"
# Each node's calls.log gets every state that gpuhc writes, beside the calls of the node's own tools.
SPY = """case "$*" in *State=*) echo "slurm $3 $4" >>{nodes}/${{2#NodeName=}}/calls.log ;;
*gpuhc-withheld*--wrap*) words="$*"; name=${{words##*--nodelist=}}
    echo placeholder >>{nodes}/${{name%% *}}/calls.log ;; esac"""
TASKS = ("node.isolation.withhold", "node.gaps.job", helpers.REPLACE, helpers.NOTIFY_JOBS)
GAPS = [
    "PreemptType=preempt/partition_prio",
    "PreemptMode=CANCEL",
    "PartitionName=gpuhc Nodes=ALL Hidden=YES RootOnly=YES PriorityTier=0 PreemptMode=CANCEL",
]
DCGMI = """[ "$1" != diag ] || exec {python} -I {recorder} {node} "$@"
exec {node}/bin/dcgmi "$@"
"""
RECOVERY = {
    "auto": True,
    "diag_level": USUAL_LEVEL,
    "probation": "0s",
    "repairs": ["reset", "reboot"],
    "retry_after": "10ms",
    "max_retries": 30,
    "max_incidents": 1000,
}


class Chaos:
    """The last node has bad memory and is drained from the start. The others have only faults that pass."""

    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        *self.healthy, self.broken = cluster.names
        self.done, self.needed_a_person = Counter(), 0
        self.undo = {}  # what is wrong for now, by what ends it
        self.spared = {}  # see may_lose
        self.hooks = []
        self.sruns = {}  # by the job's name
        short = {"deadline": "12s"}
        cluster.configure(boot_grace="0s", recovery=RECOVERY, prolog=short, epilog=short, healthcheck=short)
        cluster.configure(fleet={"max_drains": 1}, suspects={"test_every": "never"})
        cluster.configure(isolation={"gpus": True}, jobs={"on_fault": "replace"})
        reserve(cluster, "spares", self.healthy[-1])
        cluster.configure(paths={"dcgmi": f"{cluster.dir}/nodes/{{node}}/bin/recorded-dcgmi"})
        helpers.spy_on_slurm(cluster, SPY.format(nodes=cluster.dir / "nodes"))
        recorder = Path(__file__).with_name("chaos_dcgmi.py")
        for name in cluster.names:
            self.state(name).mkdir(0o700, exist_ok=True)
            cluster.run("mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", str(self.state(name)))
            helpers.set_dcgm(cluster[name], seconds=0.5)
            dcgmi = DCGMI.format(python=sys.executable, recorder=recorder, node=cluster[name].dir)
            helpers.write_script(cluster[name].dir / "bin/recorded-dcgmi", dcgmi)
        cluster[self.broken].inject("bad-memory")
        helpers.break_node(cluster, node=self.broken)

    def state(self, name):
        return self.cluster[name].dir / "state"

    def clear(self, *kinds, name=None):
        for key in [key for key in self.undo if (not kinds or key[0] in kinds) and name in (None, key[1])]:
            if undo := self.undo.pop(key, None):  # an earlier one may have needed the controller, and started it
                undo()

    def lasts(self, kind, name, undo):
        self.undo[kind, name] = undo
        return True

    def kill(self, name, what):
        pids = self.cluster.processes(name, what)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return bool(pids)

    def audit(self, name):
        return Audit(self.cluster[name].calls())

    def can_ask(self, name):
        """Whether the node would take a command from the head node."""
        return ("controller", None) not in self.undo and ("admin", name) not in self.undo

    def requalify(self, name, *options):
        if "--force" in options:
            self.cluster[name].note_call("hold forced")
        return self.cluster.gpuhc("requalify", name, *options)

    def must_remember(self, name):
        """The words for a hold or a level 4 fault that the node has. No passive check could find either again."""
        memtest = ("memtest", name) in self.undo or self.audit(name).owes_level_4
        return [word for word, has in ((HOLD, ("hold", name) in self.undo), ("memtest", memtest)) if has]

    def spare_one_record(self, name):
        """Call this before the node gets something that it must remember."""
        self.clear("disk", name=name)
        if not self.must_remember(name):
            self.spared[name] = self.random.choice(["store", "reason"])

    def may_lose(self, name, record):
        """gpuhc has two records, the "store" and the "reason". While it must remember something, one is spared."""
        if not (words := self.must_remember(name)):
            return True
        if self.spared[name] == record or ("controller", None) in self.undo:
            return False
        return record == "reason" or all(word in self.cluster.node(name).reason for word in words)

    # The faults. Each says whether it happened.

    def fault_gpu(self, name):
        fault = self.random.choice(["double-bit-error", "double-bit-error", "xid95", "off-the-bus", "gsp-timeout"])
        return self.inject(name, fault, self.random.randrange(8))

    def inject(self, name, fault, gpu):
        machine, label = self.cluster[name], f"fault {self.done.total()}"
        machine.note_call(label, f"strikes gpu{gpu}")
        machine.inject(fault, gpu)
        note = f"echo {label} is-visible >>{machine.dir}/calls.log"
        self.cluster.start("flock", str(self.state(name) / "node.lock"), "sh", "-c", note)
        return True

    def start_batch_job(self, kind, *options):
        """Return its node and its GPU, or None if Slurm does not start it soon. It runs until the fault `kind` ends."""
        if ("controller", None) in self.undo or any(key[0] == kind for key in self.undo):
            return None
        cluster, where = self.cluster, self.cluster.dir / f"work/where-{self.done.total()}"
        script = f"echo $SLURMD_NODENAME $SLURM_JOB_GPUS >{where}.new; mv {where}.new {where}; exec sleep 3600"
        options = [f"--job-name={kind}", "--gres=gpu:1", f"--exclude={self.broken}", *options]
        cluster.run("sbatch", *options, "--wrap", script)
        with suppress(SimError):
            cluster.wait(where.exists, "the job", 5)
            name, gpu = where.read_text().split()
            where.unlink()
            return name, int(gpu)
        self.cancel(kind)
        return None

    def cancel(self, kind):
        self.clear("controller")
        self.cluster.wait(lambda: self.cluster.run("scancel", f"--name={kind}").returncode == 0, "scancel")

    def fault_busy_gpu(self, _):
        if not (started := self.start_batch_job("long", "--no-requeue")):
            return False
        name, gpu = started
        self.cluster[name].note_call("long starts")

        def end():
            self.cluster[name].note_call("long ends")
            self.cancel("long")

        self.inject(name, "double-bit-error", (gpu + self.random.randint(1, 7)) % 8)
        self.check_health(name)
        return self.lasts("long", name, end)

    def fault_batch_gpu(self, _):
        if not (started := self.start_batch_job("batch")):
            return False
        self.inject(started[0], "xid95", started[1])
        self.check_health(started[0])
        return self.lasts("batch", None, lambda: self.cancel("batch"))

    def fault_kill_task(self, _):
        return sum(self.kill(name, task) for name in self.healthy for task in TASKS) > 0

    def our_jobs(self):
        listed = self.cluster.run("squeue", "-a", "-h", "-o", "%j").stdout.split()
        return [name for name in listed if name.startswith("gpuhc-")]

    def fault_cancel_placeholder(self, _):
        names = [] if ("controller", None) in self.undo else [job for job in self.our_jobs() if "withheld" in job]
        return bool(names) and self.cluster.run("scancel", f"--name={names[0]}").returncode == 0

    def fault_application_xid(self, name):
        self.cluster[name].inject(self.random.choice(["xid13", "xid31", "xid43"]), 0)
        self.cluster[name].log("NVRM: Xid (PCI:0000:18:00): 120, forged", priority=12)
        return True

    def fault_kill_worker(self, name):
        return self.kill(name, helpers.WORKER)

    def fault_kill_hook_or_diag(self, name):
        return self.kill(name, helpers.HOOK) | self.kill(name, "dcgmi")

    def fault_kill_cli(self, name):
        if not self.can_ask(name):
            return False
        # After one line the request is still on its way. With --force, it could end a hold that is placed later.
        lines = self.random.randint(1, 2)
        options = ["--force"] if lines == 2 and ("hold", name) not in self.undo else []
        if options:
            self.cluster[name].note_call("hold forced")
        following = self.cluster.start("gpuhc", "requalify", name, *options)
        for _ in range(lines):
            following.stdout.readline()
        with suppress(OSError, IndexError):
            os.kill(self.cluster.child_of(following.pid), signal.SIGKILL)
        return True

    def fault_stop_controller(self, name):
        if ("controller", None) in self.undo:
            return False
        self.cluster.stop_daemon("slurmctld")
        return self.lasts("controller", None, lambda: self.cluster.start_daemon("slurmctld"))

    def fault_hang_nvml(self, name):
        def set_stuck(stuck):
            with self.cluster[name].changing() as hardware:
                hardware.gpus[0].stuck = stuck

        set_stuck(True)
        return self.lasts("nvml", name, lambda: set_stuck(False))

    def fault_hang_dcgm(self, name):
        self.cluster[name].inject("dcgm-hang")
        return self.lasts("dcgm", name, lambda: helpers.set_dcgm(self.cluster[name], hangs=False))

    def fault_fill_disk(self, name):
        if not self.may_lose(name, "store"):
            return False
        self.cluster.run("dd", "if=/dev/zero", f"of={self.state(name)}/filler", "bs=64k")
        return self.lasts("disk", name, lambda: self.cluster.run("rm", f"{self.state(name)}/filler"))

    def fault_damage_store(self, name):
        if not self.may_lose(name, "store"):
            return False
        script = 'printf "not a database%.0s" $(seq 400) | dd of="$0/gpuhc.db" conv=notrunc'
        self.cluster.run("sh", "-c", script, str(self.state(name)))
        return True

    def as_administrator(self, name, *settings):
        # Slurm has no compare-and-swap. The node lock keeps this out of the moment between gpuhc's read and write.
        lock = ["flock", "-w", "2", str(self.state(name) / "node.lock")]
        # A call that times out may still be applied, so a drain counts once it is confirmed, and its end at once.
        script = '[ $2 = State=DRAIN ] || echo "admin $2" >>"$0"; scontrol update "$@" && echo "admin $2" >>"$0"'
        log = str(self.cluster[name].dir / "calls.log")
        return self.cluster.run(*lock, "sh", "-c", script, log, f"NodeName={name}", *settings).returncode == 0

    def fault_administrator_drains(self, name):
        if ("controller", None) in self.undo or not self.may_lose(name, "reason"):
            return False
        if not self.as_administrator(name, "State=DRAIN", f"Reason={THEIRS}"):
            return False

        def lift():
            self.clear("controller")
            state = self.cluster.node(name)
            assert state.drained, f"promise 2: {state}"
            assert state.reason.startswith(THEIRS), f"promise 2: {state}"
            self.cluster.wait(lambda: self.as_administrator(name, "State=UNDRAIN"), "the administrator's turn")

        return self.lasts("admin", name, lift)

    def fault_administrator_resumes(self, name):
        if not self.can_ask(name) or not self.may_lose(name, "reason") or not self.cluster.node(name).drained:
            return False
        return self.as_administrator(name, "State=UNDRAIN")

    def fault_memtest(self, name):
        """If the node refuses the request, as it does during another person's run, the fault stays hidden."""
        if not self.can_ask(name) or "memtest" in self.must_remember(name):
            return False
        machine, gpu = self.cluster[name], self.random.randrange(8)

        def mend():
            with machine.changing() as hardware:
                hardware.gpus[gpu].memtest_errors = False

        self.spare_one_record(name)
        machine.inject("memtest-errors", gpu)
        self.requalify(name, "--level", "4", "--detach")
        return self.lasts("memtest", name, mend)

    def fault_level_1(self, name):
        # Until a test has found the broken node's bad memory, level 1 is enough for what gpuhc knows of that node.
        if not self.can_ask(name) or (name == self.broken and "diagnostic" not in self.cluster.node(name).reason):
            return False
        self.cluster[name].note_call("level-1 asking")
        self.requalify(name, "--level", "1", "--detach")
        self.cluster[name].note_call("level-1 asked")
        return True

    def fault_hold(self, name):
        if not self.can_ask(name) or ("hold", name) in self.undo:
            return False
        self.spare_one_record(name)
        if self.cluster.gpuhc("drain", name, "--reason", HOLD).returncode != 0:
            return False
        self.cluster[name].note_call("hold placed")

        def end():
            self.clear("controller")
            self.requalify(name, "--force", "--detach")

        return self.lasts("hold", name, end)

    def run_a_job(self, name):
        log = self.cluster[name].dir / "calls.log"
        job = f"echo job starts gpu$SLURM_STEP_GPUS >>{log}; sleep 0.3; echo job ends >>{log}"
        label = f"storm-{len(self.sruns)}"
        options = ["--immediate=2", f"--job-name={label}", "-w", name, "--gres=gpu:1"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.sruns[label] = self.cluster.start("srun", *options, "sh", "-c", job, **quiet)

    def cancel_abandoned_jobs(self):
        """An srun that gives up during a controller outage leaves its job running, and gpuhc would wait for it."""
        for label in self.cluster.run("squeue", "-h", "-t", "RUNNING", "-o", "%j").stdout.splitlines():
            if label in self.sruns and self.sruns[label].poll() is not None:
                self.cluster.run("scancel", f"--name={label}")

    def check_health(self, name):
        """One in the background, as Slurm would start it."""
        env = {"SLURMD_NODENAME": name}
        if len(self.cluster.processes(name, "etc/healthcheck")) < 2:
            self.hooks.append(self.cluster.start(str(self.cluster.dir / "etc/healthcheck"), env=env))

    def strike(self, kind, name):
        if not getattr(self, f"fault_{kind}")(name):
            return
        self.done[kind] += 1
        if kind not in ("application_xid", "memtest", "level_1"):
            for affected in self.cluster.names if kind in ("stop_controller", "kill_task") else [name]:
                self.cluster[affected].note_call("storm", kind)

    def end_some_faults(self):
        for kind, name in list(self.undo):
            is_due = self.random.random() < ENDS_LATER.get(kind, ENDS)
            if is_due and (kind != "memtest" or self.audit(name).owes_level_4):  # nobody mends what no test has found
                self.clear(kind, name=name)

    def storm(self, faults):
        kinds = [kind for row in ROWS for kind in row] + ["gpu", "kill_worker"] * 2
        self.hooks, pause = [], threading.Event()
        self.cluster.configure(sweep={"mode": "job", "every": "30s"})
        while self.done.total() < faults:
            kind = self.random.choice(kinds)
            anywhere = kind.startswith("kill_") or kind == "level_1"
            self.strike(kind, self.random.choice(self.cluster.names if anywhere else self.healthy))
            self.end_some_faults()
            self.check_health(self.random.choice(self.cluster.names))
            self.run_a_job(self.random.choice(self.healthy))
            pause.wait(self.random.uniform(0, 0.6))  # so that the next fault strikes at a random step

    def is_back(self, name):
        """Run a health check, and do what a person would if the node waits for one."""
        cluster = self.cluster
        if cluster.processes(name, helpers.WORKER):
            return False
        cluster.health_check(name)
        state = cluster.node(name)
        if not state.drained:
            return not state.busy and not cluster.processes(name, helpers.WORKER)
        is_unclaimed = state.reason.startswith(("Prolog error", "resumed by"))
        assert not is_unclaimed, f"promise 2: our own drain is not known to be ours: {state}"
        if "gpuhc: held" in state.reason or "waiting: " in state.reason:
            self.needed_a_person += HOLD not in state.reason
            self.requalify(name, "--force", "--repair", "reboot")
        return False

    def calm(self):
        """Every healthy node comes back. One that the storm made fail up to the end of its ladder needs a person."""
        self.clear()
        self.cluster.configure(sweep={"every": "never"})
        # Exit -9 is a wrapper that died with its node.
        assert {hook.wait(120) for hook in self.hooks} <= {0, -9, 137}, "promise 5: a health check failed"
        away = list(self.healthy)

        def all_are_back():
            self.cancel_abandoned_jobs()
            away[:] = [name for name in away if not self.is_back(name)]
            return not away

        self.cluster.wait(all_are_back, "the healthy nodes to return", 360)

        def nothing_is_left():
            left = [*self.our_jobs(), *(name for name in reservations(self.cluster) if name.startswith("gpuhc_job"))]
            for name in self.healthy if left else ():
                self.cluster.health_check(name)
            return not left

        self.cluster.wait(nothing_is_left, "our own jobs and reservations to go", 120)

    def broken_promises(self):
        return [f"{name}: {what}" for name in self.cluster.names for what in self.audit(name).broken]

    def check(self):
        """Check the promises, after a calm."""
        broken = self.broken_promises()
        assert not broken, "\n".join(broken)
        assert self.cluster.node(self.broken).drained, "promise 1: the broken node is in service"
        for name in self.healthy:
            status = helpers.check(self.cluster, node=name)["status"]
            assert status in ("ok", "warning"), f"promise 3: {name} has forgotten a fault"
        for name in self.cluster.names:
            state = str(self.state(name))
            log = self.cluster.run("cat", f"{state}/gpuhc.log").stdout
            if "the store is damaged" in log:
                kept = self.cluster.run("sh", "-c", 'cat "$0"/gpuhc.db.damaged-* | head -c 14', state).stdout
                assert kept, "promise 8: a damaged store was not kept"
            crashes = [line for line in log.splitlines() if "error: crashed" in line and "StoreError" not in line]
            assert not crashes, crashes

    @property
    def resumes(self):
        return sum(self.audit(name).resumes for name in self.cluster.names)

    def run(self, faults, after_each_storm=lambda: None):
        for so_far in [*range(STORM, faults, STORM), faults]:
            self.storm(so_far)
            self.calm()
            self.check()
            after_each_storm()

    def table(self):
        """Return how often each fault struck, and the outcome, as Markdown."""
        rows = [f"| {'; '.join(row.values())} | {'; '.join(str(self.done[k]) for k in row)} |" for row in ROWS]
        outcome = f"Nodes resumed {self.resumes} times, and {self.needed_a_person} times one needed a person."
        outcome += f" A GPU was withheld {sum(self.audit(name).withholdings for name in self.healthy)} times."
        return "\n".join(["| Fault | Times |", "|---|---|", *rows, "", outcome])


def make_cluster(factory=Cluster):
    """A node that has refused a job can stay drained for MinJobAge, so that is short like the storm's other times."""
    conf = ["MessageTimeout=3", "MinJobAge=20", "ReturnToService=2", "ResumeTimeout=600", *GAPS]
    return factory(nodes=5, conf=conf)


def main(seed, faults):
    began = time.monotonic()
    with make_cluster() as cluster:
        chaos = Chaos(cluster, seed)

        def show_progress():
            minutes = (time.monotonic() - began) / 60
            print(
                f"{chaos.done.total()} of {faults} faults, {chaos.resumes} resumes, {minutes:.1f} minutes", flush=True
            )

        try:
            chaos.run(faults, show_progress)
        except BaseException:
            print(cluster.run("sinfo", "-R", "-o", "%N %T %E").stdout)
            print(
                cluster.run("squeue", "-a", "-o", "%A %j %T %M %N %r").stdout, cluster.daemon_log("slurmctld")[-4000:]
            )
            for name in cluster.names:
                print(cluster.run("tail", "-n", "25", f"{chaos.state(name)}/gpuhc.log").stdout)
                print(*cluster[name].calls()[-25:], "", sep="\n")
            raise
        print(f"\n{chaos.table()}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
