"""The contract tests, which run against every source and the example in the docs.

The same events in each scheduler's tables give the same indicators and pages, and every source follows the polling
protocol.
"""

import shutil
from contextlib import closing
from pathlib import Path
from statistics import mean, median, stdev

import pytest
import sqlalchemy as sa

from dev.testing.servers import execute_sql
from healthmon.analysis.snapshot import build_fleet_snapshot
from healthmon.channels.base import Channel
from healthmon.config.settings import Settings
from healthmon.errors import SourceError
from healthmon.indicators.runs import is_resolving_run
from healthmon.reports.indicators import build_report
from healthmon.service.replica import Replica
from healthmon.sources.dolphinscheduler import history_loader
from healthmon.sources.dolphinscheduler.source import MAX_NEW_ROWS
from healthmon.sources.polling import SchedulerReader, catalog
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.sources.dolphinscheduler.installation import MIDNIGHT
from tests.sources.scheduler_adapters import (
    FILE_SCHEDULERS,
    AcmeAdapter,
    AirflowAdapter,
    AzkabanAdapter,
    CronAdapter,
    DolphinSchedulerAdapter,
    InHouseAdapter,
    XxlJobAdapter,
    create_file_scheduler,
)
from tests.support.polling import PollingHarness, poll_once

SCHEDULERS = {
    "dolphinscheduler-2.0": ("postgres", DolphinSchedulerAdapter, "2.0.9"),
    "dolphinscheduler-3.1": ("mariadb", DolphinSchedulerAdapter, "3.1.2"),
    "dolphinscheduler-3.4": ("postgres", DolphinSchedulerAdapter, "3.4.1"),
    "airflow-2.10": ("mariadb", AirflowAdapter, "airflow-2.10.5-mysql"),
    "airflow-3.4": ("postgres", AirflowAdapter, "airflow-3.4.1-postgresql"),
    "azkaban-3.80": ("mariadb", AzkabanAdapter, "azkaban-3.80.1-mysql"),
    "azkaban-4.0": ("mariadb", AzkabanAdapter, "azkaban-4.0.0-mysql"),
    "xxljob-2.4": ("mariadb", XxlJobAdapter, "xxljob-2.4.2-mysql"),
    "sql": ("postgres", InHouseAdapter),
    "cron": (None, CronAdapter),
    "acme": ("postgres", AcmeAdapter),
}
END = MIDNIGHT + 7.5 * HOUR
RUNTIMES = [100, 110, 150, 90, 120, 100]

EXPECTED = {
    "runs": {"succeeded": 6, "failed": 1, "killed": 0, "open": 0, "recovered": 1, "failed_upstream": 0},
    "failure_rate": 2 / 7,
    "tasks": {"succeeded": 12, "failed": 1, "retried": 2, "blocked": 1},  # the rerun is a second attempt too
    "task_failure_rate": 1 / 13,
    "runtime": {
        "last_seconds": RUNTIMES[-1],
        "baseline_seconds": median(RUNTIMES),
        "fluctuation": stdev(RUNTIMES) / mean(RUNTIMES),
    },
    "blocking": {"runs": 1, "rate": 1 / 7, "wait_seconds": 0},
    "fires": {"due": 8, "on_time": 6, "late": 1, "missed": 1, "unknown": 0},
    "misfire_rate": 2 / 8,
}

