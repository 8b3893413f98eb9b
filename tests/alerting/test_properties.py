"""Property tests of the alert engine on generated timelines."""

from collections import defaultdict
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from healthmon.utils.units import HOUR, MINUTE
from tests.support.alert_harness import HOURLY, AlertHarness, parse_test_time

HOURS = 6
END = parse_test_time("0:00") + (HOURS - 1) * HOUR + 55 * MINUTE
run_spec_strategy = st.fixed_dictionaries(
    {
        "state": st.sampled_from(["succeeded", "succeeded", "failed", "killed", "dropped"]),
        "late": st.sampled_from([0, 0, 200, 900]),
        "minutes": st.integers(1, 100),
        "rerun": st.sampled_from([None, "succeeded", "failed"]),
        "dated": st.booleans(),
    }
)
timeline_strategy = st.lists(st.lists(run_spec_strategy, min_size=HOURS, max_size=HOURS), min_size=1, max_size=3)
POLL, MISSED_AFTER = 5 * MINUTE, 5 * MINUTE
RERUN_DELAY, RERUN_MINUTES = 7 * MINUTE, 9
NON_CORE = "w1"
SUCCESS = {"state": "succeeded", "late": 0, "minutes": 10, "rerun": None, "dated": True}


def build_harness(timeline, start):
    harness = AlertHarness(start, poll=POLL)
    for index, runs in enumerate(timeline):
        name = f"w{index}"
        harness.add_workflow(name, HOURLY, core=name != NON_CORE)
        harness.add_run(name, parse_test_time("23:00", -1))
        for hour, run_spec in enumerate(runs):
            if run_spec["state"] != "dropped":
                fire_time = parse_test_time("0:00") + hour * HOUR
                run = harness.add_run(
                    name,
                    fire_time,
                    run_spec["minutes"],
                    run_spec["state"],
                    start_delay=run_spec["late"],
                    fire_time=fire_time if run_spec["dated"] else None,
                )
                if run_spec["state"] == "failed" and run_spec["rerun"]:
                    harness.add_rerun(run, run.ended + RERUN_DELAY, RERUN_MINUTES, run_spec["rerun"])
    return harness


@settings(max_examples=60)
@given(timeline_strategy)
def test_indicators_are_equal_for_incremental_polling_and_initial_load(timeline):
    incremental, initial_load = (
        build_harness(timeline, parse_test_time("23:50", -1)).run_until(END),
        build_harness(timeline, END).run_until(END),
    )
    for index in range(len(timeline)):
        indicators = incremental.get_indicators(f"w{index}")
        assert indicators == initial_load.get_indicators(f"w{index}")
        assert indicators["fires"]["due"] == HOURS + 1
        assert (
            incremental.get_snapshot(f"w{index}").status.misfires_total
            == indicators["fires"]["late"] + indicators["fires"]["missed"]
        )


class PlantedEvent(NamedTuple):
    kind: str  # succeeded, failed, killed or missed
    fire_time: float
    timestamp: float


def list_planted_events(runs):
    """Return the events of one workflow of a timeline, computed without the product."""
    events = []
    for hour, run in enumerate(runs):
        fire_time = parse_test_time("0:00") + hour * HOUR
        if run["state"] == "dropped" or run["late"] > MISSED_AFTER:
            events.append(PlantedEvent("missed", fire_time, fire_time + MISSED_AFTER))
        if run["state"] != "dropped":
            end_time = fire_time + run["late"] + 1 + run["minutes"] * MINUTE
            events.append(PlantedEvent(run["state"], fire_time, end_time))
            if run["state"] == "failed" and run["rerun"]:
                events.append(PlantedEvent(run["rerun"], fire_time, end_time + RERUN_DELAY + RERUN_MINUTES * MINUTE))
    return events


def list_faults(events, until):
    return [event for event in events if event.kind in ("failed", "missed") and event.timestamp <= until]


def is_resolved(fault, events, since, until):
    """Return whether a run with the fire time of `fault`, or a later one, succeeded in [since, until]."""
    return any(
        event.kind == "succeeded" and event.fire_time >= fault.fire_time and since <= event.timestamp <= until
        for event in events
    )


def list_paged_workflows(messages, until):
    """Return the workflow of each incident that has a page and no recovery by `until`. An outage has None."""
    workflows = {}
    for message in messages:
        for incident in message.incidents if message.at <= until else ():
            if message.type == "page":
                workflows[incident.id] = incident.workflow
            elif message.type == "recovery":
                del workflows[incident.id]
    return list(workflows.values())


