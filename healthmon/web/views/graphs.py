"""Selection of the dependency subgraphs that the incident and workflow pages draw."""

from collections.abc import Callable, Collection, Sequence

from healthmon.incidents.impact import IncidentImpact
from healthmon.model.workflows import Ref
from healthmon.notifications.formatting import format_workflow_name
from healthmon.utils.json_types import Json
from healthmon.web.request_context import RequestContext
from healthmon.web.views.workflows import get_workflow_condition

_MAX_NODES_PER_ROW = 4
_MAX_ROWS = 6

ParentLookup = Callable[[Ref], Collection[Ref]]


def build_workflow_reference(context: RequestContext, ref: Ref) -> Json:
    """Return the JSON reference to the workflow `ref`, or to a whole source if its key is empty."""
    return {
        "source": ref[0],
        "key": ref[1] or None,
        "workflow": format_workflow_name(context.fleet, ref),
        "core": ref in context.fleet_summary.graph.core,
        "condition": get_workflow_condition(context.fleet.snapshots.get(ref)) if ref[1] else "source",
    }


def build_impact_graph(context: RequestContext, impact: IncidentImpact) -> Json:
    """Return a graph with the root cause in the first row and one row for each downstream level."""
    graph, root_cause = context.fleet_summary.graph, impact.incident.ref
    unvisited, rows = set(impact.affected_workflows), [[root_cause]]
    while next_row := [
        downstream_ref
        for ref in rows[-1]
        for downstream_ref in graph.downstream.get(ref, ())
        if downstream_ref in unvisited
    ]:
        # Sort core workflows first, and otherwise keep the previous row's order to reduce edge crossings.
        rows.append(sorted(dict.fromkeys(next_row), key=lambda ref: ref not in graph.core))
        unvisited.difference_update(next_row)
    if unvisited:  # not reachable through dependencies, as when the root cause is the scheduler
        rows = [
            [root_cause],
            [
                *(rows[1] if len(rows) > 1 else ()),
                *(node_ref for node_ref in impact.affected_workflows if node_ref in unvisited),
            ],
            *rows[2:],
        ]
    return _serialize_graph(
        context, rows, root_cause, lambda ref: [root_cause] if ref in unvisited else graph.upstream.get(ref, ())
    )


def build_neighbor_graph(context: RequestContext, ref: Ref) -> Json:
    graph = context.fleet_summary.graph
    upstream_refs, downstream_refs = (
        list(dict.fromkeys(edges.get(ref, ()))) for edges in (graph.upstream, graph.downstream)
    )
    return _serialize_graph(
        context,
        [row for row in (upstream_refs, [ref], downstream_refs) if row],
        ref,
        lambda node_ref: graph.upstream.get(node_ref, ()),
    )


def _serialize_graph(context: RequestContext, rows: Sequence[list[Ref]], focus: Ref, get_parents: ParentLookup) -> Json:
    """Return the nodes and edges of `rows`, collapsing the overflow of a row or of the depth into one count node."""
    if len(rows) > _MAX_ROWS:
        rows = [*rows[: _MAX_ROWS - 1], [ref for row in rows[_MAX_ROWS - 1 :] for ref in row]]
        widths = [_MAX_NODES_PER_ROW] * (_MAX_ROWS - 1) + [1]
    else:
        widths = [_MAX_NODES_PER_ROW] * len(rows)
    node_rows: list[list[Json]] = []
    edges: set[tuple[str, str]] = set()
    previous_row_ids: dict[Ref, str] = {}
    for depth, (row, width) in enumerate(zip(rows, widths, strict=True)):
        visible_refs = row if len(row) <= width else row[: width - 1]
        nodes = [
            {"id": f"{depth}.{column}", "focus": ref == focus, **build_workflow_reference(context, ref)}
            for column, ref in enumerate(visible_refs)
        ]
        node_ids = {ref: f"{depth}.{min(column, len(visible_refs))}" for column, ref in enumerate(row)}
        if hidden_refs := row[len(visible_refs) :]:
            core_count = len(context.fleet_summary.graph.core.intersection(hidden_refs))
            nodes.append({"id": node_ids[hidden_refs[0]], "more": len(hidden_refs), "more_core": core_count})
        edges.update(
            (previous_row_ids[parent], node_ids[ref])
            for ref in row
            for parent in get_parents(ref)
            if parent in previous_row_ids
        )
        node_rows.append(nodes)
        previous_row_ids = node_ids
    return {"rows": node_rows, "edges": sorted(edges)}
