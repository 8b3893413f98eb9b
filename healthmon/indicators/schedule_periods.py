"""Lookup and merging of schedule periods.

A period that healthmon observed takes precedence over what the scheduler's database shows later.
"""

import math
from collections.abc import Sequence

from healthmon.model.workflows import SchedulePeriod, ScheduleState
from healthmon.utils.units import MINUTE

_MAX_PERIODS = 200
_MAX_OBSERVATION_GAP_SECONDS = 5 * MINUTE


def find_period_at(periods: Sequence[SchedulePeriod], timestamp: float) -> SchedulePeriod | None:
    for period in reversed(periods):
        if period.since <= timestamp:
            return period
    return None


def has_pause_between(periods: Sequence[SchedulePeriod], start: float, end: float) -> bool:
    return any(period.state is ScheduleState.PAUSED and start < period.since < end for period in periods)


def merge_periods(
    stored_periods: Sequence[SchedulePeriod],
    reported_periods: Sequence[SchedulePeriod],
    last_read_time: float,
    now: float,
) -> tuple[SchedulePeriod, ...]:
    """Return `stored_periods` up to `last_read_time`, followed by `reported_periods` for the time since.

    A change without a timestamp occurred between `last_read_time` and `now`, so that interval is OFF.
    """
    merged = [period for period in stored_periods if period.since <= last_read_time]
    stored_schedule = merged[-1].active_schedule if merged else None
    reported_period = find_period_at(reported_periods, last_read_time)
    later_periods = [period for period in reported_periods if period.since > last_read_time]
    if stored_schedule != (reported_period and reported_period.active_schedule):
        # Some schedulers update their only timestamp on any edit, even if the schedule is unchanged.
        is_same_schedule = (
            stored_schedule
            and later_periods
            and later_periods[0].active_schedule == stored_schedule
            and now - last_read_time <= _MAX_OBSERVATION_GAP_SECONDS
        )
        if stored_schedule and not is_same_schedule:
            merged.append(SchedulePeriod(last_read_time, ScheduleState.OFF))
        if reported_period and reported_period.active_schedule and not later_periods:
            later_periods = [SchedulePeriod(now, ScheduleState.ON, reported_period.schedule)]
    for period in later_periods:
        if period.state is ScheduleState.UNVERIFIED:
            period = SchedulePeriod(max(now, period.since), ScheduleState.ON, period.schedule)
        if not merged or (merged[-1].state, merged[-1].schedule) != (period.state, period.schedule):
            merged.append(period)
    return tuple(sorted(merged, key=lambda period: period.since)[-_MAX_PERIODS:])


def verify_periods_from(periods: Sequence[SchedulePeriod], first_read_time: float) -> tuple[SchedulePeriod, ...]:
    """Return `periods` with UNVERIFIED replaced by ON from `first_read_time` onward."""
    period = find_period_at(periods, first_read_time)
    verified_periods = [period for period in periods if period.since <= first_read_time]
    if period and period.state is ScheduleState.UNVERIFIED:
        verified_periods.append(SchedulePeriod(first_read_time, ScheduleState.ON, period.schedule))
    for period in periods:
        if period.since > first_read_time:
            verified_periods.append(
                SchedulePeriod(period.since, ScheduleState.ON, period.schedule)
                if period.state is ScheduleState.UNVERIFIED
                else period
            )
    return tuple(verified_periods)


def restrict_to_verified_periods(periods: Sequence[SchedulePeriod], timestamp: float) -> tuple[SchedulePeriod, ...]:
    """Return `periods` with the state OFF before `timestamp` and in every UNVERIFIED period."""
    current = find_period_at(periods, timestamp) if timestamp < math.inf else None
    retained_periods = [
        *([SchedulePeriod(timestamp, current.state, current.schedule)] if current else ()),
        *(period for period in periods if period.since > timestamp),
    ]
    return tuple(
        SchedulePeriod(period.since, ScheduleState.OFF) if period.state is ScheduleState.UNVERIFIED else period
        for period in retained_periods
    )


def verify_periods(
    periods: Sequence[SchedulePeriod], unverified_intervals: Sequence[tuple[float, float]]
) -> tuple[SchedulePeriod, ...]:
    """Return `periods` with UNVERIFIED replaced by ON, except in `unverified_intervals`."""
    verified_periods: list[SchedulePeriod] = []
    for period, next_period in zip(periods, [*periods[1:], None], strict=True):
        if period.state is not ScheduleState.UNVERIFIED:
            verified_periods.append(period)
            continue
        verified_periods.append(SchedulePeriod(period.since, ScheduleState.ON, period.schedule))
        for start, end in unverified_intervals:
            if period.since <= start and (next_period is None or start < next_period.since):
                verified_periods.append(SchedulePeriod(start, ScheduleState.UNVERIFIED, period.schedule))
                if next_period is None or end < next_period.since:
                    verified_periods.append(SchedulePeriod(end, ScheduleState.ON, period.schedule))
    return tuple(verified_periods)
