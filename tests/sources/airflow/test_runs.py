"""Tests of retries, clears, marks and sensors, in every Airflow schema."""

import pytest

from healthmon.model.runs import Origin, Role, RunState, TaskState
from healthmon.utils.units import DAY, HOUR
from tests.sources.airflow.metadata import (
    DAG_CREATED_AT,
    POLL_TIME,
    T0,
    build_cron_timetable,
    build_dependency,
    build_operator,
    insert_failed_run,
    insert_successful_run,
    parametrize_schemas,
    poll_new_source,
)


def read_run(database, run, now=POLL_TIME):
    return poll_new_source(database.url, now).runs[run.key]


def simulate_rerun(run, timestamp, state="success"):
    run.update_run(state="running", start_date=timestamp + 1)
    run.start_next_try("load", state, timestamp + 5, timestamp + 50)
    if state == "success":
        run.start_next_try("publish", "success", timestamp + 55, timestamp + 60)
    run.finish_run(state, timestamp + 61)


def test_failed_task_is_counted_once_and_blocks_downstream_tasks(database):
    database.insert_dag("orders")
    run = read_run(database, insert_failed_run(database))
    [task] = run.tasks
    assert (run.state, run.fire_time, run.started, run.ended) == (RunState.FAILED, T0, T0 + 2, T0 + 102)
    assert (run.tasks_succeeded, run.tasks_failed, run.tasks_retried, run.tasks_blocked) == (0, 1, 1, 1)
    assert (task.name, task.attempts, task.started, task.ended, task.handled) == ("load", 2, T0 + 5, T0 + 90, False)
    assert (run.failures, run.restarted) == ((), None)


def test_successful_retry_records_no_failure_before_or_after_a_clear(database):
    database.insert_dag("orders")
    run = database.insert_run("orders", "r", T0).insert_task("load", "failed", T0 + 5, T0 + 20, max_tries=1)
    run.start_next_try("load", "success", T0 + 60, T0 + 70)
    run.insert_task("publish", "success", T0 + 75, T0 + 80)
    assert (read_run(database, run).failures, read_run(database, run).tasks_retried) == ((), 1)
    run.clear_tasks(T0 + 600, "load", "publish", retries=1)
    assert read_run(database, run).failures == ()
    simulate_rerun(run, T0 + 600)
    assert (read_run(database, run).failures, read_run(database, run).restarted) == ((), T0 + 601)


@parametrize_schemas("2.10-mariadb", "3.0", "3.4")
def test_rerun_of_a_successful_task_is_not_counted_as_a_retry(database):
    database.insert_dag("orders")
    run = insert_successful_run(database)
    run.clear_tasks(T0 + 600, "load", "publish")
    simulate_rerun(run, T0 + 600)
    finished_run = read_run(database, run)
    assert (finished_run.tasks_succeeded, finished_run.tasks_retried) == (2, 0)


def test_cleared_run_keeps_its_failure_and_first_start_in_incremental_and_initial_reads(database, poller):
    database.insert_dag("orders")
    run = insert_failed_run(database)
    poller.poll_source(T0 + 200)
    run.clear_tasks(T0 + 600, "load", "publish", retries=1)
    [queued_run] = poller.poll_source(T0 + 601)
    assert (queued_run.state, queued_run.started, queued_run.ended, queued_run.tasks) == (
        RunState.QUEUED,
        T0 + 5,
        None,
        (),
    )
    assert len(queued_run.failures) == 1
    poller.close()
    simulate_rerun(run, T0 + 600)
    [finished_run] = poller.poll_source(POLL_TIME)
    [failure] = finished_run.failures
    assert (finished_run.state, finished_run.started, finished_run.restarted, finished_run.partial) == (
        RunState.SUCCEEDED,
        T0 + 5,
        T0 + 601,
        False,
    )
    assert (failure.task.name, failure.replaced) == ("load", T0 + 600)
    assert T0 + 90 <= failure.ended <= T0 + 102
    assert finished_run == read_run(database, run)


