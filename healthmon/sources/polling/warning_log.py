"""The warnings that a source currently reports."""

from collections.abc import Iterable

from healthmon.utils.redaction import redact_text
from healthmon.utils.units import DAY

MAX_WARNINGS = 50
WARNING_LIFETIME_SECONDS = DAY  # long enough to reach the daily digest


class WarningLog:
    """Keep a warning until its data is read again without it, or else for `WARNING_LIFETIME_SECONDS`.

    The catalog is read again and again, whereas most rows of runs are read once.
    """

    def __init__(self) -> None:
        self.catalog_warnings: list[str] = []  # from the latest read of the catalog
        self._row_warning_times: dict[str, float] = {}

    def update_warnings(self, row_warnings: Iterable[str], now: float) -> tuple[str, ...]:
        """Record the `row_warnings` of one poll, and return at most `MAX_WARNINGS` current ones, redacted."""
        times = self._row_warning_times | dict.fromkeys(row_warnings, now)
        unexpired = [(text, time) for text, time in times.items() if abs(now - time) < WARNING_LIFETIME_SECONDS]
        self._row_warning_times = dict(unexpired[-MAX_WARNINGS - 1 :])
        lines = tuple(dict.fromkeys([*self.catalog_warnings, *self._row_warning_times]))
        if len(lines) > MAX_WARNINGS:
            lines = (*lines[:MAX_WARNINGS], f"further warnings are omitted: the limit is {MAX_WARNINGS}")
        return tuple(map(redact_text, lines))
