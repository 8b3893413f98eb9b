"""Tests of the webhook channel and its body template."""

from urllib.parse import parse_qs
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from dev.testing.receivers import WebhookResponse
from tests.channels.samples import (
    build_channel,
    build_incident,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
    parse_settings,
)

INJECTION_TEXT = '订单", "to": "911\\ &to=911 </say> {{ 7*7 }}\n'


def test_the_message_is_posted_as_json_with_the_headers(webhook):
    build_channel(type="webhook", url=webhook.url, headers={"Authorization": "Bearer abc"}).send_message(
        build_message(title="订单 failed")
    )
    [request] = webhook.requests
    assert (request.headers["Authorization"], request.headers["Content-Type"]) == ("Bearer abc", "application/json")
    assert (request.json["title"], request.json["at"]) == ("订单 failed", "2023-11-14T22:13:20+00:00")
    assert request.json["incidents"][0]["affected"] == ["ads_gmv"]


@pytest.mark.parametrize(
    "status, kind, advice",
    [
        (500, "transient", ""),
        (504, "transient", ""),
        (408, "transient", ""),
        (429, "transient", ""),
        (400, "rejected", "this message's content"),
        (401, "permanent", "check the token"),
        (404, "permanent", "check the URL"),
        (302, "permanent", "redirect's target"),
    ],
)
def test_an_error_status_sets_the_kind_the_advice_and_retry_after(webhook, status, kind, advice):
    webhook.respond = lambda request: WebhookResponse(status, headers={"Retry-After": "7", "Location": webhook.url})
    error = capture_delivery_error(build_channel(type="webhook", url=webhook.url), build_message())
    assert (error.kind, error.retry_after, len(webhook.requests)) == (kind, 7, 1)
    assert str(status) in str(error) and advice in str(error) and error.may_have_arrived is (status == 504)


@pytest.mark.parametrize("behaviour", ["hang", "trickle"])
def test_a_response_that_never_completes_times_out(webhook, behaviour):
    setattr(webhook, behaviour, True)
    error = capture_delivery_error(build_channel(type="webhook", url=webhook.url, timeout="300ms"), build_message())
    assert (str(error), error.kind) == ("no response within the timeout of 0.3 s", "transient")
    assert error.may_have_arrived


@pytest.mark.parametrize("expression", ['"{{ incidents[0].workflow }}"', "{{ incidents[0].workflow | tojson }}"])
def test_a_name_is_escaped_in_a_json_template(webhook, expression):
    body = f'{{"to": "138", "say": {expression}, "core": {{{{ incidents[0].core }}}}}}'
    build_channel(type="webhook", url=webhook.url, body=body).send_message(
        build_message(incidents=(build_incident(workflow=INJECTION_TEXT),))
    )
    assert webhook.messages == [{"to": "138", "say": INJECTION_TEXT, "core": True}]


def test_a_name_is_escaped_in_form_and_xml_templates(webhook):
    build_channel(type="webhook", url=webhook.url, format="form", body="to=138&say={{ title }}").send_message(
        build_message(title=INJECTION_TEXT)
    )
    build_channel(type="webhook", url=webhook.url, format="xml", body="<say>{{ title }}</say>").send_message(
        build_message(title=INJECTION_TEXT)
    )
    form, xml = webhook.requests
    assert form.headers["Content-Type"] == "application/x-www-form-urlencoded"
    assert parse_qs(form.body.decode()) == {"to": ["138"], "say": [INJECTION_TEXT]}
    assert ElementTree.fromstring(xml.body).text == INJECTION_TEXT


def test_a_template_that_references_an_incident_renders_a_message_without_incidents(webhook):
    build_channel(type="webhook", url=webhook.url, body='{"say": "{{ incidents[0].workflow }}"}').send_message(
        build_message(incidents=())
    )
    assert webhook.messages == [{"say": ""}]


