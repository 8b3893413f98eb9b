"""Options that several commands share, and their parsers."""

from __future__ import annotations

from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from healthmon.errors import UsageError
from healthmon.utils.units import parse_duration

if TYPE_CHECKING:
    from healthmon.config.settings import Settings

DEFAULT_CONFIG_PATH = Path("healthmon.yaml")

ConfigOption = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="The config file.  [default: healthmon.yaml]")
]
UrlArgument = Annotated[str | None, typer.Argument(help="A scheduler's database URL, in place of a config file.")]
TimezoneOption = Annotated[str | None, typer.Option(metavar="ZONE", help="With a URL: the zone of its stored times.")]
TimeOption = Annotated[str | None, typer.Option(metavar="TIME", help="As of this time (ISO 8601).  [default: now]")]
WindowOption = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Such as 24h or 7d.  [default: the config's]")
]


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


def read_settings(config: Path | None, url: str | None = None, timezone: str | None = None) -> Settings:
    from healthmon.config.loading import build_settings_for_url, load_settings

    if url is not None:
        if config is not None:
            raise UsageError("a database URL and --config are mutually exclusive; pass only one of them")
        return build_settings_for_url(url, timezone)
    if timezone is not None:
        raise UsageError("--timezone requires a database URL; in a config file, set `timezone` on the source")
    return load_settings(config or DEFAULT_CONFIG_PATH)


def override_window(settings: Settings, window: str | None) -> Settings:
    return (
        settings
        if window is None
        else settings.model_copy(update={"window": parse_duration_option("--window", window)})
    )


def parse_duration_option(option: str, text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if not seconds:
        raise UsageError(f"{option}: expected a duration longer than 0s, got {text!r}")
    return seconds


def parse_time_option(option: str, text: str, settings: Settings) -> float:
    """Parse the ISO 8601 `text` into an epoch time.

    A time without a UTC offset is in the digest's time zone. If that is unset and the sources specify exactly one time
    zone, that zone is used.
    """
    from healthmon.utils.timezones import parse_zone

    try:
        parsed_time = datetime.fromisoformat(text.strip())
        if not 1971 <= parsed_time.year <= 2200:
            raise ValueError
    except ValueError:
        raise UsageError(
            f"{option}: {text!r} is not a valid time; expected ISO 8601, such as 2027-01-03T09:00:00+08:00"
        ) from None
    zones = {source.timezone for source in settings.sources if source.timezone}
    zone = parse_zone(zones.pop()) if len(zones) == 1 and not settings.digest.timezone else settings.zone
    return (parsed_time if parsed_time.tzinfo else parsed_time.replace(tzinfo=zone)).timestamp()
