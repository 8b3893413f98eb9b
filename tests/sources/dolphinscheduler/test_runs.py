"""Tests of the conversion of DolphinScheduler's rows to runs.

Each `poll_runs` call also checks that a restarted source and a new source report the same runs.
"""

import json

import pytest

from healthmon.model.runs import Failure, Origin, Role, RunState, Task, TaskState
from tests.sources.dolphinscheduler.installation import (
    FAILURE,
    FORCED_SUCCESS,
    KILL,
    LOST,
    PAUSE,
    RUNNING,
    SERIAL_WAIT,
    STOP,
    SUBMITTED,
    SUCCESS,
    build_dependent_task,
    get_timestamp,
)

ONE_HOUR_TIMEOUT_COLUMNS = {"timeout_flag": 1, "timeout_notify_strategy": 1, "timeout": 60}


def get_task_counts(run):
    return run.tasks_succeeded, run.tasks_failed, run.tasks_retried, run.tasks_blocked


def assert_failure_and_rerun(installation):
    installation.add_workflow(1, "a>b>c>d")
    run = installation.add_run(1, start=2, accepted=0)
    installation.add_task(run, "a", 2, 5)
    task = installation.add_task(run, "b", 5)
    record = installation.poll_runs(6)[run]
    assert (record.state, record.fire_time, record.submitted, record.started) == (
        RunState.RUNNING,
        get_timestamp(0),
        get_timestamp(0),
        get_timestamp(2),
    )

    installation.update_task(task, state=FAILURE, end_time=150)
    installation.finish_run(run, 150, FAILURE)
    record = installation.poll_runs(151)[run]
    assert (record.state, record.ended, get_task_counts(record)) == (RunState.FAILED, get_timestamp(150), (1, 1, 0, 2))

    installation.restart_run(run, 600)
    record = installation.poll_runs(601)[run]
    assert (record.state, record.started, record.restarted, record.ended) == (
        RunState.RUNNING,
        get_timestamp(2),
        get_timestamp(600),
        None,
    )
    failure = Failure(
        get_timestamp(150), get_timestamp(600), Task("b", TaskState.FAILED, get_timestamp(5), get_timestamp(150))
    )
    assert (record.failures, record.tasks) == ((failure,), ())

    for minute, name in enumerate("abcd", 600):
        installation.add_task(run, name, minute, minute + 1)
    installation.finish_run(run, 604)
    record = installation.poll_runs(605)[run]
    assert (record.state, record.ended, record.partial) == (RunState.SUCCEEDED, get_timestamp(604), False)
    assert (record.origin, record.failures, get_task_counts(record)) == (Origin.SCHEDULED, (failure,), (4, 0, 1, 0))


def test_a_rerun_keeps_the_first_start_and_the_failure(each_server_installation):
    assert_failure_and_rerun(each_server_installation)


def test_a_rerun_on_mysql_8_gives_the_same_records_as_on_mariadb(installation_factory):
    assert_failure_and_rerun(installation_factory("3.2.2", "mysql8"))


def test_dependent_nested_backfill_dry_and_partial_runs_are_converted(each_server_installation):
    installation = each_server_installation
    installation.add_workflow(1)
    installation.add_workflow(2, "w>a>b", tasks={"w": build_dependent_task(1, 3)})
    installation.add_workflow(3, "s>a", tasks={"s": installation.build_sub_workflow_task(4)})
    installation.add_workflow(4, "s", tasks={"s": installation.build_sub_workflow_task(5)})
    installation.add_workflow(5)
    assert installation.poll_runs(-1) == {}
    upstream = installation.add_run(1, 0, 9, FAILURE)
    installation.add_task(upstream, "a", 0, 9, FAILURE)
    waiting = installation.add_run(2, 0, 10, FAILURE)
    installation.add_task(waiting, "w", 0, 10, FAILURE)
    outer = parent = installation.add_run(3, 0, 8)
    for code in (4, 5):
        inherited = {"origin": "START_PROCESS"} if installation.has_new_engine else {}
        child = installation.add_run(code, 0, 7, is_sub_process=1, **inherited)
        installation.add_task(parent, "s", 0, 7)
        installation.insert_row(
            "t_ds_relation_process_instance", parent_process_instance_id=parent, process_instance_id=child
        )
        parent = child
    installation.add_task(outer, "a", 7, 8)
    backfill = installation.add_run(1, 20, 21, origin="COMPLEMENT_DATA", fire_time=-2880)
    dry = installation.add_run(1, 22, 23, origin="START_PROCESS", dry_run=1)
    nodes = {"startNodes": [2098]} if installation.has_new_engine else {"StartNodeList": "2098"}
    partial_run = installation.add_run(
        2, 24, 25, origin="START_PROCESS", command_param=json.dumps(nodes, separators=(",", ":"))
    )
    full_run = installation.add_run(
        2, 26, 27, origin="START_PROCESS", command_param='{"startNodes":[],"commandParams":[1]}'
    )

    runs = installation.poll_runs(30)

    assert runs[waiting].tasks == (
        Task("w", TaskState.BLOCKED, get_timestamp(0), get_timestamp(10), role=Role.WAIT, upstreams=("1",)),
    )
    assert (get_task_counts(runs[waiting]), runs[waiting].wait_intervals) == (
        (0, 0, 0, 3),
        ((get_timestamp(0), get_timestamp(10)),),
    )
    assert runs[outer].tasks[0] == Task(
        "s", TaskState.SUCCEEDED, get_timestamp(0), get_timestamp(7), role=Role.CHILD, upstreams=("4",)
    )
    assert (runs[child].parent, runs[child].origin, runs[child].fire_time) == ("3", Origin.SCHEDULED, None)
    assert (runs[backfill].origin, runs[backfill].fire_time) == (Origin.BACKFILL, get_timestamp(-2880))
    assert (runs[dry].is_dry_run, runs[dry].origin, runs[dry].fire_time, runs[backfill].is_dry_run) == (
        True,
        Origin.MANUAL,
        None,
        False,
    )
    assert (runs[partial_run].partial, runs[full_run].partial) == (True, False)


