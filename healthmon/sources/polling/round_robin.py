"""Round-robin selection of the rows that a poll rechecks."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class RoundRobinQueue(Generic[T]):
    def __init__(self) -> None:
        self._queue: list[T] = []

    def get_next_batch(self, candidates: Iterable[T], batch_size: int) -> list[T]:
        """Return the `batch_size` of `candidates` that have waited longest. A new candidate joins the queue's end."""
        current = dict.fromkeys(candidates)
        queue = list(dict.fromkeys([*filter(current.__contains__, self._queue), *current]))
        self._queue = queue[batch_size:] + queue[:batch_size]
        return queue[:batch_size]
