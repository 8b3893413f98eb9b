"""Tests of the conversion of XXL-JOB's log rows to runs."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dev.testing.xxljob import CATALOGS, DISCARD_LATER, NO_EXECUTOR, READ_TIMED_OUT, TRIGGER_LABELS, XxlJobRowWriter
from healthmon.model.runs import Origin, RunState, TaskState
from healthmon.sources.xxljob import source
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.support.polling import PollingHarness, poll_once

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC
ZONE_SETTINGS = {"timezone": "Asia/Shanghai"}


def poll_without_cursor(xxl, now):
    return poll_once(xxl.url, now, **ZONE_SETTINGS)


def get_state_and_counts(run):
    return run.state, run.tasks_succeeded, run.tasks_failed, run.tasks_retried, run.tasks_blocked


@pytest.mark.parametrize(
    ("server", "catalog", "language"),
    [
        *(("mariadb", catalog, language) for catalog, language in zip(CATALOGS, TRIGGER_LABELS, strict=True)),
        *((server, CATALOGS[-1], "zh_CN") for server in ("mysql8", "postgres", "sqlite")),
    ],
)
def test_every_version_server_and_language_yields_the_same_runs(request, tmp_path, closing, server, catalog, language):
    url = f"sqlite:///{tmp_path}/db" if server == "sqlite" else request.getfixturevalue(server).create_database()
    xxl = closing(XxlJobRowWriter(url, catalog, language=language))
    xxl.insert_job(
        1, "装载", child_jobid="2", edited=BASE_TIME - DAY, last_fire=BASE_TIME + HOUR, next_fire=BASE_TIME + 2 * HOUR
    )
    xxl.insert_job(2, trigger_status=0)
    xxl.insert_report_day(BASE_TIME - 8 * HOUR)
    xxl.write_executor_heartbeat("http://a/", BASE_TIME - 1)
    poller = closing(PollingHarness(url, **ZONE_SETTINGS))
    poller.poll_source(BASE_TIME - 1)

    failed = xxl.insert_log_row(1, BASE_TIME, 500, duration=30)
    manual = xxl.insert_log_row(1, BASE_TIME + 60, kind="manual", duration=20)
    child = xxl.insert_log_row(2, BASE_TIME + 80, kind="parent")
    killed = xxl.insert_log_row(2, BASE_TIME + 90, 500, kind="manual", handle_msg="人為操作，主動終止:")
    poller.poll_source(BASE_TIME + 100)
    retried = xxl.insert_log_row(1, BASE_TIME + HOUR, dispatch_error=NO_EXECUTOR, retries=1)
    poller.poll_source(BASE_TIME + HOUR + 5)
    xxl.insert_log_row(1, BASE_TIME + HOUR + 10, kind="retry", duration=5)
    poller.poll_source(BASE_TIME + HOUR + 20)

    assert get_state_and_counts(poller.get_run(failed)) == (RunState.FAILED, 0, 1, 0, 1)
    assert get_state_and_counts(poller.get_run(retried)) == (RunState.SUCCEEDED, 1, 0, 1, 0)
    assert poller.get_run(killed).state is RunState.KILLED
    assert [poller.get_run(key).origin for key in (failed, manual, child)] == ["scheduled", "manual", "triggered"]
    run = poller.get_run(failed)
    assert (run.submitted, run.started, run.ended, run.fire_time) == (BASE_TIME, BASE_TIME, BASE_TIME + 30, None)
    assert poller.workflows["1"].name == "装载"
    assert not poller.warnings
    with PollingHarness(url) as unconfigured:
        unconfigured.poll_source(BASE_TIME + HOUR + 20)
        assert unconfigured.runs == poller.runs


@pytest.mark.parametrize(
    ("last_code", "expected"), [(500, (RunState.FAILED, 0, 1, 1, 0)), (200, ("succeeded", 1, 0, 1, 0))]
)
def test_a_dispatch_with_three_retries_is_one_run_that_stays_open_until_the_last_retry(
    xxl, poller, last_code, expected
):
    for attempt in range(3):
        xxl.insert_log_row(1, BASE_TIME + 10 * attempt, 500, kind="retry" if attempt else "cron", retries=3 - attempt)
        poller.poll_source(BASE_TIME + 10 * attempt + 5)
        assert [run.state for run in poller.runs.values()] == [RunState.RUNNING]
    xxl.insert_log_row(1, BASE_TIME + 30, last_code, kind="retry")
    (run,) = poller.poll_source(BASE_TIME + 35)
    assert get_state_and_counts(run) == expected
    assert (run.key, run.started, run.ended, run.tasks[0].attempts, run.failures) == (
        "1",
        BASE_TIME,
        BASE_TIME + 31,
        4,
        (),
    )
    assert poll_without_cursor(xxl, BASE_TIME + 35).runs == poller.runs
    assert poller.poll_source(BASE_TIME + 50) == []


def test_a_retry_after_the_timeout_is_still_assigned_to_its_run(xxl, poller):
    xxl.insert_log_row(1, BASE_TIME, 500, retries=1)
    poller.poll_source(BASE_TIME + 100)
    assert poller.get_run(1).state is RunState.RUNNING
    poller.poll_source(BASE_TIME + 130)
    assert (poller.get_run(1).state, poller.get_run(1).ended) == (RunState.FAILED, BASE_TIME + 1)
    xxl.insert_log_row(1, BASE_TIME + HOUR, kind="retry")
    poller.poll_source(BASE_TIME + HOUR + 5)
    assert [get_state_and_counts(run) for run in poller.runs.values()] == [(RunState.SUCCEEDED, 1, 0, 1, 0)]


def test_a_retry_is_assigned_to_the_recent_failure_and_not_to_an_older_one(xxl, poller):
    abandoned = xxl.insert_log_row(1, BASE_TIME, 500, retries=1)
    recent = xxl.insert_log_row(1, BASE_TIME + HOUR, 500, retries=1)
    xxl.insert_log_row(1, BASE_TIME + HOUR + 10, kind="retry")
    poller.poll_source(BASE_TIME + HOUR + 20)
    assert (poller.get_run(abandoned).state, poller.get_run(recent).state) == (RunState.FAILED, RunState.SUCCEEDED)


def test_shards_form_one_run_and_retry_independently(xxl, poller):
    xxl.insert_job(2)
    xxl.insert_log_row(1, BASE_TIME, shard="0/3", retries=1)
    poller.poll_source(BASE_TIME + 2)
    assert poller.get_run(1).state is RunState.RUNNING
    xxl.insert_log_row(2, BASE_TIME + 2)
    xxl.insert_log_row(1, BASE_TIME + 3, 500, shard="1/3", retries=1)
    slow = xxl.insert_log_row(1, BASE_TIME + 4, 0, shard="2/3", retries=1)
    xxl.insert_log_row(1, BASE_TIME + 10, 500, shard="1/3", kind="retry")
    poller.poll_source(BASE_TIME + 20)
    assert [(task.name, task.state) for task in poller.get_run(1).tasks] == [
        ("load 1/3", "failed"),
        ("load 2/3", "running"),
    ]
    xxl.write_result(slow, BASE_TIME + 300)
    poller.poll_source(BASE_TIME + 310)
    assert (get_state_and_counts(poller.get_run(1)), poller.get_run(1).ended) == (
        (RunState.FAILED, 2, 1, 1, 0),
        BASE_TIME + 300,
    )
    assert len(poller.runs) == 2


def test_shards_of_overlapping_runs_are_grouped_by_trigger_time(xxl, poller):
    for timestamp, code, shard in [
        (BASE_TIME, 200, "0/2"),
        (BASE_TIME + 1, 200, "0/2"),
        (BASE_TIME + 1, 500, "1/2"),
        (BASE_TIME, 200, "1/2"),
    ]:
        xxl.insert_log_row(1, timestamp, code, shard=shard)
    assert {run.submitted: run.state for run in poller.poll_source(BASE_TIME + 10)} == {
        BASE_TIME: "succeeded",
        BASE_TIME + 1: "failed",
    }


@pytest.mark.parametrize(
    ("row", "state"),
    [
        ({"dispatch_error": NO_EXECUTOR}, RunState.FAILED),
        ({"dispatch_error": READ_TIMED_OUT}, RunState.FAILED),
        ({"dispatch_error": DISCARD_LATER}, RunState.DISCARDED),
        ({"code": 502}, RunState.FAILED),
        ({"code": 500, "handle_msg": "任务结果丢失，标记失败"}, RunState.FAILED),
        ({"code": 500, "handle_msg": "人为操作，主动终止:"}, RunState.KILLED),
        ({"code": 500, "handle_msg": "Manual operation, kill job:"}, RunState.KILLED),
        ({"code": 500, "handle_msg": "scheduling center kill job. [job running, killed]"}, RunState.KILLED),
        ({"code": 500, "handle_msg": "web container destroy and kill the job. [job running, killed]"}, RunState.FAILED),
        ({"code": 500, "handle_msg": "block strategy effect：Cover Early [job running, killed]"}, RunState.FAILED),
        ({"code": 500, "handle_msg": "block strategy effect：Cover Early [job not executed, in"}, RunState.DISCARDED),
        ({"kind": "misfire"}, RunState.SUCCEEDED),
    ],
)
def test_codes_and_messages_determine_the_outcome(xxl, row, state):
    xxl.insert_log_row(1, BASE_TIME, **row)
    run = poll_without_cursor(xxl, BASE_TIME + 10).get_run(1)
    assert (run.state, run.origin) == (state, Origin.SCHEDULED)
    assert run.started == (None if state is RunState.DISCARDED else BASE_TIME)


def test_a_discarded_run_starts_at_the_trigger_time_of_its_retry(xxl):
    xxl.insert_log_row(1, BASE_TIME, dispatch_error=DISCARD_LATER, retries=1)
    assert poll_without_cursor(xxl, BASE_TIME + 5).get_run(1).state is RunState.QUEUED
    xxl.insert_log_row(1, BASE_TIME + 10, kind="retry")
    run = poll_without_cursor(xxl, BASE_TIME + 20).get_run(1)
    assert (run.state, run.submitted, run.started) == (RunState.SUCCEEDED, BASE_TIME, BASE_TIME + 10)


def test_a_result_that_follows_a_timed_out_dispatch_makes_the_run_a_success(xxl, poller):
    xxl.insert_log_row(1, BASE_TIME, dispatch_error=READ_TIMED_OUT, retries=1)
    xxl.insert_log_row(1, BASE_TIME + 10, dispatch_error=DISCARD_LATER, kind="retry")
    poller.poll_source(BASE_TIME + 20)
    assert poller.get_run(1).state is RunState.FAILED
    poller.poll_source(BASE_TIME + 20 * MINUTE)
    xxl.write_result(1, BASE_TIME + 33 * MINUTE)
    (run,) = poller.poll_source(BASE_TIME + 34 * MINUTE)
    assert (run.key, run.state, run.ended) == ("1", RunState.SUCCEEDED, BASE_TIME + 33 * MINUTE)


def test_a_row_that_never_gets_a_result_stays_open_while_later_rows_are_read(xxl, poller):
    stuck_id = xxl.insert_log_row(1, BASE_TIME, 0)
    poller.poll_source(BASE_TIME + 5)
    for day in (1, 10, 40):
        later = xxl.insert_log_row(1, BASE_TIME + day * DAY)
        assert [run.key for run in poller.poll_source(BASE_TIME + day * DAY + 5) if not run.is_open] == [str(later)]
    assert poller.get_run(stuck_id).state is RunState.RUNNING
    assert poll_without_cursor(xxl, BASE_TIME + 40 * DAY + 5).get_run(stuck_id) == poller.get_run(stuck_id)
    xxl.delete_rows("xxl_job_log", id=stuck_id)
    poller.poll_source(BASE_TIME + 41 * DAY)
    assert poller.batches[0].vanished == (("1", str(stuck_id)),)


def test_a_run_of_25_hours_takes_90000_seconds_even_if_it_began_before_the_history(xxl):
    xxl.insert_log_row(1, BASE_TIME - HOUR)
    xxl.insert_log_row(1, BASE_TIME, duration=25 * HOUR)
    with PollingHarness(xxl.url, history=HOUR, **ZONE_SETTINGS) as poller:
        assert [run.ended - run.started for run in poller.poll_source(BASE_TIME + 25.5 * HOUR)] == [90000]


def test_a_row_is_not_reported_until_its_trigger_type_is_written(xxl, poller):
    xxl.insert_log_row(1, BASE_TIME, 500, retries=1)
    complete_row = xxl.build_log_row(1, BASE_TIME + 10, kind="retry")
    xxl.insert_rows("xxl_job_log", complete_row | {"trigger_code": 0, "trigger_msg": None, "handle_code": 0})
    poller.poll_source(BASE_TIME + 12)
    assert (len(poller.runs), poller.batches[-1].read_until) == (1, BASE_TIME + 10)
    xxl.update_rows("xxl_job_log", {"id": 2}, **complete_row)
    poller.poll_source(BASE_TIME + 27)
    assert [run.state for run in poller.runs.values()] == [RunState.SUCCEEDED]
    assert poller.batches[-1].read_until == BASE_TIME + 27


def test_a_row_unwritten_past_the_timeout_is_a_separate_run_until_it_is_written(xxl, poller):
    xxl.insert_log_row(1, BASE_TIME, 500, retries=1)
    complete_row = xxl.build_log_row(1, BASE_TIME + 10, kind="retry")
    xxl.insert_rows("xxl_job_log", complete_row | {"trigger_code": 0, "trigger_msg": None, "handle_code": 0})
    poller.poll_source(BASE_TIME + 60)
    assert (poller.get_run(2).state, poller.batches[-1].read_until) == (RunState.RUNNING, BASE_TIME + 60)
    xxl.update_rows("xxl_job_log", {"id": 2}, **complete_row)
    poller.poll_source(BASE_TIME + 75)
    assert [(run.key, run.state) for run in poller.runs.values()] == [("1", RunState.SUCCEEDED)]


def test_a_failed_parent_blocks_its_descendants_unless_a_shard_succeeded(xxl):
    xxl.insert_job(2, child_jobid="3, 4,junk,,99,2")
    xxl.insert_job(3, child_jobid="5")
    xxl.insert_job(4, child_jobid="2")
    xxl.insert_job(5)
    failed = xxl.insert_log_row(2, BASE_TIME, 500)
    sharded = xxl.insert_log_row(2, BASE_TIME + HOUR, 500, shard="0/2")
    xxl.insert_log_row(2, BASE_TIME + HOUR, shard="1/2")
    poller = poll_without_cursor(xxl, BASE_TIME + 2 * HOUR)
    assert [(link.kind, link.workflow) for link in poller.workflows["2"].links] == [("starts", "3"), ("starts", "4")]
    assert (poller.get_run(failed).tasks_blocked, poller.get_run(sharded).tasks_blocked) == (3, 0)
    assert [(task.name, task.state) for task in poller.get_run(failed).tasks] == [("load", TaskState.FAILED)]


def test_a_retry_whose_first_row_was_deleted_is_a_partial_triggered_run(xxl):
    xxl.insert_log_row(1, BASE_TIME, 500, kind="retry")
    run = poll_without_cursor(xxl, BASE_TIME + 10).get_run(1)
    assert (run.state, run.origin, run.partial) == (RunState.FAILED, Origin.TRIGGERED, True)


def build_interleaved_log(xxl, run_count):
    """Return interleaved rows of three jobs, and each run's expected job, time, state and retried shard count."""
    generator, rows, expected = random.Random(5), [], set()
    for run_index in range(run_count):
        job, timestamp = run_index % 3 + 1, BASE_TIME + run_index * 15
        outcomes, retried = set(), 0
        for shard in range(job):
            for attempt in range(3):
                code = generator.choice([200, 200, 200, 500, 500, 500, 0])
                options = {"kind": "retry" if attempt else "cron", "retries": 2 - attempt, "shard": f"{shard}/{job}"}
                rows.append((timestamp + shard + 10 * attempt, job, code, options))
                if code != 500:
                    break
            outcomes.add(code)
            retried += attempt > 0
        state = "running" if 0 in outcomes else "failed" if 500 in outcomes else "succeeded"
        expected.add((str(job), timestamp, state, 0 if state == "running" else retried))
    rows.sort(key=lambda row: row[:2])
    return [xxl.build_log_row(job, timestamp, code, **options) for timestamp, job, code, options in rows], expected


