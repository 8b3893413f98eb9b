"""Tests on rows that real DolphinScheduler installations wrote."""

from collections import Counter
from datetime import datetime

import pytest
import sqlalchemy as sa

from healthmon.errors import SourceError
from healthmon.model.runs import Origin
from healthmon.model.workflows import Link, LinkKind, WorkflowState
from healthmon.sources.database import Database
from tests.sources.dolphinscheduler.installation import SHANGHAI, DolphinSchedulerPoller
from tests.support.recordings import load_recording, read_expected_results


@pytest.fixture
def recording_reader(postgres):
    url = postgres.create_database()
    database = Database(url)

    def read_recording(name, poll_time, timezone=None):
        load_recording(url, f"dolphinscheduler-{name}")
        poller = DolphinSchedulerPoller(database, timezone=timezone).poll_source(
            datetime.fromisoformat(poll_time).timestamp()
        )
        with database.open_snapshot() as connection:
            expected_rows = connection.execute(
                sa.text(
                    "select r.id, extract(epoch from r.start_time at time zone 'Asia/Shanghai')::float, "
                    "extract(epoch from r.end_time at time zone 'Asia/Shanghai')::float, "
                    "count(*) filter (where t.state = 7), count(*) filter (where t.state = 6) "
                    "from t_ds_process_instance r "
                    "left join t_ds_task_instance t on t.process_instance_id = r.id and t.flag = 1 group by r.id"
                )
            )
            assert {
                key: (run.started, run.ended, run.tasks_succeeded, run.tasks_failed) for key, run in poller.runs.items()
            } == {row[0]: pytest.approx(row[1:], abs=1e-3, rel=0) for row in expected_rows}
        assert not poller.warnings
        return poller

    yield read_recording
    database.close()


def test_the_backlog_made_48_of_57_runs_late(recording_reader):
    poller = recording_reader("3.2.0-backlog", "2023-12-16T00:00+08:00", SHANGHAI)
    runs = [run for run in poller.runs.values() if not run.is_dry_run]
    assert len(runs) == 57
    assert [run.started - run.fire_time > 60 for run in runs if run.origin is Origin.SCHEDULED] == [True] * 48
    assert [entry.state for entry in poller.workflows.values() if entry.schedule_periods] == [WorkflowState.PAUSED] * 2


def test_the_zone_cannot_be_detected_from_offline_schedules(recording_reader):
    with pytest.raises(SourceError, match="set `timezone`"):
        recording_reader("3.2.0-backlog", "2023-12-16T00:00+08:00")


def test_sub_workflow_runs_reference_their_parent(recording_reader):
    poller = recording_reader("3.2.2-subworkflows", "2025-09-23T11:40:20+08:00")
    assert poller.source.description == "3.2 layout, Asia/Shanghai (proven)"
    parent = poller.workflows[int(poller.runs[103].workflow)]
    children = [run for run in poller.runs.values() if run.parent]
    assert [run.parent for run in children] == [parent.key] * 3
    assert {Link(LinkKind.CONTAINS, run.workflow) for run in children} == set(parent.links)
    assert sum(workflow.active_schedule is not None for workflow in poller.workflows.values()) == 13


def test_outcomes_and_names_match_the_expected_values(recording_reader):
    expected = read_expected_results("dolphinscheduler-qdata")
    poller = recording_reader("qdata", expected["at"])
    assert Counter((run.workflow, run.state) for run in poller.runs.values()) == Counter(
        {(entry["key"], state): entry[state] for entry in expected["workflows"] for state in ("succeeded", "failed")}
    )
    for entry in expected["workflows"]:
        workflow = poller.workflows[int(entry["key"])]
        assert (workflow.project, workflow.name) == (entry["project"], entry["workflow"])
    start_delays = sorted(
        run.started - run.fire_time for run in poller.runs.values() if run.fire_time and run.state == "failed"
    )
    assert (len(start_delays), round(start_delays[0] / 3600, 1), round(start_delays[-1] / 3600, 1)) == (7, 9.6, 61.9)
