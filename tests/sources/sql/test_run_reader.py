"""Tests of the conversion of query rows to records."""

import pytest

from healthmon.errors import SourceError
from healthmon.model.runs import Origin
from healthmon.model.workflows import Dialect, Link, LinkKind, Schedule, SchedulePeriod, ScheduleState, WorkflowState
from healthmon.utils.units import HOUR

parametrize_backends = pytest.mark.parametrize("scheduler", ["sqlite", "postgres", "mariadb", "mysql8"], indirect=True)


def set_single_run_query(scheduler, began, finished="null", state="'running'"):
    scheduler.settings["queries"]["runs"] = (
        f"select 1 as id, 1 as workflow_id, {state} as state, {began} as started_at, {finished} as ended_at"
    )


@parametrize_backends
def test_documented_example_gives_the_expected_workflows_and_runs(scheduler):
    format_time = scheduler.format_time
    scheduler.insert_rows("job_parent", (2, 1))
    scheduler.insert_rows(
        "job_run",
        (1, 1, 2, 0, format_time(58), format_time(58), format_time(57)),
        (2, 1, 2, 0, format_time(34), format_time(34), format_time(33)),
        (3, 1, 3, 0, format_time(10), format_time(9), format_time(8)),
        (4, 2, 1, 1, None, format_time(1), None),
        (5, 2, 2, 0, format_time(900), format_time(900), format_time(899)),
    )
    scheduler.insert_rows(
        "step_run",
        *((1, step, 1, 2, format_time(58), format_time(57)) for step in ("load", "sum")),
        (2, "load", 2, 2, format_time(33.5), format_time(33)),
        (2, "load", 1, 3, format_time(34), format_time(33.5)),
        (3, "load", 1, 3, format_time(9), format_time(8)),
        (3, "sum", 1, 5, None, None),
        (4, "load", 1, 3, format_time(1), format_time(0.5)),
    )
    [batch] = scheduler.read_batches()
    orders, gmv = batch.catalog
    assert (orders.name, orders.project, orders.tags, batch.warnings) == ("订单", "trade", ("core",), ())
    assert orders.schedule_periods == (
        SchedulePeriod(0, ScheduleState.UNVERIFIED, Schedule(Dialect.CRONTAB, "0 2 * * *", "UTC")),
    )
    assert (gmv.state, gmv.active_schedule, gmv.links) == (
        WorkflowState.PAUSED,
        None,
        (Link(LinkKind.WAITS_FOR, "1"),),
    )
    runs = {run.key: run for run in batch.runs}
    assert {
        key: (run.state, run.tasks_succeeded, run.tasks_retried, run.tasks_failed, run.tasks_blocked)
        for key, run in runs.items()
    } == {
        "1": ("succeeded", 2, 0, 0, 0),
        "2": ("succeeded", 1, 1, 0, 0),
        "3": ("failed", 0, 0, 1, 1),
        "4": ("running", 0, 0, 0, 0),
    }
    assert [
        (scheduler.now - timestamp) / HOUR for timestamp in (runs["3"].fire_time, runs["3"].started, runs["3"].ended)
    ] == [10, 9, 8]
    assert runs["4"].origin is Origin.MANUAL and runs["4"].tasks[0].handled


@parametrize_backends
def test_missing_column_error_names_the_column_and_the_query(scheduler):
    scheduler.settings["queries"]["runs"] = "select id, job_id, status as state, began as started_at from job_run"
    with pytest.raises(SourceError, match=r"queries\.runs returns no column workflow_id or ended_at"):
        scheduler.read_batch()
    scheduler.settings["queries"]["runs"] = "select nonsense from job_run"
    with pytest.raises(SourceError, match=r"queries\.runs: .*nonsense"):
        scheduler.read_batch()


@parametrize_backends
def test_query_may_contain_colons_percent_signs_uppercase_comments_and_a_semicolon(scheduler):
    scheduler.settings["queries"]["workflows"] = (
        "select id as ID, ':a 5%s ::b' as Name from job where cron like '0 2%';\n"
    )
    scheduler.settings["queries"]["runs"] += " where 'a:b' like 'a%' -- all of them"
    scheduler.add_runs([1], status=1, finished=None)
    batch = scheduler.read_batch()
    assert ([workflow.name for workflow in batch.catalog], len(batch.runs)) == ([":a 5%s ::b"], 1)


