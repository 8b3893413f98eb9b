"""Tests of the simulator's oracle."""

import statistics
from dataclasses import replace

import pytest

from dev.simulator.faults import BackfillRequest, OutageFault
from dev.simulator.oracle import compute_expected_incidents, compute_expected_report
from dev.simulator.timeline import TracedTimeline
from healthmon.demo.faults import (
    DroppedFireFault,
    FailureFault,
    HangFault,
    LateStartFault,
    ManualRunRequest,
    ManualStopFault,
    Remediation,
    RetryFault,
    SlowdownFault,
    StartMode,
)
from healthmon.demo.records import SchedulerBehaviour
from tests.demo.small_fleet import DAY, FIRE_TIME, HOUR, START, build_small_scenario

NOON = FIRE_TIME + 11 * HOUR


def compute_report(*faults, timestamp=NOON, behaviour=None):
    return compute_expected_report(TracedTimeline(build_small_scenario(*faults), behaviour), timestamp, DAY)


def compute_incidents(*faults, behaviour=None):
    return compute_expected_incidents(
        TracedTimeline(build_small_scenario(*faults), behaviour), FIRE_TIME - HOUR, FIRE_TIME + 2 * DAY
    )


def filter_nonzero(counts):
    return {key: count for key, count in counts.items() if count}


def test_runtime_excludes_wait_time_and_includes_sub_workflows():
    indicators = compute_report()
    assert indicators["ods"]["runtime"] == {"last_seconds": 314, "baseline_seconds": 314, "fluctuation": 0}
    assert indicators["quality"]["runtime"]["baseline_seconds"] == 43
    assert indicators["dwd"]["runtime"]["baseline_seconds"] == 301 + 44 + 1
    assert filter_nonzero(indicators["logs"]["fires"]) == {"due": 24, "on_time": 24}
    assert [name for name, workflow_indicators in indicators.items() if not workflow_indicators["core"]] == ["logs"]


def test_a_failure_blocks_later_tasks_and_fails_dependent_runs():
    indicators = compute_report(FailureFault("ods", FIRE_TIME, "load"))
    assert filter_nonzero(indicators["ods"]["runs"]) == {"failed": 1}
    assert indicators["ods"]["tasks"] == {"succeeded": 1, "failed": 1, "retried": 1, "blocked": 1}
    assert filter_nonzero(indicators["dwd"]["runs"]) == {"failed": 1, "failed_upstream": 1}
    assert filter_nonzero(indicators["dwd"]["tasks"]) == {"blocked": 3}
    assert indicators["ads"]["blocking"]["rate"] == 1
    assert indicators["quality"]["failure_rate"] is None


def test_a_failed_sub_workflow_is_a_failed_task_of_a_run_that_failed_upstream():
    indicators = compute_report(FailureFault("quality", FIRE_TIME))
    assert filter_nonzero(indicators["quality"]["runs"]) == {"failed": 1}
    assert filter_nonzero(indicators["dwd"]["runs"]) == {"failed": 1, "failed_upstream": 1}
    assert filter_nonzero(indicators["dwd"]["tasks"]) == {"succeeded": 2, "failed": 1}


@pytest.mark.parametrize(("start_mode", "is_sampled"), [(StartMode.RERUN, True), (StartMode.RECOVER, False)])
def test_restarted_run_counts_as_recovered_and_only_a_full_rerun_is_sampled(start_mode, is_sampled):
    ods = compute_report(
        FailureFault("ods", FIRE_TIME, "load", Remediation(600, start_mode)), SlowdownFault("ods", FIRE_TIME - DAY, 2)
    )["ods"]
    assert filter_nonzero(ods["runs"]) == {"succeeded": 1, "recovered": 1}
    assert ods["failure_rate"] == 1
    sample = [314] * 5 + [624] + [314] * is_sampled
    assert ods["runtime"]["fluctuation"] == pytest.approx(statistics.stdev(sample) / statistics.mean(sample))


def test_parent_rerun_reuses_the_sub_workflow_run_or_creates_a_new_one():
    fault = FailureFault("quality", FIRE_TIME, remediation=Remediation(600))
    assert filter_nonzero(compute_report(fault)["quality"]["runs"]) == {"succeeded": 1, "recovered": 1}
    new_child_behaviour = SchedulerBehaviour(rerun_makes_new_child=True)
    assert filter_nonzero(compute_report(fault, behaviour=new_child_behaviour)["quality"]["runs"]) == {
        "succeeded": 1,
        "failed": 1,
    }


def test_successful_retry_is_neither_a_failure_nor_an_incident():
    ods = compute_report(RetryFault("ods", FIRE_TIME, "load"))["ods"]
    assert (ods["failure_rate"], filter_nonzero(ods["tasks"])) == (0, {"succeeded": 3, "retried": 1})
    assert [
        (cause.kind, cause.is_incident) for cause in compute_incidents(RetryFault("ods", FIRE_TIME, "load")).causes
    ] == [("retried", False)]


@pytest.mark.parametrize(("offset_seconds", "expected_fires"), [(30, {}), (61, {"missed": 1}), (600, {"late": 1})])
def test_a_late_fire_is_missed_until_its_run_starts(offset_seconds, expected_fires):
    indicators = compute_expected_report(
        TracedTimeline(build_small_scenario(LateStartFault("ods", FIRE_TIME, 600))), FIRE_TIME + offset_seconds, HOUR
    )
    assert filter_nonzero(indicators["ods"]["fires"]) == expected_fires | ({"due": 1} if expected_fires else {})


