"""The source that drives a `SchedulerReader`: it owns the cursor and the transaction, and assembles the batches."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from healthmon.model.sources import Batch
from healthmon.sources.base import TaskTimingFilter
from healthmon.sources.database import Database
from healthmon.sources.polling.catalog import CatalogCache
from healthmon.sources.polling.cursor import HistoryLoad, PollingCursor
from healthmon.sources.polling.future_times import correct_future_times
from healthmon.sources.polling.high_water_mark import HighWaterMark
from healthmon.sources.polling.identity import DatabaseIdentity
from healthmon.sources.polling.poll import Poll
from healthmon.sources.polling.reader import SchedulerReader
from healthmon.sources.polling.round_robin import RoundRobinQueue
from healthmon.sources.polling.row_query import RowId
from healthmon.sources.polling.tracked_runs import TrackedRun, apply_updates
from healthmon.sources.polling.warning_log import WarningLog
from healthmon.sources.server_stats import read_database_load, read_replication_time


class PollingSource:
    def __init__(self, create_reader: Callable[[], SchedulerReader[Any, Any]], database: Database | None) -> None:
        self._create_reader, self._database = create_reader, database
        self._reader = create_reader()
        self.kind = self._reader.kind
        self.timings = TaskTimingFilter()
        self._warning_log = WarningLog()
        self._idle_queue = RoundRobinQueue[RowId]()
        self._is_reader_used = False
        self._last_result: tuple[str, Poll[Any]] | None = None  # the cursor that was returned last, and its poll

    @property
    def description(self) -> str:
        return self._reader.description

    def read_batch(self, cursor: str | None, now: float, since: float) -> tuple[Batch, str]:
        poll = self._create_poll(cursor, now, since)
        if self._database is None:
            batch = self._run_poll(poll)
        else:
            with self._database.open_snapshot() as poll.connection:
                poll.visible_until = read_replication_time(self._database, poll.connection, now)
                batch = self._run_poll(poll)
        poll.cursor.tracked_runs = [(run.row_id, run.open_key, run.details) for run in poll.tracked_runs.values()]
        self._last_result = msgspec.json.encode(poll.cursor).decode(), poll
        return batch, self._last_result[0]

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _create_poll(self, encoded_cursor: str | None, now: float, since: float) -> Poll[Any]:
        """Return a poll that continues the previous one if `encoded_cursor` is its cursor, or else has no caches."""
        last_result, self._last_result = self._last_result, None  # a poll that fails leaves its caches inconsistent
        is_first = False
        if last_result and last_result[0] == encoded_cursor:
            cursor, tracked_runs, catalog = last_result[1].cursor, last_result[1].tracked_runs, last_result[1].catalog
        else:
            if self._is_reader_used:
                self._reader = self._create_reader()
            stored_cursor = self._decode_cursor(encoded_cursor, now) if encoded_cursor else None
            is_first, self._is_reader_used, catalog = stored_cursor is None, True, CatalogCache()
            cursor = stored_cursor or PollingCursor(
                self.kind, since, self._reader.state_type(), HistoryLoad(since, now)
            )
            tracked_runs = {
                row_id: TrackedRun(row_id, details=details, open_key=open_key)
                for row_id, open_key, details in cursor.tracked_runs
            }
        return Poll(now, since, cursor, tracked_runs, catalog, self.timings, self._reader.read_catalog, now, is_first)

    def _decode_cursor(self, encoded_cursor: str, now: float) -> PollingCursor[Any] | None:
        """Return the decoded cursor, or None with a warning if it is not a cursor of this scheduler kind."""
        try:
            cursor = msgspec.json.decode(encoded_cursor, type=PollingCursor[self._reader.state_type])  # type: ignore[name-defined]
            if cursor.kind != self.kind:
                raise msgspec.DecodeError(f"`kind` is {cursor.kind!r}, expected {self.kind!r}")
        except msgspec.DecodeError as error:
            self._warning_log.update_warnings(
                [f"the stored cursor is invalid, so the history is reloaded: {error}"], now
            )
            return None
        return cursor

    def _run_poll(self, poll: Poll[Any]) -> Batch:
        reader, cursor = self._reader, poll.cursor
        reader.prepare_poll(poll)
        has_regressed = self._detect_restore(poll)
        rows = self._read_changed_rows(poll)
        history = cursor.history
        # An exclusive page leaves changes unread, unless the load starts in this snapshot and no run needs a recheck.
        has_skipped_changes = history and history.is_exclusive and (history.position or poll.tracked_runs)
        is_current = not poll.has_more_rows and not has_skipped_changes
        if history and not poll.has_more_rows:
            rows += self._read_history_page(poll, history)
        server_time = self._database.server_time if self._database else poll.now
        updates = correct_future_times(poll, reader.build_runs(poll, rows), server_time)
        runs, vanished = apply_updates(poll.tracked_runs, poll.rechecked_ids, updates)
        poll.require_workflows({run.workflow for run in runs})
        if self._database:
            cursor.identity = cursor.identity or DatabaseIdentity(self._database.address)
            cursor.identity.check_database(self._database.address, poll.catalog.workflows, has_regressed)
        health = reader.read_health(poll)
        if self._database:
            health = replace(health, database=read_database_load(self._database, poll.connection))
        for query in reader.queries:
            cursor.high_water_marks[query.name].record_row_fingerprint(poll.connection, query)
        reader.finish_poll(poll)

        history = cursor.history
        is_behind = not is_current or bool(history and history.is_reload)
        if not is_behind:
            unreported_since = max(cursor.read_until, poll.unreported_since or poll.visible_until)
            cursor.read_until = min(poll.visible_until, unreported_since)
        if poll.is_catalog_fresh:
            self._warning_log.catalog_warnings = poll.catalog_warnings
        return Batch(
            cursor.read_until,
            poll.reported_catalog,
            runs,
            vanished,
            health,
            loaded_since=history.loaded_since if history and not history.is_reload else None,
            is_loading=history is not None,
            is_behind=is_behind,
            warnings=self._warning_log.update_warnings(poll.row_warnings, poll.now),
        )

    def _detect_restore(self, poll: Poll[Any]) -> bool:
        """Return whether the row of a high-water mark was deleted or replaced.

        Replace each such high-water mark, or else start to load the history again.
        """
        high_water_marks, has_regressed = poll.cursor.high_water_marks, False
        for query in self._reader.queries:
            if query.name in high_water_marks and high_water_marks[query.name].has_regressed(poll.connection, query):
                if (replacement := self._reader.recover_high_water_mark(poll, query)) is None:
                    poll.start_history_load(poll.since)
                    return True
                high_water_marks[query.name], has_regressed = replacement, True
        return has_regressed

    def _read_changed_rows(self, poll: Poll[Any]) -> list[Any]:
        """Return the rows of the tracked runs that are due for a recheck, followed by the new rows."""
        reader, history = self._reader, poll.cursor.history
        if history and history.is_exclusive:
            return []
        idle_ids = list(reader.select_idle_ids(poll))
        poll.rechecked_ids = (poll.tracked_runs.keys() - idle_ids).union(
            self._idle_queue.get_next_batch(idle_ids, reader.idle_runs_per_poll)
        )
        rechecked_rows = reader.read_rows_by_id(poll, poll.rechecked_ids)
        return [*rechecked_rows, *reader.read_new_rows(poll, rechecked_rows)]

    def _read_history_page(self, poll: Poll[Any], history: HistoryLoad) -> list[Any]:
        if not history.position:
            poll.cursor.high_water_marks = {
                query.name: HighWaterMark.create_at_end(poll.connection, query.id_column, poll.now)
                for query in self._reader.queries
            }
            for tracked in poll.tracked_runs.values():  # these describe the rows before a restore or a downtime
                tracked.details = tracked.cache = None
        page = self._reader.read_history_page(poll, history)
        history.position, history.is_exclusive = page.next_position or (), page.is_exclusive
        history.loaded_since = min(history.loaded_since, poll.now if page.loaded_since is None else page.loaded_since)
        poll.cursor.history, poll.is_loading = history if page.next_position else None, True
        return list(page.rows)
