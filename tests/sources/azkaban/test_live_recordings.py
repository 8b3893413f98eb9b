"""Tests of the source, `report` and `replay` on the rows that real solo servers wrote in the live scenario."""

import gzip
import json
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from dev.testing.azkaban import build_job_rows
from dev.testing.servers import execute_sql
from healthmon.cli.app import app
from healthmon.indicators.runs import find_root_cause_task
from healthmon.model.runs import TaskState
from healthmon.model.workflows import WorkflowState
from healthmon.schedules import build_timetable
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.live.azkaban.counts import count_fire_times, count_runs, count_tasks
from tests.support.alert_harness import DAILY, AlertHarness, parse_test_time
from tests.support.polling import poll_once
from tests.support.recordings import load_recording, read_expected_results, read_manifest

RECORDINGS = ("azkaban-3.90.0-mysql", "azkaban-4.0.0-mysql")
CORE_FLOWS = (
    *("trade", "retry_success", "tolerated_failure", "branch", "embedded_branch", "unused_fallback", "used_fallback"),
    *("failure_after_fallback", "failure_before_join", "failure_before_cleanup", "ineffective_retry", "flow_sla"),
)


def format_time(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


def decode_blob(blob):
    return json.loads(gzip.decompress(blob))


def run_command(current_time, *arguments):
    """Return the JSON output of a command that runs at `current_time`. Commands evaluate no later time."""
    with patch("time.time", return_value=current_time):
        result = CliRunner().invoke(app, [*map(str, arguments), "--format", "json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_replay(directory, url, core_flows, since, until):
    """Return the message types and incidents that a replay sends, by workflow name."""
    config = {"sources": [{"name": "azkaban", "url": url}], "core": [{"workflow": flow} for flow in core_flows]}
    config_path = directory / "healthmon.yaml"
    config_path.write_text(json.dumps(config | {"poll": "5s"}))
    replay = run_command(until, "replay", "--config", config_path, "--since", format_time(since))
    notifications = {}
    for message in replay["messages"]:
        if message["type"] != "digest":
            for incident in message["incidents"]:
                notification = message["type"], incident["kind"], incident["task"]
                notifications.setdefault(incident["workflow"], []).append(notification)
    return notifications


@pytest.fixture(scope="module", params=RECORDINGS)
def recording(request, mariadb):
    url = mariadb.create_database()
    load_recording(url, request.param)
    end_time = datetime.fromisoformat(read_manifest(request.param)["recorded_at"]).timestamp()
    poller = poll_once(url, end_time)
    return SimpleNamespace(
        name=request.param,
        url=url,
        end_time=end_time,
        expected_results=read_expected_results(request.param),
        poller=poller,
        workflows={workflow.name: workflow for workflow in poller.workflows.values()},
    )


@pytest.fixture(scope="module")
def notifications(recording, tmp_path_factory):
    # The rate limit delays the fourth page by five minutes.
    since, until = recording.expected_results["fire_time"] - MINUTE, recording.end_time + 10 * MINUTE
    return run_replay(tmp_path_factory.mktemp("replay"), recording.url, CORE_FLOWS, since, until)


def test_runs_have_the_outcomes_and_times_that_the_driver_recorded(recording):
    assert len(recording.poller.runs) == len(recording.expected_results["executions"])
    for execution in recording.expected_results["executions"]:
        run, outcome = recording.poller.get_run(execution["execution_id"]), execution["expected"]["outcome"]
        assert run.state == ("running" if outcome == "open" else outcome), execution["flow"]
        expected_times = execution["submit_time"], execution["start_time"], execution["end_time"]
        assert (run.submitted, run.started, run.ended) == expected_times, execution["flow"]
    assert not recording.poller.warnings


def test_only_the_root_cause_is_an_unhandled_failure(recording):
    for execution in recording.expected_results["executions"]:
        run, root_cause = recording.poller.get_run(execution["execution_id"]), execution["expected"]["root_cause"]
        unhandled_jobs = [task.name for task in run.tasks if task.state is TaskState.FAILED and not task.handled]
        assert unhandled_jobs == ([root_cause] if root_cause else []), execution["flow"]
        if root_cause:
            assert find_root_cause_task(run).name == root_cause


def test_origins_are_known_unless_a_3x_schedule_was_removed(recording):
    mismatches = [
        execution["flow"]
        for execution in recording.expected_results["executions"]
        if recording.poller.get_run(execution["execution_id"]).origin != execution["expected"]["origin"]
    ]
    assert mismatches == (["removed_schedule"] if recording.name.startswith("azkaban-3.") else [])


def test_old_runs_have_the_same_counts_as_recent_ones(recording):
    def get_counts(poller):
        return {
            key: (run.state, run.tasks_succeeded, run.tasks_failed, run.tasks_retried, run.tasks_blocked)
            for key, run in poller.runs.items()
        }

    assert get_counts(poll_once(recording.url, recording.end_time + 5 * DAY)) == get_counts(recording.poller)


def test_execution_reset_to_ready_is_not_backlog(recording):
    assert execute_sql(recording.url, "select flow_id from execution_flows where status = 10") == [("still_ready",)]
    health = recording.poller.health
    assert (health.backlog, health.tasks_running, health.tasks_queued) == (0, 3, 0)
    assert [(server.role, server.alive) for server in health.servers] == [("executor", True)]


def test_workflow_states_follow_locks_and_schedules(recording):
    workflows = recording.workflows
    assert workflows.keys() == {execution["flow"] for execution in recording.expected_results["executions"]} | {
        "annual"
    }
    paused = {name for name, workflow in workflows.items() if workflow.state is WorkflowState.PAUSED}
    assert paused == {"locked", "expired_schedule"}
    assert {name for name, workflow in workflows.items() if not workflow.active_schedule} == paused | {
        "removed_schedule"
    }


def test_next_fire_times_equal_those_of_the_server(recording):
    """The 4.0.0 server had the time zone GMT+8, and the 3.90.0 server America/Los_Angeles."""
    expected, actual = {}, {}
    for (blob,) in execute_sql(recording.url, "select data from triggers"):
        trigger = decode_blob(blob)
        flow = trigger["actions"][0]["actionJson"]["flowName"]
        if schedule := recording.workflows[flow].active_schedule:
            expected[flow] = int(trigger["triggerCondition"]["nextCheckTime"]) / 1000
            actual[flow] = build_timetable(schedule).find_next_time(recording.end_time)
    assert {"annual", "periodic", "trade"} <= expected.keys()
    assert actual == expected


def test_simulator_writes_the_same_job_rows_as_the_server(recording):
    columns = ("exec_id", "job_id", "attempt", "status", "start_time", "end_time")
    simulated_rows = []
    for exec_id, flow, blob in execute_sql(recording.url, "select exec_id, flow_id, flow_data from execution_flows"):
        execution = {"exec_id": exec_id, "project_id": 1, "version": 1, "flow_id": flow}
        simulated_rows += build_job_rows(execution, decode_blob(blob)["nodes"])
    server_rows = execute_sql(recording.url, f"select {', '.join(columns)} from execution_jobs")
    assert sorted(tuple(row[column] for column in columns) for row in simulated_rows) == sorted(map(tuple, server_rows))


def test_report_equals_the_record_of_the_driver(recording):
    report = run_command(recording.end_time, "report", recording.url)
    rows = {row["workflow"]: row for row in report["workflows"]}
    assert rows.keys() == recording.workflows.keys()
    for flow, row in rows.items():
        expected_runs = count_runs(recording.expected_results, flow)
        assert {outcome: row["runs"][outcome] for outcome in expected_runs} == expected_runs, flow
        assert row["tasks"] == count_tasks(recording.expected_results, flow), flow
        if flow not in ("removed_schedule", "locked"):  # The database keeps no history of schedules or locks.
            assert row["fires"] == count_fire_times(recording.expected_results, flow), flow


def test_replay_pages_for_failures_and_not_for_branches(notifications):
    expected = {
        "trade": [("page", "failed", "ods"), ("recovery", "failed", "ods")],
        "failure_after_fallback": [("page", "failed", "publish")],
        "failure_before_join": [("page", "failed", "load")],
        "flow_sla": [("page", "failed", "load")],
    }
    tested_separately = ("failure_before_cleanup", "ineffective_retry")
    assert {flow: sent for flow, sent in notifications.items() if flow not in tested_separately} == expected


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="a SUCCEEDED execution counts as a completion despite an unhandled job failure",
)
@pytest.mark.parametrize(("flow", "job"), [("failure_before_cleanup", "load"), ("ineffective_retry", "pull")])
def test_succeeded_execution_with_unhandled_failure_pages_without_recovery(notifications, flow, job):
    assert [(message_type, task) for message_type, _, task in notifications.get(flow, [])] == [("page", job)]


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="a killed execution of a core flow never pages, even if nobody reruns it"
)
def test_killed_execution_without_rerun_pages_as_incomplete(mariadb, tmp_path):
    url, expected_results = mariadb.create_database(), read_expected_results(RECORDINGS[-1])
    load_recording(url, RECORDINGS[-1])
    # The other schedules are hourly, so their fire times after the recording would look like an outage.
    execute_sql(url, f"delete from triggers where trigger_id != {expected_results['schedule_ids']['manual_kill']}")
    notifications = run_replay(
        tmp_path, url, ["manual_kill"], expected_results["fire_time"] - 60, expected_results["fire_time"] + 4 * HOUR
    )
    assert [notification[:2] for notification in notifications.get("manual_kill", [])] == [("page", "incomplete")]


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="a core flow whose schedule was removed is not reported as disabled"
)
def test_removed_schedule_pages_as_disabled(recording):
    removed = recording.workflows["removed_schedule"]
    harness = AlertHarness()
    harness.add_workflow("nightly", DAILY, core=True)
    harness.add_run_history("nightly")
    harness.add_run("nightly", parse_test_time("0:00"))
    harness.run_until(parse_test_time("1:00"))
    harness.update_workflow("nightly", state=removed.state, schedule_periods=removed.schedule_periods)
    messages = harness.run_until(parse_test_time("3:00")).list_messages()
    assert [(message.type, message.incidents[0].kind) for message in messages] == [("page", "disabled")]
