"""The view of the workflow list, with search and sorting."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from healthmon.model.findings import InheritedFailureFinding, NonPagingFinding
from healthmon.model.incidents import get_kind_rank
from healthmon.model.indicators import WorkflowIndicators
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import WorkflowState
from healthmon.reports.indicators import compute_ranking_key, serialize_workflow
from healthmon.utils.json_types import Json
from healthmon.web.request_context import RequestContext, format_timestamp

_EMPTY_INDICATORS, _EMPTY_STATUS = WorkflowIndicators(), WorkflowStatus()
_SORT_KEYS: dict[str, Callable[[WorkflowSnapshot], Any]] = {
    "worst": compute_ranking_key,
    "workflow": lambda snapshot: snapshot.workflow.name.casefold(),
    "failure_rate": lambda snapshot: (snapshot.indicators or _EMPTY_INDICATORS).window.failure_rate,
    "fluctuation": lambda snapshot: (snapshot.indicators or _EMPTY_INDICATORS).fluctuation,
    "blocked_rate": lambda snapshot: (snapshot.indicators or _EMPTY_INDICATORS).window.blocked_rate,
    "misfire_rate": lambda snapshot: (snapshot.indicators or _EMPTY_INDICATORS).window.misfire_rate,
    "baseline": lambda snapshot: (snapshot.indicators or _EMPTY_INDICATORS).baseline,
    "last_success": lambda snapshot: (snapshot.status or _EMPTY_STATUS).last_success,
}


def build_workflows_view(context: RequestContext) -> Json:
    sort = context.parse_choice("sort", _SORT_KEYS)
    order = context.parse_choice("order", ("asc", "desc") if sort == "workflow" else ("desc", "asc"))
    snapshots = _filter_workflows(context)
    sort_values = list(map(_SORT_KEYS[sort], snapshots))
    # Workflows without a sort value come last in both sort orders.
    indexes_with_value = sorted(
        (i for i, key in enumerate(sort_values) if key is not None),
        key=sort_values.__getitem__,
        reverse=order == "desc",
    )
    sorted_indexes = indexes_with_value + [index for index, key in enumerate(sort_values) if key is None]
    page = context.parse_pagination(len(snapshots))
    return {
        "window_seconds": round(context.backend.settings.window),
        "sort": sort,
        "order": order,
        "page": page.to_json(),
        "workflows": [build_workflow_row(context, snapshots[index]) for index in page.slice_items(sorted_indexes)],
    }


def build_workflow_row(context: RequestContext, snapshot: WorkflowSnapshot) -> Json:
    return {
        **serialize_workflow(context.fleet, snapshot),
        "team": context.fleet_summary.graph.get_team(snapshot.ref),
        "condition": get_workflow_condition(snapshot),
        "last_success": format_timestamp((snapshot.status or _EMPTY_STATUS).last_success),
    }


def get_workflow_condition(snapshot: WorkflowSnapshot | None) -> str:
    """Return the workflow's condition as one word: its most severe active finding, or else its current state."""
    if snapshot is None:
        return WorkflowState.DELETED.value
    if snapshot.workflow.state is not WorkflowState.ACTIVE:
        return snapshot.workflow.state.value
    if (status := snapshot.status) is None:
        return "loading"
    if finding := min(
        (f for f in status.findings if not isinstance(f, NonPagingFinding)), key=get_kind_rank, default=None
    ):
        return "failed_upstream" if isinstance(finding, InheritedFailureFinding) else finding.kind.value
    return "running" if status.open_runs else "ok" if status.last_success else "idle"


def sanitize_url(url: str | None) -> str | None:
    """Return `url` if it is an HTTP(S) URL without credentials, otherwise None.

    URLs come from the config and from schedulers, so they are untrusted.
    """
    try:
        parts = urlsplit(url or "")
    except ValueError:
        return None
    return url if parts.scheme in ("http", "https") and parts.netloc and "@" not in parts.netloc else None


def _filter_workflows(context: RequestContext) -> list[WorkflowSnapshot]:
    snapshots, graph = context.fleet_summary.snapshots, context.fleet_summary.graph
    if source := context.get_parameter("source"):
        snapshots = [snapshot for snapshot in snapshots if snapshot.source == source]
    if project := context.get_parameter("project"):
        snapshots = [snapshot for snapshot in snapshots if snapshot.workflow.project == project]
    if team := context.get_parameter("team"):
        snapshots = [snapshot for snapshot in snapshots if graph.get_team(snapshot.ref) == team]
    match context.parse_choice("show", ("all", "core", "trouble")):
        case "core":
            snapshots = [snapshot for snapshot in snapshots if snapshot.ref in graph.core]
        case "trouble":
            snapshots = [snapshot for snapshot in snapshots if snapshot.status and snapshot.status.findings]
    if search_terms := set(context.get_parameter("q")[:200].casefold().split()):
        snapshots = [
            snapshot for snapshot in snapshots if all(map(_build_search_text(snapshot).__contains__, search_terms))
        ]
    return snapshots


def _build_search_text(snapshot: WorkflowSnapshot) -> str:
    workflow = snapshot.workflow
    return " ".join((workflow.name, workflow.project, workflow.key, workflow.owner, *workflow.tags)).casefold()
