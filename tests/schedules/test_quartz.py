"""Tests of Quartz cron expressions."""

from datetime import datetime

import pytest

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import build_timetable
from tests.support.recordings import DATA_DIRECTORY, read_lines

VECTORS = read_lines(DATA_DIRECTORY / "quartz-fires.jsonl.gz")


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize("vector", [v for v in VECTORS if "fires" in v], ids=lambda vector: vector["cron"])
def test_fire_times_match_those_recorded_from_quartz(vector):
    after, expected = parse_timestamp(vector["after"]), [parse_timestamp(fire_time) for fire_time in vector["fires"]]
    timetable = build_timetable(Schedule(Dialect.QUARTZ, vector["cron"], vector["timezone"], start=after // 1 + 1))
    assert [timetable.find_next_time(timestamp) for timestamp in [after, *expected]][:12] == [*expected, None][:12]
    assert [timetable.find_latest_time(fire_time - 1) for fire_time in expected] == [None, *expected][:-1]
    assert timetable.list_times(after, max(expected, default=after)) == expected


@pytest.mark.parametrize("expression", [vector["cron"] for vector in VECTORS if "invalid" in vector])
def test_an_expression_that_quartz_rejects_is_rejected(expression):
    with pytest.raises(ScheduleError):
        build_timetable(Schedule(Dialect.QUARTZ, expression))


@pytest.mark.parametrize("expression", ["0 0 0 31W * ?", "0 0 0 1,15W * ?", "0 0 0 ? * 1,6#3"])
def test_an_expression_that_quartz_evaluates_incorrectly_is_rejected(expression):
    with pytest.raises(ScheduleError):
        build_timetable(Schedule(Dialect.QUARTZ, expression))


def test_a_query_in_the_first_occurrence_of_a_repeated_hour_skips_no_fire_time():
    timetable = build_timetable(Schedule(Dialect.QUARTZ, "0 0/15 * * * ?", "America/New_York"))
    assert timetable.find_next_time(parse_timestamp("2025-11-02T01:20-04:00")) == parse_timestamp(
        "2025-11-02T01:00-05:00"
    )
