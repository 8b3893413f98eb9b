"""Tests of the reported differences and of the criteria for readiness."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from healthmon.model.runs import Failure, Origin, Run, RunState
from healthmon.model.sources import Batch
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, Workflow, WorkflowState
from healthmon.reports.comparison.alignment import align_timestamps
from healthmon.reports.comparison.compared_workflows import build_compared_source
from healthmon.reports.comparison.pairing import pair_workflows
from healthmon.reports.comparison.results import compare_pairs
from healthmon.reports.comparison.run_statistics import ComparisonTolerances
from healthmon.reports.comparison.schedules import describe_schedule_difference
from healthmon.reports.comparison.summary import serialize_comparison
from healthmon.utils.units import DAY, HOUR, WEEK

WEEK_START = 1767571200.0  # Monday 2026-01-05 00:00 UTC
COMPARISON_TIME = WEEK_START + 6 * DAY + 12 * HOUR


def build_quartz_schedule(expression, zone="UTC", **bounds):
    return Schedule(Dialect.QUARTZ, expression, zone, **bounds)


def build_crontab_schedule(expression, zone="UTC"):
    return Schedule(Dialect.CRONTAB, expression, zone)


DAILY = build_quartz_schedule("0 0 0 * * ?")
WORKFLOW = Workflow("1", "orders", schedule_periods=(SchedulePeriod(WEEK_START - 30 * DAY, ScheduleState.ON, DAILY),))
# A run before the first day, which shows that the scheduler was in use for the whole week.
OTHER_WORKFLOW_RUN = Run("0", "2", RunState.SUCCEEDED, WEEK_START - DAY, WEEK_START - DAY, WEEK_START - DAY)


def build_run(day, delay=5, seconds=600, **fields):
    start = WEEK_START + day * DAY + delay
    return replace(Run(f"{start}", "1", RunState.SUCCEEDED, start, start, start + seconds), **fields)


def build_week(*replacement_runs, days=range(7), **fields):
    runs = {day: build_run(day, **fields) for day in days}
    return [*(runs | {(run.submitted - WEEK_START) // DAY: run for run in replacement_runs}).values()]


def build_source(runs, workflow=WORKFLOW, read_until=COMPARISON_TIME, timestamp=COMPARISON_TIME):
    return build_compared_source(
        "side", "sql", [Batch(read_until, (workflow, Workflow("2", "other")), (OTHER_WORKFLOW_RUN, *runs))], timestamp
    )


def compare_sources(old, new, timestamp=COMPARISON_TIME):
    comparison = compare_pairs(
        pair_workflows(old, new, ignore_patterns=["other"]), timestamp, WEEK, ComparisonTolerances(300, 1.5, 3)
    )
    (pair,) = serialize_comparison(old, new, comparison)["pairs"]
    return pair


def test_an_equivalent_pair_is_ready_and_reports_its_statistics():
    pair = compare_sources(
        build_source(build_week()), build_source(build_week(build_run(3, delay=205), delay=25, seconds=660))
    )
    assert (pair["verdict"], pair["differences"]) == ("ready", [])
    assert pair["fires"] == {"both": 7, "only_old": 0, "only_new": 0, "dry": 0, "proven": 7}
    assert pair["start_offset_seconds"] == {"median": 20, "worst": 200}
    assert pair["runtime"] == {"old_seconds": 600, "new_seconds": 660, "ratio": 1.1}


@pytest.mark.parametrize(
    ("runs", "expected_kinds"),
    [
        (build_week(days=[0, 1, 2, 4, 5, 6]), ["fires"]),
        (build_week(days=range(2, 7)), ["fires"]),
        ([], ["fires"]),
        (build_week(build_run(3, state=RunState.DISCARDED)), ["fires"]),
        (build_week(build_run(3, origin=Origin.MANUAL)), ["fires"]),
        ([*build_week(), build_run(3, delay=6)], ["fires"]),
        (build_week(build_run(3, delay=305)), []),
        (build_week(build_run(3, delay=306)), ["start"]),
        (build_week(build_run(3, delay=5 * HOUR)), ["start"]),
        (build_week(build_run(3, state=RunState.FAILED)), ["outcome"]),
        (
            build_week(build_run(3, failures=(Failure(WEEK_START + 3 * DAY + 60, WEEK_START + 3 * DAY + 90),))),
            ["outcome"],
        ),
        (build_week(build_run(6, state=RunState.RUNNING, ended=None)), ["outcome"]),
        (build_week(seconds=900), []),
        (build_week(seconds=901), ["runtime"]),
        (build_week(seconds=399), ["runtime"]),
        (build_week(build_run(3, seconds=6000)), []),
        (
            [
                *build_week(),
                build_run(3, delay=HOUR, origin=Origin.BACKFILL),
                build_run(4, delay=HOUR, origin=Origin.MANUAL),
            ],
            [],
        ),
    ],
)
def test_each_difference_is_found_only_beyond_its_tolerance(runs, expected_kinds):
    assert compare_sources(build_source(build_week()), build_source(runs))["differences"] == expected_kinds


def test_runtime_comparison_ignores_small_differences_and_wait_intervals():
    assert (
        compare_sources(build_source(build_week(seconds=2)), build_source(build_week(seconds=20)))["verdict"] == "ready"
    )
    waiting = [replace(run, wait_intervals=((run.started, run.started + 3000),)) for run in build_week(seconds=3600)]
    assert compare_sources(build_source(build_week()), build_source(waiting))["runtime"]["ratio"] == 1


def test_dry_runs_are_compared_on_timing_alone():
    pair = compare_sources(
        build_source(build_week(build_run(2, state=RunState.FAILED))),
        build_source(build_week(seconds=0, is_dry_run=True)),
    )
    assert (pair["verdict"], pair["fires"]["dry"], pair["runtime"]["ratio"]) == ("ready", 7, None)
    assert compare_sources(build_source(build_week()), build_source(build_week(delay=900, is_dry_run=True)))[
        "differences"
    ] == ["start"]


@pytest.mark.parametrize(("first_day", "expected_result"), [(4, "ready"), (5, "unproven"), (7, "unproven")])
def test_a_new_workflow_ignores_earlier_fire_times_but_requires_three_successes(first_day, expected_result):
    recent = replace(
        WORKFLOW,
        schedule_periods=(
            SchedulePeriod(min(COMPARISON_TIME, WEEK_START + first_day * DAY - HOUR), ScheduleState.ON, DAILY),
        ),
    )
    assert (
        compare_sources(build_source(build_week()), build_source(build_week(days=range(first_day, 7)), recent))[
            "verdict"
        ]
        == expected_result
    )


def test_a_pair_that_fails_on_both_sources_is_unproven():
    failing = build_source(build_week(state=RunState.FAILED))
    assert compare_sources(failing, failing)["verdict"] == "unproven"


def test_a_missing_run_is_reported_only_after_the_start_tolerance():
    old, fire_time = build_source(build_week()), WEEK_START + 6 * DAY
    assert (
        compare_sources(old, build_source(build_week(days=range(6)), read_until=fire_time + 299))["verdict"] == "ready"
    )
    assert compare_sources(old, build_source(build_week(days=range(6)), read_until=fire_time + 300))["differences"] == [
        "fires"
    ]


def test_events_after_the_comparison_time_are_ignored():
    timestamp = WEEK_START + 5 * DAY + 100
    assert (
        compare_sources(
            build_source(build_week(), timestamp=timestamp),
            build_source(build_week(build_run(5, state=RunState.FAILED)), timestamp=timestamp),
            timestamp,
        )["verdict"]
        == "ready"
    )


def test_a_schedule_difference_is_one_finding_until_it_is_corrected():
    wrong_period = SchedulePeriod(WEEK_START - 30 * DAY, ScheduleState.ON, build_quartz_schedule("0 0 8 * * ?"))
    assert compare_sources(
        build_source(build_week()),
        build_source(build_week(delay=8 * HOUR), replace(WORKFLOW, schedule_periods=(wrong_period,))),
    )["differences"] == ["schedule"]
    corrected = replace(
        WORKFLOW, schedule_periods=(wrong_period, SchedulePeriod(WEEK_START + 2.5 * DAY, ScheduleState.ON, DAILY))
    )
    runs = build_week(days=range(3), delay=8 * HOUR) + build_week(days=range(3, 7))
    assert compare_sources(build_source(build_week()), build_source(runs, corrected))["verdict"] == "ready"


def test_a_paused_old_workflow_has_switched_and_a_paused_new_one_differs():
    paused = build_source(build_week(days=range(4)), replace(WORKFLOW, state=WorkflowState.PAUSED, schedule_periods=()))
    assert compare_sources(paused, build_source(build_week()))["verdict"] == "switched"
    assert compare_sources(build_source(build_week()), paused)["differences"] == ["schedule"]


def test_unscheduled_workflows_are_aligned_by_their_nearest_runs():
    child = replace(WORKFLOW, schedule_periods=())
    old, new = (build_source(build_week(delay=delay, origin=Origin.TRIGGERED), child) for delay in (600, 800))
    assert (compare_sources(old, new)["verdict"], compare_sources(old, new)["start_offset_seconds"]["median"]) == (
        "ready",
        200,
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (build_crontab_schedule("30 2 * * 1"), build_quartz_schedule("0 30 2 ? * MON"), ""),
        (build_crontab_schedule("* * * * *"), build_quartz_schedule("20 * * * * ?"), ""),
        (build_crontab_schedule("0 8 * * *", "Asia/Shanghai"), DAILY, ""),
        (
            Schedule(Dialect.PERIOD, "1d", start=WEEK_START),
            build_quartz_schedule("0 0 0 * * ?", start=WEEK_START, end=WEEK_START + 999 * DAY),
            "",
        ),
        (Schedule(Dialect.RATE, "60s"), Schedule(Dialect.RATE, "1m"), ""),
        (Schedule(Dialect.UNKNOWN, "workdays"), DAILY, ""),
        (Schedule(Dialect.RATE, "60s"), Schedule(Dialect.RATE, "2m"), "their periods differ"),
        (build_crontab_schedule("30 2 * * 1"), build_quartz_schedule("0 30 2 ? * 1"), "new fires 1d earlier"),
        (build_quartz_schedule("0 0 0 * * ?", "Asia/Shanghai"), DAILY, "new fires 8h later"),
        (
            build_quartz_schedule("0 0 12 * * ?", "Europe/London"),
            build_quartz_schedule("0 0 12 * * ?"),
            "only old fires at 2026-03-29T11:00:00+00:00",
        ),
        (
            build_quartz_schedule("0 0 0 L * ?"),
            build_quartz_schedule("0 0 0 31 * ?"),
            "only old fires at 2026-02-28T00:00:00+00:00",
        ),
        (
            DAILY,
            build_quartz_schedule("0 0 0 * * ?", end=WEEK_START + 9.5 * DAY),
            "only old fires at 2026-01-15T00:00:00+00:00",
        ),
        (None, DAILY, "only new has a schedule that is switched on"),
    ],
)
def test_schedules_are_compared_by_their_fire_times(old, new, expected):
    assert describe_schedule_difference(old, new, COMPARISON_TIME) == expected


timestamp_lists = st.lists(st.integers(0, 200), max_size=12).map(sorted)


@given(timestamp_lists, timestamp_lists)
def test_alignment_uses_every_timestamp_once_and_pairs_only_within_max_distance(old, new):
    pairs = list(align_timestamps(old, new, 10))
    assert [i for i, _ in pairs if i is not None] == list(range(len(old)))
    assert [j for _, j in pairs if j is not None] == list(range(len(new)))
    assert all(abs(old[i] - new[j]) < 10 for i, j in pairs if None not in (i, j))
