"""Tests that a run is blocked if it waited `blocked_after` longer than the median wait of its sample."""

import pytest

from healthmon.utils.units import MINUTE
from tests.support.alert_harness import DAILY, AlertHarness, parse_test_time

NO_WAIT_TASK = None
omits_runs_without_wait_task = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="the median omits the sampled runs that have no wait task"
)


@pytest.mark.parametrize(
    ("sample_waits", "wait_minutes", "expected_blocked_count"),
    [
        pytest.param([30] * 7, 34, 0, id="below-threshold"),
        pytest.param([30] * 7, 36, 1, id="above-threshold"),
        pytest.param([0] * 7, 6, 1, id="only-zero-waits"),
        pytest.param([30] * 3 + [0] * 4, 20, 1, id="mostly-zero-waits"),
        pytest.param([NO_WAIT_TASK] * 7, 20, 1, id="first-wait", marks=omits_runs_without_wait_task),
        pytest.param(
            [30] * 3 + [NO_WAIT_TASK] * 4, 20, 1, id="mostly-no-wait-task", marks=omits_runs_without_wait_task
        ),
    ],
)
def test_a_wait_is_compared_with_the_median_of_the_sample(sample_waits, wait_minutes, expected_blocked_count):
    harness = AlertHarness(parse_test_time("2:00"), window="12h")
    harness.add_workflow("job", DAILY)
    for day, minutes in enumerate([*sample_waits, wait_minutes], -len(sample_waits)):
        fire_time = parse_test_time("0:00", day)
        wait = None if minutes is NO_WAIT_TASK else (["upstream"], fire_time + 1 + minutes * MINUTE, "succeeded")
        harness.add_run("job", fire_time, waits=wait)
    assert (
        harness.run_until(parse_test_time("2:00")).get_indicators("job")["blocking"]["runs"] == expected_blocked_count
    )
