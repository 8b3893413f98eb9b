"""The overview of the whole fleet."""

from healthmon.indicators.totals import AggregateIndicators
from healthmon.model.health import SchedulerHealth
from healthmon.model.sources import SourceState
from healthmon.reports.indicators import serialize_totals
from healthmon.store import list_queries, outbox
from healthmon.utils.json_types import Json
from healthmon.web.request_context import RequestContext, format_timestamp
from healthmon.web.views.incidents import IncidentPresenter
from healthmon.web.views.workflows import build_workflow_row

_MAX_INCIDENTS = 6
_MAX_CONFIG_WARNINGS = 10


def build_overview_view(context: RequestContext) -> Json:
    fleet_summary, formatter = context.fleet_summary, context.formatter
    with context.backend.store.begin_read() as connection:
        counts = {state: list_queries.count_incidents(connection, state) for state in ("open", "core")}
        incidents = list_queries.list_incidents(connection, "open", limit=_MAX_INCIDENTS)
        backlogs = outbox.load_backlogs(connection)
        presenter = IncidentPresenter(context, connection, incidents)
    totals = fleet_summary.totals
    config_warnings = [
        formatter.format_config_warning("undelivered", name, backlog.error)
        for name, backlog in backlogs.items()
        if backlog.error
    ]
    config_warnings += [
        formatter.format_config_warning(warning.code, warning.subject, warning.detail)
        for warning in fleet_summary.config_warnings[:_MAX_CONFIG_WARNINGS]
    ]
    return {
        "at": format_timestamp(context.now),
        "window_seconds": round(context.backend.settings.window),
        "healthy": not context.backend.get_health_error(),
        "undelivered": sum(backlog.depth for backlog in backlogs.values() if backlog.error),
        "workflow_count": len(fleet_summary.snapshots),
        "core_count": len(fleet_summary.graph.core),
        "totals": serialize_totals(totals),
        "week_ago": serialize_totals(
            AggregateIndicators(totals.last_week, totals.day, totals.hour, totals.last_week, None)
        ),
        "incident_counts": counts,
        "incidents": [presenter.build_row(incident) for incident in incidents],
        "worst": [build_workflow_row(context, snapshot) for snapshot in fleet_summary.least_healthy_workflows],
        "sources": [_serialize_source(state) for state in context.fleet.sources.values()],
        "gaps": config_warnings,
    }


def _serialize_source(state: SourceState) -> Json:
    health = state.health or SchedulerHealth()
    return {
        "name": state.name,
        "kind": state.kind or None,
        "error": state.error or None,
        "loaded": state.loaded,
        "read_until": format_timestamp(state.read_until),
        "workflows": state.workflows,
        "servers": len(health.servers),
        "servers_alive": sum(server.alive for server in health.servers),
        "tasks_running": health.tasks_running,
        "tasks_queued": health.tasks_queued,
    }
