"""The outcomes of one workflow's fire times, updated by re-evaluating only the suffix that may have changed."""

import math

from healthmon.errors import ScheduleError
from healthmon.indicators.misfires import (
    EARLY_TOLERANCE_SECONDS,
    ClassifiedFireTime,
    FireOutcome,
    ObservationWindow,
    classify_fire_times,
    find_next_fire_time,
)
from healthmon.indicators.run_history import RunHistory
from healthmon.indicators.time_series import TimeSeries
from healthmon.model.runs import Run
from healthmon.model.workflows import SchedulePeriod


class FireTimeLog:
    __slots__ = ("_outcomes", "_stale_from", "error", "next_fire_time", "series")

    def __init__(self) -> None:
        self._outcomes = bytearray()
        self._stale_from = 0.0
        self.series: TimeSeries[int] = TimeSeries(self._outcomes)
        self.next_fire_time: float | None = None
        self.error = ""

    def invalidate_outcomes(self, run: Run | None = None) -> None:
        """Mark outcomes for re-evaluation, from the earliest fire time that `run` may match, or all if it is None."""
        self._stale_from = (
            min(self._stale_from, run.fire_time or run.submitted + EARLY_TOLERANCE_SECONDS) if run else 0.0
        )

    def is_update_required(self, now: float) -> bool:
        return (
            self._stale_from < math.inf
            or (self.next_fire_time or math.inf) <= now
            or FireOutcome.PENDING in self._outcomes
        )

    def update_outcomes(
        self, periods: tuple[SchedulePeriod, ...], history: RunHistory, since: float, observation: ObservationWindow
    ) -> None:
        series = self.series
        series.delete_slice(slice(series.find_index_after(since)))
        valid_count = (
            len(series) if self._stale_from == math.inf else max(0, series.find_index_after(self._stale_from) - 1)
        )
        if (pending_index := self._outcomes.find(FireOutcome.PENDING)) >= 0:
            valid_count = min(valid_count, pending_index)
        series.delete_slice(slice(valid_count, None))
        after: ClassifiedFireTime = (
            (series.times[-1], FireOutcome(self._outcomes[-1])) if valid_count else (since, FireOutcome.UNKNOWN)
        )
        self._stale_from, self.error = math.inf, ""
        try:
            series.insert_rows(
                classify_fire_times(
                    periods, history.list_runs_since(after[0] - 2 * EARLY_TOLERANCE_SECONDS), after, observation
                )
            )
            self.next_fire_time = find_next_fire_time(
                periods, series.times[-1] if series else None, observation.read_until
            )
        except ScheduleError as error:
            series.delete_slice(slice(None))
            self.next_fire_time, self.error = None, str(error)

    def list_fire_times(self, outcomes: tuple[FireOutcome, ...], after: float) -> list[float]:
        """Return the sorted fire times later than `after` whose outcome is in `outcomes`."""
        fire_times = []
        start = self.series.find_index_after(after)
        for outcome in outcomes:
            index = self._outcomes.find(outcome, start)
            while index >= 0:
                fire_times.append(self.series.times[index])
                index = self._outcomes.find(outcome, index + 1)
        return sorted(fire_times)

    @property
    def is_all_on_time(self) -> bool:
        return self._outcomes.count(FireOutcome.ON_TIME) == len(self._outcomes)

    @property
    def first_pending_time(self) -> float | None:
        index = self._outcomes.find(FireOutcome.PENDING)
        return self.series.times[index] if index >= 0 else None

    @property
    def overdue_fire_time(self) -> float | None:
        if self._outcomes and self._outcomes[-1] in (FireOutcome.MISSED, FireOutcome.PENDING):
            return self.series.times[-1]
        return None
