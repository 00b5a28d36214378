import os
import re
import time
from contextlib import closing
from pathlib import Path

import pytest

from slurm_gpuhealth.config.load import load
from slurm_gpuhealth.export import prometheus
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Event, Incident, Phase
from slurm_gpuhealth.model.metrics import Metric, Sample
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.model.readings import GpuReading, Temperature
from slurm_gpuhealth.model.runs import Request, Run, Step
from slurm_gpuhealth.model.sightings import Sighting
from slurm_gpuhealth.node.health import last_check, warnings
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry import counters, metrics
from slurm_gpuhealth.node.telemetry.metrics.counts import AT_ZERO
from slurm_gpuhealth.policy import holds, sightings
from slurm_gpuhealth.sources import host

ROOT = Path(__file__).parents[2]
GPU = Gpu(0, "GPU-a", "0000:18:00.0")


@pytest.fixture
def node(tmp_path):
    (config := tmp_path / "gpuhc.toml").write_text(f'state_dir = "{tmp_path}/state"\n[log]\nsyslog = false\n')
    made = Node(load(str(config), "node01"), "test")
    with closing(made.store.database):
        yield made


@pytest.fixture
def clock(monkeypatch):
    now = [1_000_000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def measured(node, name, label=None):
    metric = next(metric for metric in metrics.collect(node) if metric.name == f"gpuhc_{name}")
    return {sample.labels.get(label): sample.value for sample in metric.samples}


def log_xids(node, *codes):
    node.commit(*(Event("warning", "", Finding("xid", Status.WARNING, "", GPU, code=f"xid{code}")) for code in codes))


def test_the_manual_names_every_metric_and_the_rules_and_dashboard_no_other(node):
    names = {metric.name for metric in metrics.collect(node)}
    named = {
        file: set(re.findall(r"gpuhc_\w+", (ROOT / file).read_text()))
        for file in ("docs/reference/metrics.md", "etc/prometheus/alerts.yml", "etc/grafana/dashboard.json")
    }
    assert named["docs/reference/metrics.md"] == names == set().union(*named.values())


def test_hostile_text_stays_inside_its_label_and_the_file_is_replaced_whole(tmp_path):
    path, sample = tmp_path / "gpuhc.prom", Sample({"model": 'a"} 1\nb\\\udcff', "serial": ""}, float("inf"))
    path.write_text("old")
    with open(path) as reader:
        prometheus.write(str(path), [Metric("x_total", "a\nb", [sample, sample]), Metric("y", "None.", [])], "n1")
        assert reader.read() == "old"
    lines = [r"# HELP x_total a\nb", "# TYPE x_total counter", r'x_total{model="a\"} 1\nb\\?",node="n1"} +Inf']
    assert path.read_text().splitlines() == lines and os.listdir(tmp_path) == [path.name]


def test_xids_are_counted_once_and_outlast_their_events(node):
    log_xids(node, 13, 13)
    assert [measured(node, "xids_total", "code")["13"] for _ in range(2)] == [2, 2]
    log_xids(node, 13)
    node.store.database.do(lambda db: db.execute("DELETE FROM events WHERE id < 3"))
    assert measured(node, "xids_total", "code")["13"] == 3


def test_a_new_count_leaves_out_what_was_logged_before_this_boot(node, clock):
    log_xids(node, 13)
    clock[0] += host.uptime() + 60
    log_xids(node, 13)
    assert measured(node, "xids_total", "code")["13"] == 1


def test_a_rare_code_begins_at_zero_and_unlisted_ones_are_capped(node, clock):
    log_xids(node, *range(1000, 1100), 62)
    assert measured(node, "xids_total", "code")["62"] == 0
    clock[0] += AT_ZERO
    counted = {code: count for code, count in measured(node, "xids_total", "code").items() if count}
    assert counted == {**{str(1000 + n): 1 for n in range(counters.MAX_UNLISTED)}, "other": 84, "62": 1}


def test_gpu_seconds_count_running_jobs_once_and_never_fall(node, clock):
    def after(seconds):
        clock[0] += seconds
        return measured(node, "job_gpu_seconds_total")[None]

    ending, vanishing = Job(1, "ann", ("a", "b"), clock[0]), Job(2, "bob", ("c",), clock[0])
    for job in (ending, vanishing):
        node.store.start_job(job, node.boot_id)
    assert [after(10), after(-5), after(15)] == [30, 30, 60]
    node.store.forget_jobs(clock[0], but=[ending.id])
    clock[0] += 5
    node.store.end_job(ending.id, ending._asdict())
    node.store.end_job(3, Job(3, "eve", ("d",), clock[0] - 4)._asdict())
    assert [after(100), after(100)] == [74, 74]


@pytest.mark.parametrize(
    ("changes", "step", "state", "needs_person"),
    [
        ({}, None, "open", 0),
        ({}, Step.RESET, "repairing", 0),
        ({"alerted": "its jobs have not ended"}, Step.PREPARE, "open", 1),
        ({"alerted": "its jobs have not ended"}, Step.TEST, "testing", 0),
        ({"alerted": "a reboot is not allowed"}, None, "open", 1),
        ({"alerted": "its jobs have not ended", "retry_at": 1e12}, None, "open", 0),
        ({"hold": holds.RMA.text}, None, "held", 1),
        ({"hold": "swapping a fan"}, None, "held", 0),
        ({"phase": Phase.PASSED}, None, "passed", 0),
        ({"phase": Phase.CLOSED}, None, "none", 0),
    ],
)
def test_where_an_incident_stands(node, changes, step, state, needs_person):
    node.commit(incident=Incident("i", 5, "boot", **changes), run=step and Run("r", Request("root"), step=step))
    assert [name for name, value in measured(node, "incident_state", "state").items() if value] == [state]
    assert measured(node, "needs_person") == {None: needs_person}


def test_the_fleet_limit_shows_while_it_stands(node):
    for findings in ([Finding("fleet_limit", Status.WARNING, "reached")], []):
        node.remember(memos.WARNINGS, warnings.after(node, findings, "deep"))
        assert measured(node, "fleet_limit_tripped") == {None: len(findings)}


def test_a_paused_node_gives_no_stale_readings(node, clock):
    last_check.note(node, Observation((), gpus=[GpuReading(GPU, {}, temperature=Temperature(40))]))
    assert measured(node, "gpu_temperature_celsius", "gpu") == {"0": 40}
    node.commit(memos={"pause": clock[0] + 60})
    assert (measured(node, "gpu_temperature_celsius"), measured(node, "paused")) == ({}, {None: 1})


def test_a_node_says_why_it_is_not_protected_and_that_it_still_runs(node, clock):
    def why():
        return [name for name, value in measured(node, "unprotected", "why").items() if value]

    assert why() == ["cannot-check"]
    last_check.note(node, Observation([Finding("nvml", Status.UNKNOWN, "it does not load")]))
    assert why() == ["cannot-check"]
    last_check.note(node, Observation(()))
    assert why() == []
    node.commit(memos={"pause": clock[0] + 3600})
    node.config = node.config._replace(dry_run=True)
    clock[0] += 900
    assert why() == ["dry-run", "paused"] and measured(node, "export_timestamp_seconds") == {None: clock[0]}


@pytest.mark.parametrize(("scope", "shared"), [("block rack1", "block rack1"), ("job 4711", "job")])
def test_a_common_cause_shows_while_its_incident_is_open_and_names_no_job(node, scope, shared):
    sighting = Sighting("node01", 5, ("xid79",), (scope,), "abcdefgh", f"{scope}@5", ("xid79",))
    node.commit(incident=Incident("abcdefgh12", 5, "boot"), memos=memos.SIGHTINGS.entry(sightings.encoded([sighting])))
    assert measured(node, "common_cause", "shared") == {shared: 1}
    node.commit(incident=Incident("abcdefgh12", 5, "boot", phase=Phase.CLOSED))
    assert measured(node, "common_cause") == {}
