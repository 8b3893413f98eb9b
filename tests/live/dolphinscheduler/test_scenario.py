"""Tests of `healthmon serve` against a real DolphinScheduler, at each stage of the scenario."""

import pytest

from tests.live.dolphinscheduler import oracle
from tests.live.dolphinscheduler.stages import STAGE_DESCRIPTIONS

BLOCKED_CORE_WORKFLOWS = ["ads_gmv", "ads_retention", "dwd_orders", "dws_sales"]


def select_values(observation, metric_name, **labels):
    labels["__name__"] = metric_name
    return [value for actual_labels, value in observation.metrics if labels.items() <= actual_labels.items()]


def list_notifications(observation):
    """Return the type, kind and workflow of each page and recovery. Updates depend on the timing of the reruns."""
    return [
        (message["type"], incident["kind"], incident["workflow"])
        for message in observation.messages
        for incident in message["incidents"]
        if message["type"] != "update"
    ]


@pytest.mark.parametrize("stage", STAGE_DESCRIPTIONS)
def test_report_counts_equal_the_driver_record_and_plain_sql(observations, stage):
    observation = observations[stage]
    assert observation.sql_counts == oracle.count_from_expected_results(observation.expected_results)
    assert oracle.count_from_report(observation.report) == oracle.count_expected(observation.expected_results)


def test_report_counts_recoveries_retries_and_blocked_tasks(observations, release):
    assert oracle.get_reported_details(observations["final"].report) == oracle.get_expected_details(release)


def test_fire_times_during_the_master_outage_are_missed_or_late(observations):
    observation = observations["final"]
    fires = observation.report["every_minute"]["fires"]
    assert (fires["on_time"] + fires["late"], fires["missed"]) == oracle.count_fire_times(observation.expected_results)
    assert fires["late"] + fires["missed"] > 0


@pytest.mark.parametrize("stage", STAGE_DESCRIPTIONS)
def test_prometheus_has_the_failure_rates_of_the_report(observations, stage):
    observation = observations[stage]
    for name, row in observation.report.items():
        expected = [] if row["failure_rate"] is None else [pytest.approx(row["failure_rate"], abs=1e-4)]
        assert select_values(observation, "healthmon_workflow_failure_ratio", workflow=name) == expected, name
    assert select_values(observation, "healthmon_source_up") == [1]
    assert select_values(observation, "healthmon_source_warnings") == [0]


def test_failed_ods_task_sends_one_page_that_names_the_blocked_core_workflows(observations):
    [page] = observations["failed"].messages
    [incident] = page["incidents"]
    assert (page["type"], page["title"]) == ("page", "ods_orders failed at task load")
    assert (incident["kind"], incident["workflow"], incident["task"]) == ("failed", "ods_orders", "load")
    assert sorted(incident["affected"]) == BLOCKED_CORE_WORKFLOWS
    assert all(name in page["text"] for name in BLOCKED_CORE_WORKFLOWS)


def test_rerun_of_the_chain_sends_one_recovery(observations):
    observation = observations["repaired"]
    assert list_notifications(observation) == [("page", "failed", "ods_orders"), ("recovery", "failed", "ods_orders")]
    assert len({incident["id"] for message in observation.messages for incident in message["incidents"]}) == 1


def test_master_outage_sends_one_page_and_one_recovery(observations):
    def list_outage_notifications(stage):
        return [(message_type, kind) for message_type, kind, _ in list_notifications(observations[stage])[2:]]

    assert list_outage_notifications("worker-down") == []
    assert list_outage_notifications("master-down") == [("page", "scheduler_down")]
    assert list_outage_notifications("final") == [("page", "scheduler_down"), ("recovery", "scheduler_down")]


@pytest.mark.parametrize(
    ("stage", "master_up", "worker_up"), [("worker-down", 1, 0), ("master-down", 0, 1), ("final", 1, 1)]
)
def test_prometheus_shows_which_servers_are_up(observations, release, stage, master_up, worker_up):
    def select_server_values(role):
        return select_values(observations[stage], "healthmon_scheduler_server_up", role=role)

    assert select_server_values("master") == [master_up]
    # The releases before 3.3 run with ZooKeeper, so their databases do not list the workers.
    assert select_server_values("worker") == ([] if release < "3.3" else [worker_up])


def test_other_failures_arrive_in_one_digest(observations):
    [digest] = observations["final"].email_texts
    for name in ("retry_fails", "timed_out", "disabled_task", "ended_on_failure"):
        assert f"- {name} failed at task load" in digest
    assert "- switch failed at task incremental_load" in digest
    assert "retry_succeeds" not in digest
