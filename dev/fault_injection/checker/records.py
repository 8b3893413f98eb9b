"""Records of what a campaign planted and what its receivers got. Times are simulated epoch seconds."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

STORM_SEPARATOR = "#"  # the workflows of a storm are named SUBJECT#SUFFIX


class Symptom(StrEnum):
    """What a message or an incident says about its subject. The values are the API's incident kinds."""

    FAILED = "failed"
    MISSED = "missed"
    DISABLED = "disabled"
    SLOW = "slow"
    BLOCKED = "blocked"
    SOURCE_DOWN = "source_down"
    SCHEDULER_DOWN = "scheduler_down"


class Paging(StrEnum):
    REQUIRED = "required"
    OPTIONAL = "optional"  # such as an outage, which may end before it is detected
    FORBIDDEN = "forbidden"  # no core workflow is affected


@dataclass(eq=False)
class PlantedIncident:
    source: str
    subject: str  # the workflow's name, or the source's for an outage
    symptom: Symptom
    start_time: float  # when the source first held enough data for a page
    resolve_time: float = math.inf
    paging: Paging = Paging.REQUIRED
    required_channels: tuple[str, ...] = ()  # each must receive the page; by default, any one channel suffices
    workflow_count: int = 1  # more for a storm
    affected_workflows: frozenset[str] = frozenset()

    @property
    def is_outage(self) -> bool:
        return self.subject == self.source

    def __str__(self) -> str:
        return f"{self.subject} ({self.symptom} at {self.start_time:.0f})"


class ChannelOutage(NamedTuple):
    """An interval in which `channels` rejected some or all messages."""

    channels: frozenset[str]
    start_time: float
    end_time: float


class Delivery(NamedTuple):
    """A message that a receiver accepted."""

    channel: str
    time: float
    title: str
    text: str = ""
    message_id: str | None = None  # None if the protocol makes a repeat harmless
    alert_key: str | None = None  # PagerDuty's `dedup_key`
    is_resolve: bool = False  # a PagerDuty resolve event, which has only an `alert_key`
    csv: str = ""
    team: str | None = None  # if the protocol has a field for it
    incident_count: int | None = None  # the length of a webhook's `incidents`, which may be split over requests


@dataclass
class CampaignEvidence:
    channels: frozenset[str] = frozenset()
    end_time: float = math.inf
    # Planted by the harness
    incidents: list[PlantedIncident] = field(default_factory=list)
    channel_outages: list[ChannelOutage] = field(default_factory=list)
    crash_delivery_counts: list[Counter[str]] = field(default_factory=list)  # by channel, at each crash
    routing_change_times: list[float] = field(default_factory=list)
    digest_times: dict[str, list[float]] = field(default_factory=dict)  # by team
    secrets: dict[str, str] = field(default_factory=dict)  # the description of each value
    # Observed
    deliveries: list[Delivery] = field(default_factory=list)  # in order of arrival
    heartbeat_times: list[float] = field(default_factory=list)
    oversized_messages: list[tuple[str, int]] = field(default_factory=list)  # (channel, size in bytes)
    outputs: dict[str, bytearray] = field(default_factory=dict)  # the text to search for secrets, by output name

    def record_output(self, name: str, content: bytes) -> None:
        self.outputs.setdefault(name, bytearray()).extend(content + b"\n")
