"""Tests of the detection of slow runs and of deadlines at risk."""

from datetime import UTC, datetime

import pytest

from healthmon.utils.units import DAY, HOUR
from tests.support.alert_harness import DAILY, HOURLY, AlertHarness, parse_test_time


def list_incident_kinds(harness):
    return [(incident.primary_finding.kind, incident.has_paged) for incident in harness.incidents.values()]


@pytest.mark.parametrize(
    ("baseline_minutes", "runtime_minutes", "expected"),
    [
        (2 / 60, 6 / 60, []),
        (60, 80, []),
        (60, 120, [("slow", False)]),
        (60, 200, [("slow", True)]),
        (2, 25, [("slow", False)]),
    ],
)
def test_a_slow_run_pages_only_at_three_times_its_baseline_and_half_an_hour_over(
    baseline_minutes, runtime_minutes, expected
):
    harness = AlertHarness()
    harness.add_workflow("job", DAILY, core=True)
    harness.add_run_history("job", minutes=baseline_minutes)
    harness.add_run("job", parse_test_time("0:00"), runtime_minutes)
    assert list_incident_kinds(harness.run_until(parse_test_time("4:00"))) == expected


@pytest.mark.parametrize(
    ("is_peak", "today"),
    [
        (lambda day: day.weekday() == 2, datetime(2026, 6, 10, tzinfo=UTC)),
        (lambda day: day.day == 1, datetime(2026, 6, 1, tzinfo=UTC)),
        (lambda day: datetime.fromtimestamp(day.timestamp() + DAY, UTC).day == 1, datetime(2026, 5, 31, tzinfo=UTC)),
    ],
)
@pytest.mark.parametrize("days_later", [0, 2])
def test_a_peak_that_recurs_is_not_slow_but_the_same_run_on_another_day_is(is_peak, today, days_later):
    fire_time = today.timestamp() + days_later * DAY
    harness = AlertHarness(fire_time - HOUR, poll="5m", history="100d")
    harness.add_workflow("job", DAILY)
    for days_ago in range(1, 95):
        harness.add_run(
            "job",
            fire_time - days_ago * DAY,
            100 if is_peak(datetime.fromtimestamp(fire_time - days_ago * DAY, UTC)) else 20,
        )
    harness.add_run("job", fire_time, 100)
    assert list_incident_kinds(harness.run_until(fire_time + 3 * HOUR)) == ([("slow", False)] if days_later else [])


def test_a_peak_at_one_hour_of_the_day_is_not_slow():
    harness = AlertHarness()
    harness.add_workflow("job", HOURLY)
    for hour in range(-120, 2):
        harness.add_run("job", parse_test_time("0:00") + hour * HOUR, 40 if hour % 24 == 0 or hour == 1 else 5)
    harness.run_until(parse_test_time("1:50"))
    assert [incident.primary_finding.sequence_time for incident in harness.incidents.values()] == [
        parse_test_time("1:00")
    ]


def test_run_that_never_ends_is_one_incident_although_later_runs_succeed():
    harness = AlertHarness()
    harness.add_workflow("job", HOURLY, core=True)
    harness.add_run_history("job", days=1, interval=HOUR)
    for hour in range(6):
        harness.add_run("job", parse_test_time(f"{hour}:00"), 10 if hour else None)
    assert harness.run_until(parse_test_time("5:30")).summarize_messages() == [
        ("00:41", "page", "job"),
        ("01:11", "recovery", "job"),
    ]
    assert len(harness.incidents) == 1


def build_two_workflow_harness(done_by="04:00"):
    """Return a harness with the baselines of ods (1 hour) and its downstream ads (2 hours), complete at 03:00."""
    harness = AlertHarness(core=[{"workflow": "ads", "done_by": done_by}])
    harness.add_workflow("ods", DAILY)
    harness.add_workflow("ads", DAILY, upstreams=["ods"])
    harness.add_run_history("ods", minutes=60)
    harness.add_run_history("ads", minutes=120, waits=(["ods"], 61))
    return harness


def run_both_workflows(harness, ods_minutes, start_delay=0):
    ods = harness.add_run("ods", parse_test_time("0:00"), ods_minutes, start_delay=start_delay)
    harness.add_run("ads", parse_test_time("0:00"), 120, waits=(["ods"], ods.ended, "succeeded"))
    return harness.run_until(parse_test_time("8:00"))


def test_slow_upstream_with_sufficient_deadline_margin_does_not_page():
    assert not run_both_workflows(build_two_workflow_harness(), 95).list_messages()


