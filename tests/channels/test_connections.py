"""Tests of proxies, private certificate authorities and secrets, on every type of channel."""

import logging
import traceback
from base64 import b64encode
from contextlib import ExitStack

import pytest
import trustme

from dev.testing.proxies import start_proxy
from dev.testing.receivers import WebhookResponse, start_mail_server, start_webhook_receiver
from dev.testing.servers import HOST, find_free_port
from tests.channels.samples import build_channel, build_message, capture_delivery_error, parse_settings

SECRET = "s3cret"
HTTP_OPTIONS = {
    "webhook": {"headers": {"X-Key": SECRET}, "success": {"fields": {"state": "ok"}}},
    "alertmanager": {"headers": {"X-Key": SECRET}},
    "pagerduty": {"routing_key": SECRET.ljust(32, "k")},
    "dingtalk": {"secret": SECRET},
    "wecom": {},
    "feishu": {"secret": SECRET},
    "apprise": {},
}
SUCCESS_RESPONSE = WebhookResponse(202, {"errcode": 0, "code": 0, "state": "ok"})
PROXY_LOGIN = ("hm", f"{SECRET}@/")


def build_options(type, port, *, is_tls=True):
    """Return the options of a channel to `port`, with the secret in each position that can have one."""
    if type in ("starttls", "ssl"):
        return {"type": "email", "host": "localhost", "port": port, "tls": type, "from": "a@b.c", "to": "d@b.c"}
    scheme = ("json" if type == "apprise" else "http") + "s" * is_tls
    url = f"{scheme}://hm:{SECRET}@localhost:{port}/{SECRET}?token={SECRET}"
    return {"type": type, "url": url, **HTTP_OPTIONS[type]}


class TlsReceiver:
    """A receiver for one type of channel, with a certificate of a private authority."""

    def __init__(self, stack, type, context):
        if type in HTTP_OPTIONS:
            server = stack.enter_context(start_webhook_receiver(lambda request: SUCCESS_RESPONSE, tls=context))
            self.port, self.deliveries = server.server_port, server.accepted
        else:
            server = stack.enter_context(start_mail_server(**{type: context}))
            self.port, self.deliveries = server.port, server.envelopes
        self.type = type

    def build_channel(self):
        return build_channel(**build_options(self.type, self.port))


@pytest.fixture(params=[*HTTP_OPTIONS, "starttls", "ssl"])
def receiver(request, certificate_authority):
    certificate_authority.trust_certificate()
    with ExitStack() as stack:
        yield TlsReceiver(stack, request.param, certificate_authority.create_server_context("localhost"))


@pytest.fixture
def proxy():
    with start_proxy(login=PROXY_LOGIN) as server:
        server.netloc = f"hm:{SECRET}%40%2F@{server.address}"
        yield server


def parametrize_libraries(test):
    """Run `test` for one type of channel of each of httpx, requests and smtplib."""
    return pytest.mark.parametrize("receiver", ["webhook", "apprise", "starttls"], indirect=True)(test)


def test_a_socks_proxy_resolves_the_host_and_the_private_authority_is_trusted(receiver, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy.netloc}")
    monkeypatch.setenv("NO_PROXY", "[::1],fd00::/8")
    receiver.build_channel().send_message(build_message())
    assert len(receiver.deliveries) == 1 and proxy.connections == [("socks5", "localhost", receiver.port)]


