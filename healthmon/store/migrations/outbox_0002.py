"""Conversion of the outbox from format 0001 to format 0002, which records the channels that await a recovery."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op

from healthmon.store.bulk_writes import upsert_rows

_BATCH_SIZE = 100  # a message can have thousands of incidents
_RENAMED_COLUMNS = {
    "queued": "queued_at",
    "sent": "finished_at",
    "attempts": "attempt_count",
    "in_flight": "is_in_flight",
    "done": "delivered_recipients",
}


def upgrade_outbox() -> None:
    """Change the outbox's tables and fill the new ones. The table `incidents` must still have format 0001."""
    connection = op.get_bind()
    _alter_outbox_table()
    outbox = sa.Table("outbox", sa.MetaData(), autoload_with=connection)
    connection.execute(outbox.update().values(resolved_ids=b"[]"))
    delivered = outbox.update().where(outbox.c.finished_at.is_not(None))
    connection.execute(delivered.values(outcome="delivered", attempted_at=outbox.c.finished_at))
    # Only the e-mail channel stored recipients in format 0001. The others stored incident ids.
    pending_rows = connection.execute(outbox.select().where(outbox.c.finished_at.is_(None)))
    for row_id in [row.id for row in pending_rows if b"@" in row.delivered_recipients]:
        connection.execute(outbox.update().where(outbox.c.id == row_id).values(has_recipient=True))
    incident_messages = op.create_table(
        "incident_messages",
        sa.Column("incident", sa.Text, primary_key=True),
        sa.Column("message", sa.Text, primary_key=True),
        sa.Index("incident_messages_by_message", "message"),
    )
    open_alerts = op.create_table(
        "open_alerts",
        sa.Column("incident", sa.Text, primary_key=True),
        sa.Column("team", sa.Text, primary_key=True),
        sa.Column("channel", sa.Text, primary_key=True),
        sa.Column("message", sa.Text),
    )
    op.create_table(
        "channels",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("tracks_incidents", sa.Boolean, nullable=False),
    )
    _derive_open_alerts(connection, outbox, incident_messages, open_alerts)


def _alter_outbox_table() -> None:
    for old_name, new_name in _RENAMED_COLUMNS.items():
        op.alter_column("outbox", old_name, new_column_name=new_name)
    for column in (
        sa.Column("fallback_for", sa.Text, nullable=False, server_default=""),
        sa.Column("attempted_at", sa.Double),
        sa.Column("is_refused", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("has_recipient", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("resolved_ids", sa.LargeBinary, nullable=False, server_default=""),
        sa.Column("is_obsolete", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("report_id", sa.Text),
        sa.Column("outcome", sa.Text),
        sa.Column("dropped_by", sa.Text, nullable=False, server_default=""),
    ):
        op.add_column("outbox", column)
    has_report = sa.text("report_id is not null")
    op.create_index("outbox_by_report", "outbox", ["report_id"], sqlite_where=has_report, postgresql_where=has_report)


def _derive_open_alerts(
    connection: sa.Connection, outbox: sa.Table, incident_messages: sa.Table, open_alerts: sa.Table
) -> None:
    """Replay the outbox: a channel awaits a recovery if the last message that it got about an incident is not one."""
    open_ids = set(connection.scalars(sa.text("select id from incidents where closed is null")))
    alerts: dict[tuple[str, str, str], str | None] = {}  # the delivered message, by incident, team and channel
    recovered_ids_by_team = defaultdict(set)
    pending_pages = []
    for row, incident_ids in _read_alert_rows(connection, outbox):
        upsert_rows(connection, incident_messages, [(incident_id, row.message) for incident_id in incident_ids])
        delivered_ids = set(msgspec.json.decode(row.delivered_recipients))
        for incident_id in incident_ids & open_ids:
            key = incident_id, row.team, row.channel
            if row.type == "recovery":
                alerts.pop(key, None)
                recovered_ids_by_team[row.team].add(incident_id)
            elif row.finished_at is not None or incident_id in delivered_ids:
                alerts[key] = row.message
            elif row.attempt_count or row.is_in_flight:
                alerts.setdefault(key, None)  # format 0001 does not record whether a failed attempt may have arrived
        if row.type != "recovery" and row.finished_at is None:
            pending_pages.append((row, incident_ids))
    upsert_rows(connection, open_alerts, [(*key, message_id) for key, message_id in alerts.items()])
    for row, incident_ids in pending_pages:
        resolved_ids = (incident_ids - open_ids) | (incident_ids & recovered_ids_by_team[row.team])
        values = {
            "resolved_ids": msgspec.json.encode(sorted(resolved_ids)),
            "is_obsolete": resolved_ids == incident_ids,
        }
        connection.execute(outbox.update().where(outbox.c.id == row.id).values(values))


def _read_alert_rows(connection: sa.Connection, outbox: sa.Table) -> Iterator[tuple[sa.Row[Any], set[str]]]:
    """Yield each outbox row of a page, an update or a recovery, oldest first, with the ids of its incidents."""
    messages = sa.Table("messages", sa.MetaData(), autoload_with=connection)
    query = (
        sa.select(outbox, messages.c.type, messages.c.team, messages.c.body)
        .join(messages, messages.c.id == outbox.c.message)
        .where(messages.c.type != "digest")
        .order_by(outbox.c.id)
        .limit(_BATCH_SIZE)
    )
    last_id = 0
    while rows := list(connection.execute(query.where(outbox.c.id > last_id))):
        for row in rows:
            yield row, {incident["id"] for incident in msgspec.json.decode(row.body).get("incidents", ())}
        last_id = rows[-1].id
