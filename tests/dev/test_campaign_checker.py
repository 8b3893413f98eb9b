"""Tests that the fault campaign's checker accepts correct deliveries, and reports each kind of violation."""

from collections import Counter

import pytest

from dev.fault_injection.checker import find_violations
from dev.fault_injection.checker.leaks import OUTPUT_NAMES
from dev.fault_injection.checker.records import (
    CampaignEvidence,
    ChannelOutage,
    Delivery,
    Paging,
    PlantedIncident,
    Symptom,
)

MINUTE, HOUR = 60, 3600
CHANNELS = frozenset({"chat", "duty", "mail"})
SECRET = "0123456789abcdefFEDCBA9876543210"
PAGE = Delivery("chat", 1 * MINUTE, "orders failed at task load", "Since: 00:00", "page")
RECOVERY = Delivery("chat", 61 * MINUTE, "Recovered: orders", "Was: orders failed at task load", "recovery")
TRIGGER = Delivery("duty", 1 * MINUTE, "orders failed at task load", alert_key="key1")
RESOLVE = Delivery("duty", 61 * MINUTE, "", alert_key="key1", is_resolve=True)
DIGEST = Delivery("mail", 2 * HOUR, "healthmon digest for trade, 2026-03-08: 1 new", "- logs failed", "digest")


def build_evidence(*deliveries, **fields):
    """Return evidence of five hours with heartbeats, in whose first hour the core workflow `orders` has failed."""
    defaults = {
        "incidents": [build_incident()],
        "heartbeat_times": list(range(0, 5 * HOUR, MINUTE)),
        "secrets": {SECRET: "the password"},
        "outputs": {name: bytearray(b"source=etl") for name in OUTPUT_NAMES},
    }
    deliveries = sorted(deliveries, key=lambda delivery: delivery.time)
    return CampaignEvidence(CHANNELS, 5 * HOUR, deliveries=deliveries, **defaults | fields)


def build_incident(subject="orders", symptom=Symptom.FAILED, start_time=0, resolve_time=HOUR, **fields):
    return PlantedIncident("etl", subject, symptom, start_time, resolve_time, **fields)


def list_violation_kinds(*deliveries, **fields):
    return sorted(violation.partition(":")[0] for violation in find_violations(build_evidence(*deliveries, **fields)))


def test_a_page_and_its_recovery_on_each_channel_are_accepted():
    assert list_violation_kinds(PAGE, TRIGGER, RECOVERY, RESOLVE, DIGEST, digest_times={"trade": [2 * HOUR]}) == []


def test_a_page_that_no_receiver_got_is_lost_even_if_a_digest_names_it():
    assert list_violation_kinds(DIGEST._replace(text="- orders failed")) == ["heartbeat continued", "lost page"]
    assert list_violation_kinds(heartbeat_times=[]) == ["lost page"]


def test_while_every_channel_is_dead_the_heartbeat_must_stop():
    outages = [ChannelOutage(CHANNELS, 0, 2 * HOUR)]
    assert list_violation_kinds(channel_outages=outages) == ["heartbeat continued"]
    assert list_violation_kinds(channel_outages=outages, heartbeat_times=[0, 5 * MINUTE, 2 * HOUR]) == []


def test_one_dead_channel_does_not_excuse_a_lost_page():
    outages = [ChannelOutage(frozenset({"chat"}), 0, 2 * HOUR)]
    assert list_violation_kinds(channel_outages=outages, heartbeat_times=[]) == ["lost page"]


@pytest.mark.parametrize(("page_minute", "expected_kinds"), [(25, []), (50, ["late page"])])
def test_an_open_incident_must_page_soon_after_a_channel_works_again(page_minute, expected_kinds):
    outages, page = [ChannelOutage(CHANNELS, 0, 20 * MINUTE)], PAGE._replace(time=page_minute * MINUTE)
    assert list_violation_kinds(page, RECOVERY, channel_outages=outages, heartbeat_times=[]) == expected_kinds


def test_heartbeats_during_an_outage_of_the_source_do_not_count_against_its_incidents():
    late_page, outage = PAGE._replace(time=45 * MINUTE), build_incident("etl", Symptom.SOURCE_DOWN, 0, 40 * MINUTE)
    outage.paging = Paging.OPTIONAL
    assert list_violation_kinds(late_page, RECOVERY) == ["heartbeat continued"]
    assert list_violation_kinds(late_page, RECOVERY, incidents=[build_incident(), outage]) == []


