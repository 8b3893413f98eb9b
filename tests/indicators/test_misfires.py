"""Tests of the classification of fire times."""

from datetime import UTC, datetime

import pytest

from healthmon.indicators.misfires import FireOutcome, ObservationWindow, classify_fire_times
from healthmon.indicators.schedule_periods import merge_periods
from healthmon.model.runs import Origin, Run, RunState
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, WorkflowState
from healthmon.schedules import build_timetable
from healthmon.utils.units import DAY, HOUR
from tests.support.alert_harness import DAILY, HOURLY, MIDNIGHT, AlertHarness, build_periods, parse_test_time


def get_fire_counts(harness, name="job"):
    indicators = harness.get_indicators(name)["fires"]
    return indicators["on_time"], indicators["late"], indicators["missed"], indicators["unknown"]


@pytest.fixture
def harness():
    harness = AlertHarness()
    harness.add_workflow("job", HOURLY)
    harness.add_run("job", parse_test_time("23:00", -1))
    return harness


def test_fire_time_is_missed_after_grace_period_and_late_once_its_run_starts(harness):
    harness.add_run("job", parse_test_time("0:00"), start_delay=600)
    assert get_fire_counts(harness.run_until(parse_test_time("0:00"))) == (1, 0, 0, 0)
    assert get_fire_counts(harness.run_until(parse_test_time("0:01"))) == (1, 0, 1, 0)
    assert get_fire_counts(harness.run_until(parse_test_time("0:11"))) == (1, 1, 0, 0)
    assert harness.get_snapshot("job").status.misfires_total == 1


def test_fire_time_with_two_runs_counts_once_and_unscheduled_runs_do_not_count(harness):
    harness.add_run("job", parse_test_time("23:00", -1), start_delay=300)
    harness.add_run("job", parse_test_time("23:10", -1), origin=Origin.MANUAL)
    harness.add_run("job", parse_test_time("23:20", -1), origin=Origin.BACKFILL, fire_time=parse_test_time("5:00", -1))
    harness.add_run("job", parse_test_time("22:00", -1), parent="other")
    assert get_fire_counts(harness.run_until(parse_test_time("23:55", -1))) == (1, 0, 0, 0)


def test_a_discarded_run_is_a_miss(harness):
    harness.put_run(Run("d", "job", RunState.DISCARDED, parse_test_time("0:00"), fire_time=parse_test_time("0:00")))
    assert get_fire_counts(harness.run_until(parse_test_time("0:00"))) == (1, 0, 1, 0)


def test_run_without_fire_time_is_matched_to_the_latest_fire_time(harness):
    harness.add_run("job", parse_test_time("0:00") - 0.9, fire_time=None)
    harness.add_run("job", parse_test_time("1:20"), fire_time=None)
    assert get_fire_counts(harness.run_until(parse_test_time("2:30"))) == (2, 1, 1, 0)


def test_fire_times_before_the_first_retained_run_are_missed_only_after_the_first_poll():
    harness = AlertHarness()
    harness.add_workflow("job", HOURLY)
    assert get_fire_counts(harness.run_until(parse_test_time("23:55", -1))) == (0, 0, 0, 0)
    assert get_fire_counts(harness.run_until(parse_test_time("1:30"))) == (0, 0, 2, 0)


def test_old_open_run_causes_no_misses_in_unread_history():
    harness = AlertHarness(history="1d", window="1d")
    harness.add_workflow("job", DAILY)
    harness.add_run("job", parse_test_time("0:00", -6), None)
    harness.run_until(parse_test_time("23:55", -1))
    assert harness.get_snapshot("job").indicators.last_week.missed == 0


def test_paused_workflow_has_no_misses_until_it_is_resumed(harness):
    harness.run_until(parse_test_time("23:55", -1))
    harness.update_workflow(
        "job", state=WorkflowState.PAUSED, schedule_periods=build_periods(HOURLY, ScheduleState.OFF)
    )
    assert get_fire_counts(harness.run_until(parse_test_time("2:30"))) == (1, 0, 0, 0)
    harness.update_workflow("job", state=WorkflowState.ACTIVE, schedule_periods=build_periods(HOURLY))
    assert get_fire_counts(harness.run_until(parse_test_time("3:30"))) == (1, 0, 1, 0)


