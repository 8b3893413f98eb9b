"""The parser of serialized DAGs.

Only named fields are decoded, because templated arguments can contain secrets.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from healthmon.model.base import Record
from healthmon.model.runs import Role
from healthmon.model.workflows import Link, LinkKind
from healthmon.sources.airflow import timetables
from healthmon.sources.airflow.timetables import DagTimetable
from healthmon.sources.decompression import decompress_data
from healthmon.sources.run_summary import find_descendants
from healthmon.utils.units import DAY

MAX_UNZIPPED_BYTES = 64 * 2**20

# A task with one of these trigger rules cannot run after any upstream task has failed.
_STRICT_RULES = ("all_success", "none_failed", "none_failed_min_one_success", "none_failed_or_skipped")


class DagDefinition(Record, frozen=True):
    timetable: DagTimetable | None = None
    links: tuple[Link, ...] = ()
    roles: Mapping[str, tuple[Role, tuple[str, ...]]] = {}  # role and upstream DAGs of WAIT and CHILD tasks
    handled_task_ids: frozenset[str] = frozenset()  # tasks whose failure need not fail the run
    rescheduled_task_ids: frozenset[str] = frozenset()  # sensors whose row covers only their last poke
    parse_error: str = ""


class _SerializedOperator(msgspec.Struct):
    task_id: str = ""
    downstream_task_ids: list[str] = []
    trigger_rule: Any = None
    is_teardown: bool | None = None
    on_failure_fail_dagrun: bool | None = None
    reschedule: Any = None
    mode: Any = None
    external_dag_id: Any = None
    wait_for_completion: Any = None
    start_date: Any = None
    end_date: Any = None
    partial_kwargs: "_SerializedOperator | None" = None  # a mapped task's arguments
    wrapped: "_SerializedOperator | None" = msgspec.field(default=None, name="__var")

    def get_argument(self, name: str) -> Any:
        return _unwrap_value(getattr(self.partial_kwargs, name, None) or getattr(self, name))

    @property
    def is_rescheduled(self) -> bool:
        return bool(self.reschedule) or self.get_argument("mode") == "reschedule"

    @property
    def is_relevant_to_run_state(self) -> bool:
        return not self.get_argument("is_teardown") or bool(self.get_argument("on_failure_fail_dagrun"))


class _SerializedDependency(msgspec.Struct):
    source: Any = None
    target: Any = None
    dependency_type: str = ""
    dependency_id: str | None = None


class _SerializedDag(msgspec.Struct):
    tasks: list[_SerializedOperator] = []
    dag_dependencies: list[_SerializedDependency] = []
    timetable: dict[str, Any] | None = None
    schedule_interval: Any = msgspec.field(default_factory=lambda: {"__var": DAY})
    timezone: str | int = "UTC"
    start_date: float | None = None
    end_date: float | None = None


class _SerializedDagDocument(msgspec.Struct):
    dag: _SerializedDag


def parse_definition(dag_id: str, text: str | None, compressed: bytes | None) -> DagDefinition:
    """Parse one `serialized_dag` row. An invalid document gives an unknown schedule and sets `parse_error`."""
    try:
        dag = msgspec.json.decode(
            text or "" if compressed is None else decompress_data(compressed, MAX_UNZIPPED_BYTES),
            type=_SerializedDagDocument,
        ).dag
        return _build_definition(dag_id, dag)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        message = f"DAG {dag_id!r}: cannot parse its serialized_dag row, so misfire detection is disabled: {error}"
        return DagDefinition(timetables.build_unknown_timetable("unreadable"), parse_error=message)


def _build_definition(dag_id: str, dag: _SerializedDag) -> DagDefinition:
    tasks = {task.task_id: task for task in (entry.wrapped or entry for entry in dag.tasks)}
    links: dict[Link, None] = {}
    roles = {}
    for kind, other_dag_id, task in _iter_dependencies(dag_id, dag, tasks):
        static_dag_ids = (other_dag_id,) if isinstance(other_dag_id, str) and "{{" not in other_dag_id else ()
        links.update({Link(kind, key): None for key in static_dag_ids})
        if kind is LinkKind.WAITS_FOR:
            roles[task.task_id] = (Role.WAIT, static_dag_ids)
        elif task.get_argument("wait_for_completion") in (True, "True"):
            roles[task.task_id] = (Role.CHILD, static_dag_ids)
    return DagDefinition(
        timetable=_build_timetable(dag, list(tasks.values())),
        links=tuple(links),
        roles=roles,
        handled_task_ids=frozenset(tasks.keys() - _find_fatal_tasks(tasks)),
        rescheduled_task_ids=frozenset(name for name, task in tasks.items() if task.is_rescheduled),
    )


def _iter_dependencies(
    dag_id: str, dag: _SerializedDag, tasks: Mapping[str, _SerializedOperator]
) -> Iterator[tuple[LinkKind, Any, _SerializedOperator]]:
    for dependency in dag.dag_dependencies:
        if task := tasks.get(dependency.dependency_id or ""):
            if dependency.dependency_type == "sensor" and dependency.source != dag_id:
                yield LinkKind.WAITS_FOR, dependency.source, task
            elif dependency.dependency_type == "trigger" and dependency.target != dag_id:
                yield LinkKind.STARTS, dependency.target, task
    for task in tasks.values():  # Airflow 2 omits mapped sensors from `dag_dependencies`
        if task.partial_kwargs and task.partial_kwargs.external_dag_id not in (None, dag_id):
            yield LinkKind.WAITS_FOR, task.partial_kwargs.external_dag_id, task


def _build_timetable(dag: _SerializedDag, tasks: Sequence[_SerializedOperator]) -> DagTimetable | None:
    if dag.timetable:
        timetable = timetables.parse_timetable(dag.timetable)
    else:
        timetable = timetables.parse_schedule_interval(dag.schedule_interval, timetables.decode_timezone(dag.timezone))
    start_dates = [date for date in (dag.start_date, *(task.get_argument("start_date") for task in tasks)) if date]
    end_dates = [task.get_argument("end_date") for task in tasks]
    end = max([*end_dates, dag.end_date or 0]) if end_dates and all(end_dates) else dag.end_date
    return timetable and timetable.apply_bounds(min(start_dates, default=None), end)


def _find_fatal_tasks(tasks: Mapping[str, _SerializedOperator]) -> set[str]:
    """Return the tasks whose failure always propagates to a leaf task.

    Only leaf tasks determine a run's state, and teardown tasks do not count as leaves.
    """
    parent_counts = Counter(child for task in tasks.values() for child in task.downstream_task_ids)
    required_parents: defaultdict[str, list[str]] = defaultdict(list)
    leaves = set()
    for name, task in tasks.items():
        children = [tasks[child] for child in task.downstream_task_ids if child in tasks]
        if task.is_relevant_to_run_state and not any(child.is_relevant_to_run_state for child in children):
            leaves.add(name)
        for child in children:
            rule = child.get_argument("trigger_rule") or "all_success"
            if rule in _STRICT_RULES or (rule == "one_success" and parent_counts[child.task_id] == 1):
                required_parents[child.task_id].append(name)
    return leaves | find_descendants(required_parents, leaves)


def _unwrap_value(value: Any) -> Any:
    return value.get("__var") if isinstance(value, dict) else value
