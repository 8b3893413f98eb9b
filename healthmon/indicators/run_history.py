"""The in-memory history of one workflow: full records of recent runs, and samples of older ones."""

import math
from array import array
from collections.abc import Iterable
from operator import attrgetter

from healthmon.indicators.runs import compute_runtime, compute_wait_seconds, is_sample
from healthmon.indicators.time_series import TimeSeries
from healthmon.model.runs import Run

SAMPLE_SIZE = 30
_EXTRA_SAMPLES = 10  # a rerun removes a run from the sample
_MAX_SEASONAL_SAMPLES = 5000

_get_end_time = attrgetter("effective_end_time")


class RunHistory:
    __slots__ = ("_earliest_change", "finished", "open", "runs", "runtimes", "seasonal_runtimes", "waits")

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.open: dict[str, Run] = {}
        self.finished: TimeSeries[Run] = TimeSeries([])
        self.runtimes: TimeSeries[float] = TimeSeries(array("d"))  # the latest samples, by end time
        self.waits: TimeSeries[float] = TimeSeries(array("d"))
        self.seasonal_runtimes: TimeSeries[float] = TimeSeries(array("d"))  # all retained samples, by sequence time
        self._earliest_change = math.inf

    def add_runs(self, runs: Iterable[Run], detail_since: float) -> None:
        """Add `runs`, which must not be present. Retain the newest finished run even if it precedes `detail_since`."""
        finished = []
        for run in runs:
            if run.is_open:
                self.runs[run.key] = self.open[run.key] = run
            else:
                finished.append(run)
        if not finished:
            return
        finished.sort(key=_get_end_time)
        retained_runs = [(end, run) for run in finished if (end := run.effective_end_time) >= detail_since]
        if not retained_runs and (not self.finished or self.finished.times[-1] < finished[-1].effective_end_time):
            retained_runs = [(finished[-1].effective_end_time, finished[-1])]
        for _, run in retained_runs:
            self.runs[run.key] = run
        self.finished.insert_rows(retained_runs)
        self._earliest_change = min(self._earliest_change, finished[0].effective_end_time)
        # Old runs are not stored by key, so a duplicate is detected by its existing sample.
        self._add_samples(
            [
                run
                for run in finished
                if is_sample(run)
                and (
                    run.key in self.runs
                    or self.seasonal_runtimes.find_index(run.sequence_time, compute_runtime(run, 0.0)) is None
                )
            ]
        )

    def remove_run(self, run: Run) -> None:
        self.runs.pop(run.key, None)
        if self.open.pop(run.key, None) is None:
            end = run.effective_end_time
            self.finished.discard_row(end, run)
            self._earliest_change = min(self._earliest_change, end)
            if is_sample(run):
                self.runtimes.discard_row(end, compute_runtime(run, end))
                self.waits.discard_row(end, compute_wait_seconds(run, end))
                self.seasonal_runtimes.discard_row(run.sequence_time, compute_runtime(run, end))

    def prune_runs(self, detail_since: float, retained_since: float) -> None:
        expired_slice = slice(min(self.finished.find_index_after(detail_since), len(self.finished) - 1))
        if expired_slice.stop > 0:
            for run in self.finished.values[expired_slice]:
                del self.runs[run.key]
            self.finished.delete_slice(expired_slice)
            self.seasonal_runtimes.delete_slice(slice(self.seasonal_runtimes.find_index_after(retained_since)))

    def pop_earliest_change(self) -> float:
        """Return and reset the earliest end time of the finished runs added or removed since the previous call."""
        timestamp, self._earliest_change = self._earliest_change, math.inf
        return timestamp

    def list_runs_since(self, timestamp: float) -> list[Run]:
        """Return the runs that are open or finished after `timestamp`."""
        return [*self.finished.values[self.finished.find_index_after(timestamp) :], *self.open.values()]

    def _add_samples(self, runs: list[Run]) -> None:
        runtimes = [(run.effective_end_time, compute_runtime(run, 0.0)) for run in runs]
        self.seasonal_runtimes.insert_rows(
            sorted([(run.sequence_time, sample[1]) for run, sample in zip(runs, runtimes, strict=True)])
        )
        if len(self.seasonal_runtimes) > _MAX_SEASONAL_SAMPLES:
            self.seasonal_runtimes.delete_slice(slice(0, len(self.seasonal_runtimes) - _MAX_SEASONAL_SAMPLES // 2, 2))
        waits = [(run.effective_end_time, compute_wait_seconds(run, 0.0)) for run in runs if run.wait_intervals]
        for series, rows in (self.runtimes, runtimes), (self.waits, waits):
            if rows:
                series.insert_rows(rows)
                if (excess_count := len(series) - SAMPLE_SIZE - _EXTRA_SAMPLES) > 0:
                    series.delete_slice(slice(excess_count))
