"""Field types of the config file, with their parsers."""

import re
from datetime import time
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from healthmon.db.urls import parse_database_url
from healthmon.utils.timezones import parse_zone
from healthmon.utils.units import parse_duration

T = TypeVar("T")


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True
    )


def _coerce_duration(value: Any) -> Any:
    return parse_duration(value) if isinstance(value, str) else value


def _coerce_time_of_day(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        hour, minute, *second = map(int, value.split(":"))
        return time(hour, minute, second[0] if second else 0)
    except (ValueError, OverflowError):
        raise ValueError(f"{value!r} is not a time of day; expected a value like 09:00 or 18:30") from None


def _validate_zone_name(name: str) -> str:
    parse_zone(name)
    return name


def _validate_database_url(text: str) -> str:
    parse_database_url(text)
    return text


def parse_listen_address(text: str) -> str:
    """Normalize `text` to `HOST:PORT`. A bare port binds to loopback, and `:PORT` to every interface."""
    address = re.fullmatch(r"(?:(\[[0-9a-fA-F:]+\]|[\w.-]*):)?(\d{1,5})", text)
    if not address or int(address[2]) > 65535:
        raise ValueError(f"{text!r} is not a listen address; expected a value like 127.0.0.1:9750")
    return f"{'127.0.0.1' if address[1] is None else address[1] or '0.0.0.0'}:{address[2]}"


def _coerce_to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Duration = Annotated[float, BeforeValidator(_coerce_duration), Field(ge=0, le=3660 * 86400)]
TimeOfDay = Annotated[time, BeforeValidator(_coerce_time_of_day)]
ZoneName = Annotated[str, AfterValidator(_validate_zone_name)]
DatabaseUrl = Annotated[str, AfterValidator(_validate_database_url), Field(repr=False)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
OneOrMany = Annotated[tuple[T, ...], BeforeValidator(_coerce_to_list)]
