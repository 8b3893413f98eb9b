"""Tests that a page reaches someone or stops the heartbeat, and that a failing message blocks no other."""

import pytest

from dev.testing.receivers import start_mail_server
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.service.delivery_harness import PAGE, RECOVERY

TRADE = {"name": "trade", "match": {"workflow": "pay"}, "page": ["pager"]}
ADS = {"name": "ads", "match": {"workflow": "ship"}, "page": ["ads"]}
DATA = {"name": "data", "page": ["pager"]}
DATA_WITH_MAIL = DATA | {"digest": ["mail"]}


def is_heartbeat_allowed(service):
    """Return whether the heartbeat is sent, after checking that the metric of the alert rule agrees."""
    is_allowed = service.replicas[0].is_heartbeat_allowed()
    assert ("healthmon_undelivered_pages{} 0" in service.read_metrics()) == is_allowed
    return is_allowed


@pytest.mark.parametrize("status", [404, 400])
def test_a_refused_page_goes_to_the_inherited_digest_channel_at_once_and_its_recovery_follows(service, status):
    service.start_service([TRADE, DATA_WITH_MAIL])
    service.statuses["pager"] = status
    service.fail_workflows("pay")
    assert service.list_notifications("mail") == [PAGE]
    assert service.list_payloads("mail")[0]["text"].startswith(
        "This message for the team trade could not be delivered to pager.\n\npay failed"
    )
    assert is_heartbeat_allowed(service)
    service.recover_workflows("pay")
    service.statuses.clear()
    service.run_steps(step_seconds=5 * MINUTE)
    assert service.list_notifications("mail") == [PAGE, RECOVERY]
    assert service.list_notifications("pager") == service.load_pending_deliveries() == []


def test_a_page_is_forwarded_after_a_minute_of_transient_errors_and_still_reaches_its_own_channel(service):
    service.start_service([DATA_WITH_MAIL])
    service.statuses["pager"] = 500
    service.fail_workflows("pay")
    service.run_steps(step_seconds=10)
    assert service.list_notifications("mail") == []
    service.run_steps(step_seconds=10)
    assert service.list_notifications("mail") == [PAGE]
    service.statuses.clear()
    service.run_jobs(MINUTE)
    service.recover_workflows("pay")
    assert service.list_notifications("pager") == service.list_notifications("mail") == [PAGE, RECOVERY]


def test_a_page_is_not_forwarded_if_one_of_its_channels_delivered_it(service):
    service.start_service([{"name": "data", "page": ["pager", "chat"], "digest": ["mail"]}])
    service.statuses["pager"] = 404
    service.fail_workflows("pay")
    service.run_steps(step_seconds=5 * MINUTE)
    assert (service.list_notifications("chat"), service.list_notifications("mail")) == ([PAGE], [])


def test_the_final_fallback_is_the_first_working_channel_of_another_team(service):
    channels = {name: service.build_webhook_config(name) for name in ("unused", "spare")}
    service.start_service([TRADE, ADS, DATA_WITH_MAIL], channels)
    service.statuses |= {"pager": 404, "mail": 500, "ads": 503}
    service.fail_workflows("pay")
    service.statuses = {"pager": 404}
    service.run_steps(step_seconds=MINUTE)
    service.recover_workflows("pay")
    assert service.list_notifications("unused") == [PAGE, RECOVERY]
    assert [service.list_notifications(name) for name in ("mail", "ads", "spare")] == [[], [], []]


def test_a_page_that_is_forwarded_to_pagerduty_is_resolved_there(service):
    service.start_service([TRADE, ADS, DATA], {"ads": service.build_pagerduty_config("ads")})
    service.statuses["pager"] = 404
    service.fail_workflows("pay")
    assert service.count_alerts("ads") == (1, 0)
    service.recover_workflows("pay")
    assert service.count_alerts("ads") == (0, 1)


def test_a_phone_is_called_only_if_no_text_channel_works(service):
    channels = {"phone": service.build_webhook_config("phone", voice=True)}
    service.start_service([DATA_WITH_MAIL], channels)
    service.statuses["pager"] = 404
    service.fail_workflows("pay")
    service.statuses["mail"] = 404
    service.fail_workflows("ship")
    assert service.list_notifications("phone") == [("page", ["ship"])]


