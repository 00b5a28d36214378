"""What an administrator or a user does to a cluster, in a line each."""

import json
import os
import signal
from contextlib import closing, suppress
from functools import cache
from importlib.util import find_spec

from slurm_gpuhealth import files
from slurm_gpuhealth.sim.sandbox import Sandbox
from slurm_gpuhealth.sim.systemctl import define
from slurm_gpuhealth.store.database import Database
from slurm_gpuhealth.store.store import Store


def _module(name):
    """The full name of a module that runs as a process. After a rename, a wait for the old name to end cannot fail."""
    name = f"slurm_gpuhealth.{name}"
    spec = find_spec(name)
    assert spec, f"{name} does not exist; correct its name in tests/helpers.py"
    is_package = spec.submodule_search_locations is not None
    assert not is_package or find_spec(f"{name}.__main__"), f"{name} cannot be run; correct it in tests/helpers.py"
    return name


# What tests look for in the list of processes.
CLI = _module("cli")
DCGMI = _module("sim.dcgmi")
EXPORTER = _module("node.telemetry.exporter")
FIND_CAUSE = _module("node.incident.common_cause")
HOOK = _module("node.hook")
HOOK_DIAG = _module("node.hook.diag")
NVML_WAIT = _module("node.hook.nvml_wait")
RESIDENT_PROBE = _module("sources.resident_probe")
REPLACE = _module("node.spares.follow")
RESTORE = _module("node.put_back.restore")
NOTIFY_JOBS = _module("node.jobs.notify")
WATCHER = _module("node.watch")
WORKER = _module("node.worker")
LOAD_PROBE = _module("sim.load_probe")
NVML_PROBE = _module("sources.nvml_probe").rpartition(".")[2]  # a hook's fork has only this part as its name

AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    # It may read everything, since the checkout can lie where only root can.
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)


@cache
def slurm_release():
    """The release of the Slurm that the simulator runs, such as "22.05"."""
    prefix = os.environ.get("GPUHC_TEST_SLURM")
    with Sandbox() as sandbox:
        return sandbox.run(f"{prefix}/sbin/slurmctld" if prefix else "slurmctld", "-V").stdout.split()[-1][:5]


def report(ran):
    assert ran.stdout, ran.stderr
    document = json.loads(ran.stdout)
    assert document["schema"] == 1
    return document


def check(sandbox, *args, node="node01"):
    ran = sandbox.gpuhc("check", "--json", *args, on=node)
    document = report(ran)
    assert ran.returncode == {"ok": 0, "warning": 1, "failure": 2, "unknown": 3}[document["status"]]
    return document


def failures(document):
    return [(f["code"], f["gpu"]) for f in document["findings"] if f["status"] == "failure"]


def requalify(cluster, *args):
    """The results by node."""
    return {node["node"]: node for node in report(cluster.gpuhc("requalify", "--json", *args))["nodes"]}


def result(cluster, *args):
    return requalify(cluster, "node01", *args)["node01"]["result"]


def events(sandbox, kind=None, node="node01"):
    database = Database(str(sandbox[node].dir / "state/gpuhc.db"), print, strict=True, read_only=True)
    with closing(database):
        return [event.summary for event in Store(database).events(1000, kind)]


def absent(names, gres="Gres=gpu:8"):
    """Lines of slurm.conf for nodes that have no slurmd, and that Slurm takes to be in service."""
    return ["SlurmdTimeout=0", f"NodeName={names} NodeAddr=127.0.0.1 Port=17999 State=IDLE {gres}"]


def drain_as_someone_else(cluster, reason, node="node01"):
    cluster.scontrol("update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")


def resume_with_scontrol(cluster, node="node01"):
    cluster.scontrol("update", f"NodeName={node}", "State=RESUME")
    wait_responding(cluster, node)


def wait_responding(cluster, node="node01"):
    cluster.wait(lambda: "NOT_RESPONDING" not in cluster.node(node).flags, f"{node} to respond")


def break_node(cluster, fault="double-bit-error", gpu=2, node="node01"):
    cluster[node].inject(fault, gpu)
    cluster.health_check(node)
    assert cluster.node(node).drained


def srun(cluster, *command, node="node01", gpus=1):
    """Run a job to its end, Epilog and all."""
    gres = [f"--gres=gpu:{gpus}"] if gpus else []
    ran = cluster.run("srun", "--job-name=short", "-w", node, *gres, *(command or ["true"]))
    cluster.wait(lambda: not cluster.run("squeue", "-h", "--name=short").stdout, "the job's Epilog")
    return ran


def start_job(cluster, node="node01", gpus=1):
    """Start a job that runs until it is cancelled, and return its id."""
    script = f"touch {cluster.dir}/work/started-$SLURM_JOB_ID; exec sleep 600"
    gres = [f"--gres=gpu:{gpus}"] if gpus else []
    job = cluster.run("sbatch", "--parsable", "-w", node, *gres, "--wrap", script).stdout.strip()
    cluster.wait((cluster.dir / f"work/started-{job}").exists, f"job {job} to start")
    return job


def cancel(cluster, job):
    cluster.run("scancel", job).check_returncode()
    cluster.wait(lambda: job not in cluster.run("squeue", "-h", "-o", "%A").stdout.split(), f"job {job} to end")


