"""The parser for time zone names and UTC offsets, as schedulers and users write them."""

import re
from datetime import timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

_OFFSET_PATTERN = re.compile(r"(?:GMT|UTC)?([+-])(\d{1,2})(?::?([0-5]\d))?")


@cache
def parse_zone(name: str) -> tzinfo:
    """Parse an IANA name, or an offset such as `+08:00` or Java's `GMT+8`, which is east of Greenwich."""
    try:
        if offset := _OFFSET_PATTERN.fullmatch(name):
            sign, hours, minutes = offset.groups()
            return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + (minutes or "0"))))
        return ZoneInfo(name)
    except (
        KeyError,
        ValueError,
        OSError,
        TypeError,
        RecursionError,
    ):  # zoneinfo tries a name as a path and as a package
        raise ValueError(f"{name!r} is not a time zone; expected a name like Asia/Shanghai, or +08:00") from None
