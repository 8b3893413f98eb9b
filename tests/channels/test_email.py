"""Tests of the e-mail channel."""

import socket

import pytest
from msgspec.structs import replace

from dev.testing.receivers import start_mail_server
from tests.channels.samples import (
    build_channel,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
)

ANN, BO, CY = "ann@example.com", "bo@example.com", "cy@example.com"


def build_email_channel(port, **options):
    defaults = {"type": "email", "host": "127.0.0.1", "tls": "none", "from": "监控 <hm@example.com>", "to": ANN}
    return build_channel(**{**defaults, "port": port, **options})


@pytest.fixture
def server():
    with start_mail_server() as server:
        yield server


def test_a_digest_has_text_html_and_a_csv_that_excel_can_read(server):
    digest = build_message(
        "digest", title="日报" * 40, text="订单\n.\nend", html="<p>订单</p>", csv="workflow\r\n订单\r\n"
    )
    build_email_channel(server.port).send_message(digest)
    [mail] = server.messages
    [attachment] = mail.iter_attachments()
    assert (mail["Subject"], mail["From"]) == ("日报" * 40, "监控 <hm@example.com>")
    assert mail.get_body(["plain"]).get_content().splitlines() == ["订单", ".", "end"]
    assert mail.get_body(["html"]).get_content().strip() == "<p>订单</p>"
    assert (attachment.get_filename(), attachment.get_content()) == (
        "healthmon-2023-11-14.csv",
        "\ufeffworkflow\r\n订单\r\n",
    )
    assert server.envelopes[0].content.isascii()


def test_the_message_id_is_stable_across_retries_and_unique_per_message(server):
    for id in "m1", "m1", "m2":
        build_email_channel(server.port).send_message(build_message(id=id))
    first, repeat, other = (mail["Message-ID"] for mail in server.messages)
    assert first == repeat != other


@pytest.mark.parametrize("name", ["x\r\nBcc: eve@example.com", "x\u2028y", "=?utf-8?q?x=0ABcc:_eve@example.com?="])
def test_a_name_cannot_inject_a_header_through_the_subject(server, name):
    build_email_channel(server.port).send_message(build_message(title=f"{name} failed"))
    [mail] = server.messages
    assert (mail["Subject"], mail["Bcc"]) == (" ".join(name.split()) + " failed", None)


def test_only_the_refused_recipients_are_retried(server):
    server.rejections = {BO: "450 greylisted", CY: "550 no such user"}
    channel = build_email_channel(server.port, to=[ANN, BO, CY])
    error = capture_delivery_error(channel, build_message())
    assert error.kind == "transient" and f"{CY} (550 no such user)" in str(error)
    retry_error = capture_delivery_error(channel, build_message(), error.delivered)
    del server.rejections[BO]
    final_error = capture_delivery_error(channel, build_message(), retry_error.delivered)
    assert (final_error.kind, final_error.delivered) == ("permanent", (ANN, BO))
    assert [envelope.rcpt_tos for envelope in server.envelopes] == [[ANN], [BO]]


def test_an_unknown_recipient_is_a_permanent_failure_and_the_others_are_marked_delivered(server):
    server.rejections = {BO: "550 no such user"}
    error = capture_delivery_error(build_email_channel(server.port, to=[ANN, BO]), build_message())
    assert (error.kind, error.delivered) == ("permanent", (ANN,))


def test_no_recipient_is_marked_delivered_when_the_server_closes_during_rcpt(server):
    server.rejections = {BO: "421 shutting down"}
    error = capture_delivery_error(build_email_channel(server.port, to=[ANN, BO, CY]), build_message())
    assert (error.kind, error.delivered, server.envelopes) == ("transient", (), [])


