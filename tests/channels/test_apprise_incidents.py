"""Tests of Apprise's services that open and resolve alerts, with Apprise's real plugins."""

import re
from urllib.parse import parse_qs

import pytest
from apprise.plugins import N_MGR
from apprise.plugins.jira import JIRA_API_LOOKUP
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

from dev.testing.receivers import WebhookResponse
from healthmon.channels import create_channels
from healthmon.errors import UsageError
from tests.channels.samples import (
    build_channel,
    build_incident,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
    parse_settings,
)

KEY = "a" * 32
# By URL: the request's field with the alert's key, and the field and value that resolve the alert.
SERVICES = {
    f"pagerduty://{KEY}@{KEY}": ("dedup_key", "event_action", "resolve"),
    f"pagerduty://{KEY}@{KEY}?action=trigger&dedup=fixed": ("dedup_key", "event_action", "resolve"),
    f"splunk://route@{KEY}/fixed": ("entity_id", "message_type", "RECOVERY"),
    f"https://alert.victorops.com/integrations/generic/20131114/alert/{KEY}/route": (
        "entity_id",
        "message_type",
        "RECOVERY",
    ),
    f"opsgenie://{KEY}/#data/@ann": ("alias", "action", "close"),
    f"jira://{KEY}": ("alias", "action", "close"),
    f"amonit://{KEY}@acme": ("alias", "action", "resolve"),
    f"firehydrant://{KEY}": ("idempotency_key", "status", "CLOSED"),
    "goalert://localhost/ab12cd34-ab12-4c5d-8e9f-0123456789ab": ("dedup", "action", "close"),
    f"ilert://{KEY}": ("alertKey", "eventType", "RESOLVE"),
    f"incidentio://{'A' * 26}/{KEY}": ("deduplication_key", "status", "resolved"),
    f"opsimate://{KEY}@localhost": ("id", "status", "resolved"),
    "pagertree://int_abcdefghij": ("id", "event_type", "resolve"),
    f"signl4://{KEY}?status=new": ("X-S4-ExternalID", "X-S4-Status", "resolved"),
    f"squadcast://{KEY}": ("event_id", "status", "resolve"),
    f"teampager://1234567890/tpwh_{KEY}": ("dedupKey", "status", "resolved"),
}


class FakeIncidentService:
    """A fake service that keeps one open alert for each key."""

    def __init__(self, key_field, action_field, resolve_value):
        self._key_field, self._action_field, self._resolve_value = key_field, action_field, resolve_value
        self.open_alerts = {}

    def __call__(self, request):
        if match := re.search(r"/([^/]+)/close\?identifierType=alias$", request.path):
            event = {"alias": match[1], "action": "close"}
        elif request.body.startswith(b"{"):
            event = request.json
        else:
            event = {name: value for name, [value] in parse_qs(request.body.decode()).items()}
        if event.get(self._action_field) == self._resolve_value:
            self.open_alerts.pop(event[self._key_field])
        else:
            self.open_alerts.setdefault(event[self._key_field], event)
        return WebhookResponse(200, {"requestId": "r1"})


@pytest.fixture
def receiver(hosted_service, monkeypatch):
    for urls_by_region in OPSGENIE_API_LOOKUP, JIRA_API_LOOKUP:
        monkeypatch.setitem(urls_by_region, "us", hosted_service.url)
    return hosted_service


@pytest.mark.parametrize("url", SERVICES)
def test_each_incident_has_one_alert_that_its_recovery_resolves_after_a_restart(receiver, url):
    receiver.respond = service = FakeIncidentService(*SERVICES[url])
    channel = build_channel(type="apprise", url=url)
    channel.send_message(
        build_message(text="", incidents=(build_incident("i1", "orders"), build_incident("i2", "users")))
    )
    channel.send_message(build_message("update", text="", incidents=(build_incident("i1", "orders", "slow"),)))
    assert len(service.open_alerts) == 2
    build_channel(type="apprise", url=url).send_message(build_message("recovery", incidents=(build_incident("i1"),)))
    [alert] = service.open_alerts.values()
    assert "users failed" in str(alert)
    assert not parse_settings({"type": "apprise", "url": url}).is_digest_supported


def test_exactly_the_plugins_with_an_alert_key_track_incidents():
    for plugin in N_MGR.plugins():
        has_alert_key = bool({"dedup", "alias", "entity_id"} & plugin.template_args.keys())
        for scheme in plugin.schemas(plugin):
            assert parse_settings({"type": "apprise", "url": f"{scheme}://"}).tracks_incidents is has_alert_key, scheme


def test_opsgenie_gets_all_responders_in_one_request_and_the_api_key_with_the_close(receiver):
    receiver.respond = FakeIncidentService("alias", "action", "close")
    build_channel(type="apprise", url=f"opsgenie://{KEY}/#data/@ann").send_test_message(build_message())
    create, close = receiver.requests
    assert len(create.json["responders"]) == 2 and close.headers["Authorization"] == f"GenieKey {KEY}"


def test_an_escalation_is_critical_and_a_configured_action_applies_only_to_pages(receiver):
    build_channel(type="apprise", url=f"splunk://route@{KEY}").send_message(build_message("update"))
    build_channel(type="apprise", url=f"splunk://route@{KEY}?action=warning").send_test_message(build_message())
    assert [event["message_type"] for event in receiver.messages] == ["CRITICAL", "WARNING", "RECOVERY"]


def test_a_throttled_storm_lists_the_sent_incidents_and_each_alert_fits(receiver):
    receiver.respond = lambda request: WebhookResponse(202 if len(receiver.requests) < 3 else 429)
    error = capture_delivery_error(build_channel(type="apprise", url=f"pagerduty://{KEY}@{KEY}"), build_storm())
    assert (error.kind, error.delivered) == ("transient", ("i0", "i1"))
    summary = receiver.messages[1]["payload"]["summary"]
    assert summary.startswith("订单汇总_1 failed") and len(summary) <= 1024 and count_reported_lines(summary) == 20_000


@pytest.mark.parametrize(
    "url", [f"spike://{KEY}", f"betterstack://{KEY}/ann@example.com", f"xmatters://{KEY}@acme/{KEY}/ann"]
)
def test_a_service_whose_alerts_apprise_cannot_resolve_is_refused(url):
    with pytest.raises(UsageError, match=r"channel oncall: Apprise cannot resolve .* `type: alertmanager`"):
        create_channels({"oncall": parse_settings({"type": "apprise", "url": url})})


def test_better_stack_logs_are_accepted(receiver):
    build_channel(type="apprise", url=f"betterstack://{KEY}@logs.example.com").send_message(build_message())
    assert [entry["title"] for entry in receiver.messages] == ["ods_orders failed"]
