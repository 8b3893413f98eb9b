"""Tests on rows that real Airflow 2.10.5 and 3.4.1 wrote, with expected values from Airflow's own models."""

from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest
import sqlalchemy as sa

from dev.testing.servers import execute_sql
from healthmon.errors import SourceError
from healthmon.model.health import Pool
from healthmon.model.runs import Origin, Role, RunState, TaskState
from healthmon.model.workflows import Dialect, Link, LinkKind, ScheduleState, WorkflowState
from healthmon.schedules import build_timetable
from healthmon.utils.units import DAY
from tests.sources.airflow.metadata import poll_new_source
from tests.support.recordings import load_recording, read_expected_results, read_manifest

GRANTS_DIRECTORY = Path(__file__).parents[3] / "deploy" / "grants"
STATES = {"success": RunState.SUCCEEDED, "failed": RunState.FAILED, "running": RunState.RUNNING}


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


class AirflowRecording:
    def __init__(self, name, url):
        self.name, self.url = name, url
        load_recording(url, name)
        self.expected_dags, self.events = read_expected_results(name)["dags"], read_manifest(name)["events"]
        self.recorded_at = parse_timestamp(read_manifest(name)["recorded_at"])
        self.poller = poll_new_source(url, self.recorded_at)

    def get_runs(self, dag_id):
        return [run for run in self.poller.runs.values() if run.workflow == dag_id]

    def get_run_for_action(self, action):
        [event] = [event for event in self.events if event["action"] == action]
        return self.poller.runs[event["dag_id"], event["run_id"]], event


@pytest.fixture(scope="module", params=["airflow-2.10.5-postgresql", "airflow-3.4.1-postgresql"])
def recording(request, postgres):
    return AirflowRecording(request.param, postgres.create_database())


def test_run_states_and_task_counts_match_airflow(recording):
    expected = {(dag_id, run["run_id"]): run for dag_id, dag in recording.expected_dags.items() for run in dag["runs"]}
    assert recording.poller.runs.keys() == expected.keys()
    for key, expected_values in expected.items():
        run, tasks = recording.poller.runs[key], Counter(expected_values["tasks_by_state"])
        assert run.state is STATES[expected_values["state"]], key
        if expected_values["run_type"] == "scheduled":
            assert run.fire_time == pytest.approx(parse_timestamp(expected_values["due_at"]), abs=0.001), key
        if not run.is_open:
            blocked_sensor_count = sum(task.role is Role.WAIT and task.state is TaskState.BLOCKED for task in run.tasks)
            counts = (
                run.tasks_succeeded,
                run.tasks_failed + blocked_sensor_count,
                run.tasks_blocked - blocked_sensor_count,
            )
            assert counts == (tasks["success"], tasks["failed"], tasks["upstream_failed"]), key


def test_the_catalog_has_each_dag_with_its_tags_owner_and_links(recording):
    workflows = recording.poller.workflows
    assert {
        key: (sorted(dag["tags"]), dag["owners"], dag["paused"]) for key, dag in recording.expected_dags.items()
    } == {key: (list(dag.tags), dag.project, dag.state is WorkflowState.PAUSED) for key, dag in workflows.items()}
    assert {key: dag.links for key, dag in workflows.items() if dag.links} == {
        "trade_report": (Link(LinkKind.WAITS_FOR, "coretrade"),),
        "asset_consumer": (Link(LinkKind.STARTED_BY, "coretrade"),),
        "asset_waits_for_two": (Link(LinkKind.STARTED_BY, "coretrade"),),
    }
    assert not any(batch.warnings for batch in recording.poller.batches)


def test_fire_times_without_a_run_match_the_recorded_misfires(recording):
    for dag_id, expected_values in recording.expected_dags.items():
        periods, run_fire_times = (
            recording.poller.workflows[dag_id].schedule_periods,
            {run.fire_time for run in recording.get_runs(dag_id)},
        )
        if not periods or periods[0].schedule.dialect is Dialect.RATE:
            continue
        end_times = [period.since for period in periods[1:]] + [recording.recorded_at]
        fire_times = {
            fire
            for period, end in zip(periods, end_times, strict=True)
            if period.state is ScheduleState.ON
            for fire in build_timetable(period.schedule).list_times(period.since, end)
        }
        expected_misfires = {
            parse_timestamp(fire["due_at"])
            for fire in expected_values["due_without_run"]
            if "paused" not in fire["during"]
        }
        if dag_id == "edited_midway" and "2.10" in recording.name:
            expected_misfires = set()  # the schedule with the misfires was overwritten
        assert fire_times - run_fire_times == expected_misfires, dag_id


def test_dag_with_import_error_is_broken_and_keeps_its_active_schedule(recording):
    dag = recording.poller.workflows["breaks_midway"]
    assert (dag.state, dag.import_error) == (
        WorkflowState.BROKEN,
        "ModuleNotFoundError: No module named 'removed_helper'",
    )
    assert dag.active_schedule.expression == "* * * * *"


def test_a_cleared_run_keeps_its_failure_and_its_first_start(recording):
    run, event = recording.get_run_for_action("clear")
    [failure] = run.failures
    assert run.started - run.fire_time < 10
    assert failure.task.name == "ods"
    assert failure.ended == pytest.approx(parse_timestamp(event["before"]["end_date"]), abs=3)
    assert failure.replaced == pytest.approx(parse_timestamp(event["at"]), abs=2)
    assert failure.replaced <= run.restarted <= min(task.started for task in run.tasks)
    assert not run.partial


