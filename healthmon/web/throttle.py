"""Throttling and logging of failed authentication attempts."""

import asyncio
import logging
import math
from collections import deque

logger = logging.getLogger(__name__)

MAX_FAILURES = 10  # within WINDOW_SECONDS
WINDOW_SECONDS = 60
DELAY_SECONDS = 0.5


class AuthenticationThrottle:
    """A delay on every token check while failures are frequent. Use it only in the event loop's thread.

    It never rejects a valid token, and does not distinguish clients. Behind a proxy, all clients can have the same
    address or a forged one, so a lockout by address would also apply to the on-call engineer.
    """

    def __init__(self) -> None:
        self._failure_times: deque[float] = deque(maxlen=MAX_FAILURES + 1)
        self._unlogged_failure_count = 0
        self._summary_time = -math.inf

    def is_active(self, now: float) -> bool:
        return len(self._failure_times) > MAX_FAILURES and abs(now - self._failure_times[0]) < WINDOW_SECONDS

    async def delay_attempt(self, now: float) -> None:
        """Wait if the throttle is active. A valid token also waits, or else a client could skip the delay."""
        if self.is_active(now):
            await asyncio.sleep(DELAY_SECONDS)

    def record_failure(self, description: str, now: float) -> None:
        """Count a failure and log its `description`. While the throttle is active, log one summary per window."""
        self._failure_times.append(now)
        self._unlogged_failure_count += 1
        if not self.is_active(now):
            logger.warning("authentication failed: %s", description)
        elif abs(now - self._summary_time) >= WINDOW_SECONDS:
            logger.warning(
                "authentication is throttled; failures since the previous log line: %d; latest: %s",
                self._unlogged_failure_count,
                description,
            )
            self._summary_time = now
        else:
            return
        self._unlogged_failure_count = 0
