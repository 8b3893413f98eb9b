"""Tests of XXL-JOB's jobs and schedules."""

from datetime import datetime

import pytest

from dev.testing.xxljob import XxlJobRowWriter
from healthmon.errors import SourceError
from healthmon.model.health import Heartbeat
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, WorkflowState
from healthmon.sources.xxljob import source
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.support.polling import PollingHarness, poll_once

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC
SHANGHAI = "Asia/Shanghai"


def insert_job_with_last_run(
    xxl, job=2, cron="0 0 * * * ?", *, trigger_time=BASE_TIME, last_fire_time=BASE_TIME, period=HOUR
):
    xxl.insert_job(job, cron=cron, last_fire=last_fire_time, next_fire=last_fire_time + period)
    xxl.insert_log_row(job, trigger_time)


def test_a_schedule_is_enabled_from_five_seconds_after_its_update_time(xxl):
    xxl.insert_job(2, "hourly", edited=BASE_TIME)
    xxl.insert_job(3, edited=BASE_TIME, trigger_status=0)
    xxl.insert_job(4, edited=BASE_TIME, schedule_type="FIX_RATE", schedule_conf="30")
    xxl.insert_job(5, edited=BASE_TIME, schedule_type="NONE", trigger_status=0)
    xxl.insert_job(6, edited=BASE_TIME, schedule_type="FIX_DELAY", schedule_conf="30")
    jobs = poll_once(xxl.url, BASE_TIME + 10, timezone=SHANGHAI, ui="https://xxl.example.com/admin/").workflows
    hourly = Schedule(Dialect.QUARTZ, "0 0 * * * ?", SHANGHAI)
    assert jobs["1"].schedule_periods == (SchedulePeriod(0, ScheduleState.UNVERIFIED, hourly),)
    assert jobs["2"].schedule_periods == (SchedulePeriod(BASE_TIME + 5, ScheduleState.ON, hourly),)
    assert (jobs["3"].state, jobs["3"].active_schedule) == (WorkflowState.PAUSED, None)
    assert jobs["4"].active_schedule == Schedule(Dialect.RATE, "30s", SHANGHAI)
    assert (jobs["5"].state, jobs["5"].schedule_periods) == (WorkflowState.ACTIVE, ())
    assert jobs["6"].active_schedule.dialect is Dialect.UNKNOWN
    assert (jobs["2"].name, jobs["2"].project, jobs["2"].owner) == ("hourly", "etl", "ops")
    assert jobs["2"].run_url == "https://xxl.example.com/admin/joblog/logDetailPage?id={run}"


EXPIRING_CRON = "0 0 9-11 1 1 ? 2026"  # in Shanghai: T plus one, two and three hours


def get_period_starts(workflow):
    return [(period.since, period.state) for period in workflow.schedule_periods]


def test_a_cron_that_expires_while_it_is_polled_stays_enabled_through_its_last_fire_time(xxl, closing):
    xxl.insert_job(2, cron=EXPIRING_CRON, edited=BASE_TIME)
    poller = closing(PollingHarness(xxl.url, timezone=SHANGHAI))
    poller.poll_source(BASE_TIME + 3 * HOUR - 10)
    xxl.expire_schedule(2)
    poller.poll_source(BASE_TIME + 3 * HOUR - 4)
    assert get_period_starts(poller.workflows["2"]) == [
        (BASE_TIME + 5, ScheduleState.ON),
        (BASE_TIME + 3 * HOUR + MINUTE, ScheduleState.OFF),
    ]
    assert poller.workflows["2"].state is WorkflowState.PAUSED


def test_a_scheduled_row_in_a_later_history_batch_proves_that_a_cron_expired(xxl, monkeypatch):
    monkeypatch.setattr(source.XxlJobReader, "page_size", 2)
    xxl.insert_job(2, cron=EXPIRING_CRON, edited=BASE_TIME)
    xxl.expire_schedule(2)
    xxl.insert_log_row(2, BASE_TIME + HOUR)
    for hour in range(2, 8):
        xxl.insert_log_row(1, BASE_TIME + hour * HOUR)
    workflow = poll_once(xxl.url, BASE_TIME + DAY, timezone=SHANGHAI).workflows["2"]
    assert get_period_starts(workflow) == [
        (BASE_TIME + 5, ScheduleState.ON),
        (BASE_TIME + 3 * HOUR + MINUTE, ScheduleState.OFF),
    ]


