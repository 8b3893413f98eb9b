"""Tests of the changes that each poll detects, and of its cost."""

import pytest

from healthmon.model.health import Pool
from healthmon.model.runs import RunState, TaskState
from healthmon.sources.airflow import change_detection, source
from healthmon.utils.units import DAY, HOUR
from tests.sources.airflow.metadata import (
    POLL_TIME,
    T0,
    build_dependency,
    build_operator,
    insert_failed_run,
    insert_successful_run,
    parametrize_schemas,
    poll_new_source,
)
from tests.support import query_plans


def test_a_run_is_reported_when_it_changes_and_only_then(database, poller):
    database.insert_dag("orders")
    assert poller.poll_source(T0) == []
    run = database.insert_run("orders", "r", T0, "queued").insert_task("load", None).insert_task("publish", None)
    assert [(run.state, run.started) for run in poller.poll_source(T0 + 1)] == [(RunState.QUEUED, None)]
    run.update_run(state="running", start_date=T0 + 2)
    run.start_next_try("load", "running", T0 + 5)
    assert [task.state for task in poller.poll_source(T0 + 10)[0].tasks] == [TaskState.RUNNING]
    run.update_run(updated_at=T0 + 14)
    assert poller.poll_source(T0 + 15) == []
    run.update_task("load", state="failed", end_date=T0 + 20)
    assert [(run.is_open, run.tasks[0].state) for run in poller.poll_source(T0 + 21)] == [(True, TaskState.FAILED)]
    poller.close()
    run.finish_run("failed", T0 + 22)
    assert [run.state for run in poller.poll_source(T0 + 30)] == [RunState.FAILED]
    assert poller.batches[0].catalog
    assert poller.poll_source(T0 + 45) == []
    assert poller.runs == poll_new_source(database.url, T0 + 45).runs


@parametrize_schemas("2.6", "3.4")
def test_task_failure_in_an_open_run_is_detected_at_the_next_poll_without_round_robin(database, poller, monkeypatch):
    monkeypatch.setattr(source, "UNCHANGED_RUNS_PER_POLL", 0)
    database.insert_dag("orders")
    long_run = database.insert_run("orders", "watched", T0, "running").insert_task("load", "running", T0 + 5)
    short_run = database.insert_run("orders", "brief", T0 + 1, "running").insert_task("load", None)
    poller.poll_source(T0 + 10)
    long_run.update_task("load", state="failed", end_date=T0 + 20)
    short_run.start_next_try("load", "failed", T0 + 12, T0 + 13)
    database.insert_log_row(T0 + 13, "failed", "orders", run_id="brief", execution_date=T0 + 1)
    assert [run.tasks[0].state for run in poller.poll_source(T0 + 25)] == [TaskState.FAILED] * 2


@parametrize_schemas("3.4")
def test_late_committed_id_is_read_and_deleted_open_run_is_reported(database, poller, monkeypatch):
    monkeypatch.setattr(change_detection.AirflowChangeDetector, "scan_recent_runs", lambda *_: ())
    database.insert_dag("orders")
    database.insert_run("orders", "doomed", T0 - 2 * HOUR, "running", id=1)
    insert_successful_run(database, run_id="early", id=3)
    poller.poll_source(POLL_TIME)
    poller.close()
    insert_successful_run(database, run_id="late", fire_time=T0 - HOUR, id=2)
    database.delete_rows("dag_run", id=1)
    assert [run.key for run in poller.poll_source(POLL_TIME + 15)] == ["late"]
    assert poller.batches[0].vanished == (("orders", "doomed"),)


@parametrize_schemas("2.6", "3.4")
@pytest.mark.parametrize("restart", [False, True])
def test_unlogged_change_is_detected_by_the_scan(database, poller, monkeypatch, restart):
    monkeypatch.setattr(change_detection, "SCAN_BATCH_SIZE", 2)
    database.insert_dag("orders")
    old_run = insert_failed_run(database, fire_time=T0 - 5 * DAY)
    for hour in range(4):
        insert_successful_run(database, run_id=f"r{hour}", fire_time=T0 - hour * HOUR)
    poller.poll_source(POLL_TIME)
    if restart:
        poller.close()
    old_run.update_run(state="success", updated_at=POLL_TIME + 5)
    reported = [run for poll in range(1, 7) for run in poller.poll_source(POLL_TIME + 15 * poll)]
    assert [(run.key, run.state, len(run.failures)) for run in reported] == [("r", RunState.SUCCEEDED, 1)]


@parametrize_schemas("3.4")
def test_reused_ids_are_read_after_a_database_restore(database, poller):
    database.insert_dag("orders")
    database.insert_run("orders", "lost", T0 - HOUR, "running", id=1)
    poller.poll_source(POLL_TIME)
    database.delete_rows("dag_run")
    insert_successful_run(database, run_id="again", id=1)
    poller.poll_source(POLL_TIME + 15)
    assert list(poller.runs) == [("orders", "again")]


