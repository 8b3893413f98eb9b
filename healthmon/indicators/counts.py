"""Counts of runs, tasks and fire time outcomes, with cached hourly sums."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from healthmon.indicators.misfires import FireOutcome
from healthmon.indicators.run_history import RunHistory
from healthmon.indicators.runs import compute_wait_seconds, is_upstream_failure
from healthmon.model.indicators import IndicatorCounts
from healthmon.model.runs import Run, RunState, TaskState
from healthmon.utils.units import HOUR

_ZERO_COUNTS = IndicatorCounts()
_MAX_UNCACHED_RUNS = 500  # up to this run count, recounting is faster than caching sums


class HourCounts(NamedTuple):
    counts: IndicatorCounts
    failed_tasks: list[str]


class HourlyCountCache:
    """Hourly counts of one workflow's finished runs, so that a poll need not recount a week of per-second runs."""

    __slots__ = ("_hours", "_wait_threshold")

    def __init__(self) -> None:
        self._hours: dict[int, HourCounts] = {}
        self._wait_threshold = math.inf

    def evict_stale_hours(self, history: RunHistory, wait_threshold: float, since: float) -> None:
        earliest_change = history.pop_earliest_change()
        if wait_threshold != self._wait_threshold:
            self._hours, self._wait_threshold = {}, wait_threshold
        elif self._hours:
            self._hours = {
                hour_index: hour
                for hour_index, hour in self._hours.items()
                if since < (hour_index + 1) * HOUR < earliest_change
            }

    def split_interval(self, history: RunHistory, after: float, until: float) -> tuple[list[HourCounts], Sequence[Run]]:
        """Return the runs that finished in (`after`, `until`] as cached hourly counts and the remaining runs."""
        finished = history.finished
        low, high = finished.find_index_after(after), finished.find_index_after(until)
        if high - low <= _MAX_UNCACHED_RUNS or not (
            hour_indexes := range(math.ceil(after / HOUR), math.floor(until / HOUR))
        ):
            return [], finished.values[low:high]
        for hour_index in hour_indexes:
            if hour_index not in self._hours:
                runs = finished.get_values_between(hour_index * HOUR, (hour_index + 1) * HOUR)
                self._hours[hour_index] = HourCounts(
                    compute_counts(runs, (), self._wait_threshold, (), until), list_failed_task_names(runs)
                )
        boundary_runs = [
            *finished.get_values_between(after, hour_indexes.start * HOUR),
            *finished.get_values_between(hour_indexes.stop * HOUR, until),
        ]
        return [self._hours[hour_index] for hour_index in hour_indexes], boundary_runs


def is_blocked(run: Run, run_wait_seconds: float, wait_threshold: float, blocked_run_keys: Collection[str]) -> bool:
    return bool(run.tasks_blocked) or run_wait_seconds > wait_threshold or (run.key in blocked_run_keys and run.is_open)


def compute_counts(
    runs: Sequence[Run], outcomes: Sequence[int], wait_threshold: float, blocked_run_keys: Collection[str], now: float
) -> IndicatorCounts:
    if not runs and not outcomes:
        return _ZERO_COUNTS
    succeeded = failed = killed = open_count = recovered = inherited = blocked_runs = 0
    tasks_succeeded = tasks_failed = tasks_retried = tasks_blocked = 0
    wait_seconds = 0.0
    success = RunState.SUCCEEDED
    for run in runs:
        if run.state is success:
            succeeded += 1
            if run.failures:
                recovered += 1
        elif run.state is RunState.FAILED:
            failed += 1
            inherited += is_upstream_failure(run)
        elif run.is_open:
            open_count += 1
        else:
            killed += 1
        tasks_succeeded += run.tasks_succeeded
        tasks_failed += run.tasks_failed
        tasks_retried += run.tasks_retried
        if run.wait_intervals or run.tasks_blocked or blocked_run_keys:
            run_wait_seconds = compute_wait_seconds(run, now)
            wait_seconds += run_wait_seconds
            tasks_blocked += run.tasks_blocked
            blocked_runs += is_blocked(run, run_wait_seconds, wait_threshold, blocked_run_keys)
    return IndicatorCounts(
        *(succeeded, failed, killed, open_count, recovered, inherited),
        *(tasks_succeeded, tasks_failed, tasks_retried, tasks_blocked, blocked_runs, wait_seconds),
        outcomes.count(FireOutcome.ON_TIME),
        outcomes.count(FireOutcome.LATE),
        outcomes.count(FireOutcome.MISSED),
        outcomes.count(FireOutcome.UNKNOWN),
    )


def list_failed_task_names(runs: Sequence[Run]) -> list[str]:
    return [task.name for run in runs for task in run.tasks if task.state is TaskState.FAILED]
