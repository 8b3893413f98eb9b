"""Functions that find the next or previous occurrence of a time of day in a time zone."""

from collections.abc import Sequence
from datetime import datetime, time, timedelta, tzinfo


def find_next_occurrence(times: Sequence[time], zone: tzinfo, after: float) -> float:
    """Return the first timestamp after `after` at one of `times`. Each occurs once a day, even at a DST transition."""
    return min(timestamp for timestamp in _list_adjacent_occurrences(times, zone, after) if timestamp > after)


def find_last_occurrence(times: Sequence[time], zone: tzinfo, until: float) -> float:
    return max(timestamp for timestamp in _list_adjacent_occurrences(times, zone, until) if timestamp <= until)


def _list_adjacent_occurrences(times: Sequence[time], zone: tzinfo, timestamp: float) -> list[float]:
    local_date = datetime.fromtimestamp(timestamp, zone).date()
    return [
        datetime.combine(local_date + timedelta(days), time_of_day, zone).timestamp()
        for days in (-1, 0, 1)
        for time_of_day in times
    ]
