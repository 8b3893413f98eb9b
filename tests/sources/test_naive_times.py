"""Tests of the conversion of timestamps that have no time zone."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthmon.errors import SourceError
from healthmon.sources.naive_times import (
    ObservedUtcOffset,
    WallClock,
    infer_utc_offset,
    reject_future_starts,
    resolve_timezone,
)

JULY = datetime(2026, 7, 1, tzinfo=UTC).timestamp()
CLOCKS = [WallClock(zone) for zone in ("America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu", "Europe/Dublin")]


@given(st.sampled_from(CLOCKS), st.integers(1_700_000_000, 1_800_000_000))
def test_a_timestamp_round_trips_through_its_stored_form(clock, timestamp):
    stored = datetime.fromtimestamp(timestamp, ZoneInfo(clock.zone)).replace(tzinfo=None)
    assert clock.format_timestamp(timestamp) == str(stored)
    assert clock.parse_timestamp(stored, timestamp) == clock.parse_timestamp(stored.isoformat(), timestamp) == timestamp


def test_an_ambiguous_time_is_the_first_occurrence_unless_that_precedes_not_before():
    clock, first = CLOCKS[0], datetime(2026, 11, 1, 5, 30, tzinfo=UTC).timestamp()
    assert clock.parse_timestamp("2026-11-01 01:30:00") == first
    assert clock.parse_timestamp("2026-11-01 01:30:00", not_before=first + 600) == first + 3600


def test_an_explicit_offset_is_kept_and_invalid_text_is_rejected():
    assert CLOCKS[0].parse_timestamp("2026-07-01T08:00:00+08:00") == JULY
    assert CLOCKS[0].parse_timestamp(None) is CLOCKS[0].try_parse_timestamp("0000-00-00 00:00:00") is None
    with pytest.raises(ValueError, match="isoformat"):
        CLOCKS[0].parse_timestamp("soon")


@pytest.mark.parametrize(
    ("stored", "seconds"),
    [("2026-07-01 05:45:01", 20700), ("2026-07-01 05:40:00", None), ("2026-06-30 08:00:00", None)],
)
def test_only_a_valid_utc_offset_is_inferred(stored, seconds):
    assert infer_utc_offset(stored, JULY) == (seconds and ObservedUtcOffset(seconds, JULY))


def test_a_matching_named_zone_is_preferred_to_a_fixed_offset():
    offset = ObservedUtcOffset(-4 * 3600, JULY)
    assert resolve_timezone(None, offset, candidates=["Asia/Shanghai", "America/New_York"]) == "America/New_York"
    assert resolve_timezone(None, offset, candidates=["Asia/Shanghai"]) == "-04:00"
    assert resolve_timezone("America/Toronto", offset) == resolve_timezone("America/Toronto", None) == "America/Toronto"


def test_an_undetectable_or_conflicting_zone_raises_a_source_error():
    with pytest.raises(SourceError, match="set `timezone`"):
        resolve_timezone(None, None)
    with pytest.raises(SourceError, match=r"`schedule_timezone` is UTC, .*UTC\+08:00, a difference of 8 hours"):
        resolve_timezone("UTC", ObservedUtcOffset(8 * 3600, JULY), key="schedule_timezone")


def test_a_run_that_starts_over_a_quarter_of_an_hour_from_now_shows_that_the_zone_is_too_far_west():
    now = 1_800_000_000
    reject_future_starts("Asia/Karachi", [None, now + 14 * 60, now + 27 * 3600], now)
    reject_future_starts("Asia/Karachi", [now + 29 * 60] * 2, now, tolerated_count=2)
    with pytest.raises(SourceError, match=r"`timezone` is Asia/Karachi.* 0\.5 hours or more east"):
        reject_future_starts("Asia/Karachi", [now + 29 * 60], now)
