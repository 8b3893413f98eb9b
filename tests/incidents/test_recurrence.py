"""Tests that an old incident neither hides a new finding nor stays open after its findings resolve."""

import random

import pytest
from msgspec import structs

from healthmon.incidents.grouping import IncidentRegistry
from healthmon.model.findings import DeadlineFinding, FindingKind
from healthmon.model.workflows import WorkflowState
from healthmon.utils.units import HOUR, MINUTE
from tests.support.alert_harness import DAILY, HOURLY, AlertHarness, parse_test_time


@pytest.mark.parametrize("is_acknowledged", [False, True])
def test_a_second_outage_pages_while_the_first_still_waits_for_reruns(is_acknowledged):
    harness = AlertHarness()
    harness.add_workflow("gmv", DAILY, core=True)
    harness.add_run_history("gmv", days=2)
    harness.simulate_heartbeats(parse_test_time("23:55", -1), parse_test_time("0:20"))
    harness.run_until(parse_test_time("1:00"))
    if is_acknowledged:
        harness.acknowledge_incidents()
    harness.simulate_heartbeats(parse_test_time("1:30"), parse_test_time("2:00"))
    harness.run_until(parse_test_time("1:40"))
    assert [m.type for m in harness.list_messages()] == ["page", "update", "page"]
    assert not any(incident.acknowledgement for incident in harness.incidents.values())
    assert [m.type for m in harness.run_until(parse_test_time("2:30")).list_messages()[3:]] == ["update"]


@pytest.mark.parametrize("next_day_fault", ["missed", "stuck"])
def test_acknowledged_failure_does_not_suppress_a_finding_on_the_next_day(next_day_fault):
    harness = AlertHarness(poll="5m")
    harness.add_workflow("gmv", DAILY, core=True)
    harness.add_run_history("gmv")
    harness.add_run("gmv", parse_test_time("0:00"), state="failed")
    if next_day_fault == "stuck":
        harness.add_run("gmv", parse_test_time("0:00", 1), None)
    harness.run_until(parse_test_time("0:20")).acknowledge_incidents()
    harness.run_until(parse_test_time("1:00", 1))
    assert [m.type for m in harness.list_messages()] == ["page", "update"]
    assert harness.list_messages()[1].at > parse_test_time("0:00", 1)


def test_resolved_root_cause_with_a_new_kind_of_finding_notifies_immediately():
    harness = AlertHarness()
    harness.add_workflow("orders", HOURLY)
    harness.add_workflow("gmv", DAILY, core=True, upstreams=["orders"])
    harness.add_run("orders", parse_test_time("23:00", -1))
    harness.add_rerun(harness.add_run("orders", parse_test_time("0:00"), state="failed"), parse_test_time("0:15"), 5)
    harness.add_run("gmv", parse_test_time("0:00"), waits=(["orders"], parse_test_time("0:11"), "failed"))
    harness.run_until(parse_test_time("1:10"))
    assert [m.type for m in harness.list_messages()] == ["page", "update", "update"]


@pytest.mark.parametrize("is_resolved", [False, True])
def test_failed_workflow_that_becomes_core_pages_after_its_root_cause_has_recovered(is_resolved):
    harness = AlertHarness()
    harness.add_workflow("orders", DAILY)
    harness.add_workflow("gmv", DAILY, upstreams=["orders"])
    harness.add_rerun(harness.add_run("orders", parse_test_time("0:00"), state="failed"), parse_test_time("0:15"), 5)
    run = harness.add_run("gmv", parse_test_time("0:00"), waits=(["orders"], parse_test_time("0:11"), "failed"))
    if is_resolved:
        harness.add_rerun(run, parse_test_time("0:25"), 5.5)
    harness.run_until(parse_test_time("0:30")).update_workflow("gmv", tags=("core",))
    assert harness.run_until(parse_test_time("0:40")).summarize_messages() == (
        [] if is_resolved else [("00:31", "page", "gmv")]
    )


