"""Tests of recoveries, and of notifications while an incident stays open."""

import pytest

from healthmon.model.runs import Origin
from healthmon.utils.units import HOUR
from tests.support.alert_harness import DAILY, AlertHarness, parse_test_time

CHANNELS = {name: {"type": "webhook", "url": f"http://127.0.0.1:9/{name}"} for name in ("chat", "boss")}
ESCALATION_CONFIG = {
    "channels": CHANNELS,
    "teams": [{"name": "ops", "page": "chat", "escalate": {"after": "15m", "to": "boss"}}],
}


def create_harness_with_failed_run(**config):
    harness = AlertHarness(**config)
    harness.add_workflow("job", DAILY, core=True)
    return harness, harness.add_run("job", parse_test_time("0:00"), state="failed")


def test_a_successful_rerun_sends_one_recovery():
    harness, failed_run = create_harness_with_failed_run()
    harness.add_rerun(failed_run, parse_test_time("0:30"))
    assert harness.run_until(parse_test_time("5:00")).summarize_messages() == [
        ("00:11", "page", "job"),
        ("00:40", "recovery", "job"),
    ]
    assert len({message.incidents[0].id for message in harness.list_messages()}) == 1


def test_a_backfill_or_a_run_for_an_earlier_date_sends_no_recovery():
    harness, _ = create_harness_with_failed_run()
    harness.add_run("job", parse_test_time("0:20"), origin=Origin.BACKFILL, fire_time=parse_test_time("0:00"))
    harness.add_run("job", parse_test_time("0:30"), fire_time=parse_test_time("0:00", -1))
    harness.add_run("job", parse_test_time("2:00"), origin=Origin.MANUAL)
    assert harness.run_until(parse_test_time("3:00")).summarize_messages() == [
        ("00:11", "page", "job"),
        ("02:11", "recovery", "job"),
    ]


def test_a_run_that_fails_after_a_later_one_succeeded_still_pages():
    harness = AlertHarness()
    harness.add_workflow("job", core=True)
    harness.add_run("job", parse_test_time("0:00"), 60, "failed")
    harness.add_run("job", parse_test_time("0:30"))
    assert harness.run_until(parse_test_time("2:00")).summarize_messages() == [("01:01", "page", "job")]


def test_a_second_failure_within_an_hour_delays_the_recovery_by_an_hour():
    harness = AlertHarness()
    harness.add_workflow("job", core=True)
    for number, state in enumerate(["failed", "succeeded"] * 3):
        harness.add_run("job", parse_test_time("0:00") + number * 600, 1, state)
    expected = [("00:02", "page"), ("00:12", "recovery"), ("00:22", "page"), ("01:52", "recovery")]
    assert [event[:2] for event in harness.run_until(parse_test_time("4:00")).summarize_messages()] == expected


def test_a_resolved_root_cause_sends_an_update_with_the_core_workflows_to_rerun():
    harness, failed_run = create_harness_with_failed_run()
    blocked_runs = {}
    for name in "report", "extra":
        harness.add_workflow(name, DAILY, core=name == "report", upstreams=["job"])
        blocked_runs[name] = harness.add_run(
            name, parse_test_time("0:00"), waits=(["job"], failed_run.ended, "blocked")
        )
    harness.add_rerun(failed_run, parse_test_time("0:30"))
    harness.add_rerun(blocked_runs["report"], parse_test_time("1:00"))
    assert [event[:2] for event in harness.run_until(parse_test_time("2:00")).summarize_messages()] == [
        ("00:11", "page"),
        ("00:40", "update"),
        ("01:10", "recovery"),
    ]
    assert "Needs a rerun: report\n" in harness.list_messages("update")[0].text