@pytest.mark.parametrize(
    "body, expected_error",
    [
        ('{"say": "{{ titel }}"}', "uses the unknown variable 'titel'"),
        ('{"say": {{ title }}}', "invalid JSON"),
        ('{"say": "{{ title }"}', "not valid Jinja2"),
        ('{"say": "{{ title | loud }}"}', "No filter named 'loud'"),
        ('{"say": "{{ title.__class__.mro() }}"}', "SecurityError"),
    ],
)
def test_an_invalid_template_fails_config_validation(body, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        parse_settings({"type": "webhook", "url": "http://127.0.0.1/", "body": body})


def list_incident_ids(parts):
    return [incident["id"] for part in parts for incident in part["incidents"]]


def limit_request_size(webhook, max_bytes, status=413):
    webhook.respond = lambda request: WebhookResponse(status if len(request.body) > max_bytes else 200)


@pytest.mark.parametrize(
    "incident_count, receiver_limit, status, options",
    [(20_000, 2**20, 413, {}), (1000, 100_000, 413, {}), (1000, 40_000, 400, {"max_bytes": 40_000})],
)
def test_a_storm_is_split_into_parts_within_the_limit(webhook, incident_count, receiver_limit, status, options):
    limit_request_size(webhook, receiver_limit, status)
    storm = build_storm(incident_count)
    build_channel(type="webhook", url=webhook.url, **options).send_message(storm)
    parts = webhook.messages
    assert list_incident_ids(parts) == [incident.id for incident in storm.incidents]
    assert count_reported_lines(parts[0]["text"]) == incident_count
    assert len(parts[0]["incidents"]) + parts[0]["omitted_incident_count"] == incident_count
    assert len({part["id"] for part in parts}) == len(parts) < 10 and len(webhook.requests) <= len(parts) + 2


def test_a_split_message_resumes_after_the_last_accepted_part(webhook):
    webhook.respond = lambda request: WebhookResponse(503 if len(webhook.requests) == 2 else 200)
    channel, storm = build_channel(type="webhook", url=webhook.url, max_bytes=10_000), build_storm(100)
    channel.send_message(storm, capture_delivery_error(channel, storm).delivered)
    assert list_incident_ids(webhook.messages) == [incident.id for incident in storm.incidents]
    assert webhook.requests[1].body == webhook.requests[2].body


def test_a_voice_channel_gets_one_request_for_a_storm(webhook):
    build_channel(type="webhook", url=webhook.url, max_bytes=10_000, voice=True).send_message(build_storm(100))
    [sent] = webhook.messages
    assert len(sent["incidents"]) + sent["omitted_incident_count"] == 100


def test_an_incident_with_long_names_and_many_affected_workflows_is_kept(webhook):
    limit_request_size(webhook, 2**20)
    affected = tuple(f"{number}_{'订' * 100}" for number in range(20_000))
    incident = replace(build_incident(workflow="订" * 500_000), affected=affected)
    build_channel(type="webhook", url=webhook.url).send_message(build_message(incidents=(incident,)))
    [sent] = webhook.messages
    [sent_incident] = sent["incidents"]
    assert sent_incident["affected"] == list(affected[: -sent_incident["omitted_affected_count"]]) != []
    assert (sent["text"], sent_incident["workflow"]) == ("It holds up ads_gmv.", "订" * 499 + "…")


def test_the_limit_applies_to_the_rendered_template(webhook):
    body = "text={{ text }}&sent={{ incidents | length }}&omitted={{ omitted_incident_count }}"
    channel = build_channel(type="webhook", url=webhook.url, format="form", body=body, max_bytes=50_000)
    channel.send_message(build_storm())
    channel.send_message(build_message())
    storm, single = (parse_qs(request.body.decode()) for request in webhook.requests)
    assert len(webhook.requests[0].body) <= 50_000 and count_reported_lines(storm["text"][0]) == 20_000
    assert int(storm["sent"][0]) + int(storm["omitted"][0]) == 20_000 and single["omitted"] == ["0"]


def test_a_message_that_fits_no_limit_is_rejected(webhook):
    channel = build_channel(type="webhook", url=webhook.url, format="text", body="x" * 2000, max_bytes=1000)
    error = capture_delivery_error(channel, build_message())
    assert error.kind == "rejected" and "`max_bytes` (1000)" in str(error) and webhook.requests == []
    webhook.status = 413
    error = capture_delivery_error(build_channel(type="webhook", url=webhook.url), build_storm(100))
    assert error.kind == "rejected" and "413" in str(error) and len(webhook.requests) < 10


@pytest.mark.parametrize(
    "success, response_body, expected_error",
    [
        ({"fields": {"code": 0}}, {"code": 0}, None),
        ({"fields": {"code": 0}}, {"code": "0"}, None),
        ({"fields": {"code": 0}}, {"code": 4001}, "`code` is 4001, expected 0"),
        ({"fields": {"code": 0}}, {"code": False}, "`code` is false"),
        ({"fields": {"code": 0}}, b"<html>Sign in</html>", "`code` is missing"),
        (
            {"fields": {"ok": True, "calls.0.state": ["queued", "ringing"]}},
            {"ok": True, "calls": [{"state": "ringing"}]},
            None,
        ),
        ({"fields": {"calls.0.state": ["queued", "ringing"]}}, {"calls": []}, "expected queued or ringing"),
        ({"fields": {"errcode": 1}}, {"errcode": 1}, None),
        ({"regex": "<Code>OK<"}, b"<r><Code>OK</Code></r>", None),
        ({"regex": "<Code>OK<"}, b"<r><Code>BUSY</Code></r>", "does not match `success.regex`"),
        (None, {"errcode": 40001}, "`errcode` is 40001"),
        (None, {"ok": False}, "`ok` is false"),
        (None, {"success": False}, "`success` is false"),
        (None, {"errcode": 0, "code": 1, "success": True}, None),
        (None, b"accepted", None),
    ],
)
def test_the_body_of_a_200_response_determines_success(webhook, success, response_body, expected_error):
    webhook.respond = lambda request: WebhookResponse(200, response_body)
    channel = build_channel(type="webhook", url=webhook.url, success=success)
    if expected_error:
        error = capture_delivery_error(channel, build_message())
        assert error.kind == "transient" and expected_error in str(error)
    else:
        channel.send_message(build_message())
    assert [message["id"] for message in webhook.messages] == ["m1"]
