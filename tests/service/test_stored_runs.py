"""Tests that the store supplies a run's earlier state when a source reports it again after it has left memory."""

import pytest
from msgspec.structs import replace

from healthmon.model.runs import RunState
from healthmon.reports.indicators import build_report
from healthmon.utils.units import DAY


@pytest.fixture
def old_failed_run(harness):
    """A run of `pay` that failed 20 days ago, and was followed by a success."""
    harness.start_replica()
    for state in RunState.FAILED, RunState.SUCCEEDED:
        harness.add_run("pay", state)
        harness.run_jobs()
    harness.run_jobs(20 * DAY)
    harness.add_run("pay", RunState.SUCCEEDED)
    harness.run_jobs()
    assert harness.pager.notifications == [("page", ["pay"]), ("recovery", ["pay"])]
    return harness.sources["a"].runs[0]


def test_a_successful_rerun_of_an_old_failure_counts_as_recovered(harness, old_failed_run):
    rerun = replace(old_failed_run, state=RunState.SUCCEEDED, started=harness.now, ended=harness.now + 5)
    harness.sources["a"].runs.append(rerun)
    harness.run_jobs()
    counts = build_report(harness.replicas[0].context.fleet, harness.now)["totals"]["runs"]
    assert (counts["succeeded"], counts["recovered"]) == (2, 1)


def test_an_old_failure_that_is_reported_again_is_counted_once(harness, old_failed_run):
    harness.sources["a"].runs.append(old_failed_run)
    harness.run_jobs()
    assert harness.replicas[0].context.fleet.snapshots["a", "pay"].status.failed_total == 1
