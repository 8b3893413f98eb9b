"""Queries for messages and for their deliveries to each channel."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from healthmon.model.messages import Delivery, DeliveryOutcome, Message, MessageType
from healthmon.store import tables
from healthmon.store.bulk_writes import split_into_batches, upsert_rows

_decode_message = msgspec.json.Decoder(Message).decode
_decode_recipients = msgspec.json.Decoder(tuple[str, ...]).decode
_decode_ids = msgspec.json.Decoder(frozenset[str]).decode
_outbox_columns, _message_columns = tables.outbox.c, tables.messages.c
IS_PENDING = _outbox_columns.finished_at.is_(None)

_DELIVERY_COLUMNS = {
    **{column.name: column for column in tables.outbox.columns},
    "message_id": _outbox_columns.message,
    "type": _message_columns.type,
    "team": _message_columns.team,
    "title": _message_columns.title,
    "created_at": _message_columns.at,
}
_SELECT_DELIVERIES = (
    sa.select(*(_DELIVERY_COLUMNS[name] for name in Delivery._fields))
    .join_from(tables.outbox, tables.messages, _message_columns.id == _outbox_columns.message)
    .order_by(_outbox_columns.id)
)


class ChannelBacklog(NamedTuple):
    depth: int
    oldest: float
    error: str


class MessageSummary(NamedTuple):
    id: str
    at: float
    team: str
    title: str


def enqueue_message(
    connection: sa.Connection, message: Message, channels: Iterable[str], now: float, fallback_for: str = ""
) -> None:
    body = msgspec.json.encode(message)
    upsert_rows(
        connection, tables.messages, [(message.id, message.at, message.type.value, message.team, message.title, body)]
    )
    if message.type is not MessageType.DIGEST:
        upsert_rows(connection, tables.incident_messages, [(incident.id, message.id) for incident in message.incidents])
    add_deliveries(connection, message.id, channels, now, fallback_for)


def add_deliveries(
    connection: sa.Connection,
    message_id: str,
    channels: Iterable[str],
    now: float,
    fallback_for: str,
    resolved_ids: Collection[str] = (),
) -> None:
    """Queue the stored message `message_id` for `channels`."""
    row = {
        "message": message_id,
        "queued_at": now,
        "fallback_for": fallback_for,
        "resolved_ids": _encode_ids(resolved_ids),
    }
    connection.execute(tables.outbox.insert(), [{**row, "channel": name} for name in channels])


def load_deliveries(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Delivery]:
    """Return the deliveries that meet all `conditions`, oldest first."""
    return [
        (row := Delivery._make(values))._replace(
            type=MessageType(row.type),
            delivered_recipients=_decode_recipients(values.delivered_recipients),
            resolved_ids=_decode_ids(values.resolved_ids),
            outcome=row.outcome and DeliveryOutcome(row.outcome),
        )
        for values in connection.execute(_SELECT_DELIVERIES.where(*conditions))
    ]


def load_pending_deliveries(connection: sa.Connection, channel: str | None = None) -> list[Delivery]:
    return load_deliveries(connection, IS_PENDING, sa.true() if channel is None else _outbox_columns.channel == channel)


def load_in_flight_deliveries(connection: sa.Connection, deliveries: Iterable[Delivery]) -> list[Delivery]:
    """Return the current state of those `deliveries` that are still in flight."""
    return [
        delivery
        for batch in split_into_batches([delivery.id for delivery in deliveries])
        for delivery in load_deliveries(connection, _outbox_columns.id.in_(batch), _outbox_columns.is_in_flight)
    ]


def load_message_deliveries(connection: sa.Connection, message_id: str) -> list[Delivery]:
    return load_deliveries(connection, _outbox_columns.message == message_id)


def load_unfinished_deliveries(connection: sa.Connection) -> list[Delivery]:
    """Return all deliveries of the messages that have a pending delivery or an unresolved report."""
    other = tables.outbox.alias().c
    message_ids = sa.union(
        sa.select(other.message).where(other.finished_at.is_(None)),
        sa.select(other.message).where(other.report_id.is_not(None)),
    )
    return load_deliveries(connection, _outbox_columns.message.in_(message_ids))


def load_incident_deliveries(
    connection: sa.Connection, incident_ids: Collection[str], *conditions: sa.ColumnElement[bool]
) -> dict[str, list[Delivery]]:
    """Return, by incident id, the deliveries of the messages about `incident_ids`, except digests."""
    links = tables.incident_messages.c
    deliveries_by_incident = defaultdict(list)
    for batch in split_into_batches(incident_ids):
        is_linked = links.incident.in_(batch)
        ids_by_message = defaultdict(list)
        for incident_id, message_id in connection.execute(sa.select(links.incident, links.message).where(is_linked)):
            ids_by_message[message_id].append(incident_id)
        is_related = _outbox_columns.message.in_(sa.select(links.message).where(is_linked))
        for delivery in load_deliveries(connection, is_related, *conditions):
            for incident_id in ids_by_message[delivery.message_id]:
                deliveries_by_incident[incident_id].append(delivery)
    return dict(deliveries_by_incident)


def mark_in_flight(connection: sa.Connection, deliveries: Iterable[Delivery]) -> None:
    _update_deliveries(connection, deliveries, is_in_flight=True)


def mark_delivered(
    connection: sa.Connection, delivery: Delivery, omitted_ids: Collection[str], error: str, now: float
) -> None:
    """Record that the message was delivered without `omitted_ids`. `error` names the recipients that were refused."""
    _update_deliveries(
        connection,
        [delivery],
        outcome=DeliveryOutcome.DELIVERED.value,
        finished_at=now,
        resolved_ids=_encode_ids(omitted_ids),
        **_build_attempt_values(error, now),
    )


def mark_failed(
    connection: sa.Connection,
    deliveries: Iterable[Delivery],
    error: str,
    now: float,
    *,
    is_refused: bool,
    retry_at: float,
    delivered_recipients: Sequence[str] = (),
    has_recipient: bool = False,
) -> None:
    _update_deliveries(
        connection,
        deliveries,
        is_refused=is_refused,
        retry_at=retry_at,
        delivered_recipients=msgspec.json.encode(delivered_recipients),
        has_recipient=has_recipient,
        **_build_attempt_values(error, now),
    )


def mark_resolved(connection: sa.Connection, delivery: Delivery, incident_ids: Collection[str]) -> None:
    """Record that `incident_ids`, which are in the message of `delivery`, have recovered."""
    resolved_ids = delivery.resolved_ids.union(incident_ids)
    links = tables.incident_messages.c
    incident_count = connection.scalar(sa.select(sa.func.count()).where(links.message == delivery.message_id))
    _update_deliveries(
        connection, [delivery], resolved_ids=_encode_ids(resolved_ids), is_obsolete=len(resolved_ids) == incident_count
    )


def set_report_id(connection: sa.Connection, delivery: Delivery, report_id: str | None) -> None:
    _update_deliveries(connection, [delivery], report_id=report_id)


def finish_deliveries(
    connection: sa.Connection, deliveries: Iterable[Delivery], outcome: DeliveryOutcome, now: float, author: str = ""
) -> None:
    """End the pending `deliveries` without another attempt. `author` is the operator who drops them."""
    values = {"outcome": outcome.value, "finished_at": now, "dropped_by": author[:100]}
    _update_deliveries(connection, deliveries, IS_PENDING, **values)


def retry_deliveries(connection: sa.Connection, deliveries: Iterable[Delivery]) -> None:
    _update_deliveries(connection, deliveries, retry_at=0.0)


def reset_retry_times(connection: sa.Connection) -> None:
    connection.execute(tables.outbox.update().where(IS_PENDING).values(retry_at=0.0))


def rename_channels(connection: sa.Connection, new_names: Mapping[str, str]) -> None:
    """Move the pending deliveries of each key of `new_names` to its value."""
    channel = _outbox_columns.channel
    update = tables.outbox.update().where(IS_PENDING, channel.in_(new_names))
    connection.execute(update.values(channel=sa.case(dict(new_names), value=channel)))


def load_backlogs(connection: sa.Connection) -> dict[str, ChannelBacklog]:
    columns = sa.func.count(), sa.func.min(_outbox_columns.queued_at), sa.func.max(_outbox_columns.error)
    query = sa.select(_outbox_columns.channel, *columns).where(IS_PENDING).group_by(_outbox_columns.channel)
    return {
        channel: ChannelBacklog(depth, oldest_queued_time, error)
        for channel, depth, oldest_queued_time, error in connection.execute(query)
    }


def load_messages(connection: sa.Connection, message_ids: Collection[str]) -> dict[str, Message]:
    query = sa.select(_message_columns.id, _message_columns.body)
    return {
        message_id: _decode_message(body)
        for batch in split_into_batches(message_ids)
        for message_id, body in connection.execute(query.where(_message_columns.id.in_(batch)))
    }


def find_message(connection: sa.Connection, message_id: str) -> Message | None:
    return load_messages(connection, [message_id]).get(message_id)


def _encode_ids(incident_ids: Collection[str]) -> bytes:
    return msgspec.json.encode(sorted(incident_ids))


def _build_attempt_values(error: str, now: float) -> dict[str, object]:
    attempt_count = _outbox_columns.attempt_count + 1
    return {"is_in_flight": False, "attempt_count": attempt_count, "attempted_at": now, "error": error}


def _update_deliveries(
    connection: sa.Connection, deliveries: Iterable[Delivery], *conditions: sa.ColumnElement[bool], **values: object
) -> None:
    for batch in split_into_batches([delivery.id for delivery in deliveries]):
        connection.execute(tables.outbox.update().where(_outbox_columns.id.in_(batch), *conditions).values(**values))
