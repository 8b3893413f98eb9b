"""Tests that a recovery goes to every channel that was notified of the incident, whatever the config is by then."""

import sqlite3
from contextlib import closing

import pytest

from dev.testing.receivers import start_alertmanager
from dev.testing.servers import wait_until
from healthmon.incidents.silences import build_silence
from healthmon.model.runs import RunState
from healthmon.store import alerts
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.service.delivery_harness import PAGE, RECOVERY

DATA = {"name": "data", "page": ["oncall"], "digest": ["mail"]}
ESCALATING = DATA | {"escalate": {"after": "30m", "to": ["manager"]}}
UPDATE = ("update", ["pay"])


def acknowledge_incidents(service):
    replica = service.replicas[0]
    incident_ids = [incident.id for incident in replica.alert_leader.alerter.paging_incidents]
    with replica.context.store.begin_write() as connection:
        alerts.enqueue_acknowledgements(connection, incident_ids, "ops", service.now)
    service.run_jobs()


def list_titles(service, endpoint):
    return [payload["title"] for payload in service.list_payloads(endpoint)]


@pytest.fixture
def escalated_service(service):
    """A service with a failure that was escalated to PagerDuty and then acknowledged."""
    service.start_service([ESCALATING], {"manager": service.build_pagerduty_config("manager")})
    service.fail_workflows("pay")
    service.run_jobs(31 * MINUTE)
    acknowledge_incidents(service)
    assert (service.list_notifications("oncall"), service.count_alerts("manager")) == ([PAGE, UPDATE], (1, 0))
    return service


@pytest.fixture
def service_after_expiry(escalated_service):
    """A service in which the next day's failure expired the acknowledgement.

    A rerun succeeds before a second escalation.
    """
    escalated_service.run_jobs(DAY)
    escalated_service.fail_workflows("pay")
    escalated_service.recover_workflows("pay")
    return escalated_service


@pytest.fixture
def pagerduty_service(service):
    """A service that has opened one alert through the PagerDuty channel `oncall`."""
    service.start_service([DATA], {"oncall": service.build_pagerduty_config("oncall")})
    service.fail_workflows("pay")
    assert service.count_alerts("oncall") == (1, 0)
    return service


def test_a_recovery_reaches_the_escalation_channel(escalated_service):
    escalated_service.recover_workflows("pay")
    assert escalated_service.count_alerts("manager") == (0, 1)


def test_a_recovery_reaches_the_page_channel_after_an_acknowledgement_expires(service_after_expiry):
    assert service_after_expiry.list_notifications("oncall") == [PAGE, UPDATE, UPDATE, RECOVERY]


def test_a_recovery_reaches_the_escalation_channel_after_an_acknowledgement_expires(service_after_expiry):
    assert service_after_expiry.count_alerts("manager") == (0, 1)


def test_each_channel_receives_the_recovery_of_its_own_incidents_only(service):
    service.start_service([DATA])
    service.fail_workflows("ship")
    service.statuses["oncall"] = 404
    service.fail_workflows("pay")
    service.recover_workflows("pay", "ship")
    service.statuses.clear()
    service.run_jobs(5 * MINUTE)
    assert service.list_notifications("oncall") == [("page", ["ship"]), ("recovery", ["ship"])]
    assert service.list_notifications("mail")[:2] == [PAGE, RECOVERY]


def test_a_pagerduty_channel_with_voice_is_resolved_and_a_phone_is_not_called_again(service):
    channels = {
        "oncall": service.build_pagerduty_config("oncall", voice=True),
        "phone": service.build_webhook_config("phone", voice=True),
    }
    service.start_service([DATA | {"page": ["oncall", "phone"]}], channels)
    service.fail_workflows("pay")
    service.recover_workflows("pay")
    assert service.count_alerts("oncall") == (0, 1)
    assert (service.list_notifications("phone"), service.list_notifications("mail")) == ([PAGE], [RECOVERY])


def test_a_channel_that_may_have_received_a_page_receives_the_recovery(service):
    service.start_service([DATA | {"page": ["oncall", "gateway", "broken"]}])
    service.statuses |= {"gateway": 504, "broken": 500}
    service.fail_workflows("pay")
    service.recover_workflows("pay")
    service.statuses.clear()
    service.run_jobs(MINUTE)
    assert (service.list_notifications("gateway"), service.list_notifications("broken")) == ([RECOVERY], [])


def test_a_page_that_is_in_flight_when_its_incident_recovers_is_followed_by_the_recovery(harness):
    replica = harness.start_replica()

    def recover_workflow():
        harness.add_run("pay", RunState.SUCCEEDED)
        replica.poll_source("a")

    harness.pager.on_delivery = recover_workflow
    harness.add_run("pay")
    harness.run_jobs()
    assert harness.pager.notifications == [PAGE, RECOVERY]
    with replica.context.store.begin_read() as connection:
        assert connection.exec_driver_sql("select * from open_alerts").all() == []


