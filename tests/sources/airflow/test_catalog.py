"""Tests of DAG pauses, edits, import errors and deletions."""

import json

import pytest

from healthmon.model.workflows import Dialect, Link, LinkKind, ScheduleState, WorkflowState
from healthmon.utils.units import DAY, HOUR
from tests.sources.airflow.metadata import (
    DAG_CREATED_AT,
    POLL_TIME,
    T0,
    build_cron_timetable,
    insert_failed_run,
    insert_successful_run,
    parametrize_schemas,
    poll_new_source,
)

ON, OFF, PAUSED, UNVERIFIED = ScheduleState.ON, ScheduleState.OFF, ScheduleState.PAUSED, ScheduleState.UNVERIFIED
IMPORT_TRACEBACK = "Traceback (most recent call last):\n  File ...\nImportError: no helper\n"


def list_schedule_states(workflow):
    return [(period.since, period.state) for period in workflow.schedule_periods]


def read_orders_workflow(database, **settings):
    return poll_new_source(database.url, POLL_TIME, **settings).workflows["orders"]


def simulate_import_error(database, dag_id="orders"):
    database.update_rows("dag", {"dag_id": dag_id}, has_import_errors=True, is_active=False, is_stale=True)
    file = f"/dags/{dag_id}.py" if database.version < (3, 0) else f"{dag_id}.py"
    database.insert_rows("import_error", filename=file, bundle_name="dags", stacktrace=IMPORT_TRACEBACK)
    if database.version < (3, 0):
        database.delete_rows("serialized_dag", dag_id=dag_id)


def test_dag_has_first_owner_tags_producer_links_and_run_url(database):
    database.insert_dag("orders")
    database.insert_rows("dag_tag", {"name": "core"}, {"name": "交易"}, dag_id="orders")
    for asset_term in ("dataset", "asset"):
        database.insert_rows(f"task_outlet_{asset_term}_reference", {"dag_id": "ods"}, {"dag_id": "orders"})
        database.insert_rows(f"dag_schedule_{asset_term}_reference", dag_id="orders")
    dag = read_orders_workflow(database, ui="https://airflow.example.com/")
    run_path = "grid?dag_run_id={run}" if database.version < (3, 0) else "runs/{run}"
    assert (dag.project, dag.owner, dag.tags) == ("trade", "trade", ("core", "交易"))
    assert dag.links == (Link(LinkKind.STARTED_BY, "ods"),)
    assert dag.run_url == f"https://airflow.example.com/dags/orders/{run_path}"
    assert list_schedule_states(dag) == [(DAG_CREATED_AT, UNVERIFIED if database.version == (2, 6) else ON)]


@parametrize_schemas("2.10-mariadb")
@pytest.mark.parametrize(
    ("pause", "unpause"),
    [
        (("cli_dag_pause", "{}"), ("cli_dag_unpause", "{}")),
        (("api.patch_dag", '{"is_paused": true}'), ("patch_dag", '{"is_paused": false, "method": "PATCH"}')),
        (("paused", "[('is_paused', 'false'), ('dag_id', 'orders')]"), ("paused", "[('is_paused', 'true')]")),
        (("paused", "[('dag_id', 'orders'), ('is_paused', True)]"), ("paused", '{"is_paused": false}')),
        (("patch_dag", '{"scheduling_state": "draining"}'), ("patch_dag", '{"scheduling_state": "active"}')),
    ],
)
def test_each_pause_event_format_sets_the_pause_time(database, poller, pause, unpause):
    database.insert_dag("orders")
    poller.poll_source(T0 - 1)
    database.insert_log_row(T0, pause[0], "orders", pause[1])
    database.update_rows("dag", {}, is_paused=True)
    poller.poll_source(T0 + 1)
    assert poller.workflows["orders"].state is WorkflowState.PAUSED
    database.insert_log_row(T0 + 600, unpause[0], "orders", unpause[1])
    database.update_rows("dag", {}, is_paused=False)
    poller.poll_source(POLL_TIME)
    assert list_schedule_states(poller.workflows["orders"]) == [(DAG_CREATED_AT, ON), (T0, PAUSED), (T0 + 600, ON)]


@parametrize_schemas("3.4")
def test_pause_without_log_event_gives_an_off_period(database):
    database.insert_dag("orders", is_paused=True)
    assert list_schedule_states(read_orders_workflow(database)) == [(DAG_CREATED_AT, OFF)]
    database.update_rows("dag", {}, is_paused=False)
    database.insert_log_row(T0 - DAY, "cli_dag_unpause", "orders")
    assert list_schedule_states(read_orders_workflow(database)) == [(DAG_CREATED_AT, OFF), (T0 - DAY, ON)]


@parametrize_schemas("3.4")
def test_pause_without_unpause_event_ends_at_the_next_scheduled_run(database):
    database.insert_dag("orders")
    database.insert_log_row(T0 - DAY, "cli_dag_pause", "orders")
    assert list_schedule_states(read_orders_workflow(database))[-1] == (T0 - DAY, UNVERIFIED)
    insert_successful_run(database)
    assert list_schedule_states(read_orders_workflow(database))[-2:] == [(T0 - DAY, OFF), (T0 + 1, ON)]


