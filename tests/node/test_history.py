import json
import sys

import pytest

from slurm_gpuhealth.model import protocol
from slurm_gpuhealth.policy.dry_run import FAULT_GONE
from tests.helpers import events, job_hook, look_once, report, write_script


def records(sandbox):
    """What the node tells a head node."""
    asked = {"protocol": protocol.VERSION, "op": "records", "position": None, "marks": None, "forecast": True}
    agent = ("-m", "slurm_gpuhealth.node.agent", str(sandbox.config_file), "node01", json.dumps(asked))
    lines = sandbox.run(sys.executable, *agent).stdout.splitlines()
    return {key: value for line in lines for key, value in json.loads(line.removeprefix(protocol.MARK)).items()}


def test_the_forecast_follows_the_config_and_says_when_it_cannot_know(sandbox):
    sandbox.configure(dry_run=True, expect={"gpus": 9}, dcgm={"health": False})
    assert "no health check has run" in records(sandbox)["forecast"]["doubt"]
    look_once(sandbox)
    assert "(circumstantial)" in records(sandbox)["forecast"]["reason"]
    sandbox.configure(expect={"gpus": 8})
    assert "config has changed" in records(sandbox)["forecast"]["doubt"]
    look_once(sandbox)
    forecast = records(sandbox)["forecast"]
    assert (forecast["reason"], forecast["doubt"], events(sandbox, "dry-run")[1:]) == (None, None, [FAULT_GONE])


def test_the_forecast_has_a_check_that_only_the_prolog_runs(sandbox):
    check = {"name": "scratch", "command": [write_script(sandbox.dir / "scratch", "exit 2")], "hooks": ["prolog"]}
    sandbox.configure(dry_run=True, checks=[check], dcgm={"health": False})
    job_hook(sandbox, "prolog")
    look_once(sandbox)
    assert records(sandbox)["forecast"]["reason"].startswith("gpuhc: scratch")
    assert FAULT_GONE not in events(sandbox, "dry-run")


def test_a_gpu_that_fell_off_the_bus_and_was_taken_out_keeps_its_last_counters(sandbox):
    sandbox.configure(dcgm={"health": False})
    look_once(sandbox)
    machine = sandbox["node01"]
    serial = machine.hardware.gpus[7].serial
    machine.inject("xid79", 7)
    look_once(sandbox)
    with machine.changing() as hardware:
        hardware.gpus.pop()
    machine.boot()
    sandbox.configure(expect={"gpus": 7})
    look_once(sandbox)
    look_once(sandbox)
    assert events(sandbox, "swap") == [f"gpu7 serial {serial} was removed"]
    (removed,) = records(sandbox)["removed"]
    assert (removed["serial"], removed["replaced_by"]) == (serial, None)
    assert removed["counters_at_fault"]["counts"]["remap_failed"] == 0


def test_since_takes_a_duration_or_a_date(sandbox):
    sandbox.configure(dry_run=True, expect={"gpus": 9}, dcgm={"health": False})
    look_once(sandbox)
    for since in ("1h", "2020-01-31"):
        assert report(sandbox.gpuhc("history", "--since", since, "--json", on="node01"))["events"]
    sandbox.wait(
        lambda: "no matching event since" in sandbox.gpuhc("history", "--since", "1s", on="node01").stdout, "1 s"
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("history --since 7", "write one such as 7d"),
        ("history --since 2026-02-30", "nor a date"),
        ("history --since 2999-01-01", "in the future"),
        ("history --summary", "needs --dry-run"),
        ("rma", "name a node, or give --serial"),
        ("rma node01 --gpu 1 --serial 5", "choose one"),
    ],
)
def test_a_wrong_option_is_named(sandbox, args, message):
    ran = sandbox.gpuhc(*args.split())
    assert ran.returncode == 3 and message in ran.stderr