def test_an_unacknowledged_incident_escalates_and_repeats_every_four_hours():
    harness, failed_run = create_harness_with_failed_run(**ESCALATION_CONFIG)
    harness.add_rerun(failed_run, parse_test_time("9:00"))
    harness.run_until(parse_test_time("10:00"))
    assert [event[:2] for event in harness.summarize_messages()] == [
        ("00:11", "page"),
        *((time_of_day, "update") for time_of_day in ("00:26", "04:26", "08:26")),
        ("09:10", "recovery"),
    ]
    routes = [channels for message, channels in harness.outgoing if message.type != "digest"]
    assert routes == [("chat",), *[("chat", "boss")] * 4]


def test_an_acknowledgement_expires_when_a_later_days_run_fails():
    harness, failed_run = create_harness_with_failed_run(poll="5m", **ESCALATION_CONFIG)
    harness.add_rerun(failed_run, parse_test_time("3:00"), state="failed")
    harness.add_run("job", parse_test_time("0:00", 1), state="failed")
    harness.run_until(parse_test_time("0:20")).acknowledge_incidents()
    assert len(harness.run_until(parse_test_time("0:05", 1)).list_messages()) == 1
    assert [event[:2] for event in harness.run_until(parse_test_time("1:00", 1)).summarize_messages()[1:]] == [
        ("00:15", "update"),
        ("00:30", "update"),
    ]


def test_a_silenced_incident_pages_when_the_silence_ends():
    harness, _ = create_harness_with_failed_run()
    harness.run_until(parse_test_time("0:00")).add_silence(2 * HOUR, project="shop")
    assert harness.run_until(parse_test_time("3:00")).summarize_messages() == [("02:00", "page", "job")]


def test_removing_a_silence_early_pages_immediately():
    harness, _ = create_harness_with_failed_run()
    harness.run_until(parse_test_time("0:00")).add_silence(2 * HOUR, workflow="j*")
    harness.run_until(parse_test_time("0:30")).silences = []
    assert harness.run_until(parse_test_time("3:00")).summarize_messages() == [("00:31", "page", "job")]


def test_an_incident_resolved_during_a_silence_is_only_in_the_digest():
    harness, failed_run = create_harness_with_failed_run()
    harness.run_until(parse_test_time("0:00")).add_silence(2 * HOUR, workflow="job")
    harness.add_rerun(failed_run, parse_test_time("1:00"))
    assert not harness.run_until(parse_test_time("9:00")).list_messages()
    (digest,) = harness.list_messages("digest")
    assert "job" in digest.text
    assert "silenced" in digest.csv


@pytest.mark.parametrize(("day", "paged_at"), [("Tuesday", "01:30"), ("wed", "00:11")])
def test_a_maintenance_window_belongs_to_the_day_on_which_it_begins(day, paged_at):
    harness, _ = create_harness_with_failed_run(maintenance=[{"days": day, "from": "23:00", "to": "01:30"}])
    assert harness.run_until(parse_test_time("3:00")).summarize_messages() == [(paged_at, "page", "job")]


def test_the_first_start_sends_one_page_for_all_unresolved_failures():
    harness = AlertHarness()
    for name in "a", "b", "repaired":
        harness.add_workflow(name, core=True)
        harness.add_run(name, parse_test_time("1:00", -2), state="failed")
    harness.add_run("repaired", parse_test_time("1:00", -1))
    assert harness.run_until(parse_test_time("1:00")).summarize_messages() == [("23:50", "page", "a", "b")]


def test_a_restart_repeats_no_page_and_pages_new_unresolved_failures():
    harness, _ = create_harness_with_failed_run()
    for name in "broken", "repaired":
        harness.add_workflow(name, core=True)
        harness.add_run(name, parse_test_time("1:00"), state="failed")
    harness.add_run("repaired", parse_test_time("1:30"))
    harness.run_until(parse_test_time("0:30")).skip_to(parse_test_time("2:00"))
    assert harness.run_until(parse_test_time("3:00")).summarize_messages() == [
        ("00:11", "page", "job"),
        ("02:00", "page", "broken"),
    ]
    assert "repaired" in harness.run_until(parse_test_time("9:00")).list_messages("digest")[0].text
