"""Settings classes of the config file's top level, and of all sections except `sources` and `channels`."""

import re
from collections import Counter
from datetime import time, tzinfo
from fnmatch import translate
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, GetPydanticSchema, SecretStr, model_validator
from pydantic_core.core_schema import literal_schema
from tzlocal import get_localzone

from healthmon.config.channels import ChannelSettings
from healthmon.config.fields import (
    ConfigSection,
    DatabaseUrl,
    Duration,
    Name,
    OneOrMany,
    TimeOfDay,
    ZoneName,
    parse_listen_address,
)
from healthmon.config.sources import SourceSettings
from healthmon.locales import LANGUAGES
from healthmon.model.workflows import Workflow
from healthmon.utils.timezones import parse_zone
from healthmon.utils.units import DAY, HOUR, MINUTE, WEEK

LOG_CHANNEL = "log"
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
Weekday = Annotated[
    Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"], BeforeValidator(lambda day: str(day).lower()[:3])
]
PositiveDuration = Annotated[Duration, Field(gt=0)]
Language = Annotated[str, GetPydanticSchema(lambda *_: literal_schema(LANGUAGES))]


class WorkflowMatcher(ConfigSection):
    """Glob patterns that select workflows. Every key that is set must match with at least one of its patterns."""

    source: OneOrMany[str] = ()
    project: OneOrMany[str] = ()
    workflow: OneOrMany[str] = ()
    tag: OneOrMany[str] = ()
    owner: OneOrMany[str] = ()
    priority: OneOrMany[str] = ()

    def is_match(self, source: str, workflow: Workflow) -> bool:
        for key, pattern in self._patterns:
            if key == "tag":
                if not any(map(pattern.match, workflow.tags)):
                    return False
            elif not pattern.match(source if key == "source" else getattr(workflow, key)):
                return False
        return True

    def is_source_match(self, source: str) -> bool:
        """Return whether this matches all of `source`, and therefore its scheduler too."""
        return all(key == "source" and pattern.match(source) for key, pattern in self._patterns)

    @cached_property
    def _patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        patterns = []
        for key in WorkflowMatcher.model_fields:
            if globs := getattr(self, key):
                # A name such as `load [daily]` does not match itself as a glob, so also match it literally.
                alternation = "|".join(f"{translate(glob)}|{re.escape(glob)}\\Z" for glob in globs)
                flags = re.IGNORECASE if key == "priority" else re.NOFLAG
                patterns.append(("name" if key == "workflow" else key, re.compile(alternation, flags)))
        return patterns

    def __str__(self) -> str:
        parts = [f"{key}: {' | '.join(globs)}" for key in WorkflowMatcher.model_fields if (globs := getattr(self, key))]
        return "{" + ", ".join(parts) + "}"


def _coerce_name_to_matcher(value: object) -> object:
    return {"workflow": value} if isinstance(value, str) else value


MatcherOrName = Annotated[WorkflowMatcher, BeforeValidator(_coerce_name_to_matcher)]


class CoreRule(WorkflowMatcher):
    done_by: TimeOfDay | None = None
    max_age: PositiveDuration | None = None
    depends_on: OneOrMany[MatcherOrName] = ()


class DependencyRule(WorkflowMatcher):
    """A rule by which the matching workflows depend on the workflows that match `on`."""

    on: OneOrMany[MatcherOrName]


class AlertSettings(ConfigSection):
    missed_after: Duration = 5 * MINUTE
    blocked_after: Duration = 5 * MINUTE
    disabled_after: Duration = 0.0
    repeat: Annotated[Duration, Field(ge=15 * MINUTE)] = 4 * HOUR


class EscalationSettings(ConfigSection):
    after: Duration
    to: OneOrMany[Name]


class Team(ConfigSection):
    name: Name
    match: OneOrMany[WorkflowMatcher] = ()
    page: OneOrMany[Name] = ()
    digest: OneOrMany[Name] = ()
    escalate: EscalationSettings | None = None
    timezone: ZoneName | None = None
    language: Language | None = None


class MaintenanceWindow(ConfigSection):
    """A recurring silence, in the digest's time zone. It ends on the next day if `to` is not after `from`."""

    match: WorkflowMatcher = WorkflowMatcher()
    days: OneOrMany[Weekday] = ()
    start: TimeOfDay = Field(alias="from")
    end: TimeOfDay = Field(alias="to")
    reason: str = "maintenance"


class DigestSettings(ConfigSection):
    at: TimeOfDay = time(9)
    timezone: ZoneName | None = None


