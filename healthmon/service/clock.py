"""The service's clock, which uses the host's time unless the database servers' times contradict it."""

import logging
import threading
import time
from collections.abc import Callable

from healthmon.utils.units import format_duration

logger = logging.getLogger(__name__)

TOLERANCE = 5.0


class ServiceClock:
    """Provide the current epoch time, from the host's clock or a database server's.

    Use the server's time when the host clock is more than `TOLERANCE` seconds ahead of it, because a fast clock would
    cause false misfires and outages. Also use it when the host clock is that far behind after a backward step, until
    the two agree again. Otherwise use the host's time.
    """

    def __init__(
        self, host_clock: Callable[[], float] = time.time, monotonic_clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._host_clock, self._monotonic_clock = host_clock, monotonic_clock
        self._lock = threading.Lock()
        self._offsets: dict[str | None, float] = {}  # by source name: server time minus monotonic time
        self._latest_time = 0.0
        self._is_host_skewed = False

    def record_server_time(self, source: str | None, server_time: float) -> None:
        """Record the time of `source`'s database server.

        `source` is None for the store's server, whose time is used only until a source's server time is recorded.
        """
        with self._lock:
            self._offsets[source] = server_time - self._monotonic_clock()

    def record_past_time(self, timestamp: float) -> None:
        """Record a `timestamp` that an earlier process observed, to detect a backward step across a restart."""
        with self._lock:
            self._latest_time = max(self._latest_time, timestamp)

    def __call__(self) -> float:
        with self._lock:
            host_time = self._host_clock()
            if not self._offsets:
                return host_time
            source_offsets = [offset for source, offset in self._offsets.items() if source]
            server_time = self._monotonic_clock() + max(source_offsets or self._offsets.values())
            was_skewed, has_stepped_back = self._is_host_skewed, host_time < self._latest_time - TOLERANCE
            self._is_host_skewed = host_time > server_time + TOLERANCE or (
                host_time < server_time - TOLERANCE and (has_stepped_back or was_skewed)
            )
            if self._is_host_skewed and not was_skewed:
                logger.warning(
                    "the host clock is %s %s the database server's clock; using the server time",
                    format_duration(abs(host_time - server_time)),
                    "ahead of" if host_time > server_time else "behind",
                )
            self._latest_time = now = server_time if self._is_host_skewed else host_time
            return now
