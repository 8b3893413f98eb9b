"""Reconstruction of run and workflow records at an earlier time, for `report --at`, `replay` and `diff`."""

from collections.abc import Iterable

from msgspec.structs import replace

from healthmon.indicators.schedule_periods import find_period_at
from healthmon.model.runs import Failure, Role, Run, RunState, Task, TaskState
from healthmon.model.workflows import ScheduleState, Workflow, WorkflowState


def reconstruct_runs(runs: Iterable[Run], timestamp: float) -> tuple[Run, ...]:
    return tuple([past_run for run in runs if (past_run := reconstruct_run(run, timestamp))])


def reconstruct_run(run: Run, timestamp: float) -> Run | None:
    if run.submitted > timestamp:
        return None
    if get_last_change_time(run) <= timestamp:
        return run
    past_failures = tuple(failure for failure in run.failures if failure.replaced <= timestamp)
    outcomes = (
        sorted((*run.failures, *run.manual_stops), key=lambda outcome: outcome.ended)
        if run.manual_stops
        else run.failures
    )
    outcome = next((item for item in outcomes if item.replaced > timestamp), None)
    is_overwritten = run.restarted is not None and run.restarted > timestamp
    restarted = run.restarted
    if is_overwritten:
        restarted = max((item.replaced for item in outcomes if item.replaced <= timestamp), default=None)
    if outcome and outcome.ended <= timestamp:
        return _apply_ended_attempt(
            replace(run, failures=past_failures, restarted=restarted),
            outcome,
            is_failed=outcome not in run.manual_stops,
        )
    has_started = run.started is not None and run.started <= timestamp
    state = RunState.RUNNING if has_started else RunState.QUEUED
    tasks, intervals = run.tasks, run.wait_intervals
    if is_overwritten and has_started:
        # Only the last task of the overwritten attempt is known. Its wait time must not count as runtime.
        tasks, task = (), outcome and outcome.task
        if outcome is None:
            state = RunState.PAUSED
        elif any(item.role is Role.WAIT for item in run.tasks):
            wait_end_time = task.started if task and task.role is not Role.WAIT else None
            intervals = ((restarted or run.started or timestamp, wait_end_time),)
    if outcome and outcome.task and outcome.task not in tasks:
        tasks += (outcome.task,)
    wait_intervals = tuple(
        (start, stop if stop and stop <= timestamp else None) for start, stop in intervals if start <= timestamp
    )
    return replace(
        run,
        state=state,
        started=run.started if has_started else None,
        ended=None,
        restarted=restarted,
        failures=past_failures,
        manual_stops=(),
        tasks=tuple(filter(None, [_reconstruct_task(task, timestamp) for task in tasks])) if tasks else (),
        wait_intervals=wait_intervals,
        tasks_succeeded=0,
        tasks_failed=0,
        tasks_retried=0,
        tasks_blocked=0,
    )


def get_last_change_time(run: Run) -> float:
    if run.is_open:
        return max(list_change_times(run))
    return max(run.effective_end_time, run.failures[-1].replaced) if run.failures else run.effective_end_time


def list_change_times(run: Run) -> set[float]:
    """Return the timestamps at which the result of `reconstruct_run` changes."""
    times = {run.submitted, run.started, run.restarted, run.ended}
    tasks = run.tasks
    for failure in (*run.failures, *run.manual_stops):
        times |= {failure.ended, failure.replaced}
        tasks += (failure.task,) if failure.task else ()
    for task in tasks:
        times |= {task.started, task.ended}
    for interval in run.wait_intervals:
        times.update(interval)
    return {time for time in times if time is not None}


def reconstruct_workflow(workflow: Workflow, timestamp: float) -> Workflow:
    """Return `workflow` as it was at `timestamp`: PAUSED within a dated pause, and otherwise ACTIVE.

    The other workflow states have no start time, so they cannot be assumed for the past.
    """
    period = find_period_at(workflow.schedule_periods, timestamp)
    return replace(
        workflow,
        schedule_periods=tuple(period for period in workflow.schedule_periods if period.since <= timestamp),
        state=WorkflowState.PAUSED if period and period.state is ScheduleState.PAUSED else WorkflowState.ACTIVE,
        import_error="",
    )


def _apply_ended_attempt(run: Run, outcome: Failure, *, is_failed: bool) -> Run:
    ended_run = replace(
        run, state=RunState.FAILED if is_failed else RunState.KILLED, ended=outcome.ended, manual_stops=()
    )
    task = outcome.task
    if run.tasks_failed or task is None:  # marked manually with its tasks unchanged, or no task is known
        return ended_run
    is_blocked = task.state is TaskState.BLOCKED
    return replace(
        ended_run,
        tasks=(task,),
        tasks_succeeded=0,
        tasks_failed=int(is_failed and not is_blocked),
        tasks_blocked=int(is_blocked),
        wait_intervals=(),
    )


def _reconstruct_task(task: Task, timestamp: float) -> Task | None:
    if task.ended is not None and task.ended <= timestamp:
        return None if task.role is Role.WORK and task.state is TaskState.SUCCEEDED else task
    if task.started is None or task.started > timestamp:
        return None
    return replace(task, state=TaskState.RUNNING, ended=None)