@pytest.mark.parametrize("tls", ["starttls", "ssl"])
def test_the_certificate_and_its_hostname_are_verified(certificate_authority, tls):
    with start_mail_server(**{tls: certificate_authority.create_server_context()}) as server:
        assert "not trusted" in str(capture_delivery_error(build_email_channel(server.port, tls=tls), build_message()))
        certificate_authority.trust_certificate()
        build_email_channel(server.port, tls=tls).send_message(build_message())
        assert len(server.messages) == 1
    with start_mail_server(**{tls: certificate_authority.create_server_context("other.example.com")}) as server:
        assert "mismatch" in str(capture_delivery_error(build_email_channel(server.port, tls=tls), build_message()))


def test_by_default_nothing_is_sent_to_a_server_without_starttls(server):
    assert "STARTTLS" in str(capture_delivery_error(build_email_channel(server.port, tls=None), build_message()))
    assert server.envelopes == []


@pytest.mark.filterwarnings("ignore:Session.login_data")
def test_login_succeeds_and_an_authentication_error_omits_the_password(certificate_authority):
    certificate_authority.trust_certificate()
    with start_mail_server(
        starttls=certificate_authority.create_server_context(), login=("hm@example.com", "right")
    ) as server:
        error = capture_delivery_error(
            build_email_channel(server.port, tls="starttls", password="s3cret"), build_message()
        )
        assert error.kind == "permanent" and "`password`" in str(error) and "s3cret" not in str(error)
        build_email_channel(server.port, tls="starttls", password="right").send_message(build_message())
        assert len(server.messages) == 1


@pytest.mark.parametrize("tls", ["none", "ssl"])
def test_a_server_that_accepts_the_connection_and_hangs_times_out(tls):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        error = capture_delivery_error(
            build_email_channel(listener.getsockname()[1], tls=tls, timeout="200ms"), build_message()
        )
    assert "no response within the timeout of 0.2 s" in str(error) and error.kind == "transient"


def test_a_refused_recipient_never_counts_as_delivered(server):
    channel = build_email_channel(server.port, to=[BO, CY])
    server.rejections = {BO: "450 greylisted", CY: "550 no such user"}
    error = capture_delivery_error(channel, build_message())
    server.rejections[BO] = "550 no such user"
    error = capture_delivery_error(channel, build_message(), error.delivered)
    assert (error.kind, error.delivered, server.envelopes) == ("permanent", (), [])


def test_a_server_that_offers_only_ntlm_and_oauth_is_named_as_the_cause(server):
    server.login_mechanisms = "NTLM XOAUTH2"
    error = capture_delivery_error(build_email_channel(server.port, password="s3cret"), build_message())
    assert error.kind == "permanent" and "offers only the login mechanisms NTLM, XOAUTH2" in str(error)
    assert server.envelopes == []


@pytest.mark.parametrize(
    "reply, kind", [("554 spam", "rejected"), ("552 blocked", "rejected"), ("451 later", "transient")]
)
def test_a_reply_to_the_content_concerns_only_that_message(server, reply, kind):
    server.check_content = lambda content: reply if b"lottery" in content else None
    channel = build_email_channel(server.port)
    error = capture_delivery_error(channel, build_message(title="lottery failed"))
    channel.send_message(build_message())
    assert error.kind == kind and reply in str(error)
    assert [mail["Subject"] for mail in server.messages] == ["ods_orders failed"]


@pytest.mark.parametrize("advertised_limit", [200_000, None])
def test_a_storm_and_its_csv_are_truncated_to_the_servers_limit(advertised_limit):
    storm = build_storm()
    with start_mail_server(max_bytes=advertised_limit) as server:
        if advertised_limit is None:
            server.check_content = lambda content: "552 too large" if len(content) > 200_000 else None
        build_email_channel(server.port).send_message(replace(storm, html="<p>订单</p>", csv=storm.text))
    [mail] = server.messages
    [attachment] = mail.iter_attachments()
    assert count_reported_lines(mail.get_body(["plain"]).get_content()) == 20_000
    assert count_reported_lines(attachment.get_content()) == 20_000
    assert "订单" in mail.get_body(["html"]).get_content() and len(server.envelopes[0].content) > 60_000
