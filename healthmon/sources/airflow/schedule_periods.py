"""Conversion of a DAG's schedule versions and pauses to schedule periods."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from healthmon.model.workflows import SchedulePeriod, ScheduleState
from healthmon.sources.airflow.audit_log import DagPauseEvent
from healthmon.sources.airflow.definitions import DagVersion

_WRITE_TOLERANCE_SECONDS = 1.0


def build_version_periods(versions: Sequence[DagVersion]) -> list[SchedulePeriod]:
    """Return the schedule periods of `versions`.

    The previous content of an overwritten row is lost, so the period before the overwrite is OFF.
    """
    periods = []
    for version in versions:
        timetable = version.definition.timetable
        since = version.created_at
        if version.updated_at > since + _WRITE_TOLERANCE_SECONDS:
            periods.append(SchedulePeriod(since, ScheduleState.OFF))
            since = version.updated_at
        periods.append(
            SchedulePeriod(since, ScheduleState.ON, timetable.schedule)
            if timetable
            else SchedulePeriod(since, ScheduleState.OFF)
        )
    return periods


def build_state_periods(
    pauses: Sequence[DagPauseEvent], is_stopped: bool, resumed_at: float | None
) -> Iterator[SchedulePeriod]:
    """Yield the periods in which the DAG was on or paused.

    A period's state is known only if its start and end events are consistent. If the log has no end event for the last
    pause, `resumed_at` is the creation time of the first run after that pause.
    """
    is_initially_on = pauses[0].is_paused if pauses else not is_stopped
    yield SchedulePeriod(0.0, ScheduleState.ON if is_initially_on else ScheduleState.OFF)
    for pause, next_pause in zip_longest(pauses, pauses[1:]):
        is_paused_at_end = not next_pause.is_paused if next_pause else is_stopped
        if pause.is_paused == is_paused_at_end:
            yield SchedulePeriod(pause.timestamp, ScheduleState.PAUSED if pause.is_paused else ScheduleState.ON)
        elif next_pause or is_stopped:
            yield SchedulePeriod(pause.timestamp, ScheduleState.OFF)
        elif resumed_at is None:
            yield SchedulePeriod(pause.timestamp, ScheduleState.UNVERIFIED)
        else:
            yield from (
                SchedulePeriod(pause.timestamp, ScheduleState.OFF),
                SchedulePeriod(resumed_at, ScheduleState.ON),
            )


def merge_periods(
    version_periods: Sequence[SchedulePeriod],
    state_periods: Sequence[SchedulePeriod],
    pause_coverage_start: float | None,
) -> tuple[SchedulePeriod, ...]:
    """Combine `version_periods` and `state_periods` into one sequence of schedule periods.

    `pause_coverage_start` is the time from which the log records every pause, or None if it does not record all.
    """
    if not any(period.schedule for period in version_periods):
        return ()
    periods: list[SchedulePeriod] = []
    for since in sorted(
        {period.since for period in (*version_periods, *state_periods)} | {pause_coverage_start or 0.0}
    ):
        schedule = _get_period_at(version_periods, since).schedule
        state = _get_period_at(state_periods, since).state
        if schedule is None and state is not ScheduleState.PAUSED:
            state = ScheduleState.OFF
        elif state is ScheduleState.ON and (pause_coverage_start is None or since < pause_coverage_start):
            state = ScheduleState.UNVERIFIED
        previous = _get_period_at(periods, since)
        if (state, schedule) != (previous.state, previous.schedule):
            periods.append(SchedulePeriod(since, state, schedule))
    return tuple(periods)


def _get_period_at(periods: Sequence[SchedulePeriod], timestamp: float) -> SchedulePeriod:
    index = bisect_right(periods, timestamp, key=lambda period: period.since)
    return periods[index - 1] if index else SchedulePeriod(0.0, ScheduleState.OFF)
