"""Time unit constants in seconds, and the parsing and formatting of durations, timestamps and percentages."""

import re
from datetime import UTC, datetime

MINUTE = 60.0
HOUR = 3600.0
DAY = 86400.0
WEEK = 7 * DAY

_SECONDS_BY_UNIT = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_MAX_DURATION_DAYS = 3660  # with a longer duration, a timestamp could be outside the range of datetime
_COMPONENT_PATTERN = r"(\d+(?:\.\d+)?)\s*(ms|[wdhms])\s*"


def parse_duration(text: str) -> float:
    """Parse a duration such as `90s`, `1h30m` or `7d` into seconds. A bare number is in seconds."""
    text = text.strip()
    normalized = f"{text}s" if re.fullmatch(r"\d+(\.\d+)?", text) else text
    if not re.fullmatch(f"(?:{_COMPONENT_PATTERN})+", normalized):
        raise ValueError(f"{text!r} is not a duration; expected a value like 90s, 15m, 24h or 7d")
    seconds = sum(float(count) * _SECONDS_BY_UNIT[unit] for count, unit in re.findall(_COMPONENT_PATTERN, normalized))
    if seconds > _MAX_DURATION_DAYS * _SECONDS_BY_UNIT["d"]:
        raise ValueError(f"the duration {text!r} is too long; expected at most {_MAX_DURATION_DAYS}d")
    return seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` with its two largest units, as in `2h 5m`."""
    remainder = round(abs(seconds))
    parts: list[str] = []
    for unit in "dhms":
        count, remainder = divmod(remainder, int(_SECONDS_BY_UNIT[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0s"


def format_iso_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


def format_percent(ratio: float | None) -> str:
    """Format `ratio` as a percentage, or `-` for None. A positive ratio is never formatted as 0.0%."""
    if ratio is None:
        return "-"
    return "<0.1%" if 0 < ratio < 0.0005 else f"{100 * ratio:.1f}%"
