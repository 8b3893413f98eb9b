"""Queries for incidents, silences, acknowledgements, the alert engine's state and the queue of findings."""

import secrets
from collections.abc import Collection, Iterable, Mapping

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.model.alert_state import AlertEngineState
from healthmon.model.findings import Finding
from healthmon.model.incidents import Acknowledgement, Incident
from healthmon.model.silences import Silence
from healthmon.model.workflows import Ref
from healthmon.store import tables
from healthmon.store.bulk_writes import upsert_rows
from healthmon.store.database import Store
from healthmon.utils.signing import TokenSigner

_encode_json = msgspec.json.encode
_decode_findings = msgspec.json.Decoder(list[Finding]).decode


class _StoredIncident(msgspec.Struct):
    """An incident whose findings are in a separate list, because JSON has no composite keys."""

    incident: Incident
    findings: list[Finding]


def encode_incident(incident: Incident) -> bytes:
    return _encode_json(_StoredIncident(replace(incident, findings={}), list(incident.findings.values())))


def decode_incident(body: bytes) -> Incident:
    stored = msgspec.json.decode(body, type=_StoredIncident)
    return replace(stored.incident, findings={finding.key: finding for finding in stored.findings})


def load_signer(store: Store) -> TokenSigner:
    """Return a signer with the key that all replicas share."""
    return TokenSigner(load_or_create_secret(store, "link_key"))


def load_or_create_secret(store: Store, name: str) -> str:
    """Return the random secret in the setting `name`. It is generated on first use."""
    with store.begin_write() as connection:
        connection.execute(
            sa.text("insert into settings (name, value) values (:name, :secret) on conflict do nothing"),
            {"name": name, "secret": secrets.token_hex(32).encode()},
        )
        return (_load_setting(connection, name) or b"").decode()


def load_engine_state(connection: sa.Connection) -> AlertEngineState:
    return msgspec.json.decode(_load_setting(connection, "alerts") or b"{}", type=AlertEngineState)


def save_engine_state(connection: sa.Connection, encoded: bytes) -> None:
    upsert_rows(connection, tables.settings, [("alerts", encoded)])


def load_incidents_since(connection: sa.Connection, timestamp: float, limit: int | None = None) -> list[Incident]:
    """Return the incidents that are open or closed after `timestamp`: open first, then core, then newest."""
    columns = tables.incidents.c
    query = sa.select(columns.body).where(sa.or_(columns.closed_at.is_(None), columns.closed_at > timestamp))
    query = query.order_by(columns.closed_at.is_not(None), columns.is_core.desc(), columns.opened_at.desc()).limit(
        limit
    )
    return list(map(decode_incident, connection.scalars(query)))


def load_incidents_by_id(connection: sa.Connection, ids: Collection[str]) -> list[Incident]:
    query = sa.select(tables.incidents.c.body).where(tables.incidents.c.id.in_(list(ids)))
    return list(map(decode_incident, connection.scalars(query)))


def load_workflow_incidents(connection: sa.Connection, ref: Ref, limit: int = 10) -> list[Incident]:
    """Return up to `limit` incidents that involve the workflow `ref`: open first, then newest."""
    columns, incident_workflows = tables.incidents.c, tables.incident_workflows.c
    query = (
        sa.select(columns.body)
        .join(tables.incident_workflows, incident_workflows.incident == columns.id)
        .where(incident_workflows.source == ref[0], incident_workflows.workflow == ref[1])
        .order_by(columns.closed_at.is_not(None), columns.opened_at.desc())
        .limit(limit)
    )
    return list(map(decode_incident, connection.scalars(query)))


def save_incidents(connection: sa.Connection, incidents: Collection[Incident]) -> None:
    upsert_rows(
        connection,
        tables.incidents,
        [
            (incident.id, incident.opened_at, incident.closed_at, incident.is_core, encode_incident(incident))
            for incident in incidents
        ],
    )
    incident_workflows = {
        (*ref, incident.id)
        for incident in incidents
        for ref in (incident.ref, *(finding.ref for finding in incident.findings.values()))
    }
    upsert_rows(connection, tables.incident_workflows, list(incident_workflows))


def load_queued_findings(connection: sa.Connection, revisions: Mapping[str, int]) -> dict[int, list[Finding]]:
    """Return the queued findings by row id, up to each source's revision in `revisions`."""
    columns = tables.findings.c
    revision_conditions = [
        sa.and_(columns.source == name, columns.revision <= revision) for name, revision in revisions.items()
    ]
    query = (
        sa.select(columns.id, columns.body)
        .where(sa.or_(sa.false(), *revision_conditions))
        .order_by(columns.id)
        .limit(5000)
    )
    return {row_id: _decode_findings(body) for row_id, body in connection.execute(query)}


def load_queued_acknowledgements(connection: sa.Connection) -> dict[int, Acknowledgement]:
    rows = connection.execute(tables.acknowledgements.select().order_by(tables.acknowledgements.c.id).limit(5000))
    return {row_id: msgspec.json.decode(body, type=Acknowledgement) for row_id, body in rows}


def delete_queued_rows(connection: sa.Connection, findings: Collection[int], acknowledgements: Collection[int]) -> None:
    for table, ids in (tables.findings, findings), (tables.acknowledgements, acknowledgements):
        if ids:
            connection.execute(table.delete().where(table.c.id.in_(list(ids))))


def enqueue_acknowledgements(connection: sa.Connection, incidents: Iterable[str], author: str, now: float) -> None:
    """Queue an acknowledgement of each incident. The alert engine applies it within a second, or at its next start."""
    if rows := [{"body": _encode_json(Acknowledgement(incident, now, author[:100]))} for incident in incidents]:
        connection.execute(tables.acknowledgements.insert(), rows)


def save_silence(connection: sa.Connection, silence: Silence) -> None:
    upsert_rows(connection, tables.silences, [(silence.id, silence.until, _encode_json(silence))])


def load_active_silences(connection: sa.Connection, now: float) -> list[Silence]:
    columns = tables.silences.c
    bodies = connection.scalars(sa.select(columns.body).where(columns.until > now).order_by(columns.until, columns.id))
    return [msgspec.json.decode(body, type=Silence) for body in bodies]


def delete_silence(connection: sa.Connection, silence_id: str) -> bool:
    return bool(connection.execute(tables.silences.delete().where(tables.silences.c.id == silence_id)).rowcount)


def _load_setting(connection: sa.Connection, name: str) -> bytes | None:
    body: bytes | None = connection.scalar(sa.select(tables.settings.c.value).where(tables.settings.c.name == name))
    return body
