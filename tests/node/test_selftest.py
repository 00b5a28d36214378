import json
import re
import time

import pytest

from slurm_gpuhealth.node.selftest import replay, saved
from slurm_gpuhealth.sim.faults import xid_line
from slurm_gpuhealth.sim.sandbox import Sandbox
from tests.helpers import AS_NOBODY, check, look_once, report, set_dcgm, store_of, write_script

NEED_THE_GPUS = ("nvml", "cuda", "dcgmi", "pydcgm", "dcgm_health", "dcgm_diag")


@pytest.fixture
def node():
    with Sandbox(minors=(0, 1)) as sandbox:
        sandbox.configure(paths={"slurm_bin": "/nonexistent"})
        yield sandbox


def selftest(sandbox, *before, **env):
    """Its report with the sources by name, and the file that it saved."""
    (folder := sandbox.dir / "out").mkdir()
    folder.chmod(0o777)
    command = ("gpuhc", "selftest", "--json", "--save", str(folder / "saved.json"))
    ran = sandbox.run(*before, *command, env={**sandbox.env, "SLURMD_NODENAME": "node01", **env})
    document = report(ran)
    assert ran.returncode == {"ok": 0, "warning": 1, "failure": 2}[document["status"]] and document["replays"]
    document["sources"] = {source["source"]: source for source in document["sources"]}
    return document, (folder / "saved.json").read_text()


def having(verdict, document):
    return {name for name, source in document["sources"].items() if source["verdict"] == verdict}


def everything_on(machine):
    """But for empty lock files, and the simulator's own notes of what it was asked."""
    paths = (path for path in machine.dir.rglob("*") if path.suffix not in (".lock", ".pyc"))
    kept = (path for path in paths if path.name not in ("calls.log", "cuda-starts", "__pycache__"))
    return {p: p.readlink() if p.is_symlink() else p.is_file() and p.read_bytes() for p in kept}


def test_on_a_healthy_node_the_sources_work_and_nothing_changes(node):
    machine = node["node01"]
    machine.inject("ib")
    node.configure(
        paths={"systemctl": write_script(node.dir / "bin/systemctl", "shift 2; for _; do echo active; done")}
    )
    look_once(node)
    set_dcgm(machine, watches=0x10)  # fewer than a health check would set
    machine.inject("xid13", 1)  # which no hook has read
    before, calls = everything_on(machine), len(machine.calls())
    document, _ = selftest(node)
    assert everything_on(machine) == before
    assert [call.split()[1:4] for call in machine.calls()[calls:] if "diag" in call] == [["diag", "-r", "1"]]
    assert all(call.startswith("dcgmi") for call in machine.calls())
    assert document["sources"].keys() - having("worked", document) - {"torch"} == {"slurm"}
    assert all(0 <= source["seconds"] < source["deadline"] for source in document["sources"].values())
    assert {"query": "retired", "error": "NOT_SUPPORTED", "gpus": [0, 1]} in document["unanswered"]
    assert {"query": "field 82", "error": "NOT_SUPPORTED", "gpus": [0, 1]} in document["unanswered"]
    assert [(finding["code"], finding["status"]) for finding in document["findings"]] == [("xid13", "ok")]


