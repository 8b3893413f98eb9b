"""SMTP connections, direct or through a proxy."""

import smtplib
import socket
import ssl
from urllib.parse import unquote, urlsplit

import socks

from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.transport.failures import build_connection_error
from healthmon.transport.proxies import select_proxy

_PROXY_TYPES = {"http": socks.HTTP, "socks5h": socks.SOCKS5}


class _SmtpConnection(smtplib.SMTP):
    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        proxy_url = select_proxy(f"smtp://[{host}]:{port}" if ":" in host else f"smtp://{host}:{port}")
        if proxy_url is None:
            return socket.create_connection((host, port), timeout)
        proxy = urlsplit(proxy_url)
        if proxy.scheme not in _PROXY_TYPES:
            raise DeliveryError(
                f"SMTP_PROXY has the scheme {proxy.scheme}; expected http or socks5", DeliveryErrorKind.PERMANENT
            )
        try:
            connection: socket.socket = socks.create_connection(
                (host, port),
                timeout,
                proxy_type=_PROXY_TYPES[proxy.scheme],
                proxy_addr=proxy.hostname,
                proxy_port=proxy.port,
                proxy_username=unquote(proxy.username or ""),
                proxy_password=unquote(proxy.password or ""),
            )
        except OSError as error:
            raise build_connection_error(error, is_proxied=True) from None
        return connection


class _SmtpTlsConnection(smtplib.SMTP_SSL, _SmtpConnection):
    """A connection with implicit TLS. SMTP_SSL wraps the socket of the next class in the method resolution order."""


def open_smtp_connection(host: str, port: int, timeout: float, tls_context: ssl.SSLContext | None) -> smtplib.SMTP:
    """Connect to the mail server, with implicit TLS if `tls_context` is given."""
    if tls_context:
        return _SmtpTlsConnection(host, port, timeout=timeout, context=tls_context)
    return _SmtpConnection(host, port, timeout=timeout)
