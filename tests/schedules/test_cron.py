"""Tests of five-field cron expressions.

The expected values for Airflow came from its CronTriggerTimetable, and are the same in 2.10.5 and 3.4.1 unless marked.

New York's clocks went from 02:00 to 03:00 on 9 March 2025, and from 02:00 back to 01:00 on 2 November.
"""

from datetime import datetime

import pytest

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import build_timetable

BEFORE_DST_START, BEFORE_DST_END, YEAR_START = (
    "2025-03-08T23:00-05:00",
    "2025-11-01T23:00-04:00",
    "2025-01-01T00:00-05:00",
)


def assert_fire_times(dialect, expression, after, fire_times):
    timetable = build_timetable(Schedule(dialect, expression, "America/New_York"))
    expected = [datetime.fromisoformat(f"2025-{fire_time}").timestamp() for fire_time in fire_times.split()]
    assert timetable.list_times(datetime.fromisoformat(after).timestamp(), expected[-1]) == expected


@pytest.mark.parametrize(
    ("expression", "after", "fire_times"),
    [
        ("30 2 * * *", BEFORE_DST_START, "03-09T03:30-04 03-10T02:30-04"),
        ("0,30 2 * * *", BEFORE_DST_START, "03-09T03:00-04 03-10T02:00-04"),
        ("15,45 2-3 * * *", BEFORE_DST_START, "03-09T03:15-04 03-09T03:45-04 03-10T02:15-04"),
        ("30 * * * *", BEFORE_DST_START, "03-08T23:30-05 03-09T00:30-05 03-09T01:30-05 03-09T03:30-04"),
        ("30 1 * * *", BEFORE_DST_END, "11-02T01:30-05 11-03T01:30-05"),
        ("30 * * * *", BEFORE_DST_END, "11-01T23:30-04 11-02T00:30-04 11-02T01:30-04 11-02T01:30-05"),
        ("0 0-23 * * *", BEFORE_DST_END, "11-02T00:00-04 11-02T01:00-04 11-02T01:00-05 11-02T02:00-05"),
        ("0 * * * 1", BEFORE_DST_START, "03-10T00:00-04 03-10T01:00-04"),  # 3.4.1 only
        ("0 0 */2 * 1", YEAR_START, "01-03T00:00-05 01-05T00:00-05 01-06T00:00-05 01-07T00:00-05"),
        ("0 0 L * *", YEAR_START, "01-31T00:00-05 02-28T00:00-05"),
        ("0 0 * * L5", YEAR_START, "01-31T00:00-05 02-28T00:00-05"),
        ("0 0 * * 1#2", YEAR_START, "01-13T00:00-05 02-10T00:00-05"),
        ("0 0 15W * *", YEAR_START, "01-15T00:00-05 02-14T00:00-05 03-14T00:00-04"),
        ("0 22-1 * * *", YEAR_START, "01-01T01:00-05 01-01T22:00-05 01-01T23:00-05 01-02T00:00-05"),
        ("5/20 3 ? * 7", YEAR_START, "01-05T03:05-05 01-05T03:25-05 01-05T03:45-05 01-12T03:05-05"),
        ("@quarterly", YEAR_START, "04-01T00:00-04 07-01T00:00-04"),
        ("0 3 * * * 10,40", YEAR_START, "01-01T03:00:10-05 01-01T03:00:40-05 01-02T03:00:10-05"),
    ],
)
def test_airflow_cron_fire_times_match_airflows_timetable(expression, after, fire_times):
    assert_fire_times(Dialect.AIRFLOW, expression, after, fire_times)


def test_overlapping_airflow_expressions_have_no_duplicate_fire_times():
    assert_fire_times(
        Dialect.AIRFLOW, "0 1,2 * * *\n0 2,3 * * *", YEAR_START, "01-01T01:00-05 01-01T02:00-05 01-01T03:00-05"
    )


@pytest.mark.parametrize(
    ("expression", "after", "fire_times"),
    [
        ("30 2 * * *", BEFORE_DST_START, "03-09T03:00-04 03-10T02:30-04"),
        ("30 1 * * *", BEFORE_DST_END, "11-02T01:30-04 11-03T01:30-05"),
        ("30 * * * *", BEFORE_DST_START, "03-08T23:30-05 03-09T00:30-05 03-09T01:30-05 03-09T03:30-04"),
        ("*/30 1 * * *", BEFORE_DST_END, "11-02T01:00-04 11-02T01:30-04 11-02T01:00-05 11-02T01:30-05"),
        ("*/30 2 * * *", BEFORE_DST_START, "03-10T02:00-04"),
        ("@hourly", BEFORE_DST_END, "11-02T00:00-04 11-02T01:00-04 11-02T01:00-05 11-02T02:00-05"),
        ("@weekly", YEAR_START, "01-05T00:00-05 01-12T00:00-05"),
        ("0 0 */2 * 1", YEAR_START, "01-13T00:00-05 01-27T00:00-05"),  # with a leading *, day AND weekday must match
        ("0 0 2 * mon", YEAR_START, "01-02T00:00-05 01-06T00:00-05"),
        ("0 0 1 jun 7", YEAR_START, "06-01T00:00-04 06-08T00:00-04"),
    ],
)
def test_crontab_follows_debians_manual(expression, after, fire_times):
    assert_fire_times(Dialect.CRONTAB, expression, after, fire_times)


@pytest.mark.parametrize(
    ("dialect", "expression"),
    [
        *((Dialect.CRONTAB, text) for text in ["@reboot", "@quarterly", "0 0 2 * * *", "60 * * * *", "0 0 * * 8"]),
        *((Dialect.AIRFLOW, text) for text in ["", "@once", "@continuous", "0 0 * * 5L", "R 0 * * *", "H 0 * * *"]),
    ],
)
def test_an_expression_without_fixed_fire_times_is_rejected(dialect, expression):
    with pytest.raises(ScheduleError, match="cannot evaluate"):
        build_timetable(Schedule(dialect, expression))
