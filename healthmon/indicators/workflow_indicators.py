"""Computation of one workflow's four indicators over each window."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

from healthmon.indicators import runtime
from healthmon.indicators.counts import HourCounts, HourlyCountCache, compute_counts, list_failed_task_names
from healthmon.indicators.fire_time_log import FireTimeLog
from healthmon.indicators.run_history import RunHistory
from healthmon.indicators.runs import compute_wait_seconds, is_waiting
from healthmon.model.evaluation_settings import EvaluationSettings
from healthmon.model.indicators import IndicatorCounts, WorkflowIndicators
from healthmon.model.runs import Run
from healthmon.utils.units import DAY, HOUR, WEEK


def compute_workflow_indicators(
    history: RunHistory,
    count_cache: HourlyCountCache,
    fire_time_log: FireTimeLog,
    blocked_run_keys: Collection[str],
    settings: EvaluationSettings,
    now: float,
) -> WorkflowIndicators:
    """Return a workflow's indicators at `now`. `blocked_run_keys` identifies its open runs known to be blocked."""
    wait_threshold = compute_wait_threshold(history, settings, now)
    open_runs = list(history.open.values())
    count_cache.evict_stale_hours(history, wait_threshold, now - settings.detail_seconds)

    def count_window(duration: float, until: float = now) -> IndicatorCounts:
        hours, runs = count_cache.split_interval(history, until - duration, until)
        outcomes = fire_time_log.series.get_values_between(until - duration, until)
        uncached_counts = compute_counts(
            [*runs, *open_runs] if until == now else runs, outcomes, wait_threshold, blocked_run_keys, now
        )
        return (
            IndicatorCounts.sum_counts([uncached_counts, *(hour.counts for hour in hours)])
            if hours
            else uncached_counts
        )

    # Duration 0 covers a run that ended just after `now` because of clock skew, and enters the windows later.
    durations = (0.0, HOUR, DAY, settings.window, WEEK, settings.window + WEEK)
    change_times = [
        timestamp + duration
        for series in (history.finished, fire_time_log.series)
        for duration in durations
        if (timestamp := series.find_time_after(now - duration)) is not None
    ]
    runtimes = runtime.select_sample(history.runtimes, now, settings.history)
    for series in history.runtimes, history.waits:
        if count := len(runtime.select_sample(series, now, settings.history)):
            change_times.append(series.times[-count] + settings.history)
    for run in open_runs:
        if is_waiting(run) and (remaining_seconds := wait_threshold - compute_wait_seconds(run, now)) >= 0:
            change_times.append(now + min(remaining_seconds, DAY))

    window = count_window(settings.window)
    baseline = runtime.compute_runtime_baseline(runtimes)
    return WorkflowIndicators(
        window=window,
        day=count_window(DAY),
        hour=count_window(HOUR),
        last_week=count_window(settings.window, now - WEEK),
        last_runtime=runtimes[-1] if runtimes else None,
        baseline=baseline.median if baseline else None,
        fluctuation=runtime.compute_fluctuation(runtimes),
        drift=runtime.compute_drift(runtimes),
        task_failures=_count_task_failures(*count_cache.split_interval(history, now - settings.window, now))
        if window.tasks_failed
        else None,
        schedule_error=fire_time_log.error,
        expires=min(change_times, default=None),
    )


def compute_wait_threshold(history: RunHistory, settings: EvaluationSettings, now: float) -> float:
    wait_baseline = runtime.compute_wait_baseline(history, now, settings.history)
    return float("inf") if wait_baseline is None else wait_baseline + settings.blocked_after


def _count_task_failures(hours: Sequence[HourCounts], runs: Sequence[Run]) -> dict[str, int]:
    counts = Counter(chain(*(hour.failed_tasks for hour in hours), list_failed_task_names(runs)))
    return dict(sorted(counts.items()))
