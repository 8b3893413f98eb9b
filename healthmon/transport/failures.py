"""Classification of HTTP statuses and connection errors, with advice for each.

The errors never quote a library's message, a URL or a response body, because each of them may contain a secret.
"""

import os
import socket
import ssl
from collections.abc import Collection, Sequence
from http.client import responses

from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.utils.units import HOUR

_TRANSIENT_STATUSES = (408, 425, 429)
_REJECTED_STATUSES = (400, 409, 413, 422)
_GATEWAY_STATUSES = (502, 504)  # the server behind the gateway may have processed the request
_STATUS_ADVICE = {
    **dict.fromkeys((301, 302, 303, 307, 308), "redirects are not followed, so use the redirect's target as the URL"),
    **dict.fromkeys((400, 422), "the receiver does not accept this message's content, format or recipient"),
    **dict.fromkeys((401, 403), "check the token or password, and its permissions"),
    **dict.fromkeys((404, 405, 410), "check the URL"),
    407: "check the user and password in the proxy's environment variable",
    413: "raise the receiver's limit on the size of a request",
}
_HOST_MISMATCH_CODES = (62, 64)  # of OpenSSL, whose message for them contains the host


def build_status_error(status: int, retry_after_header: str = "") -> DeliveryError:
    if status >= 500 or status in _TRANSIENT_STATUSES:
        kind = DeliveryErrorKind.TRANSIENT
    else:
        kind = DeliveryErrorKind.REJECTED if status in _REJECTED_STATUSES else DeliveryErrorKind.PERMANENT
    reason = f"the server returned HTTP {status} {responses.get(status, '')}".rstrip()
    return DeliveryError(
        f"{reason}; {_STATUS_ADVICE[status]}" if status in _STATUS_ADVICE else reason,
        kind,
        retry_after=min(float(retry_after_header), HOUR) if retry_after_header.isdecimal() else 0,
        may_have_arrived=status in _GATEWAY_STATUSES,
    )


def build_connection_error(error: BaseException, *, is_proxied: bool, may_have_arrived: bool = False) -> DeliveryError:
    """Return the DeliveryError for `error`, which a network library raised."""
    causes = _list_causes(error)
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            detail = (
                "host name mismatch; use a host name that the certificate lists"
                if cause.verify_code in _HOST_MISMATCH_CODES
                else f"{cause.verify_message}; for a private CA, set SSL_CERT_FILE to a bundle that contains it"
            )
            return DeliveryError(f"the server's certificate is not trusted: {detail}", DeliveryErrorKind.PERMANENT)
    prefix = "the connection failed" if may_have_arrived else "cannot connect"
    detail = next(filter(None, map(_describe_os_error, causes)), type(error).__name__)
    reason = (
        f"{prefix} through the proxy: {detail}; check the proxy's URL and password, or add the host to NO_PROXY"
        if is_proxied
        else f"{prefix}: {detail}"
    )
    return DeliveryError(reason, may_have_arrived=may_have_arrived)


def _describe_os_error(error: BaseException) -> str | None:
    match error:
        case ssl.SSLError():
            return f"TLS error ({error.reason}); check that the port uses TLS" if getattr(error, "reason", "") else None
        case socket.gaierror():
            return "the host name cannot be resolved"
        case TimeoutError():
            return "timed out"
        case OSError(errno=int(code)):
            return os.strerror(code)
    return None


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and all exceptions that it is chained to, outermost first."""
    causes = [error]
    for cause in causes:
        causes += [linked for linked in {cause.__cause__, cause.__context__} if linked and linked not in causes]
    return causes


def merge_errors(reason: str, errors: Collection[DeliveryError], delivered: Sequence[str] = ()) -> DeliveryError:
    """Return one error for an attempt whose requests failed with `errors`. It is transient if any of them is."""
    kinds = {error.kind for error in errors}
    return DeliveryError(
        reason,
        next(kind for kind in DeliveryErrorKind if kind in kinds),
        retry_after=max(error.retry_after for error in errors),
        delivered=delivered,
        may_have_arrived=any(error.may_have_arrived for error in errors),
    )
