"""The interface that each scheduler implements: its queries and its mapping from rows to records."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Generic, NamedTuple

from healthmon.model.health import SchedulerHealth
from healthmon.model.workflows import Workflow
from healthmon.sources.polling.cursor import HistoryLoad, StateT
from healthmon.sources.polling.high_water_mark import HighWaterMark
from healthmon.sources.polling.poll import Poll
from healthmon.sources.polling.row_query import RowId, RowQuery, RowT
from healthmon.sources.polling.tracked_runs import TrackedRun


class HistoryPage(NamedTuple, Generic[RowT]):
    rows: Sequence[RowT]
    next_position: tuple[Any, ...] | None  # JSON values that locate the next page; None after the last page
    loaded_since: float | None = None  # the runs that ended after this time are in this page or an earlier one
    is_exclusive: bool = False  # read no changes before the next page


class SchedulerReader(ABC, Generic[RowT, StateT]):
    """The reader of one scheduler. `PollingSource` calls its methods in the order in which they are defined here.

    An instance may cache anything, because it only receives the cursor of its own previous poll, or is new. What must
    survive a restart belongs in `poll.state` or in the `details` of a TrackedRun.
    """

    kind: str
    state_type: type[StateT]  # a msgspec.Struct in which every field has a default, or NoneType
    queries: Sequence[RowQuery[Any]] = ()  # the tables that have a high-water mark; the first one holds the runs
    page_size = 10_000  # the maximum number of new rows, or of history rows, in one batch
    idle_runs_per_poll = 25

    @property
    @abstractmethod
    def description(self) -> str:
        """The detected schema version and time zone, in one line."""

    def prepare_poll(self, poll: Poll[StateT]) -> None:
        """Check what the poll relies on, such as the time zone. Raise SourceError if it does not hold."""

    def recover_high_water_mark(self, poll: Poll[StateT], query: RowQuery[Any]) -> HighWaterMark | None:
        """Return a replacement for the regressed high-water mark of `query`, or None to load the history again."""

    def select_idle_ids(self, poll: Poll[StateT]) -> Iterable[RowId]:
        """Return the ids of the tracked runs that are unlikely to change, which are rechecked round-robin."""
        return ()

    def read_rows_by_id(self, poll: Poll[StateT], ids: Collection[RowId]) -> Sequence[RowT]:
        """Return the current rows of the tracked runs in `ids`."""
        return self.queries[0].read_by_id(poll.connection, ids)

    def read_new_rows(self, poll: Poll[StateT], rechecked_rows: Sequence[RowT]) -> Sequence[RowT]:
        """Return the rows of new runs and of other changed runs. Set `poll.has_more_rows` if some remain unread."""
        return poll.read_unseen_rows(self.queries[0], self.page_size)

    @abstractmethod
    def read_history_page(self, poll: Poll[StateT], history: HistoryLoad) -> HistoryPage[RowT]:
        """Return the page at `history.position` of the runs that are open or ended after `history.since`.

        Open and recent runs come first.
        """

    @abstractmethod
    def build_runs(self, poll: Poll[StateT], rows: Sequence[RowT]) -> Iterable[TrackedRun]:
        """Convert all `rows` of this poll. Of two results with the same `row_id`, the later one counts.

        A rechecked run without a result has vanished.
        """

    @abstractmethod
    def read_catalog(self, poll: Poll[StateT]) -> Iterable[Workflow]:
        """Return every workflow. It is called earlier if the reader calls `poll.require_workflows`."""

    def read_health(self, poll: Poll[StateT]) -> SchedulerHealth:
        """Return the scheduler's own health. `PollingSource` adds the database's load."""
        return SchedulerHealth()

    def finish_poll(self, poll: Poll[StateT]) -> None:
        """Update `poll.state` before the cursor is encoded."""
