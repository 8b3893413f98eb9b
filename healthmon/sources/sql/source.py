"""The reader of an in-house scheduler, whose cost at each poll does not grow with the history.

History is scanned once, by id. After that, changes are found by `updated_at` if the query has it. If not, new rows
are found by their increasing ids, and reruns of old rows by a cyclic rescan of the table, one batch at each poll.
"""

from collections.abc import Collection, Iterator, Sequence

import msgspec
import sqlalchemy as sa

from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError
from healthmon.model.runs import Run, RunState
from healthmon.model.workflows import Workflow
from healthmon.sources.database import Database
from healthmon.sources.naive_times import reject_future_starts
from healthmon.sources.polling import (
    HistoryLoad,
    HistoryPage,
    Poll,
    RoundRobinQueue,
    RowId,
    SchedulerReader,
    TrackedRun,
)
from healthmon.sources.polling.high_water_mark import GAP_TIMEOUT_SECONDS
from healthmon.sources.sql.catalog import SqlCatalog
from healthmon.sources.sql.query import QueryRow, UserQuery, get_text, is_unset, normalize_id
from healthmon.sources.sql.run_reader import SqlRunReader
from healthmon.sources.sql.table_scan import build_activity_condition, scan_next_rows
from healthmon.sources.sql.timezone_check import TimezoneLagDetector
from healthmon.utils.units import DAY, HOUR

_SCANS_PER_PAGE = 20
_ROWS_PER_RESCAN = 2000
_MAX_FAILED_RUNS = 1000
_FAILED_RUNS_PER_POLL = 100
_FINGERPRINT_CACHE_SIZE = 50_000
_MAX_ACTIVE_UNTIMED_ROWS = 5000
_TIME_COLUMNS = ("started_at", "ended_at", "submitted_at", "due_at")


class SqlRescanPosition(msgspec.Struct):
    """The position in one cycle of the rescan for the rows that were active after `since`."""

    since: float
    start_time: float
    below_id: RowId | None = None


class SqlState(msgspec.Struct, omit_defaults=True):
    change_column: str | None = None  # "id" or "updated_at"; None until the `runs` query has returned a row
    changes_since: float = 0
    has_overflow: bool = False  # at the previous poll, the recently updated rows exceeded a page
    rescan: SqlRescanPosition | None = None
    failed_run_ids: list[RowId] = []  # the runs most likely to be rerun, newest last
    timezone_lag: TimezoneLagDetector | None = None