# Overrides of EXPECTED for schedulers that record the events differently.
RERUN_IS_A_NEW_RUN = {
    "runs": EXPECTED["runs"] | {"failed": 2, "recovered": 0},
    "failure_rate": 2 / 8,
    "tasks": {"succeeded": 12, "failed": 2, "retried": 1, "blocked": 2},
    "task_failure_rate": 2 / 14,
    "blocking": {"runs": 2, "rate": 2 / 8, "wait_seconds": 0},
}
A_JOB_IS_ONE_TASK = {"tasks": {"succeeded": 6, "failed": 2, "retried": 1, "blocked": 2}, "task_failure_rate": 2 / 8}
NO_RETRIES_OR_LINKS = {
    "tasks": {"succeeded": 6, "failed": 2, "retried": 0, "blocked": 0},
    "blocking": {"runs": 0, "rate": 0, "wait_seconds": 0},
}
RERUN_OVERWRITES_TASKS = {"tasks": EXPECTED["tasks"] | {"retried": 1}}
DIFFERENCES = {
    InHouseAdapter: RERUN_OVERWRITES_TASKS,
    AcmeAdapter: RERUN_IS_A_NEW_RUN,
    AzkabanAdapter: RERUN_IS_A_NEW_RUN,
    XxlJobAdapter: RERUN_IS_A_NEW_RUN | A_JOB_IS_ONE_TASK,
    CronAdapter: RERUN_IS_A_NEW_RUN | A_JOB_IS_ONE_TASK | NO_RETRIES_OR_LINKS,
}
RERUN_OVERWRITES_RUN = {
    "runs": EXPECTED["runs"] | {"recovered": 0},
    "failure_rate": 1 / 7,
    "fires": EXPECTED["fires"] | {"on_time": 5, "late": 2},
    "misfire_rate": 3 / 8,
}


def simulate_scenario(scheduler):
    """Write the events of eight hourly fire times to `scheduler`, and yield each poll time."""
    scheduler.add_workflow("orders", since=MIDNIGHT - 30 * MINUTE)
    yield MIDNIGHT - 20 * MINUTE
    runtimes = iter(RUNTIMES)
    for hour, outcome in enumerate(["succeeds", "fails", "succeeds", "retries", "late", "missed", "rerun", "succeeds"]):
        fire_time = MIDNIGHT + hour * HOUR
        start_time = fire_time + (4 * MINUTE if outcome == "late" else 2)
        if outcome != "missed":
            run = scheduler.start_run("orders", fire_time, start_time)
            yield start_time + 20
            if outcome == "retries":
                scheduler.retry_task(run, start_time + 40)
                yield start_time + 45
            if outcome in ("fails", "rerun"):
                scheduler.fail_run(run, start_time + 50)
                yield start_time + 55
            if outcome == "rerun":
                start_time += 10 * MINUTE
                run = scheduler.restart_run(run, start_time)
                yield start_time + 20
            if outcome != "fails":
                scheduler.complete_run(run, start_time + next(runtimes))
        yield from (fire_time + 15 * MINUTE, fire_time + 30 * MINUTE)


class ContractTestChannel(Channel):
    def __init__(self):
        self.messages = []

    def send_message(self, message, done=()):
        self.messages.append(message)


@pytest.fixture(scope="module", params=SCHEDULERS)
def scenario_results(request, tmp_path_factory):
    """The adapter class, the live report and the messages of `serve`, and the result of a later `report`."""
    server, adapter_class, *version = SCHEDULERS[request.param]
    directory, channel = tmp_path_factory.mktemp("contract"), ContractTestChannel()
    location = request.getfixturevalue(server).create_database() if server else directory
    with closing(adapter_class(location, *version)) as scheduler:
        settings = Settings.model_validate(
            {
                "sources": [scheduler.source_config | {"name": "scheduler"}],
                "store": f"sqlite:///{directory}/healthmon.db",
                "core": [{"workflow": "orders"}],
                "channels": {"pager": {"type": "log"}},
                "digest": {"at": "12:00", "timezone": "UTC"},
            }
        )
        poll_times = simulate_scenario(scheduler)
        clock = [next(poll_times)]
        with closing(Replica(settings, lambda: clock[0], channels={"pager": channel})) as replica:
            replica.rebalance_leases()
            replica.poll_source("scheduler")
            for clock[0] in poll_times:
                replica.poll_source("scheduler")
                for sender in replica.alert_leader.senders:
                    sender.send_next_message()
                assert not replica.get_health_error()
            live_report = build_report(replica.context.fleet, END)
        return adapter_class, live_report, channel.messages, build_report(build_fleet_snapshot(settings, END), END)


def assert_indicators(document, expected):
    (source,) = document["sources"]
    assert (source["error"], source["warnings"]) == (None, ())
    (orders,) = (workflow for workflow in document["workflows"] if workflow["workflow"] == "orders")
    assert {name: orders[name] for name in expected} == {
        name: pytest.approx(value, abs=1e-4) for name, value in expected.items()
    }


