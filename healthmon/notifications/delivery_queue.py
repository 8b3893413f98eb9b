"""Selection of the next messages to send from a channel's queue, and the merging of a stale backlog."""

from collections.abc import Mapping, Sequence

from healthmon.model.messages import Delivery, Message, MessageType
from healthmon.notifications.i18n import MessageFormatter
from healthmon.notifications.message_builder import compute_message_id
from healthmon.utils.units import MINUTE

STALE_AFTER_SECONDS = 15 * MINUTE
_MAX_MERGED_TEXT_LENGTH = 25_000


def select_next_deliveries(
    queue: Sequence[Delivery], messages: Mapping[str, Message], now: float, *, allow_merge: bool
) -> list[Delivery]:
    """Return the deliveries in `queue` to attempt at `now` as one message. `messages` has their messages by id.

    The delivery that has been due longest is next, so one that keeps failing blocks no other. Earlier messages about
    the same workflows are attempted just before it, so that a channel that works again receives them in order.
    """
    if in_flight := [delivery for delivery in queue if delivery.is_in_flight]:
        return in_flight  # they may have been delivered, so they must be resent with the same id
    if not queue or (selected := min(queue, key=lambda delivery: delivery.retry_at)).retry_at > now:
        return []
    due_at = max(selected.retry_at, selected.queued_at)
    subjects = _get_subjects(messages[selected.message_id])
    for earlier in reversed(queue[: queue.index(selected)]):
        if (earlier.attempted_at or 0.0) < due_at <= now:
            earlier_subjects = _get_subjects(messages[earlier.message_id])
            if not subjects.isdisjoint(earlier_subjects):
                selected, subjects = earlier, subjects | earlier_subjects
    backlog = _list_backlog(queue, messages, selected, now) if allow_merge else []
    return backlog if selected in backlog else [selected]


def _list_backlog(
    queue: Sequence[Delivery], messages: Mapping[str, Message], selected: Delivery, now: float
) -> list[Delivery]:
    """Return the stale deliveries that can be merged with `selected` without overtaking a related message."""
    merge_key = selected.team, selected.type, selected.delivered_recipients
    backlog: list[Delivery] = []
    excluded_subjects: set[tuple[str, str | None]] = set()
    for delivery in queue:
        if delivery.team == selected.team and now - delivery.queued_at > STALE_AFTER_SECONDS:
            subjects = _get_subjects(messages[delivery.message_id])
            is_mergeable = (delivery.team, delivery.type, delivery.delivered_recipients) == merge_key
            if is_mergeable and excluded_subjects.isdisjoint(subjects):
                backlog.append(delivery)
            else:
                excluded_subjects |= subjects
    return backlog


def _get_subjects(message: Message) -> set[tuple[str, str | None]]:
    """Return the source and workflow of each incident whose state `message` announces."""
    incidents = () if message.type is MessageType.DIGEST else message.incidents
    return {(incident.source, incident.workflow) for incident in incidents}


def merge_messages(messages: Sequence[Message], formatter: MessageFormatter) -> Message:
    """Merge a backlog of `messages`, which have one team and type, into one message that lists them newest first."""
    if len(messages) == 1:
        return messages[0]
    newest_first = messages[::-1]
    lines = [f"{formatter.format_time(message.at)}  {message.title}" for message in newest_first]
    blocks, remaining_length = ["\n".join(lines)], _MAX_MERGED_TEXT_LENGTH
    for line, message in zip(lines, newest_first, strict=True):
        if (remaining_length := remaining_length - len(message.text)) < 0:
            break
        blocks.append(f"{line}\n{message.text}")
    csv_tables = [message.csv for message in messages if message.csv]
    incidents = {incident.id: incident for message in messages for incident in message.incidents}
    return Message(
        id=compute_message_id(*(message.id for message in messages)),
        type=messages[0].type,
        at=newest_first[0].at,
        team=newest_first[0].team,
        title=formatter.format_plural(
            "%(count)d message that could not be delivered since %(since)s",
            "%(count)d messages that could not be delivered since %(since)s",
            len(messages),
            since=formatter.format_time(messages[0].at),
        ),
        text="\n\n".join(blocks),
        incidents=tuple(incidents.values()),
        language=formatter.language,
        csv="".join([*csv_tables[:1], *(table.partition("\n")[2] for table in csv_tables[1:])]) or None,
    )
