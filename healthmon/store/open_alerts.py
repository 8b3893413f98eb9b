"""Queries for open alerts: the channels that have a page or an update of an incident, and await its recovery.

A row depends only on what was sent, so no change of the config can lose a recovery.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import sqlalchemy as sa

from healthmon.model.messages import Delivery, MessageType
from healthmon.store import outbox, tables
from healthmon.store.bulk_writes import split_into_batches, upsert_rows

_columns = tables.open_alerts.c
_INSERT_UNCONFIRMED = sa.text(
    "insert into open_alerts (incident, team, channel) values (:incident, :team, :channel) on conflict do nothing"
)


def save_open_alerts(
    connection: sa.Connection, delivery: Delivery, incident_ids: Collection[str], *, is_confirmed: bool
) -> None:
    """Record that the channel of `delivery` has received `incident_ids`, or may have unless `is_confirmed`."""
    keys = [(item, delivery.team, delivery.channel) for item in incident_ids if item not in delivery.resolved_ids]
    if is_confirmed:
        upsert_rows(connection, tables.open_alerts, [(*key, delivery.message_id) for key in keys])
    elif keys:
        names = "incident", "team", "channel"
        connection.execute(_INSERT_UNCONFIRMED, [dict(zip(names, key, strict=True)) for key in keys])


def resolve_alerts(
    connection: sa.Connection, incident_ids: Collection[str], team: str | None, now: float
) -> dict[tuple[str, str], set[str]]:
    """Delete the open alerts of `incident_ids` for `team`, or for all teams if it is None.

    Also mark these incidents as resolved in pending messages. Return, by team and incident id, the channels that have
    received a message about the incident or are about to, which the caller must send the recovery.
    """
    notified_channels: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for batch in split_into_batches(incident_ids):
        conditions = _columns.incident.in_(batch), sa.true() if team is None else _columns.team == team
        for row in connection.execute(tables.open_alerts.select().where(*conditions)):
            notified_channels[row.team, row.incident].add(row.channel)
        connection.execute(tables.open_alerts.delete().where(*conditions))
    deliveries_by_incident = outbox.load_incident_deliveries(
        connection,
        incident_ids,
        outbox.IS_PENDING | tables.outbox.c.is_in_flight,
        tables.messages.c.type != MessageType.RECOVERY.value,
    )
    resolved: dict[int, tuple[Delivery, list[str]]] = {}
    for incident_id, deliveries in deliveries_by_incident.items():
        for delivery in deliveries:
            if team in (None, delivery.team) and incident_id not in delivery.resolved_ids:
                resolved.setdefault(delivery.id, (delivery, []))[1].append(incident_id)
                channels = notified_channels[delivery.team, incident_id]
                if delivery.is_in_flight or not delivery.is_late(now):
                    channels.add(delivery.channel)
    for delivery, resolved_ids in resolved.values():
        outbox.mark_resolved(connection, delivery, resolved_ids)
    return dict(notified_channels)


def load_confirmed_alerts(connection: sa.Connection, channel: str) -> dict[str, set[str]]:
    """Return the incidents that are open on `channel`, by the id of the last message that it received about them."""
    query = sa.select(_columns.message, _columns.incident).where(
        _columns.channel == channel, _columns.message.is_not(None)
    )
    ids_by_message = defaultdict(set)
    for message_id, incident_id in connection.execute(query):
        ids_by_message[message_id].add(incident_id)
    return dict(ids_by_message)


def reassign_alerts(connection: sa.Connection, new_channels: Mapping[str, Collection[str]]) -> None:
    """Move the open alerts of each key of `new_channels` to all channels in its value."""
    is_affected = _columns.channel.in_(new_channels)
    rows = {
        (row.incident, row.team, channel): row.message
        for row in connection.execute(tables.open_alerts.select().where(is_affected))
        for channel in new_channels[row.channel]
    }
    connection.execute(tables.open_alerts.delete().where(is_affected))
    upsert_rows(connection, tables.open_alerts, [(*key, message_id) for key, message_id in rows.items()])
