"""The effect of job conditions on the outcome of an execution."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from healthmon.sources.azkaban.nodes import FlowNode

# A condition on job output is evaluated as soon as the upstream jobs end. A later cancellation comes from a kill
# during a pause.
MAX_EVALUATION_DELAY_MILLISECONDS = 60_000

_SUCCESS_STATUSES = frozenset({"SUCCEEDED", "FAILED_SUCCEEDED", "SKIPPED"})
_HANDLING_CONDITIONS = frozenset({"one_success", "one_failed", "all_failed"})


def is_ended_by_conditions(nodes: Sequence[FlowNode]) -> bool:
    """Return whether the KILLED status of an execution comes only from conditions that were false.

    Azkaban gives that status to any flow with a cancelled end node, and does not store who killed an execution.
    """
    cancellations = list(_classify_cancellations(nodes))
    return bool(cancellations) and all(cancellations)


def is_short_circuited(nodes: Sequence[FlowNode]) -> bool:
    """Return whether a condition on job output cancelled a node and no end node succeeded, so no branch ran."""
    if not any(node.status == "CANCELLED" and "${" in (node.condition or "") for node in nodes):
        return False
    upstream_ids = {upstream_id for node in nodes for upstream_id in node.in_nodes or ()}
    return not any(node.status in _SUCCESS_STATUSES for node in nodes if node.id not in upstream_ids)


def find_handled_failures(siblings: Sequence[FlowNode], prefix: str = "") -> Iterator[str]:
    """Yield the full names of the FAILED jobs whose failure a conditional successor handles.

    One `all_success` successor fails the flow whatever the others do. An `all_done` successor handles nothing.
    """
    successors = defaultdict(list)
    for node in siblings:
        for upstream_id in node.in_nodes or ():
            successors[upstream_id].append(node)
    for node in siblings:
        if node.nodes is not None:
            yield from find_handled_failures(node.nodes, f"{prefix}{node.id}:")
        elif node.status == "FAILED":
            conditions = [(_get_status_condition(successor), successor.status) for successor in successors[node.id]]
            if all(condition != "all_success" for condition, _ in conditions) and any(
                condition in _HANDLING_CONDITIONS and status != "CANCELLED" for condition, status in conditions
            ):
                yield prefix + node.id


def _classify_cancellations(siblings: Sequence[FlowNode]) -> Iterator[bool]:
    """Yield, for each node that did not run to its end, whether a false condition is the cause."""
    nodes_by_id = {node.id: node for node in siblings}
    for node in siblings:
        if node.status == "CANCELLED":
            yield _has_false_condition(node, [nodes_by_id[key] for key in node.in_nodes or () if key in nodes_by_id])
        elif node.nodes is not None and node.status != "SKIPPED":
            yield from _classify_cancellations(node.nodes)
        elif node.status != "FAILED" and node.status not in _SUCCESS_STATUSES:
            yield False


def _has_false_condition(node: FlowNode, upstreams: Sequence[FlowNode]) -> bool:
    if any(upstream.status == "KILLED" for upstream in upstreams):
        # A branch inside an embedded flow also cancels the jobs after that flow, without selecting them.
        return False
    successes = [upstream.status in _SUCCESS_STATUSES for upstream in upstreams]
    is_status_condition_met = {
        "all_success": all(successes),
        "one_success": any(successes),
        "all_failed": not any(successes),
        "one_failed": not all(successes),
    }.get(_get_status_condition(node), True)
    if not is_status_condition_met:
        return True
    if "${" not in (node.condition or ""):
        return False
    cancel_time = node.end_time or 0
    ready_time = max((upstream.end_time or 0 for upstream in upstreams), default=cancel_time)
    return cancel_time - ready_time <= MAX_EVALUATION_DELAY_MILLISECONDS


def _get_status_condition(node: FlowNode) -> str:
    return node.condition_on_job_status or "all_success"
