"""The HTTP adapter for Apprise's plugins, which gives them healthmon's proxy and CA settings and records failures.

Apprise returns one flag for a notification, and its plugins call `requests.post` with no way to pass a session. So
importing this module replaces the default adapter of `requests`, which no other part of healthmon uses.
"""

import ssl
from contextvars import ContextVar
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import MaxRetryError

from healthmon.errors import DeliveryError
from healthmon.transport.failures import build_connection_error, build_status_error
from healthmon.transport.proxies import select_proxy

request_errors: ContextVar[list[DeliveryError]] = ContextVar("request_errors")  # of the current notification


class _RecordingAdapter(HTTPAdapter):
    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(request, verify, cert)
        if verify and host_parameters["scheme"] == "https":
            # requests adds its own CA bundle to the context.
            return host_parameters, {**pool_options, "ssl_context": ssl.create_default_context()}
        return host_parameters, pool_options

    def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
        errors, proxy = request_errors.get([]), None
        # After a redirect, requests sets this header by its own choice of proxy, and the server would receive it.
        request.headers.pop("Proxy-Authorization", None)
        try:
            proxy = select_proxy(request.url)
            options["proxies"] = {"all": proxy} if proxy else {}
            response = super().send(request, *args, **options)
        except DeliveryError as error:
            errors.append(error)
            raise requests.exceptions.InvalidProxyURL from None
        except requests.RequestException as error:
            was_connected = not isinstance(
                error.__context__, MaxRetryError
            )  # urllib3 retries only a failure to connect
            errors.append(build_connection_error(error, is_proxied=bool(proxy), may_have_arrived=was_connected))
            raise
        if response.status_code >= 300:
            errors.append(build_status_error(response.status_code, response.headers.get("Retry-After", "")))
        return response


vars(requests.sessions)["HTTPAdapter"] = _RecordingAdapter