def test_a_page_must_reach_each_required_channel():
    incidents = [build_incident(required_channels=("chat", "duty"))]
    assert list_violation_kinds(PAGE, RECOVERY, incidents=incidents) == ["blocked page"]


@pytest.mark.parametrize(
    "deliveries",
    [
        [PAGE],
        [PAGE, RECOVERY._replace(channel="mail")],
        [PAGE, RECOVERY, PAGE._replace(channel="mail", time=70 * MINUTE)],
        [PAGE, RECOVERY, PAGE._replace(title="Update: orders failed", time=70 * MINUTE, message_id="update")],
        [TRIGGER, RESOLVE._replace(alert_key="key2")],
    ],
    ids=["none", "on another channel", "before a diverted page", "before an update", "under another key"],
)
def test_a_recovery_must_follow_the_page_on_the_same_channel(deliveries):
    assert list_violation_kinds(*deliveries) == ["lost recovery"]


def test_the_recovery_of_a_later_incident_does_not_count_for_an_earlier_one():
    incidents = [build_incident(), build_incident(start_time=3 * HOUR, resolve_time=4 * HOUR)]
    later_messages = PAGE._replace(time=3 * HOUR, message_id="page2"), RECOVERY._replace(time=4 * HOUR)
    assert list_violation_kinds(PAGE, *later_messages, incidents=incidents) == ["lost recovery"]


def test_an_outage_that_paged_needs_its_recovery():
    incidents = [build_incident("etl", Symptom.SOURCE_DOWN, paging=Paging.OPTIONAL)]
    page = PAGE._replace(title="etl cannot be read: timeout")
    assert list_violation_kinds(page, incidents=incidents) == ["lost recovery"]
    assert list_violation_kinds(page, RECOVERY._replace(title="Recovered: etl", text=""), incidents=incidents) == []


def test_a_recovery_before_the_workflow_has_succeeded_is_false():
    assert list_violation_kinds(PAGE, RECOVERY._replace(time=59 * MINUTE)) == ["false recovery"]
    assert list_violation_kinds(TRIGGER, RESOLVE._replace(time=59 * MINUTE)) == ["false recovery"]


@pytest.mark.parametrize(
    ("title", "text", "minute"),
    [
        ("users failed", "", 5),
        ("logs failed", "", 5),
        ("orders did not start at 00:00", "", 5),
        ("orders failed", "", -5),
        ("orders failed", "", 240),
        ("Update on 4 incidents: orders and 3 more", "- orders failed\n- users is stuck in run 7", 5),
        ("etl cannot be read: timeout", "", 5),
        ("Recovered: users", "", 5),
        ("Not delivered to duty: Recovered: orders", "", 5),
        ("Test message", "", 5),
    ],
)
def test_a_message_that_no_planted_core_incident_explains_is_invented(title, text, minute):
    incidents = [build_incident(), build_incident("logs", paging=Paging.FORBIDDEN)]
    message = Delivery("chat", minute * MINUTE, title, text, "other")
    assert list_violation_kinds(PAGE, RECOVERY, message, incidents=incidents) == ["invented message"]


def test_a_notice_about_a_channel_that_was_rejecting_messages_is_accepted():
    notice = Delivery("chat", 5 * MINUTE, "Not delivered to duty: Recovered: users", "Recovered: users", "notice")
    outages = [ChannelOutage(frozenset({"duty"}), 0, 10 * MINUTE)]
    assert list_violation_kinds(PAGE, RECOVERY, notice, channel_outages=outages) == []


def test_an_alert_about_a_channel_that_was_rejecting_messages_must_be_resolved():
    report, outages = TRIGGER._replace(title="Not delivered to mail: x"), [ChannelOutage(frozenset({"mail"}), 0, HOUR)]
    assert list_violation_kinds(PAGE, RECOVERY, report, channel_outages=outages) == ["lost recovery"]
    assert list_violation_kinds(PAGE, RECOVERY, report, RESOLVE, channel_outages=outages) == []


def test_a_second_page_is_a_duplicate_unless_the_routing_changed():
    second_page = PAGE._replace(time=10 * MINUTE, message_id="page2")
    assert list_violation_kinds(PAGE, second_page, RECOVERY) == ["duplicate page"]
    assert list_violation_kinds(PAGE, second_page, RECOVERY, routing_change_times=[9 * MINUTE]) == []


