"""Paginated queries for the web server's lists of incidents and digests."""

import sqlalchemy as sa

from healthmon.model.incidents import Incident
from healthmon.model.messages import MessageType
from healthmon.store import tables
from healthmon.store.alerts import decode_incident
from healthmon.store.outbox import MessageSummary

_incident_columns, _message_columns = tables.incidents.c, tables.messages.c
_IS_OPEN = _incident_columns.closed_at.is_(None)
_IS_DIGEST = _message_columns.type == MessageType.DIGEST.value

INCIDENT_STATES: dict[str, sa.ColumnElement[bool]] = {
    "open": _IS_OPEN,
    "core": _IS_OPEN & _incident_columns.is_core,
    "closed": ~_IS_OPEN,
}


def count_incidents(connection: sa.Connection, state: str) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(INCIDENT_STATES[state])) or 0


def list_incidents(connection: sa.Connection, state: str, offset: int = 0, limit: int | None = None) -> list[Incident]:
    """Return a page of the incidents in `state`: closed ones by close time, open ones core first and then newest."""
    order_by = (
        [_incident_columns.closed_at.desc()]
        if state == "closed"
        else [_incident_columns.is_core.desc(), _incident_columns.opened_at.desc()]
    )
    query = sa.select(_incident_columns.body).where(INCIDENT_STATES[state]).order_by(*order_by, _incident_columns.id)
    return list(map(decode_incident, connection.scalars(query.offset(offset).limit(limit))))


def count_digests(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(_IS_DIGEST)) or 0


def list_digests(connection: sa.Connection, offset: int, limit: int) -> list[MessageSummary]:
    query = sa.select(_message_columns.id, _message_columns.at, _message_columns.team, _message_columns.title).where(
        _IS_DIGEST
    )
    query = query.order_by(_message_columns.at.desc(), _message_columns.team).offset(offset).limit(limit)
    return [MessageSummary(*row) for row in connection.execute(query)]
