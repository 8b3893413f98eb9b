"""Conversion of `dag_run` rows and their tasks to runs."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.model.runs import Origin, Run, RunState
from healthmon.model.workflows import Dialect
from healthmon.sources.airflow.audit_log import AirflowAuditLog
from healthmon.sources.airflow.definitions import DagDefinitionCache
from healthmon.sources.airflow.pokes import SensorPokeReader
from healthmon.sources.airflow.rows import OPEN_STATES, AirflowRowReader, DagRunRow
from healthmon.sources.airflow.run_builder import (
    CLOCK_SKEW_SECONDS,
    AirflowRunBuilder,
    has_rerun_evidence,
    is_updated_after_end,
)
from healthmon.sources.airflow.schema import KEYS_PER_QUERY, AirflowSchema, build_timestamp_literal
from healthmon.sources.airflow.sensors import RunWithTasks, find_failed_sensor_upstreams, mark_blocked_sensors
from healthmon.sources.airflow.serialized_dag import DagDefinition
from healthmon.sources.id_queries import split_into_chunks
from healthmon.sources.polling import Poll
from healthmon.sources.run_summary import summarise_run

RUN_STATES = {
    "queued": RunState.QUEUED,
    "running": RunState.RUNNING,
    "success": RunState.SUCCEEDED,
    "failed": RunState.FAILED,
}
_ORIGINS = {"scheduled": Origin.SCHEDULED, "manual": Origin.MANUAL, "backfill": Origin.BACKFILL}


class AirflowRunReader:
    def __init__(
        self,
        schema: AirflowSchema,
        row_reader: AirflowRowReader,
        definitions: DagDefinitionCache,
        audit_log: AirflowAuditLog,
        grace_seconds: float,
    ) -> None:
        self._schema, self._row_reader, self._definitions, self._audit_log, self._grace_seconds = (
            schema,
            row_reader,
            definitions,
            audit_log,
            grace_seconds,
        )
        self._poke_reader = SensorPokeReader(schema)
        self._activation_times: dict[str, float] = {}

    def read_runs(self, poll: Poll[Any], rows: Sequence[DagRunRow]) -> dict[int, Run]:
        """Return the runs of `rows` by row id. The state of each row must be in `RUN_STATES`."""
        connection, since = poll.connection, poll.since
        self._load_activation_times(
            connection, {row.dag_id for row in rows if row.run_type == "scheduled"} - self._activation_times.keys()
        )
        success_counts = self._row_reader.count_first_try_successes(
            connection, [row.id for row in rows if self._is_count_sufficient(poll, row)]
        )
        runs = {row.id: self._build_base_run(row, success_counts[row.id]) for row in rows if row.id in success_counts}
        detailed_rows = [row for row in rows if row.id not in success_counts]
        runs_with_tasks = self._read_runs_with_tasks(connection, detailed_rows, since)
        runs_with_tasks |= self._attribute_sensor_failures(
            connection, [row for row in detailed_rows if self._get_definition(row).roles], runs_with_tasks, since
        )
        for row_id, (run, tasks) in runs_with_tasks.items():
            runs[row_id] = summarise_run(
                run, tasks, include_timings=poll.timings.is_included(run.workflow, run.effective_end_time, poll.now)
            )
        return runs

    def _get_definition(self, row: DagRunRow) -> DagDefinition:
        return self._definitions.get_definition(row.dag_id, row.version_id)

    def _is_count_sufficient(self, poll: Poll[Any], row: DagRunRow) -> bool:
        needs_timings = poll.timings.is_included(row.dag_id, row.ended_at or math.inf, poll.now)
        if row.state != "success" or row.clear_count or needs_timings or is_updated_after_end(row):
            return False
        return not self._definitions.get_definition(row.dag_id, row.version_id).roles and not self._audit_log.get_marks(
            row.dag_id, row.run_id
        )

    def _read_runs_with_tasks(
        self, connection: sa.Connection, rows: Sequence[DagRunRow], since: float
    ) -> dict[int, RunWithTasks]:
        tries = self._row_reader.read_tries(connection, [row.id for row in rows])
        repeated_ids = [row.id for row in rows if has_rerun_evidence(row, tries[row.id])]
        archived = self._row_reader.read_archived_tries(connection, repeated_ids)
        task_fails = self._row_reader.read_failed_tries(connection, repeated_ids)
        sensors = {
            row.id: sensor_tries
            for row in rows
            if (names := self._get_definition(row).rescheduled_task_ids)
            and (
                sensor_tries := [
                    task_try for task_try in tries[row.id] if task_try.is_current and task_try.task_id in names
                ]
            )
        }
        pokes = self._poke_reader.read_first_pokes(connection, sensors, since)
        runs_with_tasks: dict[int, RunWithTasks] = {}
        for row in rows:
            builder = AirflowRunBuilder(
                row,
                self._get_definition(row),
                tries[row.id] + archived.get(row.id, []),
                task_fails.get(row.id, ()),
                self._audit_log.get_marks(row.dag_id, row.run_id),
                {
                    task_try: pokes[row.id, task_try]
                    for task_try in sensors.get(row.id, ())
                    if (row.id, task_try) in pokes
                },
            )
            run = builder.build_run(self._build_base_run(row))
            if run.origin is Origin.CATCH_UP and not self._is_catch_up(row, run.submitted):
                run = replace(run, origin=Origin.SCHEDULED)  # a clear had reset its submission time
            runs_with_tasks[row.id] = run, builder.build_tasks()
        return runs_with_tasks

    def _build_base_run(self, row: DagRunRow, tasks_succeeded: int = 0) -> Run:
        """Build a run from `row` alone, without reading its tasks."""
        submitted = row.created_at or row.queued_at or row.started_at or row.fire_time or row.logical_date or 0.0
        if row.started_at and row.started_at < submitted:
            submitted = row.started_at
        origin = _ORIGINS.get(row.run_type, Origin.TRIGGERED)
        if origin is Origin.SCHEDULED and self._is_catch_up(row, submitted):
            origin = Origin.CATCH_UP
        elif origin is Origin.MANUAL and row.triggered_by == "OPERATOR":
            origin = Origin.TRIGGERED
        fire_time = self._get_fire_time(row)
        return Run(
            key=row.run_id,
            workflow=sys.intern(row.dag_id),
            state=RUN_STATES[row.state or ""],
            submitted=submitted,
            started=None if row.state == "queued" else row.started_at,
            ended=None if row.state in OPEN_STATES else row.ended_at,
            fire_time=fire_time,
            origin=origin,
            logical_date=None if row.logical_date == fire_time else row.logical_date,
            tasks_succeeded=tasks_succeeded,
        )

    def _get_fire_time(self, row: DagRunRow) -> float | None:
        has_stored_fire_time = row.run_type in ("scheduled", "backfill")
        if has_stored_fire_time and self._schema.major_version == 3:
            return row.fire_time
        timetable = self._get_definition(row).timetable
        if has_stored_fire_time:  # a plugin timetable's fire time may differ from the end of its data interval
            return None if timetable and timetable.schedule.dialect is Dialect.UNKNOWN else row.fire_time
        # A DAG has one run per logical date, so a run with a scheduled logical date replaces the scheduled run.
        return timetable.compute_fire_time(row.logical_date) if timetable and row.logical_date is not None else None

    def _is_catch_up(self, row: DagRunRow, submitted: float) -> bool:
        # Runs from before an upgrade or a cleanup predate the observed activation time and are not catch-up runs.
        return (
            row.fire_time is not None
            and row.fire_time < self._activation_times.get(row.dag_id, 0.0) <= submitted + CLOCK_SKEW_SECONDS
        )

    def _load_activation_times(self, connection: sa.Connection, dag_ids: Collection[str]) -> None:
        """Cache the activation time of each DAG: its creation or, if it was created paused, its first unpause."""
        schema, run, dag = self._schema, self._schema.run_table, self._schema.dag_table
        first_run_query = (
            sa.select(schema.build_epoch_expression(run.c.get("created_at", run.c.queued_at)))
            .where(run.c.dag_id == dag.c.dag_id, run.c.run_type == "scheduled", schema.logical_date.is_not(None))
            .order_by(schema.logical_date)
            .limit(1)
        )
        self._activation_times.update(dict.fromkeys(dag_ids, 0.0))
        for chunk in split_into_chunks(list(dag_ids), KEYS_PER_QUERY):
            query = sa.select(dag.c.dag_id, first_run_query.scalar_subquery()).where(dag.c.dag_id.in_(chunk))
            for dag_id, first_created in connection.execute(query):
                self._activation_times[dag_id] = self._compute_activation_time(dag_id, first_created or 0.0)

    def _compute_activation_time(self, dag_id: str, first_run_created: float) -> float:
        pauses = self._audit_log.get_pauses(dag_id)
        if pauses and not pauses[0].is_paused and pauses[0].timestamp <= first_run_created:
            return pauses[0].timestamp
        first_seen_at = self._definitions.get_first_creation_time(dag_id)
        if first_seen_at is not None and self._schema.major_version == 3:
            return first_seen_at
        return min(first_seen_at or math.inf, first_run_created - self._grace_seconds)

    def _attribute_sensor_failures(
        self,
        connection: sa.Connection,
        rows: Sequence[DagRunRow],
        runs_with_tasks: Mapping[int, RunWithTasks],
        since: float,
    ) -> dict[int, RunWithTasks]:
        upstream_rows_by_id = {
            row.id: [
                upstream_rows
                for dag_id in dag_ids
                for upstream_rows in self._find_upstream_run(connection, dag_id, row)
            ]
            for row in rows
            if (dag_ids := find_failed_sensor_upstreams(runs_with_tasks[row.id]))
        }
        upstreams = self._read_runs_with_tasks(
            connection, list({row for upstream_rows in upstream_rows_by_id.values() for row in upstream_rows}), since
        )
        return {
            row_id: mark_blocked_sensors(
                runs_with_tasks[row_id], {row.dag_id: upstreams[row.id] for row in upstream_rows}
            )
            for row_id, upstream_rows in upstream_rows_by_id.items()
        }

    def _find_upstream_run(self, connection: sa.Connection, dag_id: str, sensor_row: DagRunRow) -> list[DagRunRow]:
        """Return the run of `dag_id` that a sensor of `sensor_row` most likely waited for, as a list of at most one.

        Airflow does not store which run a sensor waited for.
        """
        schema = self._schema
        date = build_timestamp_literal((sensor_row.logical_date or sensor_row.fire_time or 0.0) + 0.001)
        conditions = (schema.run_table.c.dag_id == dag_id, schema.logical_date <= date)
        newest_rows = self._row_reader.run_query.read_rows(
            connection, *conditions, order_by=[schema.logical_date.desc()], limit=1
        )
        return [row for row in newest_rows if row.state in RUN_STATES]
