"""Tests of stopped schedulers, unreadable sources and disabled core workflows."""

import pytest

from healthmon.model.health import SchedulerHealth
from healthmon.model.runs import Origin
from healthmon.model.workflows import ScheduleState, WorkflowState
from healthmon.utils.units import HOUR, MINUTE
from tests.support.alert_harness import DAILY, AlertHarness, build_periods, parse_test_time


def build_outage_harness(minutes):
    harness = AlertHarness()
    for minute in minutes:
        harness.add_workflow(f"w{minute}", f"0 {minute} 0 * * ?", core=minute != 30)
        if not 20 <= minute < 40:
            harness.add_run(f"w{minute}", parse_test_time(f"0:{minute}"))
    return harness


def test_scheduler_outage_sends_one_page_and_then_lists_required_reruns():
    harness = build_outage_harness([10, 21, 30, 39, 45])
    harness.simulate_heartbeats(parse_test_time("0:20"), parse_test_time("0:40"))
    harness.add_run("w21", parse_test_time("1:00"), origin=Origin.MANUAL)
    harness.add_run("w39", parse_test_time("1:10"), origin=Origin.BACKFILL, fire_time=parse_test_time("0:39"))
    assert harness.run_until(parse_test_time("2:00")).summarize_messages() == [
        ("00:24", "page", None),
        ("00:46", "update", None),
        ("01:21", "recovery", None),
    ]
    assert harness.list_messages()[0].incidents[0].kind == "scheduler_down"
    assert "Needs a rerun: w21, w39\n" in harness.list_messages()[1].text


def test_scheduler_that_starts_no_runs_sends_one_page_without_heartbeat_data():
    harness = build_outage_harness([10, 21, 22, 23, 30, 39, 45])
    assert harness.run_until(parse_test_time("1:00")).summarize_messages() == [
        ("00:26", "page", None),
        ("00:52", "update", None),
    ]


def test_misses_during_a_backlog_are_grouped_into_the_outage():
    harness = build_outage_harness([21, 22])
    harness.health = lambda now: (
        SchedulerHealth(now, backlog=3, backlog_since=parse_test_time("0:21") + 1)
        if now > parse_test_time("0:21")
        else None
    )
    assert harness.run_until(parse_test_time("1:00")).summarize_messages() == [("00:26", "page", None)]


def test_one_permanently_queued_run_and_a_short_burst_open_no_incident():
    harness = build_outage_harness([10, 45])
    harness.health = lambda now: SchedulerHealth(
        now, backlog=900 if 0 <= now - parse_test_time("0:45") < 180 else 1, backlog_since=1.0
    )
    assert not harness.run_until(parse_test_time("1:00")).incidents


def test_short_heartbeat_gap_opens_no_incident():
    harness = AlertHarness()
    harness.simulate_heartbeats(parse_test_time("0:00"), parse_test_time("0:03"))
    assert not harness.run_until(parse_test_time("0:30")).incidents


def test_replica_lag_causes_source_down_but_no_misses_or_scheduler_down():
    harness = build_outage_harness([0, 1, 2, 3])
    harness.simulate_heartbeats()
    harness.run_until(parse_test_time("23:58", -1))
    for minutes in range(1, 11):
        harness.lag = minutes * MINUTE
        harness.run_until(harness.now + MINUTE)
    harness.lag = 0
    harness.run_until(parse_test_time("0:30"))
    assert [(m.type, m.incidents[0].kind) for m in harness.list_messages()] == [
        ("page", "source_down"),
        ("recovery", "source_down"),
    ]
    assert len(harness.incidents) == 1


@pytest.mark.parametrize(("poll_count", "expected_types"), [(2, []), (20, ["page", "recovery"])])
def test_unreadable_source_causes_no_misses_and_a_transient_error_does_not_page(poll_count, expected_types):
    harness = build_outage_harness([0, 5]).run_until(parse_test_time("23:59", -1))
    harness.is_unreadable = True
    harness.run_until(harness.now + poll_count * MINUTE).is_unreadable = False
    assert [message.type for message in harness.run_until(parse_test_time("1:00")).list_messages()] == expected_types
    assert harness.get_indicators("w0")["misfire_rate"] == 0


@pytest.mark.parametrize(("poll_count", "expected_page_count"), [(1, 0), (60, 1)])
def test_an_import_error_in_every_file_is_one_page_that_names_it(poll_count, expected_page_count):
    harness = AlertHarness()
    names = [f"dag{index}" for index in range(30)]
    for name in names:
        harness.add_workflow(name, DAILY, core=name.endswith("7"))
        if poll_count == 1:
            harness.add_run(name, parse_test_time("0:00"))
    harness.run_until(parse_test_time("23:55", -1))
    for name in names:
        harness.update_workflow(
            name, state=WorkflowState.BROKEN, import_error="No module named 'lib'", schedule_periods=(), links=()
        )
    harness.run_until(harness.now + poll_count * MINUTE)
    if poll_count == 1:
        for name in names:
            harness.update_workflow(
                name, state=WorkflowState.ACTIVE, import_error="", schedule_periods=build_periods(DAILY)
            )
    assert len(harness.run_until(parse_test_time("1:00")).list_messages()) == expected_page_count
    if expected_page_count:
        assert "No module named 'lib'" in harness.list_messages()[0].title
        assert (harness.get_indicators("dag7")["core"], harness.get_indicators("dag7")["fires"]["missed"]) == (True, 1)


@pytest.mark.parametrize("change", ["switched off", "deleted", "no longer core"])
def test_disabled_deleted_or_demoted_core_workflow_pages(change):
    harness = AlertHarness()
    for name in "core", "other":
        harness.add_workflow(name, "0 0 12 * * ?", core=name == "core")
    harness.run_until(parse_test_time("0:00"))
    for name in "core", "other":
        if change == "deleted":
            harness.delete_workflow(name)
        else:
            harness.update_workflow(
                name, **({"tags": ()} if "core" in change else {"state": WorkflowState.PAUSED, "schedule_periods": ()})
            )
    (page,) = harness.run_until(parse_test_time("1:00")).list_messages()
    assert (page.incidents[0].kind, page.incidents[0].workflow) == ("disabled", "core")
    assert change in page.title
    harness.add_workflow("core", "0 0 12 * * ?", core=True)
    assert harness.run_until(parse_test_time("1:10")).summarize_messages()[1:] == [("01:01", "recovery", "core")]


def test_workflow_paused_before_the_first_poll_opens_no_incident():
    harness = AlertHarness()
    harness.add_workflow(
        "job", core=True, state=WorkflowState.PAUSED, schedule_periods=build_periods(DAILY, ScheduleState.OFF)
    )
    harness.add_run("job", parse_test_time("0:00", -2), state="failed")
    assert not harness.run_until(parse_test_time("1:00")).incidents


def test_a_run_left_open_in_a_paused_workflow_is_not_slow():
    harness = AlertHarness(poll=HOUR / 6, core=[{"workflow": "other"}])
    harness.add_workflow("job", DAILY)
    harness.add_run_history("job")
    harness.add_run("job", parse_test_time("0:00"), None)
    harness.run_until(parse_test_time("0:00")).update_workflow(
        "job", state=WorkflowState.PAUSED, schedule_periods=build_periods(DAILY, ScheduleState.OFF)
    )
    assert not harness.run_until(parse_test_time("0:00", 3)).incidents
    assert harness.get_indicators("job")["state"] == "paused"
