"""Computation of fire times, in the schedule dialect of each scheduler."""

import math
from datetime import tzinfo
from functools import lru_cache

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import cron, quartz
from healthmon.schedules.base import MAX_TIMESTAMP, ExplicitFireTimes, FireTimeSet, Timetable
from healthmon.schedules.cron_timetable import CronTimetable
from healthmon.schedules.intervals import RepeatInterval, build_interval_fire_times
from healthmon.utils.timezones import parse_zone

__all__ = ["Timetable", "add_period", "build_timetable"]

MAX_CRON_LENGTH = 2000

_PARSERS = {
    Dialect.QUARTZ: quartz.parse_quartz,
    Dialect.CRONTAB: cron.parse_crontab,
    Dialect.AIRFLOW: cron.parse_airflow,
}


@lru_cache(maxsize=65536)
def build_timetable(schedule: Schedule) -> Timetable:
    """Return the timetable of `schedule`, from its start to its end. Raises ScheduleError if it cannot be evaluated."""
    start = 0.0 if schedule.start is None else min(max(schedule.start, 0.0), MAX_TIMESTAMP)
    end = MAX_TIMESTAMP if schedule.end is None else min(schedule.end, MAX_TIMESTAMP)
    try:
        zone = parse_zone(schedule.zone)
        if schedule.dialect == Dialect.QUARTZ:
            start = quartz.compute_effective_start(start, zone)
        if schedule.dialect != Dialect.PERIOD:
            return Timetable(_build_shared_fire_times(schedule.dialect, schedule.expression, zone), start, end)
        if schedule.start is None:
            raise ValueError("`start` is None, but a period schedule requires a start time")
        return Timetable(
            build_interval_fire_times(RepeatInterval.parse_expression(schedule.expression), zone, schedule.start),
            start,
            end,
        )
    except (ValueError, OverflowError) as error:
        raise _build_schedule_error(schedule, error) from None


def add_period(schedule: Schedule, timestamp: float) -> float:
    """Return the time one period after `timestamp`, for a RATE or PERIOD `schedule`."""
    try:
        return RepeatInterval.parse_expression(schedule.expression).add_to_timestamp(
            timestamp, parse_zone(schedule.zone)
        )
    except (ValueError, OverflowError) as error:
        raise _build_schedule_error(schedule, error) from None


@lru_cache(maxsize=8192)
def _build_shared_fire_times(dialect: Dialect, expression: str, zone: tzinfo) -> FireTimeSet:
    """Return the unbounded fire times of `expression` in `zone`.

    The cache key omits the start and end, because many workflows have the same expression with different bounds.
    """
    if dialect == Dialect.EVENTS:
        timestamps = [float(token) for token in expression.split()]
        if not all(map(math.isfinite, timestamps)):
            raise ValueError("an event timestamp is infinite or NaN; expected finite numbers")
        return ExplicitFireTimes(timestamps)
    if dialect == Dialect.RATE:
        raise ValueError("a fixed-rate schedule has no fixed fire times, because each depends on the previous run")
    if dialect == Dialect.UNKNOWN:
        raise ValueError("unsupported schedule type; expected a cron expression, a period or a list of times")
    if len(expression) > MAX_CRON_LENGTH:
        raise ValueError(f"the expression has {len(expression)} characters; the maximum is {MAX_CRON_LENGTH}")
    lines = expression.strip().split("\n") if dialect in (Dialect.AIRFLOW, Dialect.CRONTAB) else [expression]
    return CronTimetable([_PARSERS[dialect](line) for line in lines], zone)


def _build_schedule_error(schedule: Schedule, error: Exception) -> ScheduleError:
    reason = " ".join(str(error).split())[:200]
    return ScheduleError(f"cannot evaluate the schedule {schedule.expression[:80]!r}: {reason}")
