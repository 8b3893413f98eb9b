"""Settings classes of the `sources` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from healthmon.config.fields import ConfigSection, DatabaseUrl, Duration, Name, OneOrMany, ZoneName
from healthmon.db.url_options import TIMEZONE_OPTION, get_option
from healthmon.db.urls import parse_database_url

_KEYS_BY_KIND = {"sql": ("queries", "states", "task_states"), "cron": ("crontabs", "spool", "daemon")}


def normalize_state_code(value: Any) -> str:
    """Return `value` as a normalized state code, so that config values and columns of any type compare equal."""
    return str(int(value) if isinstance(value, bool) else value).strip().lower()


StateCode = Annotated[str, BeforeValidator(normalize_state_code)]
RunStateName = Literal["queued", "running", "paused", "succeeded", "failed", "killed", "discarded"]
TaskStateName = Literal["pending", "running", "succeeded", "failed", "blocked", "skipped", "killed"]


class QuerySettings(ConfigSection):
    """The SELECTs that describe an in-house scheduler."""

    workflows: str
    runs: str
    tasks: str | None = None
    links: str | None = None


class SourceSettings(ConfigSection):
    name: Name
    url: DatabaseUrl = ""
    kind: Literal["dolphinscheduler", "airflow", "azkaban", "xxljob", "sql", "cron"] | None = None
    timezone: ZoneName | None = Field(None, validate_default=True)
    schedule_timezone: ZoneName | None = None
    ui: str = ""
    grace: Duration | None = None
    page: bool = True
    queries: QuerySettings | None = None
    states: dict[StateCode, RunStateName] = Field(default_factory=dict)
    task_states: dict[StateCode, TaskStateName] = Field(default_factory=dict)
    crontabs: OneOrMany[Path] | None = None
    spool: Path | None = None
    daemon: Literal["debian", "cronie"] | None = None

    @field_validator("timezone", mode="before")
    @classmethod
    def _default_to_url_timezone(cls, timezone: Any, validation: ValidationInfo) -> Any:
        """Return `timezone`, or else the zone in which the JDBC driver stores times, if the URL names it."""
        url = validation.data.get("url")
        return get_option(parse_database_url(url), TIMEZONE_OPTION) if url and timezone is None else timezone

    @model_validator(mode="after")
    def _check_keys_for_kind(self) -> Self:
        for kind, keys in _KEYS_BY_KIND.items():
            if kind != self.kind and (invalid_keys := [key for key in keys if getattr(self, key)]):
                raise ValueError(f"`{invalid_keys[0]}` requires `kind: {kind}`, got {self.kind or 'no `kind`'}")
        if self.kind == "sql" and self.queries is None:
            raise ValueError("`kind: sql` requires `queries`, with a SELECT for `workflows` and one for `runs`")
        if self.kind == "cron" and self.url:
            raise ValueError("`url` is not valid with `kind: cron`, which reads files; set `crontabs` and `spool`")
        return self

    def get_grace_seconds(self, kind: str) -> float:
        # Azkaban checks its triggers only once a minute.
        return self.grace if self.grace is not None else 120.0 if kind == "azkaban" else 60.0
