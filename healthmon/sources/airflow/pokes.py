"""The reader of the time at which a sensor in reschedule mode began to wait.

The sensor's own row covers only its last poke.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from healthmon.sources.airflow.rows import TaskTry
from healthmon.sources.airflow.schema import (
    KEYS_PER_QUERY,
    AirflowSchema,
    build_join_condition,
    build_timestamp_literal,
)
from healthmon.sources.id_queries import read_max_id, split_into_chunks

_IDS_PER_QUERY = 200_000
_ID_OVERLAP = 100


class SensorPokeReader:
    def __init__(self, schema: AirflowSchema) -> None:
        self._schema = schema
        self._first_poke_column = schema.build_epoch_expression(sa.func.min(schema.reschedule_table.c.start_date))
        self._is_indexed: bool | None = None
        self._first_poke_cache: dict[Any, float] = {}
        self._last_scanned_id = 0

    def read_first_pokes(
        self, connection: sa.Connection, sensors: Mapping[int, Sequence[TaskTry]], since: float
    ) -> dict[tuple[int, TaskTry], float]:
        """Return the first poke time of each try in `sensors`, keyed by (run row id, try)."""
        if not sensors:
            return {}
        if self._schema.major_version == 2:
            by_task = self._read_by_task(connection, list(sensors))
            poke_times = {
                (row_id, task_try): by_task.get((row_id, task_try.task_id, task_try.index))
                for row_id in sensors
                for task_try in sensors[row_id]
            }
        else:
            by_id = self._read_by_try_id(
                connection, [task_try.id for tries in sensors.values() for task_try in tries], since
            )
            poke_times = {
                (row_id, task_try): by_id.get(task_try.id) for row_id in sensors for task_try in sensors[row_id]
            }
        return {key: poke_time for key, poke_time in poke_times.items() if poke_time is not None}

    def _read_by_task(self, connection: sa.Connection, run_ids: Sequence[int]) -> dict[tuple[Any, ...], float]:
        run_table, table = self._schema.run_table, self._schema.reschedule_table
        key = (run_table.c.id, table.c.task_id, table.c.map_index)
        query = (
            sa.select(*key, self._first_poke_column)
            .where(build_join_condition(table, run_table, "dag_id run_id"))
            .group_by(*key)
        )
        return {
            row[:3]: row[3]
            for chunk in split_into_chunks(run_ids, KEYS_PER_QUERY)
            for row in connection.execute(query.where(run_table.c.id.in_(chunk)))
        }

    def _read_by_try_id(self, connection: sa.Connection, try_ids: Sequence[Any], since: float) -> Mapping[Any, float]:
        table = self._schema.reschedule_table
        query = sa.select(table.c.ti_id, self._first_poke_column).group_by(table.c.ti_id)
        if not self._has_index(connection):
            return self._scan_new_rows(connection, query, since)
        pokes = (
            connection.execute(query.where(table.c.ti_id.in_(chunk)))
            for chunk in split_into_chunks(try_ids, KEYS_PER_QUERY)
        )
        return {try_id: poke_time for rows in pokes for try_id, poke_time in rows}

    def _has_index(self, connection: sa.Connection) -> bool:
        """Return whether `task_reschedule.ti_id` is indexed, as it is from Airflow 3.1.8.

        MySQL indexes every foreign key, and lists no indexes under column-level grants.
        """
        if self._is_indexed is None:
            self._is_indexed = self._schema.database.backend == "mysql" or any(
                index["column_names"][0] == "ti_id" for index in sa.inspect(connection).get_indexes("task_reschedule")
            )
        return self._is_indexed

    def _scan_new_rows(
        self, connection: sa.Connection, query: sa.Select[Any, Any], since: float
    ) -> Mapping[Any, float]:
        """Return the first poke times by try id. The first call scans the whole table, and later calls only new ids."""
        table = self._schema.reschedule_table
        max_id = read_max_id(connection, table.c.id)
        min_id = connection.scalar(sa.select(sa.func.min(table.c.id))) or 0
        query = query.where(table.c.start_date > build_timestamp_literal(since))
        for start_id in range(
            max(min_id, min(self._last_scanned_id, max_id) - _ID_OVERLAP), max_id + 1, _IDS_PER_QUERY
        ):
            for try_id, poke_time in connection.execute(
                query.where(table.c.id.between(start_id, min(max_id, start_id + _IDS_PER_QUERY)))
            ):
                self._first_poke_cache[try_id] = min(poke_time, self._first_poke_cache.get(try_id, poke_time))
        self._last_scanned_id = max_id
        while self._first_poke_cache and self._first_poke_cache[oldest := next(iter(self._first_poke_cache))] < since:
            del self._first_poke_cache[oldest]
        return self._first_poke_cache
