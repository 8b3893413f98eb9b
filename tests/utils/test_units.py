"""Tests of the parsing and formatting of durations and timestamps."""

import pytest

from healthmon.utils.units import format_duration, format_iso_time, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 30), ("1h30m", 5400), (" 1.5 d ", 129600), ("2w", 1209600), ("500ms", 0.5)]
)
def test_durations_are_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-5s", "1M", "1h30", "nan", "1e3", "9" * 400, "99999999d"], ids=lambda text: text[:9]
)
def test_an_invalid_or_excessive_duration_is_rejected(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "0s"), (59.7, "1m"), (7505, "2h 5m"), (86700, "1d"), (90000, "1d 1h")]
)
def test_a_duration_is_formatted_with_its_two_largest_units(seconds, text):
    assert format_duration(seconds) == text


def test_a_timestamp_is_formatted_in_utc():
    assert format_iso_time(86400.9) == "1970-01-02T00:00:00+00:00"
