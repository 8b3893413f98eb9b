"""Handlers of the requests that change state: acknowledgements, silences and the outbox."""

import glob
from collections.abc import Collection

import sqlalchemy as sa
from starlette.exceptions import HTTPException

from healthmon.config.settings import WorkflowMatcher
from healthmon.errors import UsageError
from healthmon.incidents.silences import build_silence
from healthmon.model.messages import Delivery, DeliveryOutcome
from healthmon.store import alerts, outbox
from healthmon.utils.json_types import Json
from healthmon.utils.units import parse_duration
from healthmon.web.request_context import RequestContext
from healthmon.web.views.incidents import find_incident, find_linked_message
from healthmon.web.views.silences import serialize_silence

_MAX_PATTERN_LENGTH = 1000
_SILENCE_FIELDS = (*WorkflowMatcher.model_fields, "for", "reason", "by", "exact")


def acknowledge_incident(context: RequestContext) -> Json:
    incident = find_incident(context)
    if incident.closed_at is not None:
        raise HTTPException(409, f"`id`: incident {incident.id!r} is closed; expected an open incident")
    return _queue_acknowledgements(context, [incident.id])


def acknowledge_linked_incidents(context: RequestContext) -> Json:
    incident_ids = [brief.id for brief in find_linked_message(context).incidents]
    if selected_id := context.get_parameter("incident"):
        if selected_id not in incident_ids:
            raise HTTPException(
                403, f"`incident`: {selected_id[:40]!r} is not an incident of the signed link's message"
            )
        incident_ids = [selected_id]
    return _queue_acknowledgements(context, incident_ids)


def create_silence(context: RequestContext) -> Json:
    # Reject unknown fields: ignoring a misspelled one would make the silence match more workflows than intended.
    if unknown_fields := context.values.keys() - _SILENCE_FIELDS:
        raise UsageError(f"unknown field {min(unknown_fields)[:40]!r}; expected one of {', '.join(_SILENCE_FIELDS)}")
    is_exact = context.parse_choice("exact", ("false", "true")) == "true"
    patterns = {key: pattern for key in WorkflowMatcher.model_fields if (pattern := context.get_parameter(key))}
    for key, pattern in patterns.items():
        if len(pattern) > _MAX_PATTERN_LENGTH:
            raise UsageError(f"`{key}` has {len(pattern)} characters; expected at most {_MAX_PATTERN_LENGTH}")
    try:
        duration_seconds = parse_duration(context.get_parameter("for"))
    except ValueError as error:
        raise UsageError(f"`for`: {error}") from None
    match = {key: [glob.escape(pattern) if is_exact else pattern] for key, pattern in patterns.items()}
    silence = build_silence(match, duration_seconds, context.get_parameter("reason"), context.author, context.now)
    with context.backend.store.begin_write() as connection:
        alerts.save_silence(connection, silence)
    context.backend.evaluate_alerts()
    return serialize_silence(context, silence)


def end_silence(context: RequestContext) -> Json:
    silence_id = context.get_parameter("id")
    with context.backend.store.begin_write() as connection:
        if not alerts.delete_silence(connection, silence_id):
            raise HTTPException(
                404, f"`id`: silence {silence_id[:40]!r} not found; expected the id of an active silence"
            )
    context.backend.evaluate_alerts()
    return {"ended": silence_id}


def retry_deliveries(context: RequestContext) -> Json:
    with context.backend.store.begin_write() as connection:
        deliveries = _find_pending_deliveries(context, connection)
        outbox.retry_deliveries(connection, deliveries)
    context.backend.evaluate_alerts()
    return {"retried": [delivery.id for delivery in deliveries]}


def drop_deliveries(context: RequestContext) -> Json:
    with context.backend.store.begin_write() as connection:
        deliveries = _find_pending_deliveries(context, connection)
        outbox.finish_deliveries(connection, deliveries, DeliveryOutcome.DROPPED, context.now, context.author)
    context.backend.evaluate_alerts()
    return {"dropped": [delivery.id for delivery in deliveries]}


def _find_pending_deliveries(context: RequestContext, connection: sa.Connection) -> list[Delivery]:
    """Return the pending deliveries that match the parameters `id` and `channel`."""
    delivery_id, channel = context.get_parameter("id"), context.get_parameter("channel")
    if not (delivery_id or channel):
        raise UsageError("expected `id` or `channel`, got neither")
    pending = outbox.load_pending_deliveries(connection, channel or None)
    if not (deliveries := [delivery for delivery in pending if delivery_id in ("", str(delivery.id))]):
        name, value = ("id", delivery_id) if delivery_id else ("channel", channel)
        raise HTTPException(404, f"`{name}`: no waiting message matches {value[:100]!r}; it may have been delivered")
    return deliveries


def _queue_acknowledgements(context: RequestContext, incident_ids: Collection[str]) -> Json:
    """Queue an acknowledgement for each open incident in `incident_ids`, unless it already has one."""
    with context.backend.store.begin_write() as connection:
        queued_ids = {
            acknowledgement.incident for acknowledgement in alerts.load_queued_acknowledgements(connection).values()
        }
        unacknowledged_ids = [
            incident.id
            for incident in alerts.load_incidents_by_id(connection, incident_ids)
            if incident.closed_at is None and not incident.acknowledgement and incident.id not in queued_ids
        ]
        alerts.enqueue_acknowledgements(connection, unacknowledged_ids, context.author, context.now)
    context.backend.evaluate_alerts()
    return {"acknowledged": unacknowledged_ids}
