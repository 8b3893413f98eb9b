"""Tests of the source tracker's entry point, and of the stored runs that it requests after a restart."""

import pytest
from msgspec.structs import replace

from healthmon.model.changes import StoredRuns
from healthmon.model.evaluation_settings import EvaluationSettings
from healthmon.model.runs import Role, Run, RunState, Task, TaskState
from healthmon.model.sources import Batch, TrackerState
from healthmon.model.workflows import Workflow
from healthmon.sources.run_summary import summarise_run
from healthmon.tracking import source_tracker
from healthmon.tracking.source_tracker import EvaluationLevel, SourceTracker
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.support.alert_harness import HOURLY, MIDNIGHT, build_periods

NOW = MIDNIGHT + 10 * MINUTE
SETTINGS = EvaluationSettings()
CATALOG = (
    Workflow("hourly", "hourly", schedule_periods=build_periods(HOURLY)),
    *(Workflow(key, key) for key in ("pay", "ship", "idle")),
)
NO_STORED_RUNS = StoredRuns((), {})


def build_run(workflow, submitted, state=RunState.SUCCEEDED, **fields):
    return Run(f"{workflow}-{submitted}", workflow, state, submitted, submitted, submitted + MINUTE, **fields)


FIRST_BATCH = Batch(
    NOW,
    CATALOG,
    (
        build_run("hourly", MIDNIGHT, fire_time=MIDNIGHT),
        build_run("pay", NOW - 2 * DAY),
        build_run("ship", NOW - 2 * DAY),
    ),
    loaded_since=NOW - 30 * DAY,
)


def create_tracker():
    return SourceTracker(TrackerState("main"), SETTINGS)


@pytest.fixture
def restart_tracker(monkeypatch):
    """Return a function that applies a batch to a new tracker, and returns a tracker restored from its changes."""
    monkeypatch.setattr(source_tracker, "_PRELOADED_HISTORY_COUNT", 0)

    def restore_tracker(batch=FIRST_BATCH, settings=SETTINGS):
        tracker = create_tracker()
        changes = tracker.apply_batches([batch])
        return SourceTracker(tracker.state, settings, changes.snapshots.values())

    return restore_tracker


def test_one_call_returns_definitions_runs_findings_and_indicators():
    failure = build_run("pay", NOW - HOUR, RunState.FAILED)
    batches = [replace(FIRST_BATCH, is_loading=True), Batch(NOW, runs=(failure,))]
    changes = create_tracker().apply_batches(batches, NO_STORED_RUNS)
    assert changes.redefined == {"hourly", "pay", "ship", "idle"}
    assert changes.runs == [*FIRST_BATCH.runs, failure]
    assert [finding.ref for finding in changes.findings] == [("main", "pay")]
    assert changes.snapshots["pay"].indicators.window.run_count == 2


def test_a_caller_without_a_store_receives_no_runs():
    assert create_tracker().apply_batches([FIRST_BATCH]).runs == []


@pytest.mark.parametrize("level", [EvaluationLevel.NONE, EvaluationLevel.STATUSES])
def test_a_later_call_does_the_evaluation_that_a_lower_level_omitted(level):
    batch = Batch(NOW + 2 * MINUTE, runs=(build_run("pay", NOW, RunState.FAILED),))
    direct, deferred = create_tracker(), create_tracker()
    for tracker in direct, deferred:
        tracker.apply_batches([FIRST_BATCH])
    expected = direct.apply_batches([batch])
    first, second = deferred.apply_batches([batch], level=level), deferred.apply_batches(())
    assert len(expected.findings) == 1
    assert (first.findings + second.findings, second.snapshots) == (expected.findings, expected.snapshots)


def test_only_a_definition_with_a_different_value_is_redefined():
    tracker = create_tracker()
    tracker.apply_batches([FIRST_BATCH])
    catalog = tuple(
        replace(workflow, name="renamed" if workflow.key == "pay" else workflow.name) for workflow in CATALOG
    )
    assert tracker.apply_batches([Batch(NOW + 15, catalog)]).redefined == {"pay"}
    assert tracker.apply_batches([Batch(NOW + 30, tuple(map(replace, catalog)))]).redefined == set()


@pytest.mark.parametrize(
    ("batch", "expected_keys"),
    [
        pytest.param(Batch(NOW + 15, CATALOG), [], id="no change"),
        pytest.param(Batch(NOW + 15, runs=(build_run("pay", NOW - MINUTE),)), ["pay"], id="new run"),
        pytest.param(Batch(NOW + 15, vanished=(("ship", "1"),)), ["ship"], id="vanished run"),
        pytest.param(Batch(NOW + 15, CATALOG[:-1]), ["idle"], id="deleted workflow"),
        pytest.param(Batch(NOW + 15, (*CATALOG[:-1], Workflow("idle", "new"))), ["idle"], id="renamed workflow"),
        pytest.param(Batch(NOW + HOUR), ["hourly"], id="fire time"),
        pytest.param(Batch(NOW + 8 * DAY), ["hourly", "pay", "ship"], id="expired indicators"),
    ],
)
def test_after_a_restart_only_the_histories_that_a_batch_affects_are_requested(restart_tracker, batch, expected_keys):
    assert restart_tracker().build_stored_run_query([batch]).workflows == expected_keys


def test_the_history_of_a_waiting_workflow_is_requested_with_its_upstream(restart_tracker):
    wait = Task("wait", TaskState.RUNNING, NOW - MINUTE, role=Role.WAIT, upstreams=("pay",))
    waiting_run = summarise_run(Run("waiting", "ship", RunState.RUNNING, NOW - MINUTE, NOW - MINUTE), [wait])
    tracker = restart_tracker(replace(FIRST_BATCH, runs=(waiting_run,)))
    batch = Batch(NOW + 15, runs=(build_run("pay", NOW - MINUTE, RunState.FAILED),))
    assert tracker.build_stored_run_query([batch]).workflows == ["pay", "ship"]


@pytest.mark.parametrize("is_load_interrupted", [True, False])
def test_every_history_is_requested_to_finish_a_load_or_to_apply_new_settings(restart_tracker, is_load_interrupted):
    settings = SETTINGS if is_load_interrupted else replace(SETTINGS, window=DAY)
    tracker = restart_tracker(replace(FIRST_BATCH, is_loading=is_load_interrupted), settings)
    assert tracker.build_stored_run_query([Batch(NOW + 15)]).workflows == [workflow.key for workflow in CATALOG]


def test_a_workflow_is_not_evaluated_until_its_history_is_supplied(restart_tracker):
    tracker, batch = restart_tracker(), Batch(NOW + 15, (*CATALOG[1:], replace(CATALOG[0], name="new")))
    assert tracker.apply_batches([batch], NO_STORED_RUNS).snapshots["hourly"].indicators.window.run_count == 1
    assert tracker.build_stored_run_query([Batch(NOW + 30)]).workflows == ["hourly"]


def test_only_runs_that_are_too_old_to_be_in_memory_are_requested_by_key():
    tracker = create_tracker()
    old_open_run = Run("open", "ship", RunState.RUNNING, NOW - 20 * DAY, NOW - 20 * DAY)
    tracker.apply_batches([replace(FIRST_BATCH, runs=(*FIRST_BATCH.runs, old_open_run))])
    old_run = build_run("pay", NOW - 20 * DAY)
    batch = Batch(NOW + 15, runs=(old_run, old_open_run, build_run("pay", NOW - MINUTE)))
    assert tracker.build_stored_run_query([batch]).old_runs == [("pay", old_run.key)]