def test_a_recovery_is_partial_and_ignores_the_stale_end(each_version_installation):
    installation = each_version_installation
    installation.add_workflow(1, "a>b")
    run = installation.add_run(1, 0, 10, FAILURE)
    installation.add_task(run, "a", 0, 5)
    installation.add_task(run, "b", 5, 10, FAILURE)
    installation.poll_runs(11)
    installation.restart_run(run, 60, "START_FAILURE_TASK_PROCESS")
    task = installation.add_task(run, "b", 60, end=10, state=RUNNING)
    record = installation.poll_runs(61)[run]
    assert (record.ended, record.tasks) == (None, (Task("b", TaskState.RUNNING, get_timestamp(60), attempts=2),))
    installation.update_task(task, state=SUCCESS, end_time=65)
    installation.finish_run(run, 65)
    record = installation.poll_runs(66)[run]
    assert (record.started, record.restarted, record.partial) == (get_timestamp(0), get_timestamp(60), True)
    assert [(failure.ended, failure.replaced) for failure in record.failures] == [
        (get_timestamp(10), get_timestamp(60))
    ]


def test_several_reruns_between_polls_record_each_failure(each_version_installation):
    installation = each_version_installation
    installation.add_workflow(1, "a b")
    run = installation.add_run(1, 0, 10, FAILURE)
    installation.add_task(run, "a", 0, 5, FAILURE)
    installation.add_task(run, "b", 0, 10, FAILURE)
    installation.poll_runs(11)
    for start, state in ((20, FAILURE), (40, SUCCESS)):
        installation.restart_run(run, start)
        installation.add_task(run, "a", start, start + 5)
        installation.add_task(run, "b", start, start + 10, state)
        installation.finish_run(run, start + 10, state)
    record = installation.poll_runs(51)[run]
    assert [(failure.ended, failure.replaced) for failure in record.failures] == [
        (get_timestamp(10), get_timestamp(20)),
        (get_timestamp(30), get_timestamp(40)),
    ]
    assert record.started == get_timestamp(0)


def test_the_rerun_of_an_old_success_is_detected_and_is_neither_failure_nor_retry(each_version_installation):
    installation = each_version_installation
    installation.add_workflow(1, "a>b")
    run = installation.add_run(1, -7200, -7190)
    installation.add_task(run, "a", -7200, -7195)
    installation.add_task(run, "b", -7195, -7190)
    installation.poll_runs(0)
    installation.restart_run(run, 1)
    installation.add_task(run, "a", 1, 2)
    installation.add_task(run, "b", 2, 3)
    installation.finish_run(run, 3)
    record = installation.poll_runs(4)[run]
    assert (record.started, record.ended, record.failures, get_task_counts(record)) == (
        get_timestamp(-7200),
        get_timestamp(3),
        (),
        (2, 0, 0, 0),
    )


def test_a_rerun_that_has_no_new_task_yet_is_detected(installation):
    installation.add_workflow(1)
    run = installation.add_run(1, 0, 150)
    installation.poll_runs(599)
    installation.restart_run(run, 600)
    installation.update_run(run, end_time=150)
    record = installation.poll_runs(600.25)[run]
    assert (record.state, record.restarted, record.ended) == (RunState.RUNNING, get_timestamp(600), None)


