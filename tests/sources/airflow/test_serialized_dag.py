"""Tests of the timetables and task graphs of serialized DAGs."""

import json
import zlib

import pytest

from healthmon.model.runs import Role
from healthmon.model.workflows import Dialect, Link, LinkKind, Schedule
from healthmon.sources.airflow import serialized_dag
from healthmon.utils.units import DAY, HOUR
from tests.sources.airflow.metadata import T0, build_cron_timetable, build_dependency, build_operator


def parse_dag(**dag):
    return serialized_dag.parse_definition("orders", json.dumps({"dag": dag}), None)


def build_builtin_timetable(name, **fields):
    return {"__type": f"airflow.timetables.{name}", "__var": fields}


@pytest.mark.parametrize(
    ("dag", "schedule"),
    [
        ({}, Schedule(Dialect.RATE, "1d")),
        ({"schedule_interval": None}, None),
        ({"schedule_interval": "@once"}, None),
        ({"schedule_interval": "@daily", "timezone": -12600}, Schedule(Dialect.AIRFLOW, "@daily", "-03:30")),
        ({"schedule_interval": {"__type": "relativedelta", "__var": {"years": 1}}}, Schedule(Dialect.RATE, "12M")),
        ({"timetable": build_builtin_timetable("DeltaTriggerTimetable", delta=5400.0)}, Schedule(Dialect.RATE, "90m")),
        (
            {"timetable": build_builtin_timetable("DeltaTriggerTimetable", delta={"months": 1, "day": 31})},
            Schedule(Dialect.UNKNOWN, "months=1, day=31"),
        ),
        (
            {
                "timetable": build_builtin_timetable(
                    "MultipleCronTriggerTimetable", expressions=["0 1 * * *", "5 2 * * *"], timezone="UTC"
                )
            },
            Schedule(Dialect.AIRFLOW, "0 1 * * *\n5 2 * * *"),
        ),
        (
            {"timetable": build_builtin_timetable("EventsTimetable", event_dates=["2027-01-04T08:00:00+08:00"])},
            Schedule(Dialect.EVENTS, str(T0)),
        ),
        (
            {"timetable": build_builtin_timetable("AssetOrTimeSchedule", timetable=build_cron_timetable("@daily"))},
            Schedule(Dialect.AIRFLOW, "@daily"),
        ),
        (
            {"timetable": build_builtin_timetable("AssetAndTimeSchedule", timetable=build_cron_timetable("@daily"))},
            Schedule(Dialect.UNKNOWN, "AssetAndTimeSchedule"),
        ),
        ({"timetable": build_builtin_timetable("ContinuousTimetable")}, None),
        (
            {"timetable": {"__type": "plugin.CronTriggerTimetable"}},
            Schedule(Dialect.UNKNOWN, "plugin.CronTriggerTimetable"),
        ),
    ],
)
def test_each_timetable_converts_to_the_expected_schedule(dag, schedule):
    definition = parse_dag(**dag)
    assert (definition.timetable and definition.timetable.schedule, definition.parse_error) == (schedule, "")


@pytest.mark.parametrize(
    ("timetable", "start", "end"),
    [
        (build_cron_timetable("0 0 * * *"), T0 + HOUR, T0 + 5 * DAY),
        (build_cron_timetable("0 0 * * *", "CronDataIntervalTimetable"), T0 + 2 * DAY, T0 + 6 * DAY),
        (build_builtin_timetable("DeltaDataIntervalTimetable", delta=HOUR), T0 + 2 * HOUR, T0 + 5 * DAY + HOUR),
    ],
)
def test_bounds_are_fire_times_and_task_dates_can_extend_them(timetable, start, end):
    tasks = [build_operator("load", start_date=T0 + HOUR, end_date=T0 + 5 * DAY)]
    schedule = parse_dag(timetable=timetable, start_date=T0 + DAY, tasks=tasks).timetable.schedule
    assert (schedule.start, schedule.end) == (start, end)


@pytest.mark.parametrize(
    ("tasks", "handled"),
    [
        ([build_operator("a", "b"), build_operator("b", trigger_rule="none_failed")], ""),
        ([build_operator("a", "b"), build_operator("b", "c"), build_operator("c", trigger_rule="all_done")], "ab"),
        ([build_operator("a", "b", "c"), build_operator("b", trigger_rule="one_failed"), build_operator("c")], ""),
        ([build_operator("a", "c"), build_operator("b", "c"), build_operator("c", trigger_rule="one_success")], "ab"),
        ([build_operator("a", "b"), build_operator("b", trigger_rule="one_success")], ""),
        ([build_operator("a", "b"), build_operator("b", partial_kwargs={"trigger_rule": "all_done"})], "a"),
        ([build_operator("a", "b"), build_operator("b", is_teardown=True, trigger_rule="all_done_setup_success")], "b"),
    ],
)
def test_failure_is_handled_unless_it_propagates_to_a_leaf_task(tasks, handled):
    assert parse_dag(tasks=tasks).handled_task_ids == set(handled)


def test_only_tasks_that_wait_for_another_dag_have_a_role():
    definition = parse_dag(
        tasks=[
            *map(build_operator, ("wait", "own", "templated", "start")),
            build_operator("run", wait_for_completion=True),
        ],
        dag_dependencies=[
            build_dependency("sensor", "ods", "orders", "wait"),
            build_dependency("sensor", "orders", "orders", "own"),
            build_dependency("sensor", "{{ params.dag }}", "orders", "templated"),
            build_dependency("trigger", "orders", "mail", "start"),
            build_dependency("trigger", "orders", "child", "run"),
        ],
    )
    assert definition.roles == {
        "wait": (Role.WAIT, ("ods",)),
        "templated": (Role.WAIT, ()),
        "run": (Role.CHILD, ("child",)),
    }
    assert definition.links == (
        Link(LinkKind.WAITS_FOR, "ods"),
        Link(LinkKind.STARTS, "mail"),
        Link(LinkKind.STARTS, "child"),
    )


def test_mapped_sensor_has_wait_role_and_reschedule_mode():
    definition = parse_dag(
        tasks=[build_operator("wait", partial_kwargs={"external_dag_id": "ods", "mode": "reschedule"})]
    )
    assert (definition.roles, definition.rescheduled_task_ids) == ({"wait": (Role.WAIT, ("ods",))}, {"wait"})


def test_document_above_the_decompressed_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(serialized_dag, "MAX_UNZIPPED_BYTES", 2**20)
    definition = serialized_dag.parse_definition("orders", "null", zlib.compress(b'{"dag": {}}'.ljust(2**20 + 1)))
    assert "decompressed size exceeds the limit of 1 MB" in definition.parse_error
    assert definition.timetable.schedule.dialect is Dialect.UNKNOWN
