"""Conversion of the `dag` table and its related tables to workflows."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple
from urllib.parse import quote

import sqlalchemy as sa

from healthmon.config.sources import SourceSettings
from healthmon.model.workflows import Link, LinkKind, SchedulePeriod, Workflow, WorkflowState
from healthmon.sources.airflow import schedule_periods, timetables
from healthmon.sources.airflow.audit_log import AirflowAuditLog
from healthmon.sources.airflow.definitions import DagDefinitionCache
from healthmon.sources.airflow.schema import AirflowSchema, build_timestamp_literal, get_optional_column
from healthmon.sources.polling import has_elapsed
from healthmon.sources.polling.catalog import compute_catalog_interval
from healthmon.utils.redaction import redact_text

_READS_PER_HASH_CHECK = 5  # hashes are stored with the documents, so they are the most expensive catalog query
_SCHEDULE_SAMPLE_SIZE = 200
_MAX_REDACTED_LENGTH = 5000
_MAX_ERROR_LENGTH = 300


class DagRow(NamedTuple):
    dag_id: str
    is_paused: bool
    is_draining: bool | None
    is_present: bool
    has_import_errors: bool
    owners: str | None
    bundle_name: str | None
    file_path: str | None
    schedule_summary: str | None
    max_active_runs: int | None


class AirflowCatalog:
    def __init__(
        self,
        settings: SourceSettings,
        schema: AirflowSchema,
        definitions: DagDefinitionCache,
        audit_log: AirflowAuditLog,
    ) -> None:
        self._settings, self._schema, self._definitions, self._audit_log = settings, schema, definitions, audit_log
        self.dags: dict[str, DagRow] = {}
        self._workflow_cache: dict[str, tuple[object, Workflow]] = {}
        self.deleted_dag_ids: set[str] = set()  # DAGs that have runs but no `dag` row
        self._resume_times: dict[tuple[str, float], float | None] = {}
        self._hashes_checked_at = -math.inf

    def get_warnings(self) -> list[str]:
        return [warning for dag_id in self.dags if (warning := self._definitions.get_definition(dag_id).parse_error)]

    def list_workflows(self) -> list[Workflow]:
        return [
            *(workflow for _, workflow in self._workflow_cache.values()),
            *(Workflow(key, key, state=WorkflowState.DELETED) for key in sorted(self.deleted_dag_ids)),
        ]

    def refresh_workflows(self, connection: sa.Connection, now: float, since: float) -> None:
        previous, self.dags = self.dags, self._read_dags(connection)
        self.deleted_dag_ids -= self.dags.keys()
        if not has_elapsed(
            _READS_PER_HASH_CHECK * compute_catalog_interval(len(self.dags)), self._hashes_checked_at, now
        ):
            self._definitions.refresh_versions(
                connection, since, [key for key, dag in self.dags.items() if previous.get(key) != dag]
            )
        else:
            self._definitions.refresh_versions(connection, since)
            self._hashes_checked_at = now
        self._definitions.retain_dags(self.dags.keys())

        tags, producers, errors = (
            self._read_tags(connection),
            self._read_producers(connection),
            self._read_import_errors(connection),
        )
        workflow_cache = {}
        for key, dag in self.dags.items():
            attributes = (dag, tags.get(key, ()), producers.get(key, ()), _get_import_error(dag, errors))
            resumed_at = self._find_resume_time(connection, dag)
            inputs = (attributes, resumed_at, self._definitions.get_versions(key), len(self._audit_log.get_pauses(key)))
            cached = self._workflow_cache.get(key)
            workflow_cache[key] = (
                cached
                if cached and cached[0] == inputs
                else (inputs, self._build_workflow(connection, *attributes, resumed_at))
            )
        self._workflow_cache = workflow_cache

    def _build_workflow(
        self,
        connection: sa.Connection,
        dag: DagRow,
        tags: Collection[str],
        producers: Collection[str],
        error: str | None,
        resumed_at: float | None,
    ) -> Workflow:
        workflow_state = _get_workflow_state(dag, error)
        version_periods = schedule_periods.build_version_periods(self._definitions.get_versions(dag.dag_id))
        if not version_periods and error is not None and self._schema.major_version == 2:
            version_periods = self._infer_schedule(connection, dag)
        is_stopped = workflow_state in (WorkflowState.PAUSED, WorkflowState.DELETED)
        state_periods = list(
            schedule_periods.build_state_periods(self._audit_log.get_pauses(dag.dag_id), is_stopped, resumed_at)
        )
        owner = (dag.owners or "").partition(",")[0].strip()
        asset_links = (Link(LinkKind.STARTED_BY, producer) for producer in sorted(producers))
        url, run_url = self._build_urls(dag.dag_id)
        return Workflow(
            key=dag.dag_id,
            name=dag.dag_id,
            project=owner,
            owner=owner,
            tags=tuple(sorted(tags)),
            state=workflow_state,
            import_error=error or "",
            schedule_periods=schedule_periods.merge_periods(
                version_periods, state_periods, self._audit_log.pause_coverage_start
            ),
            links=(*self._definitions.get_definition(dag.dag_id).links, *asset_links),
            url=url,
            run_url=run_url,
        )

    def _build_urls(self, dag_id: str) -> tuple[str, str]:
        if not self._settings.ui:
            return "", ""
        dag_url = f"{self._settings.ui.rstrip('/')}/dags/{quote(dag_id, safe='')}"
        if self._schema.major_version == 2:
            return f"{dag_url}/grid", f"{dag_url}/grid?dag_run_id={{run}}"
        return dag_url, f"{dag_url}/runs/{{run}}"

    def _find_resume_time(self, connection: sa.Connection, dag: DagRow) -> float | None:
        """Return the creation time of the first scheduled run after the last logged pause.

        Return None unless `dag` is active although its last log event is a pause.
        """
        pauses = self._audit_log.get_pauses(dag.dag_id)
        if dag.is_paused or dag.is_draining or not dag.is_present or not pauses or not pauses[-1].is_paused:
            return None
        key = (dag.dag_id, pauses[-1].timestamp)
        self._resume_times[key] = self._resume_times.get(key) or self._find_first_run_time(connection, *key)
        return self._resume_times[key]

    def _find_first_run_time(self, connection: sa.Connection, dag_id: str, timestamp: float) -> float | None:
        schema, run = self._schema, self._schema.run_table
        query = sa.select(schema.build_epoch_expression(run.c.queued_at)).where(
            run.c.dag_id == dag_id,
            run.c.run_type == "scheduled",
            schema.logical_date > build_timestamp_literal(timestamp),
        )
        created_at: float | None = connection.scalar(query.order_by(schema.logical_date).limit(1))
        return created_at and max(created_at, timestamp)

    def _infer_schedule(self, connection: sa.Connection, dag: DagRow) -> list[SchedulePeriod]:
        """Infer the schedule period of a broken DAG from its `dag` row and the fire times of its runs.

        Airflow 2 deletes a broken DAG's serialized document. The row keeps the interval, but not the timezone or
        bounds.
        """
        schema, run = self._schema, self._schema.run_table
        next_fire_time = connection.scalar(
            sa.select(schema.build_epoch_expression(schema.dag_table.c.next_dagrun_create_after)).where(
                schema.dag_table.c.dag_id == dag.dag_id
            )
        )
        try:
            timetable = timetables.parse_schedule_interval(json.loads(dag.schedule_summary or "null"), "UTC")
        except (ValueError, LookupError, TypeError):
            return []
        if timetable is None or next_fire_time is None:  # without a next fire time, the end date may have passed
            return []
        history_query = sa.select(schema.build_epoch_expression(schema.fire_time)).where(
            run.c.dag_id == dag.dag_id, run.c.run_type == "scheduled", schema.fire_time.is_not(None)
        )
        fire_times = {
            next_fire_time,
            *connection.scalars(history_query.order_by(schema.logical_date.desc()).limit(_SCHEDULE_SAMPLE_SIZE)),
        }
        zones = ["UTC", *sorted(self._definitions.get_timezones() | {self._settings.timezone or "UTC"})]
        period = timetables.infer_schedule_period(timetable, zones, sorted(fire_times, reverse=True))
        return [period] if period else []

    def _read_dags(self, connection: sa.Connection) -> dict[str, DagRow]:
        schema, dag = self._schema, self._schema.dag_table
        query = sa.select(
            dag.c.dag_id,
            dag.c.is_paused,
            get_optional_column(dag, "is_draining"),
            schema.dag_exists_condition,
            dag.c.has_import_errors,
            dag.c.owners,
            get_optional_column(dag, "bundle_name"),
            get_optional_column(dag, "relative_fileloc", dag.c.fileloc),
            schema.schedule_summary,
            dag.c.max_active_runs,
        )
        rows = (DagRow(sys.intern(dag_id), *fields) for dag_id, *fields in connection.execute(query))
        return {row.dag_id: row for row in sorted(rows)}

    def _read_tags(self, connection: sa.Connection) -> dict[str, set[str]]:
        return _group_values(
            connection.execute(sa.select(self._schema.tag_table.c.dag_id, self._schema.tag_table.c.name))
        )

    def _read_producers(self, connection: sa.Connection) -> dict[str, set[str]]:
        consumer, producer, asset_id = (
            self._schema.consumer_table,
            self._schema.producer_table,
            self._schema.asset_id_column,
        )
        query = sa.select(consumer.c.dag_id, producer.c.dag_id).where(
            consumer.c[asset_id] == producer.c[asset_id], consumer.c.dag_id != producer.c.dag_id
        )
        return _group_values(connection.execute(query))

    def _read_import_errors(self, connection: sa.Connection) -> dict[tuple[str | None, str], str]:
        if not any(dag.has_import_errors for dag in self.dags.values()):
            return {}
        table = self._schema.import_error_table
        query = sa.select(get_optional_column(table, "bundle_name"), table.c.filename, table.c.stacktrace)
        return {(bundle, file): _summarize_trace(trace or "") for bundle, file, trace in connection.execute(query)}


def _summarize_trace(trace: str) -> str:
    """Return the last line of `trace`, redacted and truncated."""
    return redact_text(trace.strip().rpartition("\n")[2].strip()[:_MAX_REDACTED_LENGTH])[:_MAX_ERROR_LENGTH]


def _group_values(pairs: Iterable[Any]) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for key, value in pairs:
        groups[key].add(value)
    return groups


def _get_import_error(dag: DagRow, errors: dict[tuple[str | None, str], str]) -> str | None:
    """Return the import error of `dag`, or None.

    Deleting a broken file removes its `import_error` row but leaves `has_import_errors` set.
    """
    if not dag.has_import_errors:
        return None
    file = dag.file_path or ""
    archive = "".join(file.partition(".zip")[:2])
    error = errors.get((dag.bundle_name, file), errors.get((dag.bundle_name, archive)))
    return None if error is None and not dag.is_present else error or "its file does not import"


def _get_workflow_state(dag: DagRow, error: str | None) -> WorkflowState:
    if not dag.is_present and error is None:
        return WorkflowState.DELETED
    if dag.is_paused or dag.is_draining:
        return WorkflowState.PAUSED
    return WorkflowState.ACTIVE if error is None else WorkflowState.BROKEN
