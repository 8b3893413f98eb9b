"""Tests of history loading and change detection, and of their load on the database."""

from collections import Counter

import pytest

from healthmon.model.runs import RunState
from healthmon.sources.dolphinscheduler import history_loader, source, task_scanner
from healthmon.utils.units import DAY
from tests.sources.dolphinscheduler.installation import (
    FAILURE,
    RUNNING,
    SUBMITTED,
    SUCCESS,
    DolphinSchedulerPoller,
    build_dependent_task,
    get_timestamp,
)
from tests.support.query_plans import assert_no_scans


@pytest.fixture
def small_batches(monkeypatch):
    """Reduce the batch sizes, so that a few dozen runs need as many batches as millions would."""
    for name, value in (
        ("BLOCK_SIZE", 8),
        ("_IDS_PER_COUNT_QUERY", 24),
        ("_RUNS_PER_BATCH", 16),
        ("_PRIORITY_RUNS_PER_BATCH", 8),
        ("_MAX_SPARSE_RATIO", 0.2),
    ):
        monkeypatch.setattr(history_loader, name, value)
    monkeypatch.setattr(task_scanner, "SLICE_SIZE", 7)


def write_history(installation):
    """Insert a run every four hours for ten days, with a stuck run, a late rerun, failures, and waits.

    Some of the waits overlap work.
    """
    installation.add_workflow(1, "w>a>b", tasks={"w": build_dependent_task(9)})
    for index, start in enumerate(range(-14400, 0, 240), 1):
        failed = index % 7 == 0
        run = installation.add_run(1, start, *(() if index == 2 else (start + 30, FAILURE if failed else SUCCESS)))
        installation.add_task(run, "w", start, start + 10)
        installation.add_task(run, "a", start + (5 if index % 3 else 10), start + 20, FAILURE if failed else SUCCESS)
        if not failed:
            installation.add_task(run, "b", start + 20, None if index == 2 else start + 30)
    installation.restart_run(21, -20, "START_FAILURE_TASK_PROCESS")
    installation.add_task(21, "a", -20, -15)
    installation.add_task(21, "b", -15, -10)
    installation.finish_run(21, -10)


@pytest.mark.parametrize("server", ["sqlite", "postgres", "mariadb"])
def test_a_batched_history_load_matches_incremental_polling(installation_factory, small_batches, server):
    installation = installation_factory("3.2.2", server)
    incremental_poller = installation.start_poller(-20000)
    write_history(installation)
    expected = incremental_poller.poll_source(get_timestamp(0)).runs
    assert Counter(run.state for run in expected.values()) == {"succeeded": 52, "failed": 7, "running": 1}

    poller = installation.start_poller(0)
    assert poller.runs == expected
    assert DolphinSchedulerPoller(installation.database, restarting=True).poll_source(get_timestamp(0)).runs == expected
    assert len(poller.batches) > 3
    reported = set()
    for batch in poller.batches:
        reported |= {int(run.key) for run in batch.runs}
        if batch.loaded_since != get_timestamp(0):
            complete_since = batch.loaded_since or 0
            assert reported >= {key for key, run in expected.items() if run.is_open or run.ended > complete_since}
    assert len(poller.batches[0].runs) < 20
    assert poller.batches[-1].loaded_since is None


def test_a_load_excludes_runs_before_the_history_window_unless_they_are_open(installation, small_batches):
    write_history(installation)
    assert sorted(
        DolphinSchedulerPoller(installation.database).poll_source(get_timestamp(0), history_seconds=2 * DAY).runs
    ) == [2, 21, *range(49, 61)]


def test_changes_during_a_history_load_are_reported(installation, small_batches):
    write_history(installation)
    poller = DolphinSchedulerPoller(installation.database)
    first_batch, poller.cursor = poller.source.read_batch(None, get_timestamp(0), get_timestamp(-20000))
    poller.runs = {int(run.key): run for run in first_batch.runs}
    for run in (5, 55):
        installation.restart_run(run, 0)
        installation.add_task(run, "w", 0, 1, FAILURE)
        installation.finish_run(run, 1, FAILURE)
    installation.add_task(installation.add_run(1, 0), "w", 0)
    assert poller.poll_source(get_timestamp(1)).runs == installation.start_poller(1).runs
    assert [poller.runs[run].state for run in (5, 55, 61)] == ["failed", "failed", "running"]


def test_only_runs_whose_record_changed_are_reported(installation):
    installation.add_workflow(1)
    tasks = [installation.add_task(installation.add_run(1, 0), "a", 0) for _ in range(2)]
    poller = installation.start_poller(1)
    assert poller.poll_source(get_timestamp(2)).reported_run_ids == []
    installation.update_task(tasks[1], state=FAILURE, end_time=2)
    assert poller.poll_source(get_timestamp(3)).reported_run_ids == [2]


