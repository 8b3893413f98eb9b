"""The reader that fetches the related rows of a set of runs in bulk, and builds their records."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.errors import ScheduleError
from healthmon.model.runs import Origin, Role, Run, Task, TaskState
from healthmon.schedules import build_timetable
from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.catalog import DolphinSchedulerCatalog, get_workflow_key
from healthmon.sources.dolphinscheduler.rows import (
    TaskAttemptRow,
    WorkflowInstance,
    WorkflowInstanceRow,
    build_run_query,
    build_task_query,
    group_tasks_by_run,
)
from healthmon.sources.dolphinscheduler.run_builder import RUN_STATES, DolphinSchedulerRunBuilder, OutermostParentRun
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.dolphinscheduler.state_history import parse_command_history
from healthmon.sources.dolphinscheduler.task_graphs import TaskGraphCache
from healthmon.sources.id_queries import build_in_filter, read_max_id, split_into_chunks
from healthmon.sources.naive_times import StoredTimestamp, WallClock
from healthmon.sources.polling import Poll
from healthmon.utils.units import DAY, HOUR

_MAX_NESTING_DEPTH = 20
_RECENT_TASK_COUNT = 20_000
_UNKNOWN_PARENT = OutermostParentRun(None, Origin.TRIGGERED)


class DolphinSchedulerRunReader:
    def __init__(self, schema: DolphinSchedulerSchema, clock: WallClock, ui_url: str) -> None:
        self.schema, self.clock = schema, clock
        self.run_query, self.task_query = build_run_query(schema), build_task_query(schema)
        self._graphs = TaskGraphCache(schema)
        self.catalog = DolphinSchedulerCatalog(schema, clock, self._graphs, ui_url)
        self._builder = DolphinSchedulerRunBuilder(schema, clock, self.catalog, self._graphs)

    def search_tasks(self, poll: Poll[Any], runs: Sequence[WorkflowInstanceRow]) -> dict[int, list[TaskAttemptRow]]:
        """Return all task rows of `runs`, of any age, by run id. PostgreSQL indexes the task code, not the run id."""
        self._load_definitions(poll, runs, runs)
        connection, tasks = poll.connection, self.schema.tasks
        task_rows: list[TaskAttemptRow] = []
        for chunk in split_into_chunks(sorted(runs, key=lambda run: run.code or 0), 20):
            codes = [self._graphs[run.code, run.version].task_codes for run in chunk]
            index_filter = build_in_filter(tasks["task_code"], set().union(*codes))
            if not all(codes):  # a task graph is missing
                max_id = read_max_id(connection, tasks["id"])
                index_filter |= tasks["id"].between(max_id - _RECENT_TASK_COUNT, max_id)
            task_rows += self.task_query.read_rows(
                connection, index_filter, build_in_filter(tasks["process_instance_id"], [run.id for run in chunk])
            )
        return group_tasks_by_run(task_rows)

    def read_parent_ids(self, connection: sa.Connection, child_ids: Collection[int]) -> dict[int, int]:
        schema = self.schema
        links = [(schema.child_links, "process_instance_id"), (schema.dynamic_child_links, "sub_workflow_instance_id")]
        parents: dict[int, int] = {}
        for table, child in links:
            if table and (missing := [run_id for run_id in child_ids if run_id not in parents]):
                query = sa.select(table[child], table["parent_process_instance_id"])
                parents.update(connection.execute(query.where(build_in_filter(table[child], missing))).all())
        return parents

    def build_runs(self, poll: Poll[Any], instances: Sequence[WorkflowInstance]) -> dict[int, Run]:
        """Return the records of `instances` by id. An invalid row is skipped with a warning."""
        connection, now, rows = poll.connection, poll.now, list(map(attrgetter("row"), instances))
        self._load_definitions(poll, rows, (item.row for item in instances if item.tasks or item.row.command_param))
        parents = self._find_outermost_parents(connection, [row.id for row in rows if row.is_child])
        records = {}
        for row, instance in zip(rows, instances, strict=True):
            try:
                if row.code is None:
                    raise ValueError("the workflow code is NULL; expected an integer")
                run = self._builder.build_run(
                    poll, instance, self._resolve_fire_time(connection, row), parents.get(row.id)
                )
            except ValueError as error:
                poll.row_warnings.append(f"run {row.id} is skipped: {error}")
                continue
            if row.state not in RUN_STATES:
                poll.row_warnings.append(
                    f"run {row.id} counts as running: state is {row.state}, expected a known state code"
                )
            if run.tasks and any(_has_ambiguous_upstreams(task, now) for task in run.tasks):
                run = replace(
                    run, tasks=tuple(self._filter_failed_upstreams(connection, task, now) for task in run.tasks)
                )
            records[row.id] = run
        return records

    def _load_definitions(
        self, poll: Poll[Any], runs: Sequence[WorkflowInstanceRow], runs_needing_graphs: Iterable[WorkflowInstanceRow]
    ) -> None:
        run_ids = dict(map(attrgetter("code", "id"), runs))
        run_ids.pop(None, None)
        poll.require_workflows(list(map(get_workflow_key, run_ids)))
        if deleted := {code: run_id for code, run_id in run_ids.items() if code not in self.catalog.workflows}:
            self.catalog.add_deleted_workflows(poll.connection, deleted)
            poll.report_catalog(self.catalog.workflows.values())
        self._graphs.load_graphs(
            poll.connection, {(row.code, row.version) for row in runs_needing_graphs}, self.catalog.project_codes
        )

    def _find_outermost_parents(
        self, connection: sa.Connection, child_ids: Collection[int]
    ) -> dict[int, OutermostParentRun]:
        outermost = dict.fromkeys(child_ids, _UNKNOWN_PARENT)
        current_ancestors = {child: child for child in child_ids}
        for _ in range(_MAX_NESTING_DEPTH):
            if not current_ancestors:
                break
            links = self.read_parent_ids(connection, set(current_ancestors.values()))
            rows = {row.id: row for row in self.run_query.read_by_id(connection, set(links.values()))}
            parent_rows = {
                child: row
                for child, ancestor_id in current_ancestors.items()
                if (row := rows.get(links.get(ancestor_id, 0)))
            }
            for child, row in parent_rows.items():
                origin = parse_command_history(row.history_cmd, row.command_type, row.run_times).origin
                outermost[child] = OutermostParentRun(get_workflow_key(row.code), origin)
            current_ancestors = {child: row.id for child, row in parent_rows.items() if row.is_child}
        return outermost

    def _resolve_fire_time(self, connection: sa.Connection, row: WorkflowInstanceRow) -> float | None:
        """Return the fire time of `row`. If `schedule_time` is ambiguous under DST, resolve it with the schedule."""
        if row.schedule_time is None:
            return None
        first_time, second_time = _parse_ambiguous_time(self.clock, row.schedule_time)
        if first_time == second_time or not (schedule := self.catalog.get_schedule(row.code)):
            return first_time
        try:
            fire_times = {first_time, second_time}.intersection(
                build_timetable(schedule).list_times(first_time - 1, second_time)
            )
        except ScheduleError:
            return first_time
        if len(fire_times) < 2:
            return min(fire_times, default=first_time)
        runs = self.schema.runs
        earlier_runs_query = sa.select(runs["schedule_time"]).where(
            runs["process_definition_code"] == row.code, runs["id"] < row.id
        )
        recent_schedule_times = connection.scalars(earlier_runs_query.order_by(runs["id"].desc()).limit(100)).all()
        return second_time if row.schedule_time in recent_schedule_times else first_time

    def _filter_failed_upstreams(self, connection: sa.Connection, task: Task, now: float) -> Task:
        """Return `task` with only the upstreams whose latest run was unsuccessful when it ended, if there are any."""
        if not _has_ambiguous_upstreams(task, now):
            return task
        runs = self.schema.runs
        is_started_later = self.schema.build_min_time_filter(
            runs["start_time"], self.clock.format_timestamp((task.ended or now) + 1)
        )
        latest_run_query = sa.select(runs["state"], runs["run_times"]).where(
            ~is_started_later | (runs["run_times"] > 1)
        )
        failed_upstreams = []
        for upstream in task.upstreams:
            query = (
                latest_run_query.where(runs["process_definition_code"] == int(upstream))
                .order_by(runs["id"].desc())
                .limit(1)
            )
            latest_run = connection.execute(query).first()
            if latest_run and (latest_run[0] in (db.FAILURE, db.STOP, db.PAUSE) or (latest_run[1] or 1) > 1):
                failed_upstreams.append(upstream)
        return replace(task, upstreams=tuple(failed_upstreams) or task.upstreams)


@lru_cache(maxsize=1024)  # thousands of runs share one fire time
def _parse_ambiguous_time(clock: WallClock, stored: StoredTimestamp) -> tuple[float, float]:
    first_time = clock.parse_timestamp(stored)
    return first_time, clock.parse_timestamp(stored, first_time + HOUR)


def _has_ambiguous_upstreams(task: Task, now: float) -> bool:
    is_blocked_wait = task.state is TaskState.BLOCKED and task.role is Role.WAIT
    return is_blocked_wait and len(task.upstreams) > 1 and (task.ended or now) > now - DAY