@pytest.mark.parametrize("status", [404, 500])
@pytest.mark.parametrize("page_channels", [["pager"], ["pager", "logger"]])
def test_the_heartbeat_stops_while_no_channel_accepts_a_page(service, status, page_channels):
    service.start_service([DATA_WITH_MAIL | {"page": page_channels}], {"logger": {"type": "log"}})
    assert is_heartbeat_allowed(service)
    service.statuses |= {"pager": status, "mail": status}
    service.fail_workflows("pay")
    service.run_steps(step_seconds=20)
    assert not is_heartbeat_allowed(service)
    assert service.replicas[0].get_health_error() == ""  # a restart by a liveness probe would not help
    service.restart_replica()
    assert not is_heartbeat_allowed(service)
    del service.statuses["mail"]
    service.run_steps(2, step_seconds=5 * MINUTE)
    assert service.list_notifications("mail") == [PAGE]
    assert is_heartbeat_allowed(service)


def test_a_page_is_not_delivered_late_after_its_incident_has_closed(service):
    service.start_service([DATA_WITH_MAIL])
    service.statuses["pager"] = 500
    service.fail_workflows("pay")
    service.recover_workflows("pay")
    service.run_steps(step_seconds=MINUTE)
    service.statuses.clear()
    service.run_steps(step_seconds=MINUTE)
    assert service.list_notifications("pager") == service.list_notifications("mail") == [RECOVERY]
    assert "Was: pay failed" in service.list_payloads("mail")[0]["text"]
    assert is_heartbeat_allowed(service)


def test_a_text_channel_learns_of_an_incident_that_ended_before_pagerduty_accepted_it(service):
    service.start_service([DATA_WITH_MAIL], {"pager": service.build_pagerduty_config("pager")})
    service.statuses |= {"pager": 404, "mail": 500}
    service.fail_workflows("pay")
    service.recover_workflows("pay")
    service.statuses.clear()
    service.run_steps(step_seconds=5 * MINUTE)
    assert (service.count_alerts("pager"), service.list_notifications("mail")) == ((0, 0), [RECOVERY])


def test_a_late_page_omits_the_incidents_that_have_recovered(service):
    service.start_service([DATA], public_url="http://localhost")
    service.statuses["pager"] = 500
    service.fail_workflows("pay", "ship")
    service.recover_workflows("ship")
    service.statuses.clear()
    service.run_jobs(MINUTE)
    assert service.list_notifications("pager") == [PAGE, ("recovery", ["ship"])]
    page = service.list_payloads("pager")[0]
    assert page["title"] == "pay failed"
    assert "ship" not in page["text"].partition("/ack/")[0]
    assert "Details and acknowledge: http://localhost/ack/" in page["text"]


def test_a_recovery_is_not_overtaken_by_the_next_page_of_its_workflow(service):
    service.start_service([DATA])
    service.fail_workflows("pay")
    service.run_jobs(2 * HOUR)
    service.statuses["pager"] = 404  # the recovery is retried only after five minutes
    service.recover_workflows("pay")
    service.statuses.clear()
    service.fail_workflows("pay")
    assert service.list_notifications("pager") == [PAGE, RECOVERY, PAGE]


@pytest.mark.parametrize("status", [400, 500])
def test_a_message_that_always_fails_delays_no_other(service, status):
    service.start_service([DATA])
    service.rejected_words["pager"], service.rejection_status = "ship", status
    service.fail_workflows("ship")
    service.run_steps(step_seconds=10 * MINUTE)
    service.add_run("pay")
    service.run_jobs(0)
    assert service.list_notifications("pager") == [PAGE]
    assert not is_heartbeat_allowed(service)


@pytest.mark.parametrize("status", [400, 500])
def test_a_message_that_always_fails_does_not_block_the_backlog_that_it_is_merged_with(service, status):
    service.set_core_workflows(["lottery", "pay", "ship"])
    service.start_service([DATA])
    service.statuses["pager"] = 503
    for name in "lottery", "pay", "ship":
        service.fail_workflows(name)
    service.run_jobs(20 * MINUTE)
    service.statuses.clear()
    service.rejected_words["pager"], service.rejection_status = "lottery", status
    service.run_steps(step_seconds=5 * MINUTE)
    assert sorted(name for _, names in service.list_notifications("pager") for name in names) == ["pay", "ship"]


