"""The Azkaban reader, which finds new executions by id and pages through history by end time."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from healthmon.config.sources import SourceSettings
from healthmon.model.health import SchedulerHealth
from healthmon.model.runs import Origin, RunState
from healthmon.model.workflows import Workflow
from healthmon.sources.azkaban.blobs import BlobDecodeError, decode_blob, to_epoch_seconds
from healthmon.sources.azkaban.catalog import AzkabanCatalog
from healthmon.sources.azkaban.executions import RUN_STATE_BY_STATUS, ExecutionRow, ParsedExecution, build_workflow_key
from healthmon.sources.azkaban.flows import ExecutionGraph, FlowData
from healthmon.sources.azkaban.health import read_health
from healthmon.sources.azkaban.origins import classify_origin
from healthmon.sources.azkaban.tables import AzkabanTables
from healthmon.sources.database import Database
from healthmon.sources.polling import (
    HighWaterMark,
    HistoryLoad,
    HistoryPage,
    Poll,
    RowQuery,
    SchedulerReader,
    TrackedRun,
)
from healthmon.utils.units import DAY


class AzkabanState(msgspec.Struct):
    newest_submit_time: int = 0  # every row that was submitted up to this time, in epoch milliseconds, has been read


class AzkabanReader(SchedulerReader[ExecutionRow, AzkabanState]):
    """A tracked run's `cache` is its ParsedExecution, and its `details` map its workflow's key to its origin.

    The origin is stored because the schedule from which it was inferred may be deleted.
    """

    kind = "azkaban"
    state_type = AzkabanState

    def __init__(self, settings: SourceSettings, database: Database) -> None:
        self._tables = AzkabanTables(database)
        self._catalog = AzkabanCatalog(self._tables, settings.ui)
        self.queries = [self._tables.run_query]

    @property
    def description(self) -> str:
        if "execution_source" in self._tables.runs.c:
            return "4.x layout; each schedule names its zone"
        return "3.x layout, in which scheduled runs are inferred; each schedule names its zone"

    def recover_high_water_mark(self, poll: Poll[AzkabanState], query: RowQuery[Any]) -> HighWaterMark:
        """Return a high-water mark at the last known row. After a restore, only later runs reuse an id."""
        is_known = self._tables.runs.c.submit_time <= poll.state.newest_submit_time
        known_rows = query.read_rows(poll.connection, is_known, order_by=[query.id_column.desc()], limit=1)
        return HighWaterMark(known_rows[0].exec_id if known_rows else 0)

    def read_new_rows(self, poll: Poll[AzkabanState], rechecked_rows: Sequence[ExecutionRow]) -> Sequence[ExecutionRow]:
        rows = super().read_new_rows(poll, rechecked_rows)
        poll.require_workflows({row.workflow for row in rows})
        # The first run of a 3.x schedule that has not been read yet is inferred to be manual.
        if not poll.is_catalog_fresh and any(
            not row.execution_source and self._classify_origin(poll, row) is Origin.MANUAL for row in rows
        ):
            poll.refresh_catalog()
        return rows

    def read_history_page(self, poll: Poll[AzkabanState], history: HistoryLoad) -> HistoryPage[ExecutionRow]:
        since = max(1, int(history.since * 1000))
        poll.state.newest_submit_time = max(poll.state.newest_submit_time, since)
        unfinished_rows = [] if history.position else self._tables.read_unfinished(poll.connection)
        ended_rows = self._tables.read_ended_before(
            poll.connection, history.position or (2**62, 0), since, self.page_size
        )
        rows = [row for row in unfinished_rows if row.is_changeable(history.since)] + ended_rows
        if len(ended_rows) < self.page_size:
            return HistoryPage(rows, None)
        return HistoryPage(rows, (rows[-1].end_time, rows[-1].exec_id), to_epoch_seconds(rows[-1].end_time))

    def build_runs(self, poll: Poll[AzkabanState], rows: Sequence[ExecutionRow]) -> Iterator[TrackedRun]:
        newest_submit_time = min(max((row.submit_time or 0 for row in rows), default=0), int(poll.now * 1000))
        poll.state.newest_submit_time = max(poll.state.newest_submit_time, newest_submit_time)
        flows = {(row.project_id, row.flow_id) for row in rows}
        self._catalog.flows_with_runs |= flows
        poll.require_workflows(())
        if any(build_workflow_key(*flow) not in poll.catalog.workflows for flow in flows):
            poll.report_catalog(self._catalog.build_workflows())
        changed_rows = {}
        for row in rows:
            previous: ParsedExecution | None = poll.get_cache(row.exec_id)
            # A tracked finished run is re-evaluated until it has an end time or has been inactive for a day.
            if previous and previous.row == row and previous.has_blob and previous.run.is_open:
                yield poll.tracked_runs[row.exec_id]
            else:
                changed_rows[row.exec_id] = row
        for execution in self._parse_executions(poll, changed_rows):
            row, run = execution.row, execution.run
            yield TrackedRun(row.exec_id, run, row.is_changeable(poll.now - DAY), {run.workflow: run.origin}, execution)

    def read_catalog(self, poll: Poll[AzkabanState]) -> Iterator[Workflow]:
        self._catalog.refresh_definitions(poll.connection)
        poll.catalog_warnings += self._catalog.get_warnings()
        return self._catalog.build_workflows()

    def read_health(self, poll: Poll[AzkabanState]) -> SchedulerHealth:
        open_runs = [tracked.cache for tracked in poll.tracked_runs.values() if tracked.open_key]
        return read_health(poll.connection, self._tables, open_runs, poll.now)

    def _classify_origin(self, poll: Poll[AzkabanState], row: ExecutionRow) -> Origin:
        tracked = poll.tracked_runs.get(row.exec_id)
        if tracked and not row.execution_source and row.workflow in tracked.details:
            return Origin(tracked.details[row.workflow])
        return classify_origin(row, self._catalog.triggers.get(row.workflow), self._tables, poll.connection)

    def _parse_executions(self, poll: Poll[AzkabanState], rows: dict[int, ExecutionRow]) -> Iterator[ParsedExecution]:
        origins = {exec_id: self._classify_origin(poll, row) for exec_id, row in rows.items()}
        old_ids = {
            exec_id for exec_id, row in rows.items() if (to_epoch_seconds(row.end_time) or poll.now) < poll.now - DAY
        }
        # A manual run may have disabled jobs, which only its blob records.
        countable_ids = [
            exec_id
            for exec_id in old_ids
            if rows[exec_id].state is RunState.SUCCEEDED and origins[exec_id] is not Origin.MANUAL
        ]
        job_counts = self._tables.count_jobs_of_successful_runs(poll.connection, countable_ids)
        for exec_id, job_count in job_counts.items():
            yield ParsedExecution(rows[exec_id], rows[exec_id].build_successful_run(origins[exec_id], job_count))
        for exec_id, blob, encoding in self._tables.read_blobs(
            poll.connection, sorted(rows.keys() - job_counts.keys())
        ):
            row = rows[exec_id]
            if row.status not in RUN_STATE_BY_STATUS:
                poll.row_warnings.append(
                    f"execution {exec_id}: status is {row.status}, expected a known status code; "
                    "it counts as running or, once it has an end time, as failed"
                )
            try:
                graph = ExecutionGraph(FlowData() if blob is None else decode_blob(blob, encoding, FlowData))
            except BlobDecodeError as error:
                poll.row_warnings.append(
                    f"execution {exec_id}: cannot decode flow_data, so its jobs are omitted: {error}"
                )
                graph = ExecutionGraph(FlowData())
            run = row.build_run(origins[exec_id], graph, include_timings=exec_id not in old_ids)
            running_count, queued_count = (graph.running_job_count, graph.queued_job_count) if run.is_open else (0, 0)
            yield ParsedExecution(row, run, running_count, queued_count, has_blob=blob is not None)
