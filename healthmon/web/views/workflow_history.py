"""The runs and fire times counted in one workflow's indicators, re-evaluated from the store."""

from dataclasses import dataclass

from healthmon.indicators import runtime
from healthmon.indicators.counts import compute_counts
from healthmon.indicators.fire_time_log import FireTimeLog
from healthmon.indicators.misfires import ClassifiedFireTime, FireOutcome, ObservationWindow
from healthmon.indicators.run_history import SAMPLE_SIZE, RunHistory
from healthmon.indicators.workflow_indicators import compute_wait_threshold
from healthmon.model.evaluation_settings import EvaluationSettings
from healthmon.model.findings import BlockedFinding
from healthmon.model.indicators import IndicatorCounts, WorkflowIndicators
from healthmon.model.runs import Run
from healthmon.model.sources import SourceState
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.store.source_state import SourceStore
from healthmon.utils.units import DAY, HOUR

MAX_RUN_COUNT = 5000


@dataclass(frozen=True)
class IndicatorHistory:
    since: float
    until: float
    runs: list[tuple[Run, IndicatorCounts]]  # newest first, each with its contribution to the counts
    fire_outcomes: list[ClassifiedFireTime]  # newest first
    runtime_sample: list[tuple[float, float]]  # the end time and runtime of each run in the baseline sample


def load_indicator_history(store: SourceStore, state: SourceState, snapshot: WorkflowSnapshot) -> IndicatorHistory:
    now, settings = state.read_until, state.settings or EvaluationSettings()
    period_seconds = _select_period_seconds(snapshot.indicators or WorkflowIndicators(), settings)
    # A fixed-rate schedule computes each fire time from the previous run, so load 25% more than the period.
    since = now - 1.25 * period_seconds
    history = _load_run_history(store, snapshot, since, now - settings.detail_seconds - HOUR)
    has_wait_intervals = any(run.wait_intervals for run in history.runs.values())
    if len(history.runtimes) < SAMPLE_SIZE or (has_wait_intervals and len(history.waits) < SAMPLE_SIZE):
        since = min(since, now - settings.history)
        history = _load_run_history(store, snapshot, since, now - settings.detail_seconds - HOUR)

    wait_threshold = compute_wait_threshold(history, settings, now)
    blocked_run_keys = [
        finding.run for finding in (snapshot.status or WorkflowStatus()).findings if isinstance(finding, BlockedFinding)
    ]
    runs = [*history.finished.get_values_between(now - period_seconds, now), *history.open.values()]
    runs.sort(key=lambda run: run.sequence_time, reverse=True)
    fire_outcomes = _classify_fire_times(state, settings, snapshot, history, since)
    runtimes = runtime.select_sample(history.runtimes, now, settings.history)
    end_times = history.runtimes.times[len(history.runtimes) - len(runtimes) :]
    return IndicatorHistory(
        now - period_seconds,
        now,
        [(run, compute_counts([run], (), wait_threshold, blocked_run_keys, now)) for run in runs],
        [fire for fire in reversed(fire_outcomes) if now - period_seconds < fire[0] <= now],
        list(zip(end_times, runtimes, strict=True)),
    )


def _select_period_seconds(indicators: WorkflowIndicators, settings: EvaluationSettings) -> float:
    """Return the longest of the window, a day and an hour that has at most `MAX_RUN_COUNT` runs and fire times.

    The result never exceeds the window. An hour is the fallback even if it has more runs.
    """
    for period_seconds, counts in (settings.window, indicators.window), (DAY, indicators.day):
        if period_seconds <= settings.window and max(counts.run_count, counts.fire_time_count) <= MAX_RUN_COUNT:
            return period_seconds
    return min(HOUR, settings.window)


def _load_run_history(store: SourceStore, snapshot: WorkflowSnapshot, since: float, detail_since: float) -> RunHistory:
    history = RunHistory()
    history.add_runs(store.load_runs_since(snapshot.workflow.key, since), detail_since)
    return history


def _classify_fire_times(
    state: SourceState, settings: EvaluationSettings, snapshot: WorkflowSnapshot, history: RunHistory, since: float
) -> list[ClassifiedFireTime]:
    """Return the workflow's fire times with their outcomes, given a `history` that is complete from `since`."""
    first_poll_time = state.first_poll_time or state.read_until
    known_since = max(
        (snapshot.status or WorkflowStatus()).known_since or first_poll_time, state.loaded_since or 0.0, since
    )
    log = FireTimeLog()
    log.update_outcomes(
        snapshot.workflow.schedule_periods,
        history,
        state.read_until - settings.detail_seconds,
        ObservationWindow(known_since, state.read_until, state.catalog_at, settings.grace),
    )
    return list(zip(log.series.times, map(FireOutcome, log.series.values), strict=True))
