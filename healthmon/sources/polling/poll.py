"""The context of one poll, which `PollingSource` passes to every method of a reader."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic

import sqlalchemy as sa

from healthmon.model.runs import Run
from healthmon.model.workflows import Workflow
from healthmon.sources.base import TaskTimingFilter
from healthmon.sources.polling.catalog import CatalogCache
from healthmon.sources.polling.cursor import HistoryLoad, PollingCursor, StateT
from healthmon.sources.polling.row_query import RowId, RowQuery, RowT
from healthmon.sources.polling.tracked_runs import TrackedRun

_MAX_ASSUMED_TIMES = 1000


@dataclass
class Poll(Generic[StateT]):
    now: float
    since: float  # the start of the history that the caller keeps
    cursor: PollingCursor[StateT]
    tracked_runs: dict[RowId, TrackedRun]  # as of the previous poll, until `build_runs` has returned
    catalog: CatalogCache
    timings: TaskTimingFilter
    read_catalog: Callable[["Poll[StateT]"], Iterable[Workflow]]
    visible_until: float  # the snapshot has every commit before this time: `now`, unless it is of a lagging replica
    is_first: bool  # the caller passed no usable cursor
    connection: sa.Connection = field(init=False)  # one read-only snapshot; unset for a source without a database
    has_more_rows: bool = False  # new rows remain unread
    unreported_since: float | None = None  # the time of the oldest row that the reader withholds until a later poll
    is_loading: bool = False  # this poll has read a page of history
    rechecked_ids: Collection[RowId] = ()
    is_catalog_fresh: bool = False  # `read_catalog` has run in this poll
    reported_catalog: tuple[Workflow, ...] | None = None
    catalog_warnings: list[str] = field(default_factory=list)  # about data that each read of the catalog checks again
    row_warnings: list[str] = field(default_factory=list)  # about other data

    @property
    def state(self) -> StateT:
        """The reader's own part of the cursor."""
        return self.cursor.state

    def get_cache(self, row_id: RowId) -> Any:
        """Return the `cache` of the tracked run with `row_id`, or None."""
        return tracked.cache if (tracked := self.tracked_runs.get(row_id)) else None

    def assume_time(self, workflow: str, run_key: str) -> float:
        """Return the time of the first call for this run, as a stable substitute for a run without a valid time."""
        assumed_times = self.cursor.assumed_times
        assumed_time = assumed_times.setdefault(f"{workflow}/{run_key}", self.now)
        if len(assumed_times) > _MAX_ASSUMED_TIMES:
            del assumed_times[next(iter(assumed_times))]
        return assumed_time

    def is_reportable(self, row_id: RowId, run: Run) -> bool:
        """Return whether `run` is open, ended after `since`, or was open at its previous report."""
        tracked = self.tracked_runs.get(row_id)
        return run.effective_end_time >= self.since or run.is_open or bool(tracked and tracked.open_key)

    def read_unseen_rows(self, query: RowQuery[RowT], limit: int | None = None) -> list[RowT]:
        """Return the rows that the high-water mark of `query` does not cover, and advance it."""
        high_water_mark, id_column = self.cursor.high_water_marks[query.name], query.id_column
        is_unseen, order_by = high_water_mark.build_unseen_filter(id_column), [id_column] if limit else ()
        rows = page = query.read_rows(self.connection, is_unseen, order_by=order_by, limit=limit)
        # The filter also matches read rows between merged gaps. If they fill a page, every poll would return that page.
        while len(page) == limit and (last_id := query.get_id(page[-1])) <= high_water_mark.max_id:
            page = query.read_rows(self.connection, is_unseen, id_column > last_id, order_by=order_by, limit=limit)
            rows = rows + page
        self.has_more_rows |= len(page) == limit
        unseen_rows = {row_id: row for row in rows if high_water_mark.is_unseen(row_id := query.get_id(row))}
        high_water_mark.record_ids(unseen_rows, self.now)
        return list(unseen_rows.values())

    def start_history_load(self, since: float) -> None:
        """Load the history from `since` again, and restart any load that is in progress."""
        previous = self.cursor.history or HistoryLoad(since, self.now, is_reload=not self.is_first)
        self.cursor.history = HistoryLoad(min(since, previous.since), self.now, previous.is_reload)

    def require_workflows(self, keys: Collection[str]) -> None:
        """Read the catalog if its timer has expired or it lacks one of `keys`, so that it is current for them."""
        catalog = self.catalog
        if catalog.is_expired(self.now) or not all(
            key in catalog.workflows or key in catalog.missing_keys for key in keys
        ):
            self.refresh_catalog()
            catalog.missing_keys.update(key for key in keys if key not in catalog.workflows)

    def refresh_catalog(self) -> None:
        """Read the catalog, unless this poll has already read it."""
        if not self.is_catalog_fresh:
            self.is_catalog_fresh, self.catalog.read_time, self.catalog.missing_keys = True, self.now, set()
            self.report_catalog(self.read_catalog(self))

    def report_catalog(self, workflows: Iterable[Workflow]) -> None:
        """Report `workflows` as the whole catalog. A reader calls it after it adds a deleted workflow that has runs."""
        self.reported_catalog = self.catalog.intern_workflows(workflows)
