"""Tests of the daily digest."""

import csv
import io
from datetime import UTC, datetime

import pytest

from healthmon.utils.units import DAY, HOUR
from tests.support.alert_harness import DAILY, AlertHarness, parse_test_time


def test_a_day_without_incidents_has_a_digest_that_reports_an_unmatched_rule():
    harness = AlertHarness(poll="10m")
    harness.add_workflow("job")
    first, second = harness.run_until(parse_test_time("10:00", 1)).list_messages("digest")
    assert (first.at, second.at) == (parse_test_time("9:00"), parse_test_time("9:00", 1))
    for expected_text in "no incidents", "main has no core workflow", "{tag: core} matches no workflow":
        assert expected_text in second.text


def test_an_incident_is_listed_as_new_once_then_ongoing_with_its_count_then_recovered():
    harness = AlertHarness(poll="10m")
    harness.add_workflow("job", DAILY)
    for day, state in enumerate(["failed", "failed", "failed", "succeeded", "succeeded"]):
        harness.add_run("job", parse_test_time("0:00", day), state=state)
    digests = harness.run_until(parse_test_time("10:00", 4)).list_messages("digest")
    assert not harness.list_messages()
    assert [len(digest.incidents) for digest in digests] == [1, 0, 0, 0, 0]
    assert "Ongoing (1)\n- job failed at task load (shop · 3 times in 2d 8h)" in digests[2].text
    assert "Recovered (1)\njob" in digests[3].text
    assert "no incidents" in digests[4].title


def test_a_digest_missed_during_downtime_is_sent_once_and_covers_the_downtime():
    harness = AlertHarness(poll="10m")
    harness.add_workflow("job")
    harness.add_run("job", parse_test_time("12:00"), state="failed")
    harness.run_until(parse_test_time("8:00")).skip_to(parse_test_time("11:00", 2))
    (digest,) = harness.run_until(parse_test_time("23:00", 2)).list_messages("digest")
    assert (digest.at, digest.incidents[0].workflow) == (parse_test_time("11:00", 2), "job")


@pytest.mark.parametrize(("day", "time_of_day"), [((3, 8), "02:30"), ((11, 1), "01:30")])
def test_there_is_one_digest_a_day_across_a_dst_transition(day, time_of_day):
    start = datetime(2026, *day, tzinfo=UTC).timestamp() - DAY
    harness = AlertHarness(start, poll="10m", digest={"at": time_of_day, "timezone": "America/New_York"})
    assert len(harness.run_until(start + 3 * DAY).list_messages("digest")) == 3


def test_each_team_receives_a_separate_digest_in_its_time_zone():
    teams = [{"name": "east", "match": {"project": "east"}, "timezone": "Asia/Shanghai"}, {"name": "rest"}]
    harness = AlertHarness(poll="10m", teams=teams)
    harness.add_workflow("up", project="west")
    harness.add_workflow("down", project="east", upstreams=["up"])
    harness.add_run(
        "down",
        parse_test_time("0:00"),
        waits=(["up"], harness.add_run("up", parse_test_time("0:00"), state="failed").ended, "blocked"),
    )
    east, rest = harness.run_until(parse_test_time("10:00")).list_messages("digest")
    assert (east.team, east.at, east.incidents) == ("east", parse_test_time("1:00"), ())
    assert "Held up by other teams' incidents (1)" in east.text
    assert (rest.team, rest.incidents[0].workflow) == ("rest", "up")


def test_the_digest_compares_indicators_with_last_week_and_reports_runtime_drift():
    harness = AlertHarness(parse_test_time("8:00", -8), poll="30m", core=[{"workflow": "growing", "done_by": "03:00"}])
    for name in "growing", "flaky":
        harness.add_workflow(name, DAILY)
    for days_ago in range(28):
        harness.add_run("growing", parse_test_time("0:00", -days_ago), 60 if days_ago > 6 else 140)
        harness.add_run("flaky", parse_test_time("0:00", -days_ago), state="failed" if days_ago == 10 else "succeeded")
    text = harness.run_until(parse_test_time("9:00")).list_messages("digest")[-1].text
    assert "Failure rate: 0.0% (was 7.1%)" in text
    assert "growing now takes 133% longer" in text


def test_a_decreasing_deadline_margin_is_reported_as_a_risk():
    harness = AlertHarness(poll="30m", core=[{"workflow": "job", "done_by": "04:00"}])
    harness.add_workflow("job", DAILY)
    for day, delay_hours in enumerate([0, 0, 0, 0, 2.5, 2.5, 2.5]):
        harness.add_run("job", parse_test_time("0:00", day), 30, start_delay=delay_hours * HOUR)
    assert "job finished 59m 59s before its deadline; it used to have 3h 29m" in (
        harness.run_until(parse_test_time("9:00", 6)).list_messages("digest")[-1].text
    )


def test_a_large_digest_has_bounded_html_size_and_escaped_names():
    harness = AlertHarness(parse_test_time("8:00"), poll="1h", language="zh")
    for number in range(3000):
        harness.add_workflow(
            f"w{number}", title=f"=<script>{'订单&' * 100}{number}", run_url="https://ds/{run}" + "x" * 900
        )
        harness.add_run(f"w{number}", parse_test_time("8:10"), state="failed")
    (digest,) = harness.run_until(parse_test_time("9:00")).list_messages("digest")
    assert len(digest.html.encode()) < 90_000
    assert "<script>" not in digest.html
    rows = list(csv.DictReader(io.StringIO(digest.csv)))
    assert len(rows) == 3000
    assert all(row["workflow"].startswith("'=") for row in rows)
