"""A compact sequence of values, sorted by timestamp."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import MutableSequence, Sequence
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")


class TimeSeries(Generic[T]):
    __slots__ = ("times", "values")

    def __init__(self, values: MutableSequence[T]) -> None:
        """Create an empty series that uses `values`, an empty list, array or bytearray, as its storage."""
        self.times = array("d")
        self.values = values

    def __len__(self) -> int:
        return len(self.times)

    def insert_rows(self, rows: Sequence[tuple[float, T]]) -> None:
        """Insert `rows`, which are sorted by timestamp. The cost depends on their count, not on the series' length."""
        if not rows:
            return
        low, high = bisect_right(self.times, rows[0][0]), bisect_right(self.times, rows[-1][0])
        if len(rows) == 1:
            self.times.insert(low, rows[0][0])
            self.values.insert(low, rows[0][1])
            return
        if low < high:
            rows = sorted([*zip(self.times[low:high], self.values[low:high], strict=True), *rows], key=itemgetter(0))
        values = self.values[:0]
        values.extend([row[1] for row in rows])
        self.times[low:high] = array("d", [row[0] for row in rows])
        self.values[low:high] = values

    def find_index(self, timestamp: float, value: T) -> int | None:
        for index in range(bisect_left(self.times, timestamp), bisect_right(self.times, timestamp)):
            if self.values[index] == value:
                return index
        return None

    def discard_row(self, timestamp: float, value: T) -> None:
        if (index := self.find_index(timestamp, value)) is not None:
            self.delete_slice(slice(index, index + 1))

    def delete_slice(self, index_slice: slice) -> None:
        del self.times[index_slice]
        del self.values[index_slice]

    def find_index_after(self, timestamp: float) -> int:
        return bisect_right(self.times, timestamp)

    def get_values_between(self, after: float, until: float) -> Sequence[T]:
        return self.values[bisect_right(self.times, after) : bisect_right(self.times, until)]

    def find_time_after(self, timestamp: float) -> float | None:
        index = bisect_right(self.times, timestamp)
        return self.times[index] if index < len(self.times) else None
