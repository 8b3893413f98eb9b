"""Detection of the Airflow schema variant from the columns, since the recorded version does not identify it."""

from collections.abc import Iterable
from datetime import UTC, datetime

import sqlalchemy as sa

from healthmon.sources.database import Database
from healthmon.sources.grants import get_optional_table, get_required_table
from healthmon.sources.id_queries import Column

KEYS_PER_QUERY = 500  # with many more keys, query planners use a full scan instead of the index

_TRY_COLUMNS = "dag_id run_id task_id state start_date end_date try_number max_tries"
# By table, the required columns that depend on the major version.
_AIRFLOW_2_COLUMNS = {
    "dag_run": "execution_date data_interval_end",
    "dag": "is_active schedule_interval",
    "log": "execution_date",
    "task_fail": "dag_id run_id task_id map_index start_date end_date",
    "task_reschedule": "dag_id run_id task_id map_index",
}
_AIRFLOW_3_COLUMNS = {
    "dag_run": "logical_date clear_number triggered_by created_dag_version_id",
    "dag": "is_stale timetable_summary relative_fileloc bundle_name",
    "dag_version": "id dag_id",
    "import_error": "bundle_name",
    "log": "run_id",
    "serialized_dag": "dag_version_id created_at",
    "task_instance": "id",
    "task_reschedule": "id ti_id",
}


class AirflowSchema:
    """The tables that the source reads, each validated for the columns that all releases of its schema variant have."""

    def __init__(self, database: Database) -> None:
        self.database = database
        is_airflow_3 = "run_after" in database.get_column_names("dag_run")
        self.major_version = 3 if is_airflow_3 else 2
        self.has_inline_try_history = "working_set" in database.get_column_names("task_instance")
        version_columns = _AIRFLOW_3_COLUMNS if is_airflow_3 else _AIRFLOW_2_COLUMNS

        def get_table(name: str, columns: str = "") -> sa.TableClause:
            return get_required_table(database, name, f"{columns} {version_columns.get(name, '')}")

        self.run_table = get_table(
            "dag_run", "id dag_id run_id run_type state queued_at start_date end_date updated_at"
        )
        index_columns = "region_id region_index" if self.has_inline_try_history else "map_index"
        self.task_table = get_table("task_instance", f"{_TRY_COLUMNS} pool pool_slots queued_dttm {index_columns}")
        self.dag_table = get_table(
            "dag", "dag_id is_paused has_import_errors owners fileloc max_active_runs next_dagrun_create_after"
        )
        self.tag_table = get_table("dag_tag", "dag_id name")
        self.serialized_dag_table = get_table("serialized_dag", "dag_id dag_hash last_updated data data_compressed")
        self.import_error_table = get_table("import_error", "filename stacktrace")
        self.log_table = get_table("log", "id dttm dag_id event extra")
        self.reschedule_table = get_table("task_reschedule", "start_date")
        asset_term = "asset" if is_airflow_3 else "dataset"
        self.asset_id_column = f"{asset_term}_id"
        self.producer_table = get_table(f"task_outlet_{asset_term}_reference", f"dag_id {self.asset_id_column}")
        self.consumer_table = get_table(f"dag_schedule_{asset_term}_reference", f"dag_id {self.asset_id_column}")
        has_history = not self.has_inline_try_history and (is_airflow_3 or database.has_table("task_instance_history"))
        self.history_table = get_table("task_instance_history", f"{_TRY_COLUMNS} map_index") if has_history else None
        self.task_fail_table = None if is_airflow_3 else get_table("task_fail")
        self.job_table = get_optional_table(database, "job", "job_type state hostname latest_heartbeat")
        self.pool_table = get_optional_table(database, "slot_pool", "pool slots")
        run, dag = self.run_table.c, self.dag_table.c
        if is_airflow_3:
            self.version_table = get_table("dag_version")
            self.logical_date, self.fire_time, self.schedule_summary = (
                run.logical_date,
                run.run_after,
                dag.timetable_summary,
            )
        else:
            self.logical_date, self.fire_time = run.execution_date, run.data_interval_end
            self.schedule_summary = dag.schedule_interval
        self.dag_exists_condition: Column = sa.not_(dag.is_stale) if is_airflow_3 else dag.is_active

    @property
    def version_range(self) -> str:
        if self.major_version == 2:
            return "2.6 to 2.9" if self.history_table is None else "2.10"
        return "3.4" if self.has_inline_try_history else "3.0 to 3.3"

    @property
    def current_task_condition(self) -> Column:
        return self.task_table.c.working_set.is_(sa.true()) if self.has_inline_try_history else sa.true()

    @property
    def task_run_join(self) -> Column:
        return build_join_condition(self.task_table, self.run_table, "dag_id run_id")

    def build_epoch_expression(self, column: Column) -> Column:
        """Return an expression for `column` in epoch seconds, which are much cheaper to fetch than datetimes."""
        if self.database.backend == "postgresql":
            return sa.func.date_part(sa.literal_column("'epoch'"), column)
        if self.database.backend == "mysql":
            return sa.func.unix_timestamp(column).op("+")(sa.literal_column("0e0"))
        whole_seconds = sa.func.strftime("%s", sa.func.substr(column, 1, 19))
        return sa.cast(whole_seconds, sa.Float) + sa.cast(sa.func.substr(column, 20, 7), sa.Float)


def get_optional_column(table: sa.TableClause, name: str, default: Column | None = None) -> Column:
    """Return column `name` of `table`, or `default` (NULL if None) in releases without that column."""
    return table.c.get(name, sa.null() if default is None else default)


def build_join_condition(left: sa.FromClause, right: sa.FromClause, columns: str) -> Column:
    return sa.and_(*(left.c[name] == right.c[name] for name in columns.split()))


def build_literal_filter(column: Column, values: Iterable[str]) -> Column:
    """Return a condition that `column` equals one of `values`, as literals joined by OR.

    With IN or bound parameters, PostgreSQL does not use Airflow's partial indexes.
    """
    return sa.or_(*(column == sa.literal_column(f"'{value}'") for value in values))


def build_timestamp_literal(seconds: float) -> Column:
    return sa.literal(datetime.fromtimestamp(max(seconds, 0), UTC), sa.DateTime(timezone=True))