def test_fire_time_in_a_known_pause_is_not_counted(harness):
    active_period = build_periods(HOURLY)[0]
    harness.update_workflow(
        "job",
        schedule_periods=(
            active_period,
            SchedulePeriod(parse_test_time("23:30", -1), ScheduleState.PAUSED),
            SchedulePeriod(parse_test_time("0:20"), ScheduleState.ON, active_period.schedule),
        ),
    )
    harness.add_run("job", parse_test_time("0:00"), start_delay=1200)
    assert get_fire_counts(harness.run_until(parse_test_time("0:40"))) == (1, 0, 0, 0)


def test_schedule_edit_preserves_misses_of_the_observed_schedule(harness):
    harness.run_until(parse_test_time("0:30"))
    harness.update_workflow(
        "job",
        schedule_periods=(
            SchedulePeriod(parse_test_time("0:30") + 20, ScheduleState.ON, Schedule(Dialect.QUARTZ, DAILY)),
        ),
    )
    assert get_fire_counts(harness.run_until(parse_test_time("3:30"))) == (1, 0, 1, 0)


def test_edit_with_unchanged_schedule_inserts_no_off_period():
    stored_periods = build_periods(HOURLY)
    reported_periods = (SchedulePeriod(130, ScheduleState.ON, stored_periods[0].schedule),)
    assert merge_periods(stored_periods, reported_periods, 100, 160) == stored_periods
    assert [period.state for period in merge_periods(stored_periods, reported_periods, 100, 9000)] == [
        "on",
        "off",
        "on",
    ]


@pytest.mark.parametrize(
    ("empty_count", "has_other_runs", "expected"),
    [(2, True, (8, 0, 2, 0)), (3, True, (7, 0, 0, 3)), (3, False, (7, 0, 3, 0))],
)
def test_unverified_fire_times_without_runs_are_unknown_if_other_workflows_ran(empty_count, has_other_runs, expected):
    harness = AlertHarness()
    harness.add_workflow("job", schedule_periods=build_periods(HOURLY, ScheduleState.UNVERIFIED))
    harness.add_workflow("other", HOURLY)
    for hours_ago in range(1, 11):
        is_empty = 3 <= hours_ago < 3 + empty_count
        for name in ["job"] * (not is_empty) + ["other"] * (has_other_runs or not is_empty):
            harness.add_run(name, MIDNIGHT - hours_ago * HOUR)
    assert get_fire_counts(harness.run_until(parse_test_time("23:55", -1))) == expected
    assert get_fire_counts(harness.run_until(parse_test_time("3:30")))[2] == expected[2] + 4


@pytest.mark.parametrize("day", [datetime(2026, 3, 8, tzinfo=UTC), datetime(2026, 11, 1, tzinfo=UTC)])
def test_daily_schedule_has_no_misses_across_a_dst_transition(day):
    harness = AlertHarness(day.timestamp() - DAY, poll="30m")
    harness.add_workflow("job", schedule_periods=build_periods("0 0 7 * * ?", zone="America/New_York"))
    hour_before, hour_after = (12, 11) if day.month == 3 else (11, 12)
    for days, hour in (-2, hour_before), (-1, hour_before), (0, hour_after), (1, hour_after):
        harness.add_run("job", day.timestamp() + days * DAY + hour * HOUR)
    assert get_fire_counts(harness.run_until(day.timestamp() + 2 * DAY)) == (4, 0, 0, 0)


