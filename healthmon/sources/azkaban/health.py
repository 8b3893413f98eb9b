"""The reader of Azkaban's own health.

The database holds no heartbeat of the web server or of any executor.
"""

from collections.abc import Collection

import sqlalchemy as sa

from healthmon.model.health import Heartbeat, SchedulerHealth
from healthmon.model.runs import RunState
from healthmon.sources.azkaban.blobs import to_epoch_seconds
from healthmon.sources.azkaban.executions import ExecutionRow, ParsedExecution
from healthmon.sources.azkaban.tables import AzkabanTables
from healthmon.utils.units import DAY, HOUR


def read_health(
    connection: sa.Connection, tables: AzkabanTables, open_runs: Collection[ParsedExecution], now: float
) -> SchedulerHealth:
    queued_submission_times = [
        execution.row.submission_time for execution in open_runs if execution.run.state is RunState.QUEUED
    ]
    if queued_submission_times:
        # Azkaban never deletes orphaned rows. Exclude those submitted over an hour before the latest start time, which
        # are no longer in any queue.
        last_start_time = to_epoch_seconds(connection.scalar(sa.select(sa.func.max(tables.runs.c.start_time)))) or 0.0
        queued_submission_times = [
            submission_time for submission_time in queued_submission_times if submission_time > last_start_time - HOUR
        ]
    recent_executions = [execution for execution in open_runs if execution.row.last_activity_time > now - DAY]
    return SchedulerHealth(
        servers=_read_executors(connection, tables, [execution.row for execution in recent_executions]),
        backlog=len(queued_submission_times),
        backlog_since=min(queued_submission_times, default=None),
        tasks_running=sum(execution.running_job_count for execution in recent_executions),
        tasks_queued=sum(execution.queued_job_count for execution in recent_executions),
    )


def _read_executors(
    connection: sa.Connection, tables: AzkabanTables, open_runs: list[ExecutionRow]
) -> tuple[Heartbeat, ...]:
    if tables.executors is None:
        return ()
    executors = tables.executors.c
    rows = connection.execute(sa.select(executors.id, executors.host, executors.port, executors.active)).all()
    removed_executor_ids = {run.executor_id for run in open_runs if run.executor_id} - {row.id for row in rows}
    return (
        *(Heartbeat("executor", f"{row.host}:{row.port}", alive=bool(row.active)) for row in rows),
        *(
            Heartbeat("executor", f"executor {executor_id}", alive=False)
            for executor_id in sorted(removed_executor_ids)
        ),
    )
