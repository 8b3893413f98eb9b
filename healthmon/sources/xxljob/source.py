"""The XXL-JOB reader, which finds new log rows by id and pages through history in descending order of id."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from healthmon.config.sources import SourceSettings
from healthmon.model.health import SchedulerHealth
from healthmon.model.workflows import Workflow
from healthmon.sources.database import Database
from healthmon.sources.polling import (
    HighWaterMark,
    HistoryLoad,
    HistoryPage,
    Poll,
    RowId,
    RowQuery,
    SchedulerReader,
    TrackedRun,
    has_elapsed,
)
from healthmon.sources.xxljob.catalog import XxlJobCatalog
from healthmon.sources.xxljob.expiry import ExpiryDetector
from healthmon.sources.xxljob.grouping import assign_entries
from healthmon.sources.xxljob.health import read_active_applications, read_health
from healthmon.sources.xxljob.log_rows import DispatchOutcome, TriggerType, XxlJobLogEntry, parse_entry, parse_line_id
from healthmon.sources.xxljob.run_builder import LogEntryGroup
from healthmon.sources.xxljob.tables import XxlJobTables
from healthmon.sources.xxljob.timezones import detect_zones
from healthmon.utils.units import DAY, MINUTE

ZONE_CHECK_INTERVAL = 15 * MINUTE
RECENT_ACTIVITY_SECONDS = 10 * MINUTE
MAX_FINISHED_GROUPS_PER_JOB = 100

_MAX_RUN_SECONDS = 2 * DAY  # handle_time has no index, so history is selected by trigger_time
_HISTORY_RANGE_COUNT = 32

_Row = XxlJobLogEntry | LogEntryGroup  # a row that is not assigned to a run yet, or the reread rows of a tracked run


class XxlJobState(msgspec.Struct, omit_defaults=True):
    newest_trigger_time: float = 0.0  # of the row at the high-water mark
    unassigned_row_ids: list[int] = []  # rows whose run is not known yet


class XxlJobReader(SchedulerReader[_Row, XxlJobState]):
    """A tracked run has the id of its first row, and its `cache` is its LogEntryGroup.

    Its `details` are its job, the ids of its later rows, and whether its first row's trigger type was unwritten.
    """

    kind = "xxljob"
    state_type = XxlJobState
    page_size = 20_000
    idle_runs_per_poll = 200

    def __init__(self, settings: SourceSettings, database: Database) -> None:
        self._settings, self._tables = settings, XxlJobTables(database)
        self.queries = [self._tables.line_query]
        self._expiry_detector = ExpiryDetector()
        self._catalog = XxlJobCatalog(settings.ui, self._expiry_detector)
        self._zone_check_time = -math.inf
        self._applications: set[str] = set()
        with database.open_snapshot() as connection:
            self._zones = detect_zones(connection, self._tables, settings, None)

    @property
    def description(self) -> str:
        return f"{self._tables.layout_versions} layout, {self._zones.description}"

    def prepare_poll(self, poll: Poll[XxlJobState]) -> None:
        """Detect the zones periodically, because a detected fixed offset does not follow daylight saving."""
        if has_elapsed(ZONE_CHECK_INTERVAL, self._zone_check_time, poll.now):
            self._zones = detect_zones(poll.connection, self._tables, self._settings, poll.now)
            self._zone_check_time = poll.now

    def recover_high_water_mark(self, poll: Poll[XxlJobState], query: RowQuery[Any]) -> HighWaterMark:
        """Return a high-water mark at the last known row. After a purge or a restore, only later rows reuse an id."""
        stored_time = self._zones.clock.format_timestamp(poll.state.newest_trigger_time + 1)
        return HighWaterMark(self._tables.read_last_id_before(poll.connection, stored_time))

    def select_idle_ids(self, poll: Poll[XxlJobState]) -> Iterable[RowId]:
        """Return the runs without recent activity, which may never get a result, except each job's newest open one."""
        tracked_runs = sorted(poll.tracked_runs.items())
        newest_open_ids = {tracked.open_key[0]: row_id for row_id, tracked in tracked_runs if tracked.open_key}
        return [
            row_id
            for row_id, tracked in tracked_runs
            if tracked.cache
            and tracked.cache.last_activity_time <= poll.cursor.read_until - RECENT_ACTIVITY_SECONDS
            and newest_open_ids.get(tracked.cache.first_entry.job) != row_id
        ]

    def read_rows_by_id(self, poll: Poll[XxlJobState], ids: Collection[Any]) -> list[_Row]:
        details_by_id = {first_id: poll.tracked_runs[first_id].details for first_id in sorted(ids)}
        all_ids = {*ids, *poll.state.unassigned_row_ids}.union(*(details[1] for details in details_by_id.values()))
        lines = self._tables.line_query.read_by_id(poll.connection, all_ids)
        entries_by_id = {entry.id: entry for entry in self._parse_lines(poll, lines)}
        rows: list[_Row] = [
            entries_by_id[row_id] for row_id in poll.state.unassigned_row_ids if row_id in entries_by_id
        ]
        for first_id, (job, later_ids, was_unwritten) in details_by_id.items():
            entries = [entry for entry in map(entries_by_id.get, (first_id, *later_ids)) if entry and entry.job == job]
            if len(entries) > len(later_ids) and (entries[0].is_first_of_run or not was_unwritten):
                rows.append(LogEntryGroup(entries))
            elif was_unwritten:  # the row proved to be a retry or a shard of another run
                rows += entries
        return rows

    def read_new_rows(self, poll: Poll[XxlJobState], rechecked_rows: Sequence[_Row]) -> Sequence[_Row]:
        entries = self._parse_lines(poll, poll.read_unseen_rows(self._tables.line_query, self.page_size))
        _record_newest_entry(poll, entries[-1:])
        return entries

    def read_history_page(self, poll: Poll[XxlJobState], history: HistoryLoad) -> HistoryPage[_Row]:
        """Return a page of log rows. The position is the lowest id to load and the lowest id that is loaded."""
        tables, max_id = self._tables, poll.cursor.high_water_marks["runs"].max_id
        min_id, end_id = history.position or (self._find_min_history_id(poll, history.since) or max_id, max_id + 1)
        lines = tables.line_query.read_rows(
            poll.connection, tables.id.between(min_id, end_id - 1), order_by=[tables.id.desc()], limit=self.page_size
        )
        entries = self._parse_lines(poll, lines)
        _record_newest_entry(poll, entries[:1])
        rows = (
            self._parse_lines(poll, () if history.position else tables.read_unfinished(poll.connection, max_id))
            + entries
        )
        next_position = (min_id, parse_line_id(lines[-1])) if len(lines) == self.page_size else None
        return HistoryPage(rows, next_position, entries[-1].trigger_time if entries else None)

    def build_runs(self, poll: Poll[XxlJobState], rows: Sequence[_Row]) -> Iterator[TrackedRun]:
        # While catching up, evaluate at the newest row's time, so that an unread retry does not count as timed out.
        now = min(poll.visible_until, poll.state.newest_trigger_time) if poll.has_more_rows else poll.visible_until
        entries = [row for row in rows if isinstance(row, XxlJobLogEntry)]
        reread_groups = [row for row in rows if isinstance(row, LogEntryGroup)]
        other_groups = [run.cache for run in poll.tracked_runs.values() if run.row_id not in poll.rechecked_ids]
        changed_groups, unassigned = assign_entries(entries, reread_groups + other_groups, poll.cursor.history, now)
        poll.state.unassigned_row_ids = [entry.id for entry in unassigned]
        poll.unreported_since = min((entry.trigger_time for entry in unassigned if entry.is_unwritten), default=None)
        groups = {group.first_entry.id: group for group in reread_groups} | changed_groups
        if self._expiry_detector.record_entries(entries):
            poll.refresh_catalog()
        poll.require_workflows({group.entries[0].job for group in groups.values()})
        for first_id, group in groups.items():
            first_entry = group.first_entry
            run = group.build_run(self._catalog.get_job_metadata(first_entry.job), now)
            tracked = TrackedRun(first_id, run if poll.is_reportable(first_id, run) else None)
            if (run.ended or now) > now - DAY and not group.is_single_row_success and group.is_changeable(now):
                tracked.is_changeable, tracked.cache = True, group
                tracked.details = first_entry.job, [entry.id for entry in group.entries[1:]], first_entry.is_unwritten
            yield tracked

    def read_catalog(self, poll: Poll[XxlJobState]) -> list[Workflow]:
        self._applications = read_active_applications(poll.connection, self._tables)
        return self._catalog.build_workflows(self._tables.read_job_rows(poll.connection), self._zones, poll.now)

    def read_health(self, poll: Poll[XxlJobState]) -> SchedulerHealth:
        entries = (entry for tracked in poll.tracked_runs.values() for entry in tracked.cache.entries)
        # Open rows that are over a day old are excluded, because they may never get a result.
        running_count = sum(
            entry.outcome is DispatchOutcome.OPEN and entry.trigger_time > poll.now - DAY for entry in entries
        )
        return read_health(
            poll.connection, self._tables, self._zones, self._applications, running_count, poll.visible_until
        )

    def finish_poll(self, poll: Poll[XxlJobState]) -> None:
        """Stop tracking all but the newest `MAX_FINISHED_GROUPS_PER_JOB` idle finished runs of each job."""
        finished_counts: Counter[str] = Counter()
        now = poll.state.newest_trigger_time if poll.has_more_rows else poll.visible_until
        for row_id, tracked in sorted(poll.tracked_runs.items(), reverse=True):
            if not tracked.open_key and tracked.cache.last_activity_time < now - RECENT_ACTIVITY_SECONDS:
                finished_counts[job := tracked.cache.first_entry.job] += 1
                if finished_counts[job] > MAX_FINISHED_GROUPS_PER_JOB:
                    del poll.tracked_runs[row_id]

    def _find_min_history_id(self, poll: Poll[XxlJobState], since: float) -> int | None:
        earliest_time = max(since - _MAX_RUN_SECONDS, DAY)
        range_boundaries = [
            self._zones.clock.format_timestamp(earliest_time + (poll.now - earliest_time) * step / _HISTORY_RANGE_COUNT)
            for step in range(_HISTORY_RANGE_COUNT)
        ]
        return self._tables.read_min_id_since(poll.connection, range_boundaries)

    def _parse_lines(self, poll: Poll[XxlJobState], lines: Iterable[str]) -> list[XxlJobLogEntry]:
        entries, clock, now = [], self._zones.clock, poll.now
        for line in lines:
            try:
                entries.append(parse_entry(line, clock, now))
            except ValueError:
                poll.row_warnings.append(
                    "xxl_job_log: rows are skipped whose trigger_time or handle_time is invalid; expected a timestamp"
                )
        if TriggerType.UNKNOWN in map(attrgetter("trigger_type"), entries):
            poll.row_warnings.append(
                "xxl_job_log: rows count as scheduled whose trigger_msg has an unknown trigger type; "
                "expected one of XXL-JOB's English or Chinese labels"
            )
        return entries


def _record_newest_entry(poll: Poll[XxlJobState], entries: Iterable[XxlJobLogEntry]) -> None:
    for entry in entries:
        poll.state.newest_trigger_time = max(poll.state.newest_trigger_time, min(entry.trigger_time, poll.now))
