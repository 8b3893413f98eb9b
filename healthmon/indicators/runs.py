"""Functions of a single run: its runtime, wait time, root-cause task and merged history."""

from collections.abc import Iterable

from msgspec.structs import replace

from healthmon.model.runs import Failure, Origin, Role, Run, RunState, Task, TaskState


def get_attempt_start_time(run: Run) -> float:
    return run.restarted or run.started or run.submitted


def compute_wait_seconds(run: Run, now: float) -> float:
    """Return the seconds of the latest attempt in which `run` only waited for upstream workflows."""
    if not run.wait_intervals:
        return 0.0
    begin, end, seconds = get_attempt_start_time(run), run.ended or now, 0.0
    for start, stop in run.wait_intervals:  # avoids `min` and `max`, whose calls would dominate the cost
        if (duration := (stop if stop and stop < end else end) - (start if start > begin else begin)) > 0:
            seconds += duration
    return seconds


def compute_runtime(run: Run, now: float) -> float:
    return max(0.0, (run.ended or now) - get_attempt_start_time(run) - compute_wait_seconds(run, now))


def compute_runtime_at(run: Run, timestamp: float) -> float:
    """Return the runtime that `run` had accumulated at `timestamp`."""
    return compute_runtime(replace(run, ended=timestamp), timestamp)


def compute_task_stages(run: Run, tasks: Iterable[Task]) -> dict[str, tuple[int, int]]:
    """Return the start and end of each of `tasks`, in permille of the runtime of the finished `run`."""
    scale = 1000 / (compute_runtime(run, 0.0) or 1.0)
    # Fast path: in most runs, all wait intervals precede the first task.
    origin = run.effective_end_time - compute_runtime(run, 0.0)
    last_wait_end = run.wait_intervals[-1][1] or run.effective_end_time if run.wait_intervals else 0.0

    def compute_permille(timestamp: float) -> int:
        return round(scale * (timestamp - origin if timestamp >= last_wait_end else compute_runtime_at(run, timestamp)))

    return {
        task.name: (compute_permille(task.started), compute_permille(task.ended))
        for task in tasks
        if task.started and task.ended
    }


def is_waiting(run: Run) -> bool:
    return bool(run.wait_intervals) and run.wait_intervals[-1][1] is None


def list_open_waits(run: Run) -> list[Task]:
    return [task for task in run.tasks if task.role is Role.WAIT and task.state is TaskState.RUNNING]


def find_current_task(run: Run) -> Task | None:
    """Return the longest-running task of `run` that is not a WAIT task, or None."""
    running_tasks = [task for task in run.tasks if task.state is TaskState.RUNNING and task.role is not Role.WAIT]
    return min(running_tasks, key=lambda task: task.started or run.submitted, default=None)


def is_sample(run: Run) -> bool:
    """Return whether the runtime of `run` belongs in the baseline sample."""
    return (
        run.state is RunState.SUCCEEDED
        and not run.partial
        and run.origin is not Origin.BACKFILL
        and run.started is not None
        and run.ended is not None
    )


def is_resolving_run(run: Run) -> bool:
    return run.state is RunState.SUCCEEDED and run.origin is not Origin.BACKFILL and not run.has_future_times


def find_root_cause_task(run: Run) -> Task | None:
    """Return the task that caused `run` to fail, or None.

    Prefer unhandled to handled failures, then WORK tasks to inherited failures, then the earliest end time.
    """
    failed = [
        task
        for task in run.tasks
        if task.state is TaskState.FAILED or (task.state is TaskState.BLOCKED and task.role is Role.WAIT)
    ]
    if not failed:
        return None
    return min(
        failed, key=lambda task: (task.handled, task.role is not Role.WORK, task.ended or run.effective_end_time)
    )


def is_upstream_failure(run: Run) -> bool:
    """Return whether the failed `run` inherited another workflow's failure. A wait timeout is not inherited."""
    task = find_root_cause_task(run)
    return task is not None and (task.role is Role.CHILD or task.state is TaskState.BLOCKED)


def list_failures(run: Run) -> tuple[Failure, ...]:
    """Return all failures of `run`, including the current one. An open run fails with its first unhandled task."""
    if run.state is RunState.FAILED:
        return (*run.failures, Failure(run.effective_end_time, run.effective_end_time, find_root_cause_task(run)))
    if run.tasks and run.is_open and (task := find_root_cause_task(run)) and not task.handled:
        timestamp = task.ended or get_attempt_start_time(run)
        if not run.failures or timestamp > run.failures[-1].ended:
            return (*run.failures, Failure(timestamp, timestamp, task))
    return run.failures


def merge_run_history(previous: Run, run: Run, now: float) -> Run:
    """Return `run` with the data from `previous` that the scheduler has since overwritten."""
    had_ended = previous.ended or previous.restarted or previous.failures
    if had_ended and run.restarted is None and previous.started and (run.started or 0) > previous.started:
        run = replace(run, restarted=run.started)  # the rerun overwrote the start time
    failures, partial = previous.failures, run.partial
    is_rerun = run.restarted is not None and run.restarted > (previous.restarted or 0)
    if previous.state is RunState.FAILED and (is_rerun or run.state is not RunState.FAILED):
        failures += (
            Failure(previous.effective_end_time, (is_rerun and run.restarted) or now, find_root_cause_task(previous)),
        )
        partial = partial or (not is_rerun and run.ended == previous.ended)
    elif not is_rerun and run.state is previous.state:
        partial = partial or (previous.partial and run.ended == previous.ended and not run.is_open)
    if run.state is RunState.FAILED and failures and failures[-1].ended == run.effective_end_time:
        failures = failures[:-1]  # a duplicate failure, reported by a restored database
    return replace(
        run,
        started=min(filter(None, (previous.started, run.started)), default=None),
        submitted=min(previous.submitted, run.submitted),
        failures=failures + run.failures[len(failures) :],
        partial=partial,
        succeeded_before=previous.succeeded_before
        or (previous.state is RunState.SUCCEEDED and run.state is not RunState.SUCCEEDED),
    )


def remove_succeeded_tasks(run: Run) -> Run:
    """Return a finished `run` without its SUCCEEDED tasks, to reduce storage and memory use.

    If it has a WAIT task but no wait interval, add a zero-length interval so that it remains in the wait sample.
    """
    retained_tasks = tuple(task for task in run.tasks if task.state is not TaskState.SUCCEEDED)
    if run.is_open or len(retained_tasks) == len(run.tasks):
        return run
    has_zero_length_wait = not run.wait_intervals and any(task.role is Role.WAIT for task in run.tasks)
    return replace(
        run,
        tasks=retained_tasks,
        wait_intervals=((run.effective_end_time, run.effective_end_time),)
        if has_zero_length_wait
        else run.wait_intervals,
    )
