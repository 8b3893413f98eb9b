"""The interface of all schedule types, the timetable that bounds a schedule, and the explicit event list."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Protocol

from healthmon.errors import ScheduleError

SUPPORTED_YEARS = range(1970, 2200)
MAX_TIMESTAMP = datetime(SUPPORTED_YEARS.stop, 1, 1, tzinfo=UTC).timestamp()
MAX_FIRE_TIMES = 2_000_000


class FireTimeSet(Protocol):
    """A fixed set of fire times. It must be thread-safe, and is queried only for timestamps in SUPPORTED_YEARS."""

    def find_next_time(self, timestamp: float) -> float | None: ...

    def find_latest_time(self, timestamp: float) -> float | None: ...

    def list_times(self, after: float, until: float) -> list[float]: ...


def check_fire_time_count(fire_time_count: int) -> None:
    if fire_time_count > MAX_FIRE_TIMES:
        raise ScheduleError(
            f"the schedule has at least {fire_time_count:,} fire times in the period; "
            f"expected at most {MAX_FIRE_TIMES:,}, so use a shorter period"
        )


class Timetable:
    """The fire times from `start` to `end`, inclusive. It clamps without min and max, which would double its cost."""

    __slots__ = ("_end", "_exclusive_start", "_fire_times")

    def __init__(self, fire_times: FireTimeSet, start: float, end: float) -> None:
        self._fire_times = fire_times
        self._exclusive_start = math.nextafter(start, -math.inf)
        self._end = end

    def find_next_time(self, timestamp: float) -> float | None:
        """Return the first fire time strictly after `timestamp`, or None."""
        if timestamp >= self._end:
            return None
        fire_time = self._fire_times.find_next_time(
            timestamp if timestamp > self._exclusive_start else self._exclusive_start
        )
        return fire_time if fire_time is not None and fire_time <= self._end else None

    def find_latest_time(self, timestamp: float) -> float | None:
        timestamp = timestamp if timestamp < self._end else self._end
        if timestamp <= self._exclusive_start:
            return None
        fire_time = self._fire_times.find_latest_time(timestamp)
        return fire_time if fire_time is not None and fire_time > self._exclusive_start else None

    def list_times(self, after: float, until: float) -> list[float]:
        """Return the sorted fire times in (after, until]. Raises ScheduleError for more than MAX_FIRE_TIMES."""
        after = after if after > self._exclusive_start else self._exclusive_start
        until = until if until < self._end else self._end
        return self._fire_times.list_times(after, until) if after < until else []


class ExplicitFireTimes:
    def __init__(self, timestamps: Iterable[float]) -> None:
        self._timestamps = sorted(set(timestamps))

    def find_next_time(self, timestamp: float) -> float | None:
        index = bisect_right(self._timestamps, timestamp)
        return self._timestamps[index] if index < len(self._timestamps) else None

    def find_latest_time(self, timestamp: float) -> float | None:
        index = bisect_right(self._timestamps, timestamp)
        return self._timestamps[index - 1] if index else None

    def list_times(self, after: float, until: float) -> list[float]:
        start_index, stop_index = bisect_right(self._timestamps, after), bisect_right(self._timestamps, until)
        check_fire_time_count(stop_index - start_index)
        return self._timestamps[start_index:stop_index]