def test_state_history_in_another_zone_is_aligned_with_the_time_columns(installation):
    installation.add_workflow(1)
    run = installation.add_run(1, 3, 10, FAILURE, accepted=0)
    installation.restart_run(run, 100)
    installation.finish_run(run, 110)
    installation.append_state_history(run, hours_ahead=14)
    record = installation.poll_runs(120)[run]
    assert (record.started, record.failures) == (get_timestamp(3), (Failure(get_timestamp(10), get_timestamp(100)),))


def test_a_task_has_failed_only_when_no_retry_is_left(each_version_installation):
    installation = each_version_installation
    installation.add_workflow(1, "a b")
    run = installation.add_run(1, 0)
    task = installation.add_task(run, "a", 0, 1, FAILURE, max_retry_times=1)
    installation.add_task(run, "b", 0, 1, FAILURE)
    assert [task_record.state for task_record in installation.poll_runs(2)[run].tasks] == [
        TaskState.RUNNING,
        TaskState.FAILED,
    ]
    if installation.version < (3, 0):
        installation.update_task(task, state=SUCCESS, retry_times=1, end_time=4)
    else:
        installation.update_task(task, flag=0)
        installation.add_task(run, "a", 3, 4, retry_times=1, max_retry_times=1)
    installation.finish_run(run, 4, FAILURE)
    record = installation.poll_runs(5)[run]
    assert (get_task_counts(record), record.failures) == ((1, 1, 1, 0), ())
    assert record.tasks[0] == Task("a", TaskState.SUCCEEDED, get_timestamp(0), get_timestamp(4), attempts=2)


def test_a_failover_is_no_rerun_and_a_lost_attempt_is_no_failure(installation):
    installation.add_workflow(1)
    run = installation.add_run(1, 0)
    installation.add_task(run, "a", 0, state=LOST, flag=0)
    assert installation.poll_runs(5)[run].tasks[0].state is TaskState.RUNNING
    installation.restart_run(run, 6, "RECOVER_TOLERANCE_FAULT_PROCESS")
    installation.add_task(run, "a", 6, 9)
    installation.finish_run(run, 9)
    record = installation.poll_runs(10)[run]
    assert (record.started, record.restarted, record.failures, get_task_counts(record)) == (
        get_timestamp(0),
        None,
        (),
        (1, 0, 1, 0),
    )


def test_a_forced_success_adds_no_row_and_erases_no_failure(each_version_installation):
    installation = each_version_installation
    installation.add_workflow(1)
    run = installation.add_run(1, 0, 10, FAILURE)
    task = installation.add_task(run, "a", 0, 10, FAILURE)
    installation.poll_runs(11)
    installation.update_task(task, state=FORCED_SUCCESS)
    assert get_task_counts(installation.poll_runs(12)[run]) == (1, 0, 0, 0)
    installation.update_run(run, state=SUCCESS)
    record = installation.poll_runs(13)[run]
    assert (record.state, record.partial) == (RunState.SUCCEEDED, True)
    assert [(failure.ended, failure.task.name) for failure in record.failures] == [(get_timestamp(10), "a")]


@pytest.mark.parametrize(
    ("graph", "definitions", "succeeded", "columns", "expected_blocked_count"),
    [
        ("f>a>b f>c>b x>y", {}, "x", {}, 3),
        ("f>a>b", {"a": {"flag": 0}}, "", {}, 1),
        ("s>f>j s>x>y>j f>y", {"s": {"task_type": "SWITCH"}}, "s", {}, 2),
        ("s>t s>x>y f>x f>z", {"s": {"task_type": "SWITCH"}}, "st", {}, 1),
        ("f>c>a c>b", {"c": {"task_type": "CONDITIONS"}}, "", {}, 3),
        ("f>a>b", {}, "", {"command_param": '{"StartNodeList":"1102"}', "task_depend_type": 0}, 0),
        ("f>a>b", {}, "", {"command_param": '{"StartNodeList":"1097"}', "task_depend_type": 1}, 1),
    ],
    ids=["diamond", "disabled", "join", "branch not taken", "condition not run", "start task only", "with upstream"],
)
def test_tasks_without_a_row_count_as_blocked(
    installation, graph, definitions, succeeded, columns, expected_blocked_count
):
    installation.add_workflow(1, graph, tasks=definitions)
    run = installation.add_run(1, 0, 5, FAILURE, **columns)
    for name in succeeded:
        installation.add_task(run, name, 0, 1)
    installation.add_task(run, "f", 1, 5, FAILURE)
    installation.add_workflow(1, "f", version=2)
    assert installation.poll_runs(6)[run].tasks_blocked == expected_blocked_count


