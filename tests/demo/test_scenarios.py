"""Tests of the generated fleets and scenarios."""

from datetime import date, datetime

import pytest

from dev.simulator.oracle import compute_expected_incidents
from dev.simulator.scenarios import build_fault_month
from dev.simulator.timeline import TracedTimeline
from healthmon.demo.faults import DroppedFireFault, ManualRunRequest, Remediation, SimulationScenario
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow
from healthmon.demo.records import NEVER, SimulatedOutcome
from healthmon.demo.scenarios import DEMO_ROOT_CAUSE, build_demo_scenario
from healthmon.demo.timeline import get_midnight
from healthmon.demo.warehouse import generate_warehouse_fleet
from tests.demo.small_fleet import DAY, HOUR, NIGHTLY_CRON, START

# The daily workflows fire between 00:00 and 04:00. The dates include each weekday, month ends and a year end.
DEMO_START_TIMES = [
    "2026-05-04T00:00:20",
    "2026-05-05T00:15:00",
    "2027-01-08T00:55:00",
    "2026-12-31T01:55:00",
    "2027-01-09T02:45:00",
    "2027-03-01T03:30:00",
    "2026-05-06T03:59:59",
    "2028-02-29T09:00:00",
    "2026-05-31T14:12:57",
    "2026-12-31T23:59:50",
]


def parse_shanghai_time(text):
    return int(datetime.fromisoformat(f"{text}+08:00").timestamp())


@pytest.mark.parametrize("size", [1, 7, 600])
def test_warehouse_fleet_has_the_requested_workflow_and_task_counts(size):
    fleet = generate_warehouse_fleet(size, seed=3, task_count=10)
    assert len(fleet.workflows) == size
    assert {len(workflow.tasks) for workflow in fleet.workflows.values()} == {10}


def test_about_five_percent_of_workflows_are_core_and_rules_name_only_the_ads_layer():
    fleet = generate_warehouse_fleet(1000, seed=4)
    assert 50 <= len(fleet.core_names) <= 62
    assert {rule["workflow"][:3] for rule in fleet.build_core_rules()} == {"ads"}
    assert {name[:3] for name in fleet.core_names} == {"ods", "dim", "dwd", "dws", "ads"}


def test_deadlines_are_met_on_fault_free_days_including_month_end():
    fleet = generate_warehouse_fleet(300, seed=5, hourly_share=0, core_share=0.6)
    start = get_midnight(date(2026, 5, 27), fleet.zone)
    deadlines = compute_expected_incidents(
        TracedTimeline(SimulationScenario(fleet, start)), start, start + 6 * DAY
    ).deadlines
    fault_free_deadlines = [deadline for deadline in deadlines if not deadline.causes]
    assert len(fault_free_deadlines) > 100
    assert not any(deadline.is_breached for deadline in fault_free_deadlines)


@pytest.mark.parametrize("start_time", DEMO_START_TIMES)
def test_only_active_core_failure_of_the_demo_occurs_two_seconds_after_start(start_time):
    now = parse_shanghai_time(start_time)
    scenario = build_demo_scenario(now)
    *earlier_causes, cause = [
        cause
        for cause in compute_expected_incidents(TracedTimeline(scenario), scenario.start, now + 600).causes
        if cause.is_core
    ]
    assert len(scenario.fleet.workflows) == 60
    assert (cause.workflow, cause.detectable_time, len(cause.affected_workflows)) == (DEMO_ROOT_CAUSE, now + 2, 4)
    assert now + 180 < cause.resolve_time < now + 600
    assert earlier_causes
    assert all(earlier_cause.resolve_time < now for earlier_cause in earlier_causes)
    runs = [run for day in TracedTimeline(scenario).iter_days(now) for run in day.runs]
    assert [(run.workflow.name, run.fire_time) for run in runs if run.passes[-1].ended >= NEVER] == []


def build_dependent_fleet(upstream_cron, downstream_cron, *, same_hour=False):
    wait = SimulatedTask("wait", upstream_workflow="upstream", is_hourly_dependency=same_hour)
    return SimulatedFleet(
        [SimulatedWorkflow("upstream", upstream_cron), SimulatedWorkflow("downstream", downstream_cron, [wait])]
    )


def list_wait_durations(scenario):
    """Return the duration of each wait task on the scenario's first two days."""
    attempts = [
        attempt
        for day in TracedTimeline(scenario).iter_days(START + DAY)
        for run in day.runs
        for attempt in run.iter_attempts()
    ]
    return [attempt.ended - attempt.started for attempt in attempts if attempt.task.upstream_workflow]


@pytest.mark.parametrize(
    "faults", [[], [ManualRunRequest("upstream", START + 12 * HOUR)]], ids=["no run", "later manual run"]
)
def test_an_upstream_fire_time_before_the_scenario_counts_as_succeeded_only_on_that_day(faults):
    fleet = build_dependent_fleet(NIGHTLY_CRON, "0 0 2 * * ? *")
    delayed_upstream = DroppedFireFault("upstream", START + DAY + HOUR, Remediation(2 * HOUR))
    first_day, second_day = list_wait_durations(
        SimulationScenario(fleet, START + HOUR + 1, [*faults, delayed_upstream])
    )
    assert first_day == 3
    assert HOUR < second_day < HOUR + 120


def test_an_upstream_fire_time_before_the_scenario_counts_as_succeeded_only_in_that_hour():
    fleet = build_dependent_fleet("0 0 * * * ? *", "0 30 * * * ? *", same_hour=True)
    delayed_upstream = DroppedFireFault("upstream", START + 2 * HOUR, Remediation(2400))
    first_hour, second_hour, *_ = list_wait_durations(SimulationScenario(fleet, START + HOUR + 1, [delayed_upstream]))
    assert first_hour == 3
    assert 600 < second_hour < 720


def test_every_failed_attempt_of_a_fault_month_has_an_expected_cause():
    month = build_fault_month(100, seed=6)
    timeline = TracedTimeline(month.scenario)
    causes = compute_expected_incidents(timeline, 0, month.until + DAY).causes
    expected_cause_keys = {(cause.workflow, cause.start_time) for cause in causes}
    failure_causes = [
        attempt.causes[0]
        for day in timeline.iter_days(month.until - DAY)
        for run in day.runs
        for attempt in run.iter_attempts()
        if attempt.outcome is SimulatedOutcome.FAILED
    ]
    assert len(failure_causes) > 100
    assert {(cause.workflow, cause.start_time) for cause in failure_causes} <= expected_cause_keys
    assert sum(cause.group == "storage" for cause in causes) == 15
    assert sum(cause.kind == "outage" for cause in causes) == 2


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([SimulatedTask("wait", upstream_workflow="gone")], "no workflow named gone"),
        ([SimulatedTask("a", predecessor_names=("b",))], "earlier tasks"),
    ],
)
def test_reference_to_an_undefined_workflow_or_task_is_rejected(tasks, message):
    with pytest.raises(ValueError, match=message):
        SimulatedFleet([SimulatedWorkflow("one", NIGHTLY_CRON, tasks)]).compute_nominal_runtime("one")
