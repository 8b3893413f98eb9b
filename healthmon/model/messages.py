"""Records of a formatted message to one team, and of its delivery to one channel.

All message text is plain text, and untrusted.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from healthmon.model.base import Record
from healthmon.utils.units import MINUTE, format_iso_time


class MessageType(StrEnum):
    PAGE = "page"
    UPDATE = "update"
    RECOVERY = "recovery"
    DIGEST = "digest"
    DELIVERY_REPORT = "delivery_report"  # reports that a channel did not accept another message


class DeliveryOutcome(StrEnum):
    DELIVERED = "delivered"
    SUPERSEDED = "superseded"  # its incidents recovered before it could be delivered
    CANCELLED = "cancelled"  # another channel made it unnecessary
    DROPPED = "dropped"  # by an operator


class IncidentSummary(Record, frozen=True):
    id: str
    kind: str
    source: str
    project: str | None
    workflow: str | None  # None for a whole source
    task: str | None
    core: bool
    affected: tuple[str, ...]
    url: str | None  # of the run, in the scheduler's own UI
    title: str  # one-line summary, for channels that track incidents individually
    opened: float


class Message(Record, frozen=True):
    id: str
    type: MessageType
    at: float
    team: str
    title: str
    text: str  # most urgent content first, so that a channel may truncate it
    incidents: tuple[IncidentSummary, ...] = ()
    language: str = "en"
    html: str | None = None  # digests only
    csv: str | None = None

    def build_payload(self) -> dict[str, Any]:
        """Return the JSON object that the webhook channel posts and `replay` prints."""
        fields = ("id", "kind", "source", "project", "workflow", "task", "core", "affected", "url")
        # The payload has four documented types, of which only `digest` is informational.
        is_report = self.type is MessageType.DELIVERY_REPORT
        incidents = () if is_report else self.incidents
        return {
            "id": self.id,
            "type": (MessageType.DIGEST if is_report else self.type).value,
            "at": format_iso_time(self.at),
            "team": self.team,
            "title": self.title,
            "text": self.text,
            "incidents": [{field: getattr(incident, field) for field in fields} for incident in incidents],
        }


class Delivery(NamedTuple):
    """One row of the outbox: the state of one message on one channel."""

    id: int
    message_id: str
    type: MessageType
    team: str
    title: str
    created_at: float  # of the message
    channel: str
    queued_at: float
    fallback_for: str  # the channels that failed to deliver the message, or "" if it was addressed to this channel
    attempt_count: int
    attempted_at: float | None
    retry_at: float
    error: str  # of the last attempt
    is_refused: bool  # the last error was not transient
    is_in_flight: bool  # an attempt has started, and its result is unknown
    delivered_recipients: tuple[str, ...]  # the recipients or incidents that the next attempt skips
    has_recipient: bool  # at least one recipient has received the whole message
    resolved_ids: frozenset[str]  # the incidents that recovered while it was pending; once delivered, those omitted
    is_obsolete: bool  # `resolved_ids` has all incidents of the message
    report_id: str | None  # the unresolved delivery report about this row
    outcome: DeliveryOutcome | None  # None while it is pending
    finished_at: float | None
    dropped_by: str

    def is_late(self, now: float) -> bool:
        """Return whether the incidents in `resolved_ids` must be omitted from an attempt at `now`.

        A message that is on time is sent whole, so that a short incident is a page followed by its recovery.
        """
        is_repeated = self.attempt_count or self.is_in_flight or self.fallback_for
        return bool(is_repeated) or now - self.queued_at > MINUTE


def group_delivered_channels(deliveries: Iterable[Delivery]) -> dict[str, list[str]]:
    """Return, by message id, the channels of the `deliveries` that were delivered."""
    channels: dict[str, list[str]] = {}
    for delivery in deliveries:
        if delivery.outcome is DeliveryOutcome.DELIVERED:
            channels.setdefault(delivery.message_id, []).append(delivery.channel)
    return channels
