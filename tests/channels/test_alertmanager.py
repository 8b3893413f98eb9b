"""Tests of the Alertmanager channel."""

import time

import pytest
from msgspec.structs import replace

from dev.testing.receivers import WebhookResponse, start_alertmanager
from dev.testing.servers import find_free_port, wait_until
from healthmon.utils.units import DAY, HOUR
from tests.channels.samples import (
    build_channel,
    build_incident,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
)
from tests.support.commands import run_healthmon


@pytest.fixture
def server():
    with start_alertmanager() as server:
        yield server


def shift_clock(monkeypatch, offset_seconds):
    """Shift healthmon's clock, but not that of the Alertmanager process."""
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + offset_seconds)


def test_an_alert_keeps_its_identity_when_kind_and_name_change_and_then_resolves(server):
    channel = build_channel(type="alertmanager", url=server.url, labels={"env": "prod"})
    channel.send_message(build_message(incidents=(build_incident(kind="slow"),)))
    [[alert]] = [notification["alerts"] for notification in server.receiver.wait_for_messages(1)]
    assert alert["labels"] == {
        "alertname": "HealthmonIncident",
        "incident": "i1",
        "team": "trade",
        "source": "warehouse",
        "severity": "critical",
        "env": "prod",
    }
    assert (alert["startsAt"], alert["generatorURL"]) == ("2023-11-14T22:13:20Z", "https://ds.example.com/run/7")

    channel.send_message(build_message("update", incidents=(build_incident(workflow="订单"),)))
    assert [alert["annotations"]["summary"] for alert in server.get_alerts()] == ["订单 failed"]

    build_channel(type="alertmanager", url=server.url, labels={"env": "prod"}).send_message(build_message("recovery"))
    assert [notification["status"] for notification in server.receiver.wait_for_messages(2)] == ["firing", "resolved"]


def test_each_team_and_incident_has_a_separate_alert(server):
    channel = build_channel(type="alertmanager", url=f"{server.url}/api/v2/alerts")
    channel.send_message(build_message(incidents=(build_incident("i1"), build_incident("i2"))))
    channel.send_message(build_message(team="ads"))
    channel.send_message(build_message(id="test", incidents=()))
    channel.send_message(build_message("recovery"))
    firing = {(alert["labels"]["team"], alert["labels"]["incident"]) for alert in server.get_alerts()}
    assert firing == {("trade", "i2"), ("ads", "i1"), ("trade", "test")}


def test_delivery_to_one_peer_succeeds_and_refresh_updates_a_restarted_peer(server):
    port = find_free_port()
    channel = build_channel(type="alertmanager", url=[f"http://127.0.0.1:{port}", server.url])
    channel.send_message(build_message())
    assert len(server.get_alerts()) == 1
    with start_alertmanager(port=port) as restarted_peer:
        channel.refresh_alerts([build_message()])
        assert wait_until(restarted_peer.get_alerts)[0]["fingerprint"] == server.get_alerts()[0]["fingerprint"]


def test_a_resolved_alert_is_reopened_by_a_new_page_but_not_by_a_stale_refresh(server):
    channel = build_channel(type="alertmanager", url=server.url)
    channel.send_message(build_message())
    channel.send_message(build_message("recovery"))
    channel.refresh_alerts([build_message()])
    assert server.get_alerts() == []
    channel.send_message(build_message())
    channel.refresh_alerts([build_message()])
    assert len(server.get_alerts()) == 1


def test_a_resolution_is_repeated_for_five_minutes(webhook, monkeypatch):
    channel = build_channel(type="alertmanager", url=webhook.url)
    channel.send_message(build_message("recovery"))
    for elapsed_seconds in 240, 360:
        shift_clock(monkeypatch, elapsed_seconds)
        channel.refresh_alerts([])
    first, repeat = webhook.messages
    assert first == repeat


def test_a_resolution_is_repeated_until_an_unreachable_peer_has_it(server, webhook, monkeypatch):
    channel = build_channel(type="alertmanager", url=[server.url, webhook.url])
    webhook.status = 503
    channel.send_message(build_message("recovery"))
    for elapsed_seconds, webhook.status in (60, 503), (HOUR, 503), (2 * HOUR, 200), (3 * HOUR, 200):
        shift_clock(monkeypatch, elapsed_seconds)
        channel.refresh_alerts([])
    assert webhook.messages == [webhook.requests[0].json]


@pytest.mark.parametrize("outage_seconds", [7 * HOUR, 14 * DAY])
def test_an_alert_still_fires_after_an_outage_of_healthmon(server, monkeypatch, outage_seconds):
    shift_clock(monkeypatch, -outage_seconds)
    build_channel(type="alertmanager", url=server.url).send_message(build_message())
    assert len(server.get_alerts()) == 1
    assert [notification["status"] for notification in server.receiver.wait_for_messages(1)] == ["firing"]


