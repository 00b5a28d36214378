import json

import pytest

from slurm_gpuhealth import files
from slurm_gpuhealth.sim.faults import xid_line
from tests import helpers, receiver

SECRET = "s3cr3t"
HOSTILE = "<!channel> <https://x|y> & $(touch pwned) `id`"


def settle(cluster):
    """Run a health check, and wait for the exporter that it starts."""
    cluster.health_check("node01")
    cluster.wait(lambda: not cluster.processes("node01", helpers.EXPORTER), "the exporter to end")


def log_of(cluster):
    return (cluster["node01"].dir / "state/gpuhc.log").read_text()


def test_drain_resume_and_hold_go_at_once_to_each_receiver_and_a_passed_test_does_not(cluster):
    received, told = receiver.start(cluster), cluster.dir / "work/told"
    target = cluster.dir / "etc/webhook"
    target.write_bytes(f"\ufeff{receiver.URL}/plain?key={SECRET}\r\n\r\nX-Token: {SECRET}\r\n".encode())
    command = helpers.write_script(cluster.dir / "etc/page", f'printf "%s\\n" "$GPUHC_EVENT" >>{told}')
    cluster.configure(notify={"webhook": str(target), "slack": f"{receiver.URL}/slack", "command": [command]})
    assert helpers.result(cluster) == "resumed"
    job = helpers.start_job(cluster)
    helpers.break_node(cluster, gpu=0)
    helpers.cancel(cluster, job)
    assert helpers.result(cluster) == "resumed"
    cluster.gpuhc("drain", "node01", "--reason", HOSTILE)
    cluster.wait(lambda: told.exists() and told.read_text().count("\n") == 3, "three notices, with no health check")
    cluster.wait(lambda: len(received("/plain")) == len(received("/slack")) == 3, "the other receivers")

    plain = [request["body"] for request in received("/plain")]
    assert [message["type"] for message in plain] == ["drain", "resume", "hold"]
    assert [(one["id"], one["user"]) for one in plain[0]["jobs"]] == [(int(job), "root")] and HOSTILE in plain[2][
        "text"
    ]
    assert received("/plain")[0]["headers"]["X-Token"] == SECRET
    assert [json.loads(line)["id"] for line in told.read_text().splitlines()] == [message["id"] for message in plain]
    slack = received("/slack")[2]["body"]
    assert "<" not in slack["text"] and slack["blocks"][0]["text"]["type"] == "plain_text"
    assert not list(cluster.dir.rglob("pwned"))


def test_notices_outlast_an_outage_in_order_and_no_secret_is_logged(cluster):
    cluster.configure(recovery={"auto": False})
    cluster.configure(notify={"webhook": f"http://me:{SECRET}@127.0.0.1:{receiver.PORT}/{SECRET}"})
    helpers.break_node(cluster)
    settle(cluster)
    received = receiver.start(cluster)
    with receiver.answering(cluster, 503):
        cluster.gpuhc("resume", "node01")
        cluster.wait(lambda: "the receiver answered HTTP 503" in log_of(cluster), "a refusal")
    settle(cluster)
    settle(cluster)
    assert [request["body"]["type"] for request in received("/")][:2] == ["drain", "resume"]
    ids = [request["headers"]["Idempotency-Key"] for request in received("/")]
    assert len(set(ids)) == len(ids) and received("/")[0]["headers"]["Authorization"].startswith("Basic ")
    assert "Connection refused" in log_of(cluster) and "works again" in log_of(cluster)
    assert SECRET not in log_of(cluster)


def test_warnings_wait_for_one_digest_and_the_fleet_limit_does_not(cluster):
    received = receiver.start(cluster)
    cluster.configure(notify={"webhook": receiver.URL}, fleet={"max_drains": 0})
    cluster["node01"].inject("xid109", 1)
    cluster["node01"].inject("too-hot", 2)
    settle(cluster)
    assert [request["body"]["type"] for request in received("/")] == ["fleet-limit"]
    cluster.configure(notify={"digest_every": "0s"})
    settle(cluster)
    settle(cluster)
    _, digest = (request["body"] for request in received("/"))
    assert [event["finding"]["code"] for event in digest["events"]] == ["xid109", "hot"]


def test_a_receiver_that_hangs_holds_up_no_hook_and_exporters_do_not_pile_up(cluster):
    cluster.configure(recovery={"auto": False})
    cluster.configure(notify={"command": ["sleep", "600"]})
    helpers.break_node(cluster)
    cluster.wait(lambda: cluster.processes("node01", "sleep"), "the command")
    for _ in range(3):
        assert helpers.job_hook(cluster, "prolog").returncode == 1
        assert cluster.health_check("node01").returncode == 0
    assert len(cluster.processes("node01", "sleep")) == 1 and len(cluster.processes("node01", helpers.EXPORTER)) <= 2


def flat(attributes):
    return {one["key"]: next(iter(one["value"].values())) for one in attributes}


@pytest.mark.parametrize(("protocol", "port"), [("http/protobuf", receiver.PORT), ("grpc", receiver.GRPC_PORT)])
def test_opentelemetry_gets_the_metrics_and_all_events_that_arose_while_it_was_down(cluster, protocol, port):
    settings = (
        f'OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{port}\nexport OTEL_EXPORTER_OTLP_HEADERS="key={SECRET}"\n'
    )
    files.replace(str(cluster.dir / "etc/otel.env"), settings)
    env = [f"OTEL_EXPORTER_OTLP_PROTOCOL={protocol}", "OTEL_EXPORTER_OTLP_TIMEOUT=1", "OTEL_RESOURCE_ATTRIBUTES=site=a"]
    job, machine = helpers.start_job(cluster), cluster["node01"]
    cluster.configure(otel={"env": env, "env_file": str(cluster.dir / "etc/otel.env")})
    machine.log(xid_line(machine.hardware.gpus[0], 48, 'pid=7, name=a"\\{b}, DBE'))
    settle(cluster)
    assert "otel: the receiver cannot be reached" in log_of(cluster) and SECRET not in log_of(cluster)
    received = receiver.start(cluster, protocol)
    cluster.configure(otel={"env": [setting for setting in env if "TIMEOUT" not in setting]})
    settle(cluster)

    batches = [logs for request in received("/v1/logs") for logs in request["body"]["resourceLogs"]]
    records = [record for logs in batches for record in logs["scopeLogs"][0]["logRecords"]]
    assert [record["body"]["stringValue"] for record in records] == helpers.events(cluster)
    fault = flat(next(record for record in records if record["eventName"] == "gpuhc.fault")["attributes"])
    assert (fault["gpu.index"], fault["slurm.job.id"]) == ("0", {"values": [{"intValue": job}]})
    assert fault["log.record.uid"] and 'name=a"\\{b}' in fault["gpuhc.evidence"]
    assert flat(batches[0]["resource"]["attributes"]).items() >= {"site": "a", "slurm.node": "node01"}.items()
    request = received("/v1/metrics")[-1]
    metrics = {metric["name"]: metric for metric in request["body"]["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]}
    assert request["headers"]["key"] == SECRET and "gpuhc_last_check_timestamp_seconds" in metrics
