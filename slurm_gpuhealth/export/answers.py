"""What an HTTP status or a failed connection means. No error here names a URL or a header."""

from __future__ import annotations

import ssl
import time
from calendar import timegm
from email.utils import parsedate

from slurm_gpuhealth.errors import ExportError, Rejected, Throttled
from slurm_gpuhealth.export.time_limit import NO_ANSWER

BAD_CREDENTIALS = "check the credentials"
BAD_ADDRESS = "check the URL's path and port"
_ADVICE = {401: BAD_CREDENTIALS, 403: BAD_CREDENTIALS, 404: BAD_ADDRESS, 405: BAD_ADDRESS}


def connection_error(error: BaseException) -> ExportError:
    """Describe a failed connection by its first cause, which libraries wrap in errors that quote the URL."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = error.verify_message.partition(",")[0]  # the rest can name the host
        return ExportError(f"the receiver's certificate is not trusted: {reason}")
    if isinstance(error, ssl.SSLError):
        return ExportError(f"TLS failed: {error.reason}")
    if isinstance(error, TimeoutError):
        return ExportError(NO_ANSWER)
    return ExportError(f"the receiver cannot be reached: {getattr(error, 'strerror', None) or 'the connection failed'}")


def _seconds(retry_after: str) -> float | None:
    """Read a Retry-After header, which is a number of seconds or a date in GMT."""
    try:
        date = parsedate(retry_after)
        return timegm(date) - time.time() if date else float(int(retry_after))
    except (ValueError, OverflowError):
        return None


def check_status(status: int, retry_after: str, *, is_final: bool) -> None:
    """Raise an error unless the status is a success. `is_final` says that it refuses the message itself."""
    if 200 <= status < 300:
        return
    advice = "redirects are not followed, so give the final URL" if 300 <= status < 400 else _ADVICE.get(status)
    text = f"the receiver answered HTTP {status}" + (f"; {advice}" if advice else "")
    if is_final:
        raise Rejected(text)
    if status in (429, 502, 503, 504) and (seconds := _seconds(retry_after)) is not None:
        raise Throttled(text, seconds)
    raise ExportError(text)
