"""A priority queue of keys, ordered by the time at which each must next be evaluated."""

import heapq
import math
from collections.abc import Hashable
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class TimerQueue(Generic[K]):
    def __init__(self) -> None:
        self._times: dict[K, float] = {}
        self._heap: list[tuple[float, int, K]] = []
        self._sequence_numbers = count()

    def set_timer(self, key: K, timestamp: float | None) -> None:
        if timestamp is None:
            self._times.pop(key, None)
        elif self._times.get(key) != timestamp:
            self._times[key] = timestamp
            heapq.heappush(self._heap, (timestamp, next(self._sequence_numbers), key))

    def get_next_time(self) -> float:
        heap = self._heap
        while heap and self._times.get(heap[0][2]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def list_expired_keys(self, now: float) -> list[K]:
        return [key for key, timestamp in self._times.items() if timestamp <= now]

    def pop_expired_keys(self, now: float) -> list[K]:
        expired_keys = []
        while self.get_next_time() <= now:
            key = heapq.heappop(self._heap)[2]
            del self._times[key]
            expired_keys.append(key)
        return expired_keys
