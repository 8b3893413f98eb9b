"""Detection of changed runs, which reads only new rows and the rows that can still change."""

from collections.abc import Collection, Sequence

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.rows import (
    TaskAttemptRow,
    WorkflowInstance,
    WorkflowInstanceRow,
    group_tasks_by_run,
)
from healthmon.sources.dolphinscheduler.run_reader import DolphinSchedulerRunReader
from healthmon.sources.id_queries import (
    Range,
    build_id_filter,
    build_in_filter,
    build_range_filter,
    merge_ranges,
    split_into_chunks,
)
from healthmon.sources.polling import Poll, RoundRobinQueue, RowId
from healthmon.utils.units import MINUTE

_CLOCK_SKEW = 2 * MINUTE
_MAX_UNSUCCESSFUL_RUNS = 2000
_MAX_FAILED_TASKS = 250
_ROUND_ROBIN_BATCH_SIZE = 25


class DolphinSchedulerState(msgspec.Struct, omit_defaults=True):
    task_id_ranges: list[Range] = []  # they cover the tasks of the tracked runs, as no index finds a run's tasks
    # A user can modify these runs and tasks without adding a row. Only the highest ids are kept.
    unsuccessful_run_ids: set[int] = set()
    failed_task_ids: set[int] = set()


class DolphinSchedulerChangeDetector:
    def __init__(self, reader: DolphinSchedulerRunReader) -> None:
        self._reader = reader
        self._runs, self._tasks = reader.schema.runs, reader.schema.tasks
        self._task_ids_by_run: dict[int, list[int]] = {}  # of unsuccessful runs, to avoid a task search at a rerun
        self._run_queue, self._task_queue = RoundRobinQueue[int](), RoundRobinQueue[int]()
        self._restarts: set[tuple[int, int]] = set()

    def read_instances(self, poll: Poll[DolphinSchedulerState], run_ids: Collection[RowId]) -> list[WorkflowInstance]:
        """Return the runs in `run_ids` with their tasks. A tracked run that has not changed is its cached object."""
        cached_rows, resumed_rows, other_rows = [], [], []
        for row in self._reader.run_query.read_by_id(poll.connection, run_ids):
            tracked = poll.tracked_runs.get(row.id)
            if tracked and tracked.cache and tracked.cache.row.code == row.code:
                cached_rows.append(row)
            elif tracked and tracked.details and not tracked.cache:
                resumed_rows.append(row)
            else:
                other_rows.append(row)
        resumed_tasks, other_tasks = self._read_tasks_in_ranges(poll, resumed_rows), self._find_tasks(poll, other_rows)
        return [
            *self._reread_changeable_tasks(poll, cached_rows),
            *(WorkflowInstance(row, resumed_tasks.get(row.id, ())) for row in resumed_rows),
            *(WorkflowInstance(row, other_tasks.get(row.id, ()), poll.now) for row in other_rows),
        ]

    def read_changed_instances(
        self, poll: Poll[DolphinSchedulerState], rechecked: Sequence[WorkflowInstance]
    ) -> list[WorkflowInstance]:
        """Return `rechecked`, the new runs, and the runs that have new tasks or that a user has modified."""
        new_rows = poll.read_unseen_rows(self._reader.run_query)
        new_tasks = group_tasks_by_run(poll.read_unseen_rows(self._reader.task_query))
        instances = {row.id: WorkflowInstance(row, (), poll.now) for row in new_rows}
        instances |= {instance.row.id: instance for instance in rechecked}
        # A streaming task belongs to no run.
        run_ids = {*filter(None, new_tasks), *self._find_modified_runs(poll)} - instances.keys()
        while run_ids:  # include the parents, which can restart a child without a new row
            reopened = {instance.row.id: instance for instance in self.read_instances(poll, run_ids)}
            instances |= reopened
            child_ids = [run_id for run_id, instance in reopened.items() if instance.row.is_child]
            run_ids = set(self._reader.read_parent_ids(poll.connection, child_ids).values()) - instances.keys()
        for run_id in new_tasks.keys() & instances.keys():
            tasks = {task.id: task for task in (*instances[run_id].tasks, *new_tasks[run_id])}
            instances[run_id] = replace(instances[run_id], tasks=list(tasks.values()), change_time=poll.now)
        return [instances[run_id] for run_id in sorted(instances)]

    def record_outcome(self, state: DolphinSchedulerState, instance: WorkflowInstance, is_tracked: bool) -> None:
        """Keep the ids of `instance` and its failed tasks if it is unsuccessful and no longer tracked."""
        row = instance.row
        if not is_tracked and (row.state == db.FAILURE or (row.state == db.STOP and instance.tasks)):
            state.unsuccessful_run_ids.add(row.id)
            self._task_ids_by_run[row.id] = [task.id for task in instance.tasks]
            state.failed_task_ids.update(
                task.id for task in instance.tasks if task.state in (db.FAILURE, db.KILL) and task.flag
            )
        elif row.id in state.unsuccessful_run_ids:
            state.unsuccessful_run_ids.remove(row.id)

    def forget_task_ids(self, state: DolphinSchedulerState) -> None:
        """Discard the known task ids, which a restore or a downtime has made invalid or incomplete."""
        state.task_id_ranges, self._task_ids_by_run = [], {}

    def update_state(self, poll: Poll[DolphinSchedulerState]) -> None:
        state, tracked_runs = poll.state, poll.tracked_runs.values()
        ranges = [(task.id, task.id) for tracked in tracked_runs if tracked.cache for task in tracked.cache.tasks]
        has_unread_runs = not all(tracked.cache for tracked in tracked_runs)
        state.task_id_ranges = merge_ranges(ranges + (state.task_id_ranges if has_unread_runs else []), max_gap=100)
        state.unsuccessful_run_ids = set(sorted(state.unsuccessful_run_ids)[-_MAX_UNSUCCESSFUL_RUNS:])
        state.failed_task_ids = set(sorted(state.failed_task_ids)[-_MAX_FAILED_TASKS:])
        for run_id in self._task_ids_by_run.keys() - state.unsuccessful_run_ids:
            del self._task_ids_by_run[run_id]

    def _reread_changeable_tasks(
        self, poll: Poll[DolphinSchedulerState], rows: Sequence[WorkflowInstanceRow]
    ) -> list[WorkflowInstance]:
        """Return the cached instance of each of `rows`, or a copy if its row or one of its tasks has changed."""
        pairs: list[tuple[WorkflowInstanceRow, WorkflowInstance]] = [(row, poll.get_cache(row.id)) for row in rows]
        stale_ids = {
            task.id
            for row, cached in pairs
            for task in cached.tasks
            # A restart can supersede or reuse any task row.
            if (task.state != db.SUCCESS and task.flag != 0) or (row.run_times > 1 and row != cached.row)
        }
        current = {task.id: task for task in self._reader.task_query.read_by_id(poll.connection, stale_ids)}
        instances = []
        for row, cached in pairs:
            tasks = [
                current.get(task.id, task) for task in cached.tasks if task.id in current or task.id not in stale_ids
            ]
            instances.append(
                cached if (row, tasks) == (cached.row, list(cached.tasks)) else replace(cached, row=row, tasks=tasks)
            )
        return instances

    def _read_tasks_in_ranges(
        self, poll: Poll[DolphinSchedulerState], rows: Sequence[WorkflowInstanceRow]
    ) -> dict[int, list[TaskAttemptRow]]:
        """Return the tasks of `rows` in `task_id_ranges`, by run id. Their later tasks are read as new rows."""
        run_filter = build_in_filter(self._tasks["process_instance_id"], [row.id for row in rows])
        return group_tasks_by_run(
            task
            for ranges in split_into_chunks(poll.state.task_id_ranges if rows else [], 50)
            for task in self._reader.task_query.read_rows(
                poll.connection, build_range_filter(self._tasks["id"], ranges), run_filter
            )
        )

    def _find_tasks(
        self, poll: Poll[DolphinSchedulerState], rows: Sequence[WorkflowInstanceRow]
    ) -> dict[int, list[TaskAttemptRow]]:
        """Return the tasks of `rows` by run id: by their ids if those are known, or else by a search."""
        known_ids = [task_id for row in rows for task_id in self._task_ids_by_run.get(row.id, ())]
        tasks = self._reader.search_tasks(poll, [row for row in rows if row.id not in self._task_ids_by_run])
        return tasks | group_tasks_by_run(self._reader.task_query.read_by_id(poll.connection, known_ids))

    def _find_modified_runs(self, poll: Poll[DolphinSchedulerState]) -> set[int]:
        """Return the ids of finished runs that a user has modified, but that have no new task row yet."""
        runs, tasks, reader, connection = self._runs, self._tasks, self._reader, poll.connection
        is_recent = reader.schema.build_min_time_filter(
            runs["start_time"], reader.clock.format_timestamp(poll.cursor.read_until - _CLOCK_SKEW)
        )
        query = sa.select(runs["id"], runs["run_times"]).where(is_recent, runs["run_times"] > 1)
        restarts = {(run_id, run_times) for run_id, run_times in connection.execute(query)}
        modified_ids = {run_id for run_id, _ in restarts - self._restarts}
        self._restarts = restarts
        poll.require_workflows(())
        if not poll.is_catalog_fresh:  # lookups by id are expensive, so they run only with a catalog refresh
            return modified_ids
        if ids := _select_ids_to_recheck(self._run_queue, poll.state.unsuccessful_run_ids):
            has_left_failed_state = runs["state"].not_in((db.FAILURE, db.STOP))
            modified_ids.update(
                connection.scalars(sa.select(runs["id"]).where(build_id_filter(runs["id"], ids), has_left_failed_state))
            )
        if ids := _select_ids_to_recheck(self._task_queue, poll.state.failed_task_ids):
            forced_success_query = sa.select(tasks["id"], tasks["process_instance_id"]).where(
                tasks["state"] == db.FORCED_SUCCESS
            )
            for task_id, run_id in connection.execute(forced_success_query.where(build_id_filter(tasks["id"], ids))):
                poll.state.failed_task_ids.remove(task_id)
                modified_ids.add(run_id)
        return modified_ids


def _select_ids_to_recheck(queue: RoundRobinQueue[int], ids: set[int]) -> list[int]:
    """Return the highest of `ids`, and a round-robin batch of the others."""
    sorted_ids, size = sorted(ids), _ROUND_ROBIN_BATCH_SIZE
    return queue.get_next_batch(sorted_ids[:-size], size) + sorted_ids[-size:]
