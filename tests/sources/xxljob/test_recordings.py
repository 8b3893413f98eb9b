"""Tests on rows that real XXL-JOB installations wrote."""

from collections import Counter
from datetime import datetime

import pytest

from healthmon.errors import SourceError
from healthmon.model.runs import RunState
from healthmon.utils.units import DAY
from tests.support.polling import PollingHarness
from tests.support.recordings import load_recording, read_expected_results, read_manifest

STATE_BY_OUTCOME = {
    "success": "succeeded",
    "failed": "failed",
    "dispatch_failed": "failed",
    "dispatch_unfinished": "running",
}


def poll_recording(server, name, **settings):
    url, manifest = server.create_database(), read_manifest(name)
    load_recording(url, name)
    with PollingHarness(url, history=60 * DAY, **settings) as poller:
        poller.poll_source(datetime.fromisoformat(manifest.get("as_of") or manifest["recorded_at"]).timestamp())
    assert not poller.warnings
    return poller


@pytest.mark.parametrize(
    ("name", "settings"), [("xxljob-alerts", {"timezone": "Asia/Shanghai"}), ("xxljob-wallet", {})]
)
def test_each_jobs_outcomes_match_the_recording(mariadb, name, settings):
    poller = poll_recording(mariadb, name, **settings)
    actual = Counter((run.workflow, "open" if run.is_open else run.state) for run in poller.runs.values())
    expected_results = read_expected_results(name)
    assert actual == Counter(
        {
            (job["key"], state): job[state]
            for job in expected_results["workflows"]
            for state in expected_results["totals"]
        }
    )
    for job in expected_results["workflows"]:
        workflow = poller.workflows[job["key"]]
        assert (workflow.project, workflow.name) == (job["project"], job["workflow"])


@pytest.mark.parametrize(
    ("server", "name", "settings"),
    [("mariadb", "xxljob-clinic", {}), *((s, "xxljob-courses", {"timezone": "UTC"}) for s in ("mariadb", "mysql8"))],
)
def test_outcomes_and_durations_match_the_recording(request, server, name, settings):
    poller, expected_results = (
        poll_recording(request.getfixturevalue(server), name, **settings),
        read_expected_results(name),
    )
    expected = Counter()
    for row in expected_results["by_job_and_outcome"]["rows"]:
        expected[str(row["job_id"]), STATE_BY_OUTCOME[row["outcome"]]] += row["n"]
    assert Counter((run.workflow, run.state) for run in poller.runs.values()) == expected
    successes = [run for run in poller.runs.values() if run.state is RunState.SUCCEEDED]
    for row in expected_results["success_seconds"]["rows"]:
        assert sum(run.ended - run.started for run in successes if run.workflow == str(row["job_id"])) == row["total"]
    assert {period.schedule.zone for workflow in poller.workflows.values() for period in workflow.schedule_periods} == {
        "+08:00"
    }


def test_a_recording_without_zone_evidence_requires_the_timezone_setting(mariadb):
    with pytest.raises(SourceError, match="set `timezone`"):
        poll_recording(mariadb, "xxljob-alerts")
