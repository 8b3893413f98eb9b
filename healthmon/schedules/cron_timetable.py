"""Conversion of the local times that a cron expression matches to timestamps, one day at a time."""

from bisect import bisect_left, bisect_right
from calendar import isleap
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from functools import lru_cache

from healthmon.schedules.base import SUPPORTED_YEARS, check_fire_time_count
from healthmon.utils.units import DAY

_EPOCH = datetime(1970, 1, 1)
_CACHED_DAYS = 512

ClockChangeRule = Callable[[list[datetime]], Iterable[float]]
"""A function that maps the matching local times of a day with a DST transition to a scheduler's fire times."""


def find_occurrences(local_time: datetime) -> list[float]:
    """Return the timestamps of `local_time`: none in a DST gap, two in a repeated hour, and otherwise one."""
    first, second = local_time.timestamp(), local_time.replace(fold=1).timestamp()
    return sorted({first, second}) if first <= second else []


def _get_epoch_day(day: date) -> int:
    return day.toordinal() - _EPOCH.toordinal()


class CronDateSet:
    """The dates that match the day, month and weekday fields, as days since the epoch."""

    def __init__(self, iterate_dates: Callable[[int], Iterable[date]]) -> None:
        self._iterate_dates = iterate_dates
        self._offsets_by_year_type: dict[tuple[int, bool], list[int]] = {}

    def get_day_offsets(self, year: int) -> tuple[int, list[int]]:
        """Return the epoch day of 1 January of `year`, and the offsets of the matching days from it.

        Offsets are cached by first weekday and leap year, of which there are only 14 combinations.
        """
        year_start = date(year, 1, 1)
        year_type = (year_start.weekday(), isleap(year))
        if year_type not in self._offsets_by_year_type:
            self._offsets_by_year_type[year_type] = sorted(
                {(day - year_start).days for day in self._iterate_dates(year)}
            )
        return _get_epoch_day(year_start), self._offsets_by_year_type[year_type]


@dataclass(frozen=True)
class CronPattern:
    """A parsed cron expression of any dialect."""

    seconds: Sequence[int]
    minutes: Sequence[int]
    hours: Sequence[int]
    dates: CronDateSet
    clock_change_rule: ClockChangeRule
    years: Container[int] = SUPPORTED_YEARS

    def iterate_days(self, first_day: int, direction: int) -> Iterator[int]:
        """Yield the matching local days from `first_day`, forwards if `direction` is 1 or backwards if it is -1."""
        first_year = (_EPOCH + timedelta(first_day)).year
        for year in range(first_year, SUPPORTED_YEARS.stop if direction > 0 else SUPPORTED_YEARS.start - 1, direction):
            if year in self.years:
                year_start, days = self.dates.get_day_offsets(year)
                if direction > 0:
                    remaining_days = days[bisect_left(days, first_day - year_start) :]
                else:
                    remaining_days = days[: bisect_right(days, first_day - year_start)][::-1]
                yield from (year_start + day for day in remaining_days)

    def list_minute_timestamps(self, day: int, zone: tzinfo) -> Iterable[float]:
        """Return the start timestamps of the matching minutes on the local `day` in `zone`."""
        midnight = (_EPOCH + timedelta(day)).replace(tzinfo=zone)
        if midnight.year not in self.years:
            return ()
        year_start, days = self.dates.get_day_offsets(midnight.year)
        if day - year_start not in days:
            return ()
        offsets = [3600 * hour + 60 * minute for hour in self.hours for minute in self.minutes]
        if (midnight - timedelta(1)).utcoffset() != (midnight + timedelta(2)).utcoffset():
            return self.clock_change_rule([midnight + timedelta(seconds=offset) for offset in offsets])
        start = midnight.timestamp()
        return [start + offset for offset in offsets]


class CronTimetable:
    """The fire times of cron patterns in one time zone, cached per UTC day as offsets in seconds from its start."""

    def __init__(self, patterns: list[CronPattern], zone: tzinfo) -> None:
        self._patterns = patterns
        self._zone = zone
        self._get_day_offsets = lru_cache(_CACHED_DAYS)(self._compute_day_offsets)
        self._get_nearest_time = lru_cache(_CACHED_DAYS)(self._find_nearest_time)
        # Intern equal offset tuples, so that a year of an every-second schedule uses no more memory than a week.
        self._intern_offsets: Callable[[tuple[float, ...]], tuple[float, ...]] = lru_cache(16)(lambda offsets: offsets)

    def find_next_time(self, timestamp: float) -> float | None:
        day = timestamp // DAY
        offsets = self._get_day_offsets(day)
        index = bisect_right(offsets, timestamp // 1 - day * DAY)
        return day * DAY + offsets[index] if index < len(offsets) else self._get_nearest_time(day + 1, 1)

    def find_latest_time(self, timestamp: float) -> float | None:
        day = timestamp // DAY
        offsets = self._get_day_offsets(day)
        index = bisect_right(offsets, timestamp // 1 - day * DAY)
        return day * DAY + offsets[index - 1] if index else self._get_nearest_time(day - 1, -1)

    def list_times(self, after: float, until: float) -> list[float]:
        fire_times: list[float] = []
        fire_time = self.find_next_time(after)
        while fire_time is not None and fire_time <= until:
            day = fire_time // DAY
            start, offsets = day * DAY, self._get_day_offsets(day)
            fire_times += [
                start + offset
                for offset in offsets[bisect_left(offsets, fire_time - start) : bisect_right(offsets, until - start)]
            ]
            check_fire_time_count(len(fire_times))
            fire_time = self._get_nearest_time(day + 1, 1) if until >= start + DAY else None
        return fire_times

    def _compute_day_offsets(self, day: float) -> tuple[float, ...]:
        offsets = {
            offset + second
            for pattern in self._patterns
            for local_day in _get_overlapping_local_days(int(day))
            for minute in pattern.list_minute_timestamps(local_day, self._zone)
            if 0 <= (offset := minute - day * DAY) < DAY
            for second in pattern.seconds
        }
        return self._intern_offsets(tuple(sorted(offsets)))

    def _find_nearest_time(self, day: float, direction: int) -> float | None:
        """Return the first fire time on or after the UTC `day`, or the last on or before it if `direction` is -1."""
        while True:
            if offsets := self._get_day_offsets(day):
                return day * DAY + offsets[0 if direction > 0 else -1]
            matches = [next(pattern.iterate_days(int(day), direction), None) for pattern in self._patterns]
            distances = [abs(match - day) for match in matches if match is not None]
            if not distances:
                return None
            day += direction * max(1, min(distances) - 1)  # a local day may begin on the UTC day before


def _get_overlapping_local_days(day: int) -> range:
    """Return the local days, in any time zone, that can overlap the UTC `day`."""
    return range(day - 1, day + 2)