def test_a_cron_that_a_user_stopped_before_it_expired_is_disabled_from_the_stop_time(xxl, poller):
    stop_time = BASE_TIME + HOUR - 2
    xxl.insert_job(2, cron=EXPIRING_CRON, edited=BASE_TIME)
    poller.poll_source(BASE_TIME + 10)
    xxl.update_rows("xxl_job_info", {"id": 2}, trigger_status=0, update_time=xxl.to_stored_time(stop_time))
    xxl.insert_log_row(2, BASE_TIME + HOUR)  # the admin had already read this fire time ahead
    xxl.insert_log_row(2, BASE_TIME + 2 * HOUR, kind="manual")
    poller.poll_source(BASE_TIME + DAY)
    assert get_period_starts(poller.workflows["2"]) == [(stop_time, ScheduleState.OFF)]


def test_a_job_that_was_stopped_by_sql_is_not_classified_as_expired(xxl):
    xxl.insert_job(2, edited=BASE_TIME, trigger_status=0)
    xxl.insert_log_row(2, BASE_TIME + HOUR)
    assert get_period_starts(poll_once(xxl.url, BASE_TIME + DAY, timezone=SHANGHAI).workflows["2"]) == [
        (BASE_TIME, ScheduleState.OFF)
    ]


def test_a_new_job_is_listed_with_its_first_run_and_a_deleted_one_is_dropped(xxl, poller):
    poller.poll_source(BASE_TIME)
    xxl.insert_job(2)
    xxl.insert_log_row(2, BASE_TIME)
    xxl.delete_rows("xxl_job_info", id=1)
    poller.poll_source(BASE_TIME)
    assert list(poller.workflows) == ["2"]


def test_both_zones_are_detected_when_they_differ(mariadb, closing):
    xxl = closing(XxlJobRowWriter(mariadb.create_database(), zone="UTC"))
    insert_job_with_last_run(xxl)
    xxl.insert_report_day(BASE_TIME - 8 * HOUR)
    poller = poll_once(xxl.url, BASE_TIME + 10)
    assert poller.source.description == "2.3 to 3.4 layout, times in UTC (proven), schedules in +08:00 (proven)"
    assert (poller.get_run(1).started, poller.workflows["2"].active_schedule.zone) == (BASE_TIME, "+08:00")
    with pytest.raises(SourceError, match=r"`schedule_timezone` is UTC.*8 hours"):
        poll_once(xxl.url, BASE_TIME + 10, schedule_timezone="UTC")


def test_next_fire_times_determine_the_schedule_zone_without_a_report_row(xxl):
    xxl.insert_job(2, cron="0 0 2 * * ?", next_fire=BASE_TIME + 2 * HOUR)
    assert poll_once(xxl.url, BASE_TIME, timezone=SHANGHAI).workflows["2"].active_schedule.zone == "UTC"
    xxl.update_rows("xxl_job_info", {"id": 2}, schedule_conf="0 0 1/6 * * ?")
    with pytest.raises(SourceError, match="set `schedule_timezone`"):
        poll_once(xxl.url, BASE_TIME, timezone=SHANGHAI)


@pytest.mark.parametrize(("stored", "setting"), [(SHANGHAI, "UTC"), ("UTC", SHANGHAI)])
def test_a_zone_setting_that_contradicts_the_rows_raises_an_error_with_the_offset(mariadb, closing, stored, setting):
    xxl = closing(XxlJobRowWriter(mariadb.create_database(), zone=stored))
    insert_job_with_last_run(xxl)
    with pytest.raises(SourceError, match=rf"`timezone` is {setting}.* 8 hours"):
        poll_once(xxl.url, BASE_TIME + 10, timezone=setting)


