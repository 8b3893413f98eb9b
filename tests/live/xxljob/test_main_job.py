"""Tests of `healthmon serve` against a real XXL-JOB admin.

The scenario takes about 13 minutes.
"""

from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from dev.testing.servers import execute_sql
from tests.live.monitoring import grant_shipped_privileges, start_monitoring
from tests.live.xxljob.recording import save_recording
from tests.live.xxljob.scenario import APPLICATION_NAME, XxlJobScenario, choose_fire_time, wait_until

CORE_JOBS = ["ads_revenue", "retry_succeeds", "killed", "killed_and_retried", "serial_execution"]
RUN_STATES = ("succeeded", "failed", "killed", "open")

# The first row of a run has all of its job's retries left, and the last row of a failed run has none.
RUN_COUNTS_QUERY = """
    select job_id, run_count - sum_failed - sum_killed - sum_open, sum_failed, sum_killed, sum_open
    from (
        select job_id, sum(is_first) run_count, sum(is_final_failure and not is_killed) sum_failed,
               sum(is_final_failure and is_killed) sum_killed, sum(is_open) sum_open
        from (
            select job_id,
                   log.executor_fail_retry_count = job.executor_fail_retry_count
                       and coalesce(executor_sharding_param, '0/1') like '0/%' is_first,
                   log.executor_fail_retry_count = 0
                       and (handle_code > 200 or handle_code = 0 and trigger_code = 500) is_final_failure,
                   coalesce(handle_msg, '') regexp 'kill job|主动终止|主動終止'
                       or trigger_msg like '%effect：Discard Later%' is_killed,
                   trigger_code = 200 and handle_code = 0 is_open
            from xxl_job_log log join xxl_job_info job on job.id = log.job_id
        ) classified_rows group by job_id
    ) totals"""


@pytest.fixture(scope="module")
def result(installation, admin, executors, tmp_path_factory):
    """Run the scenario once, and yield its record with what healthmon showed at each stage."""
    directory = tmp_path_factory.mktemp("monitoring")
    scenario = XxlJobScenario(admin, executors, ZoneInfo(installation.schedule_timezone))
    scenario.register_executor()
    fire_time = choose_fire_time(60)
    scenario.create_jobs(fire_time)
    source = {  # schedule_timezone is omitted, so healthmon must derive it from the database.
        "name": "jobs",
        "url": grant_shipped_privileges(installation.database_url, "xxljob"),
        "timezone": installation.timezone,
        "ui": installation.url,
    }
    core = [{"workflow": CORE_JOBS}]
    with start_monitoring(directory, source, digest_time=fire_time + 480, core=core) as monitoring:
        result = SimpleNamespace(monitoring=monitoring)

        def wait_for_metric(expression, expected):
            wait_until(lambda: monitoring.query_prometheus(expression) == expected, f"{expression} to be {expected}")

        assert not admin.list_logs(admin.find_group(APPLICATION_NAME)["id"], scenario.jobs["ods_orders"]["id"]), (
            "the first job fired before healthmon was ready"
        )
        scenario.run_scheduled_jobs()
        scenario.run_block_strategies()
        scenario.kill_runs()
        result.messages_before_rerun = monitoring.webhook.wait_for_messages(1, timeout=120)
        scenario.rerun_failed_parent()
        scenario.suspend_executor()
        wait_for_metric('healthmon_workflow_failure_ratio{workflow="dispatch_timeout"}', 1)
        scenario.resume_executor()
        scenario.kill_executor()
        wait_for_metric(f'healthmon_scheduler_server_up{{role="executor",host="{APPLICATION_NAME}"}}', 0)
        scenario.start_replacement_executors()
        scenario.wait_for_lost_result()
        scenario.leave_runs_open()
        result.expected_results = scenario.build_expected_results()
        save_recording(installation, admin.version, result.expected_results, directory)
        wait_for_metric('healthmon_source_runs{window="7d",outcome="open"}', 2)
        result.report = monitoring.run_report()
        yield result


def test_report_counts_equal_the_drivers_record(result):
    for name, job in result.expected_results["jobs"].items():
        row = result.report[name]
        actual = {"runs": {state: row["runs"][state] for state in RUN_STATES}, "tasks": row["tasks"]}
        assert actual == job["expected_counts"], name


def test_report_counts_equal_plain_sql(result, installation):
    expected = {str(job_id): counts for job_id, *counts in execute_sql(installation.database_url, RUN_COUNTS_QUERY)}
    actual = {row["key"]: [row["runs"][state] for state in RUN_STATES] for row in result.report.values()}
    assert {key: counts for key, counts in actual.items() if any(counts)} == expected


def test_only_the_discarded_fire_time_is_a_misfire(result):
    misfires = {name: (row["fires"]["late"], row["fires"]["missed"]) for name, row in result.report.items()}
    assert {name: counts for name, counts in misfires.items() if any(counts)} == {"discard_later": (0, 1)}
    assert result.report["serial_execution"]["fires"]["on_time"] == 2


def test_the_last_fire_time_of_an_expired_cron_is_on_time(result):
    assert (result.report["expired_cron"]["state"], result.report["expired_cron"]["fires"]["on_time"]) == ("paused", 1)
    assert result.monitoring.query_prometheus('healthmon_workflow_misfire_ratio{workflow="expired_cron"}') == 0


def test_prometheus_has_the_drivers_counts(result):
    query = result.monitoring.query_prometheus
    for state in RUN_STATES:
        expected = sum(job["expected_counts"]["runs"][state] for job in result.expected_results["jobs"].values())
        assert query(f'healthmon_source_runs{{window="7d",outcome="{state}"}}') == expected, state
    assert query('healthmon_source_tasks{window="7d",outcome="blocked"}') == 2
    assert query("healthmon_source_warnings") == 0
    assert query("healthmon_poll_errors_total") == 0
    assert query('healthmon_scheduler_server_up{role="admin"}') == 1
    assert query('healthmon_scheduler_server_up{role="executor"}') == 1


def test_a_failed_parent_pages_once_and_names_the_blocked_core_jobs(result):
    [page] = result.messages_before_rerun
    [incident] = page["incidents"]
    assert (page["type"], incident["kind"], incident["workflow"]) == ("page", "failed", "ods_orders")
    assert sorted(incident["affected"]) == ["ads_revenue", "dwd_orders"]


def test_the_rerun_sends_one_recovery_and_nothing_else_pages(result):
    page, *later_messages = result.monitoring.webhook.messages
    assert [(message["type"], [incident["id"] for incident in message["incidents"]]) for message in later_messages] == [
        ("recovery", [page["incidents"][0]["id"]])
    ]


def test_the_digest_lists_the_failures_of_other_jobs(result):
    [digest] = result.monitoring.get_email_texts()
    for name in ("retries_exhausted", "timed_out", "missing_handler", "connection_refused"):
        assert name in digest
    assert "retry_succeeds" not in digest


def test_the_link_in_the_page_opens_the_failed_run_in_the_console(result, admin):
    [incident] = result.messages_before_rerun[0]["incidents"]
    log_id = result.expected_results["jobs"]["ods_orders"]["runs"][0]["attempts"][0]["log_id"]
    assert f"logId = '{log_id}'" in admin.get_page(incident["url"])
