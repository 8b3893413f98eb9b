"""Computation of a run's task counts and wait intervals from its tasks, for all sources."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from healthmon.model.runs import Role, Run, Task, TaskState

T = TypeVar("T")

_INACTIVE_STATES = (TaskState.PENDING, TaskState.SKIPPED)


def summarise_run(
    run: Run, tasks: Sequence[Task], *, blocked_without_row_count: int = 0, include_timings: bool = True
) -> Run:
    """Return `run` with the tasks, task counts and wait intervals computed from the last attempt of each task.

    `blocked_without_row_count` counts blocked tasks that have no row. With `include_timings`, a finished run also
    keeps its successful WORK tasks; disable it for runs over a day old.
    """
    keep_successes = include_timings and not run.is_open
    reported_tasks = tuple(
        task for task in tasks if _is_always_reported(task) or (keep_successes and task.state is TaskState.SUCCEEDED)
    )
    wait_intervals = _compute_wait_intervals(run, tasks)
    if run.is_open:
        return replace(run, tasks=reported_tasks, wait_intervals=wait_intervals)
    state_counts = Counter(task.state for task in tasks)
    return replace(
        run,
        tasks=reported_tasks,
        wait_intervals=wait_intervals,
        tasks_succeeded=state_counts[TaskState.SUCCEEDED],
        tasks_failed=state_counts[TaskState.FAILED],
        tasks_blocked=state_counts[TaskState.BLOCKED] + blocked_without_row_count,
        tasks_retried=sum(task.attempts > 1 for task in tasks),
    )


def find_descendants(downstream: Mapping[T, Collection[T]], roots: Iterable[T]) -> set[T]:
    """Return every task that is reachable from `roots` along the `downstream` edges."""
    visited: set[T] = set()
    stack = list(roots)
    while stack:
        for task in downstream.get(stack.pop(), ()):
            if task not in visited:
                visited.add(task)
                stack.append(task)
    return visited


def _is_always_reported(task: Task) -> bool:
    if task.role is Role.WORK:
        return task.state in (TaskState.FAILED, TaskState.RUNNING)
    # A WAIT task that was blocked by a task of its own run never started, so it is not reported.
    return task.state is TaskState.FAILED or (task.started is not None and task.state not in _INACTIVE_STATES)


def _compute_wait_intervals(run: Run, tasks: Sequence[Task]) -> tuple[tuple[float, float | None], ...]:
    """Return the intervals in which a WAIT task was running and no task of another role was."""
    if not any(task.role is Role.WAIT for task in tasks):
        return ()
    events: list[tuple[float, int, int]] = []
    for task in tasks:
        if task.started is None or task.state in _INACTIVE_STATES:
            continue
        is_unfinished = run.is_open and task.state is TaskState.RUNNING
        end = math.inf if is_unfinished else task.ended or run.ended or task.started
        wait_delta = int(task.role is Role.WAIT)
        if end > task.started:
            events += [(task.started, wait_delta, 1 - wait_delta), (end, -wait_delta, wait_delta - 1)]
    intervals: list[tuple[float, float | None]] = []
    waiting_count = working_count = 0
    previous_timestamp = 0.0
    for timestamp, wait_delta, work_delta in sorted(events):
        if waiting_count and not working_count and timestamp > previous_timestamp:
            start = intervals.pop()[0] if intervals and intervals[-1][1] == previous_timestamp else previous_timestamp
            intervals.append((start, None if timestamp == math.inf else timestamp))
        waiting_count, working_count, previous_timestamp = (
            waiting_count + wait_delta,
            working_count + work_delta,
            timestamp,
        )
    return tuple(intervals)