def test_a_run_in_the_future_invalidates_the_zone_without_other_evidence(xxl):
    xxl.insert_log_row(1, BASE_TIME - 10 * MINUTE, kind="manual")
    with pytest.raises(SourceError, match=r"`timezone` is UTC.* 8 hours or more east"):
        poll_once(xxl.url, BASE_TIME, timezone="UTC")


def test_a_zone_is_not_inferred_from_a_possibly_stale_heartbeat(xxl):
    xxl.write_admin_heartbeat(BASE_TIME - 3 * HOUR)
    with pytest.raises(SourceError, match="set `timezone`"):
        poll_once(xxl.url, BASE_TIME)
    assert poll_once(xxl.url, BASE_TIME, timezone=SHANGHAI).health.last_seen_time == BASE_TIME - 3 * HOUR


def test_misfires_do_not_affect_zone_detection(xxl):
    insert_job_with_last_run(xxl, trigger_time=BASE_TIME - HOUR)
    assert poll_once(xxl.url, BASE_TIME + 20 * MINUTE, timezone=SHANGHAI).get_run(1).started == BASE_TIME - HOUR
    xxl.update_rows(
        "xxl_job_info",
        {"id": 2},
        trigger_last_time=(BASE_TIME + 3600) * 1000,
        trigger_next_time=(BASE_TIME + 7200) * 1000,
    )
    xxl.write_admin_heartbeat(BASE_TIME + 80 * MINUTE)
    for settings in ({}, {"timezone": SHANGHAI}):
        assert poll_once(xxl.url, BASE_TIME + 80 * MINUTE, **settings).get_run(1).started == BASE_TIME - HOUR


def test_an_ambiguous_daylight_saving_time_resolves_to_the_correct_occurrence(mariadb, closing):
    xxl = closing(XxlJobRowWriter(mariadb.create_database(), zone="America/New_York"))
    xxl.insert_job(1, cron="0 30 1 * * ?")
    first_occurrence = datetime.fromisoformat("2025-11-02T01:30-04:00").timestamp()
    poller = closing(PollingHarness(xxl.url, timezone="America/New_York"))
    xxl.insert_log_row(1, first_occurrence, kind="manual")
    assert [run.started for run in poller.poll_source(first_occurrence + 5)] == [first_occurrence]
    log_id = xxl.insert_log_row(1, first_occurrence + HOUR)
    assert [run.started for run in poller.poll_source(first_occurrence + HOUR + 5)] == [first_occurrence + HOUR]
    assert (
        poll_once(xxl.url, first_occurrence + DAY, timezone="America/New_York").get_run(log_id).started
        == first_occurrence + HOUR
    )


def test_heartbeats_list_admins_executors_and_applications_without_an_executor(xxl):
    xxl.insert_rows("xxl_job_group", {"id": 2, "app_name": "billing", "title": "", "address_type": 0})
    xxl.insert_job(2, job_group=2)
    xxl.write_admin_heartbeat(BASE_TIME - 20)
    xxl.write_executor_heartbeat("http://a/", BASE_TIME - 10)
    xxl.write_executor_heartbeat("http://b/", BASE_TIME - 100)
    xxl.insert_log_row(1, BASE_TIME - 5, 0)
    health = poll_once(xxl.url, BASE_TIME, timezone=SHANGHAI).health
    assert (health.last_seen_time, health.heartbeat_timeout, health.tasks_running, health.backlog) == (
        BASE_TIME - 20,
        90,
        1,
        None,
    )
    assert health.servers == (
        Heartbeat("executor", "http://a/", True, BASE_TIME - 10),
        Heartbeat("executor", "http://b/", False, BASE_TIME - 100),
        Heartbeat("executor", "billing", False),
        Heartbeat("admin", "admin", True, BASE_TIME - 20),
    )


def test_without_an_admin_heartbeat_the_overdue_fire_time_is_the_last_seen_time(mariadb, closing):
    xxl = closing(XxlJobRowWriter(mariadb.create_database(), "xxljob-2.2.0-mysql"))
    insert_job_with_last_run(xxl)
    assert poll_once(xxl.url, BASE_TIME + 30 * MINUTE).health.last_seen_time is None
    assert poll_once(xxl.url, BASE_TIME + 2 * HOUR).health.last_seen_time == BASE_TIME + HOUR
