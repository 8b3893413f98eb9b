"""Synchronization of one table with a timeline as time advances, with ids in insertion order."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import Generic, TypeVar

import msgspec

from healthmon.demo.records import NEVER
from healthmon.demo.tables import RowValues, TableWriter

_INSERT_TIME_KEY = attrgetter("insert_time")


class SimulatedRow(msgspec.Struct, gc=False, kw_only=True):
    insert_time: int
    final_change_time: int
    id: int = 0
    next_change_time: int = NEVER

    def iter_change_times(self) -> Iterable[int]:
        """Return the timestamps at which the row changes."""
        return (self.final_change_time,)

    def get_last_change_time(self, timestamp: int) -> int:
        return max(
            (change_time for change_time in self.iter_change_times() if change_time <= timestamp),
            default=self.insert_time,
        )

    def build_values(self, timestamp: int) -> RowValues | None:
        """Return the column values at `timestamp`, or None if the row has been deleted by then."""
        raise NotImplementedError


R = TypeVar("R", bound=SimulatedRow)


class TableSynchronizer(Generic[R]):
    def __init__(self, table: str) -> None:
        self.table = table
        self.active_rows: list[R] = []
        self.pending_rows: list[R] = []
        self.last_id = 0

    def enqueue_rows(self, rows: list[R]) -> None:
        self.pending_rows += rows
        self.pending_rows.sort(key=_INSERT_TIME_KEY)

    def insert_rows(self, tables: TableWriter, inserted_until: int, timestamp: int) -> None:
        """Assign ids to the rows that are created by `inserted_until`, and insert them in their state at `timestamp`.

        Rows that change later are added to `active_rows`.
        """
        row_count = bisect_right(self.pending_rows, inserted_until, key=_INSERT_TIME_KEY)
        rows = self.pending_rows[:row_count]
        del self.pending_rows[:row_count]
        for row_id, row in enumerate(rows, self.last_id + 1):
            row.id = row_id
            if row.final_change_time > timestamp:
                self._schedule_next_change(row, timestamp)
                self.active_rows.append(row)
        self.last_id += row_count
        tables.insert_rows(self.table, (values for row in rows if (values := row.build_values(timestamp))))

    def update_changed_rows(self, tables: TableWriter, timestamp: int) -> None:
        """Update or delete the rows that have changed since they were last written."""
        changed_rows = [row for row in self.active_rows if row.next_change_time <= timestamp]
        if not changed_rows:
            return
        values_by_id = {row.id: row.build_values(timestamp) for row in changed_rows}
        tables.update_rows(self.table, [values for values in values_by_id.values() if values])
        tables.delete_rows(self.table, [row_id for row_id, values in values_by_id.items() if not values])
        for row in changed_rows:
            self._schedule_next_change(row, timestamp)
        self.active_rows = [row for row in self.active_rows if row.final_change_time > timestamp]

    @staticmethod
    def _schedule_next_change(row: SimulatedRow, timestamp: int) -> None:
        row.next_change_time = min(
            (change_time for change_time in row.iter_change_times() if change_time > timestamp), default=NEVER
        )