def test_an_id_that_commits_late_is_read(each_server_installation):
    installation = each_server_installation
    installation.add_workflow(1, "a b")
    installation.add_run(1, 0, id=1)
    installation.poll_runs(0)
    installation.add_task(installation.add_run(1, 0, id=3), "a", 0, 1, id=3)
    installation.poll_runs(1)
    installation.add_task(installation.add_run(1, 0, 1, id=2), "a", 0, 1, id=1)
    installation.add_task(3, "b", 0, 1, FAILURE, id=2)
    runs = installation.poll_runs(2)
    assert (runs[2].tasks_succeeded, [task.name for task in runs[3].tasks]) == (1, ["b"])


@pytest.mark.parametrize("new_runs", [1, 4], ids=["below the high-water mark", "above the high-water mark"])
def test_a_restored_database_is_read_again(installation, new_runs):
    installation.add_workflow(1)
    installation.add_workflow(2)
    for _ in range(4):
        installation.add_run(1, 0)
    installation.finish_run(1, 1)
    installation.poll_runs(2)
    for run in (2, 3, 4):
        installation.delete_rows("t_ds_process_instance", id=run)
    installation.update_run(1, state=RUNNING, end_time=None)
    for run in range(2, 2 + new_runs):
        installation.add_run(2, 3, 4, id=run)
    runs = installation.poll_runs(5)
    assert (runs[1].state, [run.workflow for run in runs.values()].count("2")) == (RunState.RUNNING, new_runs)


def test_after_a_long_downtime_read_until_advances_only_when_the_reload_completes(
    installation, small_batches, monkeypatch
):
    monkeypatch.setitem(source.MAX_NEW_ROWS, "runs", 10)
    pollers = [
        DolphinSchedulerPoller(installation.database, restarting).poll_source(get_timestamp(-15000))
        for restarting in (False, True)
    ]
    write_history(installation)
    for poller in pollers:
        *reload_batches, last_batch = poller.poll_source(get_timestamp(0)).batches
        assert {(batch.read_until, batch.loaded_since) for batch in reload_batches} == {(get_timestamp(-15000), None)}
        assert (last_batch.read_until, poller.runs) == (get_timestamp(0), installation.start_poller(0).runs)


def test_runs_unchanged_for_days_are_rechecked_round_robin(installation):
    installation.add_workflow(1)
    runs = [installation.add_run(1, -9000) for _ in range(30)]
    poller = installation.start_poller(0)
    for run in runs:
        installation.finish_run(run, 1, FAILURE)
    assert [len(poller.poll_source(get_timestamp(minute)).reported_run_ids) for minute in (1, 2)] == [25, 5]


@pytest.mark.parametrize(("server", "version"), [("postgres", "3.2.2"), ("mariadb", "3.4.1"), ("mysql8", "3.2.2")])
def test_no_poll_scans_the_runs_or_the_tasks(installation_factory, server, version):
    installation = installation_factory(version, server)
    common_columns = {"state": SUCCESS, "start_time": -90000, "end_time": -89990, "flag": 1, "name": "x" * 200}
    old_runs = [(index, 100 + index % 500) for index in range(1, 6001)]
    runs = [{"id": i, "process_definition_code": code, "executor_id": 1, **common_columns} for i, code in old_runs]
    tasks = [
        {"id": i, "process_instance_id": i, "task_code": code, "task_type": "SHELL", **common_columns}
        for i, code in old_runs
    ]
    installation.insert_rows("t_ds_process_instance", runs)
    installation.insert_rows("t_ds_task_instance", tasks)
    installation.add_workflow(1, "w>a", tasks={"w": build_dependent_task(100, 101)})
    installation.add_schedule(1, fired=0)
    ids = iter(range(6001, 7000))

    def write_run(state, **columns):
        end = 1 if state in (SUCCESS, FAILURE) else None
        run = installation.add_run(1, 0, end, state, id=next(ids), **columns)
        installation.add_task(run, "w", 0, end, state, id=next(ids))
        return run

    rerun, *_ = map(write_run, (SUCCESS, FAILURE, RUNNING, RUNNING, SUBMITTED))
    poller = installation.start_poller(2)
    installation.restart_run(rerun, 3)
    new_run_ids = [write_run(FAILURE), write_run(RUNNING, is_sub_process=1)]
    installation.add_task(rerun, "w", 3, id=next(ids))

    def poll_and_restart():
        reported = poller.poll_source(get_timestamp(70)).reported_run_ids
        DolphinSchedulerPoller(installation.database).source.read_batch(poller.cursor, get_timestamp(71), 0)
        return reported

    tables = [installation.translate_name("t_ds_process_instance"), "t_ds_task_instance"]
    assert assert_no_scans(installation.url, tables, poll_and_restart) == [rerun, *new_run_ids]
