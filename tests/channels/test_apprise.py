"""Tests of the Apprise channel, with Apprise's real plugins."""

import html
import json
from urllib.parse import parse_qs

import pytest

from dev.testing.receivers import WebhookResponse
from healthmon.errors import UsageError
from tests.channels.samples import (
    build_channel,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
    parse_settings,
)

SLACK_URL = "slack://T00000000/B00000000/XXXXXXXXXXXXXXXXXXXXXXXX"
TWILIO_URL = f"twilio://AC{'a' * 32}:{'b' * 32}@15550000001/15550000002"


def build_json_channel(webhook, query="", **options):
    return build_channel(type="apprise", url=webhook.url.replace("http", "json") + query, **options)


def test_the_request_contains_the_title_text_and_type(webhook):
    build_json_channel(webhook).send_message(build_message())
    [sent] = webhook.messages
    assert (sent["title"], sent["message"], sent["type"]) == ("ods_orders failed", "It holds up ads_gmv.", "failure")


@pytest.mark.parametrize(
    "status, kind, advice",
    [
        (500, "transient", ""),
        (429, "transient", ""),
        (400, "rejected", "this message's content"),
        (401, "permanent", "check the token"),
        (404, "permanent", "check the URL"),
        (301, "permanent", "redirect's target"),
    ],
)
def test_an_error_status_sets_the_kind_the_advice_and_retry_after(webhook, status, kind, advice):
    webhook.respond = lambda request: WebhookResponse(status, headers={"Retry-After": "7", "Location": webhook.url})
    error = capture_delivery_error(build_json_channel(webhook, "?retry=2&optional=yes"), build_message())
    assert (error.kind, error.retry_after, len(webhook.requests)) == (kind, 7, 1)
    assert f"JSON did not accept the message: the server returned HTTP {status}" in str(error) and advice in str(error)


def test_a_redirect_is_followed_if_the_url_allows_it(webhook):
    webhook.respond = lambda request: WebhookResponse(200 if "new" in request.path else 307, b"", {"Location": "/new"})
    build_json_channel(webhook, "?redirect=yes").send_message(build_message())
    assert [message["title"] for message in webhook.messages] == ["ods_orders failed"]


def test_a_failure_inside_http_200_is_transient_and_names_the_debug_command(hosted_service):
    hosted_service.respond = lambda request: WebhookResponse(200, b"no_service")
    error = capture_delivery_error(build_channel(type="apprise", url=SLACK_URL), build_message())
    assert error.kind == "transient" and "apprise -vv" in str(error) and error.may_have_arrived


def test_a_retry_calls_only_the_numbers_that_failed(hosted_service):
    statuses = {"+15550000003": 500}

    def get_number(request):
        return parse_qs(request.body.decode())["To"][0]

    hosted_service.respond = lambda request: WebhookResponse(statuses.get(get_number(request), 201), {})
    url = f"{TWILIO_URL}/15550000003?method=call"
    error = capture_delivery_error(build_channel(type="apprise", url=url), build_message())
    statuses.clear()
    build_channel(type="apprise", url=url).send_message(build_message(), error.delivered)
    assert [get_number(request) for request in hosted_service.accepted] == ["+15550000002", "+15550000003"]
    assert "555" not in str(error.delivered)


def test_a_slowly_streamed_response_times_out(webhook):
    webhook.trickle = True
    assert "within the timeout of 0.3 s" in str(
        capture_delivery_error(build_json_channel(webhook, timeout="300ms"), build_message())
    )


def test_slack_mentions_in_a_name_are_escaped(hosted_service):
    hosted_service.respond = lambda request: WebhookResponse(200, b"ok")
    slack = build_channel(type="apprise", url=SLACK_URL)
    slack.send_message(build_message(title="<!channel> failed", text="<!here> waits"))
    body = hosted_service.requests[0].body.decode()
    assert "<!" not in body and "channel" in body and "here" in body


def test_telegram_receives_one_escaped_message_within_its_size_limit(hosted_service):
    hosted_service.respond = lambda request: WebhookResponse(200, {"ok": True})
    build_channel(type="apprise", url="tgram://123456789:abcdefg_hijklmnop/100").send_message(build_storm())
    [sent] = hosted_service.messages
    assert "&lt;ads_gmv&gt;" in sent["text"] and count_reported_lines(sent["text"]) == 20_000
    assert 3500 < len(html.unescape(sent["text"]).encode("utf-16-le")) / 2 <= 4096


@pytest.mark.parametrize(
    "url, get_limited_value, limit",
    [
        ("dingtalk://abcdef0123456789", lambda request: request.body, 20_000),
        ("feishu://abcdef-0123456789", lambda request: request.body, 20_000),
        ("lark://abcdef-0123456789", lambda request: request.body, 20_000),
        ("wecombot://abcdef-0123456789", lambda request: request.json["text"]["content"].encode(), 2048),
        (f"discord://{'1' * 24}/{'t' * 64}", lambda request: request.json["content"], 2000),
        (
            f"pover://{'u' * 30}@{'t' * 30}?format=html",
            lambda request: parse_qs(request.body.decode())["message"][0],
            1024,
        ),
        (TWILIO_URL, lambda request: parse_qs(request.body.decode())["Body"][0], 160),
        ("kodi://localhost", lambda request: request.json["params"]["message"].splitlines(), 2),
    ],
    ids=lambda value: value.partition(":")[0] if isinstance(value, str) else "",
)
def test_a_storm_fits_the_services_limit_with_the_omitted_line_count(hosted_service, url, get_limited_value, limit):
    hosted_service.respond = lambda request: WebhookResponse(200, {"errcode": 0, "code": 0})
    build_channel(type="apprise", url=url).send_message(build_storm())
    [request] = hosted_service.requests
    value = get_limited_value(request)
    assert limit / 2 < len(value) <= limit
    text = (
        str(json.loads(value)) if value is request.body else value.decode() if isinstance(value, bytes) else str(value)
    )
    assert count_reported_lines(html.unescape(text).replace("\xa0", " ")) == 20_000


def test_a_twilio_call_contains_the_escaped_title(hosted_service):
    call = build_channel(type="apprise", url=f"{TWILIO_URL}?method=call")
    call.send_message(build_message(title="<Dial>911</Dial> failed"))
    [twiml] = parse_qs(hosted_service.requests[0].body.decode())["Twiml"]
    assert twiml == "<Response><Say>healthmon: &lt;Dial&gt;911&lt;/Dial&gt; failed</Say></Response>"


@pytest.mark.parametrize(
    "options, voice",
    [
        ({"url": f"{TWILIO_URL}?method=call"}, True),
        ({"url": f"{TWILIO_URL}?method=C"}, True),
        ({"url": f"{TWILIO_URL}?method=call", "voice": False}, False),
        ({"url": TWILIO_URL}, False),
    ],
)
def test_a_twilio_call_is_voice_by_default(options, voice):
    assert parse_settings({"type": "apprise", **options}).voice is voice


def test_an_unsupported_url_is_rejected_and_omitted_from_the_error():
    with pytest.raises(UsageError) as raised:
        build_channel(type="apprise", url="nosuchservice://s3cret")
    assert "s3cret" not in str(raised.value)
