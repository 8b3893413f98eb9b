"""The cache of the task graph of each workflow version."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from healthmon.model.runs import Role
from healthmon.model.workflows import Link, LinkKind
from healthmon.sources.dolphinscheduler.rows import ROLES_BY_TASK_TYPE
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.id_queries import build_in_filter, split_into_chunks
from healthmon.sources.run_summary import find_descendants
from healthmon.utils.units import MINUTE

WorkflowVersion = tuple[int, int]  # a workflow's code and version

_START_TASKS_ONLY, _START_TASKS_AND_UPSTREAM = 0, 1  # values of `task_depend_type`
_FAILING_TIMEOUT_STRATEGIES = (1, 2)  # values of `timeout_notify_strategy`
_BRANCH_TASK_TYPES = ("CONDITIONS", "SWITCH")


class TaskGraphNode(NamedTuple):
    type: str = ""
    enabled: bool = True
    timeout: float | None = None  # seconds after which the scheduler fails the task
    upstreams: tuple[str, ...] = ()
    has_invalid_parameters: bool = False


_DEFAULT_NODE = TaskGraphNode()


class WorkflowTaskGraph:
    def __init__(self, edges: Iterable[tuple[int, int]] = (), nodes: Mapping[int, TaskGraphNode] | None = None) -> None:
        self._edges = tuple(edges)  # a root has an edge from 0
        self._nodes = nodes or {}  # only nodes that differ from `_DEFAULT_NODE`

    @property
    def task_codes(self) -> set[int]:
        return {task for _, task in self._edges}

    @property
    def links(self) -> tuple[Link, ...]:
        links = {
            Link(LinkKind.WAITS_FOR if ROLES_BY_TASK_TYPE[node.type] is Role.WAIT else LinkKind.CONTAINS, upstream)
            for node in self._nodes.values()
            if node.enabled
            for upstream in node.upstreams
        }
        return tuple(sorted(links, key=lambda link: (link.kind, link.workflow)))

    def list_invalid_tasks(self) -> list[int]:
        """Return the codes of the tasks whose upstream workflows cannot be parsed."""
        return [code for code, node in self._nodes.items() if node.has_invalid_parameters]

    def get_node(self, code: int) -> TaskGraphNode:
        return self._nodes.get(code, _DEFAULT_NODE)

    def find_failure_handlers(self, code: int) -> list[int]:
        """Return the codes of the enabled CONDITIONS tasks that select a branch after task `code` fails."""
        nodes = ((child, self.get_node(child)) for child in self._downstream.get(code, ()))
        return [child for child, node in nodes if node.type == "CONDITIONS" and node.enabled]

    def compute_scope(self, start_codes: Collection[int], depend_type: int | None) -> set[int]:
        """Return the codes of the tasks that a run covers when it starts from `start_codes`."""
        if depend_type == _START_TASKS_ONLY:
            return set(start_codes)
        return find_descendants(
            self._upstream if depend_type == _START_TASKS_AND_UPSTREAM else self._downstream, start_codes
        ) | {*start_codes}

    def count_blocked_tasks(
        self, failed_codes: Collection[int], codes_with_rows: Collection[int], scope: set[int] | None
    ) -> int:
        """Count the tasks that are not in `codes_with_rows` because a task in `failed_codes` blocked them."""
        pending_codes = (self.task_codes if scope is None else scope).difference(
            codes_with_rows, self._find_skipped_tasks(codes_with_rows, failed_codes)
        )
        edges = {code: pending_codes.intersection(children) for code, children in self._downstream.items()}
        return sum(self.get_node(code).enabled for code in find_descendants(edges, failed_codes))

    def _find_skipped_tasks(self, codes_with_rows: Collection[int], failed_codes: Collection[int]) -> set[int]:
        """Return the unselected branches of each evaluated branch task, and the tasks reachable only through them."""
        skipped: set[int] = set()
        for code, node in self._nodes.items():
            branches = self._downstream.get(code, ())
            is_branch_selected = node.type == "CONDITIONS" or (node.type == "SWITCH" and code not in failed_codes)
            if is_branch_selected and any(branch in codes_with_rows for branch in branches):
                skipped.update(branch for branch in branches if branch not in codes_with_rows)
        remaining_codes = find_descendants(self._downstream, skipped) - skipped
        while unreachable_codes := {code for code in remaining_codes if skipped.issuperset(self._upstream[code])}:
            skipped |= unreachable_codes
            remaining_codes -= unreachable_codes
        return skipped

    @cached_property
    def _downstream(self) -> dict[int, list[int]]:
        return _build_adjacency_list(self._edges)

    @cached_property
    def _upstream(self) -> dict[int, list[int]]:
        return _build_adjacency_list((downstream_code, upstream_code) for upstream_code, downstream_code in self._edges)


_EMPTY_GRAPH = WorkflowTaskGraph()


class TaskGraphCache:
    def __init__(self, schema: DolphinSchedulerSchema) -> None:
        self._edges = schema.edge_log
        self._edge_query = _build_edge_query(schema)
        self._graphs: dict[WorkflowVersion, WorkflowTaskGraph] = {}

    def __getitem__(self, version: WorkflowVersion) -> WorkflowTaskGraph:
        return self._graphs.get(version, _EMPTY_GRAPH)

    def evict_workflows(self, codes: Collection[int]) -> None:
        if codes:
            self._graphs = {version: graph for version, graph in self._graphs.items() if version[0] not in codes}

    def load_graphs(
        self, connection: sa.Connection, versions: Iterable[WorkflowVersion], project_codes: Mapping[int, int]
    ) -> None:
        """Load the `versions` that are not cached. On PostgreSQL the only index starts with the project code."""
        missing = {version for version in versions if version not in self._graphs and version[0] in project_codes}
        for chunk in split_into_chunks(sorted(missing, key=lambda version: (project_codes[version[0]], version)), 500):
            query = self._edge_query.where(
                build_in_filter(self._edges["project_code"], {project_codes[code] for code, _ in chunk}),
                build_in_filter(self._edges["process_definition_code"], {code for code, _ in chunk}),
                build_in_filter(
                    self._edges["process_definition_version"], {version_number or 0 for _, version_number in chunk}
                ),
            )
            rows_by_version = defaultdict(list)
            for row in connection.execute(query).all():
                rows_by_version[row[0], row[1]].append(row)
            self._graphs.update((version, self._build_graph(rows_by_version[version])) for version in chunk)

    def _build_graph(self, rows: Sequence[Sequence[Any]]) -> WorkflowTaskGraph:
        edges, nodes = [], {}
        for _, _, upstream_code, code, task_type, flag, timeout, parameters in rows:
            edges.append((upstream_code, code))
            if task_type in ROLES_BY_TASK_TYPE or task_type in _BRANCH_TASK_TYPES or flag == 0 or timeout:
                node = TaskGraphNode(task_type, flag != 0, timeout * MINUTE if timeout else None)
                try:
                    upstreams = (
                        _parse_upstreams(ROLES_BY_TASK_TYPE[task_type], json.loads(parameters)) if parameters else ()
                    )
                    nodes[code] = node._replace(upstreams=upstreams)
                except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError):
                    nodes[code] = node._replace(has_invalid_parameters=True)
        return WorkflowTaskGraph(edges, nodes)


def _build_edge_query(schema: DolphinSchedulerSchema) -> sa.Select[*tuple[Any, ...]]:
    edges, tasks = schema.edge_log, schema.task_log
    join_condition = sa.and_(tasks["code"] == edges["post_task_code"], tasks["version"] == edges["post_task_version"])
    fails_on_timeout = sa.and_(
        tasks["timeout_flag"] == 1, tasks["timeout_notify_strategy"].in_(_FAILING_TIMEOUT_STRATEGIES)
    )
    return sa.select(
        edges["process_definition_code"],
        edges["process_definition_version"],
        edges["pre_task_code"],
        edges["post_task_code"],
        tasks["task_type"],
        tasks["flag"],
        sa.case((fails_on_timeout, tasks["timeout"])),
        # The parameters of other task types contain scripts and credentials, and are never selected.
        sa.case((tasks["task_type"].in_(list(ROLES_BY_TASK_TYPE)), tasks["task_params"])),
    ).select_from(edges.table_clause.outerjoin(tasks.table_clause, join_condition))


def _parse_upstreams(role: Role, parameters: dict[str, Any]) -> tuple[str, ...]:
    if role is Role.CHILD:
        return (str(int(parameters.get("workflowDefinitionCode") or parameters["processDefinitionCode"])),)
    dependence = parameters["dependence"]
    if isinstance(dependence, str):
        dependence = json.loads(dependence)
    groups = dependence.get("dependTaskList") or ()
    return tuple(
        dict.fromkeys(str(int(item["definitionCode"])) for group in groups for item in group["dependItemList"])
    )


def _build_adjacency_list(edges: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    adjacency_list: dict[int, list[int]] = {}
    for source, target in edges:
        adjacency_list.setdefault(source, []).append(target)
    return adjacency_list
