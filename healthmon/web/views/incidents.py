"""The views of the incident list, of one incident, and of the incidents of a signed link."""

from collections.abc import Iterable

import sqlalchemy as sa
from starlette.exceptions import HTTPException

from healthmon.incidents.impact import IncidentImpact
from healthmon.incidents.silences import list_active_silences
from healthmon.model.findings import Finding, RunFinding, get_logical_date
from healthmon.model.incidents import Incident, get_kind_rank
from healthmon.model.messages import Delivery, Message
from healthmon.model.workflows import Ref
from healthmon.notifications import formatting, incident_log
from healthmon.store import alerts, list_queries, outbox
from healthmon.utils.json_types import Json
from healthmon.utils.signing import LINK_TTL_SECONDS
from healthmon.utils.units import format_duration
from healthmon.web.request_context import Pagination, RequestContext, format_timestamp
from healthmon.web.views.graphs import build_impact_graph, build_workflow_reference
from healthmon.web.views.workflows import sanitize_url

_SIGNED_LINK_PAGE_SIZE = 5
_SIGNED_LINK_MAX_AFFECTED = 20


class IncidentPresenter:
    """Serializer of `incidents` that uses the silences, acknowledgements and deliveries at the time of the request."""

    def __init__(self, context: RequestContext, connection: sa.Connection, incidents: Iterable[Incident]) -> None:
        self._context = context
        self._deliveries = outbox.load_incident_deliveries(connection, [incident.id for incident in incidents])
        self.active_silences = list_active_silences(
            alerts.load_active_silences(connection, context.now), context.backend.settings, context.now
        )
        # The leader may not have applied these acknowledgements yet.
        self._queued_acknowledgements = {
            acknowledgement.incident: acknowledgement
            for acknowledgement in alerts.load_queued_acknowledgements(connection).values()
        }

    def build_row(self, incident: Incident) -> Json:
        """Return the list row of `incident` without traversing the graph, which can take thousands of steps."""
        context, finding = self._context, incident.primary_finding
        acknowledged = incident.acknowledgement or self._queued_acknowledgements.get(incident.id)
        silence = (
            IncidentImpact(incident, context.fleet).find_matching_silence(self.active_silences)
            if self.active_silences and not incident.closed_at
            else None
        )
        deliveries = self._deliveries.get(incident.id, ())
        # A channel's error can name its recipients, which the holder of a signed link must not see.
        log = incident_log.build_incident_log(
            incident, deliveries, context.formatter, include_errors=context.user is not None
        )
        return {
            "id": incident.id,
            "kind": finding.kind.value,
            "title": formatting.format_incident_title(context.fleet, incident, context.formatter, context.now),
            "source": incident.source,
            "project": incident.project if incident.workflow else None,
            "workflow": incident.name if incident.workflow else None,
            "key": incident.workflow or None,
            "core": incident.is_core,
            "state": "closed" if incident.closed_at else "recovered" if incident.recovered_at else "open",
            "since": format_timestamp(finding.started_at),
            "seconds": round((incident.recovered_at or incident.closed_at or context.now) - finding.started_at),
            "times": finding.count,
            "closed": format_timestamp(incident.closed_at),
            "hit": len({item.ref for item in incident.findings.values()} - {incident.ref}),
            "paged": [
                team for team, notification_state in incident.notifications.items() if notification_state.paged_at
            ],
            "acknowledged": acknowledged
            and {"by": acknowledged.author, "at": format_timestamp(acknowledged.acknowledged_at)},
            "silenced_until": format_timestamp(silence.until) if silence else None,
            "unreached": incident_log.list_unreached_teams(incident.id, deliveries),
            "decisions": [{"at": format_timestamp(entry.occurred_at), "text": entry.text} for entry in log],
        }

    def build_details(self, incident: Incident, page: Pagination | None = None) -> Json:
        context, finding = self._context, incident.primary_finding
        impact = IncidentImpact(incident, context.fleet)
        brief, is_root_cause_finding = (
            formatting.build_incident_summary(context.fleet, impact, ""),
            finding.ref == incident.ref,
        )
        page = (
            Pagination(page.number, page.size, len(impact.affected_workflows))
            if page
            else context.parse_pagination(len(impact.affected_workflows))
        )
        findings_by_ref: dict[Ref, list[Finding]] = {ref: [] for ref in page.slice_items(impact.affected_workflows)}
        for incident_finding in incident.findings.values():
            findings_by_ref.get(incident_finding.ref, []).append(incident_finding)
        rerun_refs = set(impact.workflows_to_rerun)
        return {
            **self.build_row(incident),
            "task": brief.task,
            "run": (finding.run or None) if is_root_cause_finding and isinstance(finding, RunFinding) else None,
            "url": sanitize_url(brief.url),
            "business_time": format_timestamp(get_logical_date(finding)) if is_root_cause_finding else None,
            "owner": context.fleet.get_workflow(incident.ref).owner or None,
            "team": context.fleet_summary.graph.get_team(incident.ref),
            "cause_cleared": incident.is_root_cause_resolved,
            "needs_rerun": len(rerun_refs),
            "affected_core": len(impact.affected_core_workflows),
            "page": page.to_json(),
            "affected": [
                self._build_affected_row(ref, findings, ref in rerun_refs) for ref, findings in findings_by_ref.items()
            ],
            "graph": build_impact_graph(context, impact),
            "deliveries": [
                _serialize_delivery(delivery, incident.id)
                for delivery in incident_log.truncate_deliveries(self._deliveries.get(incident.id, ()))
            ],
        }

    def _build_affected_row(self, ref: Ref, findings: list[Finding], needs_rerun: bool) -> Json:
        context = self._context
        findings.sort(key=get_kind_rank)
        return {
            **build_workflow_reference(context, ref),
            "needs_rerun": needs_rerun,
            "done_by": [f"{time_of_day:%H:%M}" for time_of_day in context.fleet_summary.graph.get_deadline_times(ref)],
            "findings": [
                {
                    "text": formatting.format_finding(context.fleet, finding, context.formatter, context.now),
                    "cleared": format_timestamp(finding.resolved_at),
                }
                for finding in findings
            ],
        }


