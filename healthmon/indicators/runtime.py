"""Runtime and wait baselines, fluctuation, drift, and the threshold for a stuck run."""

import math
from collections.abc import Sequence
from datetime import date, timedelta
from functools import lru_cache
from statistics import median

from dateutil.relativedelta import relativedelta

from healthmon.indicators.run_history import SAMPLE_SIZE, RunHistory
from healthmon.indicators.time_series import TimeSeries
from healthmon.model.base import Record
from healthmon.utils.units import DAY, MINUTE, WEEK

MIN_SAMPLE_SIZE = 5
_SLOW_MAD_FACTOR = 5 * 1.4826  # five standard deviations, measured by the median absolute deviation
_SLOW_MARGIN_RATIO = 0.5
_MIN_SLOW_MARGIN_SECONDS = 2 * MINUTE
_STUCK_FACTOR = 3
_MIN_STUCK_MARGIN_SECONDS = 30 * MINUTE
_PEAK_FACTOR = 1.2
_PEAK_MAD_FACTOR = 2 * 1.4826
_SEASONAL_TOLERANCE_SECONDS = 75 * MINUTE  # wide enough for a DST transition
_DRIFT_RUNS = 7


class RuntimeBaseline(Record, frozen=True):
    median: float
    median_deviation: float

    def compute_slow_threshold(self, expected: float) -> float:
        scale = expected / self.median if self.median else 1.0
        return expected + max(
            _SLOW_MAD_FACTOR * self.median_deviation * scale, _SLOW_MARGIN_RATIO * expected, _MIN_SLOW_MARGIN_SECONDS
        )


def select_sample(series: TimeSeries[float], now: float, history_seconds: float) -> Sequence[float]:
    return series.values[max(series.find_index_after(now - history_seconds), len(series) - SAMPLE_SIZE) :]


def compute_runtime_baseline(runtimes: Sequence[float]) -> RuntimeBaseline | None:
    if len(runtimes) < MIN_SAMPLE_SIZE:
        return None
    baseline = median(runtimes)
    return RuntimeBaseline(baseline, median([abs(runtime - baseline) for runtime in runtimes]))


def compute_wait_baseline(history: RunHistory, now: float, history_seconds: float) -> float | None:
    waits = select_sample(history.waits, now, history_seconds)
    return median(waits) if waits else None


def compute_stuck_threshold(expected: float) -> float:
    return max(_STUCK_FACTOR * expected, expected + _MIN_STUCK_MARGIN_SECONDS)


def compute_fluctuation(runtimes: Sequence[float]) -> float | None:
    if len(runtimes) < MIN_SAMPLE_SIZE or not (mean := sum(runtimes) / len(runtimes)):
        return None
    # statistics.stdev uses exact fractions, which is fifty times slower.
    return math.dist(runtimes, [mean] * len(runtimes)) / math.sqrt(len(runtimes) - 1) / mean


def compute_drift(runtimes: Sequence[float]) -> float | None:
    if len(runtimes) < _DRIFT_RUNS + MIN_SAMPLE_SIZE or not (earlier_median := median(runtimes[:-_DRIFT_RUNS])):
        return None
    return median(runtimes[-_DRIFT_RUNS:]) / earlier_median


def compute_expected_runtime(history: RunHistory, baseline: RuntimeBaseline, fire_time: float) -> float:
    """Return the baseline, or the seasonal peak at the hour, weekday or day of the month of `fire_time`."""
    expected = baseline.median
    peak_threshold = max(_PEAK_FACTOR * baseline.median, baseline.median + _PEAK_MAD_FACTOR * baseline.median_deviation)
    for lags, min_run_count in _compute_seasonal_lags(int(fire_time // DAY)):
        seasonal_runtimes: list[float] = []
        for lag in lags:
            if (seasonal_runtime := _find_nearest_runtime(history.seasonal_runtimes, fire_time - lag)) is not None:
                seasonal_runtimes.append(seasonal_runtime)
                if len(seasonal_runtimes) == 2 and max(seasonal_runtimes) <= peak_threshold:
                    break
        # Use the lower median, so that one outlier among two runs does not count as a peak.
        if (
            len(seasonal_runtimes) >= min_run_count
            and (peak := sorted(seasonal_runtimes)[(len(seasonal_runtimes) - 1) // 2]) > peak_threshold
        ):
            expected = max(expected, peak)
    return expected


@lru_cache(maxsize=64)
def _compute_seasonal_lags(day: int) -> tuple[tuple[tuple[float, ...], int], ...]:
    """Return, for each seasonality, the lags in seconds to its last occurrences and the run count that a peak needs.

    Counting days from both ends of the month detects a month-end peak in any time zone.
    """
    today = date(1970, 1, 1) + timedelta(day)
    month_start = today.replace(day=1)
    months = [month_start - relativedelta(months=offset) for offset in range(-1, 4)]
    month_start_lags = tuple((month_start - month).days * DAY for month in months[2:])
    month_end_lags = tuple((months[0] - month).days * DAY for month in months[1:4])
    is_month_boundary = today.day == 1 or (months[0] - today).days <= 2
    min_monthly_runs = 1 if is_month_boundary else 2  # the first month of history has only one month end
    daily_lags = tuple(offset * DAY for offset in range(1, 6))
    return (
        (daily_lags, 3),
        ((WEEK, 2 * WEEK, 3 * WEEK), 2),
        (month_start_lags, min_monthly_runs),
        (month_end_lags, min_monthly_runs),
    )


def _find_nearest_runtime(series: TimeSeries[float], timestamp: float) -> float | None:
    times = series.times
    index = series.find_index_after(timestamp)
    if index == len(times) or (index and timestamp - times[index - 1] <= times[index] - timestamp):
        index -= 1
    return series.values[index] if index >= 0 and abs(times[index] - timestamp) <= _SEASONAL_TOLERANCE_SECONDS else None
