"""Classification of fire times as on time, late, missed, unknown or pending."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import groupby

from healthmon.errors import ScheduleError
from healthmon.indicators.schedule_periods import find_period_at, verify_periods
from healthmon.model.base import Record
from healthmon.model.runs import Origin, Run, RunState
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState
from healthmon.schedules import add_period, build_timetable

EARLY_TOLERANCE_SECONDS = 1.0  # a scheduler may submit a run this long before its fire time
_EPSILON_SECONDS = 0.001
_MIN_UNKNOWN_STREAK = 3


class FireOutcome(IntEnum):
    ON_TIME = 0
    LATE = 1
    MISSED = 2
    UNKNOWN = 3
    PENDING = 4  # no run yet, and too early to classify


ClassifiedFireTime = tuple[float, FireOutcome]


class ObservationWindow(Record, frozen=True):
    """The time interval in which fire times can be classified."""

    known_since: float  # an earlier fire time counts only if it has a run
    read_until: float
    catalog_at: float  # a later fire time may be in a pause that has not been read yet
    grace: float


def is_scheduled_run(run: Run) -> bool:
    return run.origin is Origin.SCHEDULED and run.parent is None


def classify_fire_times(
    periods: Sequence[SchedulePeriod], runs: Iterable[Run], after: ClassifiedFireTime, observation: ObservationWindow
) -> list[ClassifiedFireTime]:
    """Return the fire times later than `after`, each with its outcome.

    `runs` must include every run that may match one of them. Raises ScheduleError.
    """
    runs_by_fire_time: dict[float, list[Run]] = {}
    substitute_runs: dict[float, list[Run]] = {}
    undated_runs: list[Run] = []
    for run in runs:
        if not is_scheduled_run(run):
            # In Airflow, a run created manually before the fire time replaces the scheduled run.
            if run.fire_time is not None and run.submitted <= run.fire_time + observation.grace:
                substitute_runs.setdefault(run.fire_time, []).append(run)
        elif run.fire_time is None:
            undated_runs.append(run)
        elif not ((period := find_period_at(periods, run.fire_time)) and period.state is ScheduleState.PAUSED):
            runs_by_fire_time.setdefault(run.fire_time, []).append(run)

    expected_states: dict[float, ScheduleState] = {}
    for period, end_time in _pair_with_end_times(periods):
        if not (schedule := period.active_schedule) or end_time <= after[0]:
            continue
        start_time = max(after[0], period.since - _EPSILON_SECONDS, observation.known_since - _EPSILON_SECONDS)
        period_runs = undated_runs
        if undated_runs:
            # A run in the last second of a period may be an early run for the first fire time of the next period.
            next_period_fire_time = find_next_fire_time(periods, None, end_time) or math.inf
            last_submit_time = min(end_time, next_period_fire_time - EARLY_TOLERANCE_SECONDS - _EPSILON_SECONDS)
            period_runs = [
                run
                for run in undated_runs
                if period.since - EARLY_TOLERANCE_SECONDS <= run.submitted <= last_submit_time
            ]
        if schedule.dialect is Dialect.RATE:
            stored_fire_times = [
                fire_time
                for fire_time in runs_by_fire_time
                if start_time - EARLY_TOLERANCE_SECONDS <= fire_time <= end_time
            ]
            is_anchored = start_time == after[0] and after[1] <= FireOutcome.LATE
            fire_times = _compute_rate_fire_times(
                schedule,
                start_time,
                min(end_time, observation.read_until),
                is_anchored,
                stored_fire_times,
                period_runs,
                runs_by_fire_time,
            )
        else:
            period_timetable = build_timetable(schedule)
            fire_times = period_timetable.list_times(start_time, min(end_time, observation.read_until))
            for run in period_runs:
                fire_time = period_timetable.find_latest_time(min(run.submitted + EARLY_TOLERANCE_SECONDS, end_time))
                if fire_time is not None and fire_time >= period.since:
                    runs_by_fire_time.setdefault(fire_time, []).append(run)
        for fire_time in fire_times:
            expected_states[fire_time] = period.state

    return [
        (
            fire_time,
            _classify_fire_time(
                fire_time,
                runs_by_fire_time.get(fire_time) or substitute_runs.get(fire_time),
                expected_states.get(fire_time),
                observation,
            ),
        )
        for fire_time in sorted(expected_states.keys() | runs_by_fire_time.keys())
        if fire_time > after[0]
    ]


def find_next_fire_time(periods: Sequence[SchedulePeriod], latest_fire_time: float | None, now: float) -> float | None:
    """Return the first fire time after `now`, given the preceding `latest_fire_time`. Raises ScheduleError."""
    for period, end_time in _pair_with_end_times(periods):
        if end_time <= now or not (schedule := period.active_schedule):
            continue
        if schedule.dialect is Dialect.RATE:
            fire_time: float | None = max(
                now, add_period(schedule, max(latest_fire_time or now, period.since)), schedule.start or 0
            )
        else:
            fire_time = build_timetable(schedule).find_next_time(max(now, period.since - _EPSILON_SECONDS))
        if fire_time is not None and fire_time <= min(end_time, schedule.end or math.inf):
            return fire_time
    return None


def resolve_unverified_periods(
    periods: Sequence[SchedulePeriod],
    runs: Iterable[Run],
    since: float,
    observation: ObservationWindow,
    start_times: Sequence[float],
) -> tuple[SchedulePeriod, ...]:
    """Return `periods` with UNVERIFIED periods set to ON, except where the schedule was probably off.

    It was probably off if at least `_MIN_UNKNOWN_STREAK` consecutive fire times have no run while the scheduler started
    other runs. `start_times` holds the start times of the scheduled runs of all workflows.
    """
    if all(period.state is not ScheduleState.UNVERIFIED for period in periods):
        return tuple(periods)
    try:
        classified_times = classify_fire_times(periods, runs, (since, FireOutcome.UNKNOWN), observation)
    except ScheduleError:
        return tuple(periods)
    unverified_intervals = []
    for outcome, group in groupby(classified_times, key=lambda classified: classified[1]):
        streak = [fire_time for fire_time, _ in group]
        if outcome is FireOutcome.UNKNOWN and len(streak) >= _MIN_UNKNOWN_STREAK:
            has_other_starts = bisect_right(start_times, streak[-1]) > bisect_right(
                start_times, streak[0] + observation.grace
            )
            if has_other_starts:
                unverified_intervals.append((streak[0], streak[-1] + _EPSILON_SECONDS))
    return verify_periods(periods, unverified_intervals)


def _pair_with_end_times(periods: Sequence[SchedulePeriod]) -> list[tuple[SchedulePeriod, float]]:
    """Return each period with its inclusive end time."""
    if len(periods) == 1:
        return [(periods[0], math.inf)]
    return list(zip(periods, [*(period.since - _EPSILON_SECONDS for period in periods[1:]), math.inf], strict=False))


def _classify_fire_time(
    fire_time: float, runs: list[Run] | None, schedule_state: ScheduleState | None, observation: ObservationWindow
) -> FireOutcome:
    is_overdue = fire_time + observation.grace <= observation.read_until
    if not runs:
        if not is_overdue or fire_time > observation.catalog_at:
            return FireOutcome.PENDING
        return FireOutcome.UNKNOWN if schedule_state is ScheduleState.UNVERIFIED else FireOutcome.MISSED
    start_times = [run.started for run in runs if run.started is not None and run.state is not RunState.DISCARDED]
    if start_times:
        return FireOutcome.ON_TIME if min(start_times) - fire_time <= observation.grace else FireOutcome.LATE
    return (
        FireOutcome.MISSED
        if is_overdue or all(run.state is RunState.DISCARDED for run in runs)
        else FireOutcome.PENDING
    )


def _compute_rate_fire_times(
    schedule: Schedule,
    start_time: float,
    end_time: float,
    is_anchored: bool,
    stored_fire_times: list[float],
    undated_runs: list[Run],
    runs_by_fire_time: dict[float, list[Run]],
) -> list[float]:
    """Return the fire times of a RATE schedule, each computed from the preceding run.

    Add `undated_runs`, which store no fire time, to `runs_by_fire_time`. `is_anchored` means that `start_time` is a
    fire time with a run, and that the computation starts from that run.
    """
    arrivals: list[tuple[float, Run | None]] = [(fire_time, None) for fire_time in stored_fire_times]
    arrivals += [(run.submitted, run) for run in undated_runs if run.submitted >= start_time - EARLY_TOLERANCE_SECONDS]
    arrivals.sort(key=lambda arrival: arrival[0])
    previous = arrivals.pop(0)[0] if is_anchored and arrivals else start_time
    fire_times: list[float] = []
    for timestamp, run in arrivals:
        if run is None:
            fire_times += _generate_fire_times(schedule, previous, timestamp - EARLY_TOLERANCE_SECONDS)
        else:
            # Apply the tolerance only if it cannot match the run to the following fire time.
            tolerance = (
                EARLY_TOLERANCE_SECONDS
                if add_period(schedule, timestamp) - timestamp > 2 * EARLY_TOLERANCE_SECONDS
                else 0.0
            )
            candidate_times = list(_generate_fire_times(schedule, previous, timestamp + tolerance))
            runs_by_fire_time.setdefault(candidate_times[-1] if candidate_times else timestamp, []).append(run)
            fire_times += candidate_times
        previous = timestamp
    return fire_times + list(_generate_fire_times(schedule, previous, end_time))


def _generate_fire_times(schedule: Schedule, previous: float, until: float) -> Iterator[float]:
    fire_time = max(add_period(schedule, previous), schedule.start or 0)
    while fire_time <= min(until, schedule.end or math.inf):
        yield fire_time
        fire_time = add_period(schedule, fire_time)