def test_two_teams_may_each_get_a_page_on_one_channel():
    forwarded_page = PAGE._replace(
        text="This message for the team risk could not be delivered to mail.", message_id="2"
    )
    assert list_violation_kinds(PAGE._replace(team="trade"), forwarded_page, RECOVERY) == []
    assert list_violation_kinds(PAGE._replace(team="risk"), forwarded_page, RECOVERY) == ["duplicate page"]


def test_a_second_recovery_is_a_duplicate_unless_the_routing_changed():
    deliveries = PAGE, RECOVERY, RECOVERY._replace(message_id="recovery2")
    assert list_violation_kinds(*deliveries) == ["duplicate recovery"]
    assert list_violation_kinds(*deliveries, routing_change_times=[9 * MINUTE]) == []


def test_a_message_may_arrive_twice_only_across_a_crash():
    assert list_violation_kinds(PAGE, PAGE, RECOVERY) == ["repeated message"]
    assert list_violation_kinds(PAGE, PAGE, RECOVERY, crash_delivery_counts=[Counter(chat=2)]) == ["repeated message"]
    assert list_violation_kinds(PAGE, PAGE, RECOVERY, crash_delivery_counts=[Counter(chat=1)]) == []


def test_a_backlog_summary_counts_as_its_messages_in_their_order():
    lines = [
        "2026-03-08 01:01  Recovered: orders",
        f"2026-03-08 00:30  {DIGEST.title}",
        "2026-03-08 00:01  orders failed",
    ]
    text = "\n".join([*lines, "", lines[0], RECOVERY.text, "", lines[1], DIGEST.text])
    summary = Delivery("mail", 62 * MINUTE, "3 messages that could not be delivered since 00:01", text, "summary")
    assert list_violation_kinds(summary, heartbeat_times=[], digest_times={"trade": [30 * MINUTE]}) == []


@pytest.mark.parametrize(("recovery_count", "expected_kinds"), [(900, []), (500, ["incomplete storm"])])
def test_the_messages_of_a_storm_must_count_every_workflow(recovery_count, expected_kinds):
    page = PAGE._replace(title="900 incidents: orders#1, orders#2 and 898 more", text="- orders#1 failed")
    recovery = RECOVERY._replace(title=f"{recovery_count} incidents are over: orders#1 and 499 more", text="")
    assert list_violation_kinds(page, recovery, incidents=[build_incident(workflow_count=900)]) == expected_kinds


@pytest.mark.parametrize(("request_count", "expected_kinds"), [(3, []), (2, ["incomplete storm"])])
def test_the_requests_of_a_split_webhook_message_must_list_every_workflow(request_count, expected_kinds):
    page = PAGE._replace(title="900 incidents: orders#1 and 899 more", text="", incident_count=300)
    pages = [page._replace(message_id=f"page{number}") for number in range(request_count)]
    recovery = RECOVERY._replace(title="900 incidents are over: orders#1 and 899 more", text="")
    assert list_violation_kinds(*pages, recovery, incidents=[build_incident(workflow_count=900)]) == expected_kinds


def test_a_request_over_a_size_limit_is_reported():
    assert list_violation_kinds(PAGE, RECOVERY, oversized_messages=[("chat", 20_001)]) == ["oversized message"]


@pytest.mark.parametrize(
    ("digests", "expected_kinds"),
    [
        ([], ["lost digest"]),
        ([DIGEST, DIGEST._replace(message_id="digest2")], ["extra digest"]),
        ([DIGEST._replace(time=4 * HOUR)], ["extra digest", "lost digest"]),
    ],
)
def test_each_team_gets_one_digest_on_time(digests, expected_kinds):
    assert list_violation_kinds(PAGE, RECOVERY, *digests, digest_times={"trade": [2 * HOUR]}) == expected_kinds


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize("leaked_text", [SECRET, SECRET[:20] + "…", "***" + SECRET[10:]])
def test_a_secret_or_half_of_one_in_any_output_is_a_leak(output_name, leaked_text):
    evidence = build_evidence(PAGE, RECOVERY)
    evidence.record_output(output_name, leaked_text.encode())
    assert list(find_violations(evidence)) == [f"leaked secret: the password is in the {output_name}"]


def test_an_output_in_which_a_secret_could_not_be_found_is_reported():
    outputs = {name: bytearray(b"source=etl") for name in OUTPUT_NAMES} | {"store": bytearray(b"\x1f\x8b\x08")}
    assert list_violation_kinds(PAGE, RECOVERY, outputs=outputs) == ["unreadable output"]