class SqlReader(SchedulerReader[QueryRow, SqlState]):
    kind = "sql"
    state_type = SqlState

    def __init__(self, settings: SourceSettings, database: Database) -> None:
        self._zone = settings.timezone
        queries = self._user_queries = {
            name: UserQuery(database, name, select, self._zone) for name, select in settings.queries or () if select
        }
        self._runs = queries["runs"]
        self._change_column = "updated_at" if "updated_at" in self._runs else "id"
        self._catalog = SqlCatalog(queries["workflows"], queries.get("links"), settings.schedule_timezone or self._zone)
        self._run_reader = SqlRunReader(settings, self._runs, queries.get("tasks"))
        self._failed_queue = RoundRobinQueue[RowId]()
        self._new_ids: set[RowId] = set()  # of the rows above the previous high-water mark
        self._fingerprints: dict[RowId, int] = {}  # the hash of each recently reported run, without its tasks

    @property
    def description(self) -> str:
        query_names = ", ".join(self._user_queries)
        return f"own queries for {query_names}, followed by {self._change_column}, {self._zone or 'zoned times'}"

    def prepare_poll(self, poll: Poll[SqlState]) -> None:
        """Check the zone, and load the history if the `runs` query has its first rows or another change column."""
        state, id_column = poll.state, self._runs["id"]
        if self._zone:
            if not state.timezone_lag or state.timezone_lag.zone != self._zone:
                state.timezone_lag = TimezoneLagDetector(self._zone)
            state.timezone_lag.check_timezone(poll.connection, self._runs, poll.visible_until)
        if state.change_column != self._change_column:
            sample_id = poll.connection.scalar(sa.select(id_column).where(id_column.is_not(None)).limit(1))
            if self._change_column == "id" and not isinstance(sample_id, int | None):
                raise SourceError(
                    f"queries.runs: column id has type {type(sample_id).__name__}, "
                    "but polling by id requires integers; add a column updated_at that is set whenever a row changes"
                )
            state.change_column = None if sample_id is None else self._change_column
            if state.change_column:
                poll.start_history_load(poll.since)
        self.queries = [self._runs.row_query] if state.change_column == "id" else []

    def select_idle_ids(self, poll: Poll[SqlState]) -> list[RowId]:
        """Return the ids of the open rows without a time, except for the highest ones."""
        return sorted(row_id for row_id, run in poll.tracked_runs.items() if not run.open_key)[
            :-_MAX_ACTIVE_UNTIMED_ROWS
        ]

    def read_rows_by_id(self, poll: Poll[SqlState], ids: Collection[RowId]) -> list[QueryRow]:
        """Also return the next failed runs in round-robin order, because a rerun may overwrite their rows."""
        failed_ids = self._failed_queue.get_next_batch(poll.state.failed_run_ids, _FAILED_RUNS_PER_POLL)
        conditions = self._runs.build_id_conditions("id", {*ids, *failed_ids})
        return [row for condition in conditions for row in self._runs.read_rows(poll.connection, condition)]

    def read_new_rows(self, poll: Poll[SqlState], rechecked_rows: Sequence[QueryRow]) -> Sequence[QueryRow]:
        if poll.state.change_column == "id":
            new_rows = super().read_new_rows(poll, rechecked_rows)
            self._new_ids = {row["id"] for row in new_rows}
            return [*new_rows, *self._continue_rescan(poll)]
        return self._read_updated_rows(poll) if poll.state.change_column else []

    def read_history_page(self, poll: Poll[SqlState], history: HistoryLoad) -> HistoryPage[QueryRow]:
        if not poll.state.change_column:
            return HistoryPage([], None)
        if not history.position:
            poll.state.changes_since = poll.visible_until
            poll.state.rescan = SqlRescanPosition(poll.visible_until - GAP_TIMEOUT_SECONDS, poll.visible_until)
        (below_id,) = history.position or (None,)
        rows: list[QueryRow] = []
        for _ in range(_SCANS_PER_PAGE):
            scanned_rows, below_id = scan_next_rows(
                poll.connection, self._runs, below_id, self.page_size, history.since, poll.now
            )
            rows += scanned_rows
            if below_id is None or len(rows) >= self.page_size:
                break
        # Only increasing integer ids indicate how far back in time the scan has progressed.
        last_rows = [row for row in scanned_rows if row["id"] == below_id] if isinstance(below_id, int) else []
        loaded_since = next((run.submitted for run in self._run_reader.parse_runs(poll, last_rows).values()), None)
        return HistoryPage(rows, None if below_id is None else (below_id,), loaded_since)

    def build_runs(self, poll: Poll[SqlState], rows: Sequence[QueryRow]) -> Iterator[TrackedRun]:
        timed_rows = []
        for row in rows:
            if any(not is_unset(row.get(column)) for column in _TIME_COLUMNS):
                timed_rows.append(row)
            elif self._run_reader.is_open(row):
                yield TrackedRun(normalize_id(row["id"]), is_changeable=True)  # recheck it until it has a time
            else:
                timed_rows.append(self._add_end_time(poll, row))
        runs = self._run_reader.parse_runs(poll, timed_rows)
        if poll.is_first:  # one or two runs in the future are outliers
            reject_future_starts(
                self._zone or "UTC", (run.started for run in runs.values()), poll.now, tolerated_count=2
            )
        runs = {row_id: run for row_id, run in runs.items() if poll.is_reportable(row_id, run)}
        _record_failed_runs(poll, runs)
        candidates = {
            row_id: run for row_id, run in runs.items() if run.is_open or self._fingerprints.get(row_id) != hash(run)
        }
        for row_id, run in self._run_reader.attach_tasks(poll, candidates).items():
            self._fingerprints.pop(row_id, None)  # so that the entry moves to the end
            self._fingerprints[row_id] = hash(runs[row_id])
            yield TrackedRun(row_id, run)
        if len(self._fingerprints) > 2 * _FINGERPRINT_CACHE_SIZE:
            self._fingerprints = dict(list(self._fingerprints.items())[-_FINGERPRINT_CACHE_SIZE:])

    def read_catalog(self, poll: Poll[SqlState]) -> list[Workflow]:
        poll.catalog_warnings += [
            f"queries.{name}: unknown columns are ignored: {', '.join(query.unused_columns)}; "
            f"the optional columns are {', '.join(query.optional_columns) or 'none'}"
            for name, query in self._user_queries.items()
            if query.unused_columns
        ]
        poll.catalog_warnings += [
            f"queries.{name}: {' and '.join(query.blocking_clauses)} can make the database read the whole table at "
            "each poll; expected only columns, joins, CASE and correlated subqueries"
            for name, query in self._user_queries.items()
            if query.blocking_clauses and name in ("runs", "tasks")
        ]
        return self._catalog.read_workflows(poll.connection, poll.catalog_warnings)

    def _add_end_time(self, poll: Poll[SqlState], row: QueryRow) -> QueryRow:
        """Return a finished `row` that has no time, with the time of its change as `ended_at` if that is known."""
        if not is_unset(row.get("updated_at")):
            return row | {"ended_at": self._runs.parse_timestamp(row, "updated_at")}
        row_id = normalize_id(row["id"])
        if row_id in self._new_ids or row_id in poll.tracked_runs or row_id in poll.state.failed_run_ids:
            return row | {"ended_at": poll.assume_time(get_text(row, "workflow_id"), get_text(row, "id"))}
        return row

    def _read_updated_rows(self, poll: Poll[SqlState]) -> list[QueryRow]:
        """Return the rows that were updated since the previous poll.

        If they exceed a page, as after a downtime or an UPDATE of the whole table, reload the history once. Until the
        overlap between polls has passed those rows, read only the updated rows that were also active recently.
        """
        state, earliest_time = poll.state, poll.state.changes_since - GAP_TIMEOUT_SECONDS
        is_updated = self._runs.build_since_condition(poll.connection, "updated_at", earliest_time, poll.now)
        rows = self._runs.read_rows(poll.connection, is_updated, limit=self.page_size)
        had_overflow, state.has_overflow = state.has_overflow, len(rows) == self.page_size
        is_after_downtime, state.changes_since = poll.visible_until - state.changes_since > HOUR, poll.visible_until
        if not state.has_overflow:
            return rows
        if is_after_downtime or not had_overflow:
            poll.start_history_load(earliest_time - DAY if is_after_downtime else poll.since)
        if is_after_downtime:
            return []
        is_active = build_activity_condition(poll.connection, self._runs, earliest_time, poll.now)
        return self._runs.read_rows(poll.connection, is_updated, is_active)

    def _continue_rescan(self, poll: Poll[SqlState]) -> list[QueryRow]:
        rescan = poll.state.rescan
        if rescan is None or poll.cursor.history or poll.has_more_rows:
            return []
        rows, rescan.below_id = scan_next_rows(
            poll.connection, self._runs, rescan.below_id, _ROWS_PER_RESCAN, rescan.since, poll.now
        )
        if rescan.below_id is None:
            poll.state.rescan = SqlRescanPosition(rescan.start_time - GAP_TIMEOUT_SECONDS, poll.visible_until)
        return rows


def _record_failed_runs(poll: Poll[SqlState], runs: dict[RowId, Run]) -> None:
    """Update `failed_run_ids` from `runs`. A history page holds older runs than those that are already recorded."""
    failed_ids = {row_id for row_id, run in runs.items() if run.state in (RunState.FAILED, RunState.KILLED)}
    kept_ids = [row_id for row_id in poll.state.failed_run_ids if row_id in failed_ids or row_id not in runs]
    new_ids = sorted(failed_ids.difference(kept_ids), key=lambda row_id: runs[row_id].effective_end_time)
    poll.state.failed_run_ids = (new_ids + kept_ids if poll.is_loading else kept_ids + new_ids)[-_MAX_FAILED_RUNS:]