def test_dropped_fire_time_blocks_downstream_runs_until_a_manual_run():
    assert filter_nonzero(compute_report(DroppedFireFault("ods", FIRE_TIME))["ads"]["runs"]) == {"open": 1}
    indicators = compute_report(DroppedFireFault("ods", FIRE_TIME, Remediation(1800)))
    assert filter_nonzero(indicators["ods"]["fires"]) == {"due": 1, "missed": 1}
    assert filter_nonzero(indicators["ads"]["runs"]) == {"succeeded": 1}
    assert indicators["ads"]["blocking"] == {"runs": 1, "rate": 1, "long_waits": 1}


def test_fire_times_before_the_first_run_do_not_count_as_missed():
    assert (
        compute_report(DroppedFireFault("ods", START + HOUR), timestamp=START + 5 * HOUR)["ods"]["misfire_rate"] is None
    )


def test_a_stop_kills_the_run_and_its_sub_workflow():
    indicators = compute_report(ManualStopFault("dwd", FIRE_TIME, delay_seconds=630))
    assert filter_nonzero(indicators["dwd"]["runs"]) == filter_nonzero(indicators["quality"]["runs"]) == {"killed": 1}
    assert filter_nonzero(indicators["dwd"]["tasks"]) == {"succeeded": 2}


def test_a_hung_run_stays_open_until_it_is_stopped_and_rerun():
    assert filter_nonzero(compute_report(HangFault("ods", FIRE_TIME), timestamp=NOON + 3 * DAY)["ods"]["runs"]) == {
        "succeeded": 1,
        "open": 1,
    }
    assert filter_nonzero(
        compute_report(HangFault("ods", FIRE_TIME, remediation=Remediation(HOUR)))["ods"]["runs"]
    ) == {"succeeded": 1}
    (cause,) = compute_incidents(HangFault("ods", FIRE_TIME, remediation=Remediation(HOUR))).causes
    assert (cause.kind, cause.detectable_time, cause.affected_workflows) == (
        "hung",
        FIRE_TIME + 2 + 310 + 1800,
        {"dwd", "ads"},
    )


def test_run_counts_include_manual_and_backfill_but_not_dry_runs_and_fire_counts_exclude_all():
    timestamp, logical_dates = FIRE_TIME + 5 * HOUR, [FIRE_TIME - 2 * DAY, FIRE_TIME - DAY]
    faults = (
        ManualRunRequest("ods", timestamp),
        ManualRunRequest("ods", timestamp + HOUR, is_dry_run=True),
        BackfillRequest("ods", timestamp, logical_dates, failing_dates=logical_dates[:1]),
    )
    ods = compute_report(*faults)["ods"]
    assert (filter_nonzero(ods["runs"]), ods["fires"]["due"]) == ({"succeeded": 3, "failed": 1}, 1)
    assert [(cause.origin, cause.is_incident) for cause in compute_incidents(*faults).causes] == [("backfill", False)]


@pytest.mark.parametrize(("replays_missed_fires", "expected_outcome"), [(True, "late"), (False, "missed")])
def test_an_outage_is_one_cause_whose_fires_are_replayed_or_dropped(replays_missed_fires, expected_outcome):
    outage, behaviour = (
        OutageFault(FIRE_TIME - 600, FIRE_TIME + 1200),
        SchedulerBehaviour(replays_missed_fires=replays_missed_fires),
    )
    assert filter_nonzero(compute_report(outage, behaviour=behaviour)["ods"]["fires"]) == {
        "due": 1,
        expected_outcome: 1,
    }
    actual = compute_incidents(outage, behaviour=behaviour)
    assert [(cause.kind, cause.recovery_time) for cause in actual.causes] == [("outage", FIRE_TIME + 1200)]
    assert (actual.alerts.total(), actual.alerts_without_outages.total()) == (3, 0)


def test_cause_records_detectable_time_affected_workflows_and_resolve_time():
    fault = FailureFault("ods", FIRE_TIME, "load", Remediation(600, includes_downstream=False))
    actual = compute_incidents(fault)
    (cause,) = actual.causes
    # extract ends at 102; load fails at 203, is retried after 60 s, and fails again after 10 s.
    assert (cause.task, cause.detectable_time, cause.is_core, cause.affected_workflows) == (
        "load",
        FIRE_TIME + 274,
        True,
        {"dwd", "ads"},
    )
    assert cause.recovery_time == FIRE_TIME + 274 + 600 + 314
    assert FIRE_TIME + DAY < cause.resolve_time < FIRE_TIME + DAY + HOUR
    assert actual.alerts == {"failed_runs": 3, "failed_tasks": 1, "blocked_tasks": 6}
    (remediated_cause,) = compute_incidents(replace(fault, remediation=Remediation(600))).causes
    assert remediated_cause.recovery_time < remediated_cause.resolve_time < FIRE_TIME + HOUR


@pytest.mark.parametrize(("factor", "is_breached"), [(10, False), (11, True)])
def test_slow_upstream_breaches_a_deadline_only_if_the_delay_exceeds_the_margin(factor, is_breached):
    first_deadline, second_deadline = compute_incidents(SlowdownFault("ods", FIRE_TIME, factor)).deadlines
    assert (first_deadline.deadline_time, first_deadline.is_breached) == (FIRE_TIME + HOUR, is_breached)
    assert [(cause.kind, cause.workflow) for cause in first_deadline.causes] == [("slow", "ods")]
    assert (second_deadline.is_breached, second_deadline.causes) == (False, ())


@pytest.mark.parametrize(
    "fault",
    [
        FailureFault("odds", FIRE_TIME),
        FailureFault("ods", FIRE_TIME + 1),
        FailureFault("ods", FIRE_TIME, "lod"),
        RetryFault("ods", FIRE_TIME),
        DroppedFireFault("quality", FIRE_TIME),
    ],
)
def test_invalid_fault_is_rejected(fault):
    with pytest.raises(ValueError, match="invalid fault"):
        TracedTimeline(build_small_scenario(fault))
