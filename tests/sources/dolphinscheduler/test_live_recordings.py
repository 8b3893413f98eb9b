"""The source and `report` on the rows that real servers wrote at each stage of the live scenario."""

from datetime import datetime

import pytest
import sqlalchemy as sa

from healthmon.indicators.runs import find_root_cause_task, is_sample
from healthmon.model.runs import Origin, RunState, TaskState
from healthmon.model.workflows import WorkflowState
from healthmon.utils.units import DAY
from tests.live.dolphinscheduler import oracle
from tests.live.dolphinscheduler.stages import RECORDED_DIALECTS, STAGE_DESCRIPTIONS, get_recording_name
from tests.support.commands import run_json_command
from tests.support.polling import PollingHarness, poll_once
from tests.support.recordings import load_recording, read_expected_results


class Recording:
    """The database of one release, into which each stage can be loaded in turn."""

    def __init__(self, release, database_url):
        self.release, self.url = release, database_url

    def load_stage(self, stage):
        engine = sa.create_engine(self.url, poolclass=sa.NullPool)
        tables = sa.MetaData()
        tables.reflect(engine)
        tables.drop_all(engine)
        name = get_recording_name(stage, self.release, RECORDED_DIALECTS[self.release])
        load_recording(self.url, name)
        self.expected_results = read_expected_results(name)
        self.time = datetime.fromisoformat(self.expected_results["recorded_at"]).timestamp()


@pytest.fixture(scope="module", params=RECORDED_DIALECTS)
def stages(request):
    """Load the stages in order, and return the expected results, a report and two readers' results for each."""
    release = request.param
    server = request.getfixturevalue("mariadb" if RECORDED_DIALECTS[release] == "mysql" else "postgres")
    recording, results, poller = Recording(release, server.create_database()), {}, None
    for stage in STAGE_DESCRIPTIONS:
        recording.load_stage(stage)
        poller = poller or PollingHarness(recording.url)
        poller.poll_source(recording.time)
        report = run_json_command("report", recording.url, now=recording.time)
        results[stage] = {
            "release": release,
            "expected_results": recording.expected_results,
            "sql_counts": oracle.count_with_sql(recording.url),
            "report": {row["workflow"]: row for row in report["workflows"]},
            "incremental_runs": dict(poller.runs),
            "first_read": poll_once(recording.url, recording.time),
            "later_read": poll_once(recording.url, recording.time + 5 * DAY),
        }
    poller.source.close()
    return results


@pytest.fixture
def final(stages):
    return stages["final"]


def get_runs(result, workflow):
    return [result["first_read"].get_run(run["id"]) for run in result["expected_results"]["workflows"][workflow]]


@pytest.mark.parametrize("stage", STAGE_DESCRIPTIONS)
def test_report_counts_equal_the_driver_record_and_plain_sql(stages, stage):
    result = stages[stage]
    assert result["sql_counts"] == oracle.count_from_expected_results(result["expected_results"])
    assert oracle.count_from_report(result["report"]) == oracle.count_expected(result["expected_results"])
    assert not result["first_read"].warnings


@pytest.mark.parametrize("stage", STAGE_DESCRIPTIONS)
def test_incremental_polls_equal_one_first_read(stages, stage):
    assert stages[stage]["incremental_runs"] == stages[stage]["first_read"].runs


def test_old_runs_have_the_same_counts_as_recent_ones(final):
    def get_counts(poller):
        return {
            key: (run.state, run.partial, run.tasks_succeeded, run.tasks_failed, run.tasks_retried, run.tasks_blocked)
            for key, run in poller.runs.items()
        }

    assert get_counts(final["later_read"]) == get_counts(final["first_read"])


def test_report_counts_recoveries_retries_and_blocked_tasks(final):
    assert oracle.get_reported_details(final["report"]) == oracle.get_expected_details(final["release"])


def test_fire_times_during_the_master_outage_are_dropped_by_3_1_and_replayed_by_later_releases(final):
    fires = final["report"]["every_minute"]["fires"]
    assert (fires["on_time"] + fires["late"], fires["missed"]) == oracle.count_fire_times(final["expected_results"])
    assert (fires["missed"] > 0, fires["late"] > 0) == ((True, False) if final["release"] == "3.1.1" else (False, True))