@parametrize_schemas("3.4")
def test_period_before_a_truncated_log_is_unverified(database):
    database.insert_dag("orders")
    database.insert_log_row(T0 - DAY, "cli_scheduler", None, id=900_000)
    assert list_schedule_states(read_orders_workflow(database)) == [(DAG_CREATED_AT, UNVERIFIED), (T0 - DAY, ON)]


@parametrize_schemas("2.10-mariadb", "3.0")
def test_edit_starts_a_new_schedule_period_and_unchanged_dag_is_reused(database, poller):
    database.insert_dag("orders")
    database.insert_dag("steady")
    poller.poll_source(T0)
    unchanged_workflow = poller.workflows["steady"]
    database.insert_dag_version("orders", build_cron_timetable("30 * * * *"), timestamp=T0 + 60)
    poller.poll_source(POLL_TIME)
    periods = [(period.since, period.schedule.expression) for period in poller.workflows["orders"].schedule_periods]
    assert periods == [(DAG_CREATED_AT, "0 * * * *")] * (database.version >= (3, 0)) + [(T0 + 60, "30 * * * *")]
    assert poller.workflows["steady"] is unchanged_workflow


def test_import_error_marks_dag_broken_and_keeps_its_schedule_until_file_deletion(database, poller):
    database.insert_dag("orders")
    poller.poll_source(T0)
    periods = poller.workflows["orders"].schedule_periods
    simulate_import_error(database)
    poller.poll_source(T0 + 60)
    dag = poller.workflows["orders"]
    assert (dag.state, dag.import_error, dag.schedule_periods) == (
        WorkflowState.BROKEN,
        "ImportError: no helper",
        periods,
    )
    database.delete_rows("import_error")
    poller.poll_source(T0 + 120)
    assert (poller.workflows["orders"].state, poller.workflows["orders"].active_schedule) == (
        WorkflowState.DELETED,
        None,
    )


@parametrize_schemas("2.10-mariadb")
@pytest.mark.parametrize(
    ("hour", "other_zone", "zone"),
    [(8, "UTC", "UTC"), (0, "Asia/Shanghai", "Asia/Shanghai"), (0, "UTC", None), (8, "Europe/London", None)],
)
def test_broken_airflow_2_dag_has_a_schedule_only_if_runs_identify_the_timezone(database, hour, other_zone, zone):
    database.insert_dag("neighbour", build_cron_timetable("0 0 * * *", zone=other_zone))
    database.insert_dag("orders", schedule_interval=json.dumps("0 8 * * *"), next_dagrun_create_after=T0 + hour * HOUR)
    for days in (1, 2, 9):  # the oldest may have followed a weekly schedule
        database.insert_run("orders", f"r{days}", T0 + hour * HOUR - days * DAY)
    simulate_import_error(database)
    periods = [(period.since, period.schedule.zone) for period in read_orders_workflow(database).schedule_periods]
    assert periods == ([(T0 + hour * HOUR - 2 * DAY, zone)] if zone else [])


@parametrize_schemas("2.6")
def test_a_broken_dag_on_airflow_2_keeps_its_timedelta(database):
    delta = {"type": "timedelta", "attrs": {"days": 0, "seconds": 90, "microseconds": 0}}
    database.insert_dag("orders", schedule_interval=json.dumps(delta), next_dagrun_create_after=T0 + 90)
    database.insert_run("orders", "r", T0)
    simulate_import_error(database)
    [period] = read_orders_workflow(database).schedule_periods
    assert (period.since, period.schedule.dialect, period.schedule.expression) == (T0, Dialect.RATE, "90s")


@parametrize_schemas("2.6", "3.4")
def test_runs_without_a_dag_row_belong_to_a_deleted_workflow(database):
    insert_failed_run(database)
    poller = poll_new_source(database.url, POLL_TIME)
    assert (poller.workflows["orders"].state, len(poller.runs)) == (WorkflowState.DELETED, 1)


@parametrize_schemas("3.4")
def test_invalid_document_and_unknown_state_give_warnings_and_other_rows_are_read(database):
    database.insert_dag("orders")
    database.insert_dag("fine")
    database.update_rows("serialized_dag", {"dag_id": "orders"}, data_compressed=b"not zlib")
    insert_successful_run(database)
    database.insert_run("fine", "odd", T0, "hibernating", end_date=T0 + 5)
    poller = poll_new_source(database.url, POLL_TIME)
    document_warning, state_warning = poller.batches[0].warnings
    assert "DAG 'orders': cannot parse its serialized_dag row" in document_warning
    assert "'hibernating'" in state_warning
    assert poller.workflows["orders"].active_schedule.dialect is Dialect.UNKNOWN
    assert poller.workflows["fine"].active_schedule.dialect is Dialect.AIRFLOW
    assert list(poller.runs) == [("orders", "r")]


def test_a_password_in_an_import_error_is_redacted_before_truncation(database, poller):
    database.insert_dag("orders")
    simulate_import_error(database)
    for padding_length in range(0, 400, 7):
        trace = f"Traceback\nValueError: {'x' * padding_length} 'postgres//etl:hunter2hunter2@dwh/prod'"
        database.update_rows("import_error", {}, stacktrace=trace)
        poller.poll_source(T0 + 60 * padding_length)
        assert "etl:h" not in poller.workflows["orders"].import_error
        assert poller.workflows["orders"].import_error.startswith("ValueError")
