"""Tests of `healthmon serve` against a real Azkaban solo server.

The scenario takes about five minutes.
"""

import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from dev.testing.servers import execute_sql, wait_until
from tests.live.azkaban.counts import count_fire_times, count_runs, count_tasks
from tests.live.azkaban.flows import ANNUAL_FLOW, FLOWS
from tests.live.azkaban.recording import save_recording
from tests.live.azkaban.scenario import AzkabanScenario
from tests.live.monitoring import POLL_SECONDS, grant_shipped_privileges, start_monitoring

CORE_FLOWS = (
    *("trade", "retry_success", "tolerated_failure", "branch", "used_fallback", "manual_kill"),
    *("failure_before_cleanup", "ineffective_retry", "removed_schedule"),
)
# `report` has no stored state, and the database no longer shows that these schedules were enabled at the fire time.
FLOWS_WITHOUT_SCHEDULE_HISTORY = ("removed_schedule", "locked")


def list_notifications(monitoring, flow):
    """Return the message type and the incident of each webhook message about `flow`."""
    return [
        (message["type"], incident)
        for message in monitoring.webhook.messages
        for incident in message["incidents"]
        if incident["workflow"] == flow
    ]


def list_message_types(monitoring, flow):
    return [message_type for message_type, _ in list_notifications(monitoring, flow)]


