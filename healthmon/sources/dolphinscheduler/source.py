"""The DolphinScheduler reader, which combines the change detector, the history loader and the catalog."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError
from healthmon.model.health import SchedulerHealth
from healthmon.model.workflows import Workflow
from healthmon.sources.database import Database
from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.change_detection import DolphinSchedulerChangeDetector, DolphinSchedulerState
from healthmon.sources.dolphinscheduler.health import DolphinSchedulerHealthReader
from healthmon.sources.dolphinscheduler.history_loader import DolphinSchedulerHistoryLoader
from healthmon.sources.dolphinscheduler.rows import WorkflowInstance
from healthmon.sources.dolphinscheduler.run_reader import DolphinSchedulerRunReader
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.dolphinscheduler.timezones import detect_timezone, reject_future_runs
from healthmon.sources.id_queries import read_max_id
from healthmon.sources.naive_times import WallClock
from healthmon.sources.polling import HistoryLoad, HistoryPage, Poll, RowId, SchedulerReader, TrackedRun, has_elapsed
from healthmon.utils.units import DAY, HOUR, MINUTE

MAX_NEW_ROWS = {"runs": 20_000, "tasks": 150_000}  # above these numbers, a history load replaces a single poll
_ZONE_CHECK_INTERVAL = HOUR
_IDLE_THRESHOLD_SECONDS = 2 * DAY  # runs unchanged for this long are rechecked round-robin
_TASK_STOP_TIMEOUT_SECONDS = 10 * MINUTE  # how long the tasks of a finished run may take to stop


class DolphinSchedulerReader(SchedulerReader[WorkflowInstance, DolphinSchedulerState]):
    """A tracked run's `cache` is its WorkflowInstance. Its `details` are True if `task_id_ranges` covers its tasks."""

    kind = "dolphinscheduler"
    state_type = DolphinSchedulerState

    def __init__(self, settings: SourceSettings, database: Database) -> None:
        self._configured_zone = settings.timezone
        schema = self._schema = DolphinSchedulerSchema(database)
        with database.open_snapshot() as connection:
            self._zone, self._is_zone_verified = detect_timezone(connection, schema, self._configured_zone)
        self._run_reader = DolphinSchedulerRunReader(schema, WallClock(self._zone), settings.ui)
        self._change_detector = DolphinSchedulerChangeDetector(self._run_reader)
        self._health_reader = DolphinSchedulerHealthReader(self._run_reader)
        self.queries = [self._run_reader.run_query, self._run_reader.task_query]
        self._loader: DolphinSchedulerHistoryLoader | None = None
        self._zone_check_time = -math.inf

    @property
    def description(self) -> str:
        major, minor = self._schema.version
        releases = "3.3 to 3.4" if self._schema.has_new_engine else f"{major}.{minor}"
        return f"{releases} layout, {self._zone} ({'proven' if self._is_zone_verified else 'as set'})"

    def prepare_poll(self, poll: Poll[DolphinSchedulerState]) -> None:
        """Check the zone periodically, and start a reload if too many rows are unread."""
        if has_elapsed(_ZONE_CHECK_INTERVAL, self._zone_check_time, poll.now):
            self._check_zone(poll)
        if not poll.is_first and any(
            read_max_id(poll.connection, query.id_column) - poll.cursor.high_water_marks[query.name].max_id
            > MAX_NEW_ROWS[query.name]
            for query in self.queries
        ):
            poll.start_history_load(max(poll.since, poll.cursor.read_until - HOUR))

    def select_idle_ids(self, poll: Poll[DolphinSchedulerState]) -> Iterable[RowId]:
        return sorted(
            row_id
            for row_id, tracked in poll.tracked_runs.items()
            if tracked.cache and poll.now - tracked.cache.change_time > _IDLE_THRESHOLD_SECONDS
        )

    def read_rows_by_id(self, poll: Poll[DolphinSchedulerState], ids: Collection[RowId]) -> list[WorkflowInstance]:
        return self._change_detector.read_instances(poll, ids)

    def read_new_rows(
        self, poll: Poll[DolphinSchedulerState], rechecked_rows: Sequence[WorkflowInstance]
    ) -> list[WorkflowInstance]:
        return self._change_detector.read_changed_instances(poll, rechecked_rows)

    def read_history_page(
        self, poll: Poll[DolphinSchedulerState], history: HistoryLoad
    ) -> HistoryPage[WorkflowInstance]:
        if not history.position:
            self._change_detector.forget_task_ids(poll.state)
        if not history.position or not self._loader:
            self._loader = DolphinSchedulerHistoryLoader(self._run_reader, poll, history)
        page = self._loader.read_next_page(poll)
        if page.next_position is None:
            self._loader = None
        return page

    def build_runs(self, poll: Poll[DolphinSchedulerState], rows: Sequence[WorkflowInstance]) -> Iterator[TrackedRun]:
        instances = {instance.row.id: instance for instance in rows}
        changed_instances = [
            instance
            for row_id, instance in instances.items()
            if row_id not in poll.tracked_runs or _has_changed(poll.tracked_runs[row_id], instance)
        ]
        runs = self._run_reader.build_runs(poll, changed_instances)
        max_task_id, unsuccessful_ids = poll.cursor.high_water_marks["tasks"].max_id, poll.state.unsuccessful_run_ids
        for row_id, instance in instances.items():
            if not instance.tasks and instance.row.state == db.SUCCESS and row_id not in unsuccessful_ids:
                yield TrackedRun(row_id, runs.get(row_id), cache=instance)  # a fast path for most of the history
                continue
            run, previous = runs.get(row_id), poll.tracked_runs.get(row_id)
            if run and previous and previous.run and run != previous.run:
                instance.change_time = poll.now
            instance.change_time = instance.change_time or (run.effective_end_time if run else poll.now)
            is_changeable = (
                instance.row.state not in db.FINISHED_RUN_STATES
                or (poll.now - instance.change_time < _TASK_STOP_TIMEOUT_SECONDS and bool(instance.unfinished_tasks))
                # A later poll reads such tasks as new, and must then have the run's other tasks without a search.
                or (bool(instance.tasks) and max(task.id for task in instance.tasks) > max_task_id)
            )
            self._change_detector.record_outcome(poll.state, instance, is_changeable)
            yield TrackedRun(row_id, run, is_changeable, True, instance)

    def read_catalog(self, poll: Poll[DolphinSchedulerState]) -> Iterable[Workflow]:
        catalog = self._run_reader.catalog
        catalog.refresh_workflows(poll.connection, poll.catalog_warnings)
        return catalog.workflows.values()

    def read_health(self, poll: Poll[DolphinSchedulerState]) -> SchedulerHealth:
        instances = [tracked.cache for tracked in poll.tracked_runs.values()]
        is_complete = all(instances) and not (poll.cursor.history and poll.cursor.history.is_exclusive)
        return self._health_reader.read_health(poll, instances if is_complete else None)

    def finish_poll(self, poll: Poll[DolphinSchedulerState]) -> None:
        self._change_detector.update_state(poll)

    def _check_zone(self, poll: Poll[DolphinSchedulerState]) -> None:
        """Validate the zone: new Quartz data or a DST transition can reveal a wrong one."""
        if self._zone_check_time > -math.inf:  # the constructor has made the first detection
            try:
                self._is_zone_verified |= detect_timezone(poll.connection, self._schema, self._zone)[1]
            except SourceError:
                if self._configured_zone:
                    raise
                raise SourceError(
                    f"stored times no longer match the detected zone {self._zone}; "
                    "set `timezone` to the zone of the scheduler's servers"
                ) from None
        self._zone_check_time = poll.now
        if not self._is_zone_verified:
            reject_future_runs(poll.connection, self._schema, self._run_reader.clock, poll.now)


def _has_changed(tracked: TrackedRun, instance: WorkflowInstance) -> bool:
    """Return whether the record of `instance` must be built again. A child's link to its parent may be written late."""
    return tracked.cache is not instance or not tracked.run or bool(instance.row.is_child and not tracked.run.parent)
