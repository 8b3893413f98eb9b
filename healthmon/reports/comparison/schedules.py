"""Comparison of two schedules by their next fire times.

The same expression has different meanings in different dialects, so the text is not compared.
"""

from functools import lru_cache
from itertools import pairwise

from msgspec.structs import replace

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.reports.comparison.alignment import align_timestamps
from healthmon.schedules import add_period, build_timetable
from healthmon.utils.units import DAY, MINUTE, format_duration, format_iso_time

FIRE_TIME_TOLERANCE_SECONDS = MINUTE  # fire times that are closer than this are considered equal

_HORIZON_DAYS = (0, 1, 8, 32, 366)  # a year includes every month end and both DST transitions
_MAX_FIRE_TIMES = 20_000


def has_computable_fire_times(schedule: Schedule | None) -> bool:
    """Return whether `schedule` is set and a timetable can be built from it."""
    try:
        return schedule is not None and bool(build_timetable(schedule))
    except ScheduleError:
        return False


def describe_schedule_difference(old: Schedule | None, new: Schedule | None, timestamp: float) -> str:
    """Return a short description of the difference, or "" if there is none or the schedules cannot be evaluated."""
    if old is None or new is None:
        return "" if old is new else f"only {'old' if old else 'new'} has a schedule that is switched on"
    try:
        if old.dialect is new.dialect is Dialect.RATE:
            return "" if add_period(old, timestamp) == add_period(new, timestamp) else "their periods differ"
        return _describe_fire_time_difference(
            _remove_irrelevant_bounds(old, timestamp), _remove_irrelevant_bounds(new, timestamp), timestamp
        )
    except ScheduleError:
        return ""


def _remove_irrelevant_bounds(schedule: Schedule, timestamp: float) -> Schedule:
    """Return `schedule` without bounds that do not affect the horizon, so equal expressions share a cache entry."""
    has_started = schedule.dialect is not Dialect.PERIOD and (schedule.start or 0) <= timestamp
    ends_after_horizon = schedule.end is None or schedule.end > timestamp + _HORIZON_DAYS[-1] * DAY
    return replace(
        schedule, start=None if has_started else schedule.start, end=None if ends_after_horizon else schedule.end
    )


@lru_cache(maxsize=8192)
def _describe_fire_time_difference(old: Schedule, new: Schedule, timestamp: float) -> str:
    if old == new:
        return ""
    old_times: list[float] = []
    new_times: list[float] = []
    until = timestamp
    for start_day, end_day in pairwise(_HORIZON_DAYS):
        if start_day and max(len(old_times), len(new_times)) * end_day / start_day > _MAX_FIRE_TIMES:
            break
        old_times += build_timetable(old).list_times(until, timestamp + end_day * DAY)
        new_times += build_timetable(new).list_times(until, timestamp + end_day * DAY)
        until = timestamp + end_day * DAY
    if old_times == new_times:
        return ""
    for i, j in align_timestamps(old_times, new_times, FIRE_TIME_TOLERANCE_SECONDS):
        unmatched = (
            ("old", old_times[i]) if j is None and i is not None else ("new", new_times[j or 0]) if i is None else None
        )
        # Near either end of the range, the matching fire time may be just outside it.
        if unmatched and timestamp + FIRE_TIME_TOLERANCE_SECONDS <= unmatched[1] <= until - FIRE_TIME_TOLERANCE_SECONDS:
            return (
                _describe_constant_shift(old_times, new_times)
                or f"only {unmatched[0]} fires at {format_iso_time(unmatched[1])}"
            )
    return ""


def _describe_constant_shift(old_times: list[float], new_times: list[float]) -> str:
    """Describe a constant offset between all fire times, as a wrong time zone or weekday causes, or return ""."""
    if abs(len(old_times) - len(new_times)) > 1 or min(len(old_times), len(new_times)) < 3:
        return ""
    shifts: list[float] = []
    for old_slice, new_slice in (old_times, new_times), (old_times[1:], new_times), (old_times, new_times[1:]):
        offsets = {new - old for old, new in zip(old_slice, new_slice, strict=False)}
        shifts += offsets if len(offsets) == 1 else ()
    if not (shift := min(shifts, key=abs, default=0)):
        return ""
    return f"new fires {format_duration(shift)} {'later' if shift > 0 else 'earlier'}"