def test_a_failure_that_a_condition_handles_blocks_nothing(installation):
    installation.add_workflow(1, "f>c>a c>b", tasks={"c": {"task_type": "CONDITIONS"}})
    run = installation.add_run(1, 0)
    installation.add_task(run, "f", 0, 1, FAILURE)
    assert installation.poll_runs(1)[run].tasks[0].handled
    installation.add_task(run, "c", 1, 2)
    installation.add_task(run, "b", 2, 3)
    installation.finish_run(run, 3)
    record = installation.poll_runs(4)[run]
    assert (record.state, get_task_counts(record), record.failures) == (RunState.SUCCEEDED, (2, 1, 0, 0), ())


def test_a_blocked_wait_task_lists_the_failed_upstream_and_omits_the_unstarted_one(installation):
    installation.add_workflow(1)
    installation.add_workflow(2)
    installation.add_workflow(3, "w>a", tasks={"w": build_dependent_task(1, 2)})
    run = installation.add_run(3, 0)
    task = installation.add_task(run, "w", 0)
    record = installation.poll_runs(1)[run]
    assert (record.tasks[0].upstreams, record.wait_intervals) == (("1", "2"), ((get_timestamp(0), None),))
    installation.add_run(1, 0, 5, FAILURE)
    installation.update_task(task, state=FAILURE, end_time=6)
    installation.finish_run(run, 6, FAILURE)
    assert [(task_record.state, task_record.upstreams) for task_record in installation.poll_runs(7)[run].tasks] == [
        (TaskState.BLOCKED, ("1",))
    ]


@pytest.mark.parametrize(("version", "task_state", "run_state"), [("3.2.2", FAILURE, FAILURE), ("3.4.1", KILL, STOP)])
def test_a_wait_that_timed_out_has_failed(installation_factory, version, task_state, run_state):
    installation = installation_factory(version)
    installation.add_workflow(2, "w>a", tasks={"w": build_dependent_task(1, **ONE_HOUR_TIMEOUT_COLUMNS)})
    run = installation.add_run(2, 0, 60, run_state)
    installation.add_task(run, "w", 0, 60, task_state)
    record = installation.poll_runs(61)[run]
    assert (record.state, record.tasks[0].role, get_task_counts(record)) == (RunState.FAILED, Role.WAIT, (0, 1, 0, 1))


def test_a_run_with_killed_siblings_is_failed_unless_it_was_stopped_manually(installation):
    installation.add_workflow(1, "f>a k>b")
    runs = [installation.add_run(1, 0, 5, state, failure_strategy=0) for state in (FAILURE, STOP, STOP)]
    for run in runs:
        installation.add_task(run, "f", 0, 4, FAILURE)
        installation.add_task(run, "k", 0, 5, KILL)
    installation.record_command(runs[2], "STOP")
    records = installation.poll_runs(6)
    assert [records[run].state for run in runs] == [RunState.FAILED, RunState.FAILED, RunState.KILLED]
    assert get_task_counts(records[runs[0]]) == (0, 1, 0, 1)


@pytest.mark.parametrize("version", ["3.1.2", "3.2.2", "3.4.1"])
def test_serial_runs_start_when_dequeued_or_are_discarded(installation_factory, version):
    installation = installation_factory(version)
    installation.add_workflow(1, execution_type=1)
    installation.add_workflow(2, execution_type=2)
    start = None if installation.has_new_engine else 0
    waiting, discarded = (
        installation.add_run(1, start, state=SERIAL_WAIT, accepted=0),
        installation.add_run(2, start, state=STOP, accepted=0),
    )
    installation.append_state_history(waiting, (0, "SERIAL_WAIT"))
    installation.update_run(discarded, end_time=0 if installation.has_new_engine else None)
    runs = installation.poll_runs(1)
    assert (runs[waiting].state, runs[waiting].started) == (RunState.QUEUED, None)
    assert (runs[discarded].state, runs[discarded].started, runs[discarded].fire_time) == (
        RunState.DISCARDED,
        None,
        get_timestamp(0),
    )
    installation.update_run(waiting, state=RUNNING)
    installation.append_state_history(waiting, (30, "RUNNING_EXECUTION"))
    if not installation.has_new_engine:
        installation.record_command(waiting, "RECOVER_SERIAL_WAIT")
        installation.update_run(waiting, restart_time=30)
    record = installation.poll_runs(31)[waiting]
    assert (record.state, record.started, record.restarted) == (RunState.RUNNING, get_timestamp(30), None)