def test_slow_upstream_and_its_at_risk_deadline_send_one_page_before_the_breach():
    harness = run_both_workflows(build_two_workflow_harness(), 170)
    page, breach_update, recovery = harness.list_messages()
    assert page.at <= parse_test_time("2:01")
    assert (page.incidents[0].workflow, page.incidents[0].affected) == ("ods", ("ads",))
    assert page.title == "ods is holding up ads, which is likely to miss 04:00"
    assert "ads: needed by 04:00, predicted 04:19" in page.text
    assert (breach_update.type, breach_update.at, recovery.type, recovery.at) == (
        "update",
        parse_test_time("4:00"),
        "recovery",
        parse_test_time("4:51"),
    )


def test_deadline_page_names_an_upstream_that_is_below_its_slow_threshold():
    (page, *_) = run_both_workflows(build_two_workflow_harness("03:10"), 80).list_messages()
    assert (page.incidents[0].kind, page.incidents[0].workflow) == ("deadline", "ods")
    assert page.title == "ods is holding up ads, which is likely to miss 03:10"


@pytest.mark.parametrize(
    ("rerun_time", "expected"),
    [("1:00", [("01:10", "recovery")]), ("5:00", [("03:00", "update"), ("05:10", "recovery")])],
)
def test_failure_and_its_deadline_finding_are_one_incident(rerun_time, expected):
    harness = AlertHarness(core=[{"workflow": "job", "done_by": "03:00"}])
    harness.add_workflow("job", DAILY)
    harness.add_run_history("job")
    harness.add_rerun(harness.add_run("job", parse_test_time("0:00"), state="failed"), parse_test_time(rerun_time))
    assert [event[:2] for event in harness.run_until(parse_test_time("6:00")).summarize_messages()] == [
        ("00:11", "page"),
        *expected,
    ]
    assert len(harness.incidents) == 1


@pytest.mark.parametrize(
    ("cron", "fails_after", "expected_line"),
    [(DAILY, 300, "ads: needed by 2026-06-11 03:00"), (DAILY, 20, None), ("0 0 0 ? * WED", 300, None)],
)
def test_page_omits_a_deadline_that_was_met_or_has_no_fire_time(cron, fails_after, expected_line):
    harness = AlertHarness(
        core=[{"workflow": "ads", "done_by": "03:00"}], depends_on=[{"workflow": "ads", "on": ["ods"]}]
    )
    harness.add_workflow("ods", DAILY)
    harness.add_workflow("ads", cron)
    harness.add_run_history("ads")
    harness.add_run("ads", parse_test_time("0:00"))
    harness.add_run("ods", parse_test_time("0:00"), fails_after, "failed")
    (page,) = harness.run_until(parse_test_time("6:00")).list_messages("page")
    assert [text_line for text_line in page.text.splitlines() if "needed by" in text_line] == (
        [expected_line] if expected_line else []
    )


def test_day_without_fire_time_has_no_deadline():
    harness = AlertHarness(core=[{"workflow": "job", "done_by": "03:00"}])
    harness.add_workflow("job", "0 0 0 ? * MON")
    harness.add_run("job", parse_test_time("0:00", -2))
    assert not harness.run_until(parse_test_time("6:00")).incidents


def test_deadline_of_an_hourly_workflow_applies_to_the_last_run_before_it():
    harness = AlertHarness(core=[{"workflow": "job", "done_by": "02:30"}])
    harness.add_workflow("job", HOURLY)
    harness.add_run_history("job", days=1, interval=HOUR)
    for hour, minutes in enumerate([10, 10, 35, 10]):
        harness.add_run("job", parse_test_time(f"{hour}:00"), minutes)
    assert [event[1] for event in harness.run_until(parse_test_time("3:30")).summarize_messages()] == [
        "page",
        "update",
        "recovery",
    ]


def test_max_age_applies_to_a_workflow_without_schedule():
    harness = AlertHarness(core=[{"workflow": "feed", "max_age": "2h"}])
    harness.add_workflow("feed")
    for time_of_day, day in ("23:00", -1), ("0:30", 0), ("3:30", 0):
        harness.add_run("feed", parse_test_time(time_of_day, day))
    assert harness.run_until(parse_test_time("4:00")).summarize_messages() == [
        ("02:41", "page", "feed"),
        ("03:41", "recovery", "feed"),
    ]
    assert harness.list_messages()[0].incidents[0].kind == "deadline"