def test_a_merged_backlog_has_one_message_type(service):
    service.set_core_workflows(["pay", "ship", "tax", "vat"])
    service.start_service([DATA])
    service.fail_workflows("pay", "ship")
    service.statuses["pager"] = 404
    service.recover_workflows("pay")
    service.fail_workflows("tax")
    service.recover_workflows("ship")
    service.fail_workflows("vat")
    service.statuses.clear()
    service.run_jobs(HOUR)
    assert service.list_notifications("pager")[1:] == [("recovery", ["pay", "ship"]), ("page", ["tax", "vat"])]


@pytest.mark.parametrize(("status", "delay"), [(404, 0), (500, HOUR)])
def test_a_digest_that_is_not_accepted_is_reported_once_on_a_working_channel(service, status, delay):
    service.start_service([DATA_WITH_MAIL], public_url="http://localhost")
    service.statuses["mail"] = status
    service.run_jobs(9 * HOUR)
    service.run_jobs(delay)
    [report] = service.list_payloads("pager")
    assert (report["type"], report["incidents"]) == ("digest", [])
    assert report["title"].startswith("Not delivered to mail: healthmon digest for data")
    assert f"HTTP {status}" in report["text"]
    assert "Read the digest: http://localhost/digests/" in report["text"]
    service.restart_replica(downtime=HOUR)
    service.run_steps(step_seconds=HOUR)
    assert len(service.list_payloads("pager")) == 1
    assert is_heartbeat_allowed(service)


def test_a_report_that_only_pagerduty_accepts_is_resolved_when_the_digest_is_delivered(service):
    service.start_service([DATA_WITH_MAIL], {"pager": service.build_pagerduty_config("pager")})
    service.statuses["mail"] = 404
    service.run_jobs(9 * HOUR)
    service.run_steps()
    assert service.count_alerts("pager") == (1, 0)
    service.statuses.clear()
    service.run_steps(step_seconds=5 * MINUTE)
    assert service.list_notifications("mail") == [("digest", [])]
    assert (service.count_alerts("pager"), service.load_pending_deliveries()) == ((0, 1), [])


def test_retention_does_not_make_a_delivered_page_look_undelivered(service):
    service.start_service([DATA | {"page": ["pager", "chat"]}, ADS], retention="30d", alerts={"repeat": "100d"})
    service.statuses["pager"] = 404
    service.fail_workflows("pay")
    service.restart_replica(downtime=31 * DAY)
    service.run_steps()
    assert service.list_notifications("ads") == []


def test_a_webhook_that_refuses_the_second_part_of_a_storm_loses_no_incident(service):
    names = [f"job_{index:03}" for index in range(100)]
    service.set_core_workflows(names)
    service.start_service([DATA], {"pager": service.build_webhook_config("pager", max_bytes=10_000)})
    service.rejected_words["pager"], service.rejection_status = '"workflow": "job_099"', 401
    service.fail_workflows(*names)
    assert len(service.list_notifications("pager")) > 0
    assert not is_heartbeat_allowed(service)
    service.rejected_words.clear()
    service.run_steps(step_seconds=5 * MINUTE)
    assert sorted(name for _, part in service.list_notifications("pager") for name in part) == names


@pytest.mark.parametrize(("reply", "expected_count"), [("450 try later", 2), ("550 no such user", 1)])
def test_a_page_that_reached_one_mail_recipient_is_not_forwarded(service, reply, expected_count):
    with start_mail_server() as server:
        server.rejections["b@example.com"] = reply
        addresses = {"from": "hm@example.com", "to": ["a@example.com", "b@example.com"]}
        email = {"type": "email", "host": server.host, "port": server.port, "tls": "none", **addresses}
        service.start_service([DATA_WITH_MAIL], {"pager": email})
        service.fail_workflows("pay")
        service.run_steps(2, step_seconds=MINUTE)
        server.rejections.clear()
        service.run_jobs(5 * MINUTE)
    assert [envelope.rcpt_tos for envelope in server.envelopes] == [[to] for to in addresses["to"][:expected_count]]
    assert service.list_notifications("mail") == service.load_pending_deliveries() == []