@pytest.mark.parametrize("has_fire_time", [True, False])
def test_rate_schedule_computes_fire_times_from_the_previous_run(has_fire_time):
    harness = AlertHarness(parse_test_time("0:10"))
    harness.add_workflow("job", schedule_periods=(SchedulePeriod(0, ScheduleState.ON, Schedule(Dialect.RATE, "10m")),))
    for time_of_day in "0:00", "0:10", "0:20", "0:50", "1:00":
        harness.add_run("job", parse_test_time(time_of_day), 1, **({} if has_fire_time else {"fire_time": None}))
    assert get_fire_counts(harness.run_until(parse_test_time("1:05"))) == (5, 0, 2, 0)
    assert get_fire_counts(harness.run_until(parse_test_time("1:25"))) == (5, 0, 4, 0)


def test_invalid_schedule_reports_an_error_and_no_misfire_rate(harness):
    harness.update_workflow("job", schedule_periods=build_periods("0 0 0 * * *"))
    indicators = harness.run_until(parse_test_time("1:30")).get_indicators("job")
    assert indicators["misfire_rate"] is None
    assert "0 0 0 * * *" in indicators["schedule_error"]


def test_1000_misses_among_4000_workflows_give_one_page_and_the_exact_misfire_rate():
    harness = AlertHarness(parse_test_time("23:58", -1))
    for index in range(4000):
        harness.add_workflow(f"w{index}", DAILY, core=index % 200 == 0)
        if index % 4:
            harness.add_run(f"w{index}", parse_test_time("0:00"))
    harness.run_until(parse_test_time("0:06"))
    window_counts = [snapshot.indicators.window for snapshot in harness.fleet.list_snapshots()]
    assert (
        sum(counts.missed for counts in window_counts) / sum(counts.fire_time_count for counts in window_counts) == 0.25
    )
    (page,) = harness.list_messages()
    assert {incident.workflow for incident in page.incidents} == {f"w{index}" for index in range(0, 4000, 200)}
    assert all(incident.workflow in page.text for incident in page.incidents)


def test_crontab_lines_of_one_job_are_one_schedule():
    table = build_timetable(Schedule(Dialect.CRONTAB, "0 1 * * *\n30 2 * * *"))
    assert table.list_times(MIDNIGHT, MIDNIGHT + DAY) == [parse_test_time("1:00"), parse_test_time("2:30")]


@pytest.mark.parametrize("submit_delay", [-0.5, 0.0, 0.4])
def test_run_without_fire_time_matches_the_last_fire_time_before_its_schedule_is_disabled(submit_delay):
    fire_time = parse_test_time("1:00")
    schedule = Schedule(Dialect.QUARTZ, "0 0 * * * ?")
    periods = [
        SchedulePeriod(fire_time - 600, ScheduleState.ON, schedule),
        SchedulePeriod(fire_time + 0.5, ScheduleState.OFF, schedule),
    ]
    run = Run("1", "job", RunState.SUCCEEDED, fire_time + submit_delay, fire_time + 1, fire_time + 2)
    observation = ObservationWindow(
        known_since=0, read_until=parse_test_time("3:00"), catalog_at=parse_test_time("3:00"), grace=60
    )
    assert classify_fire_times(periods, [run], (0, FireOutcome.UNKNOWN), observation) == [
        (fire_time, FireOutcome.ON_TIME)
    ]


def test_early_run_for_the_next_schedule_period_does_not_serve_a_missed_fire_time():
    schedule = Schedule(Dialect.QUARTZ, "0 0 * * * ?")
    periods = [
        SchedulePeriod(parse_test_time("0:50"), ScheduleState.ON, schedule),
        SchedulePeriod(parse_test_time("2:00"), ScheduleState.ON, schedule),
    ]
    run = Run(
        "1", "job", RunState.SUCCEEDED, parse_test_time("2:00") - 0.5, parse_test_time("2:00"), parse_test_time("2:01")
    )
    observation = ObservationWindow(
        known_since=0, read_until=parse_test_time("2:30"), catalog_at=parse_test_time("2:30"), grace=60
    )
    expected = [(parse_test_time("1:00"), FireOutcome.MISSED), (parse_test_time("2:00"), FireOutcome.ON_TIME)]
    assert classify_fire_times(periods, [run], (0, FireOutcome.UNKNOWN), observation) == expected
