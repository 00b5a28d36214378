"""Send an OTLP request over HTTP or gRPC, as the standard OTEL_EXPORTER_OTLP_* variables say.

The SDK's exporters are not used. They report only success or failure, take a redirect for a success, and never read
the answer's `partial_success`.

OTLP forbids sending a request again after most errors. We make an exception of those that a wrong URL or wrong
credentials cause, because the receiver never looked at the data, and the administrator can put them right.
"""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from slurm_gpuhealth import __version__
from slurm_gpuhealth.errors import ExportError, Rejected, Throttled
from slurm_gpuhealth.export import answers, time_limit

_TIME, _MAX_TIME = 10, 30
_MAX_ANSWER = 1 << 20
_AGENT = f"gpuhc/{__version__}"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_HTTP_RETRYABLE = (429, 502, 503, 504)
_HTTP_MISCONFIGURED = (401, 403, 404, 405, 407)
_GRPC_RETRYABLE = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_GRPC_MISCONFIGURED = {
    "UNAUTHENTICATED": answers.BAD_CREDENTIALS,
    "PERMISSION_DENIED": answers.BAD_CREDENTIALS,
    "UNIMPLEMENTED": "check the port, and that the collector accepts both logs and metrics",
    "NOT_FOUND": answers.BAD_ADDRESS,
}


def _setting(signal: str, name: str) -> str:
    variable = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return variable or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _file(signal: str, name: str) -> str | None:
    if (path := _setting(signal, name)) and not os.access(path, os.R_OK):
        raise ExportError(f"the file that OTEL_EXPORTER_OTLP_{name} names cannot be read")
    return path or None


def _tls_files(signal: str) -> list[str | None]:
    return [_file(signal, name) for name in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")]


def _headers(signal: str) -> dict[str, str]:
    return dict(parse_env_headers(_setting(signal, "HEADERS"), liberal=True))


def _timeout(signal: str) -> float:
    """Return the time-out. Python's SDK reads the variable as seconds, and so do we."""
    text = _setting(signal, "TIMEOUT")
    return min(float(text) or _TIME, _MAX_TIME) if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) else _TIME


def _over_http(signal: str, data: bytes) -> bytes:
    import requests

    base = _setting(signal, "ENDPOINT") or "http://localhost:4318"
    url = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT") or f"{base.removesuffix('/')}/v1/{signal}"
    headers = {"content-type": "application/x-protobuf", "user-agent": _AGENT, **_headers(signal)}
    if (compression := _setting(signal, "COMPRESSION").lower()) in _COMPRESSORS:
        data, headers["content-encoding"] = _COMPRESSORS[compression](data), compression
    authority, key, certificate = _tls_files(signal)
    try:
        answer = requests.post(
            url,
            data,
            headers=headers,
            timeout=_timeout(signal),
            verify=authority or True,
            cert=(certificate, key) if certificate and key else certificate,
            allow_redirects=False,
            stream=True,
        )
    except ValueError:
        raise ExportError("OTEL_EXPORTER_OTLP_ENDPOINT or OTEL_EXPORTER_OTLP_HEADERS is not valid") from None
    except OSError as error:
        raise answers.connection_error(error) from None
    with answer:
        status, kind = answer.status_code, answer.headers.get("Content-Type", "")
        is_final = status >= 400 and status not in (*_HTTP_RETRYABLE, *_HTTP_MISCONFIGURED)
        answers.check_status(status, answer.headers.get("Retry-After", ""), is_final=is_final)
        if kind.startswith("text/html"):
            raise ExportError(f"the receiver answered with a web page; {answers.BAD_ADDRESS}")
        return answer.raw.read(_MAX_ANSWER, decode_content=True) if "protobuf" in kind else b""


def _retry_delay(error: Any) -> float | None:
    from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

    status = status_pb2.Status.FromString(dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b""))
    info = error_details_pb2.RetryInfo()
    return info.retry_delay.ToMilliseconds() / 1000 if any(one.Unpack(info) for one in status.details) else None


def _grpc_error(error: Any) -> ExportError:
    code, details = error.code().name, (error.details() or "").lower()
    if code in _GRPC_MISCONFIGURED:
        return ExportError(f"the receiver answered {code}; {_GRPC_MISCONFIGURED[code]}")
    if code in (*_GRPC_RETRYABLE, "RESOURCE_EXHAUSTED") and (delay := _retry_delay(error)) is not None:
        return Throttled(f"the receiver answered {code}", delay)
    if code == "UNAVAILABLE":  # gRPC gives this code to every failure to connect
        if re.search("certificate_verify_failed|verification check failed", details):
            return ExportError("the receiver's certificate is not trusted")
        return ExportError(
            "TLS failed" if re.search("(ssl|tls) handshake", details) else "the receiver cannot be reached"
        )
    if code == "DEADLINE_EXCEEDED":
        return ExportError(time_limit.NO_ANSWER)
    return (ExportError if code in _GRPC_RETRYABLE else Rejected)(f"the receiver answered {code}")


def _over_grpc(signal: str, data: bytes) -> bytes:
    import grpc  # type: ignore[import-untyped]

    endpoint = _setting(signal, "ENDPOINT") or "http://localhost:4317"
    url, insecure = urlsplit(endpoint), _setting(signal, "INSECURE").lower()
    compressions = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
    compression = compressions.get(_setting(signal, "COMPRESSION").lower())
    target, options = url.netloc or endpoint, [("grpc.primary_user_agent", _AGENT)]
    if url.scheme != "https" and (insecure == "true" if insecure else url.scheme == "http"):
        channel = grpc.insecure_channel(target, options, compression)
    else:
        keys = [Path(path).read_bytes() if path else None for path in _tls_files(signal)]
        channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*keys), options, compression)
    with channel:
        export = channel.unary_unary(f"/opentelemetry.proto.collector.{signal}.v1.{signal.title()}Service/Export")
        try:
            return bytes(export(data, timeout=_timeout(signal), metadata=tuple(_headers(signal).items())))
        except grpc.RpcError as error:
            raise _grpc_error(error) from None


def send(signal: str, data: bytes) -> bytes:
    """Send an encoded request of the signal "logs" or "metrics", and return the encoded answer."""
    protocols = {"http/protobuf": _over_http, "grpc": _over_grpc}
    if not (over := protocols.get(_setting(signal, "PROTOCOL") or "http/protobuf")):
        raise ExportError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(protocols)}")
    return time_limit.within(_timeout(signal), lambda: over(signal, data))
