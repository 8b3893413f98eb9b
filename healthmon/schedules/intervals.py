"""Schedules that repeat at a fixed interval, such as `90s` or `1M`."""

import re
import threading
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Self

from dateutil.relativedelta import relativedelta

from healthmon.schedules.base import ExplicitFireTimes, FireTimeSet, check_fire_time_count
from healthmon.utils.units import DAY, HOUR, MINUTE

_SECONDS_BY_UNIT = {"h": HOUR, "m": MINUTE, "s": 1.0}
_WALL_CLOCK_DELTAS: dict[str, timedelta | relativedelta] = {
    "y": relativedelta(years=1),
    "M": relativedelta(months=1),
    "w": timedelta(weeks=1),
    "d": timedelta(days=1),
}


@dataclass(frozen=True)
class RepeatInterval:
    count: int
    unit: str

    @classmethod
    def parse_expression(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,10})([yMwdhms])", text.strip())
        if not match or not int(match[1]):
            raise ValueError(
                f"invalid period {text[:40]!r}; expected a positive count and one of the units y M w d h m s"
            )
        return cls(int(match[1]), match[2])

    def add_to_timestamp(self, timestamp: float, zone: tzinfo) -> float:
        if self.unit in _SECONDS_BY_UNIT:
            return timestamp + self.count * _SECONDS_BY_UNIT[self.unit]
        return (datetime.fromtimestamp(timestamp, zone) + _WALL_CLOCK_DELTAS[self.unit] * self.count).timestamp()


@lru_cache(maxsize=8192)
def build_interval_fire_times(period: RepeatInterval, zone: tzinfo, start: float) -> FireTimeSet:
    if period.unit in _SECONDS_BY_UNIT:
        return _FixedIntervalFireTimes(start, period.count * _SECONDS_BY_UNIT[period.unit])
    if period.unit in "wd" and zone.utcoffset(None) is not None:  # a fixed-offset zone
        return _FixedIntervalFireTimes(start, period.count * DAY * (7 if period.unit == "w" else 1))
    return _WallClockFireTimes(period, zone, start)


class _FixedIntervalFireTimes:
    def __init__(self, start: float, interval_seconds: float) -> None:
        self._start = start
        self._interval_seconds = interval_seconds

    def find_next_time(self, timestamp: float) -> float:
        return self._start + (self._find_index(timestamp) + 1) * self._interval_seconds

    def find_latest_time(self, timestamp: float) -> float:
        return self._start + self._find_index(timestamp) * self._interval_seconds

    def list_times(self, after: float, until: float) -> list[float]:
        indexes = range(self._find_index(after) + 1, self._find_index(until) + 1)
        check_fire_time_count(len(indexes))
        return [self._start + index * self._interval_seconds for index in indexes]

    def _find_index(self, timestamp: float) -> int:
        """Return the index of the last fire time at or before `timestamp`.

        Floor division alone can be off by one when the start time has a fractional part.
        """
        nearest = round((timestamp - self._start) / self._interval_seconds)
        return nearest - (self._start + nearest * self._interval_seconds > timestamp)


class _WallClockFireTimes(ExplicitFireTimes):
    """Fire times that each add the period to the previous one in wall-clock time, as Azkaban and Airflow do.

    A monthly fire time that February moves from the 31st to the 28th therefore stays on the 28th. A shift by a DST
    transition persists too.
    """

    def __init__(self, period: RepeatInterval, zone: tzinfo, start: float) -> None:
        super().__init__([start, period.add_to_timestamp(start, zone)])
        self._period = period
        self._zone = zone
        self._lock = threading.Lock()

    def find_next_time(self, timestamp: float) -> float | None:
        self._extend_fire_times(timestamp)
        return super().find_next_time(timestamp)

    def find_latest_time(self, timestamp: float) -> float | None:
        self._extend_fire_times(timestamp)
        return super().find_latest_time(timestamp)

    def list_times(self, after: float, until: float) -> list[float]:
        self._extend_fire_times(until)
        return super().list_times(after, until)

    def _extend_fire_times(self, timestamp: float) -> None:
        while self._timestamps[-1] <= timestamp:
            with self._lock:
                self._timestamps.append(self._period.add_to_timestamp(self._timestamps[-1], self._zone))
