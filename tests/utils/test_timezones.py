"""Tests of time zone parsing."""

from datetime import datetime, timedelta

import pytest

from healthmon.utils.timezones import parse_zone


@pytest.mark.parametrize(
    ("name", "minutes"),
    [("Asia/Shanghai", 480), ("GMT+8", 480), ("+0530", 330), ("UTC-00:30", -30), ("Etc/GMT+8", -480)],
)
def test_iana_names_and_java_style_offsets_are_parsed(name, minutes):
    assert parse_zone(name).utcoffset(datetime(2025, 1, 1)) == timedelta(minutes=minutes)


@pytest.mark.parametrize(
    "name", ["", "Asia", "+24", "../UTC", "zone.tab", "a\0", "__init__/Mars", "a/" * 2000 + "b"], ids=len
)
def test_an_invalid_zone_name_is_rejected(name):
    with pytest.raises(ValueError, match="is not a time zone"):
        parse_zone(name)
