"""Attribution of a sensor's failure to the sensor itself or to the upstream run that it waited for."""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from healthmon.model.runs import Role, Run, RunState, Task, TaskState
from healthmon.sources.airflow.run_builder import CLOCK_SKEW_SECONDS

RunWithTasks = tuple[Run, Sequence[Task]]


def find_failed_sensor_upstreams(run_with_tasks: RunWithTasks) -> set[str]:
    """Return the ids of the DAGs that the run's failed sensors waited for, including failures before a clear."""
    run, tasks = run_with_tasks
    root_cause_tasks = (failure.task for failure in run.failures if failure.task)
    return {upstream for task in (*tasks, *root_cause_tasks) if _is_failed_sensor(task) for upstream in task.upstreams}


def mark_blocked_sensors(run_with_tasks: RunWithTasks, upstream_runs: Mapping[str, RunWithTasks]) -> RunWithTasks:
    """Return `run_with_tasks` with each failed sensor set to BLOCKED if its upstream run failed during the wait."""

    def mark_if_blocked(task: Task) -> Task:
        upstreams = (upstream_runs[key] for key in task.upstreams if key in upstream_runs)
        failures = (
            timestamp
            for upstream in upstreams
            for timestamp in _iter_unresolved_failure_times(upstream, task.started or 0.0)
        )
        if _is_failed_sensor(task) and any(
            timestamp <= (task.ended or math.inf) + CLOCK_SKEW_SECONDS for timestamp in failures
        ):
            return replace(task, state=TaskState.BLOCKED)
        return task

    run, tasks = run_with_tasks
    failures = tuple(replace(failure, task=failure.task and mark_if_blocked(failure.task)) for failure in run.failures)
    return replace(run, failures=failures), [mark_if_blocked(task) for task in tasks]


def _is_failed_sensor(task: Task) -> bool:
    return task.role is Role.WAIT and task.state is TaskState.FAILED


def _iter_unresolved_failure_times(run_with_tasks: RunWithTasks, since: float) -> Iterator[float]:
    """Yield the failure times of a run, except for failures that were resolved by `since`."""
    run, tasks = run_with_tasks
    for failure in run.failures:
        if failure.replaced > since:
            yield (failure.task.ended if failure.task else None) or failure.ended
    if run.state is not RunState.SUCCEEDED:
        yield from (task.ended or 0.0 for task in tasks if task.state is TaskState.FAILED and not task.handled)
    if run.state in (RunState.FAILED, RunState.KILLED):
        yield run.effective_end_time
