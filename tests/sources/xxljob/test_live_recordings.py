"""Tests on the rows that real admins wrote in the scenario of tests/live/xxljob, against its driver's record."""

import json
import time
from datetime import datetime
from typing import NamedTuple

import pytest
import sqlalchemy as sa

from dev.testing.rows import create_granted_user_url
from dev.testing.servers import execute_sql
from dev.testing.xxljob import DISCARD_LATER, NO_EXECUTOR, READ_TIMED_OUT, TRIGGER_LABELS
from healthmon.analysis.replay import replay_history
from healthmon.config.settings import Settings
from healthmon.model.workflows import WorkflowState
from healthmon.utils.units import HOUR, MINUTE
from tests.support.alert_harness import AlertHarness
from tests.support.commands import run_json_command
from tests.support.polling import poll_once
from tests.support.recordings import load_recording, read_expected_results, read_manifest

LANGUAGES = {"2.4.2": "zh_CN", "3.4.2": "en", "3.5.0": "zh_TC"}


class XxlJobRecording(NamedTuple):
    version: str
    owner_url: str
    url: str  # of a user who has only the shipped grants
    manifest: dict
    expected_results: dict

    @property
    def recorded_time(self):
        return datetime.fromisoformat(self.manifest["recorded_at"]).timestamp()

    @property
    def fire_time(self):
        return self.expected_results["jobs"]["ods_orders"]["fire_times"][0]

    @property
    def source(self):
        return {"name": "jobs", "url": self.url, "timezone": self.manifest["timezone"]}

    def get_key(self, job_name):
        return str(self.expected_results["jobs"][job_name]["id"])


def load_version(server, version):
    name, url = f"xxljob-{version}-mysql", server.create_database()
    load_recording(url, name)
    return XxlJobRecording(
        version,
        url,
        create_granted_user_url(server, url, "xxljob-mysql.sql"),
        read_manifest(name),
        read_expected_results(name),
    )


def poll_recording(recording):
    return poll_once(recording.url, recording.recorded_time, timezone=recording.manifest["timezone"])


@pytest.fixture(scope="module", params=LANGUAGES)
def recording(request, mariadb):
    return load_version(mariadb, request.param)


@pytest.fixture(scope="module")
def poller(recording):
    return poll_recording(recording)


@pytest.fixture
def replay_messages(recording, monkeypatch):
    """Return a function that replays three hours with the given core jobs, and returns all messages but digests."""
    end_time = recording.fire_time + 3 * HOUR
    monkeypatch.setattr(time, "time", lambda: end_time)

    def replay_with_core_jobs(*job_names):
        config = {"sources": [recording.source], "core": [{"workflow": job_names}], "poll": 2}
        settings = Settings.model_validate(config | {"digest": {"timezone": "UTC"}})
        messages = replay_history(settings, recording.fire_time - MINUTE, end_time).messages
        return [message for message in messages if message.type != "digest"]

    return replay_with_core_jobs


def summarize_messages(messages):
    return [(message.type, incident.kind, incident.workflow) for message in messages for incident in message.incidents]


def test_each_run_has_the_recorded_key_origin_state_and_blocked_count(recording, poller):
    expected = {
        (str(job["id"]), str(run["attempts"][0]["log_id"])): (run["origin"], run["state"], run["blocked"])
        for job in recording.expected_results["jobs"].values()
        for run in job["runs"]
    }
    actual = {
        key: (run.origin, "open" if run.is_open else run.state, run.tasks_blocked) for key, run in poller.runs.items()
    }
    assert actual == expected
    assert not poller.warnings


def test_the_catalog_has_each_jobs_name_application_and_children(recording, poller):
    for name in recording.expected_results["jobs"]:
        workflow = poller.workflows[recording.get_key(name)]
        assert (workflow.name, workflow.project) == (name, recording.expected_results["application"])
    [link] = poller.workflows[recording.get_key("ods_orders")].links
    assert link.workflow == recording.get_key("dwd_orders")
    assert poller.source.description.startswith("3.5 layout" if recording.version == "3.5.0" else "2.3 to 3.4 layout")


def test_both_zones_are_derived_from_the_rows(recording, poller):
    assert poll_once(recording.url, recording.recorded_time).runs == poller.runs
    schedule = poller.workflows[recording.get_key("ods_orders")].active_schedule
    assert schedule.zone == recording.manifest["schedule_timezone"]


def test_the_admin_and_the_one_remaining_executor_are_alive(poller):
    assert [(server.role, server.alive) for server in poller.health.servers] == [("executor", True), ("admin", True)]
    assert poller.health.tasks_running == 2


