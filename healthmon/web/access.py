"""The checks of a request's origin: its Host header, cross-site requests, proxies, and local users."""

import os
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from healthmon.config.settings import Settings
from healthmon.web.socket_owner import find_socket_owner

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        public_url = urlsplit(settings.public_url or "")
        self.prefix = public_url.path.rstrip("/")
        self.is_on_loopback = is_loopback(settings.address[0])
        self._allowed_hosts = {"localhost", settings.address[0].lower(), public_url.hostname}
        self._public_origin = f"{public_url.scheme}://{public_url.netloc}".lower()
        self._has_local_trust = (
            settings.token is None and self.is_on_loopback and is_loopback(public_url.hostname or "localhost")
        )

    def is_trusted_local_user(self, request: Request) -> bool:
        """Return whether `request` comes directly from a user who could read the generated token in the store.

        The headers of a proxy's request can be identical to a local one's, but its workers run as another user.
        """
        if not self._has_local_trust or is_proxied(request) or not is_loopback(_parse_host_header(request.headers)):
            return False
        owner_uid = find_socket_owner(request.scope["client"], request.scope["server"])
        return owner_uid is not None and owner_uid in (0, os.geteuid())

    def is_allowed_host(self, headers: Headers) -> bool:
        """Return whether the Host header is allowed.

        DNS rebinding requires a host name that the attacker controls, so every IP literal is allowed.
        """
        host = _parse_host_header(headers)
        return host in self._allowed_hosts or bool(_parse_ip_address(host))

    def is_cross_site(self, headers: Headers) -> bool:
        """Return whether `Sec-Fetch-Site` or `Origin` identifies a cross-site request.

        Browsers send one of these headers with every POST. Other clients do not send a user's cookie.
        """
        if fetch_site := headers.get("sec-fetch-site"):
            return fetch_site not in ("same-origin", "none")
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        return origin not in ("", self._public_origin, f"http://{host}", f"https://{host}")


def is_proxied(request: Request) -> bool:
    """Return whether `request` shows signs of a proxy. By default, nginx adds no header but uses HTTP/1.0."""
    return request.scope["http_version"] == "1.0" or any(name in request.headers for name in _PROXY_HEADERS)


def _parse_host_header(headers: Headers) -> str:
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"
