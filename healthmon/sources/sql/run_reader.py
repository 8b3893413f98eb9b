"""Conversion of the rows of the `runs` and `tasks` queries to runs."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.config.sources import SourceSettings, normalize_state_code
from healthmon.model.runs import OPEN_STATES, Origin, Role, Run, RunState, Task, TaskState
from healthmon.sources.polling import Poll, RowId
from healthmon.sources.run_summary import summarise_run
from healthmon.sources.sql.query import QueryRow, UserQuery, get_text, normalize_id
from healthmon.utils.units import DAY

_TASK_STATE_BY_RUN_STATE = {"queued": "pending", "paused": "pending", "discarded": "skipped"}


class SqlRunReader:
    def __init__(self, settings: SourceSettings, runs_query: UserQuery, tasks_query: UserQuery | None) -> None:
        self._runs_query, self._tasks_query = runs_query, tasks_query
        states: dict[str, str] = {**{state.value: state.value for state in RunState}, **settings.states}
        task_states: dict[str, str] = {
            **{state.value: state.value for state in TaskState},
            **{code: _TASK_STATE_BY_RUN_STATE.get(state, state) for code, state in states.items()},
            **settings.task_states,
        }
        self._states = {code: RunState(state) for code, state in states.items()}
        self._task_states = {code: TaskState(state) for code, state in task_states.items()}

    def parse_runs(self, poll: Poll[Any], rows: Iterable[QueryRow]) -> dict[RowId, Run]:
        """Convert `rows` to runs without tasks, by id. Skip invalid rows with a warning."""
        runs = {}
        for row in rows:
            try:
                runs[normalize_id(row["id"])] = self._parse_run(row, poll.row_warnings)
            except ValueError as error:
                poll.row_warnings.append(f"queries.runs: some rows were skipped: {error}")
        return runs

    def is_open(self, row: QueryRow) -> bool:
        """Return whether the state of `row`, which has no end time, is open or unmapped."""
        return self._states.get(normalize_state_code(row["state"]), RunState.QUEUED) in OPEN_STATES

    def attach_tasks(self, poll: Poll[Any], runs: dict[RowId, Run]) -> dict[RowId, Run]:
        if (tasks_query := self._tasks_query) is None:
            return runs
        old_run_ids = {id for id, run in runs.items() if not run.is_open and run.effective_end_time < poll.now - DAY}
        counts = self._count_first_attempt_successes(poll.connection, tasks_query, old_run_ids)
        attempts: dict[RowId, dict[str, list[QueryRow]]] = defaultdict(lambda: defaultdict(list))
        for condition in tasks_query.build_id_conditions("run_id", runs.keys() - counts.keys()):
            for row in tasks_query.read_rows(poll.connection, condition):
                attempts[normalize_id(row["run_id"])][get_text(row, "name")].append(row)
        return {
            id: replace(run, tasks_succeeded=counts[id])
            if id in counts
            else summarise_run(
                run,
                self._build_tasks(tasks_query, run, attempts[id], poll.row_warnings),
                include_timings=id not in old_run_ids,
            )
            for id, run in runs.items()
        }

    def _parse_run(self, row: QueryRow, warnings: list[str]) -> Run:
        parse_timestamp = self._runs_query.parse_timestamp
        submitted = parse_timestamp(row, "submitted_at")
        started = parse_timestamp(row, "started_at", submitted)
        ended = parse_timestamp(row, "ended_at", started)
        fire_time = parse_timestamp(row, "due_at")
        submission_time = submitted or started or fire_time or ended
        if submission_time is None or row["id"] is None or row["workflow_id"] is None:
            raise ValueError("id, workflow_id or every timestamp is NULL; expected a time for a run that has ended")
        if (state := self._states.get(code := normalize_state_code(row["state"]))) is None:
            warnings.append(
                f"queries.runs: state {code!r} is not in `states`; "
                "it counts as running or, if ended_at is set, as failed"
            )
            # Treat an unknown final state as a failure: a false page is safer than a missed one.
            state = RunState.FAILED if ended else RunState.RUNNING if started else RunState.QUEUED
        workflow = sys.intern(get_text(row, "workflow_id"))
        run = Run(
            get_text(row, "id"),
            workflow,
            state,
            submission_time,
            started,
            fire_time=fire_time,
            origin=self._parse_origin(row, warnings),
        )
        # A rerun often keeps the previous `ended_at`.
        return run if run.is_open or not ended else replace(run, ended=max(ended, started or ended))

    def _parse_origin(self, row: QueryRow, warnings: list[str]) -> Origin:
        name = get_text(row, "origin").lower() or Origin.SCHEDULED
        try:
            return Origin(name)
        except ValueError:
            warnings.append(f"queries.runs: origin {name!r} counts as scheduled; expected one of {', '.join(Origin)}")
            return Origin.SCHEDULED

    def _count_first_attempt_successes(
        self, connection: sa.Connection, tasks_query: UserQuery, ids: Collection[RowId]
    ) -> dict[RowId, int]:
        """Return the task count of each run in `ids` whose tasks all succeeded at the first attempt, without a wait."""
        first_attempt_condition = sa.func.count() == sa.func.count(tasks_query["name"].distinct())
        if "attempt" in tasks_query:
            first_attempt_condition &= sa.func.coalesce(sa.func.max(tasks_query["attempt"]), 1) <= 1
        if "waits_for" in tasks_query:
            first_attempt_condition &= sa.func.count(tasks_query["waits_for"]) == 0
        group_columns = tasks_query["run_id"], tasks_query["state"]
        counts: dict[RowId, int | None] = {}
        for condition in tasks_query.build_id_conditions("run_id", ids):
            query = (
                sa.select(*group_columns, sa.func.count(), first_attempt_condition)
                .where(condition)
                .group_by(*group_columns)
            )
            for value, state, count, is_first_attempt in connection.execute(query):
                is_succeeded = self._task_states.get(normalize_state_code(state)) is TaskState.SUCCEEDED
                counts[normalize_id(value)] = (
                    count if is_first_attempt and is_succeeded and normalize_id(value) not in counts else None
                )
        return {id: count for id, count in counts.items() if count is not None}

    def _build_tasks(
        self, tasks_query: UserQuery, run: Run, attempts: dict[str, list[QueryRow]], warnings: list[str]
    ) -> list[Task]:
        built_tasks = []
        for name, rows in sorted(attempts.items()):
            try:
                built_tasks.append(self._build_task(tasks_query, run, name, rows, warnings))
            except ValueError as error:
                warnings.append(f"queries.tasks: some rows were skipped: {error}")
        return built_tasks

    def _build_task(
        self, tasks_query: UserQuery, run: Run, name: str, rows: Sequence[QueryRow], warnings: list[str]
    ) -> Task:
        def get_sort_key(row: QueryRow) -> tuple[int, float, bool]:
            is_succeeded = self._task_states.get(normalize_state_code(row["state"])) is TaskState.SUCCEEDED
            return (
                int(row.get("attempt") or 1),
                tasks_query.parse_timestamp(row, "started_at") or float("inf"),
                is_succeeded,
            )

        sorted_rows = sorted(rows, key=get_sort_key)
        first_row, last_row = sorted_rows[0], sorted_rows[-1]
        if (state := self._task_states.get(code := normalize_state_code(last_row["state"]))) is None:
            warnings.append(f"queries.tasks: state {code!r} is not in `task_states`; it counts as skipped")
            state = TaskState.SKIPPED
        started = tasks_query.parse_timestamp(first_row, "started_at", run.started)
        upstream = get_text(last_row, "waits_for")
        return Task(
            name,
            TaskState.BLOCKED if upstream and state is TaskState.FAILED else state,
            started,
            tasks_query.parse_timestamp(last_row, "ended_at", started),
            attempts=max(len(rows), get_sort_key(last_row)[0]),
            role=Role.WAIT if upstream else Role.WORK,
            upstreams=(upstream,) if upstream else (),
            # The rows do not show whether a retry is pending, so only the run's own failure may page.
            handled=run.is_open and state is TaskState.FAILED,
        )
