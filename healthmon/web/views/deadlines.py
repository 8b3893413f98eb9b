"""The view of `done_by` deadlines: the outcome of the last one, and the forecast for the next."""

import math
from functools import cache
from statistics import fmean

from healthmon.detection.fleet_wide.deadlines import DeadlineStatus, compute_deadline_statuses
from healthmon.indicators.misfires import EARLY_TOLERANCE_SECONDS
from healthmon.indicators.runs import is_resolving_run
from healthmon.model.findings import DeadlineFinding
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import WorkflowState
from healthmon.store import list_queries
from healthmon.store.source_state import SourceStore
from healthmon.topology.graph import find_reachable
from healthmon.utils.json_types import Json
from healthmon.utils.time_of_day import find_next_occurrence
from healthmon.web.request_context import RequestContext, format_timestamp
from healthmon.web.views.graphs import build_workflow_reference

_MAX_DEFAULT_PAGE_SIZE = 25
_MAX_UPSTREAMS_PER_PAGE = 5000  # each row requires a traversal of all its upstreams


def build_deadlines_view(context: RequestContext) -> Json:
    graph, zone = context.fleet_summary.graph, context.backend.settings.zone
    with context.backend.store.begin_read() as connection:
        incidents = list_queries.list_incidents(connection, "core")
    incident_ids_by_ref = {
        finding.ref: incident.id
        for incident in incidents
        for finding in incident.open_findings
        if isinstance(finding, DeadlineFinding)
    }
    deadline_workflows = [
        (snapshot, tuple(times))
        for snapshot in context.fleet_summary.snapshots
        if snapshot.workflow.state is not WorkflowState.DELETED
        and (ref := snapshot.ref) in graph.explicit_core
        and (times := graph.get_deadline_times(ref))
    ]
    get_next_deadline = cache(lambda times: find_next_occurrence(times, zone, context.now))
    deadline_workflows.sort(
        key=lambda pair: (pair[0].ref not in incident_ids_by_ref, get_next_deadline(pair[1]), pair[0].workflow.name)
    )
    upstream_counts = [
        len(find_reachable(graph.upstream, [snapshot.ref]))
        for snapshot, _ in deadline_workflows[:_MAX_DEFAULT_PAGE_SIZE]
    ]
    page_size = (
        math.ceil(_MAX_UPSTREAMS_PER_PAGE / fmean(upstream_counts)) if any(upstream_counts) else _MAX_DEFAULT_PAGE_SIZE
    )
    page = context.parse_pagination(len(deadline_workflows), min(page_size, _MAX_DEFAULT_PAGE_SIZE), max_size=100)
    return {
        "threatened": len(incident_ids_by_ref),
        "page": page.to_json(),
        "deadlines": [
            _build_deadline_row(context, snapshot, incident_ids_by_ref.get(snapshot.ref))
            for snapshot, _ in page.slice_items(deadline_workflows)
        ],
    }


def _build_deadline_row(context: RequestContext, snapshot: WorkflowSnapshot, incident_id: str | None) -> Json:
    # Evaluate only up to the source's `read_until`, because later runs have not been read.
    now = min(context.now, context.fleet.sources[snapshot.source].read_until) or context.now
    last_status, next_status = compute_deadline_statuses(context.fleet, snapshot, now)
    return {
        **build_workflow_reference(context, snapshot.ref),
        "project": snapshot.workflow.project,
        "incident": incident_id,
        "last": last_status and _serialize_deadline_status(context, snapshot, last_status, now),
        "next": next_status and _serialize_deadline_status(context, snapshot, next_status, now),
    }


def _serialize_deadline_status(
    context: RequestContext, snapshot: WorkflowSnapshot, deadline_status: DeadlineStatus, now: float
) -> Json:
    finish_time = (
        _find_first_completion_time(context, snapshot, deadline_status)
        if deadline_status.is_complete
        else deadline_status.finish_time
    )
    if deadline_status.is_complete:
        state = "met" if finish_time <= deadline_status.deadline else "done_late"
    else:
        state = (
            "overdue"
            if deadline_status.deadline <= now
            else "at_risk"
            if finish_time > deadline_status.deadline
            else "on_track"
        )
    blocking_workflow = (
        deadline_status.blocking_workflow
        if deadline_status.blocking_workflow != snapshot.ref and deadline_status.blocking_fire_time <= now
        else None
    )
    return {
        "state": state,
        "due": format_timestamp(deadline_status.fire_time),
        "deadline": format_timestamp(deadline_status.deadline),
        "finish": format_timestamp(finish_time),
        "margin_seconds": round(deadline_status.deadline - finish_time),
        "waits_for": blocking_workflow and build_workflow_reference(context, blocking_workflow),
    }


def _find_first_completion_time(
    context: RequestContext, snapshot: WorkflowSnapshot, deadline_status: DeadlineStatus
) -> float:
    """Return the time of the first completion for `deadline_status`.

    The status contains only the latest success, and a later run must not make a met deadline appear late.
    """
    if (
        (snapshot.status or WorkflowStatus()).success_sequence_time or 0.0
    ) <= deadline_status.fire_time + EARLY_TOLERANCE_SECONDS:
        return deadline_status.finish_time
    runs = SourceStore(context.backend.store, snapshot.source).load_runs_since(
        snapshot.workflow.key, deadline_status.fire_time - EARLY_TOLERANCE_SECONDS
    )
    completion_times = [
        run.effective_end_time
        for run in runs
        if is_resolving_run(run) and run.sequence_time >= deadline_status.fire_time - EARLY_TOLERANCE_SECONDS
    ]
    return min(completion_times, default=deadline_status.finish_time)
