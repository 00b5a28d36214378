"""Metrics, and events as log records, as OTLP requests. This module needs the extra [otel]."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from slurm_gpuhealth import __version__
from slurm_gpuhealth.errors import Rejected
from slurm_gpuhealth.export import otlp_transport
from slurm_gpuhealth.model.metrics import Metric, Sample

_SCOPE = {"name": "gpuhc", "version": __version__}
_SEVERITIES = {**dict.fromkeys(("fault", "alert"), "ERROR"), **dict.fromkeys(("warning", "unknown", "drain"), "WARN")}
_FROM_FINDING = {"gpu": "gpu.index", "uuid": "gpu.uuid", "pci": "gpu.pci", "serial": "gpu.serial"}
_FROM_FINDING |= {key: f"gpuhc.{key}" for key in ("check", "code", "status", "remedy", "evidence")}
_FROM_LABEL = {"gpu": "gpu.index", "uuid": "gpu.uuid", "job_id": "slurm.job.id"}
_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value"}


def is_wanted(signal: str) -> bool:
    return os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") != "none"


def _value(value: object) -> dict[str, Any]:
    if isinstance(value, list | tuple):
        return {"array_value": {"values": [_value(one) for one in value]}}
    if field := _FIELDS.get(type(value)):
        return {field: value}
    return {"string_value": str(value).encode(errors="replace").decode()}  # protobuf takes only valid UTF-8


def _attributes(values: Mapping[str, object]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in values.items() if value not in (None, "", [])]


def _record(event: Mapping[str, Any]) -> dict[str, Any]:
    finding, jobs, severity = event["finding"] or {}, event["jobs"], _SEVERITIES.get(event["kind"], "INFO")
    about = {"log.record.uid": event["id"], "slurm.node": event["node"]}
    about |= {name: finding.get(key) for key, name in _FROM_FINDING.items()}
    about |= {"slurm.job.id": [job["id"] for job in jobs], "slurm.job.user": [job["user"] for job in jobs]}
    return {
        "time_unix_nano": int(event["time"] * 1e9),
        "observed_time_unix_nano": time.time_ns(),
        "severity_number": f"SEVERITY_NUMBER_{severity}",
        "severity_text": severity,
        "body": _value(event["summary"]),
        "attributes": _attributes(about),
        "event_name": f"gpuhc.{event['kind']}",
    }


def _labelled(labels: Mapping[str, str]) -> dict[str, Any]:
    numbers = {key: int(value) for key, value in labels.items() if key in _FROM_LABEL and value.isdecimal()}
    return {_FROM_LABEL.get(key, key): value for key, value in {**labels, **numbers}.items()}


def _point(sample: Sample) -> dict[str, Any]:
    value = {"as_int": int(sample.value)} if isinstance(sample.value, int) else {"as_double": sample.value}
    return {"attributes": _attributes(_labelled(sample.labels)), **value}


def _metric(metric: Metric, times: Mapping[str, int]) -> dict[str, Any]:
    points = [{**_point(sample), **times} for sample in metric.samples]
    counted = {"aggregation_temporality": "AGGREGATION_TEMPORALITY_CUMULATIVE", "is_monotonic": True}
    values = {"sum": {"data_points": points, **counted}} if metric.is_counter else {"gauge": {"data_points": points}}
    return {"name": metric.name.removesuffix("_total"), "description": metric.help, "unit": metric.unit, **values}


class Otlp:
    """An OTLP client. A receiver's `error_message` is never passed on, as it could quote a header."""

    def __init__(self, node: str) -> None:
        ours = {"service.name": "gpuhc", "service.version": __version__, "service.instance.id": node}
        ours |= {"host.name": node, "slurm.node": node}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._resource = {"attributes": _attributes(resource.attributes)}

    def send_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        scope = {"scope": _SCOPE, "log_records": [_record(event) for event in events]}
        logs: Any = {"resource": self._resource, "scope_logs": [scope]}
        answer = otlp_transport.send("logs", ExportLogsServiceRequest(resource_logs=[logs]).SerializeToString())
        if count := ExportLogsServiceResponse.FromString(answer).partial_success.rejected_log_records:
            raise Rejected(f"the receiver rejected {count} of the events, and accepted the others")

    def send_metrics(self, metrics: Sequence[Metric], since: float) -> None:
        """Export the metrics, with counters that start at `since`. Unlike events, they are not kept for a retry."""
        times = {"start_time_unix_nano": int(since * 1e9), "time_unix_nano": time.time_ns()}
        scope = {"scope": _SCOPE, "metrics": [_metric(metric, times) for metric in metrics if metric.samples]}
        made: Any = {"resource": self._resource, "scope_metrics": [scope]}
        answer = otlp_transport.send(
            "metrics", ExportMetricsServiceRequest(resource_metrics=[made]).SerializeToString()
        )
        if count := ExportMetricsServiceResponse.FromString(answer).partial_success.rejected_data_points:
            raise Rejected(f"the receiver rejected {count} of the metrics' data points, and accepted the others")