@pytest.mark.parametrize("direction", ["history", "catching up"])
def test_batch_boundaries_do_not_split_a_run(xxl, poller, monkeypatch, direction):
    monkeypatch.setattr(source.XxlJobReader, "page_size", 13)
    rows, expected = build_interleaved_log(xxl, 45)
    if direction == "catching up":
        poller.poll_source(BASE_TIME - 1)
    xxl.insert_rows("xxl_job_log", *rows)
    reported = poller.poll_source(BASE_TIME + HOUR)
    assert {(run.workflow, run.submitted, run.state, run.tasks_retried) for run in poller.runs.values()} == expected
    assert all(run.state == poller.get_run(run.key).state for run in reported if not run.is_open)
    if direction == "catching up":
        assert {batch.read_until for batch in poller.batches[:-1]} == {BASE_TIME - 1}
    else:
        loaded = [batch.loaded_since for batch in poller.batches[:-1]]
        assert loaded == sorted(loaded, reverse=True)
    assert (poller.batches[-1].read_until, poller.batches[-1].loaded_since) == (BASE_TIME + HOUR, None)


def test_history_is_complete_when_ids_do_not_follow_time(xxl):
    for days_ago in (1, 60, 20, 2):
        xxl.insert_log_row(1, BASE_TIME - days_ago * DAY)
    assert sorted(key for _, key in poll_without_cursor(xxl, BASE_TIME).runs) == ["1", "3", "4"]