def _serialize_delivery(delivery: Delivery, incident_id: str) -> Json:
    return {
        "id": delivery.id,
        "type": delivery.type.value,
        "team": delivery.team,
        "channel": delivery.channel,
        "fallback_for": delivery.fallback_for or None,
        "result": incident_log.get_delivery_result(delivery, incident_id).value,
        "queued": format_timestamp(delivery.queued_at),
        "attempts": delivery.attempt_count,
        "attempted": format_timestamp(delivery.attempted_at),
        "error": delivery.error or None,
    }


def build_incidents_view(context: RequestContext) -> Json:
    state = context.parse_choice("state", list_queries.INCIDENT_STATES)
    with context.backend.store.begin_read() as connection:
        counts = {
            state_name: list_queries.count_incidents(connection, state_name)
            for state_name in list_queries.INCIDENT_STATES
        }
        page = context.parse_pagination(counts[state])
        incidents = list_queries.list_incidents(connection, state, page.offset, page.size)
        presenter = IncidentPresenter(context, connection, incidents)
    return {
        "state": state,
        "counts": counts,
        "page": page.to_json(),
        "incidents": list(map(presenter.build_row, incidents)),
    }


def build_incident_view(context: RequestContext) -> Json:
    incident = find_incident(context)
    with context.backend.store.begin_read() as connection:
        presenter = IncidentPresenter(context, connection, [incident])
    return {"incident": presenter.build_details(incident)}


def build_linked_view(context: RequestContext) -> Json:
    """Return the details of one incident of the signed link's message, and a page of all its incidents."""
    incident_ids = [brief.id for brief in find_linked_message(context).incidents]
    selected_id, page = (
        context.get_parameter("incident") or next(iter(incident_ids), ""),
        context.parse_pagination(len(incident_ids), _SIGNED_LINK_PAGE_SIZE),
    )
    with context.backend.store.begin_read() as connection:
        requested_ids = {*page.slice_items(incident_ids), selected_id}.intersection(incident_ids)
        incidents_by_id = {incident.id: incident for incident in alerts.load_incidents_by_id(connection, requested_ids)}
        presenter = IncidentPresenter(context, connection, incidents_by_id.values())
    if selected_id not in incidents_by_id:
        raise HTTPException(404, f"`incident`: {selected_id[:40]!r} is not an incident of the signed link's message")
    return {
        "incident": presenter.build_details(incidents_by_id[selected_id], Pagination(1, _SIGNED_LINK_MAX_AFFECTED, 0)),
        "page": page.to_json(),
        "incidents": [
            presenter.build_row(incidents_by_id[incident_id])
            for incident_id in page.slice_items(incident_ids)
            if incident_id in incidents_by_id
        ],
    }


def find_incident(context: RequestContext) -> Incident:
    with context.backend.store.begin_read() as connection:
        incidents = alerts.load_incidents_by_id(connection, [context.get_parameter("id")])
    if not incidents:
        raise HTTPException(
            404,
            f"`id`: incident {context.get_parameter('id')[:40]!r} not found; "
            "expected one that is open or closed within `retention`",
        )
    return incidents[0]


def find_linked_message(context: RequestContext) -> Message:
    if message_id := context.backend.signer.verify_token(context.get_parameter("token"), context.now):
        with context.backend.store.begin_read() as connection:
            if message := outbox.find_message(connection, message_id):
                return message
    link_ttl = format_duration(LINK_TTL_SECONDS)
    raise HTTPException(
        403, f"the link's token is invalid or expired; expected the complete link of a message newer than {link_ttl}"
    )
