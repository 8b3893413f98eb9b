"""An HTTP client with a total timeout.

Its errors never quote the URL or the response body, because either may contain a token.
"""

import json
import logging
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx
from pydantic import SecretStr
from socksio import SOCKSError

from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.transport.failures import build_connection_error, build_status_error
from healthmon.transport.proxies import select_proxy
from healthmon.transport.timeouts import call_with_timeout

_MAX_RESPONSE_BYTES = 4 * 2**20

# At lower levels, these libraries log each request URL and the response headers.
logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("httpcore").setLevel(logging.WARNING)


def encode_json(value: Any) -> bytes:
    # ASCII escapes would double the size of Chinese text.
    return json.dumps(value, ensure_ascii=False).encode()


@dataclass(frozen=True)
class HttpResponse:
    status: int
    body: bytes  # at most `_MAX_RESPONSE_BYTES` of it
    retry_after_header: str

    def check_status(self) -> None:
        """Raise DeliveryError unless the status is 2xx."""
        if not httpx.codes.is_success(self.status):
            raise build_status_error(self.status, self.retry_after_header)


class HttpClient:
    def __init__(self, timeout: float, headers: Mapping[str, SecretStr] | None = None) -> None:
        self._timeout = timeout
        self._headers = {name: value.get_secret_value() for name, value in (headers or {}).items()}
        self._tls_context = ssl.create_default_context()

    def post_body(self, url: str, body: bytes) -> HttpResponse:
        """POST the JSON `body` to `url` and return the response. Raises DeliveryError unless the status is 2xx."""
        response = self.send_request("POST", url, body)
        response.check_status()
        return response

    def send_request(
        self, method: str, url: str, body: bytes | None = None, content_type: str = "application/json"
    ) -> HttpResponse:
        """Send a request and return the response, whatever its status. Raises DeliveryError if there is none."""
        headers = httpx.Headers({"User-Agent": "healthmon"} | ({} if body is None else {"Content-Type": content_type}))
        headers.update(self._headers)
        proxy = None
        try:
            proxy = select_proxy(url)
            # Use a new connection: requests are infrequent, so a pooled connection would often be stale.
            with httpx.Client(
                verify=self._tls_context, timeout=self._timeout, headers=headers, proxy=proxy, trust_env=False
            ) as client:
                return call_with_timeout(self._timeout, lambda: _read_response(client, method, url, body))
        except (TimeoutError, httpx.TimeoutException):
            reason = f"no response{' through the proxy' if proxy else ''} within the timeout of {self._timeout:g} s"
            raise DeliveryError(reason, may_have_arrived=True) from None
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, ValueError, OverflowError):
            raise DeliveryError("the URL is not a valid HTTP URL", DeliveryErrorKind.PERMANENT) from None
        except (httpx.HTTPError, SOCKSError) as error:
            was_connected = not isinstance(error, httpx.ConnectError | httpx.ProxyError | SOCKSError)
            raise build_connection_error(error, is_proxied=bool(proxy), may_have_arrived=was_connected) from None


def _read_response(client: httpx.Client, method: str, url: str, body: bytes | None) -> HttpResponse:
    with client.stream(method, url, content=body) as response:
        response_body = next(response.iter_bytes(_MAX_RESPONSE_BYTES), b"")
        return HttpResponse(response.status_code, response_body, response.headers.get("Retry-After", ""))
