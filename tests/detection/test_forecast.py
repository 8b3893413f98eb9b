"""Tests of completion forecasts from the task that a run has reached.

Expected times follow from the rules in docs/alerting.md.
"""

import pytest

from healthmon.model.runs import Task, TaskState
from healthmon.utils.units import MINUTE
from tests.support.alert_harness import DAILY, AlertHarness, parse_test_time


def run_three_task_workflow(today_minutes, done_by, baseline=(20, 20, 20)):
    """Run a workflow of three tasks. `today` and `baseline` are their durations in minutes, today and on other days."""
    harness = AlertHarness(core=[{"workflow": "job", "done_by": done_by}])
    harness.add_workflow("job", DAILY)
    for day in range(-6, 1):
        durations = today_minutes if day == 0 else baseline
        start_times = [parse_test_time("0:00", day) + 1 + sum(durations[:index]) * MINUTE for index in range(4)]
        tasks = [Task(f"t{index}", TaskState.SUCCEEDED, *start_times[index : index + 2]) for index in range(3)]
        harness.add_run("job", parse_test_time("0:00", day), sum(durations), tasks=tasks)
    return harness.run_until(parse_test_time("4:00"))


@pytest.mark.parametrize(
    ("baseline", "today_minutes", "done_by"),
    [
        ((20, 20, 20), (150, 20, 20), "03:00"),
        ((30, 45, 25), (150, 45, 25), "03:00"),
        ((10, 40, 50), (10, 150, 50), "02:45"),
    ],
)
def test_overrunning_task_pages_when_remaining_tasks_would_exceed_the_deadline(baseline, today_minutes, done_by):
    overrunning_index = today_minutes.index(max(today_minutes))
    latest_task_end = parse_test_time(done_by) - sum(baseline[overrunning_index + 1 :]) * MINUTE
    harness = run_three_task_workflow(today_minutes, done_by, baseline)
    page = harness.list_messages()[0]
    assert latest_task_end <= page.at <= latest_task_end + harness.settings.poll


@pytest.mark.parametrize(("task_minutes", "done_by"), [(55, "02:40"), (45, "02:10"), (58, "02:45")])
def test_a_likely_breach_pages_just_over_half_an_hour_before_the_deadline(task_minutes, done_by):
    deadline = parse_test_time(done_by)
    assert parse_test_time("0:00") + 3 * task_minutes * MINUTE > deadline
    # The breach is not certain before then: the last task starts in time to finish in its 20-minute baseline.
    assert parse_test_time("0:00") + (2 * task_minutes + 20) * MINUTE < deadline
    page = run_three_task_workflow((task_minutes,) * 3, done_by).list_messages()[0]
    assert 30 * MINUTE < deadline - page.at <= 35 * MINUTE


@pytest.mark.parametrize(("task_minutes", "done_by"), [(50, "02:40"), (40, "02:10")])
def test_slow_run_that_narrowly_meets_its_deadline_does_not_page(task_minutes, done_by):
    assert parse_test_time("0:00") + 3 * task_minutes * MINUTE < parse_test_time(done_by)
    assert not run_three_task_workflow((task_minutes,) * 3, done_by).list_messages()
