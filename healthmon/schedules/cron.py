"""Parsers for five-field cron expressions, in the dialects of Debian's cron and Airflow.

Libraries parse the fields: cronsim reproduces Debian's cron, and Airflow itself uses croniter. Each scheduler has its
own rule for DST transitions.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import takewhile
from typing import Any

from cronsim import CronSim, CronSimError

from healthmon.schedules.base import SUPPORTED_YEARS
from healthmon.schedules.cron_timetable import CronDateSet, CronPattern, find_occurrences

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_AIRFLOW_MACROS = _MACROS | {"@quarterly": "0 0 1 */3 *"}


def parse_crontab(expression: str) -> CronPattern:
    fields = _MACROS.get(expression.strip(), expression).split()
    if len(fields) != 5:
        raise ValueError(f"expected 5 cron fields or a fixed-time macro such as @daily, got {len(fields)} fields")
    minute, hour, day, month, weekday = fields
    times = _create_cronsim(f"{minute} {hour} * * *")
    rule = _resolve_all_occurrences if minute.startswith("*") or hour.startswith("*") else _resolve_first_or_after_gap
    return CronPattern([0], sorted(times.minutes), sorted(times.hours), _build_crontab_dates(day, month, weekday), rule)


def _create_cronsim(expression: str, after: datetime = datetime.min) -> CronSim:
    try:
        return CronSim(expression, after)
    except CronSimError as error:
        raise ValueError(str(error).lower()) from None


@lru_cache(maxsize=1024)
def _build_crontab_dates(day: str, month: str, weekday: str) -> CronDateSet:
    # Parse months separately: cronsim rejects 30 February, which cron accepts and users write to disable a job.
    months = _create_cronsim(f"0 0 * {month} *").months
    date_expression = f"0 0 {day} * {weekday}"
    _create_cronsim(date_expression)

    def iterate_dates(year: int) -> Iterator[date]:
        matches = takewhile(
            lambda match: match.year == year, _create_cronsim(date_expression, _get_previous_year_end(year))
        )
        return (match.date() for match in matches if match.month in months)

    return CronDateSet(iterate_dates)


def parse_airflow(expression: str) -> CronPattern:
    fields = _AIRFLOW_MACROS.get(expression.strip().lower(), expression).lower().split()
    if any(re.match(r"r\b", item) for field in fields for item in field.split(",")):
        raise ValueError("the field value R (random) is unsupported; expected deterministic cron fields")
    minutes, hours, _, _, _, *optional = _create_croniter(" ".join(fields)).expanded
    seconds, years = optional[0] if optional else [0], optional[1] if len(optional) > 1 else ["*"]
    return CronPattern(
        _expand_wildcard(seconds, range(60)),
        _expand_wildcard(minutes, range(60)),
        _expand_wildcard(hours, range(24)),
        _build_airflow_dates(" ".join(fields[2:5])),
        _resolve_all_occurrences if hours == ["*"] else _resolve_last_or_shifted,
        frozenset(_expand_wildcard(years, SUPPORTED_YEARS)),
    )


def _expand_wildcard(values: list[Any], full_range: range) -> list[int]:
    return list(full_range) if "*" in values else sorted(values)


def _create_croniter(expression: str, after: datetime | None = None) -> Any:
    from croniter import croniter  # slow to import, and only Airflow needs it

    return croniter(expression, after, ret_type=datetime, max_years_between_matches=1)


@lru_cache(maxsize=1024)
def _build_airflow_dates(day_month_weekday: str) -> CronDateSet:
    def iterate_dates(year: int) -> Iterator[date]:
        matches = _create_croniter(f"0 0 {day_month_weekday}", _get_previous_year_end(year))
        with suppress(ValueError):  # croniter raises it when there is no further match
            while (match := matches.get_next()).year == year:
                yield match.date()

    return CronDateSet(iterate_dates)


def _get_previous_year_end(year: int) -> datetime:
    return datetime(year - 1, 12, 31, 12)


def _resolve_all_occurrences(local_times: list[datetime]) -> list[float]:
    return [timestamp for local_time in local_times for timestamp in find_occurrences(local_time)]


def _resolve_first_or_after_gap(local_times: list[datetime]) -> Iterator[float]:
    for local_time in local_times:
        while not (timestamps := find_occurrences(local_time)):
            local_time += timedelta(minutes=1)
        yield timestamps[0]


def _resolve_last_or_shifted(local_times: list[datetime]) -> Iterator[float]:
    """Yield the last occurrence of each local time, shifting a time in a DST gap forward by the gap's length.

    Airflow continues from the shifted time, so it skips the local times up to that one.
    """
    last_local_time = None
    for local_time in local_times:
        if last_local_time is None or local_time > last_local_time:
            timestamp = max(local_time.timestamp(), local_time.replace(fold=1).timestamp())
            last_local_time = datetime.fromtimestamp(timestamp, local_time.tzinfo)
            yield timestamp