@parametrize_schemas("3.3-sqlite")
def test_history_loads_open_runs_then_newest_first_and_skips_expired_runs(database, poller, monkeypatch):
    monkeypatch.setattr(source.AirflowReader, "page_size", 2)
    database.insert_dag("orders")
    database.insert_run("orders", "stuck", T0 - 90 * DAY, "running", id=1)
    database.insert_run("orders", "long", T0 - 80 * DAY, end_date=T0, id=2)
    database.insert_run("orders", "expired", T0 - 70 * DAY, id=3)
    for day in range(4):
        database.insert_run("orders", f"day{day}", T0 - day * DAY, id=5_000_000 - day)
    poller.poll_source(POLL_TIME)
    keys = [{run.key for run in batch.runs} for batch in poller.batches if batch.runs]
    assert keys == [{"stuck", "day0", "day1"}, {"day2", "day3"}, {"long"}]
    assert (poller.batches[0].loaded_since, poller.batches[-1].loaded_since) == (T0 - DAY + 1, None)


@parametrize_schemas("2.6", "3.3-mariadb", "3.4")
def test_only_runs_that_the_scheduler_could_start_are_backlog(database, poller):
    database.insert_dag("orders", max_active_runs=2)
    database.insert_dag("paused", is_paused=True)
    first_run = database.insert_run("orders", "running", T0 - HOUR, "running")
    for name, fire_time in (("next", T0), ("held", T0 + 60)):
        database.insert_run("orders", name, fire_time, "queued")
    database.insert_run("orders", "future", T0 + DAY, "queued", queued_at=T0)
    database.insert_run("paused", "r", T0 - DAY, "queued")
    poller.poll_source(POLL_TIME)
    assert (poller.health.backlog, poller.health.backlog_since) == (1, T0 + 1)
    first_run.finish_run("success", POLL_TIME + 10)
    database.delete_rows("dag_run", run_id="next")
    poller.poll_source(POLL_TIME + 15)
    assert (poller.health.backlog, poller.health.backlog_since) == (1, POLL_TIME)


def test_health_has_pools_queues_and_last_heartbeat_of_a_dead_scheduler(database):
    database.insert_dag("orders")
    database.insert_rows("slot_pool", {"pool": "default_pool", "slots": -1}, {"pool": "narrow", "slots": 3})
    run = database.insert_run("orders", "r", T0, "running").insert_task(
        "a", "running", T0 + 5, pool="narrow", pool_slots=2
    )
    run.insert_task("b", "queued", pool="narrow", queued_dttm=T0 + 6).insert_task("c", "scheduled", pool="narrow")
    database.insert_rows("job", job_type="SchedulerJob", state="running", hostname="one", latest_heartbeat=T0)
    database.insert_rows("job", job_type="LocalTaskJob", state="running", hostname="two", latest_heartbeat=T0 + DAY)
    health = poll_new_source(database.url, T0 + DAY).health
    assert health.pools == (Pool("default_pool", None, 0, 0), Pool("narrow", 3, 3, 1))
    assert (health.tasks_running, health.tasks_queued, health.queued_since) == (1, 1, T0 + 6)
    assert (health.last_seen_time, [(server.host, server.alive) for server in health.servers]) == (T0, [("one", False)])


@parametrize_schemas("2.6", "2.10-mariadb", "3.0", "3.3-mariadb", "3.3-mysql8", "3.4")
def test_steady_state_poll_does_no_full_scan_of_growing_tables(database, poller):
    database.insert_dag("orders")
    database.insert_dag(
        "report",
        tasks=[build_operator("wait", reschedule=True)],
        links=[build_dependency("sensor", "orders", "report", "wait")],
    )
    runs = [database.build_run_row(f"dag{index % 50}", f"old{index}", T0 - 40 * DAY - index) for index in range(3000)]
    tasks = [database.build_task_row(run["dag_id"], run["run_id"], "load", "success", T0 - 40 * DAY) for run in runs]
    keys = [{name: task[name] for name in ("dag_id", "run_id", "task_id")} | {"ti_id": task["id"]} for task in tasks]
    database.insert_rows("dag_run", *runs)
    database.insert_rows("task_instance", *tasks)
    database.insert_rows("task_instance_history", *(key | {"task_instance_id": key["ti_id"]} for key in keys))
    for table in ("task_fail", "task_reschedule", "log"):
        database.insert_rows(table, *keys, event="running")
    poller.poll_source(T0 - 60)
    insert_failed_run(database).log_mark(T0 + 200, "failed")
    database.insert_log_row(T0, "running", "dag7", run_id="old7", execution_date=T0 - 40 * DAY - 7)
    database.insert_run("report", "r", T0, "failed").insert_task("wait", "failed", T0 + 95, T0 + 96).insert_poke(
        "wait", T0 + 4
    )
    database.insert_run("report", "open", T0 + 1, "running").insert_task("wait", "running", T0 + 5)
    tables = {"dag_run", "task_instance", "task_instance_history", "task_fail", "log"} & database.columns.keys()
    if database.version != (3, 0):  # Airflow 3.0 lacks the index, so the first sensor starts a scan by id
        tables.add("task_reschedule")
    assert len(query_plans.assert_no_scans(database.url, tables, lambda: poller.poll_source(POLL_TIME))) == 4