def test_disabled_and_expired_schedules_miss_no_fire_times(final):
    for name, fire_count in (("schedule_offline", 1), ("schedule_expired", 2)):
        assert final["report"][name]["fires"] == {
            "due": fire_count,
            "on_time": fire_count,
            "late": 0,
            "missed": 0,
            "unknown": 0,
        }
    workflows = final["first_read"].workflows.values()
    assert [workflow.name for workflow in workflows if workflow.state is WorkflowState.PAUSED] == ["schedule_offline"]


def test_quartz_proves_the_time_zone(final):
    assert final["first_read"].source.description.endswith("layout, Asia/Shanghai (proven)")


def test_origins_are_those_of_the_driver(final):
    origins = {name: [run.origin for run in get_runs(final, name)] for name in final["expected_results"]["workflows"]}
    assert origins["backfilled"] == [Origin.SCHEDULED, Origin.BACKFILL, Origin.BACKFILL]
    assert origins["partial_start"] == [Origin.SCHEDULED, Origin.MANUAL]
    [child], [parent] = get_runs(final, "ads_export"), get_runs(final, "ads_gmv")
    assert (child.origin, child.parent, child.fire_time) == (Origin.SCHEDULED, parent.workflow, None)


def test_only_complete_uninterrupted_runs_enter_the_runtime_baseline(final):
    def is_last_run_sampled(name):
        return is_sample(get_runs(final, name)[-1])

    assert all(map(is_last_run_sampled, ("dim_users", "failed_then_rerun", "stopped_then_rerun", "serial_wait")))
    for name in ("ods_orders", "paused_then_resumed", "partial_start", "backfilled", "forced_success", "master_killed"):
        assert not is_last_run_sampled(name), name


def test_serial_runs_queue_or_are_discarded(stages):
    result = stages["failed"]
    assert [run.state for run in get_runs(result, "serial_wait")] == [RunState.RUNNING, RunState.QUEUED]
    assert [run.state for run in get_runs(result, "serial_discard")] == [RunState.RUNNING, RunState.DISCARDED]
    first_run, second_run = get_runs(stages["final"], "serial_wait")
    assert second_run.submitted < first_run.ended <= second_run.started


def test_pending_retry_and_lost_attempt_are_not_failures(stages):
    for name in ("retry_delayed", "worker_killed"):
        [run] = get_runs(stages["worker-down"], name)
        assert [(task.name, task.state) for task in run.tasks] == [("load", TaskState.RUNNING)], name


def test_exit_137_is_the_root_cause_where_the_rows_differ_from_a_stop(final):
    [run], [rerun], [stopped_run] = (get_runs(final, name) for name in ("exit_137", "exit_137_then_rerun", "stopped"))
    assert (stopped_run.state, find_root_cause_task(stopped_run)) == (RunState.KILLED, None)
    if final["release"] >= "3.3":
        assert (run.state, [stop.task.name for stop in rerun.manual_stops]) == (RunState.KILLED, ["load"])
    else:
        assert (run.state, find_root_cause_task(run).name) == (RunState.FAILED, "load")
        assert ([failure.task.name for failure in rerun.failures], rerun.manual_stops) == (["load"], ())


def test_root_cause_is_neither_a_killed_sibling_nor_a_conditions_task(final):
    assert find_root_cause_task(get_runs(final, "ended_on_failure")[0]).name == "load"
    assert find_root_cause_task(get_runs(final, "conditions")[0]).name == "check"


def test_health_shows_the_lost_worker_and_the_lost_master(stages):
    health = stages["worker-down"]["first_read"].health
    assert (health.tasks_running, health.tasks_queued > 0) == (0, True)
    for stage, is_alive in (("master-down", False), ("final", True)):
        batch = stages[stage]["first_read"].batches[-1]
        assert [server.alive for server in batch.health.servers if server.role == "master"] == [is_alive]