@parametrize_schemas("2.10-mariadb", "3.0", "3.4")
def test_each_failure_before_a_clear_is_kept_even_with_retries_remaining(database):
    database.insert_dag("orders")
    run = database.insert_run("orders", "r", T0, "failed").insert_task("load", "failed", T0 + 5, T0 + 20, max_tries=3)
    run.insert_task("publish", None)
    run.clear_tasks(T0 + 600, "load", retries=3)
    simulate_rerun(run, T0 + 600, "failed")
    run.clear_tasks(T0 + 1200, "load", retries=3)
    simulate_rerun(run, T0 + 1200)
    assert [failure.ended for failure in read_run(database, run).failures] == [T0 + 20, T0 + 650]


@parametrize_schemas("3.3-mariadb", "3.4")
def test_clear_of_a_running_run_is_not_a_restart_and_keeps_an_earlier_restart(database):
    database.insert_dag("orders")
    run = database.insert_run("orders", "steady", T0 - HOUR, "running", queued_at=T0, clear_number=1)
    run.insert_task("load", "running", T0 - HOUR + 5)
    assert (read_run(database, run).restarted, read_run(database, run).started) == (None, T0 - HOUR + 2)
    run = insert_failed_run(database)
    run.clear_tasks(T0 + 600, "load", "publish", retries=1)
    run.update_run(state="running", start_date=T0 + 601, queued_at=T0 + 700, clear_number=2)
    assert (
        read_run(database, run).restarted,
        read_run(database, run).started,
        len(read_run(database, run).failures),
    ) == (T0 + 601, T0 + 5, 1)


def test_clearing_some_tasks_makes_the_run_partial(database):
    database.insert_dag("orders")
    run = database.insert_run("orders", "r", T0, "failed").insert_task("load", "success", T0 + 5, T0 + 20)
    run.insert_task("publish", "failed", T0 + 25, T0 + 30).clear_tasks(T0 + 600, "publish")
    run.update_run(start_date=T0 + 601)
    run.start_next_try("publish", "success", T0 + 605, T0 + 610)
    run.finish_run("success", T0 + 611)
    finished_run = read_run(database, run)
    assert (finished_run.partial, finished_run.started, [failure.task.name for failure in finished_run.failures]) == (
        True,
        T0 + 5,
        ["publish"],
    )


def test_a_failed_run_marked_as_a_success_has_recovered(database, poller):
    database.insert_dag("orders")
    run = insert_failed_run(database)
    poller.poll_source(T0 + 200)
    run.log_mark(T0 + 600, "success")
    run.update_run(state="success", updated_at=T0 + 600.1)
    if database.version < (3, 3):
        run.update_task("load", state="success")
        run.update_task("publish", state="success")
    [marked_run] = poller.poll_source(POLL_TIME)
    assert [(failure.ended, failure.replaced) for failure in marked_run.failures] == [(T0 + 102, T0 + 600)]
    assert marked_run.partial
    assert marked_run == read_run(database, run)
    if database.version != (3, 0):  # on Airflow 3.0, only the log records the mark
        database.delete_rows("log")
        assert [failure.task.name for failure in read_run(database, run).failures] == ["load"]


@pytest.mark.parametrize(("marked_state", "state"), [("failed", RunState.KILLED), ("success", RunState.SUCCEEDED)])
def test_manually_marked_running_run_records_no_failure(database, marked_state, state):
    database.insert_dag("orders")
    run = (
        database.insert_run("orders", "r", T0, marked_state)
        .insert_task("load", marked_state, T0 + 5, T0 + 102)
        .insert_task("publish", "skipped")
    )
    run.log_mark(T0 + 101.9, marked_state)
    finished_run = read_run(database, run)
    assert (finished_run.state, finished_run.failures, finished_run.tasks_failed, finished_run.partial) == (
        state,
        (),
        0,
        True,
    )


