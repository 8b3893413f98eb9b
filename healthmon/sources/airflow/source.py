"""The Airflow reader, which rereads all open runs, and pages through history in descending order of id."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from healthmon.config.sources import SourceSettings
from healthmon.model.health import SchedulerHealth
from healthmon.model.workflows import Workflow
from healthmon.sources.airflow.audit_log import AirflowAuditLog
from healthmon.sources.airflow.catalog import AirflowCatalog
from healthmon.sources.airflow.change_detection import AirflowChangeDetector, AirflowState
from healthmon.sources.airflow.definitions import DagDefinitionCache
from healthmon.sources.airflow.health import ActiveTask, AirflowHealthReader
from healthmon.sources.airflow.rows import OPEN_STATES, AirflowRowReader, DagRunRow
from healthmon.sources.airflow.run_reader import RUN_STATES, AirflowRunReader
from healthmon.sources.airflow.schema import AirflowSchema, build_timestamp_literal
from healthmon.sources.database import Database
from healthmon.sources.id_queries import read_max_id
from healthmon.sources.polling import (
    HighWaterMark,
    HistoryLoad,
    HistoryPage,
    Poll,
    RoundRobinQueue,
    RowId,
    RowQuery,
    SchedulerReader,
    TrackedRun,
)

HISTORY_IDS_PER_BATCH = 200_000
UNCHANGED_RUNS_PER_POLL = 10  # unchanged open runs whose tasks are reread at each poll, round-robin


class AirflowReader(SchedulerReader[DagRunRow, AirflowState]):
    """An open run's `cache` is the fingerprint of its row and its active tasks."""

    kind = "airflow"
    state_type = AirflowState

    def __init__(self, settings: SourceSettings, database: Database) -> None:
        schema = self._schema = AirflowSchema(database)
        self._row_reader, self._audit_log = AirflowRowReader(schema), AirflowAuditLog(schema)
        self._definitions = DagDefinitionCache(schema)
        self._catalog = AirflowCatalog(settings, schema, self._definitions, self._audit_log)
        self._change_detector = AirflowChangeDetector(schema, self._row_reader, self._audit_log)
        self._run_reader = AirflowRunReader(
            schema, self._row_reader, self._definitions, self._audit_log, settings.get_grace_seconds(self.kind)
        )
        self._health_reader = AirflowHealthReader(schema)
        self.queries = [self._row_reader.run_query, self._change_detector.log_query]
        self._unchanged_queue = RoundRobinQueue[int]()
        self._open_rows: list[DagRunRow] = []
        self._active_tasks: list[ActiveTask] = []

    @property
    def description(self) -> str:
        return f"Airflow {self._schema.version_range} layout, UTC (stored with the times)"

    def prepare_poll(self, poll: Poll[AirflowState]) -> None:
        if not self._audit_log.is_loaded:
            self._audit_log.load_events(poll.connection, poll.since)

    def recover_high_water_mark(self, poll: Poll[AirflowState], query: RowQuery[Any]) -> HighWaterMark | None:
        """Load the audit log again. If only `log` has regressed, as after a cleanup, the runs need no reload."""
        self._audit_log.load_events(poll.connection, poll.since)
        return HighWaterMark.create_at_end(poll.connection, query.id_column, poll.now) if query.name == "log" else None

    def read_rows_by_id(self, poll: Poll[AirflowState], ids: Collection[RowId]) -> list[DagRunRow]:
        """Also return every other open run, because a cleared run is queued again in its old row."""
        open_rows = self._row_reader.read_open_runs(poll.connection)
        return [*open_rows, *super().read_rows_by_id(poll, set(ids).difference(row.id for row in open_rows))]

    def read_new_rows(self, poll: Poll[AirflowState], rechecked_rows: Sequence[DagRunRow]) -> list[DagRunRow]:
        new_rows = super().read_new_rows(poll, rechecked_rows)
        logged_rows = self._change_detector.read_logged_runs(poll, [*rechecked_rows, *new_rows])
        for row_id in poll.tracked_runs.keys() & {row.id for row in logged_rows}:
            poll.tracked_runs[row_id].cache = None  # a task may have started and ended since the previous poll
        poll.require_workflows({row.dag_id for row in new_rows})
        # A run may reference a version that was created after the catalog was read.
        edited_dag_ids = {
            row.dag_id
            for row in new_rows
            if row.version_id and not self._definitions.has_version(row.dag_id, row.version_id)
        }
        self._definitions.refresh_versions(poll.connection, poll.since, edited_dag_ids)
        is_scan_due = not poll.has_more_rows and not poll.cursor.history
        return [*new_rows, *logged_rows, *(self._change_detector.scan_recent_runs(poll) if is_scan_due else ())]

    def read_history_page(self, poll: Poll[AirflowState], history: HistoryLoad) -> HistoryPage[DagRunRow]:
        """Return a page of runs. All ids are scanned, because a run of any age may have been cleared and run again."""
        run, open_rows = self._schema.run_table.c, []
        if not history.position:
            open_rows = self._row_reader.read_open_runs(poll.connection)
            self._change_detector.restart_scan(poll)
        (max_id,) = history.position or (poll.cursor.high_water_marks["runs"].max_id,)
        min_id = max_id + 1 - HISTORY_IDS_PER_BATCH
        is_recent = sa.func.coalesce(run.end_date, run.start_date, run.queued_at) > build_timestamp_literal(poll.since)
        rows = self._row_reader.run_query.read_rows(
            poll.connection, run.id.between(min_id, max_id), is_recent, order_by=[run.id.desc()], limit=self.page_size
        )
        next_id = read_max_id(poll.connection, run.id, below=rows[-1].id if len(rows) == self.page_size else min_id)
        oldest_time = min((row.created_at or row.started_at or poll.now for row in rows), default=poll.now)
        return HistoryPage(open_rows + rows, (next_id,) if next_id else None, max(poll.since, oldest_time))

    def build_runs(self, poll: Poll[AirflowState], rows: Sequence[DagRunRow]) -> Iterator[TrackedRun]:
        """Read the tasks of all `rows`, except those of most open runs whose fingerprint is unchanged."""
        rows_by_id = {row.id: row for row in rows}
        self._open_rows = [row for row in rows_by_id.values() if row.state in OPEN_STATES]
        self._active_tasks = self._health_reader.read_active_tasks(poll.connection)
        fingerprints = _compute_open_fingerprints(self._open_rows, self._active_tasks)
        unchanged_ids = [
            row_id for row_id, fingerprint in fingerprints.items() if poll.get_cache(row_id) == fingerprint
        ]
        for row_id in set(unchanged_ids).difference(
            self._unchanged_queue.get_next_batch(unchanged_ids, UNCHANGED_RUNS_PER_POLL)
        ):
            del rows_by_id[row_id]
            yield poll.tracked_runs[row_id]
        self._change_detector.record_fingerprints(poll, rows_by_id.values())
        dag_ids = {row.dag_id for row in rows_by_id.values()}
        poll.require_workflows(dag_ids)
        if deleted_dag_ids := dag_ids.difference(poll.catalog.workflows):
            self._catalog.deleted_dag_ids |= deleted_dag_ids
            poll.report_catalog(self._catalog.list_workflows())
        runs = self._run_reader.read_runs(poll, [row for row in rows_by_id.values() if row.state in RUN_STATES])
        for row_id, row in rows_by_id.items():
            if row_id not in runs:
                poll.row_warnings.append(
                    f"run {row.run_id!r} of DAG {row.dag_id!r} is skipped: state is {row.state!r}, "
                    f"expected one of {', '.join(RUN_STATES)}"
                )
            yield TrackedRun(row_id, runs.get(row_id), cache=fingerprints.get(row_id))

    def read_catalog(self, poll: Poll[AirflowState]) -> list[Workflow]:
        self._catalog.refresh_workflows(poll.connection, poll.now, poll.since)
        poll.catalog_warnings += self._catalog.get_warnings()
        return self._catalog.list_workflows()

    def read_health(self, poll: Poll[AirflowState]) -> SchedulerHealth:
        return self._health_reader.read_health(
            poll.connection, poll.visible_until, self._catalog.dags, self._open_rows, self._active_tasks
        )


def _compute_open_fingerprints(open_rows: Sequence[DagRunRow], tasks: Sequence[ActiveTask]) -> dict[int, int]:
    task_hashes: Counter[tuple[str, str]] = Counter()
    for task in tasks:
        task_hashes[task.dag_id, task.run_id] += hash((task.task_id, task.state, task.try_number))
    return {
        row.id: hash(
            (row.dag_id, row.run_id, row.state, row.queued_at, row.started_at, task_hashes[row.dag_id, row.run_id])
        )
        for row in open_rows
    }