def test_polling_gives_the_same_indicators(scenario_results):
    adapter_class, live_report, _, _ = scenario_results
    assert_indicators(live_report, EXPECTED | DIFFERENCES.get(adapter_class, {}))


def test_a_later_report_gives_the_same_indicators(scenario_results):
    adapter_class, _, _, later_report = scenario_results
    overrides = RERUN_OVERWRITES_RUN if adapter_class is InHouseAdapter else {}
    assert_indicators(later_report, EXPECTED | DIFFERENCES.get(adapter_class, {}) | overrides)


def test_the_same_pages_are_sent(scenario_results):
    _, _, messages, _ = scenario_results
    sent = [
        (int((message.at - MIDNIGHT) // HOUR), message.type.value, *(incident.kind for incident in message.incidents))
        for message in messages
    ]
    assert sent == [
        (1, "page", "failed"),
        (2, "recovery", "failed"),
        (5, "page", "missed"),
        (6, "update", "failed"),
        (6, "recovery", "failed"),
    ]


@pytest.fixture(params=FILE_SCHEDULERS)
def kind(request):
    return request.param


@pytest.fixture
def scheduler(kind, tmp_path):
    """A scheduler with the workflow `orders`, in a SQLite file or, for cron, in a directory."""
    with closing(create_file_scheduler(kind, tmp_path)) as scheduler:
        scheduler.add_workflow("orders", since=MIDNIGHT - 100 * DAY)
        yield scheduler


@pytest.fixture
def poller(scheduler):
    with PollingHarness(**scheduler.source_config) as poller:
        yield poller


@pytest.fixture(params=[False, True], ids=["running", "restarting"])
def each_poller(request, scheduler):
    """A poller that keeps its source, and one that opens a new source for each batch."""
    with PollingHarness(**scheduler.source_config, restarting=request.param) as poller:
        yield poller


@pytest.fixture
def small_pages(monkeypatch):
    for reader_class in (SchedulerReader, *SchedulerReader.__subclasses__()):
        monkeypatch.setattr(reader_class, "page_size", 3)
    for name in ("BLOCK_SIZE", "_RUNS_PER_BATCH", "_PRIORITY_RUNS_PER_BATCH"):
        monkeypatch.setattr(history_loader, name, 3)
    monkeypatch.setattr(history_loader, "_MAX_SPARSE_RATIO", 0.5)
    monkeypatch.setitem(MAX_NEW_ROWS, "runs", 3)


def write_finished_run(scheduler, start_time, name="orders"):
    run = scheduler.start_run(name, start_time, start_time)
    scheduler.complete_run(run, start_time + 100)
    return run


def list_states(runs):
    """Return the start time, in hours after MIDNIGHT, and the state of each of `runs`."""
    return sorted(((run.started - MIDNIGHT) / HOUR, run.state.value) for run in runs)


def test_an_open_run_is_reported_when_it_starts_and_when_it_ends(scheduler, poller):
    assert poller.poll_source(MIDNIGHT - 10) == []
    run = scheduler.start_run("orders", MIDNIGHT, MIDNIGHT)
    assert list_states(poller.poll_source(MIDNIGHT + 10)) == [(0, "running")]
    assert poller.poll_source(MIDNIGHT + 20) == []
    scheduler.fail_run(run, MIDNIGHT + 25)
    assert list_states(poller.poll_source(MIDNIGHT + 30)) == [(0, "failed")]
    assert poller.poll_source(MIDNIGHT + 40) == []
    assert (poller.batches[-1].read_until, poller.batches[-1].vanished) == (MIDNIGHT + 40, ())


def test_a_new_source_resumes_from_the_cursor_and_reports_the_catalog(scheduler, poller):
    write_finished_run(scheduler, MIDNIGHT - HOUR)
    run = scheduler.start_run("orders", MIDNIGHT, MIDNIGHT)
    poller.poll_source(MIDNIGHT + HOUR - 10)
    scheduler.complete_run(run, MIDNIGHT + HOUR)
    write_finished_run(scheduler, MIDNIGHT + HOUR)
    with PollingHarness(**scheduler.source_config) as successor:
        successor.cursor = poller.cursor
        assert list_states(successor.poll_source(MIDNIGHT + 2 * HOUR)) == [(0, "succeeded"), (1, "succeeded")]
    assert successor.workflows == poller.workflows
    assert poller.runs | successor.runs == poll_once(now=MIDNIGHT + 2 * HOUR, **scheduler.source_config).runs


def test_an_older_cursor_makes_the_same_source_report_the_same_changes_again(scheduler, poller):
    run = scheduler.start_run("orders", MIDNIGHT, MIDNIGHT)
    poller.poll_source(MIDNIGHT + 10)
    older_cursor = poller.cursor
    scheduler.fail_run(run, MIDNIGHT + 20)
    write_finished_run(scheduler, MIDNIGHT + HOUR)
    expected = poller.poll_source(MIDNIGHT + 2 * HOUR)
    assert list_states(expected) == [(0, "failed"), (1, "succeeded")]
    for poller.cursor in (older_cursor, None):
        assert set(poller.poll_source(MIDNIGHT + 2 * HOUR)) == set(expected)
        assert poller.batches[0].catalog


@pytest.mark.parametrize("cursor", ['{"kind": "other", "read_until": 1, "state": {}}', '{"mark": {}}', "{"])
def test_a_foreign_cursor_causes_a_warning_and_a_load_of_the_history(scheduler, poller, cursor):
    write_finished_run(scheduler, MIDNIGHT)
    poller.cursor = cursor
    assert list_states(poller.poll_source(MIDNIGHT + HOUR)) == [(0, "succeeded")]
    (warning,) = poller.batches[-1].warnings
    assert warning.startswith("the stored cursor is invalid")


def test_a_deleted_run_vanishes_only_if_it_was_open(scheduler, each_poller):
    runs = [write_finished_run(scheduler, MIDNIGHT - 2 * DAY), scheduler.start_run("orders", None, MIDNIGHT - DAY)]
    write_finished_run(scheduler, MIDNIGHT)
    (open_run,) = (run for run in each_poller.poll_source(MIDNIGHT + HOUR) if run.is_open)
    for run in runs:
        scheduler.delete_run(run)
    for expected in ([(open_run.workflow, open_run.key)], []):
        assert each_poller.poll_source(MIDNIGHT + HOUR + 10) == []
        assert [key for batch in each_poller.batches for key in batch.vanished] == expected


@pytest.mark.parametrize("new_run_count", [1, 4], ids=["below the high-water mark", "above the high-water mark"])
def test_the_runs_that_reuse_ids_after_a_restore_are_read(kind, scheduler, each_poller, tmp_path, new_run_count):
    if kind == "cron" and new_run_count > 1:
        new_run_count = 2  # a spool file has no ids, and only a restore that shortens it is detected
    (tmp_path / "backup").mkdir()
    with closing(create_file_scheduler(kind, tmp_path / "backup")) as restored:
        restored.add_workflow("orders", since=MIDNIGHT - 100 * DAY)
        for installation in (scheduler, restored):
            installation.add_workflow("report", since=MIDNIGHT - 100 * DAY)
            write_finished_run(installation, MIDNIGHT)
        for hour in (1, 2, 3):
            write_finished_run(scheduler, MIDNIGHT + hour * HOUR)
        each_poller.poll_source(MIDNIGHT + 3.5 * HOUR)
        for index in range(new_run_count):
            write_finished_run(restored, MIDNIGHT + (4 + index) * HOUR, "report")
    shutil.copytree(tmp_path / "backup", tmp_path, dirs_exist_ok=True)
    actual = list_states(run for run in each_poller.poll_source(MIDNIGHT + 7.5 * HOUR) if run.started > MIDNIGHT)
    assert actual == [(4 + index, "succeeded") for index in range(new_run_count)]
    assert each_poller.batches[-1].read_until == MIDNIGHT + 7.5 * HOUR


def test_the_catalog_is_read_when_its_timer_expires_or_the_clock_steps_back(kind, scheduler, poller, monkeypatch):
    monkeypatch.setattr(catalog, "compute_catalog_interval", lambda workflow_count: 60)
    poller.poll_source(MIDNIGHT)
    is_listed = []
    for name, seconds in (("early", 59), ("due", 60), ("stepped_back", -HOUR)):
        scheduler.add_workflow(name, since=MIDNIGHT - DAY)
        poller.poll_source(MIDNIGHT + seconds)
        is_listed.append(name in {workflow.name for workflow in poller.workflows.values()})
    assert is_listed == [kind == "cron", True, True]  # crontabs are read at every poll


def test_an_unchanged_workflow_is_the_same_object_in_the_next_catalog(scheduler, poller):
    poller.poll_source(MIDNIGHT)
    previous_workflows = poller.workflows
    scheduler.add_workflow("report", since=MIDNIGHT - 100 * DAY)  # for cron, this is the time of the whole crontab
    poller.poll_source(MIDNIGHT + HOUR)
    assert len(poller.workflows) == len(previous_workflows) + 1
    assert all(poller.workflows[key] is workflow for key, workflow in previous_workflows.items())


def test_history_is_loaded_in_pages_from_the_newest_run_and_includes_old_open_runs(scheduler, each_poller, small_pages):
    scheduler.start_run("orders", None, MIDNIGHT - 60 * DAY)
    for days_ago in (50, *range(11, 0, -1)):
        write_finished_run(scheduler, MIDNIGHT - days_ago * DAY)
    runs = each_poller.poll_source(MIDNIGHT)
    assert list_states(set(runs)) == [(-60 * 24, "running"), *((-24 * day, "succeeded") for day in range(11, 0, -1))]
    finished_runs = [run for run in runs if not run.is_open]
    assert len(finished_runs) == 11
    *earlier_batches, last_batch = each_poller.batches
    assert len(earlier_batches) >= 3 and last_batch.loaded_since is None
    assert earlier_batches[0].is_loading and not last_batch.is_loading
    assert earlier_batches[-1].loaded_since < MIDNIGHT - 5 * DAY
    reported = set()
    for batch in earlier_batches:
        reported |= set(batch.runs)
        assert reported >= {run for run in finished_runs if run.ended > batch.loaded_since + 100}
        assert batch.read_until == MIDNIGHT


def test_a_change_during_the_history_load_is_reported(scheduler, poller, small_pages):
    for days_ago in range(11, 0, -1):
        write_finished_run(scheduler, MIDNIGHT - days_ago * DAY)
    run = scheduler.start_run("orders", MIDNIGHT, MIDNIGHT)
    first_batch, poller.cursor = poller.source.read_batch(None, MIDNIGHT + 10, MIDNIGHT - 30 * DAY)
    assert first_batch.is_loading
    scheduler.fail_run(run, MIDNIGHT + 20)
    write_finished_run(scheduler, MIDNIGHT + HOUR)
    poller.runs = {(run.workflow, run.key): run for run in first_batch.runs}
    poller.poll_source(MIDNIGHT + 2 * HOUR)
    assert list_states(poller.runs.values())[10:] == [(-24, "succeeded"), (0, "failed"), (1, "succeeded")]


def test_read_until_advances_only_when_all_runs_of_a_downtime_are_read(scheduler, each_poller, small_pages):
    write_finished_run(scheduler, MIDNIGHT - HOUR)
    each_poller.poll_source(MIDNIGHT)
    for day in range(1, 9):
        write_finished_run(scheduler, MIDNIGHT + day * DAY)
    each_poller.poll_source(MIDNIGHT + 9 * DAY)
    *earlier_batches, last_batch = each_poller.batches
    assert {(batch.read_until, batch.loaded_since) for batch in earlier_batches} == {(MIDNIGHT, None)}
    assert all(batch.is_behind for batch in earlier_batches) and not last_batch.has_more
    assert (last_batch.read_until, len(each_poller.runs)) == (MIDNIGHT + 9 * DAY, 9)


def test_a_warning_about_a_run_lasts_one_day(scheduler, poller):
    invalid_run = scheduler.add_invalid_run("orders", MIDNIGHT - DAY)
    write_finished_run(scheduler, MIDNIGHT - HOUR)
    poller.poll_source(MIDNIGHT)
    (warning,) = poller.batches[-1].warnings
    scheduler.delete_run(invalid_run)
    for hours, expected in (1, (warning,)), (23, (warning,)), (25, ()):
        poller.poll_source(MIDNIGHT + hours * HOUR)
        assert poller.batches[-1].warnings == expected, hours


@pytest.mark.parametrize("outcome", ["succeeded", "failed"])
def test_a_run_in_the_future_gets_a_stable_present_time_and_a_warning(scheduler, each_poller, outcome):
    write_finished_run(scheduler, MIDNIGHT - HOUR)
    each_poller.poll_source(MIDNIGHT)
    future_time = MIDNIGHT + 40 * DAY
    run = scheduler.start_run("orders", future_time, future_time)
    (scheduler.complete_run if outcome == "succeeded" else scheduler.fail_run)(run, future_time + 100)
    runs = [*each_poller.poll_source(MIDNIGHT + 10), *each_poller.poll_source(MIDNIGHT + 20)]
    assert {(run.state.value, run.sequence_time, run.ended) for run in runs} == {
        (outcome, MIDNIGHT + 10, MIDNIGHT + 10)
    }
    assert not any(map(is_resolving_run, runs))


def test_a_future_end_time_is_replaced_by_the_start_time(scheduler, poller):
    scheduler.fail_run(scheduler.start_run("orders", MIDNIGHT, MIDNIGHT), MIDNIGHT + 4000 * DAY)
    (run,) = poller.poll_source(MIDNIGHT + HOUR)
    assert (run.state.value, run.started, run.ended) == ("failed", MIDNIGHT, MIDNIGHT)
    assert any("has a time in the future" in warning for warning in poller.warnings)


@pytest.mark.parametrize("kind", [kind for kind in FILE_SCHEDULERS if kind != "cron"])
def test_a_new_address_must_have_the_same_database(kind, scheduler, poller, tmp_path_factory):
    write_finished_run(scheduler, MIDNIGHT)
    poller.poll_source(MIDNIGHT + HOUR)
    path = Path(sa.make_url(scheduler.source_config["url"]).database)
    copy_path = shutil.copy(path, tmp_path_factory.mktemp("copy"))
    with PollingHarness(**scheduler.source_config | {"url": f"sqlite:///{copy_path}"}) as moved:
        moved.cursor = poller.cursor
        moved.poll_source(MIDNIGHT + HOUR + 10)
    with closing(create_file_scheduler(kind, tmp_path_factory.mktemp("other"))) as other:
        other.add_workflow("billing", since=MIDNIGHT - 100 * DAY)
        write_finished_run(other, MIDNIGHT, "billing")
        with PollingHarness(**other.source_config) as repointed:
            repointed.cursor = moved.cursor
            with pytest.raises(SourceError, match="set a new `name`"):
                repointed.poll_source(MIDNIGHT + HOUR + 20)


@pytest.mark.parametrize("kind", ["dolphinscheduler"])
@pytest.mark.parametrize("end_time", ["0000-00-00 00:00:00", "9999-12-31 00:00:00"])
def test_a_new_failure_with_a_placeholder_end_time_is_reported(scheduler, poller, end_time):
    poller.poll_source(MIDNIGHT - 10)
    scheduler.fail_run(scheduler.start_run("orders", MIDNIGHT, MIDNIGHT), MIDNIGHT + 50)
    for table in sa.inspect(sa.create_engine(url := scheduler.source_config["url"])).get_table_names():
        if table in ("t_ds_process_instance", "t_ds_workflow_instance", "t_ds_task_instance"):
            execute_sql(url, f"update {table} set end_time = '{end_time}'")
    (run,) = poller.poll_source(MIDNIGHT + HOUR)
    assert run.state.value == "failed"
    assert MIDNIGHT <= run.effective_end_time <= MIDNIGHT + 50