@parametrize_schemas("2.6", "3.4")
def test_marking_a_failed_run_as_failed_changes_nothing(database):
    database.insert_dag("orders")
    run = insert_failed_run(database)
    run.log_mark(T0 + 600, "failed")
    assert read_run(database, run).state is RunState.FAILED


@parametrize_schemas("2.10-mariadb", "3.4")
def test_timed_out_run_fails_without_failed_tasks_and_keeps_the_failure_after_a_clear(database):
    database.insert_dag("orders")
    run = (
        database.insert_run("orders", "r", T0, "failed")
        .insert_task("load", "skipped", T0 + 5)
        .insert_task("publish", "skipped")
    )
    assert (read_run(database, run).state, read_run(database, run).tasks_failed) == (RunState.FAILED, 0)
    run.clear_tasks(T0 + 600, "load", "publish")
    assert [failure.task.name for failure in read_run(database, run).failures] == ["load"]


@parametrize_schemas("3.4")
def test_task_awaiting_retry_is_reported_as_running(database):
    database.insert_dag("orders")
    run = database.insert_run("orders", "r", T0, "running").insert_task("load", "failed", T0 + 5, T0 + 20, max_tries=1)
    run.start_next_try("load", "up_for_retry", None)
    assert [(task.state, task.started) for task in read_run(database, run).tasks] == [(TaskState.RUNNING, T0 + 5)]


@pytest.mark.parametrize(
    ("upstream_fire_time", "state"),
    [(T0, TaskState.BLOCKED), (T0 - HOUR, TaskState.BLOCKED), (T0 + HOUR, TaskState.FAILED)],
)
def test_a_sensor_waits_from_its_first_poke_and_is_blocked_by_a_failed_upstream(database, upstream_fire_time, state):
    database.insert_dag("orders")
    database.insert_dag(
        "report",
        tasks=[build_operator("wait", reschedule=True)],
        links=[build_dependency("sensor", "orders", "report", "wait")],
    )
    insert_failed_run(database, fire_time=upstream_fire_time)
    run = database.insert_run("report", "r", T0, "failed", seconds=600).insert_task(
        "wait", "failed", T0 + 590, T0 + 592
    )
    run.insert_poke("wait", T0 + 4)
    run.insert_poke("wait", T0 + 300)
    finished_run = read_run(database, run, T0 + 2 * HOUR)
    assert [(task.state, task.role, task.upstreams) for task in finished_run.tasks] == [(state, Role.WAIT, ("orders",))]
    assert finished_run.wait_intervals == ((T0 + 4, T0 + 592),)


@parametrize_schemas("3.4")
def test_sensor_that_timed_out_before_its_upstream_failed_stays_failed(database):
    database.insert_dag("orders")
    database.insert_dag(
        "report", tasks=[build_operator("wait")], links=[build_dependency("sensor", "orders", "report", "wait")]
    )
    insert_failed_run(database)
    run = database.insert_run("report", "r", T0, "failed", seconds=40).insert_task("wait", "failed", T0 + 4, T0 + 30)
    assert read_run(database, run).tasks[0].state is TaskState.FAILED


@parametrize_schemas("2.6", "3.4")
def test_runs_with_fire_time_before_dag_creation_are_catch_up_and_later_runs_are_scheduled(database):
    database.insert_dag("orders", timestamp=T0 + 1800)
    for hours in (-1, 0):
        database.insert_run(
            "orders", f"old{hours}", T0 + hours * HOUR, created_at=T0 + 1801, queued_at=T0 + 1801, start_date=T0 + 1802
        )
    database.insert_run("orders", "new", T0 + HOUR)
    database.insert_dag("punctual", timestamp=T0 + 1800)  # edited, or upgraded to Airflow 3, since its first run
    database.insert_run("punctual", "first", T0)
    origins = {run.key: run.origin for run in poll_new_source(database.url, T0 + 2 * HOUR).runs.values()}
    assert origins == {
        "old-1": Origin.CATCH_UP,
        "old0": Origin.CATCH_UP,
        "new": Origin.SCHEDULED,
        "first": Origin.SCHEDULED,
    }


