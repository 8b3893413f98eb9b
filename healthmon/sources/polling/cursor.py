"""The cursor from which a new source instance resumes.

It is stored, so renaming or retyping a field, here or in a reader's state, needs a store migration.
"""

from typing import Any, Generic, TypeVar

import msgspec

from healthmon.sources.polling.high_water_mark import HighWaterMark
from healthmon.sources.polling.identity import DatabaseIdentity
from healthmon.sources.polling.row_query import RowId
from healthmon.sources.polling.tracked_runs import RunKey

StateT = TypeVar("StateT")


class HistoryLoad(msgspec.Struct):
    """The progress of a load of the runs that are open or ended after `since`."""

    since: float
    loaded_since: float  # the runs that ended after this time have been reported
    is_reload: bool = False  # it follows a restore or a long downtime, so `read_until` must not advance
    position: tuple[Any, ...] = ()  # the `next_position` of the previous page; empty before the first page
    is_exclusive: bool = True  # polls read no changes, because the open runs are not loaded yet


class PollingCursor(msgspec.Struct, Generic[StateT], omit_defaults=True, forbid_unknown_fields=True):
    kind: str
    read_until: float
    state: StateT  # an instance of the reader's `state_type`
    history: HistoryLoad | None = None
    identity: DatabaseIdentity | None = None
    assumed_times: dict[str, float] = {}  # by workflow and run key; see `Poll.assume_time`
    high_water_marks: dict[str, HighWaterMark] = {}  # by the name of the RowQuery
    tracked_runs: list[tuple[RowId, RunKey | None, Any]] = []  # `row_id`, `open_key` and `details` of each TrackedRun
