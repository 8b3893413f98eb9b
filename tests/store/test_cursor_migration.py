"""Tests that every source resumes from a cursor that release 0.1.0 wrote, once the store is migrated."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from healthmon.model.runs import RunState
from healthmon.store import tables
from healthmon.store.database import Store
from healthmon.utils.units import DAY
from tests.sources.scheduler_adapters import create_file_scheduler
from tests.store.make_cursor_fixture import BATCH_LIMITS, FIXTURE_PATH, KINDS, POLL_TIME, write_history
from tests.support.polling import PollingHarness, poll_once

CAPTURES = json.loads(FIXTURE_PATH.read_text())


def migrate_cursor(directory, kind, cursor):
    """Add a source with `cursor` to the store of release 0.1.0, open that store, and return the source's cursor."""
    path = directory / "store.db"
    path.write_bytes(gzip.decompress(FIXTURE_PATH.with_name("store.db.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as connection, connection:
        body = json.dumps({"name": "old", "kind": kind}).encode()
        connection.execute("insert into sources (name, cursor, body) values ('old', ?, ?)", (cursor, body))
    with closing(Store(f"sqlite:///{path}")) as store, store.begin_read() as connection:
        return connection.execute(tables.sources.select().filter_by(name="old")).one().cursor


@pytest.mark.parametrize("stage", BATCH_LIMITS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_migrated_cursor_resumes_without_rereading_history_or_losing_an_open_run(tmp_path, kind, stage):
    capture = CAPTURES[f"{kind}, {stage}"]
    assert capture["is_loading"] == (stage != "loaded")
    finished_keys = {key for key, is_open in capture["is_open_by_run"].items() if not is_open}
    open_keys = capture["is_open_by_run"].keys() - finished_keys
    with closing(create_file_scheduler(kind, tmp_path)) as scheduler:
        deleted_run, finishing_run = write_history(scheduler)
        scheduler.delete_run(deleted_run)
        scheduler.complete_run(finishing_run, POLL_TIME + 20)
        scheduler.fail_run(scheduler.start_run("orders", POLL_TIME, POLL_TIME + 2), POLL_TIME + 30)
        expected = {run.key: run for run in poll_once(now=POLL_TIME + 60, **scheduler.source_config).runs.values()}
        with PollingHarness(**scheduler.source_config) as poller:
            poller.cursor = migrate_cursor(tmp_path, kind, capture["cursor"])
            actual = poller.poll_source(POLL_TIME + 60)
    assert not poller.warnings
    # After any restart, `sql` reports the failed runs that it rechecks once more.
    rechecked_keys = {key for key, run in expected.items() if kind == "sql" and run.state is RunState.FAILED}
    assert sorted(run.key for run in actual) == sorted(expected.keys() - (finished_keys - rechecked_keys))
    assert all(run == expected[run.key] for run in actual)
    assert [run.state for run in actual if run.ended > POLL_TIME].count(RunState.SUCCEEDED) == 1
    assert {key for batch in poller.batches for _, key in batch.vanished} == open_keys - expected.keys()
    assert poller.batches[-1].read_until == POLL_TIME + 60


def test_a_source_that_was_never_read_keeps_having_no_cursor(tmp_path):
    assert migrate_cursor(tmp_path, "", None) is None


@pytest.mark.parametrize(
    ("kind", "cursor"),
    [
        ("dolphinscheduler", {"runs": {}, "tasks": {}}),
        ("airflow", {"runs": {}, "log": {}, "loaded_since": POLL_TIME, "swept_until": POLL_TIME}),
        ("azkaban", {"mark": {}, "history": None, "newest": 0, "watched": {}}),
        ("xxljob", {"mark": {}, "history": None, "newest": 0.0, "tracked": {}}),
    ],
)
def test_the_cursor_of_a_scheduler_without_runs_finds_its_first_run(tmp_path, kind, cursor):
    with closing(create_file_scheduler(kind, tmp_path)) as scheduler:
        scheduler.add_workflow("orders", since=POLL_TIME - DAY)
        scheduler.fail_run(scheduler.start_run("orders", POLL_TIME, POLL_TIME + 2), POLL_TIME + 30)
        with PollingHarness(**scheduler.source_config) as poller:
            poller.cursor = migrate_cursor(tmp_path, kind, json.dumps({"read_until": POLL_TIME} | cursor))
            assert [run.state for run in poller.poll_source(POLL_TIME + 60)] == [RunState.FAILED]
    assert not poller.warnings


@pytest.mark.parametrize("kind", ["airflow", "cron"])
def test_a_migrated_load_that_has_no_start_time_stops_at_the_start_of_the_history(tmp_path, kind):
    with closing(create_file_scheduler(kind, tmp_path)) as scheduler:
        write_history(scheduler)
        with PollingHarness(**scheduler.source_config, history=8 * DAY) as poller:
            poller.cursor = migrate_cursor(tmp_path, kind, CAPTURES[f"{kind}, first batch"]["cursor"])
            oldest_start_time = min(run.started for run in poller.poll_source(POLL_TIME))
    assert 7 * DAY < POLL_TIME - oldest_start_time < 8 * DAY