def has_planted_cause(incident, page_time, events_by_workflow):
    def has_recent_fault(events, kind):
        faults = [fault for fault in list_faults(events, page_time) if fault.kind == kind]
        return any(not is_resolved(fault, events, fault.timestamp, page_time - 2 * POLL) for fault in faults)

    if incident.kind == "scheduler_down":
        return sum(has_recent_fault(events, "missed") for events in events_by_workflow.values()) >= 3
    events = events_by_workflow[incident.workflow]
    if incident.kind == "slow":
        # The baseline needs five runs, of which one precedes the timeline.
        success_count = 1 + sum(event.kind == "succeeded" and event.timestamp <= page_time for event in events)
        return success_count >= 5 and any(event.timestamp > event.fire_time + 30 * MINUTE for event in events)
    return has_recent_fault(events, incident.kind)


@settings(max_examples=60)
@given(timeline_strategy)
@example([[SUCCESS, SUCCESS | {"state": "failed"}, *[SUCCESS] * (HOURS - 2)]])
@example([[SUCCESS, SUCCESS | {"state": "dropped"}, *[SUCCESS] * (HOURS - 2)]])
def test_pages_and_recoveries_match_the_planted_timeline(timeline):
    messages = build_harness(timeline, parse_test_time("23:50", -1)).run_until(END).list_messages()
    events_by_workflow = {f"w{index}": list_planted_events(runs) for index, runs in enumerate(timeline)}
    page_times = [message.at for message in messages if message.type == "page"]
    for workflow, events in events_by_workflow.items():
        if workflow == NON_CORE:
            continue
        for now in range(int(parse_test_time("0:00")), int(END) + 1, int(POLL)):
            # After three pages, the rate limit may delay the next by five minutes.
            max_delay = 5 * MINUTE if sum(page_time < now for page_time in page_times) >= 3 else 0
            if any(not is_resolved(fault, events, 0, now) for fault in list_faults(events, now - max_delay)):
                assert {workflow, None} & set(list_paged_workflows(messages, now)), (workflow, now)

    # A flapping workflow's recovery takes an hour. A slow run needs a baseline, so it can only be one of the last two.
    resolve_cutoff_time = END - HOUR - 2 * POLL
    for workflow, events in events_by_workflow.items():
        is_healthy = all(
            is_resolved(fault, events, fault.timestamp, resolve_cutoff_time) for fault in list_faults(events, END)
        )
        if is_healthy and all(run["minutes"] <= 30 for run in timeline[int(workflow[1:])][-2:]):
            assert workflow not in list_paged_workflows(messages, END)

    for message in messages:
        for incident in message.incidents if message.type == "page" else ():
            assert incident.workflow != NON_CORE
            assert has_planted_cause(incident, message.at, events_by_workflow), (incident, message.at)


def list_comparable_messages(harness):
    """Return the sorted messages, without the updates of outages, which the expected failure below covers."""
    return sorted(
        (summary for summary in harness.summarize_messages() if not (summary[1] == "update" and None in summary[2:])),
        key=str,
    )


@settings(max_examples=60)
@given(timeline_strategy, st.integers(0, HOURS * 12))
def test_each_incident_pages_once_and_a_restart_changes_nothing(timeline, restart_after):
    uninterrupted = build_harness(timeline, parse_test_time("23:50", -1)).run_until(END)
    restarted = build_harness(timeline, parse_test_time("23:50", -1)).run_until(
        min(END, parse_test_time("0:00") + restart_after * POLL)
    )
    restarted.restart_service()
    assert list_comparable_messages(restarted.run_until(END)) == list_comparable_messages(uninterrupted)
    for index in range(len(timeline)):
        assert restarted.get_indicators(f"w{index}") == uninterrupted.get_indicators(f"w{index}")

    types_by_incident = defaultdict(list)
    for message in uninterrupted.list_messages():
        for incident in message.incidents:
            types_by_incident[incident.id].append(message.type)
    for message_types in types_by_incident.values():
        assert (message_types[0], message_types.count("page")) == ("page", 1)
        assert "recovery" not in message_types[:-1]


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="only a restart or a scan detects the required rerun")
def test_a_restart_adds_no_update_to_an_outage_whose_next_run_failed():
    runs = [SUCCESS] * 3 + [SUCCESS | {"state": "dropped"}]
    short_run = SUCCESS | {"minutes": 1}
    timeline = [[*runs, last, SUCCESS] for last in (short_run, short_run, SUCCESS | {"state": "failed", "minutes": 15})]
    restarted = build_harness(timeline, parse_test_time("23:50", -1)).run_until(parse_test_time("4:35"))
    restarted.restart_service()
    assert (
        restarted.run_until(END).summarize_messages()
        == build_harness(timeline, parse_test_time("23:50", -1)).run_until(END).summarize_messages()
    )