def job_hook(sandbox, hook, gpus="0", job=7, **variables):
    """Run the Prolog or Epilog of node01 by hand, as Slurm would for a job with those GRES indices."""
    devices = {"SLURM_JOB_GPUS": gpus, "CUDA_VISIBLE_DEVICES": gpus} if gpus else {}
    return sandbox.hook(hook, "node01", **{"SLURM_JOB_ID": str(job), **devices, **variables})


def set_dcgm(machine, **values):
    with machine.changing() as hardware:
        vars(hardware.dcgm).update(values)


def hold_diags(machine, from_level=2):
    set_dcgm(machine, hold_from_level=from_level)


def release_diags(machine):
    set_dcgm(machine, hold_from_level=5)


def wait_for_diag(cluster, node="node01"):
    cluster.wait(lambda: cluster[node].diag_running, f"a diag on {node}")


def start_requalify(cluster, *args, node="node01"):
    """Start `gpuhc requalify`, and return once the node is in the middle of its diag."""
    hold_diags(cluster[node])
    following = cluster.start("gpuhc", "requalify", "--json", node, *args)
    wait_for_diag(cluster, node)
    return following


def finish_requalify(cluster, following, node="node01"):
    release_diags(cluster[node])
    return json.loads(following.communicate(timeout=120)[0])["nodes"][0]


def kill(sandbox, containing, node="node01", number=signal.SIGKILL):
    pids = sandbox.processes(node, containing)
    assert pids
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    sandbox.wait(lambda: not set(pids) & set(sandbox.processes(node)), f"{containing} to die")


def wait_for_worker_to_end(cluster, node="node01"):
    cluster.wait(lambda: not cluster.processes(node, WORKER), "the worker to end")


def spy_on_slurm(sandbox, before=""):
    """Put a logging shell script before each real Slurm command. Returns a function that lists the calls."""
    folder = sandbox.dir / "spy"
    folder.mkdir(exist_ok=True)
    log = folder / "calls"
    log.write_text("")
    for name in ("scontrol", "sinfo", "squeue", "srun", "scancel", "sbatch"):
        real = sandbox.run("sh", "-c", f"command -v {name}").stdout.strip()
        files.replace(str(folder / name), f'#!/bin/sh\necho {name} "$@" >>{log}\n{before}\nexec {real} "$@"\n', 0o755)
    sandbox.configure(paths={"slurm_bin": str(folder)})
    return lambda: log.read_text().split("\n")[:-1]  # splitlines() would split at the separators given to sinfo


def systemctl(cluster, *args):
    return cluster.run(str(cluster["node01"].dir / "bin/systemctl"), *args)


def run_units(cluster, units):
    for name, unit in units.items():
        define(cluster["node01"], name, unit)
    cluster.configure(paths={"systemctl": str(cluster["node01"].dir / "bin/systemctl")})
    systemctl(cluster, "start", *units).check_returncode()
    (cluster["node01"].dir / "calls.log").write_text("")


def replace_python(sandbox, script):
    """Bind the hooks to a shell script in place of Python."""
    stand_in = sandbox.dir / "python"
    files.replace(str(stand_in), f"#!/bin/sh\n{script}\n", 0o755)
    for hook in ("prolog", "epilog", "healthcheck"):
        path = sandbox.dir / "etc" / hook
        lines = [f"python={stand_in}" if line.startswith("python=") else line for line in path.read_text().split("\n")]
        files.replace(str(path), "\n".join(lines), 0o755)
    return stand_in


def look_once(sandbox):
    """Let a node without Slurm run a health check, from which it learns what it has."""
    sandbox.configure(paths={"slurm_bin": "/nonexistent"})
    assert sandbox.hook("healthcheck", "node01").stderr == ""


def troubles(document):
    """Each finding that is not ok: its check, its status, and the GPU or other part that it is about."""
    listed = [finding for finding in document["findings"] if finding["status"] != "ok"]
    return [(f["check"], f["status"], f["part"] or None if f["gpu"] is None else f["gpu"]) for f in listed]


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    files.replace(str(path), f"#!/bin/sh\n{body}\n", 0o755)
    return str(path)


def store_of(sandbox, node="node01"):
    return Store(Database(str(sandbox[node].dir / "state/gpuhc.db"), print, strict=True))


def job_record(sandbox, job):
    (record,) = (record for _, record in store_of(sandbox).job_records_after(0, 99) if record["id"] == int(job))
    return record


def tend(cluster, until, what, nodes=("node01",), timeout=120):
    """Run health checks, and nothing else, until that holds."""

    def look():
        for node in nodes:
            cluster.health_check(node)
        return until()

    cluster.wait(look, what, timeout)


def tend_until_quiet(cluster, node="node01"):
    """Run health checks until one starts no worker. One that a reboot kills or overlaps does not count."""

    def progress():
        return len(events(cluster, "request", node)), (cluster[node].dir / "boot_id").read_text()

    def quiet():
        before = progress()
        wait_for_worker_to_end(cluster, node)
        has_finished = cluster.health_check(node).returncode == 0
        return has_finished and not cluster.processes(node, WORKER) and progress() == before

    cluster.health_check(node)
    cluster.wait(quiet, "recovery to come to rest", 120)


def steps(machine):
    """The repairs and long tests that a node has been through."""
    words = {"nvidia-smi": "reset", "reboot": "reboot", "site": "site"}
    calls = [call.split() for call in machine.calls() if not call.startswith("nvidia-smi -i")]
    done = [f"-r {call[3]}" if call[1:2] == ["diag"] else words.get(call[0]) for call in calls]
    return [step for step in done if step not in (None, "-r 1")]
