"""Tests of `healthmon report` on recordings of real schedulers."""

from collections import Counter
from datetime import datetime

import pytest
import sqlalchemy as sa

from tests.support.commands import run_json_command
from tests.support.recordings import load_recording, read_expected_results

GRACE_SECONDS = 60
# Airflow 2 overwrites a DAG's definition, so fire times before its last edit are unknown.
EDITED_DAGS = {("airflow-2.10.5-postgresql", "edited_midway")}


def run_report_on_recording(postgres, recording, at, *options):
    url = postgres.create_database()
    load_recording(url, recording)
    return url, run_json_command("report", url, "--at", at, *options)


@pytest.fixture(scope="module", params=["airflow-2.10.5-postgresql", "airflow-3.4.1-postgresql"])
def airflow_report(request, postgres):
    reference = read_expected_results(request.param)
    _, report = run_report_on_recording(postgres, request.param, reference["recorded_at"])
    return request.param, reference, {row["workflow"]: row for row in report["workflows"]}


def test_run_counts_match_airflows_run_states(airflow_report):
    _, reference, rows = airflow_report
    assert rows.keys() == reference["dags"].keys()
    for name, dag in reference["dags"].items():
        states, runs = Counter(dag["runs_by_state"]), rows[name]["runs"]
        expected = states["success"], states["failed"], 0, states["running"] + states["queued"]
        assert (runs["succeeded"], runs["failed"], runs["killed"], runs["open"]) == expected, name


def test_task_counts_of_finished_runs_match_airflows_task_states(airflow_report):
    _, reference, rows = airflow_report
    for name, dag in reference["dags"].items():
        finished = [run for run in dag["runs"] if run["state"] in ("success", "failed")]
        states, tasks = sum((Counter(run["tasks_by_state"]) for run in finished), Counter()), rows[name]["tasks"]
        failed, blocked = states["failed"], states["upstream_failed"]
        if name == "trade_report":  # a sensor whose upstream failed is blocked; one that only timed out is failed
            upstream = {
                run["run_id"]: run.get("state_before", run["state"]) for run in reference["dags"]["coretrade"]["runs"]
            }
            inherited_count = sum(run["state"] == upstream[run["run_id"]] == "failed" for run in finished)
            assert inherited_count
            failed, blocked = failed - inherited_count, blocked + inherited_count
        assert (tasks["succeeded"], tasks["failed"], tasks["blocked"]) == (states["success"], failed, blocked), name


def test_misfire_counts_match_the_recorded_delays_and_fire_times_without_a_run(airflow_report):
    recording, reference, rows = airflow_report
    at = datetime.fromisoformat(reference["recorded_at"])
    for name, dag in reference["dags"].items():
        missed = [
            fire_time
            for fire_time in dag["due_without_run"]
            if "paused" not in fire_time["during"]
            and (at - datetime.fromisoformat(fire_time["due_at"])).total_seconds() >= GRACE_SECONDS
        ]
        delays = [
            run.get("first_start_delay_s", run["start_delay_s"])
            for run in dag["runs"]
            if run["run_type"] == "scheduled" and "paused" not in run["during"] and name != "nightly"  # a catch-up
        ]
        late_count = sum(delay > GRACE_SECONDS for delay in delays)
        expected = len(delays) - late_count, late_count, 0 if (recording, name) in EDITED_DAGS else len(missed), 0
        fire_counts = rows[name]["fires"]
        assert (
            fire_counts["on_time"],
            fire_counts["late"],
            fire_counts["missed"],
            fire_counts["unknown"],
        ) == expected, name


def test_a_clear_and_a_manual_state_change_do_not_erase_failures(airflow_report):
    coretrade = airflow_report[2]["coretrade"]
    assert coretrade["core"]
    assert coretrade["runs"]["recovered"] == 2
    assert coretrade["failure_rate"] == round(4 / 15, 4)


def test_a_backlog_is_late_and_not_missed(postgres):
    at = "2023-12-16T00:00:00+08:00"
    _, report = run_report_on_recording(postgres, "dolphinscheduler-3.2.0-backlog", at, "--timezone", "Asia/Shanghai")
    assert report["totals"]["runs"]["succeeded"] == 57
    assert report["totals"]["fires"] == {"due": 48, "on_time": 0, "late": 48, "missed": 0, "unknown": 0}


def test_renamed_workflows_keep_their_runs(postgres):
    reference = read_expected_results("dolphinscheduler-qdata")
    _, report = run_report_on_recording(postgres, "dolphinscheduler-qdata", reference["at"], "--window", "30d")
    actual_rows = [
        {key: (row | row["runs"])[key] for key in reference["workflows"][0]}
        for row in report["workflows"]
        if any(row["runs"].values())
    ]
    assert sorted(actual_rows, key=lambda row: row["key"]) == sorted(reference["workflows"], key=lambda row: row["key"])
    assert report["totals"]["fires"] == {"due": 8, "on_time": 1, "late": 7, "missed": 0, "unknown": 0}


def test_sub_workflows_count_under_their_own_names(postgres):
    recording = "dolphinscheduler-3.2.2-subworkflows"
    url, report = run_report_on_recording(postgres, recording, "2025-09-23T11:40:17+08:00", "--window", "30d")
    query = "select process_definition_code::text, count(*) from t_ds_process_instance group by 1"
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        expected = dict(connection.execute(sa.text(query)).all())
    assert {row["key"]: row["runs"]["succeeded"] for row in report["workflows"] if row["runs"]["succeeded"]} == expected
    assert report["totals"]["fires"]["due"] == 1
