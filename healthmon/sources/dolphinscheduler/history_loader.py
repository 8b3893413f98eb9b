"""The incremental history loader, which reads open runs and the last day first, then older runs."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.catalog import get_workflow_key
from healthmon.sources.dolphinscheduler.rows import WorkflowInstance, WorkflowInstanceRow
from healthmon.sources.dolphinscheduler.run_reader import DolphinSchedulerRunReader
from healthmon.sources.dolphinscheduler.task_scanner import TaskTableScanner
from healthmon.sources.id_queries import Condition, read_max_id
from healthmon.sources.naive_times import StoredTimestamp
from healthmon.sources.polling import HistoryLoad, HistoryPage, Poll
from healthmon.utils.units import HOUR

BLOCK_SIZE = 5000  # the number of run ids that are counted and loaded together
_IDS_PER_COUNT_QUERY = 40 * BLOCK_SIZE
_RECENT_WINDOW_SECONDS = 26 * HOUR
_RUNS_PER_BATCH = 20_000
_PRIORITY_RUNS_PER_BATCH = 10_000  # smaller, because these runs are loaded with all their tasks
_MAX_SPARSE_RATIO = 0.01  # up to this fraction of a block, a task search per run is cheaper than a table scan


class _RunIdBlock(NamedTuple):
    """Run counts for one block of ids. Priority runs are open or recent, and are loaded first."""

    min_id: int
    run_count: int
    matching_count: int
    priority_count: int
    latest_end_time: StoredTimestamp | None  # among the runs that are not priority runs


class DolphinSchedulerHistoryLoader:
    """One load of the history. Its position is the lowest id of the loaded blocks.

    The load is exclusive until the priority runs are loaded, because until then each new task would cause a search for
    the other tasks of its run.
    """

    def __init__(self, reader: DolphinSchedulerRunReader, poll: Poll[Any], history: HistoryLoad) -> None:
        self._reader, self._since, self._is_priority_phase = reader, history.since, history.is_exclusive
        (self._end_id,) = history.position or (poll.cursor.high_water_marks["runs"].max_id + 1,)
        self._runs = runs = reader.schema.runs
        self._is_open = sa.func.coalesce(runs["state"], -1).not_in(db.FINISHED_RUN_STATES)
        self._last_activity_time = sa.func.coalesce(
            runs["end_time"], runs.get_optional_column("restart_time"), runs["start_time"]
        )
        self._task_scanner = TaskTableScanner(reader)
        self._priority_since = max(history.since if history.is_exclusive else 0, poll.now - _RECENT_WINDOW_SECONDS)
        self._blocks = self._count_runs_by_block(poll.connection)  # not yet loaded, highest id first

    def read_next_page(self, poll: Poll[Any]) -> HistoryPage[WorkflowInstance]:
        blocks, instances = self._blocks, []
        if not self._is_priority_phase or self._has_dense_priority_block():
            instances = self._load_blocks(
                poll, _PRIORITY_RUNS_PER_BATCH if self._is_priority_phase else _RUNS_PER_BATCH
            )
        if self._is_priority_phase and not self._has_dense_priority_block():
            for block in blocks:
                if block.priority_count:
                    instances += self._search_tasks(poll, self._select_runs(poll, block, self._priority_since))
            blocks[:] = [block for block in blocks if block.matching_count > block.priority_count]
            self._is_priority_phase = False
        position = (self._end_id,)
        if self._is_priority_phase:
            return HistoryPage(instances, position, is_exclusive=True)
        latest_end_time = max([self._since, *(self._parse_time(block.latest_end_time) for block in blocks)])
        return HistoryPage(instances, position if blocks else None, min(self._priority_since, latest_end_time))

    def _has_dense_priority_block(self) -> bool:
        return any(_is_dense(block, block.priority_count) for block in self._blocks)

    def _load_blocks(self, poll: Poll[Any], max_runs: int) -> list[WorkflowInstance]:
        use_scan = any(_is_dense(block, block.matching_count) for block in self._blocks)
        rows: list[WorkflowInstanceRow] = []
        remaining_count = max_runs if use_scan else 1
        while self._blocks and remaining_count > 0:
            block = self._blocks.pop(0)
            rows += self._select_runs(poll, block, self._since)
            remaining_count -= max(block.matching_count, BLOCK_SIZE // 2)
            self._end_id = block.min_id
        if not use_scan:
            return self._search_tasks(poll, rows)
        tasks, succeeded_counts = self._task_scanner.read_tasks(
            poll.connection, rows, self._select_timed_run_ids(poll, rows)
        )
        return [WorkflowInstance(row, tasks.get(row.id, ()), 0.0, succeeded_counts.get(row.id, 0)) for row in rows]

    def _search_tasks(self, poll: Poll[Any], rows: list[WorkflowInstanceRow]) -> list[WorkflowInstance]:
        tasks = self._reader.search_tasks(poll, rows)
        return [WorkflowInstance(row, tasks.get(row.id, ())) for row in rows]

    def _select_runs(self, poll: Poll[Any], block: _RunIdBlock, since: float) -> list[WorkflowInstanceRow]:
        """Return the runs of `block` that are not cached; after the priority phase, only finished runs that are old."""
        condition = self._build_window_filter(since)
        if not self._is_priority_phase:
            condition &= ~self._build_window_filter(self._priority_since)
        is_in_block = self._runs["id"].between(block.min_id, min(block.min_id + BLOCK_SIZE, self._end_id) - 1)
        cached_ids = {row_id for row_id, tracked in poll.tracked_runs.items() if tracked.cache}
        return [
            row
            for row in self._reader.run_query.read_rows(poll.connection, is_in_block, condition)
            if row.id not in cached_ids
        ]

    def _count_runs_by_block(self, connection: sa.Connection) -> list[_RunIdBlock]:
        """Return the blocks that have runs to load, from one table scan in short statements.

        No index covers a run's state or end time.
        """
        ids = self._runs["id"]
        is_priority = self._build_window_filter(self._priority_since)
        min_id = ids - ids % sa.literal_column(str(BLOCK_SIZE))
        query = sa.select(
            min_id.label("low"),
            sa.func.count(),
            sa.func.count(sa.case((self._build_window_filter(self._since), 1))),
            sa.func.count(sa.case((is_priority, 1))),
            sa.func.max(sa.case((~is_priority, self._last_activity_time))),
        ).group_by(sa.literal_column("low"))
        blocks: list[_RunIdBlock] = []
        end_id = self._end_id
        while max_id := read_max_id(connection, ids, below=end_id):
            end_id = max_id - max_id % _IDS_PER_COUNT_QUERY
            blocks += map(_RunIdBlock._make, connection.execute(query.where(ids.between(end_id, max_id))).all())
        return sorted((block for block in blocks if block.matching_count), key=lambda block: -block.min_id)

    def _build_window_filter(self, since: float) -> Condition:
        return self._is_open | self._reader.schema.build_min_time_filter(
            self._last_activity_time, self._reader.clock.format_timestamp(max(since, 0))
        )

    def _select_timed_run_ids(self, poll: Poll[Any], rows: list[WorkflowInstanceRow]) -> set[int]:
        timing_filter, now = poll.timings, poll.now
        if not self._is_priority_phase:
            rows = (
                [row for row in rows if get_workflow_key(row.code) in timing_filter.workflows]
                if timing_filter.workflows
                else []
            )
        end_times = ((row, self._parse_time(row.end_time or row.start_time) + HOUR) for row in rows)
        return {row.id for row, end in end_times if timing_filter.is_included(get_workflow_key(row.code), end, now)}

    def _parse_time(self, value: StoredTimestamp | None) -> float:
        return self._reader.clock.try_parse_timestamp(value) or 0.0


def _is_dense(block: _RunIdBlock, count: int) -> bool:
    return count > _MAX_SPARSE_RATIO * block.run_count
