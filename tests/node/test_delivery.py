"""The exporter, against receivers that each test starts on loopback and that answer as it says."""

import gzip
import json
import logging
import os
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from slurm_gpuhealth.config.load import load
from slurm_gpuhealth.export import notify
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.node.health import warnings
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry import exporter

SECRET = "s3cr3t"
TRICKLE = "trickle"


class Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        data = gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data
        server.requests.append((time.monotonic(), self.path, data))
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        if answer == TRICKLE:
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Wait: ")
                for _ in range(40):
                    self.wfile.write(b".")
                    time.sleep(0.05)
            return
        status, headers, body = answer if isinstance(answer, tuple) else (answer, {}, b"")
        self.send_response(status)
        for header in {"Content-Type": "application/x-protobuf", "Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    """Start a receiver that gives these answers in turn, and then keeps to the last."""

    def start(*answers, tls=None):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Answering))
        if tls:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.answers, server.requests = list(answers), []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


class Site:
    def __init__(self, folder):
        self.dir = folder

    def configure(self, section, **values):
        lines = [f'state_dir = "{self.dir}/state"', "[log]", "syslog = false", f"[{section}]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in values.items()]
        (self.dir / "gpuhc.toml").write_text("\n".join(lines))

    def use_otel(self, url, **settings):
        settings = {"ENDPOINT": url, "TIMEOUT": 2, "HEADERS": f"key={SECRET}", **settings}
        env = [f"OTEL_EXPORTER_OTLP_{name}={value}" for name, value in settings.items()]
        self.configure("otel", env=[*env, "OTEL_METRICS_EXPORTER=none"] if "METRICS_ENDPOINT" not in settings else env)

    def export(self, *holds, events=()):
        """Store a hold for each text, run the exporter, and return the problem of each failing receiver."""
        node = Node(load(str(self.dir / "gpuhc.toml"), "node01"), "test")
        with closing(node.store.database), mock.patch.dict(os.environ, clear=True):  # with no proxy
            node.store.save(events=[*(Event("hold", text) for text in holds), *events])
            exporter._export(node, None, [])
            logging.disable(logging.NOTSET)
            return dict(node.recall(memos.EXPORT_PROBLEMS))

    @property
    def log(self):
        return (self.dir / "state/gpuhc.log").read_text()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def certificate(sandbox):
    files = [str(sandbox.dir / f"work/{name}.pem") for name in ("certificate", "key")]
    kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    name = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    assert sandbox.run("openssl", "req", "-x509", *kind, *name, "-out", files[0], "-keyout", files[1]).returncode == 0
    return files


def summaries(server):
    return [json.loads(data)["summary"] for _, _, data in server.requests]


def bodies(data):
    records = ExportLogsServiceRequest.FromString(data).resource_logs[0].scope_logs[0].log_records
    return [record.body.string_value for record in records]


def batches(server):
    return [bodies(data) for _, _, data in server.requests]


def test_a_webhook_that_refuses_everything_stays_failing_and_loses_nothing(site, serve):
    server = serve(400)
    site.configure("notify", webhook=server.url)
    assert [site.export("a"), site.export("b"), site.export()] == [
        {"notify.webhook": "the receiver answered HTTP 400"}
    ] * 3
    assert "works again" not in site.log
    server.answers, server.requests = [200], []
    assert site.export() == {} and summaries(server) == ["a", "b"] and "works again" in site.log


def test_one_refused_message_is_dropped_once_a_later_one_is_taken(site, serve):
    server = serve(400, 200)
    site.configure("notify", webhook=server.url)
    assert site.export("bad", "good") == site.export() == {}
    assert summaries(server) == ["bad", "good"] and "is dropped" in site.log


def test_a_refused_digest_leaves_the_receiver_failing_while_there_is_nothing_to_send(site, serve):
    server = serve(400)
    site.configure("notify", webhook=server.url, digest_every="0s")
    assert (
        site.export(events=[Event("warning", "hot")])
        == site.export()
        == {"notify.webhook": "the receiver answered HTTP 400"}
    )
    assert len(server.requests) == 1


def test_a_receiver_that_trickles_fails_alone_and_delays_no_other(site, serve, monkeypatch):
    monkeypatch.setattr(notify, "_TIME", 1)
    slow, slack = serve(TRICKLE), serve(200)
    site.configure("notify", webhook=slow.url, slack=slack.url)
    assert site.export("a") == {"notify.webhook": "the receiver did not answer in time"}
    assert slack.requests[0][0] - slow.requests[0][0] < 1


def test_slack_gets_one_message_a_second_even_from_two_exports(site, serve):
    slack = serve(200)
    site.configure("notify", slack=slack.url)
    assert site.export("a") == site.export("b") == {}
    assert slack.requests[1][0] - slack.requests[0][0] >= 1


def test_a_short_retry_after_is_waited_out(site, serve):
    slack = serve((429, {"Retry-After": 1}, b""), 200)
    site.configure("notify", slack=slack.url)
    assert site.export("a") == {} and slack.requests[1][0] - slack.requests[0][0] >= 1


@pytest.mark.parametrize("form", ["seconds", "too many seconds", "date"])
def test_a_long_retry_after_holds_for_later_exports_and_at_most_an_hour(site, serve, monkeypatch, form):
    now = time.time()
    wait = {"seconds": 600, "too many seconds": 10**9, "date": formatdate(now + 600, usegmt=True)}[form]
    server = serve((429, {"Retry-After": wait}, b""), 200)
    site.configure("notify", webhook=server.url)
    assert site.export("a") == site.export("b") == {"notify.webhook": "the receiver answered HTTP 429"}
    monkeypatch.setattr(time, "time", lambda: now + 3900)
    assert site.export() == {} and summaries(server) == ["a", "a", "b"]


@pytest.mark.parametrize("status", [400, 413, 500])
def test_a_refused_otlp_batch_is_not_sent_again_and_blocks_nothing(site, serve, status):
    server = serve(status, 200)
    site.use_otel(server.url)
    assert site.export("a") == site.export() == {"otel": f"the receiver answered HTTP {status}"}
    assert site.export("b") == {} and batches(server) == [["a"], ["b"]] and "is dropped" in site.log


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((307, {"Location": "/elsewhere"}, b""), "307; redirects are not followed"),
        (401, "401; check the credentials"),
        (404, "404; check the URL"),
        (503, "503"),
        ((200, {"Content-Type": "text/html"}, b"<p>Log in"), "a web page"),
        (TRICKLE, "did not answer in time"),
    ],
)
def test_otlp_events_are_kept_while_the_collector_is_at_fault(site, serve, answer, said):
    server = serve(answer, 200)
    site.use_otel(server.url, TIMEOUT=1 if answer == TRICKLE else 2, COMPRESSION="gzip")
    assert said in site.export("a")["otel"]
    assert site.export() == {} and batches(server) == [["a"], ["a"]] and SECRET not in site.log


def test_a_partial_success_is_reported_and_not_sent_again(site, serve):
    answer = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1, "error_message": SECRET})
    server = serve((200, {}, answer.SerializeToString()))
    site.use_otel(server.url)
    assert "rejected 1 of the events" in site.export("a", "b")["otel"]
    assert site.export() and len(server.requests) == 1 and SECRET not in site.log


def test_a_certificate_that_is_not_trusted_is_named_until_it_is_trusted(site, serve, certificate):
    server = serve(200, tls=certificate)
    site.use_otel(server.url)
    assert "the receiver's certificate is not trusted" in site.export("a")["otel"]
    site.use_otel(server.url, CERTIFICATE=certificate[0])
    assert site.export() == {} and batches(server) == [["a"]]


def test_no_empty_attribute_is_sent(site, serve):
    server = serve(200)
    site.use_otel(server.url, METRICS_ENDPOINT=f"{server.url}/m")
    site.export()
    node = Node(load(str(site.dir / "gpuhc.toml"), "node01"), "test")
    with closing(node.store.database):
        node.remember(memos.WARNINGS, warnings.after(node, [Finding("fleet_limit", Status.WARNING, "full")], "deep"))
    assert site.export() == {} and server.requests[-1][1] == "/m"
    metrics = (
        ExportMetricsServiceRequest.FromString(server.requests[-1][2]).resource_metrics[0].scope_metrics[0].metrics
    )
    finding = next(metric for metric in metrics if metric.name == "gpuhc_finding")
    assert {one.key for one in finding.gauge.data_points[0].attributes} == {"code", "status"}


def test_no_module_that_is_marked_for_removal_is_imported(sandbox):
    script = "import slurm_gpuhealth.export.otlp as o; o.Otlp('n')"
    ran = sandbox.run(sys.executable, "-W", "error::DeprecationWarning", "-c", script)
    assert ran.returncode == 0, ran.stderr


@contextmanager
def grpc_collector(*codes, delay=None, credentials=None):
    """Serve logs over gRPC, failing with these codes in turn. Yield the address and the batches received."""
    codes, received = list(codes), []

    def export(data, context):
        received.append(bodies(data))
        if delay:
            (status := status_pb2.Status()).details.add().Pack(
                error_details_pb2.RetryInfo(retry_delay={"seconds": delay})
            )
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        return context.abort(grpc.StatusCode[codes.pop(0)], SECRET) if codes else b""

    server, methods = grpc.server(ThreadPoolExecutor(1)), {"Export": grpc.unary_unary_rpc_method_handler(export)}
    service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.logs.v1.LogsService", methods)
    server.add_generic_rpc_handlers([service])
    port = (
        server.add_secure_port("127.0.0.1:0", credentials) if credentials else server.add_insecure_port("127.0.0.1:0")
    )
    server.start()
    try:
        yield f"{'https' if credentials else 'http'}://127.0.0.1:{port}", received
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize(
    ("code", "is_kept"),
    [("INVALID_ARGUMENT", False), ("RESOURCE_EXHAUSTED", False), ("UNAUTHENTICATED", True), ("ABORTED", True)],
)
def test_grpc_codes_decide_whether_events_are_kept(site, code, is_kept):
    with grpc_collector(code) as (url, received):
        site.use_otel(url, PROTOCOL="grpc")
        assert code in site.export("a")["otel"] and site.export("b") == {}
    assert received == [["a"], ["a", "b"] if is_kept else ["b"]] and SECRET not in site.log


def test_a_grpc_collector_that_asks_for_a_wait_gets_it(site):
    with grpc_collector("RESOURCE_EXHAUSTED", delay=600) as (url, received):
        site.use_otel(url, PROTOCOL="grpc")
        assert site.export("a") == site.export("b") == {"otel": "the receiver answered RESOURCE_EXHAUSTED"}
    assert received == [["a"]] and "dropped" not in site.log


def test_a_certificate_that_is_not_trusted_is_named_over_grpc(site, certificate):
    chain, key = (Path(file).read_bytes() for file in certificate)
    with grpc_collector(credentials=grpc.ssl_server_credentials([(key, chain)])) as (url, received):
        site.use_otel(url, PROTOCOL="grpc")
        assert site.export("a") == {"otel": "the receiver's certificate is not trusted"}
        site.use_otel(url, PROTOCOL="grpc", CERTIFICATE=certificate[0])
        assert site.export() == {} and received == [["a"]]