def test_an_id_that_commits_late_is_read(xxl, poller):
    poller.poll_source(BASE_TIME - 1)
    xxl.insert_log_row(1, BASE_TIME, id=2)
    poller.poll_source(BASE_TIME + 5)
    xxl.insert_log_row(1, BASE_TIME, 500, id=1, kind="manual")
    assert [run.key for run in poller.poll_source(BASE_TIME + 20)] == ["1"]


def test_ids_that_are_reused_after_a_restore_are_read(xxl, poller):
    for hour in range(4):
        xxl.insert_log_row(1, BASE_TIME + hour * HOUR)
    poller.poll_source(BASE_TIME + 3 * HOUR + 5)
    xxl.execute("delete from xxl_job_log where id > 1")
    xxl.insert_log_row(1, BASE_TIME + 4 * HOUR, 500, id=2)
    assert [(run.submitted, run.state) for run in poller.poll_source(BASE_TIME + 4 * HOUR + 5)] == [
        (BASE_TIME + 4 * HOUR, RunState.FAILED)
    ]


def test_clearing_the_log_causes_no_duplicate_or_lost_runs(xxl, poller):
    xxl.insert_log_row(1, BASE_TIME)
    xxl.insert_log_row(1, BASE_TIME + HOUR)
    poller.poll_source(BASE_TIME + HOUR + 5)
    xxl.delete_rows("xxl_job_log", id=2)
    assert poller.poll_source(BASE_TIME + HOUR + 20) == []
    xxl.execute("delete from xxl_job_log")
    xxl.insert_log_row(1, BASE_TIME + 2 * HOUR)
    assert [run.key for run in poller.poll_source(BASE_TIME + 2 * HOUR + 5)] == ["3"]