def test_from_3_3_a_run_exists_before_it_starts(installation_factory):
    installation = installation_factory("3.4.1")
    installation.add_workflow(1)
    run = installation.add_run(1, None, state=SUBMITTED, accepted=0)
    assert (installation.poll_runs(1)[run].state, installation.poll_runs(1)[run].started) == (RunState.QUEUED, None)
    installation.append_state_history(run, (20, "RUNNING_EXECUTION"))
    installation.finish_run(run, 25)
    assert installation.poll_runs(26)[run].started == get_timestamp(20)


def test_a_paused_run_stays_open_and_its_resumption_reuses_the_task_row(installation):
    installation.add_workflow(1)
    run = installation.add_run(1, 0, 5, PAUSE)
    task = installation.add_task(run, "a", 0, 5, PAUSE)
    record = installation.poll_runs(4320)[run]
    assert (record.state, record.ended) == (RunState.PAUSED, None)
    installation.restart_run(run, 4321, "RECOVER_SUSPENDED_PROCESS")
    installation.update_task(task, state=SUCCESS, submit_time=4321, start_time=4321, end_time=4325)
    installation.finish_run(run, 4325)
    record = installation.poll_runs(4326)[run]
    assert (record.state, record.partial, record.failures, get_task_counts(record)) == (
        RunState.SUCCEEDED,
        True,
        (),
        (1, 0, 0, 0),
    )


def test_test_runs_are_dry_and_a_cache_hit_has_no_duration(installation):
    installation.add_workflow(1)
    test, cached = installation.add_run(1, 0, 1, test_flag=1), installation.add_run(1, 2, 3, test_flag=None)
    installation.add_task(cached, "a", 2, 2, is_cache=1)
    runs = installation.poll_runs(4)
    assert (runs[test].is_dry_run, runs[cached].is_dry_run) == (True, False)
    assert (runs[cached].partial, runs[cached].tasks[0].started) == (True, None)


def test_a_run_of_25_hours_lasts_90000_seconds(installation):
    installation.add_workflow(1)
    run = installation.add_run(1, 0, 1500)
    record = installation.poll_runs(1501)[run]
    assert record.ended - record.started == 90_000


def test_an_invalid_row_produces_a_warning_and_other_rows_are_read(installation):
    installation.add_workflow(1)
    invalid_run, unknown_state_run, valid_run = (
        installation.add_run(1, 0, 1),
        installation.add_run(1, 0, state=42),
        installation.add_run(1, 0, 1),
    )
    installation.update_run(invalid_run, start_time="yesterday")
    poller = installation.start_poller(2)
    assert {run: record.state for run, record in poller.runs.items()} == {
        unknown_state_run: RunState.RUNNING,
        valid_run: RunState.SUCCEEDED,
    }
    assert [line.partition(":")[0] for line in poller.warnings] == ["run 1 is skipped", "run 2 counts as running"]


@pytest.mark.parametrize(
    ("first_state", "expected_failed_tasks"), [(KILL, ["l"]), (FAILURE, ["l"]), (FORCED_SUCCESS, [])]
)
def test_siblings_killed_by_the_end_strategy_are_not_failures(installation, first_state, expected_failed_tasks):
    installation.add_workflow(1, "a>p b l>q")
    run = installation.add_run(1, 0, 6, FAILURE, failure_strategy=0)
    installation.add_task(run, "a", 0, 6, KILL)
    installation.add_task(run, "b", 0, 6, KILL)
    installation.add_task(run, "l", 0, 5, first_state)
    record = installation.poll_runs(10)[run]
    assert [task.name for task in record.tasks if task.state is TaskState.FAILED] == expected_failed_tasks
    assert record.tasks_blocked == 1


def test_manual_stop_that_passes_through_failure_is_not_a_failure(installation):
    installation.add_workflow(1)
    run = installation.add_run(1, 0)
    installation.add_task(run, "a", 0, 5, KILL)
    installation.record_command(run, "STOP")
    installation.finish_run(run, 5, STOP)
    installation.finish_run(run, 5, FAILURE)
    assert installation.poll_runs(6)[run].state is RunState.KILLED
    installation.finish_run(run, 5, STOP)
    installation.restart_run(run, 10)
    installation.add_task(run, "a", 10, 12)
    installation.finish_run(run, 12)
    record = installation.poll_runs(13)[run]
    assert (record.state, record.failures, len(record.manual_stops)) == (RunState.SUCCEEDED, (), 1)