def test_report_has_the_recorded_counts(recording, tmp_path):
    config_path = tmp_path / "healthmon.yaml"
    config_path.write_text(json.dumps({"sources": [recording.source]}))
    report = run_json_command("report", "--config", config_path, now=recording.recorded_time)
    rows = {row["workflow"]: row for row in report["workflows"]}
    for name, job in recording.expected_results["jobs"].items():
        row, expected = rows[name], job["expected_counts"]
        assert {state: row["runs"][state] for state in expected["runs"]} == expected["runs"], name
        assert row["tasks"] == expected["tasks"], name
        due_count = sum(fire_time <= recording.recorded_time for fire_time in job["fire_times"])
        missed_count = sum(run["state"] == "discarded" for run in job["runs"])
        actual_fires = [row["fires"][outcome] for outcome in ("on_time", "late", "missed", "unknown")]
        assert actual_fires == [due_count - missed_count, 0, missed_count, 0], name


def test_the_shipped_grants_exclude_every_secret_column(recording):
    secret_columns = [("log", "executor_param"), ("info", "executor_param"), ("info", "glue_source")]
    if recording.version == "3.5.0":
        secret_columns.append(("group", "access_token"))
    for table, column in secret_columns:
        with pytest.raises(sa.exc.OperationalError, match=f"denied .* for column '{column}'"):
            execute_sql(recording.url, f"select {column} from xxl_job_{table}")


def test_the_shipped_grants_are_sufficient_on_mysql_8(mysql8):
    recording = load_version(mysql8, "3.5.0")
    assert len(poll_recording(recording).runs) == sum(
        len(job["runs"]) for job in recording.expected_results["jobs"].values()
    )


def test_the_simulator_writes_the_recorded_trigger_types_and_dispatch_errors(recording):
    messages = [message for (message,) in execute_sql(recording.owner_url, "select trigger_msg from xxl_job_log")]
    labels = TRIGGER_LABELS[LANGUAGES[recording.version]]
    first_lines = {f"{labels['label']}：{labels[kind]}" for kind in ("cron", "manual", "retry", "parent")}
    assert {message.partition("<br>")[0] for message in messages} == first_lines
    if recording.version == "2.4.2":
        for error in (NO_EXECUTOR, DISCARD_LATER, READ_TIMED_OUT.partition("http")[0]):
            assert any(error in message for message in messages), error


def test_a_failed_parent_pages_once_for_its_core_descendants_and_its_rerun_recovers(recording, replay_messages):
    page, recovery = messages = replay_messages("ads_revenue")
    assert summarize_messages(messages) == [("page", "failed", "ods_orders"), ("recovery", "failed", "ods_orders")]
    assert sorted(page.incidents[0].affected) == ["ads_revenue", "dwd_orders"]
    assert page.at <= recording.expected_results["event_times"]["rerun"] <= recovery.at


def test_jobs_that_complete_after_a_retry_or_a_wait_do_not_page(replay_messages):
    assert replay_messages("retry_succeeds", "killed_and_retried", "serial_execution") == []


@pytest.mark.parametrize(
    ("job_name", "kind"),
    [
        *((name, "failed") for name in ("retries_exhausted", "timed_out", "result_lost", "sharded")),
        ("discard_later", "missed"),
    ],
)
def test_a_core_job_that_does_not_complete_pages_once(replay_messages, job_name, kind):
    assert summarize_messages(replay_messages(job_name)) == [("page", kind, job_name)]


def test_a_kill_in_the_console_does_not_page_at_once(recording, replay_messages):
    assert [message for message in replay_messages("killed") if message.at < recording.fire_time + HOUR] == []


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="a killed core run that nobody reruns never pages")
def test_a_killed_core_run_that_nobody_reruns_pages_as_incomplete(replay_messages):
    assert summarize_messages(replay_messages("killed")) == [("page", "incomplete", "killed")]


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="each job of an application with no executor opens its own incident"
)
def test_dispatch_failures_for_lack_of_an_executor_are_one_incident(recording, replay_messages):
    job_names = ("no_executor_a", "no_executor_b", "no_executor_c")
    messages = replay_messages(*job_names)
    assert len({incident.id for message in messages for incident in message.incidents}) == 1
    text = "\n".join(f"{message.title}\n{message.text}" for message in messages)
    assert all(name in text for name in (recording.expected_results["application"], *job_names))


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="stopping a core job's cron pages although its parent still starts it"
)
def test_a_stopped_core_job_that_its_parent_still_starts_is_not_disabled(recording, poller):
    parent, child = (poller.workflows[recording.get_key(name)] for name in ("parent_of_stopped", "stopped_child"))
    stop_time = recording.expected_results["event_times"]["stopped_child_stopped"]
    harness = AlertHarness(start=stop_time - MINUTE)
    harness.add_workflow(parent.key, schedule_periods=parent.schedule_periods, links=parent.links)
    harness.add_workflow(
        child.key, child.schedule_periods[0].schedule.expression, core=True, state=WorkflowState.ACTIVE
    )
    for run in poller.runs.values():
        if run.workflow in (parent.key, child.key):
            harness.put_run(run)
    harness.run_until(stop_time).update_workflow(child.key, state=child.state, schedule_periods=child.schedule_periods)
    assert summarize_messages(harness.run_until(stop_time + HOUR).list_messages()) == []
