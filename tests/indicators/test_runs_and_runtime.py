"""Tests of run counts and runtime baselines."""

import pytest
from msgspec.structs import replace

from healthmon.indicators.point_in_time import reconstruct_run
from healthmon.model.runs import Failure, Origin, Role, Run, RunState, Task, TaskState
from healthmon.model.workflows import SchedulePeriod, ScheduleState
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.support.alert_harness import DAILY, MIDNIGHT, AlertHarness, build_periods, parse_test_time


@pytest.fixture
def harness():
    harness = AlertHarness()
    harness.add_workflow("job")
    return harness


def test_each_run_counts_once_and_a_rerun_never_erases_a_failure(harness):
    for day, state in enumerate(["succeeded", "succeeded", "failed", "killed"], -5):
        harness.add_run("job", parse_test_time("1:00", day), state=state)
    harness.add_rerun(harness.add_run("job", parse_test_time("1:00"), state="failed"), parse_test_time("2:00"))
    harness.add_run("job", parse_test_time("1:00", -40), None)
    harness.add_run("job", parse_test_time("1:30"), state="failed", is_dry_run=True)
    indicators = harness.run_until(parse_test_time("3:00")).get_indicators("job")
    assert indicators["runs"] == {
        "succeeded": 3,
        "failed": 1,
        "killed": 1,
        "open": 1,
        "recovered": 1,
        "failed_upstream": 0,
    }
    assert indicators["failure_rate"] == 0.5


def test_ratio_with_zero_denominator_is_null(harness):
    indicators = harness.run_until(MIDNIGHT).get_indicators("job")
    rates = (
        indicators["failure_rate"],
        indicators["task_failure_rate"],
        indicators["misfire_rate"],
        indicators["blocking"]["rate"],
    )
    assert rates == (None,) * 4


def test_run_expires_from_the_window_without_new_data(harness):
    run = harness.add_run("job", parse_test_time("0:30", -7), state="failed")
    assert harness.run_until(run.ended + 7 * DAY - 1).get_indicators("job")["failure_rate"] == 1
    assert harness.run_until(run.ended + 7 * DAY + MINUTE).get_indicators("job")["failure_rate"] is None


def test_failure_that_the_scheduler_overwrites_is_retained(harness):
    failed = harness.add_run("job", parse_test_time("0:00"), state="failed")
    harness.run_until(parse_test_time("0:20"))
    harness.put_run(replace(failed, state=RunState.SUCCEEDED, tasks=()))
    indicators = harness.run_until(parse_test_time("0:30")).get_indicators("job")
    assert (indicators["runs"]["recovered"], indicators["runtime"]["last_seconds"]) == (1, None)


def test_counters_start_at_zero_and_increment_once_per_run_and_outcome(harness):
    harness.add_run("job", parse_test_time("1:00", -1), state="failed")
    status = harness.run_until(MIDNIGHT).get_snapshot("job").status
    assert (status.succeeded_total, status.failed_total) == (0, 0)
    failed_again = harness.add_rerun(
        harness.add_run("job", parse_test_time("0:10"), state="failed"), parse_test_time("0:30"), state="failed"
    )
    recovered_run = harness.add_rerun(failed_again, parse_test_time("1:00"))
    harness.run_until(parse_test_time("1:30"))
    harness.put_run(replace(recovered_run, restarted=parse_test_time("1:35"), ended=parse_test_time("1:45")))
    status = harness.run_until(parse_test_time("2:00")).get_snapshot("job").status
    assert (status.succeeded_total, status.failed_total) == (1, 1)


def test_baseline_excludes_failed_runs(harness):
    for day in range(1, 6):
        harness.add_run("job", parse_test_time("1:00", -day), 60)
        harness.add_run("job", parse_test_time("5:00", -day), 1, "failed")
    harness.add_run("job", parse_test_time("0:00"), 62)
    assert harness.run_until(parse_test_time("1:10")).get_indicators("job")["runtime"]["baseline_seconds"] == 3600
    assert not harness.incidents.keys() - {
        i.id for i in harness.incidents.values() if i.primary_finding.kind == "failed"
    }


def test_baseline_requires_five_complete_runs(harness):
    for day, minutes in enumerate([10, 12, 14, 16], -6):
        harness.add_run("job", parse_test_time("1:00", day), minutes)
    harness.add_run("job", parse_test_time("2:00", -2), 500, origin=Origin.BACKFILL)
    harness.add_run("job", parse_test_time("3:00", -2), 1, partial=True)
    assert harness.run_until(MIDNIGHT).get_indicators("job")["runtime"] == {
        "last_seconds": 960,
        "baseline_seconds": None,
        "fluctuation": None,
    }
    harness.add_run("job", parse_test_time("0:01"), 18)
    runtime = harness.run_until(parse_test_time("0:30")).get_indicators("job")["runtime"]
    assert runtime == {"last_seconds": 1080, "baseline_seconds": 840, "fluctuation": round(10**0.5 / 14, 4)}


def test_sample_contains_the_last_thirty_runs(harness):
    for hour in range(70):
        harness.add_run("job", MIDNIGHT - (80 - hour) * HOUR, 50 if hour < 40 else 5)
    assert harness.run_until(MIDNIGHT).get_indicators("job")["runtime"]["fluctuation"] == 0


