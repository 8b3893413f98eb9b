"""Row types of runs and tries, and the indexed queries that fetch them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
import sqlalchemy as sa

from healthmon.sources.airflow.schema import (
    KEYS_PER_QUERY,
    AirflowSchema,
    build_join_condition,
    build_literal_filter,
    get_optional_column,
)
from healthmon.sources.id_queries import Column, build_id_filter, split_into_chunks
from healthmon.sources.polling import RowQuery

OPEN_STATES = ("queued", "running")
_TASK_KEY_COLUMNS = "dag_id task_id run_id map_index"


class DagRunRow(msgspec.Struct, frozen=True, gc=False):
    id: int
    dag_id: str
    run_id: str
    run_type: str
    state: str | None
    logical_date: float | None
    fire_time: float | None
    created_at: float | None
    queued_at: float | None
    started_at: float | None
    ended_at: float | None
    updated_at: float | None
    clear_count: int | None
    triggered_by: str | None
    version_id: Any


class TaskTry(msgspec.Struct, frozen=True, gc=False):
    task_id: str
    index: int  # map index or loop iteration; otherwise -1
    region: Any
    state: str | None
    started_at: float | None
    ended_at: float | None
    try_number: int | None  # None in `task_fail`
    max_tries: int | None
    is_current: bool | None
    id: Any

    @property
    def instance_key(self) -> tuple[str, int, Any]:
        """The key shared by all tries of one task instance."""
        return self.task_id, self.index, self.region


class AirflowRowReader:
    def __init__(self, schema: AirflowSchema) -> None:
        self._schema = schema
        run = schema.run_table
        time_columns = (
            schema.logical_date,
            schema.fire_time,
            get_optional_column(run, "created_at", run.c.queued_at),
            run.c.queued_at,
        )
        select = sa.select(
            run.c.id,
            run.c.dag_id,
            run.c.run_id,
            run.c.run_type,
            run.c.state,
            *map(schema.build_epoch_expression, (*time_columns, run.c.start_date, run.c.end_date, run.c.updated_at)),
            *(get_optional_column(run, name) for name in ("clear_number", "triggered_by", "created_dag_version_id")),
        )
        self.run_query = RowQuery(
            "runs", select, DagRunRow, run.c.id, [run.c.dag_id, run.c.run_id], ids_per_statement=KEYS_PER_QUERY
        )

    def read_open_runs(self, connection: sa.Connection) -> list[DagRunRow]:
        return [
            row
            for state in OPEN_STATES
            for row in self.run_query.read_rows(
                connection, build_literal_filter(self._schema.run_table.c.state, [state])
            )
        ]

    def read_runs_by_column(
        self, connection: sa.Connection, column: Column, pairs: Iterable[tuple[str, Any]]
    ) -> list[DagRunRow]:
        """Return the runs that match one of `pairs`, each a DAG id and a value of `column`."""
        dag_id = self._schema.run_table.c.dag_id
        return [
            row
            for chunk in split_into_chunks(list(pairs), 100)
            for row in self.run_query.read_rows(
                connection, sa.or_(*((dag_id == dag) & (column == value) for dag, value in chunk))
            )
        ]

    def count_first_try_successes(self, connection: sa.Connection, ids: Collection[int]) -> dict[int, int]:
        """Return the number of succeeded tasks by run id, for the runs in `ids` without a failed or retried task."""
        schema, task = self._schema, self._schema.task_table
        is_first_try_pass = (
            build_literal_filter(task.c.state, ("success", "skipped", "removed"))
            & (task.c.try_number <= 1)
            & schema.current_task_condition
        )
        success_count = sa.func.count(sa.case((build_literal_filter(task.c.state, ["success"]), 1)))
        count = sa.case((sa.func.count(sa.case((is_first_try_pass, 1))) == sa.func.count(), success_count))
        query = sa.select(
            schema.run_table.c.id,
            sa.select(count).where(schema.task_run_join).correlate(schema.run_table).scalar_subquery(),
        )
        return {run: count for run, count in self._execute_for_runs(connection, query, ids, 2000) if count is not None}

    def read_tries(self, connection: sa.Connection, ids: Collection[int]) -> dict[int, list[TaskTry]]:
        """Return the rows of `task_instance` by run id. On Airflow 3.4 they include earlier tries."""
        schema, task = self._schema, self._schema.task_table
        is_current = get_optional_column(task, "working_set", sa.literal_column("1"))
        columns = self._build_try_columns(task, is_current, get_optional_column(task, "id"))
        return self._fetch_tries(connection, sa.select(*columns).where(schema.task_run_join), ids)

    def read_archived_tries(self, connection: sa.Connection, ids: Collection[int]) -> dict[int, list[TaskTry]]:
        return self._read_earlier_tries(connection, self._schema.history_table, ids)

    def read_failed_tries(self, connection: sa.Connection, ids: Collection[int]) -> dict[int, list[TaskTry]]:
        return self._read_earlier_tries(connection, self._schema.task_fail_table, ids)

    def _read_earlier_tries(
        self, connection: sa.Connection, table: sa.TableClause | None, ids: Collection[int]
    ) -> dict[int, list[TaskTry]]:
        if table is None or not ids:
            return {}
        schema = self._schema
        query = sa.select(*self._build_try_columns(table, sa.null(), sa.null()))
        if schema.major_version == 3:
            return self._fetch_tries(
                connection, query.where(build_join_condition(table, schema.run_table, "dag_id run_id")), ids
            )
        # Airflow 2 indexes these tables by task before run, so the join must include the task ids.
        return self._fetch_tries(
            connection,
            query.where(schema.task_run_join, build_join_condition(table, schema.task_table, _TASK_KEY_COLUMNS)),
            ids,
        )

    def _build_try_columns(self, table: sa.TableClause, is_current: Column, try_id: Column) -> tuple[Column, ...]:
        return (
            self._schema.run_table.c.id,
            table.c.task_id,
            table.c.region_index if "region_index" in table.c else table.c.map_index,
            get_optional_column(table, "region_id"),
            get_optional_column(table, "state", sa.literal_column("'failed'")),
            self._schema.build_epoch_expression(table.c.start_date),
            self._schema.build_epoch_expression(table.c.end_date),
            get_optional_column(table, "try_number"),
            get_optional_column(table, "max_tries"),
            is_current,
            try_id,
        )

    def _fetch_tries(
        self, connection: sa.Connection, query: sa.Select[Any], ids: Collection[int]
    ) -> dict[int, list[TaskTry]]:
        tries_by_run = defaultdict(list)
        for row in self._execute_for_runs(connection, query, ids, KEYS_PER_QUERY):
            tries_by_run[row[0]].append(TaskTry(*row[1:]))
        return tries_by_run

    def _execute_for_runs(
        self, connection: sa.Connection, query: sa.Select[Any], ids: Collection[int], chunk_size: int
    ) -> Iterator[Any]:
        for chunk in split_into_chunks(sorted(ids), chunk_size):
            yield from connection.execute(query.where(build_id_filter(self._schema.run_table.c.id, chunk))).all()
