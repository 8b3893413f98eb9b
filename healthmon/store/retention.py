"""Deletion of rows that are older than the retention period."""

from collections.abc import Collection

import sqlalchemy as sa

from healthmon.store import tables
from healthmon.store.source_state import load_source_states

_DELETE_BATCH_SIZE = 20_000


def delete_expired_rows(connection: sa.Connection, cutoff_time: float, configured_sources: Collection[str]) -> bool:
    """Delete a batch of the rows that ended before `cutoff_time`, and return whether more remain.

    Pending messages, the messages of open alerts, open runs and open incidents are kept.
    """
    runs, incidents = tables.runs.c, tables.incidents.c
    # Limit the transaction size after a long downtime or a reduced retention period.
    batch_end_time = connection.scalar(
        sa.select(runs.ended_at)
        .where(runs.ended_at < cutoff_time)
        .order_by(runs.ended_at)
        .offset(_DELETE_BATCH_SIZE)
        .limit(1)
    )
    connection.execute(
        tables.runs.delete().where(
            runs.ended_at < cutoff_time if batch_end_time is None else runs.ended_at <= batch_end_time
        )
    )
    old_incidents = sa.select(incidents.id).where(incidents.closed_at < cutoff_time)
    connection.execute(
        tables.incident_workflows.delete().where(tables.incident_workflows.c.incident.in_(old_incidents))
    )
    connection.execute(tables.incidents.delete().where(incidents.closed_at < cutoff_time))
    connection.execute(tables.silences.delete().where(tables.silences.c.until < cutoff_time))
    _delete_expired_messages(connection, cutoff_time)
    for state in load_source_states(connection):
        if state.name not in configured_sources and (state.polled_at or 0.0) < cutoff_time:
            for table in tables.workflows, tables.statuses, tables.runs, tables.findings:
                connection.execute(table.delete().where(table.c.source == state.name))
            connection.execute(tables.sources.delete().where(tables.sources.c.name == state.name))
    return batch_end_time is not None


def _delete_expired_messages(connection: sa.Connection, cutoff_time: float) -> None:
    outbox, messages, alert_message = tables.outbox.c, tables.messages.c, tables.open_alerts.c.message
    other = tables.outbox.alias().c
    retained_ids = sa.union(
        sa.select(alert_message).where(alert_message.is_not(None)),
        sa.select(other.message).where(other.finished_at.is_(None)),  # else a delivered page would be forwarded
        sa.select(other.message).where(other.report_id.is_not(None)),
    )
    connection.execute(
        tables.outbox.delete().where(outbox.finished_at < cutoff_time, outbox.message.not_in(retained_ids))
    )
    is_expired = (messages.at < cutoff_time) & ~sa.exists().where(outbox.message == messages.id)
    links = tables.incident_messages
    connection.execute(links.delete().where(links.c.message.in_(sa.select(messages.id).where(is_expired))))
    connection.execute(tables.messages.delete().where(is_expired))
