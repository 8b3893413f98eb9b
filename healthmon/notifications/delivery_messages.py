"""The builders of the text that the outbox adds: forwarded and shortened messages, and delivery reports."""

from msgspec.structs import replace

from healthmon.config.settings import Settings
from healthmon.model.messages import Delivery, IncidentSummary, Message, MessageType
from healthmon.notifications.i18n import MessageFormatter
from healthmon.notifications.message_builder import compute_message_id, create_formatter, insert_acknowledgement_link
from healthmon.notifications.routing import find_team_by_name
from healthmon.utils.signing import TokenSigner
from healthmon.utils.text import sanitize_line

_MAX_REPORTED_INCIDENTS = 50


def create_team_formatter(settings: Settings, team_name: str) -> MessageFormatter:
    return create_formatter(settings, find_team_by_name(settings, team_name))


def adapt_message(message: Message, delivery: Delivery, settings: Settings, signer: TokenSigner, now: float) -> Message:
    """Return `message` as the channel of `delivery` must receive it at `now`. Its id does not change."""
    formatter = create_team_formatter(settings, message.team)
    if delivery.resolved_ids and delivery.is_late(now):
        incidents = tuple(incident for incident in message.incidents if incident.id not in delivery.resolved_ids)
        blocks = ["\n".join(f"- {incident.title} ({incident.id})" for incident in incidents)]
        insert_acknowledgement_link(blocks, settings, formatter, signer.create_token(message.id, message.at))
        title = _build_title(incidents, formatter)
        if message.type is MessageType.UPDATE:
            title = formatter.format_message("Update: %(title)s", title=title)
        message = replace(message, title=title, text="\n\n".join(blocks), incidents=incidents)
    if delivery.fallback_for and message.type is not MessageType.DELIVERY_REPORT:
        note = formatter.format_message(
            "This message for the team %(team)s could not be delivered to %(channels)s.",
            team=message.team,
            channels=delivery.fallback_for,
        )
        message = replace(message, text=f"{note}\n\n{message.text}")
    return message


def build_delivery_report(delivery: Delivery, message: Message, settings: Settings, now: float) -> Message:
    """Return the report that `delivery`, whose message is the digest or recovery `message`, has failed."""
    formatter = create_team_formatter(settings, message.team)
    title = formatter.format_message(
        "Not delivered to %(channel)s: %(title)s", channel=delivery.channel, title=message.title
    )
    lines = [formatter.format_config_warning("undelivered", delivery.channel, delivery.error)]
    if message.type is MessageType.RECOVERY:
        names = [f"{_format_subject(incident)} ({incident.id})" for incident in message.incidents]
        lines.append(
            formatter.format_message(
                "These incidents are over. If their alerts are still open there, resolve them by hand: %(names)s",
                names=formatter.join_names(names, _MAX_REPORTED_INCIDENTS),
            )
        )
    elif settings.public_url:
        url = f"{settings.public_url.rstrip('/')}/digests/{message.id}"
        lines.append(formatter.format_message("Read the digest: %(url)s", url=url))
    lines.append(formatter.format_message("To stop retrying it, run `healthmon outbox drop %(id)d`.", id=delivery.id))
    report_id = compute_message_id(MessageType.DELIVERY_REPORT.value, message.id, delivery.id)
    # A channel that tracks incidents opens an alert for this summary.
    summary = IncidentSummary(report_id, "undelivered", "healthmon", None, None, None, False, (), None, title, now)
    return Message(
        report_id,
        MessageType.DELIVERY_REPORT,
        now,
        message.team,
        title,
        "\n".join(lines),
        (summary,),
        formatter.language,
    )


def build_report_recovery(report: Message, now: float) -> Message:
    """Return the message that resolves the alert that a tracking channel opened for `report`."""
    message_id = compute_message_id(MessageType.RECOVERY.value, report.id)
    return replace(report, id=message_id, type=MessageType.RECOVERY, at=now)


def _build_title(incidents: tuple[IncidentSummary, ...], formatter: MessageFormatter) -> str:
    if len(incidents) == 1:
        return incidents[0].title
    names = formatter.join_names(list(map(_format_subject, incidents)), 3)
    return formatter.format_plural(
        "%(count)d incident: %(names)s", "%(count)d incidents: %(names)s", len(incidents), names=names
    )


def _format_subject(incident: IncidentSummary) -> str:
    return sanitize_line(incident.workflow or incident.source)
