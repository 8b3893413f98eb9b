"""Tests of the load that the XXL-JOB source puts on the database."""

import pytest

from dev.testing.rows import create_granted_user_url
from dev.testing.xxljob import NO_EXECUTOR, READ_TIMED_OUT, XxlJobRowWriter
from healthmon.errors import SourceError
from healthmon.model.runs import RunState
from healthmon.sources.xxljob import source, tables
from healthmon.utils.units import DAY, HOUR
from tests.support.polling import PollingHarness
from tests.support.query_plans import assert_no_scans

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC
ZONE_SETTINGS = {"timezone": "Asia/Shanghai"}


@pytest.mark.parametrize("server", ["mariadb", "mysql8"])
def test_an_incremental_poll_does_not_scan_the_log_even_without_a_job_index(request, closing, server):
    xxl = closing(XxlJobRowWriter(request.getfixturevalue(server).create_database(), "xxljob-2.2.0-mysql"))
    xxl.insert_job(1, cron="* * * * * ?")
    xxl.insert_rows(
        "xxl_job_log", *(xxl.build_log_row(1, BASE_TIME + second, 200 if second % 500 else 0) for second in range(4000))
    )
    poller = closing(PollingHarness(xxl.url, **ZONE_SETTINGS))
    poller.poll_source(BASE_TIME + 4000)
    xxl.insert_log_row(1, BASE_TIME + 4001, 500)
    assert len(assert_no_scans(xxl.url, ["xxl_job_log"], lambda: poller.poll_source(BASE_TIME + 2 * HOUR))) == 1
    assert len(poller.cursor) < 600


def test_old_open_rows_are_rechecked_round_robin_and_a_jobs_newest_at_every_poll(xxl, closing, monkeypatch):
    monkeypatch.setattr(source.XxlJobReader, "idle_runs_per_poll", 10)
    xxl.insert_rows("xxl_job_log", *(xxl.build_log_row(1, BASE_TIME + second, 0) for second in range(31)))
    poller = closing(PollingHarness(xxl.url, **ZONE_SETTINGS))
    poller.poll_source(BASE_TIME + HOUR)
    xxl.update_rows("xxl_job_log", {"job_id": 1}, handle_code=500, handle_time=xxl.to_stored_time(BASE_TIME + HOUR))
    first_runs = poller.poll_source(BASE_TIME + HOUR + 15)
    assert len(first_runs) == 11
    assert "31" in {run.key for run in first_runs}
    poller.poll_source(BASE_TIME + HOUR + 30)
    poller.poll_source(BASE_TIME + HOUR + 45)
    assert {run.state for run in poller.runs.values()} == {RunState.FAILED}


def test_cursor_size_is_bounded_after_a_day_of_timed_out_dispatches(xxl):
    xxl.insert_rows(
        "xxl_job_log",
        *(xxl.build_log_row(1, BASE_TIME + 20 * index, dispatch_error=READ_TIMED_OUT) for index in range(2000)),
    )
    with PollingHarness(xxl.url, **ZONE_SETTINGS) as poller:
        assert len(poller.poll_source(BASE_TIME + DAY / 2)) == 2000
        assert len(poller.cursor) < 3000  # 100 of the runs


def test_open_rows_older_than_the_history_are_found_among_failed_dispatches(xxl, monkeypatch):
    monkeypatch.setattr(tables, "_SCAN_BATCH_SIZE", 4)
    rows = [
        xxl.build_log_row(1, BASE_TIME + index, 0, dispatch_error=NO_EXECUTOR if index % 4 else None)
        for index in range(21)
    ]
    xxl.insert_rows("xxl_job_log", *rows)
    with PollingHarness(xxl.url, **ZONE_SETTINGS) as poller:
        assert [run.key for run in poller.poll_source(BASE_TIME + 90 * DAY)] == ["1", "5", "9", "13", "17", "21"]


def test_the_shipped_grants_are_sufficient_and_a_missing_grant_is_reported(mariadb, xxl):
    xxl.insert_job(2, last_fire=BASE_TIME, next_fire=BASE_TIME + HOUR)
    xxl.insert_log_row(2, BASE_TIME, 500)
    xxl.write_executor_heartbeat("http://a/", BASE_TIME)
    url = create_granted_user_url(mariadb, xxl.url, "xxljob-mysql.sql")
    with PollingHarness(xxl.url) as owner, PollingHarness(url) as reader:
        assert reader.poll_source(BASE_TIME + 5) == owner.poll_source(BASE_TIME + 5) != []
        assert (reader.workflows, reader.health.servers) == (owner.workflows, owner.health.servers)
    xxl.execute(f"revoke select (handle_msg) on xxl_job_log from reader_{xxl.engine.url.database}")
    with pytest.raises(SourceError, match=r"xxl_job_log\.handle_msg .* GRANT SELECT"):
        PollingHarness(url)


def test_the_shipped_grants_apply_unchanged_to_the_2_2_layout(mariadb, closing):
    xxl = closing(XxlJobRowWriter(mariadb.create_database(), "xxljob-2.2.0-mysql"))
    xxl.insert_job(1, cron="0 0 2 * * ?")
    poller = closing(PollingHarness(create_granted_user_url(mariadb, xxl.url, "xxljob-mysql.sql"), **ZONE_SETTINGS))
    poller.poll_source(BASE_TIME)
    assert poller.workflows["1"].active_schedule.expression == "0 0 2 * * ?"
