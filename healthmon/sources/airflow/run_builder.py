"""Reconstruction of one run from its tries, because clearing or marking it overwrites its row."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from healthmon.model.runs import Failure, Role, Run, RunState, Task, TaskState
from healthmon.sources.airflow.audit_log import RunMarkEvent
from healthmon.sources.airflow.rows import OPEN_STATES, DagRunRow, TaskTry
from healthmon.sources.airflow.serialized_dag import DagDefinition

CLOCK_SKEW_SECONDS = 2.0  # tolerance between scheduler and worker clocks, and between related writes

_TASK_STATES = {
    None: TaskState.PENDING,
    "scheduled": TaskState.PENDING,
    "queued": TaskState.PENDING,
    "success": TaskState.SUCCEEDED,
    "failed": TaskState.FAILED,
    "upstream_failed": TaskState.BLOCKED,
    "skipped": TaskState.SKIPPED,
    "removed": TaskState.SKIPPED,
}


def is_updated_after_end(row: DagRunRow) -> bool:
    return (
        row.ended_at is not None and row.updated_at is not None and row.updated_at > row.ended_at + CLOCK_SKEW_SECONDS
    )


def has_rerun_evidence(row: DagRunRow, tries: Sequence[TaskTry]) -> bool:
    start_time = row.started_at or row.queued_at or 0.0
    is_repeated = any(
        (task_try.try_number or 0) > 1 or (task_try.started_at or math.inf) < start_time - CLOCK_SKEW_SECONDS
        for task_try in tries
    )
    return is_repeated or bool(row.clear_count) or is_updated_after_end(row)


class AirflowRunBuilder:
    def __init__(
        self,
        row: DagRunRow,
        definition: DagDefinition,
        tries: Sequence[TaskTry],
        task_fails: Sequence[TaskTry],
        marks: Sequence[RunMarkEvent],
        first_pokes: Mapping[TaskTry, float],
    ) -> None:
        """Index the run's tries. `tries` has the current and archived ones, `task_fails` Airflow 2's failed ones."""
        self._row, self._definition, self._marks, self._first_pokes = row, definition, marks, first_pokes
        self._current_tries = [task_try for task_try in tries if task_try.is_current]
        self._tries_by_instance = _group_by_instance(tries)
        self._task_fails = _group_by_instance(task_fails)
        self._all_tries = (*tries, *task_fails)
        self._first_start_time = min(
            (task_try.started_at for task_try in self._all_tries if task_try.started_at), default=math.inf
        )
        self._cleared_at = self._find_clear_time()
        self._effective_mark = next((mark for mark in reversed(marks) if self._is_mark_effective(mark)), None)

    def build_run(self, run: Run) -> Run:
        """Return `run`, which was built from the row alone, corrected for clears and manual marks."""
        row = self._row
        if self._cleared_at is not None:
            started = (
                row.started_at
                if self._first_start_time > (row.started_at or self._cleared_at)
                else self._first_start_time
            )
            run = replace(
                run,
                submitted=min(run.submitted, started or run.submitted),
                started=started,
                restarted=row.started_at or self._cleared_at,
                failures=self._build_cleared_failures(self._cleared_at),
                partial=any(self._is_finished_before_clear(task_try) for task_try in self._current_tries),
            )
        if run.state is RunState.SUCCEEDED and (overridden_failure := self._find_overridden_failure()):
            return replace(run, failures=(*run.failures, overridden_failure), partial=True)
        if self._effective_mark:
            return replace(run, state=RunState.KILLED if run.state is RunState.FAILED else run.state, partial=True)
        return run

    def build_tasks(self) -> list[Task]:
        return sorted(map(self._build_current_task, self._current_tries), key=lambda task: task.name)

    def _build_current_task(self, task_try: TaskTry) -> Task:
        task = self._build_task(task_try)
        stopped_at = (
            self._effective_mark.timestamp
            if self._effective_mark and self._effective_mark.state is RunState.FAILED
            else math.inf
        )
        if task.state is TaskState.FAILED and (task_try.ended_at or math.inf) >= stopped_at < math.inf:
            task = replace(task, state=TaskState.KILLED)
        if task.state in (TaskState.BLOCKED, TaskState.SKIPPED):
            return replace(task, started=None, ended=None)  # Airflow sets both, although the task never ran
        since = (
            self._cleared_at - CLOCK_SKEW_SECONDS
            if self._cleared_at and not self._is_finished_before_clear(task_try)
            else 0.0
        )
        instance_tries = (
            *self._tries_by_instance[task_try.instance_key],
            *self._task_fails.get(task_try.instance_key, ()),
        )
        start_times = (self._first_pokes.get(task_try), *(other.started_at for other in instance_tries))
        started = min((start for start in start_times if start and start >= since), default=None)
        if task.state is TaskState.PENDING and started:  # between two tries, or two pokes
            task = replace(task, state=TaskState.RUNNING)
        is_finished = task.state not in (TaskState.PENDING, TaskState.RUNNING)
        # Airflow keeps incrementing `try_number` when a success is cleared, but that rerun is not a retry.
        succeeded_try_numbers = (
            other.try_number or 0
            for other in self._tries_by_instance[task_try.instance_key]
            if other.state == "success" and not other.is_current
        )
        attempts = max(1, task.attempts - max(succeeded_try_numbers, default=0))
        return replace(task, started=started, ended=task.ended if is_finished else None, attempts=attempts)

    def _build_task(self, task_try: TaskTry) -> Task:
        role, upstreams = self._definition.roles.get(task_try.task_id, (Role.WORK, ()))
        state = TaskState.KILLED if _is_timed_out(task_try) else _TASK_STATES.get(task_try.state, TaskState.RUNNING)
        return Task(
            name=task_try.task_id if task_try.index < 0 else f"{task_try.task_id}[{task_try.index}]",
            state=state,
            started=task_try.started_at,
            ended=task_try.ended_at,
            attempts=max(1, task_try.try_number or 1),
            role=role,
            upstreams=upstreams,
            handled=state is TaskState.FAILED and task_try.task_id in self._definition.handled_task_ids,
        )

    def _find_clear_time(self) -> float | None:
        """Return the time of the last clear that restarted the run, or None. A clear during a run is ignored."""
        row = self._row
        if row.queued_at is None:
            return None
        # Airflow 3 updates `queued_at` even for a clear during a run.
        if row.started_at is not None and row.started_at < row.queued_at - CLOCK_SKEW_SECONDS:
            return row.started_at if self._first_start_time < row.started_at - CLOCK_SKEW_SECONDS else None
        return (
            row.queued_at
            if row.clear_count
            or (row.clear_count is None and self._first_start_time < row.queued_at - CLOCK_SKEW_SECONDS)
            else None
        )

    def _is_finished_before_clear(self, task_try: TaskTry) -> bool:
        is_finished = task_try.state in ("success", "failed")
        return is_finished and self._cleared_at is not None and (task_try.ended_at or math.inf) < self._cleared_at

    def _is_mark_effective(self, mark: RunMarkEvent) -> bool:
        """Return whether `mark` set the run's current state.

        A mark is logged before it is applied, and stays in the log even if it had no effect.
        """
        row = self._row
        is_state_matching = row.state == ("success" if mark.state is RunState.SUCCEEDED else "failed")
        updated_at = max(row.updated_at or 0.0, row.ended_at or 0.0)
        return is_state_matching and (self._cleared_at or 0.0) < mark.timestamp <= updated_at + CLOCK_SKEW_SECONDS

    def _find_overridden_failure(self) -> Failure | None:
        """Return the failure of a finished run that a user later marked as a success, or None."""
        row = self._row
        if row.state in OPEN_STATES or row.ended_at is None:
            return None
        marked_at = (
            self._effective_mark.timestamp
            if self._effective_mark and self._effective_mark.timestamp > row.ended_at
            else None
        )
        if marked_at is None and (self._effective_mark or not is_updated_after_end(row)):
            return None
        fatal_tries = [
            task_try
            for task_try in self._current_tries
            if self._has_failed_last_try(task_try) and self._is_fatal(task_try)
        ]
        if marked_at is None and not fatal_tries:
            return None
        first_fatal_try = min(fatal_tries, key=lambda task_try: task_try.ended_at or math.inf, default=None)
        root_cause_task = self._build_task(replace(first_fatal_try, state="failed")) if first_fatal_try else None
        return Failure(row.ended_at, marked_at or row.updated_at or row.ended_at, root_cause_task)

    def _has_failed_last_try(self, task_try: TaskTry) -> bool:
        """Return whether the task's last try failed, even if the task was later marked as a success.

        Airflow 2 then sets the task's state to success, but keeps its timestamps and its `task_fail` row.
        """
        failed_tries = self._task_fails.get(task_try.instance_key, ())
        return task_try.state == "failed" or any(
            (failed_try.started_at or 0.0) >= (task_try.started_at or math.inf) for failed_try in failed_tries
        )

    def _is_fatal(self, task_try: TaskTry) -> bool:
        return task_try.task_id not in self._definition.handled_task_ids or _is_timed_out(task_try)

    def _build_cleared_failures(self, cleared_at: float) -> tuple[Failure, ...]:
        """Return one failure for each time that the run failed and was cleared."""
        failures: list[Failure] = []
        for task_try, rerun_at in sorted(
            self._iter_final_failures(cleared_at), key=lambda pair: _get_end_time(pair[0], cleared_at)
        ):
            failed_at, replaced_at = _get_end_time(task_try, cleared_at), min(rerun_at or cleared_at, cleared_at)
            if (
                failed_at > cleared_at
                or (failures and failed_at < failures[-1].replaced)
                or self._is_manually_stopped(task_try)
            ):
                continue
            end_times = (other.ended_at for other in self._all_tries if other.ended_at and other.ended_at < replaced_at)
            failures.append(Failure(max((failed_at, *end_times)), replaced_at, self._build_task(task_try)))
        return tuple(failures)

    def _is_manually_stopped(self, task_try: TaskTry) -> bool:
        stop_times = (mark.timestamp for mark in self._marks if mark.state is RunState.FAILED)
        return any(
            (task_try.started_at or math.inf) <= stop_time <= (task_try.ended_at or 0.0) + CLOCK_SKEW_SECONDS
            for stop_time in stop_times
        )

    def _iter_final_failures(self, cleared_at: float) -> Iterator[tuple[TaskTry, float | None]]:
        """Yield each try that failed the run, with the start time of the try that replaced it."""
        for instance_key, tries in self._tries_by_instance.items():
            if self._row.clear_count is None or (len(tries) == 1 and instance_key in self._task_fails):
                yield from self._iter_final_task_fail(tries[-1], cleared_at)
                continue
            for task_try, next_try in zip_longest(tries, tries[1:]):
                # A clear increases `max_tries`, which distinguishes a final failure from a retried one.
                is_retried = (
                    next_try
                    and next_try.max_tries == task_try.max_tries
                    and (task_try.try_number or 0) <= (task_try.max_tries or 0)
                )
                if ((task_try.state == "failed" and not is_retried) or _is_timed_out(task_try)) and self._is_fatal(
                    task_try
                ):
                    yield task_try, next_try.started_at if next_try else None

    def _iter_final_task_fail(self, current_try: TaskTry, cleared_at: float) -> Iterator[tuple[TaskTry, None]]:
        """Yield the last try before the clear if it failed.

        Airflow before 2.10 stores only failed tries, so the last try is known to have failed only if all tries did.
        """
        failed_tries = self._task_fails.get(current_try.instance_key, ())
        failures_before_clear = [
            failed_try for failed_try in failed_tries if _get_end_time(failed_try, 0.0) <= cleared_at
        ]
        try_count_since_clear = len(failed_tries) - len(failures_before_clear)
        if (
            current_try.state in ("success", "running", "skipped")
            and (current_try.started_at or 0.0) >= cleared_at - CLOCK_SKEW_SECONDS
        ):
            try_count_since_clear += 1
        if (
            failures_before_clear
            and len(failures_before_clear) >= (current_try.try_number or 0) - try_count_since_clear
            and self._is_fatal(current_try)
        ):
            yield replace(failures_before_clear[-1], try_number=len(failures_before_clear)), None


def _group_by_instance(tries: Sequence[TaskTry]) -> dict[object, list[TaskTry]]:
    tries_by_instance: dict[object, list[TaskTry]] = defaultdict(list)
    for task_try in sorted(
        tries, key=lambda task_try: (bool(task_try.is_current), task_try.try_number or 0, task_try.started_at or 0.0)
    ):
        tries_by_instance[task_try.instance_key].append(task_try)
    return tries_by_instance


def _get_end_time(task_try: TaskTry, default: float) -> float:
    return task_try.ended_at or task_try.started_at or default


def _is_timed_out(task_try: TaskTry) -> bool:
    """Return whether `dagrun_timeout` interrupted the try, which leaves it skipped with a start but no end time."""
    return task_try.state == "skipped" and task_try.started_at is not None and task_try.ended_at is None