def test_deadline_with_a_new_root_cause_leaves_no_open_finding_in_the_old_incident():
    incidents = IncidentRegistry(AlertHarness().fleet)
    first = DeadlineFinding(
        "main",
        "gmv",
        1.0,
        1.0,
        sequence_time=0.0,
        deadline=9.0,
        predicted_finish_time=10.0,
        blocking_workflow=("main", "orders"),
    )
    second = structs.replace(first, occurred_at=2.0, blocking_workflow=("main", "users"))
    incidents.assign_findings([first], 1.0)
    incidents.assign_findings([second], 2.0)
    assert {i.workflow: i.open_findings for i in incidents.open.values()} == {"orders": [], "users": [second]}


def test_no_recovery_names_a_workflow_that_has_failed_in_another_incident():
    harness = AlertHarness()
    harness.add_workflow("orders", DAILY)
    harness.add_workflow("gmv", HOURLY, core=True, upstreams=["orders"])
    harness.add_rerun(harness.add_run("gmv", parse_test_time("0:00"), state="failed"), parse_test_time("1:20"), 5)
    harness.add_rerun(harness.add_run("orders", parse_test_time("0:00"), 50, "failed"), parse_test_time("1:40"), 5)
    harness.add_run("gmv", parse_test_time("1:00"), waits=(["orders"], parse_test_time("1:05"), "failed"))
    harness.add_run("gmv", parse_test_time("2:00"))
    harness.add_run("gmv", parse_test_time("3:00"))
    assert not harness.run_until(parse_test_time("2:05")).list_messages("recovery")
    assert {
        i.workflow for m in harness.run_until(parse_test_time("3:30")).list_messages("recovery") for i in m.incidents
    } == {"orders", "gmv"}


def build_random_fault_harness(rng):
    """Return a harness and the names of its dependent workflows: five hours of random faults, then five without."""
    harness = AlertHarness(poll="5m", core=[{"tag": "core", "done_by": "2:30"}, {"workflow": "w2", "done_by": "3:20"}])
    names = [f"w{index}" for index in range(5)]
    for index, name in enumerate(names):
        upstreams = rng.sample(names[:index], min(index, rng.randint(0, 2)))
        harness.add_workflow(name, HOURLY, core=index == 3, upstreams=upstreams)
        harness.add_run_history(name, days=0.5, interval=HOUR)
        for hour in range(10):
            fire_time = parse_test_time("0:00") + hour * HOUR
            behavior = rng.choice(["fine", "fine", "failed", "dropped", "slow", "waits"]) if hour < 5 else "fine"
            if behavior == "waits" and upstreams:
                outcome = rng.choice(["failed", "succeeded"])
                harness.add_run(
                    name, fire_time, waits=([rng.choice(upstreams)], fire_time + rng.randint(5, 70) * MINUTE, outcome)
                )
            elif behavior != "dropped":
                harness.add_run(
                    name, fire_time, 80 if behavior == "slow" else 10, "failed" if behavior == "failed" else "succeeded"
                )
    return harness, names


@pytest.mark.parametrize("seed", range(25))
def test_core_failures_notify_and_every_incident_closes_on_random_timelines(seed):
    rng = random.Random(seed)
    harness, names = build_random_fault_harness(rng)
    harness.run_until(parse_test_time("0:00"))
    while harness.now < parse_test_time("5:00"):
        name, harness.is_unreadable = rng.choice(names), False
        match rng.randrange(12):
            case 0:
                harness.restart_service()
            case 1:
                harness.acknowledge_incidents()
            case 2:
                harness.add_silence(20 * MINUTE, workflow=name)
            case 3:
                harness.simulate_heartbeats(harness.now, harness.now + 25 * MINUTE)
            case 4:
                harness.update_workflow(name, state=rng.choice(list(WorkflowState)))
            case 5:
                harness.is_unreadable = True
        harness.run_until(harness.now + 20 * MINUTE)
        for incident in harness.engine.incidents.open.values():
            if any(f.kind is FindingKind.FAILED and harness.fleet.is_core(f.ref) for f in incident.open_findings):
                assert incident.recovered_at is None
                assert incident.notifications or incident.decisions[-1].reason in ("silenced", "acknowledged")
    harness.is_unreadable = False
    for name in names:
        harness.update_workflow(name, state=WorkflowState.ACTIVE)
    harness.run_until(parse_test_time("9:55"))
    assert not harness.engine.incidents.open
    last_message_types = {(m.team, incident.id): m.type for m in harness.list_messages() for incident in m.incidents}
    assert set(last_message_types.values()) == {"recovery"}
