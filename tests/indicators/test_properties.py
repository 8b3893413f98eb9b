"""Property tests that the indicators equal a direct count of the generated runs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthmon.utils.units import HOUR, MINUTE
from tests.support.alert_harness import HOURLY, MIDNIGHT, AlertHarness

run_strategy = st.tuples(st.sampled_from(["succeeded", "failed", "killed"]), st.sampled_from([0, 30, 90, 20 * MINUTE]))
# For each hour: no run, or its outcome and delay.
timeline_strategy = st.lists(st.none() | run_strategy, min_size=1, max_size=6)


def compute_timeline_indicators(timeline, *, is_incremental):
    end = MIDNIGHT + len(timeline) * HOUR - 10 * MINUTE
    harness = AlertHarness(start=MIDNIGHT - 10 * MINUTE if is_incremental else end, poll=5 * MINUTE)
    harness.add_workflow("job", HOURLY)
    harness.add_run("job", MIDNIGHT - HOUR)
    for hour, run in enumerate(timeline):
        if run:
            harness.add_run("job", MIDNIGHT + hour * HOUR, 10 + hour, state=run[0], start_delay=run[1])
    return harness.run_until(end).get_indicators("job")


@settings(max_examples=40)
@given(timeline_strategy)
def test_each_fire_time_and_each_run_counts_exactly_once(timeline):
    outcomes, delays = zip(("succeeded", 0), *filter(None, timeline), strict=True)
    late, missed, fire_time_count = sum(delay > MINUTE for delay in delays), timeline.count(None), len(timeline) + 1
    indicators = compute_timeline_indicators(timeline, is_incremental=True)
    assert indicators["fires"] == {
        "due": fire_time_count,
        "on_time": len(delays) - late,
        "late": late,
        "missed": missed,
        "unknown": 0,
    }
    assert indicators["misfire_rate"] == pytest.approx((late + missed) / fire_time_count, abs=1e-4)
    for outcome in "succeeded", "failed", "killed":
        assert indicators["runs"][outcome] == outcomes.count(outcome)


@settings(max_examples=40)
@given(timeline_strategy)
def test_initial_load_and_incremental_polling_give_equal_indicators(timeline):
    assert compute_timeline_indicators(timeline, is_incremental=False) == compute_timeline_indicators(
        timeline, is_incremental=True
    )
