"""A query for the messages in a store."""

from healthmon.store import outbox, tables


def load_messages(connection, message_type):
    """Return the stored messages of `message_type`, newest first."""
    columns = tables.messages.c
    query = tables.messages.select().where(columns.type == message_type.value).order_by(columns.at.desc())
    return [outbox.find_message(connection, row.id) for row in connection.execute(query).all()]
