"""Tests of the PagerDuty channel."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dev.testing.receivers import WebhookResponse, start_webhook_receiver
from healthmon.channels import incident_events
from tests.channels.samples import (
    build_channel,
    build_incident,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
)

ROUTING_KEY = "k" * 32


class FakePagerDuty:
    """A fake Events API that enforces the documented rules."""

    def __init__(self):
        self.open_alerts = {}
        self.event_count = 0
        self.max_events = 120

    def __call__(self, request):
        event = request.json
        if self.event_count >= self.max_events:
            return WebhookResponse(429)
        if event["routing_key"] != ROUTING_KEY:
            return WebhookResponse(400, b"Invalid routing key")
        if len(event["dedup_key"]) > 255 or len(request.body) > 512_000:
            return WebhookResponse(400)
        if event["event_action"] == "resolve":
            self.open_alerts.pop(event["dedup_key"], None)
        else:
            payload = event["payload"]
            severities = ("critical", "error", "warning", "info")
            if not (0 < len(payload["summary"]) <= 1024 and payload["source"] and payload["severity"] in severities):
                return WebhookResponse(400)
            self.open_alerts.setdefault(event["dedup_key"], payload)
        self.event_count += 1
        return WebhookResponse(202, {"status": "success"})


@pytest.fixture
def service():
    service = FakePagerDuty()
    with start_webhook_receiver(service) as receiver:
        service.url = receiver.url
        service.channel = build_channel(type="pagerduty", url=receiver.url, routing_key=ROUTING_KEY)
        yield service


def test_each_incident_is_triggered_once_and_resolved_independently(service):
    incidents = (build_incident("i1", "orders"), build_incident("i2", "users"))
    service.channel.send_message(build_message(incidents=incidents))
    service.channel.send_message(build_message("update", id="m2", incidents=incidents))
    assert [alert["summary"] for alert in service.open_alerts.values()] == ["orders failed", "users failed"]
    service.channel.send_message(build_message("recovery", id="m3", incidents=incidents[:1]))
    assert [alert["summary"] for alert in service.open_alerts.values()] == ["users failed"]


def test_long_names_and_texts_are_truncated_to_the_size_limits(service):
    service.channel.send_message(
        build_message(text="订单\n" * 100_000, incidents=(build_incident("i" * 300, "订" * 300_000),))
    )
    [alert] = service.open_alerts.values()
    assert "Lines left out" in alert["custom_details"]["message"]


def test_after_throttling_only_the_remaining_incidents_are_sent(service):
    batched_message = build_message(incidents=tuple(build_incident(f"i{number}") for number in range(5)))
    service.max_events = 2
    error = capture_delivery_error(service.channel, batched_message)
    assert (error.kind, error.retry_after, error.delivered) == ("transient", 30, ("i0", "i1"))
    service.max_events = 4
    error = capture_delivery_error(service.channel, batched_message, error.delivered)
    service.max_events = 120
    service.channel.send_message(batched_message, error.delivered)
    assert len(service.open_alerts) == service.event_count == 5


def test_a_wrong_routing_key_is_a_permanent_error(service):
    error = capture_delivery_error(
        build_channel(type="pagerduty", url=service.url, routing_key="x" * 32), build_message()
    )
    assert error.kind == "permanent" and "check `routing_key`" in str(error)


def test_a_rejected_event_does_not_stop_the_other_incidents(service):
    incidents = (build_incident("i1", "orders"), replace(build_incident("i2"), title=""), build_incident("i3", "users"))
    error = capture_delivery_error(service.channel, build_message(incidents=incidents))
    assert (error.kind, error.delivered) == ("rejected", ("i1", "i3"))
    assert [alert["summary"] for alert in service.open_alerts.values()] == ["orders failed", "users failed"]


def test_each_alert_of_a_storm_has_its_own_summary_and_the_omitted_line_count(service):
    service.max_events = 3
    capture_delivery_error(service.channel, build_storm())
    assert [
        (alert["summary"], count_reported_lines(alert["custom_details"]["message"]))
        for alert in service.open_alerts.values()
    ] == [(f"订单汇总_{number} failed", 20_000) for number in range(3)]


def test_a_long_attempt_is_interrupted_and_resumes_with_the_next_incident(service, monkeypatch):
    monkeypatch.setattr(incident_events, "time", SimpleNamespace(monotonic=lambda: 20.0 * service.event_count))
    error = capture_delivery_error(service.channel, build_storm(4))
    assert (error.kind, error.retry_after, error.delivered) == ("transient", 0, ("i0", "i1"))
    service.channel.send_message(build_storm(4), error.delivered)
    assert len(service.open_alerts) == service.event_count == 4


def test_a_test_message_is_triggered_and_resolved(service):
    service.channel.send_test_message(build_message())
    assert (service.event_count, service.open_alerts) == (2, {})


def test_only_202_counts_as_delivered(webhook):
    assert "expected 202 from PagerDuty" in str(
        capture_delivery_error(
            build_channel(type="pagerduty", url=webhook.url, routing_key=ROUTING_KEY), build_message()
        )
    )


@pytest.mark.parametrize("options", [{"type": "pagerduty", "routing_key": ROUTING_KEY}, {"type": "alertmanager"}])
def test_a_channel_that_tracks_incidents_rejects_a_digest(webhook, options):
    error = capture_delivery_error(build_channel(url=webhook.url, **options), build_message("digest"))
    assert error.kind == "rejected" and "does not support digests" in str(error) and webhook.requests == []
