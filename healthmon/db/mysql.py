"""Creation of a MySQL or MariaDB engine, with the TLS mode and the failover hosts of its URL."""

import ssl
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from healthmon.db.url_options import TIMEZONE_OPTION, get_option
from healthmon.db.urls import list_addresses

_TLS_OPTIONS = ("sslmode", "ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_key_password", "ssl_cipher")


def create_mysql_engine(url: sa.URL, connect_args: dict[str, Any], **engine_options: Any) -> sa.Engine:
    """Return an engine for a parsed `url`. Each new connection goes to the first of its hosts that accepts it."""
    *preferred_addresses, last_address = list_addresses(url)
    engine = sa.create_engine(
        url.difference_update_query([TIMEZONE_OPTION, *_TLS_OPTIONS]),
        # PyMySQL would encode a str password as Latin-1.
        connect_args=connect_args | {"password": (url.password or "").encode()},
        **engine_options,
    )

    @sa.event.listens_for(engine, "do_connect")
    def open_connection(dialect: Any, _record: object, _arguments: object, options: dict[str, Any]) -> Any:
        options = options | _build_tls_arguments(url)  # built for each connection, since certificates are rotated
        for host, port in preferred_addresses:
            with suppress(dialect.loaded_dbapi.OperationalError):
                return dialect.connect(**options | {"host": host, "port": port})
        if preferred_addresses:
            options["host"], options["port"] = last_address
        return dialect.connect(**options)

    return engine


def _build_tls_arguments(url: sa.URL) -> dict[str, Any]:
    mode, ca_file, ca_directory, certificate, key, key_password, ciphers = (
        get_option(url, name) for name in _TLS_OPTIONS
    )
    if mode in (None, "PREFERRED", "DISABLED"):  # by default, PyMySQL uses TLS if the server offers it
        return {"ssl_disabled": mode == "DISABLED"}
    context = ssl.create_default_context(cafile=ca_file, capath=ca_directory)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL generates fail the strict checks
    context.check_hostname = mode == "VERIFY_IDENTITY"
    context.verify_mode = ssl.CERT_NONE if mode == "REQUIRED" else ssl.CERT_REQUIRED
    if certificate:
        context.load_cert_chain(certificate, key, key_password or "")
    if ciphers:
        context.set_ciphers(ciphers)
    return {"ssl": context}
