"""A complete source for Acme, a fictional scheduler. docs/architecture.md explains it, and the contract tests run it.

Acme has three tables. Times are epoch seconds, and a rerun is a new row of `acme_run`.

    acme_job  (id, name, cron, is_enabled, updated_at)
    acme_run  (id, job_id, state, is_manual, fire_time, started_at, ended_at)
    acme_step (run_id, name, state, started_at, ended_at, attempts)
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import NamedTuple

import sqlalchemy as sa

from healthmon.config.sources import SourceSettings
from healthmon.model.runs import Origin, Run, RunState, Task, TaskState
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, Workflow, WorkflowState
from healthmon.sources.database import Database
from healthmon.sources.grants import get_required_table
from healthmon.sources.id_queries import build_id_filter
from healthmon.sources.polling import (
    HistoryLoad,
    HistoryPage,
    Poll,
    RowQuery,
    SchedulerReader,
    TrackedRun,
)
from healthmon.sources.run_summary import summarise_run

_RUN_STATES = {"active": RunState.RUNNING, "ok": RunState.SUCCEEDED, "error": RunState.FAILED}
_TASK_STATES = {
    "active": TaskState.RUNNING,
    "ok": TaskState.SUCCEEDED,
    "error": TaskState.FAILED,
    "upstream_error": TaskState.BLOCKED,
}


class AcmeRunRow(NamedTuple):
    id: int
    job_id: int
    state: str
    is_manual: bool
    fire_time: float | None
    started_at: float
    ended_at: float | None


class AcmeReader(SchedulerReader[AcmeRunRow, None]):
    """The default `read_new_rows` and `read_rows_by_id` apply, because `acme_run` has an auto-increment id."""

    kind = "acme"
    state_type = NoneType  # the cursor needs nothing but what PollingSource stores in it

    def __init__(self, settings: SourceSettings, database: Database) -> None:
        self._jobs = get_required_table(database, "acme_job", "id name cron is_enabled updated_at").c
        self._runs = get_required_table(database, "acme_run", " ".join(AcmeRunRow._fields)).c
        self._steps = get_required_table(database, "acme_step", "run_id name state started_at ended_at attempts").c
        self._run_query = RowQuery(
            "runs",
            sa.select(*(self._runs[name] for name in AcmeRunRow._fields)),
            AcmeRunRow,
            self._runs.id,
            fingerprint_columns=[self._runs.job_id, self._runs.started_at],
        )
        self.queries = [self._run_query]

    @property
    def description(self) -> str:
        return "Acme 1 layout, UTC"

    def read_history_page(self, poll: Poll[None], history: HistoryLoad) -> HistoryPage[AcmeRunRow]:
        """Return the next finished runs in descending order of id. The first page also has every open run."""
        runs, query = self._runs, self._run_query
        open_rows = [] if history.position else query.read_rows(poll.connection, runs.ended_at.is_(None))
        (below_id,) = history.position or (poll.cursor.high_water_marks["runs"].max_id + 1,)
        rows = query.read_rows(
            poll.connection,
            runs.id < below_id,
            runs.ended_at >= history.since,
            order_by=[runs.id.desc()],
            limit=self.page_size,
        )
        if len(rows) < self.page_size:
            return HistoryPage(open_rows + rows, next_position=None)
        return HistoryPage(open_rows + rows, next_position=(rows[-1].id,), loaded_since=rows[-1].ended_at)

    def build_runs(self, poll: Poll[None], rows: Sequence[AcmeRunRow]) -> Iterator[TrackedRun]:
        tasks_by_run = self._read_tasks(poll, [row.id for row in rows])
        for row in rows:
            if row.state not in _RUN_STATES:
                poll.row_warnings.append(
                    f"run {row.id} is skipped: state is {row.state!r}, expected one of {', '.join(_RUN_STATES)}"
                )
                yield TrackedRun(row.id)
                continue
            run = Run(
                key=str(row.id),
                workflow=str(row.job_id),
                state=_RUN_STATES[row.state],
                submitted=row.started_at,
                started=row.started_at,
                ended=row.ended_at,
                fire_time=row.fire_time,
                origin=Origin.MANUAL if row.is_manual else Origin.SCHEDULED,
            )
            include_timings = poll.timings.is_included(run.workflow, run.effective_end_time, poll.now)
            yield TrackedRun(row.id, summarise_run(run, tasks_by_run[row.id], include_timings=include_timings))

    def read_catalog(self, poll: Poll[None]) -> Iterator[Workflow]:
        jobs = self._jobs
        for job in poll.connection.execute(sa.select(jobs.id, jobs.name, jobs.cron, jobs.is_enabled, jobs.updated_at)):
            schedule_state = ScheduleState.ON if job.is_enabled else ScheduleState.OFF
            yield Workflow(
                key=str(job.id),
                name=job.name,
                state=WorkflowState.ACTIVE if job.is_enabled else WorkflowState.PAUSED,
                schedule_periods=(SchedulePeriod(job.updated_at, schedule_state, Schedule(Dialect.CRONTAB, job.cron)),),
            )

    def _read_tasks(self, poll: Poll[None], run_ids: Sequence[int]) -> defaultdict[int, list[Task]]:
        steps = self._steps
        query = sa.select(steps.run_id, steps.name, steps.state, steps.started_at, steps.ended_at, steps.attempts)
        tasks_by_run = defaultdict(list)
        for step in poll.connection.execute(query.where(build_id_filter(steps.run_id, run_ids))) if run_ids else ():
            state = _TASK_STATES.get(step.state, TaskState.PENDING)
            tasks_by_run[step.run_id].append(Task(step.name, state, step.started_at, step.ended_at, step.attempts))
        return tasks_by_run