def test_unmapped_state_and_unused_column_give_warnings_on_every_read(scheduler):
    scheduler.settings["queries"]["workflows"] = "select id, title as name, cron as schedul from job"
    scheduler.add_runs([1], status=9)
    scheduler.insert_rows("step_run", (1, "load", 1, 8, None, None))
    assert scheduler.read_states() == {"1": "failed"}
    warnings = str(scheduler.read_batch().warnings)
    assert (
        "'9' is not in `states`" in warnings
        and "'8' is not in `task_states`" in warnings
        and "columns are ignored: schedul" in warnings
    )


@pytest.mark.parametrize(
    "began", ["'2027-01-03 19:00:00'", "'2027-01-03T11:00:00Z'", "'2027-01-03T06:00-05:00'", 1798974000, 1798974000000]
)
def test_every_time_format_parses_to_the_same_timestamp(scheduler, began):
    scheduler.settings["timezone"] = "Asia/Shanghai"
    set_single_run_query(scheduler, began, began, state="'Succeeded'")
    assert [(run.started, run.ended) for run in scheduler.read_batch().runs] == [(scheduler.now - HOUR,) * 2]


def test_an_old_run_whose_end_is_zero_is_open(scheduler):
    scheduler.insert_rows("job_run", (1, 1, 1, 0, None, 1700000000, 0), (2, 1, 2, 0, None, 1700000000, 1700000001))
    assert scheduler.read_states() == {"1": "running"}


@pytest.mark.parametrize("scheduler", ["mariadb"], indirect=True)
def test_mysql_timestamp_is_read_as_utc_and_datetime_in_the_configured_timezone(scheduler):
    scheduler.settings["timezone"] = "Asia/Shanghai"
    scheduler.execute_sql("alter table job_run modify planned datetime")
    scheduler.add_runs([1])
    [run] = scheduler.read_batch().runs
    assert (run.started, run.fire_time) == (scheduler.now - 2 * HOUR, scheduler.now - 10 * HOUR)


def test_future_start_times_or_a_missing_timezone_raise_source_error(scheduler):
    scheduler.add_runs([1, 2, 3], began=-8, finished=-8)
    with pytest.raises(SourceError, match=r"starts 8\.0 hours from now.*set `timezone`"):
        scheduler.read_batch()
    scheduler.restart_source()
    del scheduler.settings["timezone"]
    with pytest.raises(SourceError, match="without a zone"):
        scheduler.read_batch()


def test_invalid_row_or_schedule_gives_a_warning_and_other_rows_are_read(scheduler):
    scheduler.insert_rows("job", (3, "odd", "", "whenever", "online", 2), (4, "rate", "", "15m", "online", 2))
    scheduler.execute_sql("update job set status = 'online'")
    scheduler.insert_rows("job_run", (1, 1, 2, 0, None, "yesterday", None))
    scheduler.add_runs([2])
    batch = scheduler.read_batch()
    assert [workflow.active_schedule.dialect for workflow in batch.catalog] == ["crontab", "quartz", "unknown", "rate"]
    assert [run.key for run in batch.runs] == ["2"]
    assert "disabled for 'odd'" in batch.warnings[0] and "started_at has an invalid value" in batch.warnings[1]


def test_waiting_task_adds_a_wait_interval_and_its_failure_counts_as_blocked(scheduler):
    queries = scheduler.settings["queries"]
    queries["tasks"] = queries["tasks"].replace("select", "select 2 as waits_for,")
    scheduler.add_runs([1], status=3)
    scheduler.insert_rows("step_run", (1, "wait", 1, 3, scheduler.format_time(2), scheduler.format_time(1)))
    [run] = scheduler.read_batch().runs
    assert (run.tasks_blocked, run.tasks[0].upstreams, run.wait_intervals) == (1, ("2",), ((run.started, run.ended),))


@pytest.mark.parametrize(("zone", "is_wrong"), [("Asia/Shanghai", True), ("UTC", False)])
def test_constant_lag_of_new_rows_raises_a_timezone_error(scheduler, zone, is_wrong):
    scheduler.settings["timezone"] = zone
    scheduler.read_batch()
    start_time = scheduler.now

    def insert_run_and_read_states(minute):
        scheduler.add_runs([minute], status=1, began=-minute / 60, finished=None)
        scheduler.now = start_time + 60 * minute + 5
        return scheduler.read_states()

    insert_run_and_read_states(1)
    insert_run_and_read_states(2)
    if is_wrong:
        for minute in (3, 30):
            scheduler.restart_source()
            with pytest.raises(SourceError, match=r"`timezone` is Asia/Shanghai.* 8 hours old"):
                insert_run_and_read_states(minute)
        scheduler.restart_source()
        scheduler.settings["timezone"] = "UTC"
    assert insert_run_and_read_states(31)["31"] == "running"