def test_with_faults_the_file_names_nothing_and_replays_as_check_judged(node):
    machine = node["node01"]
    machine.inject("ib")
    with machine.changing() as hardware:
        hardware.ports[1].name = "rocex0c42a10300d4e5f6"
        first, second = hardware.gpus
    systemctl = write_script(node.dir / "bin/systemctl", "echo failed")
    node.configure(paths={"systemctl": systemctl}, xid={"109": "failure"})
    look_once(node)
    node.configure(host={"mounts": ["/projects/blue lagoon"], "services": ["acme-agent"]})
    warning = "alice on node01.hpc.acme.org, 10.20.30.40, fe80::e42:a103:d4:e5f6, job 884422, in /home/alice/run"
    dcgmi = write_script(node.dir / "bin/noisy", f'echo "{warning}" >&2; exec {machine.dir}/bin/dcgmi "$@"')
    node.configure(paths={"dcgmi": dcgmi})
    machine.log(
        f"NVRM: GPU at PCI:{second.address}: {second.uuid}",
        f"NVRM: GPU Board Serial Number: {second.serial}",
        xid_line(first, 109, "pid=77123, name=fold, zebra\n, Ch 00000008, errorString CTX SWITCH TIMEOUT"),
        "Memory failure: 0x3c4d2e: Sending SIGBUS to zebra:77123 due to hardware memory corruption",
        "NVRM: zebra[77123]: segfault at 0 ip 0 sp 0 error 4 in NVRM: Xid (PCI:0000:18:00): 79, acme",
        "usb 1-1: SerialNumber: ACME0042",
    )
    for fault in ("double-bit-error", "dcgm-renumbered", "dcgm-sees-replays", "power-brake", "correctable-storm"):
        machine.inject(fault, 1)
    machine.inject("ib-narrow", 1)
    document, text = selftest(node, SUDO_USER="alice")

    secrets = [first.uuid[4:], first.serial, second.uuid[4:], second.serial, (machine.dir / "boot_id").read_text()[:36]]
    secrets += ["node01", "alice", "acme", "lagoon", "zebra", "fold", "python3", "0c42a10300d4e5f6", "10.20.30.40"]
    secrets += ["e42:a103", "job 884422", "=77123", ":77123", "pid=4021", node.dir.name, "segfault", "usb"]
    assert [secret for secret in secrets if secret.lower() in text.lower()] == []

    file = json.loads(text)
    readings = file["readings"]
    ((uuid,), (serial,)) = (readings["nvml"]["calls"][f"nvmlDeviceGet{what}(#1)"] for what in ("UUID", "Serial"))
    log = "\n".join(readings["kernel_log"]["records"])
    assert f"{second.address}: {uuid}" in log and f"Serial Number: {serial}" in log
    assert {"uuid": [0, uuid]} in readings["pydcgm"]["messages"]
    assert re.findall(r'"serial_num" : "(\d+)"', "".join(readings["dcgm_diag"][-1]["out"]))[1] == serial

    def brief(findings):
        keys = ("check", "code", "status", "gpu", "remedy", "basis", "summary")
        return sorted(json.dumps([finding[key] for key in keys]) for finding in findings)

    checked = check(node, "--level", "1")["findings"]
    replayed = [finding.to_json() for finding in replay.findings(readings, file["background"])]
    assert brief(replayed) == brief(checked) == brief(document["findings"])
    wanted = {"xid", "kernel", "ecc", "ecc_growth", "slowdown", "ib_pcie", "dcgm_health", "mount", "service", "diag"}
    assert {finding["check"] for finding in replayed} >= wanted
    assert having("failed", document) == set()


def test_in_a_container_without_root_what_is_missing_is_absent(node):
    gone = dict.fromkeys(("nvidia_lib", "dcgm_bindings", "sysfs", "kmsg"), "/nonexistent")
    node.configure(paths={**gone, "dcgmi": None, "gpu_burn": None})
    document, _ = selftest(node, *AS_NOBODY)
    needed = {"kernel_log", "sysfs", "nvml", "dcgmi", "slurm"}
    assert having("absent", document) >= needed | {"infiniband", "pydcgm", "services", "gpu_burn"}
    assert all(document["sources"][name]["fix"] for name in needed)
    assert having("skipped", document) == {"cuda", "dcgm_health", "dcgm_diag"}
    assert document["status"] == "warning" and not (node["node01"].dir / "state").exists()


def test_what_hangs_fails_at_its_deadline_and_the_rest_is_still_tried(node):
    machine = node["node01"]
    node.configure(healthcheck={"deadline": "6s"}, dcgm={"health": False})
    for fault, gpu in (("ecc", 0), ("nvml-hang", 1), ("dcgm-hang", 0)):
        machine.inject(fault, gpu)
    document, text = selftest(node)
    assert having("failed", document) == {"nvml", "dcgmi"} and document["status"] == "failure"
    assert "in nvmlDeviceGetHandleByIndex(1)" in document["sources"]["nvml"]["detail"]
    assert all(4 <= document["sources"][name]["seconds"] < 8 for name in ("nvml", "dcgmi"))
    assert {"cuda", "dcgm_diag"} <= having("skipped", document) and "nvbandwidth" in having("worked", document)
    replayed, _ = saved.replayed_and_expected(json.loads(text))
    assert [(f["check"], f["status"]) for f in replayed["findings"]] == [("ecc", "failure"), ("nvml", "unknown")]


def test_the_gpus_of_a_paused_node_are_left_alone(node):
    machine = node["node01"]
    (machine.dir / "state").mkdir(0o700)
    store_of(node).save(memos={"pause": time.time() + 3600})
    ran = node.gpuhc("selftest", on="node01")
    paused = re.findall(r"^(\w+) +skipped .* the node is paused", ran.stdout, re.MULTILINE)
    assert ran.returncode == 1 and set(paused) == {*NEED_THE_GPUS, "infiniband", "filesystems"}
    assert machine.calls() == [] and list(machine.dir.glob("state/*.lock")) == []


def test_a_file_that_exists_is_kept_and_nothing_is_run(node):
    (path := node.dir / "work/taken.json").write_text("mine")
    ran = node.gpuhc("selftest", "--json", "--save", "taken.json", on="node01")
    assert ran.returncode == 3 and "taken.json exists" in report(ran)["error"]
    assert path.read_text() == "mine" and node["node01"].calls() == []