class MetricSettings(ConfigSection):
    workflows: Literal["all", "core"] = "all"


class FalconSettings(ConfigSection):
    url: SecretStr
    endpoint: Name = "healthmon"
    step: Annotated[Duration, Field(ge=30)] = MINUTE


class Settings(ConfigSection):
    sources: Annotated[OneOrMany[SourceSettings], Field(min_length=1)]
    store: DatabaseUrl = "sqlite:///healthmon.db"
    retention: PositiveDuration = 100 * DAY
    listen: Annotated[str, AfterValidator(parse_listen_address)] = "127.0.0.1:9750"
    public_url: Annotated[str, Field(pattern=r"^https?://[^\s/]+")] | None = None
    token: Annotated[SecretStr, Field(min_length=16)] | None = None
    heartbeat_url: SecretStr | None = None
    poll: PositiveDuration = 15.0
    window: PositiveDuration = WEEK
    history: PositiveDuration = 30 * DAY
    language: Language = "en"
    core: OneOrMany[CoreRule] = (CoreRule(tag=("core",)),)
    depends_on: OneOrMany[DependencyRule] = ()
    alerts: AlertSettings = AlertSettings()
    channels: dict[Name, ChannelSettings] = Field(default_factory=dict)
    teams: OneOrMany[Team] = ()
    maintenance: OneOrMany[MaintenanceWindow] = ()
    digest: DigestSettings = DigestSettings()
    metrics: MetricSettings = MetricSettings()
    falcon: FalconSettings | None = None

    @model_validator(mode="after")
    def _check_section_consistency(self) -> Self:
        for section, names in ("sources", [s.name for s in self.sources]), ("teams", [t.name for t in self.teams]):
            if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"{section}: duplicate name {duplicates[0]!r}; names must be unique")
        if "retention" in self.model_fields_set and self.retention < max(self.history, self.window):
            raise ValueError(
                f"retention: {self.retention:.0f} s is too short; expected at least "
                f"{max(self.history, self.window):.0f} s, the larger of `history` and `window`"
            )
        for team in self.teams:
            for channel in (*team.page, *team.digest, *(team.escalate.to if team.escalate else ())):
                if channel not in self.channels:
                    raise ValueError(
                        f"teams: {team.name} uses the undefined channel {channel!r}; "
                        f"expected a key of `channels` ({', '.join(self.channels) or 'none is defined'})"
                    )
            for channel in team.digest:
                if not self.channels[channel].is_digest_supported:
                    raise ValueError(
                        f"teams: the channel {channel!r} tracks incidents and does not support digests; "
                        f"remove it from the `digest` of {team.name}"
                    )
        if self.channels and self.teams and all(team.match for team in self.teams):
            raise ValueError(
                "teams: every team has a `match`, so an unmatched incident such as a scheduler outage has no route; "
                "expected a last team with no `match`"
            )
        if not self.default_team.page:
            raise ValueError(
                f"teams: {self.default_team.name} is the default team for core workflows and requires a `page` channel"
            )
        return self

    @cached_property
    def routed_teams(self) -> tuple[Team, ...]:
        """The teams with default channels applied. At least one of them has no `match`."""
        if not self.channels:
            teams = self.teams if any(not t.match for t in self.teams) else (*self.teams, Team(name="default"))
            return tuple(t.model_copy(update={"page": (LOG_CHANNEL,), "digest": (LOG_CHANNEL,)}) for t in teams)
        if self.teams:
            return self.teams
        email_channels = tuple(name for name, channel in self.channels.items() if channel.type == "email")
        other_channels = tuple(name for name in self.channels if name not in email_channels)
        return (Team(name="default", page=other_channels or email_channels, digest=email_channels),)

    @cached_property
    def default_team(self) -> Team:
        return next(team for team in self.routed_teams if not team.match)

    def find_team(self, source: str, workflow: Workflow) -> Team:
        for team in self.routed_teams:
            if any(match.is_match(source, workflow) for match in team.match):
                return team
        return self.default_team

    @cached_property
    def zone(self) -> tzinfo:
        return parse_zone(self.digest.timezone) if self.digest.timezone else get_localzone()

    def get_team_zone(self, team: Team) -> tzinfo:
        return parse_zone(team.timezone) if team.timezone else self.zone

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def debounce_seconds(self) -> float:
        """The debounce period: a condition that lasts for at most two polls does not page."""
        return 2.5 * self.poll

    @property
    def retention_seconds(self) -> float:
        return max(self.retention, self.history, self.window + WEEK)
