"""Readers that convert each scheduler's tables to model records, with one package for each scheduler."""

from pkgutil import resolve_name

from healthmon.config.sources import SourceSettings
from healthmon.db.server_time import ServerTimeCallback
from healthmon.errors import SourceError
from healthmon.sources.base import Source
from healthmon.sources.database import Database
from healthmon.sources.polling import PollingSource

# Only the reader of a configured kind is imported.
_READER_CLASSES = {
    "dolphinscheduler": "healthmon.sources.dolphinscheduler.source:DolphinSchedulerReader",
    "airflow": "healthmon.sources.airflow.source:AirflowReader",
    "azkaban": "healthmon.sources.azkaban.source:AzkabanReader",
    "xxljob": "healthmon.sources.xxljob.source:XxlJobReader",
    "sql": "healthmon.sources.sql.source:SqlReader",
    "cron": "healthmon.sources.cron.source:CronReader",
}
# Any one of the tables identifies the scheduler kind.
_IDENTIFYING_TABLES = {
    "dolphinscheduler": ("t_ds_process_instance", "t_ds_workflow_instance"),
    "airflow": ("dag_run",),
    "azkaban": ("execution_flows",),
    "xxljob": ("xxl_job_log",),
}


def open_source(settings: SourceSettings, on_server_time: ServerTimeCallback | None = None) -> Source:
    """Open a source and detect the scheduler's kind, schema version and time zone. Raise SourceError on failure."""
    if settings.kind == "cron":
        return PollingSource(lambda: resolve_name(_READER_CLASSES["cron"])(settings), database=None)
    database = Database(settings.url, on_server_time)
    try:
        database.select_schema(
            table for kind, tables in _IDENTIFYING_TABLES.items() if settings.kind in (None, kind) for table in tables
        )
        reader_class = resolve_name(_READER_CLASSES[settings.kind or _detect_kind(database)])
        return PollingSource(lambda: reader_class(settings, database), database)
    except BaseException:
        database.close()
        raise


def _detect_kind(database: Database) -> str:
    kinds = [kind for kind, tables in _IDENTIFYING_TABLES.items() if any(map(database.has_table, tables))]
    if len(kinds) > 1:
        raise SourceError(f"{database} contains the tables of {' and '.join(kinds)}; set `kind` to one of them")
    if not kinds:
        raise SourceError(
            f"{database} has no readable tables of {', '.join(_IDENTIFYING_TABLES)}; check the database name and "
            "that this user may SELECT from them, or describe an in-house scheduler with `kind: sql`"
        )
    return kinds[0]