@parametrize_libraries
def test_an_http_proxy_tunnels_the_connection(receiver, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY" if receiver.type in HTTP_OPTIONS else "SMTP_PROXY", f"http://{proxy.netloc}")
    receiver.build_channel().send_message(build_message())
    assert len(receiver.deliveries) == 1 and proxy.connections == [("http", "localhost", receiver.port)]


@pytest.mark.parametrize("type", ["webhook", "apprise"])
def test_an_http_proxy_forwards_a_request_without_tls(webhook, proxy, monkeypatch, type):
    webhook.respond = lambda request: SUCCESS_RESPONSE
    monkeypatch.setenv("http_proxy", proxy.netloc)
    build_channel(**build_options(type, webhook.server_port, is_tls=False)).send_message(build_message())
    assert len(webhook.messages) == 1 and proxy.connections == [("http", "localhost", webhook.server_port)]


@parametrize_libraries
def test_no_proxy_bypasses_the_proxy(receiver, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy.netloc}")
    monkeypatch.setenv("NO_PROXY", "[::1], fd00::/8 *.localhost")
    receiver.build_channel().send_message(build_message())
    assert len(receiver.deliveries) == 1 and proxy.connections == []


@parametrize_libraries
@pytest.mark.parametrize("failure", ["http login", "socks login", "refused", "wrong protocol", "invalid"])
def test_a_proxy_failure_names_the_proxy_and_omits_its_password(receiver, proxy, monkeypatch, failure):
    with start_mail_server() as other_server:
        proxy_url = {
            "http login": f"http://hm:{SECRET}@{proxy.address}",
            "socks login": f"socks5://hm:{SECRET}@{proxy.address}",
            "refused": f"socks5://hm:{SECRET}@{HOST}:{find_free_port()}",
            "wrong protocol": f"socks5://hm:{SECRET}@{HOST}:{other_server.port}",
            "invalid": f"socks4://hm:{SECRET}@{proxy.address}",
        }[failure]
        monkeypatch.setenv("HTTPS_PROXY" if receiver.type in HTTP_OPTIONS else "SMTP_PROXY", proxy_url)
        error = capture_delivery_error(receiver.build_channel(), build_message())
    assert ("_PROXY is not a supported" if failure == "invalid" else "cannot connect through the proxy") in str(error)
    assert SECRET not in str(error) and receiver.deliveries == [] and not error.may_have_arrived


def test_an_untrusted_certificate_is_a_permanent_error_that_names_the_setting(receiver, monkeypatch, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
    error = capture_delivery_error(receiver.build_channel(), build_message())
    assert error.kind == "permanent" and "SSL_CERT_FILE" in str(error) and receiver.deliveries == []


@pytest.mark.parametrize("receiver", ["apprise"], indirect=True)
def test_apprise_also_trusts_the_bundle_of_requests(receiver, monkeypatch, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    receiver.build_channel().send_message(build_message())
    assert len(receiver.deliveries) == 1


@pytest.mark.parametrize("type", ["webhook", "apprise"])
def test_a_certificate_of_another_host_is_not_trusted(certificate_authority, type):
    certificate_authority.trust_certificate()
    with start_webhook_receiver(tls=certificate_authority.create_server_context("other.example.com")) as server:
        error = capture_delivery_error(build_channel(**build_options(type, server.server_port)), build_message())
    assert "host name mismatch" in str(error) and "localhost" not in str(error) and server.requests == []


@pytest.mark.parametrize("type", HTTP_OPTIONS)
def test_no_error_or_log_record_contains_a_secret(webhook, caplog, type):
    caplog.set_level(logging.DEBUG)

    def repeat_request(request):
        text = f"{request.path} {request.headers.items()} {request.body}"
        return WebhookResponse(webhook.status, {"state": text, "errmsg": text}, {"Location": request.path})

    webhook.respond = repeat_request
    options = build_options(type, webhook.server_port, is_tls=False)
    channel, errors = build_channel(**options), []
    for webhook.status in 302, 400, 401, 500, *([] if type in ("alertmanager", "apprise") else [200]):
        errors.append(capture_delivery_error(channel, build_message()))
    for port in find_free_port(), webhook.server_port:  # a refused connection, and a failed TLS handshake
        errors.append(capture_delivery_error(build_channel(**build_options(type, port)), build_message()))
    assert "cannot connect: Connection refused" in str(errors[-2]) and "cannot connect" in str(errors[-1])
    output = f"{[traceback.format_exception(error) for error in errors]} {caplog.text} {parse_settings(options)!r}"
    assert SECRET in str(webhook.requests[0].path)
    assert SECRET not in output and b64encode(f"hm:{SECRET}".encode()).decode() not in output