def test_a_run_of_25_hours_is_90000_seconds(harness):
    harness.add_run("job", parse_test_time("0:00", -3), 25 * 60)
    assert harness.run_until(MIDNIGHT).get_indicators("job")["runtime"]["last_seconds"] == 90_000


def test_wait_time_is_excluded_from_runtime_and_blocks_only_above_the_threshold(harness):
    harness.add_workflow("up")
    harness.add_run_history("job", waits=(["up"], 180))
    harness.add_run("job", parse_test_time("0:00"), waits=(["up"], parse_test_time("3:06"), "succeeded"))
    assert harness.run_until(parse_test_time("3:04")).get_indicators("job")["blocking"]["runs"] == 0
    indicators = harness.run_until(parse_test_time("3:20")).get_indicators("job")
    assert (indicators["blocking"]["runs"], indicators["runtime"]["last_seconds"]) == (1, 600)


def test_sample_excludes_a_run_that_overlaps_a_pause(harness):
    harness.add_workflow(
        "job",
        schedule_periods=(
            *build_periods(DAILY),
            SchedulePeriod(parse_test_time("0:05", -3), ScheduleState.PAUSED),
            SchedulePeriod(parse_test_time("9:00", -1), ScheduleState.OFF),
        ),
    )
    harness.add_run("job", parse_test_time("0:00", -4))
    harness.add_run("job", parse_test_time("0:00", -3), 58 * 60)
    assert harness.run_until(MIDNIGHT).get_indicators("job")["runtime"]["last_seconds"] == 600


def test_inherited_failure_counts_as_blocked(harness):
    harness.add_run("job", parse_test_time("1:00", -1), waits=(["up"], parse_test_time("2:00", -1), "blocked"))
    # The second run fails because its wait times out.
    harness.add_run("job", parse_test_time("1:00", -2), waits=(["up"], parse_test_time("2:00", -2), "failed"))
    indicators = harness.run_until(MIDNIGHT).get_indicators("job")
    assert (indicators["runs"]["failed"], indicators["runs"]["failed_upstream"]) == (2, 1)
    assert (indicators["tasks"]["failed"], indicators["tasks"]["blocked"], indicators["blocking"]["runs"]) == (1, 1, 1)


def test_reconstructed_run_contains_only_events_up_to_the_timestamp():
    failed_task = Task("load", TaskState.FAILED, 120, 190)
    wait = Task("wait", TaskState.SUCCEEDED, 300, 305, role=Role.WAIT)
    run = Run("1", "job", RunState.SUCCEEDED, 100, 110, 400, restarted=300, tasks=(wait,), tasks_succeeded=2)
    run = replace(run, failures=(Failure(200, 300, failed_task),), wait_intervals=((300, 305),))
    assert reconstruct_run(run, 99) is None
    states = [reconstruct_run(run, timestamp).state for timestamp in (105, 150, 200, 299, 300, 400)]
    assert states == ["queued", "running", "failed", "failed", "running", "succeeded"]
    assert (reconstruct_run(run, 150).tasks[0].state, reconstruct_run(run, 195).tasks[0].state) == ("running", "failed")
    assert reconstruct_run(run, 150).wait_intervals == ((110, 120),)
    assert (reconstruct_run(run, 250).failures, len(reconstruct_run(run, 350).failures)) == ((), 1)


def test_reconstructed_manual_stop_is_not_a_failure():
    stop = Failure(200, 300, Task("load", TaskState.KILLED, 110, 200))
    run = Run("1", "job", RunState.SUCCEEDED, 100, 110, 400, restarted=300, manual_stops=(stop,))
    assert [reconstruct_run(run, timestamp).state for timestamp in (150, 250, 350)] == ["running", "killed", "running"]
    assert not reconstruct_run(run, 350).failures


def test_hourly_count_cache_stays_correct_as_runs_change_and_expire():
    harness = AlertHarness(window="1d", poll=10 * MINUTE)
    harness.add_workflow("job")
    runs = [
        harness.add_run("job", MIDNIGHT + minute * MINUTE, 0.5, "failed" if minute % 7 == 0 else "succeeded")
        for minute in range(-30 * 60, 4 * 60)
    ]
    recovered_run = next(run for run in runs if run.state == "failed" and run.fire_time > parse_test_time("12:00", -1))
    harness.add_rerun(recovered_run, parse_test_time("1:05"), 0.5)
    for timestamp in parse_test_time("0:50"), parse_test_time("1:20"), parse_test_time("2:00"), parse_test_time("3:30"):
        harness.run_until(timestamp)
        counted = [run for run in runs if timestamp - DAY < run.ended <= timestamp]
        recovered = int(timestamp > parse_test_time("1:05"))
        failed = sum(run.state == "failed" for run in counted) - recovered
        indicators = harness.get_snapshot("job").indicators
        window = indicators.window
        assert (window.succeeded, window.failed, window.recovered) == (1440 - failed, failed, recovered)
        assert indicators.task_failures == {"load": failed}
