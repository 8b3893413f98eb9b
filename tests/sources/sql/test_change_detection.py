"""Tests of change detection in the `runs` query."""

import re

import pytest

from healthmon.errors import SourceError
from healthmon.sources.sql import source
from healthmon.utils.units import DAY, HOUR
from tests.sources.sql.conftest import DOCS_PAGE
from tests.support.query_plans import assert_no_scans

parametrize_backends = pytest.mark.parametrize("scheduler", ["sqlite", "postgres", "mariadb", "mysql8"], indirect=True)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(source.SqlReader, "page_size", 10)
    monkeypatch.setattr(source, "_ROWS_PER_RESCAN", 5)


def use_updated_at_query(scheduler, id="id"):
    scheduler.settings["queries"] = {
        "workflows": scheduler.settings["queries"]["workflows"],
        "runs": f"select {id} as id, job_id as workflow_id, status as state, began as started_at, "
        "finished as ended_at, planned as updated_at from job_run",
    }


@parametrize_backends
def test_only_changes_are_reported_starting_from_an_empty_table(scheduler):
    assert scheduler.read_states() == {}
    scheduler.add_runs([1, 4], status=1, finished=None)
    assert scheduler.read_states() == {"1": "running", "4": "running"}
    assert scheduler.read_states() == {}
    scheduler.update_run(4, status=3, finished=1)
    scheduler.add_runs([2, 5])  # 2 commits after 4
    scheduler.execute_sql("delete from job_run where id = 1")
    scheduler.restart_source()
    batch = scheduler.read_batch()
    assert {run.key: run.state for run in batch.runs} == {"2": "succeeded", "4": "failed", "5": "succeeded"}
    assert batch.vanished == (("1", "1"),) and scheduler.read_states() == {}


def test_history_loads_newest_first_and_includes_an_old_open_run(scheduler, small_batches):
    scheduler.add_runs([1], status=1, began=2000, finished=None)
    scheduler.add_runs(range(2, 30), began=1000, finished=999)
    scheduler.add_runs(range(30, 40), began=50, finished=49)
    scheduler.add_runs(range(40, 50))
    first_batch, *other_batches = scheduler.read_batches()
    assert sorted(int(run.key) for run in first_batch.runs) == [*range(40, 50)]
    assert sorted(int(run.key) for batch in other_batches for run in batch.runs) == [1, *range(30, 40)]
    assert (first_batch.loaded_since, other_batches[-1].loaded_since) == (scheduler.now - 2 * HOUR, None)


def test_rerun_of_a_failure_is_detected_in_one_poll_and_of_a_success_in_one_rescan(scheduler, small_batches):
    scheduler.add_runs([1], status=3, began=50, finished=49)
    scheduler.add_runs(range(2, 30), began=50, finished=49)
    scheduler.read_batches()
    scheduler.update_run(1, status=1, finished=49)
    scheduler.update_run(2, status=3, finished=0)
    [rerun] = scheduler.read_batch().runs
    assert (rerun.key, rerun.state, rerun.ended) == ("1", "running", None)
    assert [(run.key, run.state) for _ in range(6) for run in scheduler.read_batch().runs] == [("2", "failed")]


def test_read_until_advances_only_after_all_updated_rows_are_read_following_downtime(scheduler, small_batches):
    use_updated_at_query(scheduler)
    scheduler.add_runs([1])
    initial_read_until = scheduler.read_batch().read_until
    scheduler.add_runs(range(2, 27), began=-1, finished=-2)
    scheduler.now += DAY
    *earlier_batches, last_batch = batches = scheduler.read_batches()
    assert {batch.read_until for batch in earlier_batches} == {
        initial_read_until
    } and last_batch.read_until == scheduler.now
    assert sorted(int(run.key) for batch in batches for run in batch.runs) == [*range(2, 27)]


@parametrize_backends
def test_updated_at_detects_any_change_in_one_poll_even_with_text_ids(scheduler, small_batches):
    is_postgres = scheduler.url.startswith("postgres")
    use_updated_at_query(scheduler, "md5(id::text)::uuid" if is_postgres else "cast(id as char)")
    scheduler.add_runs(range(1, 25), began=50, finished=49)
    scheduler.add_runs([25], status=1, began=50, finished=None)
    assert len(scheduler.read_states()) == 25
    scheduler.update_run(25, status=4, finished=0)
    scheduler.execute_sql(f"update job_run set status = 3, planned = '{scheduler.format_time(0.01)}' where id = 3")
    assert sorted(scheduler.read_states().values()) == ["failed", "killed"]


def test_adding_or_removing_updated_at_loads_the_history_again(scheduler):
    id_queries = scheduler.settings["queries"]
    scheduler.add_runs([1], began=50, finished=49)
    assert scheduler.read_states() == {"1": "succeeded"}
    use_updated_at_query(scheduler)
    for run_id in (2, 3):
        scheduler.restart_source()
        scheduler.add_runs([run_id], began=50, finished=49)
        assert len(scheduler.read_states()) == run_id
        scheduler.settings["queries"] = id_queries


