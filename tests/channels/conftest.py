"""Certificate authority, proxy environment and webhook receiver fixtures for the channel tests."""

import os
import ssl

import pytest
import trustme
from requests.adapters import HTTPAdapter

from dev.testing.receivers import start_webhook_receiver


class CertificateAuthority:
    def __init__(self, directory, monkeypatch):
        self._authority = trustme.CA()
        self._certificate_path = directory / "ca.pem"
        self._monkeypatch = monkeypatch

    def trust_certificate(self):
        self._authority.cert_pem.write_to_path(self._certificate_path)
        self._monkeypatch.setenv("SSL_CERT_FILE", str(self._certificate_path))

    def create_server_context(self, hostname="127.0.0.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(hostname).configure_cert(context)
        return context


@pytest.fixture
def certificate_authority(tmp_path, monkeypatch):
    return CertificateAuthority(tmp_path, monkeypatch)


@pytest.fixture
def webhook():
    with start_webhook_receiver() as receiver:
        yield receiver


@pytest.fixture(autouse=True)
def remove_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def hosted_service(webhook, monkeypatch):
    """Return a receiver that gets every request of Apprise's plugins, which have no base URL option."""
    send_request = HTTPAdapter.send

    def redirect_request(adapter, request, **options):
        request.url = f"{webhook.url}/{request.url.partition('://')[2]}"
        return send_request(adapter, request, **options)

    monkeypatch.setattr(HTTPAdapter, "send", redirect_request)
    return webhook