@parametrize_schemas("2.6", "3.4")
def test_fire_time_before_the_first_unpause_is_catch_up(database):
    database.insert_dag("orders", timestamp=DAG_CREATED_AT)
    database.insert_log_row(T0 + 1800, "cli_dag_unpause", "orders")
    run = database.insert_run("orders", "r", T0, created_at=T0 + 1801, queued_at=T0 + 1801, start_date=T0 + 1802)
    assert read_run(database, run).origin is Origin.CATCH_UP


@parametrize_schemas("2.6", "3.4")
@pytest.mark.parametrize(("kind", "fire_time"), [("CronTriggerTimetable", T0), ("CronDataIntervalTimetable", T0 + DAY)])
def test_manual_run_with_a_scheduled_logical_date_gets_that_fire_time(database, kind, fire_time):
    database.insert_dag("orders", build_cron_timetable("0 0 * * *", kind))
    aligned_run = insert_successful_run(database, run_type="manual")
    unaligned_run = insert_successful_run(database, run_id="other", fire_time=T0 + 7, run_type="manual")
    assert (read_run(database, aligned_run).origin, read_run(database, aligned_run).fire_time) == (
        Origin.MANUAL,
        fire_time,
    )
    assert (read_run(database, unaligned_run).fire_time, read_run(database, unaligned_run).logical_date) == (
        None,
        T0 + 7,
    )


@parametrize_schemas("3.3-sqlite")  # SQLite has no server time, so the poll's time alone defines the future
@pytest.mark.parametrize(("logical_date", "expected"), [(T0, (T0 + DAY, False)), (T0 + 30 * DAY, (None, True))])
def test_manual_run_keeps_a_future_fire_time_only_if_its_data_interval_has_started(database, logical_date, expected):
    database.insert_dag("orders", build_cron_timetable("0 0 * * *", "CronDataIntervalTimetable"))
    run = read_run(database, insert_successful_run(database, run_type="manual", logical_date=logical_date))
    assert (run.fire_time, run.has_future_times) == expected


@parametrize_schemas("3.0", "3.4")
def test_row_update_does_not_reorder_a_manual_success_without_logical_date(database, poller):
    database.insert_dag("orders")
    manual_run = insert_successful_run(
        database, run_id="manual", fire_time=T0 - 10 * DAY, run_type="manual", logical_date=None
    )
    insert_failed_run(database)
    poller.poll_source(T0 + 200)
    manual_run.update_run(updated_at=T0 + 300)
    poller.poll_source(POLL_TIME)
    assert max(poller.runs.values(), key=lambda run: run.effective_end_time).state is RunState.FAILED
    assert (poller.runs[manual_run.key].failures, poller.runs[manual_run.key].fire_time) == ((), None)


@parametrize_schemas("3.0", "3.3-mariadb")
def test_each_run_is_reported_once_and_evaluated_with_its_own_dag_version(database):
    database.insert_dag(
        "orders", tasks=[build_operator("load", "publish"), build_operator("publish", trigger_rule="all_done")]
    )
    insert_failed_run(database, run_id="lenient", fire_time=T0 - 10 * HOUR)
    for version in range(1, 5):
        database.insert_dag_version("orders", timestamp=DAG_CREATED_AT + version * DAY, is_compressed=version == 4)
    for hour in range(8):
        (insert_successful_run if hour < 2 else insert_failed_run)(
            database, run_id=f"r{hour}", fire_time=T0 - hour * HOUR
        )
    poller = poll_new_source(database.url, POLL_TIME)
    states = [run.state for batch in poller.batches for run in batch.runs]
    assert (states.count(RunState.SUCCEEDED), states.count(RunState.FAILED)) == (2, 7)
    assert [run.key for run in poller.runs.values() if run.tasks[0].handled] == ["lenient"]
    assert [[period.since for period in dag.schedule_periods] for dag in poller.batches[0].catalog] == [
        [DAG_CREATED_AT]
    ]