def test_text_ids_require_updated_at(scheduler):
    scheduler.settings["queries"]["runs"] = scheduler.settings["queries"]["runs"].replace(
        "select id", "select 'a' as id"
    )
    scheduler.add_runs([1])
    with pytest.raises(SourceError, match="add a column updated_at"):
        scheduler.read_batch()


@pytest.mark.parametrize("scheduler", ["postgres", "mariadb", "mysql8"], indirect=True)
@pytest.mark.parametrize("has_updated_at", [False, True])
def test_steady_state_poll_does_no_full_scan_of_runs_or_tasks(scheduler, has_updated_at, monkeypatch):
    monkeypatch.setattr(source, "_ROWS_PER_RESCAN", 100)
    if has_updated_at:
        use_updated_at_query(scheduler)
        scheduler.execute_sql("create index job_run_planned on job_run (planned)")
    scheduler.add_runs(range(1, 4000), began=50, finished=49)
    scheduler.insert_rows("step_run", *((id, "load", 1, 2, None, None) for id in range(1, 4000)))
    scheduler.add_runs([4000], status=1, finished=None)
    scheduler.read_batches()
    scheduler.read_batch()
    scheduler.add_runs([4001], began=0, finished=0)
    assert assert_no_scans(scheduler.url, ["job_run", "step_run"], scheduler.read_states) == {"4001": "succeeded"}


def test_a_mass_update_reloads_the_history_once_and_hides_no_new_run(scheduler, small_batches):
    use_updated_at_query(scheduler)
    scheduler.add_runs(range(1, 60), began=50, finished=49)
    scheduler.read_batches()
    scheduler.execute_sql(f"update job_run set status = 4, planned = '{scheduler.format_time(0)}'")
    assert scheduler.read_states() == dict.fromkeys(map(str, range(1, 60)), "killed")
    scheduler.add_runs([60], status=3, began=0, finished=0)
    scheduler.now += 15
    (batch,) = scheduler.read_batches()
    assert ([run.key for run in batch.runs], batch.read_until) == (["60"], scheduler.now)


@pytest.mark.parametrize("finished", [0, None], ids=["with an end time", "without any time"])
def test_a_queued_row_without_a_time_is_reported_at_the_poll_after_it_fails(scheduler, small_batches, finished):
    scheduler.add_runs(range(1, 60), began=50, finished=49)
    scheduler.read_batches()
    scheduler.add_runs([60], status=0, began=None, finished=None)
    scheduler.add_runs(range(61, 120), began=50, finished=49)
    assert "60" not in scheduler.read_states()
    scheduler.restart_source()
    scheduler.update_run(60, status=3, finished=finished)
    batch = scheduler.read_batch()
    assert [(run.state, run.ended) for run in batch.runs if run.key == "60"] == [("failed", scheduler.now)]
    assert batch.warnings == ()
    scheduler.now += 15
    assert "60" not in scheduler.read_states()


def test_an_old_failed_row_without_a_time_is_skipped_and_a_new_one_is_reported(scheduler):
    scheduler.add_runs([1], status=3, began=None, finished=None)
    assert scheduler.read_states() == {}
    scheduler.add_runs([2], status=3, began=None, finished=None)
    assert scheduler.read_states() == {"2": "failed"}


@parametrize_backends
def test_a_failure_with_a_placeholder_end_time_is_reported(scheduler):
    scheduler.settings["queries"]["runs"] = scheduler.settings["queries"]["runs"].replace(
        "finished as ended_at", "'9999-12-31 00:00:00' as ended_at"
    )
    scheduler.add_runs([1], status=3)
    (run,) = scheduler.read_batch().runs
    assert (run.state, run.ended) == ("failed", run.started)


def test_a_grouped_runs_query_causes_a_warning(scheduler):
    scheduler.settings["queries"]["runs"] += " GROUP BY id"
    (warning,) = scheduler.read_batch().warnings
    assert warning.startswith("queries.runs: GROUP BY can make the database read the whole table")


@parametrize_backends
def test_the_documented_query_for_retries_selects_the_last_attempt(scheduler):
    scheduler.add_runs([1], status=3)
    scheduler.add_runs([2], status=2)
    scheduler.execute_sql("alter table job_run add first_id integer default 1")
    scheduler.settings["queries"]["runs"] = re.search(r"^    select id, job_id.*?first_id$", DOCS_PAGE, re.S | re.M)[0]
    (batch,) = scheduler.read_batches()
    assert ([(run.key, run.state) for run in batch.runs], batch.warnings) == ([("1", "succeeded")], ())