def test_a_run_marked_as_a_success_keeps_its_failure(recording):
    run, event = recording.get_run_for_action("mark_success")
    [failure] = run.failures
    assert (failure.task.name, run.partial) == ("ods", True)
    assert failure.ended == pytest.approx(parse_timestamp(event["before"]["end_date"]), abs=0.001)
    assert Counter(run.workflow for run in recording.poller.runs.values() if run.failures) == {"coretrade": 2}


def test_only_the_past_fire_time_of_a_new_dag_is_catch_up(recording):
    assert [run.workflow for run in recording.poller.runs.values() if run.origin is Origin.CATCH_UP] == ["nightly"]


def test_sensor_is_blocked_if_and_only_if_its_upstream_run_failed(recording):
    failed_keys = {run.key for run in recording.get_runs("coretrade") if run.failures or run.state is RunState.FAILED}
    reports = [run for run in recording.get_runs("trade_report") if run.state is RunState.FAILED]
    assert len(reports) >= 3
    for run in reports:
        [sensor] = [task for task in run.tasks if task.role is Role.WAIT]
        assert sensor.state is (TaskState.BLOCKED if run.key in failed_keys else TaskState.FAILED)
        assert run.wait_intervals == ((sensor.started, sensor.ended),)
        assert sensor.ended - sensor.started > 120


def test_a_failure_before_an_all_done_task_is_handled(recording):
    failures = {
        (run.workflow, task.handled)
        for run in recording.poller.runs.values()
        for task in run.tasks
        if task.state is TaskState.FAILED
    }
    assert {dag_id for dag_id, handled in failures if handled} - {"branching"} == {"masked_failure"}
    assert ("coretrade", False) in failures


def test_health_shows_a_live_scheduler_and_a_full_pool(recording):
    health = recording.poller.health
    assert 0 < recording.recorded_at - health.last_seen_time < 10
    assert all(server.alive for server in health.servers)
    assert Pool("one_slot", 1, 1, 1) in health.pools
    assert (health.tasks_running, health.tasks_queued, health.backlog) == (2, 0, 0)


def test_runs_counted_in_sql_have_the_same_counts(recording):
    def get_task_counts(poller):
        return {
            key: (
                run.tasks_succeeded,
                run.tasks_failed,
                run.tasks_retried,
                run.tasks_blocked,
                run.failures,
                run.wait_intervals,
            )
            for key, run in poller.runs.items()
        }

    assert get_task_counts(poll_new_source(recording.url, recording.recorded_at + 2 * DAY)) == get_task_counts(
        recording.poller
    )


def round_floats(value):
    """Convert the floats in `value` to integer microseconds, because servers differ in a timestamp's last bit."""
    if isinstance(value, dict):
        return {key: round_floats(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [round_floats(item) for item in value]
    if hasattr(value, "__struct_fields__"):
        return {name: round_floats(getattr(value, name)) for name in value.__struct_fields__ if name != "database"}
    return round(value * 1e6) if isinstance(value, float) else value


def build_comparable_snapshot(poller):
    return round_floats((poller.runs, poller.workflows, poller.health))


def test_sqlite_results_match_postgresql(recording, tmp_path):
    sqlite_recording = AirflowRecording(recording.name, f"sqlite:///{tmp_path}/airflow.db")
    assert build_comparable_snapshot(sqlite_recording.poller) == build_comparable_snapshot(recording.poller)


def build_healthmon_user_url(url):
    return sa.make_url(url).set(username="healthmon", password="secret").render_as_string(hide_password=False)


@pytest.mark.parametrize("backend", ["mariadb", "mysql8"])
def test_mysql_results_match_with_the_provided_grants(recording, backend, request):
    url = request.getfixturevalue(backend).create_database()
    load_recording(url, recording.name)
    grants = [grant for (grant,) in execute_sql(url, (GRANTS_DIRECTORY / "airflow-mysql.sql").read_text())]
    execute_sql(url, "drop user if exists healthmon", "create user healthmon identified by 'secret'", *grants)
    assert build_comparable_snapshot(
        poll_new_source(build_healthmon_user_url(url), recording.recorded_at)
    ) == build_comparable_snapshot(recording.poller)
    with pytest.raises(sa.exc.OperationalError, match="denied"):
        execute_sql(build_healthmon_user_url(url), "select conf from dag_run")


def test_postgresql_results_match_with_the_provided_grants_and_a_missing_grant_is_reported(recording):
    if not execute_sql(recording.url, "select 1 from pg_roles where rolname = 'healthmon'"):
        execute_sql(recording.url, "create role healthmon")
    execute_sql(
        recording.url,
        "alter role healthmon login password 'secret'",
        (GRANTS_DIRECTORY / "airflow-postgresql.sql").read_text(),
    )
    url = build_healthmon_user_url(recording.url)
    assert build_comparable_snapshot(poll_new_source(url, recording.recorded_at)) == build_comparable_snapshot(
        recording.poller
    )
    with pytest.raises(sa.exc.ProgrammingError, match="denied"):
        execute_sql(url, "select conf from dag_run")

    execute_sql(recording.url, "revoke select on job, slot_pool from healthmon")
    health = poll_new_source(url, recording.recorded_at).health
    assert (health.last_seen_time, health.servers, health.pools) == (None, (), ())
    execute_sql(recording.url, "revoke select (max_tries) on task_instance from healthmon")
    with pytest.raises(SourceError, match=r"task_instance\.max_tries that this user may read; GRANT SELECT"):
        poll_new_source(url, recording.recorded_at)
    execute_sql(recording.url, "drop owned by healthmon")
