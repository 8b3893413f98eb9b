"""A single scan of the task table for the history load, aggregated by run in the database."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import starmap
from operator import itemgetter

import sqlalchemy as sa

from healthmon.model.base import Record
from healthmon.model.runs import Role
from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.rows import (
    ROLES_BY_TASK_TYPE,
    TaskAttemptRow,
    WorkflowInstanceRow,
    group_tasks_by_run,
)
from healthmon.sources.dolphinscheduler.run_reader import DolphinSchedulerRunReader
from healthmon.sources.id_queries import Range, build_in_filter, build_range_filter, merge_ranges, read_max_id
from healthmon.sources.naive_times import StoredTimestamp
from healthmon.utils.units import HOUR

SLICE_SIZE = 50_000  # task ids in one statement
_CLOCK_MARGIN_SECONDS = 2 * HOUR  # allows for clock skew and backward clock steps


class _TaskSliceAggregate(Record, frozen=True):
    """The aggregated task rows of one run in one slice of ids."""

    run_id: int
    min_id: int
    max_id: int
    task_count: int
    linked_count: int  # tasks that wait for or run other workflows
    irregular_count: int  # rows other than an uncached success at the first attempt
    first_work_start_time: StoredTimestamp | None
    last_wait_end_time: StoredTimestamp | None


class TaskTableScanner:
    def __init__(self, reader: DolphinSchedulerRunReader) -> None:
        self._reader = reader
        tasks = self._tasks = reader.schema.tasks
        self._is_linked = tasks["task_type"].in_(list(ROLES_BY_TASK_TYPE))
        is_wait_task = tasks["task_type"].in_(
            [task_type for task_type, role in ROLES_BY_TASK_TYPE.items() if role is Role.WAIT]
        )
        is_first_attempt_success = sa.and_(
            tasks["state"] == db.SUCCESS,
            tasks["flag"] == 1,
            tasks["retry_times"] == 0,
            *([tasks["is_cache"].is_distinct_from(1)] if tasks.has_column("is_cache") else []),
        )
        self._aggregate_query = sa.select(
            tasks["process_instance_id"],
            sa.func.min(tasks["id"]),
            sa.func.max(tasks["id"]),
            sa.func.count(),
            sa.func.count(sa.case((self._is_linked, 1))),
            sa.func.count() - sa.func.count(sa.case((is_first_attempt_success, 1))),
            sa.func.min(sa.case((is_wait_task, sa.null()), else_=tasks["start_time"])),
            sa.func.max(sa.case((is_wait_task, tasks["end_time"]))),
        ).group_by(tasks["process_instance_id"])
        self._aggregates: defaultdict[int, list[_TaskSliceAggregate]] = defaultdict(list)
        self._max_scanned_id: int | None = None
        self._min_scanned_id = 0  # the lowest id that has been aggregated
        self._last_slice_bounds: tuple[float, float] = (math.inf, math.inf)  # highest run id, first submit time

    def read_tasks(
        self, connection: sa.Connection, runs: Sequence[WorkflowInstanceRow], timed_run_ids: set[int]
    ) -> tuple[dict[int, list[TaskAttemptRow]], dict[int, int]]:
        """Return, by run id, the task rows needed to build `runs`, and the count of successful tasks not fetched.

        Successive calls must pass runs in descending order of id. All rows are fetched for `timed_run_ids`.
        """
        if not runs:
            return {}, {}
        self._extend_scan(connection, runs)
        aggregates_to_fetch: list[_TaskSliceAggregate] = []
        succeeded_counts: dict[int, int] = {}
        for row in runs:
            aggregates = self._aggregates.pop(row.id, None)
            if not aggregates:
                continue
            if (
                row.state != db.SUCCESS
                or row.run_times > 1
                or row.id in timed_run_ids
                or _is_aggregate_insufficient(aggregates)
            ):
                aggregates_to_fetch += aggregates
                continue
            succeeded_counts[row.id] = 0
            for aggregate in aggregates:
                succeeded_counts[row.id] += aggregate.task_count - aggregate.linked_count
                if aggregate.linked_count:
                    aggregates_to_fetch.append(aggregate)
        return group_tasks_by_run(
            self._fetch_task_rows(connection, aggregates_to_fetch, succeeded_counts)
        ), succeeded_counts

    def _extend_scan(self, connection: sa.Connection, runs: Sequence[WorkflowInstanceRow]) -> None:
        """Aggregate new task rows, then older slices until one precedes all `runs` in both run id and time."""
        ids = self._tasks["id"]
        table_max_id = read_max_id(connection, ids)
        if self._max_scanned_id is None:
            self._min_scanned_id = table_max_id + 1
        elif table_max_id > self._max_scanned_id:
            self._aggregate_slice(connection, self._max_scanned_id + 1, table_max_id)
        self._max_scanned_id = table_max_id
        oldest_run = min(runs, key=lambda row: row.id)
        submit_time = self._parse_time(oldest_run.command_start_time or oldest_run.start_time)
        while not (
            self._last_slice_bounds[0] < oldest_run.id
            and self._last_slice_bounds[1] < submit_time - _CLOCK_MARGIN_SECONDS
        ):
            if not (max_id := read_max_id(connection, ids, below=self._min_scanned_id)):
                return
            self._min_scanned_id = max_id - SLICE_SIZE + 1
            first_time_query = (
                sa.select(self._tasks["submit_time"]).where(ids >= self._min_scanned_id).order_by(ids).limit(1)
            )
            self._last_slice_bounds = (
                self._aggregate_slice(connection, self._min_scanned_id, max_id),
                self._parse_time(connection.scalar(first_time_query)),
            )

    def _aggregate_slice(self, connection: sa.Connection, min_id: int, max_id: int) -> int:
        """Aggregate the task rows from `min_id` to `max_id`, and return the highest run id among them."""
        rows = connection.execute(self._aggregate_query.where(self._tasks["id"].between(min_id, max_id))).all()
        for aggregate in starmap(_TaskSliceAggregate, rows):
            self._aggregates[aggregate.run_id].append(aggregate)
        return max(filter(None, map(itemgetter(0), rows)), default=0)

    def _fetch_task_rows(
        self, connection: sa.Connection, aggregates: list[_TaskSliceAggregate], succeeded_counts: Container[int]
    ) -> Iterable[TaskAttemptRow]:
        """Return the task rows of `aggregates`; for runs in `succeeded_counts`, only the WAIT and CHILD tasks."""
        slices = defaultdict(list)
        for aggregate in aggregates:
            slices[aggregate.min_id // SLICE_SIZE].append(aggregate)
        rows_by_id: dict[int, TaskAttemptRow] = {}
        run_id_column = self._tasks["process_instance_id"] + 0
        for group in slices.values():
            ranges: list[Range] = merge_ranges(
                ((aggregate.min_id, aggregate.max_id) for aggregate in group), max_gap=100, max_ranges=40
            )
            all_rows_filter = build_in_filter(
                run_id_column, {aggregate.run_id for aggregate in group if aggregate.run_id not in succeeded_counts}
            )
            linked_rows_filter = (
                build_in_filter(
                    run_id_column, {aggregate.run_id for aggregate in group if aggregate.run_id in succeeded_counts}
                )
                & self._is_linked
            )
            rows = self._reader.task_query.read_rows(
                connection, build_range_filter(self._tasks["id"], ranges), all_rows_filter | linked_rows_filter
            )
            rows_by_id.update((task.id, task) for task in rows)
        return rows_by_id.values()

    def _parse_time(self, value: StoredTimestamp | None) -> float:
        return self._reader.clock.try_parse_timestamp(value) or math.inf


def _is_aggregate_insufficient(aggregates: Sequence[_TaskSliceAggregate]) -> bool:
    """Return whether all rows are needed: a task is irregular, or work overlaps a wait and shortens its interval."""
    if len(aggregates) == 1 and not aggregates[0].linked_count:  # most runs: one slice, and no wait
        return aggregates[0].irregular_count > 0
    if any(aggregate.irregular_count for aggregate in aggregates):
        return True
    wait_end_times = [
        str(aggregate.last_wait_end_time) for aggregate in aggregates if aggregate.last_wait_end_time
    ]  # MySQL's zero date is a str
    if not wait_end_times:
        return False
    last_wait_end_time = max(wait_end_times)
    return any(
        str(aggregate.first_work_start_time) < last_wait_end_time
        for aggregate in aggregates
        if aggregate.first_work_start_time
    )