@pytest.fixture(scope="module")
def live(installation, client, tmp_path_factory):
    """Run the scenario up to the point where three executions are open, with the monitoring still running."""
    directory = tmp_path_factory.mktemp("azkaban")
    source = {"name": "azkaban", "url": grant_shipped_privileges(installation.database_url, "azkaban")}
    scenario = AzkabanScenario(client)
    scenario.create_project()
    core_rules = [{"workflow": flow} for flow in CORE_FLOWS]
    with start_monitoring(directory, source, digest_time=time.time() + 300, core=core_rules) as monitoring:

        def wait_for_page_if_core(flow):
            if flow in CORE_FLOWS:
                wait_until(lambda: list_notifications(monitoring, flow))

        try:
            scenario.schedule_flows(fire_time=(int(time.time()) + 80) // 60 * 60)
            scenario.intervene_in_executions(before_retry=wait_for_page_if_core)
            scenario.remove_schedule_and_lock_flow()
            scenario.kill_paused_execution()
            scenario.wait_for_scheduled_executions()
            types_before_rerun = list_message_types(monitoring, "trade")
            scenario.rerun_trade()
            wait_until(lambda: "recovery" in list_message_types(monitoring, "trade"), timeout=120)
            wait_until(monitoring.get_email_texts, timeout=360)
            time.sleep(3 * POLL_SECONDS)  # A duplicate message would arrive within this interval.
            expected_results = scenario.build_expected_results()
            save_recording(installation, expected_results, directory)
            report = monitoring.run_report()
            yield SimpleNamespace(
                monitoring=monitoring,
                expected_results=expected_results,
                report=report,
                types_before_rerun=types_before_rerun,
            )
        finally:
            scenario.stop()


def test_core_failure_pages_once_and_its_rerun_recovers_once(live):
    assert live.types_before_rerun == ["page"]
    assert list_message_types(live.monitoring, "trade") == ["page", "recovery"]
    (_, paged), (_, recovered) = list_notifications(live.monitoring, "trade")
    assert (paged["kind"], paged["task"], paged["core"]) == ("failed", "ods", True)
    assert recovered["id"] == paged["id"]


@pytest.mark.parametrize("flow", ["retry_success", "tolerated_failure", "branch", "used_fallback", "manual_kill"])
def test_core_flow_without_unhandled_failure_does_not_page(live, flow):
    assert live.report[flow]["core"]
    assert list_message_types(live.monitoring, flow) == []


def test_other_failures_go_only_to_the_digest(live):
    [digest] = live.monitoring.get_email_texts()
    failed_flows = {name for name, flow in FLOWS.items() if flow.outcome == "failed" and name not in CORE_FLOWS}
    assert {flow for flow in failed_flows if flow in digest} == failed_flows
    assert "load:copy" in digest
    messages = live.monitoring.webhook.messages
    assert {incident["workflow"] for message in messages for incident in message["incidents"]} <= set(CORE_FLOWS)


def test_failed_job_pages_while_its_execution_is_open(live):
    message_type, incident = list_notifications(live.monitoring, "ineffective_retry")[0]
    assert (message_type, incident["task"]) == ("page", "pull")


@pytest.mark.xfail(strict=True, reason="a SUCCEEDED execution resolves the incident although its job is still FAILED")
def test_retry_that_runs_no_job_sends_no_recovery(live):
    assert list_message_types(live.monitoring, "ineffective_retry") == ["page"]


@pytest.mark.xfail(strict=True, reason="a SUCCEEDED execution with an unhandled job failure does not page")
def test_failure_before_cleanup_job_pages(live):
    assert list_message_types(live.monitoring, "failure_before_cleanup") == ["page"]


@pytest.mark.xfail(strict=True, reason="a core flow whose schedule was removed is not reported as disabled")
def test_removed_schedule_pages_as_disabled(live):
    notifications = list_notifications(live.monitoring, "removed_schedule")
    assert [(message_type, incident["kind"]) for message_type, incident in notifications] == [("page", "disabled")]


def test_report_equals_the_record_of_the_driver(live):
    assert live.report.keys() == {*FLOWS, ANNUAL_FLOW}
    for flow, row in live.report.items():
        expected_runs = count_runs(live.expected_results, flow)
        assert {outcome: row["runs"][outcome] for outcome in expected_runs} == expected_runs, flow
        assert row["tasks"] == count_tasks(live.expected_results, flow), flow
        if flow not in FLOWS_WITHOUT_SCHEDULE_HISTORY:
            assert row["fires"] == count_fire_times(live.expected_results, flow), flow


def test_report_equals_plain_sql(live, installation):
    run_query = """
        select flow_id, count(*), sum(end_time < 0), sum(status = 50), sum(status = 70), sum(status = 60)
        from execution_flows group by flow_id"""
    run_rows = execute_sql(installation.database_url, run_query)
    assert len(run_rows) == len(FLOWS)
    for flow, run_count, open_count, succeeded_count, failed_count, killed_count in run_rows:
        runs = live.report[flow]["runs"]
        assert runs["open"] == open_count, flow
        assert runs["succeeded"] + runs["failed"] + runs["killed"] == run_count - open_count, flow
        if not killed_count:  # The outcome of a KILLED execution depends on its blob.
            assert (runs["succeeded"], runs["failed"]) == (succeeded_count, failed_count), flow

    job_query = """
        select run.flow_id, job.status, job.attempt
        from execution_flows run join execution_jobs job using (exec_id)
        where run.end_time > 0 and job.attempt = (
            select max(attempt) from execution_jobs other
            where (other.exec_id, other.flow_id, other.job_id) = (job.exec_id, job.flow_id, job.job_id))"""
    job_rows = execute_sql(installation.database_url, job_query)
    status_counts = Counter((flow, status) for flow, status, _ in job_rows)
    retry_counts = Counter(flow for flow, _, attempt in job_rows if attempt)
    for flow, definition in FLOWS.items():
        timeout_count = status_counts[flow, 60] if definition.timed_out_jobs else 0
        failed_count = status_counts[flow, 70] + status_counts[flow, 120] + timeout_count
        tasks = live.report[flow]["tasks"]
        expected = status_counts[flow, 50], failed_count, retry_counts[flow]
        assert (tasks["succeeded"], tasks["failed"], tasks["retried"]) == expected, flow


def test_prometheus_has_the_counts_of_the_driver(live):
    query = live.monitoring.query_prometheus
    expected = Counter(execution["expected"]["outcome"] for execution in live.expected_results["executions"])

    def query_run_counts():
        return {outcome: query(f'healthmon_source_runs{{window="24h",outcome="{outcome}"}}') for outcome in expected}

    with suppress(TimeoutError):  # The assertion below shows the difference.
        wait_until(lambda: query_run_counts() == expected, timeout=90)
    assert query_run_counts() == expected
    assert query('healthmon_workflow_failure_ratio{workflow="trade"}') == 0.5
    assert query('healthmon_workflow_runs_total{workflow="branch",outcome="succeeded"}') == 1
    assert query('healthmon_source_fires{window="24h",verdict="missed"}') == 0
