"""Tests of timetables across the schedule dialects."""

import math
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import add_period, build_timetable
from healthmon.utils.units import DAY

NEW_YORK = "America/New_York"


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("dialect", "expression"),
    [
        (Dialect.QUARTZ, "0 * * * * ?"),
        (Dialect.CRONTAB, "* * * * *"),
        (Dialect.AIRFLOW, "* * * * *"),
        (Dialect.PERIOD, "1m"),
        (Dialect.EVENTS, "780 540 600 660 660.0 720"),
    ],
)
def test_both_bounds_are_inclusive(dialect, expression):
    timetable = build_timetable(Schedule(dialect, expression, start=600, end=720))
    assert timetable.list_times(-math.inf, math.inf) == [600, 660, 720]
    assert timetable.list_times(600, 660) == [660]
    assert [timetable.find_next_time(timestamp) for timestamp in (0, 600, 719.9, 720)] == [600, 660, 720, None]
    assert [timetable.find_latest_time(timestamp) for timestamp in (599.9, 600, 719.9, math.inf)] == [
        None,
        600,
        660,
        720,
    ]


@pytest.mark.parametrize(
    ("dialect", "expression"),
    [(Dialect.QUARTZ, "* * * 30 2 ?"), (Dialect.CRONTAB, "* * 30 2 *"), (Dialect.AIRFLOW, "* * 30 2 *")],
)
def test_a_schedule_for_30_february_has_no_fire_times(dialect, expression):
    timetable, now = build_timetable(Schedule(dialect, expression, NEW_YORK)), parse_timestamp("2025-01-01T00:00Z")
    assert (timetable.find_next_time(now), timetable.find_latest_time(now), timetable.list_times(0, math.inf)) == (
        None,
        None,
        [],
    )


@pytest.mark.parametrize(("dialect", "expression"), [(Dialect.QUARTZ, "* * * * * ?"), (Dialect.PERIOD, "1s")])
def test_an_every_second_schedule_is_listed_up_to_a_limit(dialect, expression):
    timetable = build_timetable(Schedule(dialect, expression, start=0))
    assert timetable.list_times(0.5, DAY + 2) == list(range(1, 86403))
    with pytest.raises(ScheduleError, match="expected at most 2,000,000"):
        timetable.list_times(0, 2_000_001)


@pytest.mark.parametrize(
    ("period", "fire_times"),
    [
        ("1d", "03-08T07:00-05 03-09T07:00-04 03-10T07:00-04"),
        ("24h", "03-08T07:00-05 03-09T08:00-04"),
        ("2w", "10-25T07:00-04 11-08T07:00-05"),
        ("1d", "03-08T02:30-05 03-09T03:30-04 03-10T03:30-04"),
        ("1M", "01-31T07:00-05 02-28T07:00-05 03-28T07:00-04"),
    ],
)
def test_periods_of_a_day_or_more_add_wall_clock_time_to_the_previous_fire_time(period, fire_times):
    expected = [parse_timestamp(f"2025-{fire_time}") for fire_time in fire_times.split()]
    assert (
        build_timetable(Schedule(Dialect.PERIOD, period, NEW_YORK, expected[0])).list_times(0, expected[-1]) == expected
    )
    assert [add_period(Schedule(Dialect.RATE, period, NEW_YORK), fire_time) for fire_time in expected[:-1]] == expected[
        1:
    ]


@pytest.mark.parametrize(
    ("schedule", "expected_error"),
    [
        (Schedule(Dialect.RATE, "90s"), "depends on the previous run"),
        (Schedule(Dialect.UNKNOWN, "AfterWorkdayTimetable"), "unsupported schedule type"),
        (Schedule(Dialect.PERIOD, "90s"), "requires a start time"),
        (Schedule(Dialect.PERIOD, "0s", start=0), "positive count"),
        (Schedule(Dialect.EVENTS, "1 nan"), "finite"),
        (Schedule(Dialect.CRONTAB, "@daily", "Mars/Olympus"), "not a time zone"),
        (Schedule(Dialect.CRONTAB, "1," * 1000 + "1 * * * *"), "has 2009 characters; the maximum is 2000"),
    ],
)
def test_a_schedule_that_cannot_be_evaluated_raises_with_the_reason(schedule, expected_error):
    with pytest.raises(ScheduleError, match=expected_error):
        build_timetable(schedule)


@pytest.mark.parametrize(("dialect", "expression"), [(Dialect.QUARTZ, "0 0 12 * * ?"), (Dialect.PERIOD, "1d")])
def test_threads_that_share_a_timetable_get_the_same_fire_times(dialect, expression):
    start = parse_timestamp("2001-01-01T12:00-05")
    timetable = build_timetable(Schedule(dialect, expression, NEW_YORK, start))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: timetable.list_times(0, start + 3652 * DAY), range(4)))
    assert [len(fire_times) for fire_times in results] == [3653] * 4


SCHEDULES = [
    *(
        (Dialect.QUARTZ, text)
        for text in ["0 0/20 * * * ?", "5,50 30 0-3,23 * * ?", "0 0 23 ? * SAT,SUN", "0 0 0 LW * ?"]
    ),
    *((dialect, text) for dialect in (Dialect.CRONTAB, Dialect.AIRFLOW) for text in ["*/30 * * * *", "0,30 0-2 * * 0"]),
    *((Dialect.PERIOD, text) for text in ["4321s", "1d", "1M"]),
]
ZONES = ["UTC", NEW_YORK, "Australia/Lord_Howe", "America/Santiago", "Pacific/Kiritimati", "-11:30"]
CLOCK_CHANGES = [parse_timestamp(f"2025-{day}T00:00Z") for day in ("03-09", "04-06", "09-07", "10-05", "11-02")]


@settings(max_examples=200)
@given(*map(st.sampled_from, (SCHEDULES, ZONES, CLOCK_CHANGES)), st.lists(st.floats(-DAY, DAY), min_size=3, max_size=3))
def test_the_three_query_methods_are_consistent_for_any_split_of_an_interval(schedule, zone, transition_time, offsets):
    timetable = build_timetable(Schedule(*schedule, zone, start=parse_timestamp("2025-01-31T02:30:00.1Z")))
    first, middle, last = sorted(transition_time + offset for offset in offsets)
    fire_times = timetable.list_times(first, last)
    assert fire_times == timetable.list_times(first, middle) + timetable.list_times(middle, last)
    consecutive_times = [timetable.find_latest_time(first), *fire_times, timetable.find_next_time(last)]
    assert consecutive_times[0] <= first <= last < consecutive_times[-1]
    for earlier, later in pairwise(consecutive_times):
        assert timetable.find_next_time(earlier) == timetable.find_latest_time(later) == later
        assert timetable.find_latest_time(math.nextafter(later, 0)) == earlier


CRON_TOKENS = st.sampled_from([*"*?/-,#LWl01259dM", "15", "31", "MON", "feb", "2025", "9" * 30, "٣", "²"])
FIELDS = st.sampled_from(["*", "*", "0", "1", "?"]) | st.lists(CRON_TOKENS, min_size=1, max_size=4).map("".join)


@settings(max_examples=500)
@given(st.sampled_from(Dialect), st.text() | st.lists(FIELDS, max_size=8).map(" ".join))
def test_arbitrary_text_parses_or_raises_a_one_line_schedule_error(dialect, expression):
    now = parse_timestamp("2025-06-01T00:00Z")
    try:
        timetable = build_timetable(Schedule(dialect, expression, NEW_YORK, start=now - DAY))
    except ScheduleError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert (timetable.find_latest_time(now) or now) <= now < (timetable.find_next_time(now) or math.inf)
