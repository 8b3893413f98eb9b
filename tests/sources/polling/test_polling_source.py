"""Tests of the rules of `PollingSource` that need no particular scheduler, on the example source."""

from contextlib import closing

import pytest

from docs.examples.acme_source import AcmeReader
from healthmon.errors import SourceError
from healthmon.model.runs import RunState
from healthmon.sources.polling import RoundRobinQueue
from healthmon.sources.polling.warning_log import MAX_WARNINGS, WarningLog
from healthmon.utils.units import DAY, HOUR
from tests.sources.dolphinscheduler.installation import MIDNIGHT
from tests.sources.scheduler_adapters import create_file_scheduler
from tests.support.polling import PollingHarness


@pytest.fixture
def scheduler(tmp_path):
    with closing(create_file_scheduler("acme", tmp_path)) as scheduler:
        scheduler.add_workflow("orders", since=MIDNIGHT - DAY)
        yield scheduler


@pytest.fixture
def poller(scheduler):
    with PollingHarness(**scheduler.source_config) as poller:
        yield poller


def test_a_poll_that_fails_can_be_repeated_with_the_same_cursor(scheduler, poller, monkeypatch):
    run = scheduler.start_run("orders", MIDNIGHT, MIDNIGHT)
    poller.poll_source(MIDNIGHT + 10)
    scheduler.fail_run(run, MIDNIGHT + 20)
    scheduler.restart_run(run, MIDNIGHT + 30)

    def raise_source_error(*_):
        raise SourceError("the connection was lost")

    with monkeypatch.context() as patch, pytest.raises(SourceError):
        patch.setattr(AcmeReader, "read_health", raise_source_error)
        poller.poll_source(MIDNIGHT + 40)
    assert [run.state for run in poller.poll_source(MIDNIGHT + 50)] == [RunState.FAILED, RunState.RUNNING]


def test_idle_runs_are_rechecked_round_robin_and_others_at_every_poll(scheduler, poller, monkeypatch):
    monkeypatch.setattr(AcmeReader, "idle_runs_per_poll", 2)
    monkeypatch.setattr(AcmeReader, "select_idle_ids", lambda _, poll: sorted(poll.tracked_runs.keys() - {6}))
    runs = [scheduler.start_run("orders", None, MIDNIGHT + index) for index in range(6)]
    poller.poll_source(MIDNIGHT + 10)
    for run in runs:
        scheduler.fail_run(run, MIDNIGHT + 20)
    reported_keys = [sorted(run.key for run in poller.poll_source(MIDNIGHT + 30 + index)) for index in range(3)]
    assert reported_keys == [["1", "2", "6"], ["3", "4"], ["5"]]


def test_a_run_of_an_unknown_workflow_causes_one_early_read_of_the_catalog(scheduler, poller):
    poller.poll_source(MIDNIGHT)
    scheduler.add_workflow("new", since=MIDNIGHT)
    scheduler.add_workflow("deleted", since=MIDNIGHT)
    scheduler.execute_sql("delete from acme_job where name = 'deleted'")
    has_catalog = []
    for name in ("orders", "new", "deleted", "deleted"):
        scheduler.start_run(name, None, MIDNIGHT)
        poller.poll_source(MIDNIGHT)
        has_catalog.append(poller.batches[0].catalog is not None)
    assert has_catalog == [False, True, True, False]


def test_a_round_robin_queue_serves_every_candidate_while_new_ones_arrive():
    queue = RoundRobinQueue()
    batches = [queue.get_next_batch(candidates, 2) for candidates in ([1, 2, 3], [0, 1, 2, 3], [0, 1, 3], [])]
    assert batches == [[1, 2], [3, 1], [0, 3], []]


def test_warnings_are_limited_and_those_of_the_catalog_come_first():
    log = WarningLog()
    log.catalog_warnings = ["schedule"]
    warnings = log.update_warnings([f"run {index}" for index in range(1000)], MIDNIGHT)
    assert (len(warnings), warnings[0]) == (MAX_WARNINGS + 1, "schedule")
    assert warnings[-1] == "further warnings are omitted: the limit is 50"
    assert log.update_warnings([], MIDNIGHT + HOUR) == warnings
    assert log.update_warnings([], MIDNIGHT + 2 * DAY) == ("schedule",)


def test_new_rows_are_read_although_the_merged_gaps_cover_a_page_of_rows_that_were_read(scheduler, poller, monkeypatch):
    monkeypatch.setattr(AcmeReader, "page_size", 100)
    poller.poll_source(MIDNIGHT)
    ids = range(2, 1002, 2)  # more gaps than a query has ranges
    values = ", ".join(f"({row_id}, 1, 'ok', true, null, {MIDNIGHT}, {MIDNIGHT + 1})" for row_id in ids)
    scheduler.execute_sql(f"insert into acme_run values {values}")
    actual_ids = []
    for _ in range(10):
        batch, poller.cursor = poller.source.read_batch(poller.cursor, MIDNIGHT + 10, MIDNIGHT - DAY)
        actual_ids += [int(run.key) for run in batch.runs]
    assert sorted(actual_ids) == list(ids)
    assert (batch.has_more, batch.read_until) == (False, MIDNIGHT + 10)