def test_a_row_without_a_time_causes_a_warning_and_other_rows_are_read(xxl):
    xxl.insert_log_row(1, BASE_TIME)
    xxl.insert_log_row(1, BASE_TIME, trigger_time=None)
    xxl.insert_log_row(1, BASE_TIME + 1, trigger_msg="Auslöser：Cron<br>secret")
    poller = poll_without_cursor(xxl, BASE_TIME + 5)
    assert [(run.key, run.origin) for run in poller.runs.values()] == [("1", "scheduled"), ("3", "scheduled")]
    time_warning, trigger_type_warning = poller.warnings
    assert "trigger_time or handle_time is invalid" in time_warning
    assert "unknown trigger type" in trigger_type_warning and "secret" not in trigger_type_warning


def test_arbitrary_rows_never_crash_a_read(tmp_path, closing):
    xxl = closing(XxlJobRowWriter(f"sqlite:///{tmp_path}/db"))
    text = st.none() | st.text(max_size=30)
    labels = st.sampled_from([f"x：{label}<br>" for label in TRIGGER_LABELS["en"].values()])
    times = st.none() | st.datetimes().map(str) | st.integers(BASE_TIME - 200, BASE_TIME + 200).map(xxl.to_stored_time)
    row = st.fixed_dictionaries(
        {
            "executor_sharding_param": text | st.sampled_from(["0/2", "1/2", "2/2", "1/3", "0/0", "|"]),
            "executor_fail_retry_count": st.integers(-1, 2),
            "trigger_time": times,
            "trigger_code": st.sampled_from([0, 200, 500]),
            "trigger_msg": text | labels,
            "handle_time": times,
            "handle_code": st.sampled_from([0, 200, 500, -1]),
            "handle_msg": text,
        }
    )

    @settings(max_examples=50)
    @given(st.lists(row, min_size=1, max_size=8), text, text, times)
    def assert_read_succeeds(rows, cron, children, edited):
        for table in ("xxl_job_log", "xxl_job_info"):
            xxl.delete_rows(table)
        xxl.insert_job(1, cron=cron, child_jobid=children, update_time=edited, next_fire=BASE_TIME)
        xxl.insert_rows("xxl_job_log", *(xxl.build_log_row(1, BASE_TIME) | row for row in rows))
        with PollingHarness(xxl.url, restarting=True, **ZONE_SETTINGS) as poller:
            poller.poll_source(BASE_TIME + 100)
            poller.poll_source(BASE_TIME + 400)
        assert len(poller.runs) <= len(rows)
        assert all(run.is_open or run.ended >= run.submitted for run in poller.runs.values())

    assert_read_succeeds()


@pytest.mark.parametrize("handle_time", ["0000-00-00 00:00:00", "9999-12-31 00:00:00"])
def test_a_failure_with_a_placeholder_handle_time_ends_at_its_trigger_time(xxl, handle_time):
    row_id = xxl.insert_log_row(1, BASE_TIME, 500)
    xxl.execute(f"update xxl_job_log set handle_time = '{handle_time}'")
    run = poll_without_cursor(xxl, BASE_TIME + 600).get_run(row_id)
    assert (run.state, run.ended) == (RunState.FAILED, BASE_TIME)
