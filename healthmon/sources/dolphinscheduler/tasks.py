"""Aggregation of the rows of a run's attempts into one record for each task."""

import sys
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from healthmon.model.runs import Failure, Role, Task, TaskState
from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.rows import ROLES_BY_TASK_TYPE, TaskAttemptRow
from healthmon.sources.dolphinscheduler.task_graphs import WorkflowTaskGraph
from healthmon.sources.naive_times import WallClock

_TASK_STATES = {
    db.SUBMITTED: TaskState.PENDING,
    db.DELAYED: TaskState.PENDING,
    db.DISPATCHED: TaskState.PENDING,
    db.PAUSE: TaskState.PENDING,
    db.SUCCESS: TaskState.SUCCEEDED,
    db.FORCED_SUCCESS: TaskState.SUCCEEDED,
    db.FAILURE: TaskState.FAILED,
    db.STOP: TaskState.KILLED,
    db.KILL: TaskState.KILLED,
}
_ROUNDING_TOLERANCE_SECONDS = 1.0  # MySQL stores whole seconds
_RESTART_TOLERANCE_SECONDS = 10.0


class RunTaskAttempts:
    """The task rows of one run."""

    def __init__(
        self,
        rows: Iterable[TaskAttemptRow],
        graph: WorkflowTaskGraph,
        clock: WallClock,
        version: tuple[int, int],
        run_submit_time: float,
    ) -> None:
        self._graph, self._parse_timestamp, self._version, self._run_submit_time = (
            graph,
            clock.parse_timestamp,
            version,
            run_submit_time,
        )
        self._rows = sorted(rows, key=attrgetter("id"))
        self._rows_by_task: dict[int, list[TaskAttemptRow]] = {}
        for row in self._rows:
            self._rows_by_task.setdefault(row.code, []).append(row)

    @property
    def first_submit_time(self) -> float | None:
        times = (
            self._parse_timestamp(row.first_submit_time, self._run_submit_time) or self._get_submit_time(row)
            for row in self._rows
        )
        return min(times, default=None)

    @property
    def forced_success_codes(self) -> list[int]:
        return [
            code for code, rows in self._rows_by_task.items() if rows[-1].state == db.FORCED_SUCCESS and rows[-1].flag
        ]

    @property
    def killed_codes(self) -> list[int]:
        return [code for code, rows in self._rows_by_task.items() if rows[-1].state == db.KILL]

    @property
    def has_cache_hit(self) -> bool:
        return any(map(_is_cache_hit, self._rows))

    def build_latest_tasks(self, is_run_open: bool, restart_time: float | None) -> dict[int, Task]:
        """Return the latest state of each task by code, except those that a rerun superseded and has not reached."""
        tasks = {}
        for code, rows in self._rows_by_task.items():
            last_row = rows[-1]
            if last_row.flag == 0 and not (
                is_run_open and (last_row.state == db.LOST or self._is_awaiting_retry(last_row, restart_time))
            ):
                continue
            task = self._build_task(rows, is_run_open, restart_time)
            # A recovery reopens the run shortly before it marks the failed rows as superseded.
            if not (
                restart_time
                and is_run_open
                and task.state is not TaskState.SUCCEEDED
                and _has_ended_before(task, restart_time)
            ):
                tasks[code] = task
        return tasks

    def find_replaced_failures(self, restart_time: float | None, run_end_time: float | None) -> list[Failure]:
        """Return the run's earlier failures according to its task rows. `run_end_time` is set if the run succeeded."""
        failures: list[Failure] = []
        task_failures = (
            failure
            for rows in self._rows_by_task.values()
            for failure in self._find_task_failures(rows, restart_time, run_end_time)
        )
        for failure in sorted(task_failures, key=attrgetter("ended")):
            if failures and failure.ended <= failures[-1].replaced:  # another task of the same attempt
                first = failures.pop()
                is_root_cause = first.task and first.task.state is TaskState.FAILED
                replacement_time = max(failure.ended, min(first.replaced, failure.replaced))
                failure = Failure(failure.ended, replacement_time, first.task if is_root_cause else failure.task)
            failures.append(failure)
        return failures

    def find_replaced_stops(self, restart_time: float, failures: Sequence[Failure]) -> list[Failure]:
        """Return the earlier attempts whose tasks were killed, other than by a sibling's failure."""
        stops: list[Failure] = []
        for rows in self._rows_by_task.values():
            for row, successor in zip(rows, [*rows[1:], None], strict=True):
                if row.state in (db.KILL, db.STOP) and self._get_submit_time(row) < restart_time:
                    task = self._build_task([row], is_run_open=False, restart_time=None)
                    replacement_time = (
                        min(restart_time, self._get_submit_time(successor)) if successor else restart_time
                    )
                    if not any(
                        abs(other.replaced - replacement_time) <= _RESTART_TOLERANCE_SECONDS
                        for other in (*failures, *stops)
                    ):
                        stops.append(
                            Failure(min(task.ended or replacement_time, replacement_time), replacement_time, task)
                        )
        return sorted(stops, key=attrgetter("ended"))

    def find_restarted_child_task(self, restart_time: float, ended: float) -> Task | None:
        """Return, as failed, the first CHILD task that started after `restart_time`, or None.

        Before 3.3 such a task reuses its row, so the new start time is the only record of its failure.
        """
        children = [task for task in self.build_latest_tasks(False, restart_time).values() if task.role is Role.CHILD]
        restarted_children = [
            task for task in children if (task.started or 0) >= restart_time - _ROUNDING_TOLERANCE_SECONDS
        ]
        first = min(restarted_children, key=lambda task: task.started or 0, default=None)
        return first and replace(first, state=TaskState.FAILED, started=None, ended=ended)

    def _find_task_failures(
        self, rows: list[TaskAttemptRow], restart_time: float | None, run_end_time: float | None
    ) -> Iterable[Failure]:
        for index, row in enumerate(rows):
            is_forced_success = row.state == db.FORCED_SUCCESS
            if row.state == db.SUCCESS or (row.state == db.FAILURE and self._has_retry_left(row, strict=True)):
                continue
            attempt = replace(row, state=db.FAILURE) if is_forced_success else row
            task = self._build_task([*rows[:index], attempt], is_run_open=False, restart_time=None)
            if task.state not in (TaskState.FAILED, TaskState.BLOCKED) or task.handled:
                continue
            ended = task.ended or self._get_submit_time(row)
            successor = rows[index + 1] if index + 1 < len(rows) else None
            if (
                restart_time
                and self._get_submit_time(row) < restart_time
                and (successor or is_forced_success or row.flag == 0 or not run_end_time)
            ):
                if successor and successor.retry_times > row.retry_times:
                    continue
                replacement_time = min(restart_time, self._get_submit_time(successor)) if successor else restart_time
                yield Failure(min(ended, replacement_time), replacement_time, task)
            elif is_forced_success and run_end_time:
                yield Failure(min(ended, run_end_time), max(ended, run_end_time), task)

    def _build_task(self, rows: Sequence[TaskAttemptRow], is_run_open: bool, restart_time: float | None) -> Task:
        last_row = rows[-1]
        attempt_rows = _select_retry_chain(rows) if len(rows) > 1 else rows
        state = _TASK_STATES.get(last_row.state, TaskState.RUNNING)
        ended = None
        started = self._get_start_time(last_row)
        if last_row.state in db.FINISHED_TASK_STATES:
            ended = self._parse_timestamp(last_row.end_time, started or self._run_submit_time)
        node, role = self._graph.get_node(last_row.code), ROLES_BY_TASK_TYPE.get(last_row.type, Role.WORK)
        handled = False
        if state is not TaskState.SUCCEEDED:
            is_timed_out = bool(
                node.timeout
                and ended
                and ended - self._get_submit_time(last_row) >= node.timeout - _ROUNDING_TOLERANCE_SECONDS
            )
            if state is TaskState.KILLED and is_timed_out:
                state = TaskState.FAILED
            elif state is TaskState.FAILED and is_run_open and self._has_retry_left(last_row):
                state = TaskState.RUNNING
            elif state is TaskState.FAILED and role is Role.WAIT and not is_timed_out:
                state = TaskState.BLOCKED
            if state is TaskState.RUNNING:
                ended = None
            # In early 3.1 a CONDITIONS task that selects its failure branch ends in FAILURE, and is no root cause.
            is_part_of_branch = node.type == "CONDITIONS" or bool(self._graph.find_failure_handlers(last_row.code))
            handled = state in (TaskState.FAILED, TaskState.BLOCKED) and is_part_of_branch
        if len(attempt_rows) > 1:
            since = (
                restart_time
                if restart_time and self._get_submit_time(last_row) >= restart_time - _ROUNDING_TOLERANCE_SECONDS
                else 0
            )
            earlier_start_times = [
                start for row in attempt_rows[:-1] if (start := self._get_start_time(row)) and start >= since
            ]
            started = min(earlier_start_times, default=started)
            if earlier_start_times and state is TaskState.PENDING:
                state = TaskState.RUNNING
        if state is TaskState.RUNNING and not is_run_open:
            state = TaskState.KILLED
        return Task(
            sys.intern(last_row.name or str(last_row.code)),
            state,
            None if last_row.is_cache and _is_cache_hit(last_row) else started,
            ended,
            max(len(attempt_rows), last_row.retry_times + 1),
            role,
            node.upstreams,
            handled,
        )

    def _has_retry_left(self, row: TaskAttemptRow, strict: bool = False) -> bool:
        if ROLES_BY_TASK_TYPE.get(row.type) is Role.CHILD and self._version < (3, 3):
            return False
        if self._version < (3, 0) and not strict:  # late 2.0 releases allow `max_retry_times` + 1 retries
            return 0 < row.max_retry_times >= row.retry_times
        return row.retry_times < row.max_retry_times

    def _is_awaiting_retry(self, row: TaskAttemptRow, restart_time: float | None) -> bool:
        return (
            row.state == db.FAILURE and self._has_retry_left(row) and self._get_submit_time(row) >= (restart_time or 0)
        )

    def _get_start_time(self, row: TaskAttemptRow) -> float | None:
        if row.state in (db.SUBMITTED, db.DISPATCHED, db.DELAYED):  # the row may have the previous attempt's times
            return None
        return self._parse_timestamp(row.start_time, self._run_submit_time)

    def _get_submit_time(self, row: TaskAttemptRow) -> float:
        return self._parse_timestamp(row.submit_time or row.start_time, self._run_submit_time) or self._run_submit_time


def _select_retry_chain(rows: Sequence[TaskAttemptRow]) -> Sequence[TaskAttemptRow]:
    """Return the last row and the consecutive unsuccessful rows before it. A rerun of a success is not a retry."""
    first_index = len(rows) - 1
    while first_index and rows[first_index - 1].state in (db.FAILURE, db.LOST):
        first_index -= 1
    return rows[first_index:]


def _has_ended_before(task: Task, timestamp: float) -> bool:
    return task.ended is not None and task.ended <= timestamp and (task.started or 0) < timestamp


def _is_cache_hit(row: TaskAttemptRow) -> bool:
    return bool(row.is_cache) and row.start_time == row.submit_time
