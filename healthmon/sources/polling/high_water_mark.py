"""The high-water mark of an auto-increment id, which finds new rows and detects a restore from a backup."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import msgspec
import sqlalchemy as sa

from healthmon.sources.id_queries import Column, Condition, build_range_filter
from healthmon.sources.polling.row_query import RowQuery
from healthmon.utils.units import MINUTE

GAP_TIMEOUT_SECONDS = 5 * MINUTE  # the maximum time between the allocation of an id and its commit
_UNCOMMITTED_ID_WINDOW = 1000  # how far below the maximum id an uncommitted id may be at the first read
_MAX_GAPS = 1000

Gap = tuple[int, int, float]  # the lowest and the highest id of a range that may still commit, and its detection time


class HighWaterMark(msgspec.Struct, omit_defaults=True):
    """The highest id read from a table, with the gaps below it."""

    max_id: int = 0
    gaps: list[Gap] = []
    row_fingerprint: str = ""  # of the row whose id is `max_id`

    @classmethod
    def create_at_end(cls, connection: sa.Connection, column: Column, now: float) -> Self:
        """Return a high-water mark that covers every currently visible row."""
        ids = connection.scalars(sa.select(column).order_by(column.desc()).limit(_UNCOMMITTED_ID_WINDOW)).all()
        high_water_mark = cls(max(0, ids[0] - _UNCOMMITTED_ID_WINDOW) if ids else 0)
        high_water_mark.record_ids(ids, now)
        return high_water_mark

    def build_unseen_filter(self, column: Column) -> Condition:
        # The upper bound makes the planner use the index even if the table has no statistics yet.
        return build_range_filter(column, [*((low, high) for low, high, _ in self.gaps), (self.max_id + 1, 2**63 - 1)])

    def is_unseen(self, row_id: int) -> bool:
        """Return whether `row_id` is unread. This is exact; `build_unseen_filter` may also match ids between gaps."""
        return row_id > self.max_id or any(low <= row_id <= high for low, high, _ in self.gaps)

    def record_ids(self, ids: Iterable[int], now: float) -> None:
        sorted_ids = sorted(ids)
        gaps = [gap for gap in self.gaps if now - gap[2] < GAP_TIMEOUT_SECONDS]
        if sorted_ids and sorted_ids[-1] > self.max_id:
            gaps.append((self.max_id + 1, sorted_ids[-1], now))
            self.max_id, self.row_fingerprint = sorted_ids[-1], ""
        self.gaps = list(_subtract_ids(gaps, sorted_ids))[-_MAX_GAPS:]

    def has_regressed(self, connection: sa.Connection, query: RowQuery[Any]) -> bool:
        """Return whether the row with id `max_id` was deleted or replaced, as after a restore from a backup."""
        if not self.max_id:
            return False
        row_fingerprint = self._read_row_fingerprint(connection, query)
        return not row_fingerprint or self.row_fingerprint not in ("", row_fingerprint)

    def record_row_fingerprint(self, connection: sa.Connection, query: RowQuery[Any]) -> None:
        if self.max_id and query.fingerprint_columns and not self.row_fingerprint:
            self.row_fingerprint = self._read_row_fingerprint(connection, query)

    def _read_row_fingerprint(self, connection: sa.Connection, query: RowQuery[Any]) -> str:
        select = sa.select(query.id_column, *query.fingerprint_columns).where(query.id_column == self.max_id)
        return " ".join(map(str, connection.execute(select).first() or ()))


def _subtract_ids(gaps: Iterable[Gap], sorted_ids: Sequence[int]) -> Iterator[Gap]:
    for low, high, since in gaps:
        for row_id in sorted_ids[bisect_left(sorted_ids, low) : bisect_right(sorted_ids, high)]:
            if row_id > low:
                yield low, row_id - 1, since
            low = row_id + 1
        if low <= high:
            yield low, high, since