def test_an_alert_without_an_incident_expires(server, monkeypatch):
    channel = build_channel(type="alertmanager", url=server.url)
    shift_clock(monkeypatch, -HOUR)
    channel.send_message(build_message(incidents=()))
    channel.send_test_message(build_message())
    assert server.get_alerts() == []


@pytest.mark.parametrize("new_labels, clock_offset", [({"severity": "warning"}, 0), ({}, HOUR)])
def test_a_recovery_resolves_the_alert_despite_changed_labels_or_clock_skew(
    server, monkeypatch, new_labels, clock_offset
):
    channel = build_channel(type="alertmanager", url=server.url)
    channel.send_message(build_message(incidents=(build_incident("i1"), build_incident("i2"))))
    channel.send_message(build_message(team="ads"))
    server.receiver.wait_for_messages(3)
    shift_clock(monkeypatch, clock_offset)
    build_channel(type="alertmanager", url=server.url, labels=new_labels).send_message(build_message("recovery"))
    firing = {(alert["labels"]["team"], alert["labels"]["incident"]) for alert in server.get_alerts()}
    assert firing == {("trade", "i2"), ("ads", "i1")}
    assert server.receiver.wait_for_messages(4)[3]["status"] == "resolved"


def test_the_message_of_check_send_outlasts_group_wait(tmp_path):
    with start_alertmanager(group_wait="2s") as server:
        source = f"{{name: jobs, kind: cron, spool: '{tmp_path}', crontabs: '{tmp_path}/crontab'}}"
        channel = f"{{type: alertmanager, url: '{server.url}'}}"
        (tmp_path / "healthmon.yaml").write_text(f"sources: [{source}]\nchannels: {{oncall: {channel}}}")
        (tmp_path / "crontab").touch()
        result = run_healthmon("check", "--send", cwd=tmp_path)
        assert "channel oncall" in result.stdout, result.stderr
        [notification] = server.receiver.wait_for_messages(1)
    assert notification["status"] == "firing"
    assert notification["commonAnnotations"]["summary"] == "Test message from healthmon"


def test_each_refresh_is_bounded_and_a_few_restore_all_of_3000_alerts(webhook):
    storm = build_storm(3000)
    # Alertmanager would notify at once of each alert that is older than `group_wait`.
    open_pages = [replace(storm, incidents=(replace(incident, opened=time.time()),)) for incident in storm.incidents]
    with start_alertmanager(group_wait="1h") as restarted_peer:
        channel = build_channel(type="alertmanager", url=[restarted_peer.url, webhook.url], timeout="60s")
        for _ in range(4):
            channel.refresh_alerts(open_pages)
        assert len(restarted_peer.get_alerts()) == 3000
    assert len(webhook.requests) == 4 and all(len(request.body) <= 1_000_000 for request in webhook.requests)


def test_a_storm_is_split_into_requests_and_resumes_after_a_failure(webhook):
    webhook.respond = lambda request: WebhookResponse(
        413 if len(request.body) > 2**20 else 503 if len(webhook.requests) == 3 else 200
    )
    channel, storm = build_channel(type="alertmanager", url=webhook.url), build_storm()
    channel.send_message(storm, capture_delivery_error(channel, storm).delivered)
    alerts = [alert for batch in webhook.messages for alert in batch]
    assert [alert["labels"]["incident"] for alert in alerts] == [incident.id for incident in storm.incidents]
    assert count_reported_lines(alerts[-1]["annotations"]["description"]) == 20_000


def test_an_invalid_run_url_or_a_long_name_does_not_fail_the_batch(server):
    urls = [
        "http://ds/%zz",
        "http://bad host/",
        "http://ds:port/",
        "ds/run",
        "http://ds/\n",
        "http://ds/ui#/订单?a=%20",
    ]
    incidents = tuple(replace(build_incident(f"i{index}", "订" * 400_000), url=url) for index, url in enumerate(urls))
    build_channel(type="alertmanager", url=server.url).send_message(build_message(incidents=incidents))
    alerts = sorted(server.get_alerts(), key=lambda alert: alert["labels"]["incident"])
    assert [alert.get("generatorURL") for alert in alerts] == [None] * 5 + urls[-1:]
    assert len(str(alerts[0])) < 10_000


def test_delivery_fails_when_no_peer_accepts_the_alerts(webhook):
    webhook.status = 401
    error = capture_delivery_error(
        build_channel(type="alertmanager", url=[webhook.url, f"http://127.0.0.1:{find_free_port()}"]),
        build_message(),
    )
    assert "peer 1: the server returned HTTP 401" in str(error) and "peer 2: cannot connect" in str(error)
    assert error.kind == "transient"