@pytest.mark.parametrize(
    ("teams", "expected_count"),
    [
        pytest.param([DATA | {"name": "platform"}], 2, id="renamed team"),
        pytest.param([{"name": "platform", "page": ["mail"]}], 1, id="removed team"),
        pytest.param([DATA | {"page": ["mail"]}], 1, id="channel removed from its team"),
    ],
)
def test_an_alert_stays_open_across_a_change_of_teams_and_is_then_resolved(pagerduty_service, teams, expected_count):
    service = pagerduty_service
    service.start_service(teams, {"oncall": service.build_pagerduty_config("oncall")})
    service.run_steps()
    assert service.count_alerts("oncall") == (expected_count, 0)
    service.recover_workflows("pay")
    assert service.count_alerts("oncall") == (0, expected_count)


def test_the_alerts_of_a_renamed_source_are_resolved(pagerduty_service):
    service = pagerduty_service
    service.sources["b"] = service.sources["a"]
    service.start_service([DATA], {"oncall": service.build_pagerduty_config("oncall")}, sources=["b"])
    service.run_steps()
    assert service.count_alerts("oncall") == (1, 1)
    service.add_run("pay", RunState.SUCCEEDED, source="b")
    service.run_steps()
    assert service.count_alerts("oncall") == (0, 2)


def test_a_renamed_channel_is_recognised_by_its_destination(pagerduty_service):
    service = pagerduty_service
    service.start_service([DATA | {"page": ["mail"]}], {"renamed": service.build_pagerduty_config("oncall")})
    service.recover_workflows("pay")
    assert (service.count_alerts("oncall"), service.list_payloads("mail")) == ((0, 1), [])


def test_two_channels_that_swap_names_keep_their_alerts(service):
    channels = {name: service.build_webhook_config(name) for name in ("oncall", "mail")}
    service.start_service([DATA], channels)
    service.fail_workflows("pay")
    service.start_service([DATA], {"oncall": channels["mail"], "mail": channels["oncall"]})
    service.recover_workflows("pay")
    assert (service.list_notifications("oncall"), service.list_notifications("mail")) == ([PAGE, RECOVERY], [])


def test_a_removed_text_channel_is_replaced_by_the_teams_current_one(service):
    service.start_service([DATA])
    service.fail_workflows("pay")
    service.start_service([DATA | {"page": ["chat"]}])
    service.recover_workflows("pay")
    assert service.list_notifications("chat") == [RECOVERY]
    assert service.list_notifications("mail") == service.load_pending_deliveries() == []


def test_an_alert_on_a_removed_channel_is_reported_and_is_resolved_if_the_channel_returns(pagerduty_service):
    service = pagerduty_service
    service.start_service([DATA | {"page": ["chat"]}])
    service.recover_workflows("pay")
    assert sorted(list_titles(service, "chat")) == ["Not delivered to oncall: Recovered: pay", "Recovered: pay"]
    assert any("resolve them by hand: pay (" in payload["text"] for payload in service.list_payloads("chat"))
    service.start_service([DATA], {"oncall": service.build_pagerduty_config("oncall")})
    assert service.count_alerts("oncall") == (0, 1)


def test_an_alert_at_a_channels_previous_destination_is_reported(pagerduty_service):
    service = pagerduty_service
    service.start_service([DATA], {"oncall": service.build_pagerduty_config("other")})
    service.recover_workflows("pay")
    assert list_titles(service, "mail") == ["Not delivered to oncall (previous destination): Recovered: pay"]


def test_a_refused_resolve_event_is_reported_although_another_channel_has_the_recovery(service):
    service.start_service([DATA | {"page": ["oncall", "chat"]}], {"oncall": service.build_pagerduty_config("oncall")})
    service.fail_workflows("pay")
    service.statuses["oncall"] = 403
    service.recover_workflows("pay")
    assert list_titles(service, "chat") == ["pay failed", "Recovered: pay", "Not delivered to oncall: Recovered: pay"]


def test_the_store_has_no_secret_of_a_channel(pagerduty_service):
    with closing(sqlite3.connect(pagerduty_service.replicas[0].context.store.path)) as connection:
        values = [
            value if isinstance(value, bytes) else str(value).encode()
            for (table,) in connection.execute("select name from sqlite_master where type = 'table'").fetchall()
            for row in connection.execute(f"select * from {table}")
            for value in row
        ]
    assert b"oncall" in values
    assert not [value for value in values if b"oncall0000" in value or b"/hook" in value]


def test_a_silence_does_not_lose_the_recovery(pagerduty_service):
    service = pagerduty_service
    with service.replicas[0].context.store.begin_write() as connection:
        alerts.save_silence(connection, build_silence({"workflow": ["pay"]}, HOUR, "", "ops", service.now))
    service.run_jobs()
    service.recover_workflows("pay")
    assert service.count_alerts("oncall") == (0, 1)


def test_a_real_alertmanager_has_no_alert_left_after_a_team_is_renamed(service):
    with start_alertmanager() as alertmanager:
        channels = {"oncall": {"type": "alertmanager", "url": alertmanager.url}}
        service.start_service([DATA], channels)
        service.fail_workflows("pay")
        service.start_service([DATA | {"name": "platform"}], channels)
        service.run_steps(step_seconds=MINUTE)
        assert sorted(alert["labels"]["team"] for alert in alertmanager.get_alerts()) == ["data", "platform"]
        service.recover_workflows("pay")
        service.run_steps(step_seconds=MINUTE)
        wait_until(lambda: not alertmanager.get_alerts(), 5)
