"""Conversion of timestamps that a scheduler stores without a time zone, and validation of that zone.

The zone is either configured or detected from the data; there is no default.
"""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple, overload

from healthmon.errors import SourceError
from healthmon.utils.timezones import parse_zone
from healthmon.utils.units import HOUR

StoredTimestamp = datetime | str  # SQLite returns ISO 8601 text

_EPOCH = datetime(1970, 1, 1)
_QUARTER_HOUR_SECONDS = 900  # UTC offsets and their transition times are multiples of 15 minutes


class WallClock:
    """Convert between stored timestamps in `zone` and epoch seconds. Invalid timestamp text raises ValueError."""

    def __init__(self, zone: str) -> None:
        self.zone = zone
        self._tzinfo = parse_zone(zone)
        self._offsets: dict[float, tuple[float, float]] = {}

    @overload
    def parse_timestamp(self, value: StoredTimestamp, not_before: float | None = None) -> float: ...
    @overload
    def parse_timestamp(self, value: StoredTimestamp | None, not_before: float | None = None) -> float | None: ...
    def parse_timestamp(self, value: StoredTimestamp | None, not_before: float | None = None) -> float | None:
        """Return `value` in epoch seconds, or 0 for MySQL's zero date, which means that it is unset.

        A time that is ambiguous under DST resolves to its first occurrence, unless that precedes `not_before`.
        """
        if value is None:
            return None
        if isinstance(value, str):
            if value.startswith("0000-"):
                return 0.0
            value = datetime.fromisoformat(value)
        if value.tzinfo:
            return value.timestamp()
        wall_seconds = (value - _EPOCH).total_seconds()
        first_offset, second_offset = self._offsets.get(wall_seconds // _QUARTER_HOUR_SECONDS) or self._cache_offsets(
            value, wall_seconds
        )
        if second_offset < first_offset and not_before is not None and wall_seconds - first_offset < not_before - 1:
            return wall_seconds - second_offset
        return wall_seconds - first_offset

    def try_parse_timestamp(self, value: StoredTimestamp | None) -> float | None:
        """Return `value` in epoch seconds, or None if it is invalid. Use it for timestamps that only bound a search."""
        try:
            return self.parse_timestamp(value) or None
        except ValueError:
            return None

    def format_timestamp(self, epoch: float) -> str:
        """Format `epoch` as local time that every database can compare with a column (SQLite: `datetime(column)`)."""
        return datetime.fromtimestamp(epoch, self._tzinfo).strftime("%Y-%m-%d %H:%M:%S")

    def get_utc_offset(self, epoch: float) -> float:
        """Return the zone's offset at `epoch`, in seconds east of UTC."""
        return _get_offset_seconds(datetime.fromtimestamp(epoch, self._tzinfo).utcoffset())

    def _cache_offsets(self, value: datetime, wall_seconds: float) -> tuple[float, float]:
        first_offset, second_offset = (
            _get_offset_seconds(self._tzinfo.utcoffset(value.replace(fold=fold))) for fold in (0, 1)
        )
        self._offsets[wall_seconds // _QUARTER_HOUR_SECONDS] = first_offset, second_offset
        return first_offset, second_offset


UTC_CLOCK = WallClock("UTC")


class ObservedUtcOffset(NamedTuple):
    """An observation that stored times were `seconds` ahead of UTC at `timestamp`."""

    seconds: float
    timestamp: float

    def is_offset_of(self, zone: str) -> bool:
        return WallClock(zone).get_utc_offset(self.timestamp) == self.seconds


def infer_utc_offset(stored: StoredTimestamp, timestamp: float, tolerance: float = 1.0) -> ObservedUtcOffset | None:
    """Return the UTC offset at which `stored` is within `tolerance` seconds of `timestamp`; None if none is valid."""
    difference = UTC_CLOCK.parse_timestamp(stored) - timestamp
    seconds = round_utc_offset(difference)
    return (
        ObservedUtcOffset(seconds, timestamp)
        if abs(difference - seconds) <= tolerance and -12 <= seconds / HOUR <= 14
        else None
    )


def round_utc_offset(seconds: float) -> float:
    return round(seconds / _QUARTER_HOUR_SECONDS) * _QUARTER_HOUR_SECONDS


def format_utc_offset(seconds: float) -> str:
    hours, minutes = divmod(round(abs(seconds) / 60), 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


def resolve_timezone(
    configured_zone: str | None,
    observed_offset: ObservedUtcOffset | None,
    *,
    candidates: Iterable[str] = (),
    key: str = "timezone",
) -> str:
    """Return the zone of stored times: `configured_zone` (config key `key`), or else the zone of `observed_offset`.

    The first matching zone in `candidates` is preferred to a fixed offset, which has no DST rules.
    """
    if observed_offset is None:
        if configured_zone is None:
            raise SourceError(
                f"the scheduler stores times without a zone, and the zone cannot be detected from its database; "
                f"set `{key}` to the zone of its servers, as in Asia/Shanghai"
            )
        return configured_zone
    detected_zone = next(
        filter(observed_offset.is_offset_of, candidates),
        format_utc_offset(observed_offset.seconds) if observed_offset.seconds else "UTC",
    )
    if configured_zone is None:
        return detected_zone
    if not observed_offset.is_offset_of(configured_zone):
        difference_hours = (
            abs(observed_offset.seconds - WallClock(configured_zone).get_utc_offset(observed_offset.timestamp)) / HOUR
        )
        raise SourceError(
            f"`{key}` is {configured_zone}, but the database's times are at "
            f"UTC{format_utc_offset(observed_offset.seconds)}, "
            f"a difference of {difference_hours:g} hour{'' if difference_hours == 1 else 's'}; "
            f"set `{key}` to the zone of the scheduler's servers, such as {detected_zone}"
        )
    return configured_zone


def reject_future_starts(zone: str, start_times: Iterable[float | None], now: float, tolerated_count: int = 0) -> None:
    """Raise SourceError if more than `tolerated_count` of `start_times` are in the future: `zone` is too far west.

    This check applies even if the zone cannot be detected.
    """
    lead_times = [start - now for start in start_times if start and _QUARTER_HOUR_SECONDS < start - now < 26 * HOUR]
    if len(lead_times) > tolerated_count:
        hours_ahead = max(lead_times) / HOUR
        raise SourceError(
            f"`timezone` is {zone}, in which the newest run starts {hours_ahead:.1f} hours from now, "
            f"so the stored times are {math.ceil(2 * hours_ahead - 0.1) / 2:g} hours or more east of it; "
            "set `timezone` to the zone of the scheduler's servers"
        )


def _get_offset_seconds(offset: timedelta | None) -> float:
    return offset.total_seconds() if offset else 0.0
