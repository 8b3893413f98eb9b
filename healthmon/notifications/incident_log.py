"""An incident's log for `explain` and the web pages: the policy's decisions, and the result of each delivery."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from healthmon.locales import mark_message
from healthmon.model.incidents import DecisionReason, Incident
from healthmon.model.messages import Delivery, DeliveryOutcome, MessageType
from healthmon.notifications.explanation import format_decision
from healthmon.notifications.i18n import MessageFormatter
from healthmon.utils.text import sanitize_line

MAX_ERROR_LENGTH = 400
_RETAINED_DELIVERY_COUNT = 20  # at each end of the log


class DeliveryResult(StrEnum):
    """The state of one incident in one delivery: a DeliveryOutcome, or one of two pending states."""

    QUEUED = "queued"
    FAILING = "failing"
    DELIVERED = "delivered"
    SUPERSEDED = "superseded"
    CANCELLED = "cancelled"
    DROPPED = "dropped"


class LogEntry(NamedTuple):
    occurred_at: float
    text: str


_RESULT_MESSAGES = {
    DeliveryResult.QUEUED: mark_message("%(type)s for %(team)s not delivered to %(channel)s yet"),
    DeliveryResult.FAILING: mark_message(
        "%(type)s for %(team)s not delivered to %(channel)s; attempt %(count)d failed at %(time)s"
    ),
    DeliveryResult.DELIVERED: mark_message("%(type)s for %(team)s delivered to %(channel)s"),
    DeliveryResult.SUPERSEDED: mark_message(
        "%(type)s for %(team)s not delivered to %(channel)s before the incident recovered"
    ),
    DeliveryResult.CANCELLED: mark_message(
        "%(type)s for %(team)s not delivered to %(channel)s, but to another channel"
    ),
    DeliveryResult.DROPPED: mark_message("%(type)s for %(team)s not delivered to %(channel)s; %(author)s dropped it"),
}
_FORWARDED_MESSAGE = mark_message("%(type)s for %(team)s delivered to %(channel)s instead of %(failed_channels)s")
# The text of these decisions says that a team was notified.
_MESSAGE_TYPES = {
    DecisionReason.PAGED: MessageType.PAGE,
    DecisionReason.UPDATED: MessageType.UPDATE,
    DecisionReason.RECOVERED: MessageType.RECOVERY,
}


def get_delivery_result(delivery: Delivery, incident_id: str) -> DeliveryResult:
    if incident_id in delivery.delivered_recipients:  # a channel can accept a large message in parts
        return DeliveryResult.DELIVERED
    if delivery.outcome is DeliveryOutcome.DELIVERED and incident_id not in delivery.resolved_ids:
        return DeliveryResult.DELIVERED
    if incident_id in delivery.resolved_ids and (delivery.outcome or delivery.attempt_count):
        return DeliveryResult.SUPERSEDED
    if delivery.outcome:
        return DeliveryResult(delivery.outcome)
    return DeliveryResult.FAILING if delivery.attempt_count else DeliveryResult.QUEUED


def list_unreached_teams(incident_id: str, deliveries: Sequence[Delivery]) -> list[str]:
    """Return the teams whose page has failed, and for which no channel has delivered a page or an update."""
    alerts = [delivery for delivery in deliveries if delivery.type is not MessageType.RECOVERY]
    results = {(delivery.team, get_delivery_result(delivery, incident_id)) for delivery in alerts}
    failed_teams = {team for team, result in results if result is not DeliveryResult.QUEUED}
    return sorted(team for team in failed_teams if (team, DeliveryResult.DELIVERED) not in results)


def truncate_deliveries(deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Return the first and the last `deliveries`, because an incident that stays open has unboundedly many updates."""
    retained = list(deliveries)
    del retained[_RETAINED_DELIVERY_COUNT:-_RETAINED_DELIVERY_COUNT]
    return retained


def build_incident_log(
    incident: Incident, deliveries: Sequence[Delivery], formatter: MessageFormatter, *, include_errors: bool = True
) -> list[LogEntry]:
    """Return the decisions about `incident` and its `deliveries`, in order of time."""
    is_delivered_by_message: dict[tuple[float, str, MessageType | None], bool] = {}
    for delivery in deliveries:
        key = delivery.created_at, delivery.team, delivery.type
        is_delivered = get_delivery_result(delivery, incident.id) is DeliveryResult.DELIVERED
        is_delivered_by_message[key] = is_delivered_by_message.get(key) or (is_delivered and not delivery.fallback_for)
    entries = []
    for decision in incident.decisions:
        message_type = _MESSAGE_TYPES.get(decision.reason)
        if is_delivered_by_message.get((decision.decided_at, decision.detail, message_type), True):
            text = format_decision(decision, formatter)
        else:
            text = formatter.format_message("queued the %(type)s for %(team)s", type=message_type, team=decision.detail)
        entries.append(LogEntry(decision.decided_at, text))
    entries += [
        _build_delivery_entry(delivery, incident.id, formatter, include_errors)
        for delivery in truncate_deliveries(deliveries)
    ]
    return sorted(entries, key=lambda entry: entry.occurred_at)


def _build_delivery_entry(
    delivery: Delivery, incident_id: str, formatter: MessageFormatter, include_errors: bool
) -> LogEntry:
    result = get_delivery_result(delivery, incident_id)
    is_delivered, attempted_at = result is DeliveryResult.DELIVERED, delivery.attempted_at or delivery.queued_at
    text = formatter.format_message(
        _FORWARDED_MESSAGE if is_delivered and delivery.fallback_for else _RESULT_MESSAGES[result],
        type=delivery.type,
        team=delivery.team,
        channel=delivery.channel,
        failed_channels=delivery.fallback_for,
        count=delivery.attempt_count,
        time=formatter.format_time(attempted_at, delivery.queued_at),
        author=sanitize_line(delivery.dropped_by),
    )
    if include_errors and delivery.error and incident_id not in delivery.delivered_recipients:
        text = f"{text}: {sanitize_line(delivery.error, MAX_ERROR_LENGTH)}"
    return LogEntry(attempted_at if is_delivered else delivery.queued_at, text)
