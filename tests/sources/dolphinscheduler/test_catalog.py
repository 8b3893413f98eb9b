"""Tests of DolphinScheduler's workflow definitions and schedules."""

import pytest

from healthmon.model.workflows import Dialect, Link, LinkKind, Schedule, SchedulePeriod, ScheduleState, WorkflowState
from tests.sources.dolphinscheduler.installation import SHANGHAI, build_dependent_task, get_timestamp
from tests.support.query_plans import capture_selects

DAILY = Schedule(Dialect.QUARTZ, "0 0 0 * * ? *", SHANGHAI, get_timestamp(-10000), get_timestamp(900_000))


def test_a_workflow_has_its_names_priority_schedule_and_links(each_server_installation):
    installation = each_server_installation
    tasks = {
        "w": build_dependent_task(5, "6"),
        "s": installation.build_sub_workflow_task(7),
        "x": build_dependent_task(8, flag=0),
    }
    installation.add_workflow(1, "w>s>x", tasks=tasks | {"c": {"task_type": "CONDITIONS"}}, name="订单汇总")
    installation.add_schedule(1, online=-500, process_instance_priority=0)
    workflow = installation.start_poller(0, ui="https://ds.example.com/ui/").workflows[1]
    assert (workflow.name, workflow.project, workflow.owner, workflow.priority) == (
        "订单汇总",
        "trade",
        "lin",
        "highest",
    )
    assert (workflow.state, workflow.schedule_periods) == (
        WorkflowState.ACTIVE,
        (SchedulePeriod(get_timestamp(-500), ScheduleState.ON, DAILY),),
    )
    assert workflow.links == (
        Link(LinkKind.CONTAINS, "7"),
        Link(LinkKind.WAITS_FOR, "5"),
        Link(LinkKind.WAITS_FOR, "6"),
    )
    path = "#/projects/77/instance/list" if installation.version < (3, 0) else "projects/77/workflow/instances"
    assert workflow.run_url == f"https://ds.example.com/ui/{path}/{{run}}?code=1"


@pytest.mark.parametrize(
    ("version", "online", "update_time", "expected_state", "expected_start"),
    [
        ("2.0.9", -10000, -9000, ScheduleState.UNVERIFIED, -9000),
        ("3.1.2", -10000, -12000, ScheduleState.UNVERIFIED, -12000),
        ("3.2.2", -10000, -12000, ScheduleState.ON, -10000),
        ("3.2.2", -500, -400, ScheduleState.ON, -400),
        ("3.2.2", None, -9000, ScheduleState.UNVERIFIED, -9000),
    ],
)
def test_a_schedule_is_enabled_only_from_its_recorded_activation_time(
    installation_factory, version, online, update_time, expected_state, expected_start
):
    installation = installation_factory(version)
    installation.add_workflow(1)
    installation.add_schedule(1, online=online, update_time=update_time)
    assert installation.start_poller(0).workflows[1].schedule_periods == (
        SchedulePeriod(get_timestamp(expected_start), expected_state, DAILY),
    )


def test_an_offline_schedule_or_workflow_is_paused_and_a_deleted_one_is_removed(installation):
    for code in (1, 2, 3, 4):
        installation.add_workflow(code)
    schedule, _ = installation.add_schedule(1), installation.add_schedule(2)
    poller = installation.start_poller(0)
    unchanged_workflow = poller.workflows[4]
    installation.update_rows("t_ds_schedules", {"id": schedule}, release_state=0)
    installation.update_rows("t_ds_process_definition", {"code": 2}, release_state=0)
    installation.delete_rows("t_ds_process_definition", code=3)
    workflows = poller.poll_source(get_timestamp(1)).workflows
    assert {code: workflow.state for code, workflow in workflows.items()} == {1: "paused", 2: "paused", 4: "active"}
    assert (
        workflows[1].schedule_periods == workflows[2].schedule_periods == (SchedulePeriod(0, ScheduleState.OFF, DAILY),)
    )
    assert workflows[4] is unchanged_workflow


def test_the_runs_of_a_deleted_workflow_keep_its_name(installation):
    for code in (1, 2):
        installation.add_workflow(code, name=f"logged_{code}")
        installation.add_run(code, 0, 1)
        installation.delete_rows("t_ds_process_definition", code=code)
    installation.delete_rows("t_ds_process_definition_log", code=2)
    poller = installation.start_poller(2)
    actual = [(workflow.name, workflow.project, workflow.state) for workflow in poller.workflows.values()]
    assert actual == [("logged_1", "trade", WorkflowState.DELETED), ("flow_2", "trade", WorkflowState.DELETED)]
    assert len(poller.runs) == 2


def test_a_graph_is_read_only_when_the_version_changes(installation):
    installation.add_workflow(1, "w", tasks={"w": build_dependent_task(5)})
    poller = installation.start_poller(0)
    with capture_selects(installation.url) as selects:
        poller.poll_source(get_timestamp(1))
    assert poller.batches[0].catalog
    assert not [statement for statement, _ in selects if "_log" in statement]
    installation.add_workflow(1, "w", version=2, tasks={"w": build_dependent_task(6)})
    assert poller.poll_source(get_timestamp(2)).workflows[1].links == (Link(LinkKind.WAITS_FOR, "6"),)


def test_the_window_is_read_in_the_schedules_own_zone(installation):
    installation.add_workflow(1)
    installation.add_schedule(1, timezone_id="GMT+2", start_time=0)
    assert installation.start_poller(0).workflows[1].active_schedule.start == get_timestamp(6 * 60)


def test_an_invalid_zone_or_dependency_produces_a_warning(installation):
    installation.add_workflow(1, "w", tasks={"w": {"task_type": "DEPENDENT", "task_params": "{password=hunter2"}})
    installation.add_schedule(1, timezone_id="Mars/Olympus")
    poller = installation.start_poller(0)
    assert poller.workflows[1].active_schedule.dialect is Dialect.UNKNOWN
    assert len(poller.warnings) == 2
    assert "hunter2" not in str(poller.warnings)


@pytest.mark.parametrize(
    "parameters", [build_dependent_task(float("inf"))["task_params"], "[" * 5000], ids=["huge", "deep"]
)
def test_overflowing_or_deeply_nested_parameters_produce_a_warning(installation, parameters):
    installation.add_workflow(1, "w", tasks={"w": {"task_type": "DEPENDENT", "task_params": parameters}})
    poller = installation.start_poller(0)
    assert poller.workflows[1].links == ()
    assert len(poller.warnings) == 1
