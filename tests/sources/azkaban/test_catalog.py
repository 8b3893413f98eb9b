"""Tests of Azkaban's flows and schedules."""

from dev.testing.azkaban import build_node
from healthmon.model.health import Heartbeat
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, WorkflowState
from healthmon.utils.units import DAY, HOUR
from tests.support.polling import poll_once

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC
WORKFLOW_KEY = "7/nightly"


def read_nightly_workflow(azkaban, **settings):
    return poll_once(azkaban.url, BASE_TIME + DAY, **settings).workflows[WORKFLOW_KEY]


def test_a_cron_schedule_is_enabled_from_its_save_time(azkaban):
    azkaban.write_schedule(BASE_TIME, "0 0 2 ? * * ", zone="Asia/Shanghai")
    flow = read_nightly_workflow(azkaban, ui="https://az.example.com/")
    assert flow.schedule_periods == (
        SchedulePeriod(BASE_TIME, ScheduleState.ON, Schedule(Dialect.QUARTZ, "0 0 2 ? * *", "Asia/Shanghai")),
    )
    assert (flow.project, flow.name, flow.owner, flow.state) == ("sales", "nightly", "etl", WorkflowState.ACTIVE)
    assert flow.url == "https://az.example.com/manager?project=sales&flow=nightly"
    assert flow.run_url == "https://az.example.com/executor?execid={run}"


def test_a_periodic_schedule_is_unverified_because_its_first_fire_time_may_precede_its_save_time(azkaban):
    azkaban.write_schedule(BASE_TIME, period="6h")
    assert read_nightly_workflow(azkaban).schedule_periods == (
        SchedulePeriod(BASE_TIME, ScheduleState.UNVERIFIED, Schedule(Dialect.PERIOD, "6h", "UTC", start=BASE_TIME)),
    )


def test_offset_zone_is_gmt_for_a_cron_expression_but_not_for_a_period(azkaban):
    azkaban.write_schedule(BASE_TIME, "0 0 2 ? * * ", zone="+08:00")
    assert read_nightly_workflow(azkaban).active_schedule.zone == "UTC"
    azkaban.write_schedule(BASE_TIME, period="1M", zone="+08:00")
    assert read_nightly_workflow(azkaban).active_schedule.zone == "+08:00"


def test_an_expired_schedule_keeps_its_enabled_period(azkaban):
    azkaban.write_schedule(BASE_TIME, "0 0 * ? * *", end=BASE_TIME + HOUR, status="PAUSED")
    flow = read_nightly_workflow(azkaban)
    assert [(period.since, period.state) for period in flow.schedule_periods] == [
        (BASE_TIME, ScheduleState.ON),
        (BASE_TIME + HOUR, ScheduleState.OFF),
    ]
    assert (flow.state, flow.schedule_periods[0].schedule.end) == (WorkflowState.PAUSED, BASE_TIME + HOUR)


def test_a_one_time_trigger_has_no_schedule_periods(azkaban):
    azkaban.write_schedule(BASE_TIME, status="EXPIRED")
    assert (read_nightly_workflow(azkaban).schedule_periods, read_nightly_workflow(azkaban).state) == (
        (),
        WorkflowState.ACTIVE,
    )


def test_locks_and_deleted_schedules_are_detected(azkaban, poller):
    azkaban.write_schedule(BASE_TIME, "0 0 * ? * *")
    poller.poll_source(BASE_TIME)
    azkaban.write_flow(isLocked=True)
    poller.poll_source(BASE_TIME + 15)
    assert (poller.workflows[WORKFLOW_KEY].state, poller.workflows[WORKFLOW_KEY].active_schedule) == (
        WorkflowState.PAUSED,
        None,
    )
    azkaban.write_flow()
    azkaban.delete_rows("triggers")
    poller.poll_source(BASE_TIME + 30)
    assert (poller.workflows[WORKFLOW_KEY].state, poller.workflows[WORKFLOW_KEY].schedule_periods) == (
        WorkflowState.ACTIVE,
        (),
    )


def test_embedded_flows_are_not_listed_and_deleted_flows_only_if_they_have_runs(azkaban):
    azkaban.write_flow("nightly:load", embeddedFlow=True)
    azkaban.write_flow("dropped", version=0)
    azkaban.insert_project(3, "sales", active=0)
    azkaban.write_flow(project=3)
    azkaban.write_flow("idle", project=3)
    azkaban.write_execution(BASE_TIME, "FAILED", BASE_TIME, BASE_TIME + 5, project_id=3)
    flows = poll_once(azkaban.url, BASE_TIME + 10).workflows
    assert {key: (flow.project, flow.state) for key, flow in flows.items()} == {
        "3/nightly": ("sales", WorkflowState.DELETED),
        WORKFLOW_KEY: ("sales", WorkflowState.ACTIVE),
    }


def test_an_unreadable_trigger_is_a_warning(azkaban):
    azkaban.write_schedule(BASE_TIME, "0 0 * ? * *", actions=[])
    assert poll_once(azkaban.url, BASE_TIME).warnings == [
        "trigger 1: cannot decode data: trigger has projectId None, flowName None and 1 time checkers; "
        "expected both values and at least one checker"
    ]


def test_health_shows_the_backlog_the_jobs_and_the_executors(azkaban):
    azkaban.insert_executor(1, "one")
    azkaban.insert_executor(2, "two", active=False)
    azkaban.write_execution(BASE_TIME - 300 * DAY, "PREPARING", executor_id=8)
    azkaban.write_execution(
        BASE_TIME - 99,
        "RUNNING",
        BASE_TIME - 90,
        None,
        [build_node("a", "RUNNING", BASE_TIME - 9), build_node("b", "QUEUED")],
        executor_id=9,
    )
    azkaban.write_execution(BASE_TIME - 60, "READY")
    azkaban.write_execution(BASE_TIME - 30, "PREPARING")
    health = poll_once(azkaban.url, BASE_TIME).health
    assert (health.backlog, health.backlog_since, health.tasks_running, health.tasks_queued) == (
        2,
        BASE_TIME - 60,
        1,
        1,
    )
    assert health.last_seen_time is None
    assert health.servers == (
        Heartbeat("executor", "one:12321", True),
        Heartbeat("executor", "two:12321", False),
        Heartbeat("executor", "executor 9", False),
    )
