"""The parser for org.quartz.CronExpression syntax, which DolphinScheduler, Azkaban and XXL-JOB use.

No Python library agrees with Quartz on `L`, `W`, wrapping ranges and DST transitions.
"""

import re
from calendar import monthrange
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, tzinfo

from healthmon.schedules.base import SUPPORTED_YEARS
from healthmon.schedules.cron_timetable import CronDateSet, CronPattern, find_occurrences

_SUNDAY, _SATURDAY = 1, 7

_DayRule = Callable[[list[int]], Iterable[int]]
"""A function that selects days of a month, given the weekday of each day."""


@dataclass(frozen=True)
class _QuartzField:
    label: str
    minimum: int
    maximum: int
    names: tuple[str, ...] = ()
    is_cyclic: bool = True

    def parse_values(self, text: str) -> list[int]:
        return sorted({value for item in text.split(",") for value in self._parse_item(item)})

    def parse_value(self, text: str) -> int:
        if text in self.names:
            return self.minimum + self.names.index(text)
        if not text.isdecimal() or not self.minimum <= int(text) <= self.maximum:
            raise ValueError(f"the {self.label} must be from {self.minimum} to {self.maximum}, got {text}")
        return int(text)

    def _parse_item(self, text: str) -> list[int]:
        match = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)?(?:/(\d+))?", text, re.ASCII)
        if not text or not match:
            raise ValueError(
                f"invalid {self.label} {text!r}; expected a value, range or step from {self.minimum} to {self.maximum}"
            )
        first, last, step = match.groups()
        if first in self.names:
            step = None  # Quartz ignores a step after a name
        if step and int(step) > self.maximum:
            raise ValueError(f"the step of the {self.label} must be at most {self.maximum}, got {step}")
        low = self.parse_value(first) if first else self.minimum
        is_open_ended = not first or (step and int(step))
        high = self.parse_value(last) if last else self.maximum if is_open_ended else low
        if high < low and not self.is_cyclic:
            raise ValueError(f"the {self.label} range {text} must be ascending")
        size = self.maximum - self.minimum + 1
        steps = range(0, (high - low) % size + 1, int(step or 1) or 1)
        return [self.minimum + (low - self.minimum + distance) % size for distance in steps]


_SECOND = _QuartzField("second", 0, 59)
_MINUTE = _QuartzField("minute", 0, 59)
_HOUR = _QuartzField("hour", 0, 23)
_DAY = _QuartzField("day", 1, 31)
_MONTH = _QuartzField(
    "month", 1, 12, ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
)
_WEEKDAY = _QuartzField("weekday", 1, 7, ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"))
_YEAR = _QuartzField("year", SUPPORTED_YEARS[0], SUPPORTED_YEARS[-1], is_cyclic=False)
_DAYS_BEFORE_LAST = _QuartzField("number after L-", 0, 30)
_NTH = _QuartzField("number after #", 1, 5)


def parse_quartz(expression: str) -> CronPattern:
    fields = expression.upper().split()
    if len(fields) < 6:
        raise ValueError(f"expected 6 Quartz fields (second, minute, hour, day, month, weekday), got {len(fields)}")
    second, minute, hour, day, month, weekday, year = [*fields, "*"][:7]
    if (day == "?") == (weekday == "?"):
        raise ValueError(f"exactly one of the day and weekday fields must be ?, got {day!r} and {weekday!r}")
    select_days = _parse_weekday_rule(weekday) if day == "?" else _parse_day_rule(day)
    months = _MONTH.parse_values(month)

    def iterate_dates(year: int) -> Iterator[date]:
        for month in months:
            first_weekday, day_count = monthrange(year, month)
            weekdays = [(first_weekday + day) % 7 + 1 for day in range(1, day_count + 1)]
            yield from (date(year, month, day) for day in select_days(weekdays) if 1 <= day <= day_count)

    times = _SECOND.parse_values(second), _MINUTE.parse_values(minute), _HOUR.parse_values(hour)
    return CronPattern(
        *times,
        CronDateSet(iterate_dates),
        _resolve_last_occurrence,
        SUPPORTED_YEARS if year == "*" else frozenset(_YEAR.parse_values(year)),
    )


def compute_effective_start(start: float, zone: tzinfo) -> float:
    """Return `start`, moved to the second occurrence if it is in a repeated hour, as Quartz compares local times."""
    return datetime.fromtimestamp(start, zone).replace(fold=1).timestamp()


def _resolve_last_occurrence(local_times: list[datetime]) -> list[float]:
    return [timestamp for local_time in local_times for timestamp in find_occurrences(local_time)[-1:]]


def _parse_day_rule(text: str) -> _DayRule:
    if last := re.fullmatch(r"L(?:-(\d+))?(W?)", text):
        days_before_last = _DAYS_BEFORE_LAST.parse_value(last[1] or "0")
        if last[2]:
            return lambda weekdays: _find_nearest_workday(len(weekdays) - days_before_last, weekdays)
        return lambda weekdays: [len(weekdays) - days_before_last]
    if text == "31W":
        raise ValueError(
            "the day 31W is unsupported, because Quartz versions evaluate it differently in shorter months"
        )
    if text.endswith("W"):
        day = _DAY.parse_value(text[:-1])
        return lambda weekdays: _find_nearest_workday(day, weekdays)
    days = _DAY.parse_values(text)
    return lambda _: days


def _find_nearest_workday(day: int, weekdays: list[int]) -> list[int]:
    if not 1 <= day <= len(weekdays):
        return []
    workdays = [number for number, weekday in enumerate(weekdays, 1) if weekday not in (_SATURDAY, _SUNDAY)]
    return [min(workdays, key=lambda workday: abs(workday - day))]


def _parse_weekday_rule(text: str) -> _DayRule:
    if text == "L":
        selected_weekdays, occurrence_slice = [_SATURDAY], slice(None)
    elif text.endswith("L"):
        selected_weekdays, occurrence_slice = [_WEEKDAY.parse_value(text[:-1])], slice(-1, None)
    elif "#" in text:
        weekday, _, nth = text.partition("#")
        selected_weekdays = [_WEEKDAY.parse_value(weekday)]
        occurrence_slice = slice(_NTH.parse_value(nth) - 1, _NTH.parse_value(nth))
    else:
        selected_weekdays, occurrence_slice = _WEEKDAY.parse_values(text), slice(None)
    return lambda weekdays: [day for day, weekday in enumerate(weekdays, 1) if weekday in selected_weekdays][
        occurrence_slice
    ]
